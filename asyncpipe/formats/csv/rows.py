"""Parses lines into rows of cells. Lines are pushed in, since `csv.reader` can't await them."""

import importlib.util
import re
import sys
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.records import MAX_LINE_BYTES, MAX_OVERRUN_BYTES, BadRecord, too_large

UNQUOTED = "If its cells are never quoted, pass quoted=False."
# A cell or a line costs time and memory even if it is empty, so their numbers are limited too.
_MAX_CELLS = 1 << 20
_LINE_COST = 256  # Each line of a row counts as this many bytes toward the limit.
_QUOTED = re.compile(r'"[^"]*"')
_STRAY_TEXT = f"text after a closing quote. A quote inside a cell must be doubled. {UNQUOTED}"


def _own_csv() -> Any:
    """A private copy of `_csv`, so that raising its field size limit does not affect the user's."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_csv = _own_csv()


def outside_quotes(text: str) -> str:
    return _QUOTED.sub('"', text)


def maybe_merged(first: int, last: int) -> str:
    return (
        f"Lines {first} to {last} may be separate rows with bare quotes in their text, or one row "
        f"with a quoted cell. {UNQUOTED} If they are, pass quoted=True."
    )


class RowParser:
    """`spaced` drops the spaces that a cell begins with, so that a quote may follow them."""

    def __init__(
        self, delimiter: str, newline: str, limit: int, quoted: bool, spaced: bool
    ) -> None:
        self.first_line = 0  # The number of the current row's first line.
        self.lines: list[str] | None = []  # A multi-line row so far. None once it is rejected.
        self.delimiter = delimiter
        self._newline = newline
        self._limit = limit
        self._max_lines = max(limit, MAX_LINE_BYTES) // _LINE_COST
        self._quoted = quoted
        self.spaced = spaced
        self.is_open = False  # Whether the last line ended inside quotes.
        self._size = 0

    def feed(self, line: str | BadRecord, number: int) -> list[str] | BadRecord | None:
        """The row that this line completes, if any."""
        if not self.is_open:
            self.first_line, self.lines, self._size = number, [], 0
        if isinstance(line, str) and "\0" in line:
            line = BadRecord(
                f"Line {number} holds a zero byte, so it is damaged or is not text.", line
            )
        if isinstance(line, str):
            return self._scan(line, number)
        bad = self._reject(line)
        self._scan(line.text, number)  # Track its quotes, to find where the next row begins.
        return bad

    def _scan(self, line: str, number: int) -> list[str] | BadRecord | None:
        if self.is_open and '"' not in line:
            return self._add_line(line + self._newline, number)
        if len(line) > _MAX_CELLS and self._count_cells(line) > _MAX_CELLS:
            return self._reject(BadRecord(f"Line {number} has more than {_MAX_CELLS:,} cells."))
        if not self._quoted or not ('"' in line or "\r" in line[:-1]):
            split = line.removesuffix("\r").split(self.delimiter)
            return [cell.lstrip(" ") for cell in split] if self.spaced else split
        line += self._newline
        try:
            # Prefixing a quote continues an open cell without parsing the earlier lines again.
            cells = self._parse(['"' + line if self.is_open else line])
        except _csv.Error as error:
            self.is_open = False
            span = "" if number == self.first_line else f", which runs on to line {number},"
            fault = "a carriage return outside quotes." if "new-line" in str(error) else _STRAY_TEXT
            return self._reject(BadRecord(f"The row at line {self.first_line}{span} has {fault}"))
        continued, self.is_open = self.is_open, cells is None
        if not (self.is_open or continued):
            return cells
        bad = self._add_line(line, number)
        return bad if self.is_open or self.lines is None else self._parse(self.lines)

    def _add_line(self, line: str, number: int) -> BadRecord | None:
        """Adds a line to a multi-line row, and rejects the row once it passes a limit."""
        self._size += len(line)
        count = number - self.first_line + 1
        if self.lines is None:
            if self._size > self._limit + MAX_OVERRUN_BYTES or count > 2 * self._max_lines:
                raise FormatError(
                    f"A quote in the row at line {self.first_line} is still open at line {number}, "
                    f"so a cell may begin with a stray quote. {UNQUOTED}"
                )
            return None
        self.lines.append(line)
        if self._size <= self._limit and count <= self._max_lines:
            return None
        row = f"The row at line {self.first_line}, whose quote may never be closed,"
        if self._size <= self._limit:
            row += f" at {_LINE_COST} bytes for each of its {count:,} lines,"
        return self._reject(BadRecord(f"{too_large(row, self._limit)} {UNQUOTED}"))

    def _count_cells(self, line: str) -> int:
        bare = outside_quotes('"' * self.is_open + line + '"') if self._quoted else line
        return bare.count(self.delimiter) + 1

    def close(self) -> BadRecord | None:
        if not self.is_open:
            return None
        reason = (
            f"A quote in the row at line {self.first_line} is never closed: the file is cut "
            f"short, or a cell begins with a stray quote. {UNQUOTED}"
        )
        return self._reject(BadRecord(reason))

    def _reject(self, bad: BadRecord) -> BadRecord | None:
        lines, self.lines = self.lines, None
        return None if lines is None else bad

    def _parse(self, lines: list[str]) -> list[str] | None:
        try:
            rows = _csv.reader(
                lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True
            )
            return next(rows) or [""]
        except _csv.Error as error:
            if "unexpected end of data" in str(error):
                return None
            raise
