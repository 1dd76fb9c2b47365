"""The names that a listing leaves out: hidden ones, and the markers that writers leave."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

# Each is spelled out, since cameras name photos such as `_DSC0001.JPG`.
_FILE = re.compile(
    r"_SUCCESS|_metadata|_common_metadata|_(?:committed|started)_[^.]*|.*_\$folder\$"
    r"|.*\.crc|(?i:thumbs\.db|desktop\.ini)",
    re.DOTALL,
)
_FOLDER = re.compile(r"_temporary|_spark_metadata|_delta_log|__MACOSX")
_TABLE_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}
_ICEBERG_LOG = re.compile(r"(?:v\d+|\d{5}-[-0-9a-f]{36})(?:\.gz)?\.metadata\.json")


class NameFilter:
    """Decides for one listing, and notes what it has met."""

    def __init__(self, *, dots: bool = True, markers: bool = True, files: bool = True) -> None:
        """The options say what it leaves out. Without `files`, that is only folders."""
        self.dots = dots
        self._markers = markers
        self._files = files
        self._example: str | None = None  # Of a name that was left out.
        self._table: str | None = None  # The kind whose log was seen, as in "a Hudi".

    def keeps_file(self, name: str, segment: str = "*") -> bool:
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
        """For a path that matches these segments. One that ends in a slash is a folder's."""
        *folders, name = path.split("/")
        inside = all(self.keeps_folder(folder, segments[:-1]) for folder in folders)
        return inside and (not name or self.keeps_file(name, segments[-1]))

    def no_match_hint(self) -> str:
        """Goes on from "No files match the pattern"."""
        if self._example is None:
            return ""
        return (
            f", apart from hidden names and writers' markers such as {self._example!r}. If a job "
            "writes there, check that it has finished. To read such a file, name it"
        )

    def table_problem(self, folder: str) -> str | None:
        """Such a table keeps the files of earlier versions, whose rows would come back."""
        return self._table and (
            f"{folder} holds {self._table} table. Only its log says which rows are current, and "
            "asyncpipe does not read that. Export the table as plain Parquet. Or, if no row was "
            "ever changed, deleted or compacted, name its files with a glob: '**/*.parquet'."
        )

    def _hides(self, name: str, markers: re.Pattern[str]) -> bool:
        if name in (".", ".."):  # As in the paths of a tar that was made of `.`.
            return False
        return self.dots if name[:1] == "." else self._markers and bool(markers.fullmatch(name))

    def _is_asked(self, name: str, segments: Sequence[str]) -> bool:
        """A glob has to spell a name's first dot, as in a shell, or a marker's `_` or `.crc`."""
        for segment in segments:
            spelled = name[0] in "._" and segment.startswith(name[0])
            spelled = spelled or (name[0] != "." and segment.endswith(".crc"))
            if segment == name or (spelled and fnmatchcase(name, segment)):
                return True
        self._example = min(self._example or name, name)
        return False
