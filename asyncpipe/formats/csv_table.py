"""A CSV file's rows as dicts of text."""

from collections import Counter
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.csv_layout import CsvOptions, Layout, is_blank
from asyncpipe.formats.csv_rows import RowParser
from asyncpipe.formats.lines import NO_RECORD, RecordParser
from asyncpipe.formats.records import Bad


class Table(RecordParser):
    def __init__(self, layout: Layout, newline: str, options: CsvOptions, limit: int) -> None:
        self._layout = layout
        self._rows = RowParser(layout.delimiter, newline, limit, options.quoted)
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
        places = {name: place for place, name in enumerate(names)}
        self._picks = [(name, places[name]) for name in wanted if names]
        self._unnamed = [place for place, name in enumerate(names) if name is None]
        self._needed = 1 + max((places[name] for name in named), default=-1)

    def feed(self, line: str | Bad, number: int) -> Any:
        if number <= self._layout.lines_before_data:
            return NO_RECORD
        cells = self._rows.feed(line, number)
        if not isinstance(cells, list):
            return cells or NO_RECORD
        # Quotes make an empty cell a value, where it is the only one.
        if is_blank(cells) and not (len(self._layout.names) == 1 and '"' in str(line)):
            return NO_RECORD
        if (len(cells) != self._needed or self._unnamed) and (bad := self._misfit(cells)):
            return bad
        return {name: cells[place] for name, place in self._picks}

    def close(self) -> Bad | None:
        return self._rows.close()

    def _misfit(self, cells: list[str]) -> Bad | None:
        row, width = f"The row at line {self._rows.first_line}", len(self._layout.names)
        if len(cells) < self._needed or any(cell.strip() for cell in cells[width:]):
            return Bad(
                f"{row} has {len(cells)} cells, but the header has {width}. It is cut or damaged, "
                f"or the delimiter is not {self._layout.delimiter!r} (set delimiter=), or the "
                "header is another line (set skip_lines=)."
            )
        if any(cells[place].strip() for place in self._unnamed if place < len(cells)):
            return Bad(f"{row} has a value in a column without a name. Name them all with names=.")
        return None
