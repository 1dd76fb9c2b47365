"""Works out a CSV file's delimiter and header from its first lines, or says what to set."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from asyncpipe.errors import FormatError
from asyncpipe.formats.csv.rows import RowParser, maybe_merged, outside_quotes
from asyncpipe.formats.records import Bad

_DELIMITERS = ",;\t|"
_ROWS, _CELLS = 100, 1 << 20  # The most that is looked at.
_ENOUGH_ROWS = 8
_MAX_TITLE_ROWS = 20
_TRAITS = tuple(map(re.compile, (r"^[-+]?[\d.]", r"\d", r"\w[./@]\w", r"\w \w+ \w", r"^[A-Z]")))
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_DECLARED = re.compile(r'"?sep=(.)"?\r?')  # Excel's own first line.


@dataclass(frozen=True)
class CsvOptions:
    delimiter: str | None
    columns: tuple[str, ...] | None
    names: tuple[str, ...] | None
    skip_lines: int | None
    quoted: bool | None  # None reads quotes, but refuses a row that they may have merged.

    def doubts_quotes(self, delimiter: str) -> bool:
        # Text is full of commas and semicolons, so files that they divide do quote it.
        return self.quoted is None and delimiter not in ",;"


class Layout(NamedTuple):
    delimiter: str
    names: tuple[str | None, ...]  # None for a column that has no name, and so must be empty.
    lines_before_data: int
    spaced: bool = False  # Whether spaces follow each delimiter, and are no part of the values.
    padded: bool = False  # The same of spaces before it, as in `a | b`.


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int
    after_gap: bool

    @property
    def filled(self) -> list[int]:
        return [n for n, cell in enumerate(self.cells) if cell.strip()]


@dataclass
class _Reading:
    """The lines as one delimiter would have them."""

    delimiter: str
    rows: list[_Row]
    bad: list[tuple[int, Bad]]
    spaced: bool
    padded: bool = False
    header: int = 0
    doubt: str | None = None

    @property
    def width(self) -> int:
        return len(self.rows[self.header].cells) if self.rows else 0

    @property
    def rank(self) -> tuple[object, ...]:
        table = self.rows[self.header :]
        fitting = sum(len(row.cells) == self.width for row in table)
        share = fitting / (len(table) + len(self.bad))
        return round(share, 1), self.doubt is None, self.delimiter != "|", -self.header


def is_blank(cells: list[str]) -> bool:
    return not cells[0].strip() and not "".join(cells).strip()


def find_layout(
    lines: Sequence[str | Bad], newline: str, options: CsvOptions, name: str, whole: bool
) -> Layout | None:
    """None if these lines are too few to tell, and are not the `whole` file."""
    skip, delimiter = options.skip_lines or 0, options.delimiter
    if lines and isinstance(lines[0], str) and (declared := _DECLARED.fullmatch(lines[0])):
        skip, delimiter = max(skip, 1), delimiter or declared[1]
    usual = "\t" if ".tsv" in name.lower() else ","  # It comes first, and so is one column's.
    candidates = delimiter or usual + _DELIMITERS.replace(usual, "")
    readings = [_read_as_typed(lines, skip, each, newline, options) for each in candidates]
    if not whole and len(readings[0].rows) + len(readings[0].bad) < _ENOUGH_ROWS:
        return None
    best = _choose(readings)
    header = best.rows[best.header] if best.rows else None
    if options.names is not None:
        return Layout(best.delimiter, options.names, skip, best.spaced, best.padded)
    if best.bad and (header is None or best.bad[0][0] < header.first_line):
        raise FormatError(best.bad[0][1].reason)
    if header is None:
        return Layout(best.delimiter, (), skip)
    if best.doubt is not None:
        raise FormatError(best.doubt)
    first, last = header.first_line, header.last_line
    widths = {str(lines[number - 1]).count(best.delimiter) + 1 for number in (first, last)}
    if first < last and options.doubts_quotes(best.delimiter) and min(widths) >= best.width:
        raise FormatError(maybe_merged(first, last))
    below = best.rows[best.header + 1 :]
    used = {n for row in below for n in row.filled}
    names = (cell.strip() or ("" if n in used else None) for n, cell in enumerate(header.cells))
    return Layout(best.delimiter, tuple(names), header.last_line, best.spaced, best.padded)


def _read_as_typed(
    lines: Sequence[str | Bad], skip: int, delimiter: str, newline: str, options: CsvOptions
) -> _Reading:
    """Without the spaces after delimiters, if the header and all the rows have them."""
    spaced = delimiter + " "
    if delimiter != " " and any(spaced in str(line) for line in lines[skip : skip + _ROWS]):
        reading = _read(lines, skip, delimiter, newline, options, True)
        table = reading.rows[reading.header :]
        texts = ["".join(map(str, lines[row.first_line - 1 : row.last_line])) for row in table]
        if options.names is not None and skip:  # The header that the names replace.
            texts += map(str, lines[skip - 1 : skip])
        if options.quoted is not False:
            texts = list(map(outside_quotes, texts))
        sign = re.escape(delimiter)
        tight = re.compile(f'{sign}[^ \\r"{sign}]')  # An empty or quoted cell may lack its space.
        if texts and spaced in texts[0] and not any(map(tight.search, texts)):
            reading.padded = not any(re.search(f"[^ ]{sign}", text) for text in texts)
            return reading
    return _read(lines, skip, delimiter, newline, options, False)


def _read(
    lines: Sequence[str | Bad],
    skip: int,
    delimiter: str,
    newline: str,
    options: CsvOptions,
    spaced: bool,
) -> _Reading:
    reading = _Reading(delimiter, [], [], spaced)
    parser = RowParser(delimiter, newline, 1 << 62, options.quoted is not False, spaced)
    gap, cells = False, 0
    for number, line in enumerate(lines[skip:], skip + 1):
        row = parser.feed(line, number)
        if isinstance(row, Bad):
            reading.bad.append((parser.first_line, row))
        elif row is not None and not is_blank(row):
            reading.rows.append(_Row(row, parser.first_line, number, gap))
            cells += len(row)
        gap = gap if row is None else isinstance(row, list) and is_blank(row)
        if len(reading.rows) + len(reading.bad) == _ROWS or cells > _CELLS:
            break
    if not reading.rows and (unclosed := parser.close()):
        reading.bad.append((parser.first_line, unclosed))
    if options.skip_lines is None and options.names is None:
        _find_header(reading)
    return reading


def _choose(readings: list[_Reading]) -> _Reading:
    tables = [reading for reading in readings if reading.width > 1]
    if not tables:
        return readings[0]
    best = max(reading.rank for reading in tables)
    first, *others = (reading for reading in tables if reading.rank == best)
    if others and first.doubt is None:
        raise FormatError(
            f"Both {first.delimiter!r} and {others[0].delimiter!r} divide its rows evenly. "
            "Say which is meant, with delimiter=."
        )
    return first


def _find_header(reading: _Reading) -> None:
    """The header is the first row that is as wide as the table. What is above it is a title."""
    rows = reading.rows
    if len(rows) < 2:
        return
    counts = Counter(len(row.cells) for row in rows)
    first = len(rows[0].cells)
    usual = max(counts, key=lambda count: (counts[count], count == first > 1, count))
    # As most rows are, so that one stray note beside the table does not pass for its header.
    span = median_high(row.filled[-1] for row in rows if len(row.cells) == usual)
    reading.header = at = next(n for n, row in enumerate(rows) if row.filled[-1] >= span)
    header = rows[at or 1]
    if at:
        if _is_title(rows[:at], header, rows[at + 1 :]):
            return
    elif not _may_be_title(rows):
        return
    line = rows[0].first_line
    reading.doubt = (
        f"Its header may be line {line} ({_shown(rows[0], reading)}), or line {header.first_line} "
        f"({_shown(header, reading)}) below a title. Say which, with skip_lines={line - 1} or "
        f"skip_lines={header.first_line - 1}, and with delimiter= if it is not "
        f"{reading.delimiter!r}."
    )


def _is_title(title: list[_Row], header: _Row, below: list[_Row]) -> bool:
    """Else it may be a header with too few names, or that of one column that holds delimiters."""
    if len(title) > _MAX_TITLE_ROWS or any(_NUMBER.fullmatch(cell) for cell in header.cells):
        return False
    if header.after_gap and not (below and all(row.after_gap for row in below[:2])):
        return True
    texts = [row.cells[row.filled[0]].strip() for row in title]
    if any(len(row.filled) > 1 and text[0] != "#" for row, text in zip(title, texts, strict=True)):
        return False
    too_long_for_a_name = len(texts[0].split()) > 2 and not header.cells[-1].startswith(" ")
    names = [all(map(_PLAIN_NAME.fullmatch, row.cells)) for row in (header, *below)]
    only_header_has_names = " " in texts[0] and names[0] and not any(names[1:])
    return too_long_for_a_name or only_header_has_names or _stands_out(header, below)


def _may_be_title(rows: list[_Row]) -> bool:
    """Of a first row that is as wide as the table."""
    first, second, *below = rows
    set_apart = second.after_gap and not any(row.after_gap for row in below)
    if not below or not (set_apart or first.cells[0].startswith("# ")):
        return False
    return " " in first.cells[0].strip() if len(first.cells) == 1 else _stands_out(second, below)


def _stands_out(row: _Row, below: list[_Row]) -> bool:
    """Whether some column's values all share a trait that this row's cell lacks."""
    for place, cell in enumerate(row.cells):
        values = [r.cells[place].strip() for r in below if place < len(r.cells)]
        values = list(filter(None, values))
        for trait in _TRAITS:
            if values and not trait.search(cell.strip()) and all(map(trait.search, values)):
                return True
    return False


def _shown(row: _Row, reading: _Reading) -> str:
    return repr(reading.delimiter.join(row.cells)[:40])
