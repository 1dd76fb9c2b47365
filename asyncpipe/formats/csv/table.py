"""A CSV file's rows as dicts of text."""

from collections import Counter
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.csv.layout import CsvLayout, CsvOptions, is_blank
from asyncpipe.formats.csv.rows import UNQUOTED, RowParser, maybe_merged
from asyncpipe.formats.lines import NO_RECORD, RecordParser
from asyncpipe.formats.records import BadRecord


class CsvParser(RecordParser):
    def __init__(self, layout: CsvLayout, newline: str, options: CsvOptions, limit: int) -> None:
        self._layout = layout
        quoted = options.quoted is not False
        self._rows = RowParser(layout.delimiter, newline, limit, quoted, layout.spaced)
        self._check_merges = options.checks_merged_rows(layout.delimiter)
        names = layout.names
        named = [name for name in names if name is not None]
        wanted = options.columns or named
        counts = Counter(named)
        if names and (missing := [name for name in wanted if name not in counts]):
            raise FormatError(f"It has no column {missing[0]!r}. Its columns are {named}.")
        if twice := [name for name in wanted if counts[name] > 1]:
            what = f"called {twice[0]!r}" if twice[0] else "without a name"
            raise FormatError(
                f"It has several columns {what}. Choose others with columns=, or name them all "
                f"with names=[...] and skip_lines={layout.lines_before_data}."
            )
        columns = {name: column for column, name in enumerate(names)}
        self._picks = [(name, columns[name]) for name in wanted if names]
        self._unnamed = [column for column, name in enumerate(names) if name is None]
        self._needed = 1 + max((columns[name] for name in named), default=-1)

    def feed(self, line: str | BadRecord, number: int) -> Any:
        if number <= self._layout.lines_before_data:
            return NO_RECORD
        cells = self._rows.feed(line, number)
        if not isinstance(cells, list):
            return cells or NO_RECORD
        if self._check_merges and self._rows.lines and (bad := self._merged(self._rows.lines)):
            return bad
        # Skip blank rows. In a table of one column, though, `""` is a row with an empty value.
        if is_blank(cells) and not (len(self._layout.names) == 1 and '"' in str(line)):
            return NO_RECORD
        if (len(cells) != self._needed or self._unnamed) and (bad := self._misfit(cells)):
            return bad
        if self._layout.padded:
            cells = [cell.rstrip(" ") for cell in cells]
        return {name: cells[column] for name, column in self._picks}

    @property
    def within_a_record(self) -> bool:  # type: ignore[override]
        return self._rows.is_open

    def close(self) -> BadRecord | None:
        return self._rows.close()

    def _merged(self, lines: list[str]) -> BadRecord | None:
        """Two stray quotes merge the rows between them into one, which even has the right width.
        Suspect that when a multi-line row's first and last lines would each be a valid row."""
        if any(self._misfit(line.split(self._layout.delimiter)) for line in (lines[0], lines[-1])):
            return None
        first = self._rows.first_line
        return BadRecord(maybe_merged(first, first + len(lines) - 1))

    def _misfit(self, cells: list[str]) -> BadRecord | None:
        row, width = f"The row at line {self._rows.first_line}", len(self._layout.names)
        if len(cells) < self._needed or any(cell.strip() for cell in cells[width:]):
            hint = f" {UNQUOTED}" if self._rows.lines else ""
            return BadRecord(
                f"{row} has {len(cells)} cells, but the header has {width}. It is cut or damaged, "
                f"or the delimiter is not {self._layout.delimiter!r} (set delimiter=), or the "
                f"header is another line (set skip_lines=).{hint}"
            )
        if any(cells[column].strip() for column in self._unnamed if column < len(cells)):
            return BadRecord(
                f"{row} has a value in a column without a name. Name them all with names=."
            )
        return None
