"""Lines to rows of cells, by the `csv` module, without ever waiting inside it for a line."""

import importlib.util
import sys
from typing import Any

from asyncpipe.formats.records import Bad, too_large

_UNQUOTED = "If its cells are never quoted, pass quoted=False."
_STRAY_TEXT = f"text after a closing quote. A quote inside a cell must be doubled. {_UNQUOTED}"


def _own_csv() -> Any:
    """The field size limit is global to the module, so this copy leaves the caller's alone."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_csv = _own_csv()


class RowParser:
    def __init__(self, delimiter: str, newline: str, limit: int, quoted: bool) -> None:
        self.first_line = 0  # Of the row last given, or of the one that is open.
        self._delimiter = delimiter
        self._newline = newline
        self._limit = limit
        self._quoted = quoted
        self._open = False  # Whether the last line ended inside quotes.
        self._lines: list[str] | None = []  # None for a row that has been reported.
        self._size = 0

    def feed(self, line: str | Bad, number: int) -> list[str] | Bad | None:
        """The row that this line completes, if any."""
        if not self._open:
            self.first_line, self._lines, self._size = number, [], 0
        if isinstance(line, str) and "\0" in line:
            line = Bad(f"Line {number} holds a zero byte, so it is damaged or is not text.")
        if isinstance(line, Bad):
            return self._give_up(line)
        if not self._quoted or not (self._open or '"' in line or "\r" in line[:-1]):
            return line.removesuffix("\r").split(self._delimiter)
        line += self._newline
        try:
            # To go on inside quotes is the same as to open them, so no line is parsed thrice.
            cells = self._parse(['"' + line if self._open else line])
        except _csv.Error as error:
            self._open = False
            span = "" if number == self.first_line else f", which runs on to line {number},"
            fault = "a carriage return outside quotes." if "new-line" in str(error) else _STRAY_TEXT
            return self._give_up(Bad(f"The row at line {self.first_line}{span} has {fault}"))
        continued, self._open = self._open, cells is None
        if self._lines is None:
            return None
        if self._open or continued:
            self._lines.append(line)
            self._size += len(line)
            if self._size > self._limit:
                row = f"The row at line {self.first_line}, whose quote may never be closed,"
                return self._give_up(Bad(too_large(row, self._limit)))
        return self._parse(self._lines) if continued and not self._open else cells

    def close(self) -> Bad | None:
        if not self._open:
            return None
        return self._give_up(
            Bad(
                f"A quote in the row at line {self.first_line} is never closed: the file is cut "
                f"short, or a cell begins with a stray quote. {_UNQUOTED}"
            )
        )

    def _give_up(self, bad: Bad) -> Bad | None:
        lines, self._lines = self._lines, None
        return None if lines is None else bad

    def _parse(self, lines: list[str]) -> list[str] | None:
        try:
            return next(_csv.reader(lines, delimiter=self._delimiter, strict=True)) or [""]
        except _csv.Error as error:
            if "unexpected end of data" in str(error):
                return None
            raise
