"""The names that a listing leaves out: hidden ones, and the markers that writers leave."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

# Not every name that starts with `_`, since cameras name photos such as `_DSC0001.JPG`.
_FILE = re.compile(
    r"_SUCCESS|_metadata|_common_metadata|_(?:committed|started)_[^.]*|.*_\$folder\$"
    r"|.*\.crc|(?i:thumbs\.db|desktop\.ini)",
    re.DOTALL,
)
_FOLDER = re.compile(r"_temporary|_spark_metadata|_delta_log|__MACOSX|asyncpipe-index-\d+")
_TABLE_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}
_ICEBERG_LOG = re.compile(r"(?:v\d+|\d{5}-[-0-9a-f]{36})(?:\.gz)?\.metadata\.json")


class NameFilter:
    """Filters one listing, and remembers what it left out, for error messages."""

    def __init__(self, *, dots: bool = True, markers: bool = True, files: bool = True) -> None:
        """The options say what to leave out. With `files=False`, only folders are left out."""
        self.dots = dots
        self._markers = markers
        self._files = files
        self._example: str | None = None  # One name that was left out.
        self._table: str | None = None  # The table format whose log was seen, as in "a Hudi".

    def keeps_file(self, name: str, segment: str) -> bool:
        """`segment` is the part of a glob that the name has matched."""
        if name.endswith(".metadata.json") and _ICEBERG_LOG.fullmatch(name):
            self._table = "an Iceberg"
        return not (self._files and self._hides(name, _FILE)) or self._is_asked(name, [segment])

    def keeps_folder(self, name: str, segments: Sequence[str] = ()) -> bool:
        if not self._hides(name, _FOLDER):
            return True
        self._table = _TABLE_LOGS.get(name, self._table)
        return self._is_asked(name, segments)

    def keeps_path(self, path: str, segments: Sequence[str]) -> bool:
        """`path` matches the glob's `segments`. A path that ends in a slash is a folder."""
        *folders, name = path.split("/")
        inside = all(self.keeps_folder(folder, segments[:-1]) for folder in folders)
        return inside and (not name or self.keeps_file(name, segments[-1]))

    def no_match_hint(self) -> str:
        """What to append to the error "No files match the pattern"."""
        if self._example is None:
            return ""
        return (
            f", apart from hidden names and writers' markers such as {self._example!r}. If a job "
            "writes there, check that it has finished. To read such a file, name it"
        )

    def table_problem(self, folder: str) -> str | None:
        """An error message if a table log was seen, since such a folder also holds old rows."""
        return self._table and (
            f"{folder} holds {self._table} table. Only its log says which rows are current, and "
            "asyncpipe does not read that. Export the table as plain Parquet. Or, if no row was "
            "ever changed, deleted or compacted, name its files with a glob: '**/*.parquet'."
        )

    def _hides(self, name: str, markers: re.Pattern[str]) -> bool:
        if name in (".", ".."):  # A tar that was made of `.` has these in its paths.
            return False
        return self.dots if name[:1] == "." else self._markers and bool(markers.fullmatch(name))

    def _is_asked(self, name: str, segments: Sequence[str]) -> bool:
        """Whether the glob names it on purpose, by spelling out its first `.` or `_`, or `.crc`."""
        for segment in segments:
            spelled = name[0] in "._" and segment.startswith(name[0])
            spelled = spelled or (name[0] != "." and segment.endswith(".crc"))
            if segment == name or (spelled and fnmatchcase(name, segment)):
                return True
        self._example = min(self._example or name, name)
        return False
