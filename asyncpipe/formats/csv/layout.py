"""Works out a CSV file's delimiter and header from its first lines, or says what to set."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median_high
from typing import NamedTuple, TypeAlias

from asyncpipe.errors import FormatError
from asyncpipe.formats.csv.rows import RowParser, maybe_merged, outside_quotes
from asyncpipe.formats.records import BadRecord

_Lines: TypeAlias = Sequence[str | BadRecord]

_DELIMITERS = ",;\t|"
_ROWS, _CELLS = 100, 1 << 20  # Detection looks at no more than this.
_ENOUGH_ROWS = 8
_MAX_TITLE_ROWS = 20
_FEATURES = tuple(map(re.compile, (r"^[-+]?[\d.]", r"\d", r"\w[./@]\w", r"\w \w+ \w", r"^[A-Z]")))
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_DECLARED = re.compile(r'"?sep=(.)"?\r?')  # Excel's own first line.


@dataclass(frozen=True)
class CsvOptions:
    delimiter: str | None
    columns: tuple[str, ...] | None
    names: tuple[str, ...] | None
    skip_lines: int | None
    quoted: bool | None  # None parses quotes, but refuses a row that stray quotes may have merged.

    def checks_merged_rows(self, delimiter: str) -> bool:
        # Commas and semicolons are common in text, so writers that use them always quote properly.
        return self.quoted is None and delimiter not in ",;"


class CsvLayout(NamedTuple):
    delimiter: str
    names: tuple[str | None, ...]  # None marks an unnamed column, whose cells must be empty.
    lines_before_data: int
    spaced: bool = False  # Whether to strip the spaces after each delimiter, as in `a, b`.
    padded: bool = False  # Whether to strip those before it too, as in `a | b`.


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int
    after_gap: bool  # Whether a blank row comes just before it.

    @property
    def filled(self) -> list[int]:
        return [n for n, cell in enumerate(self.cells) if cell.strip()]


class _Candidate:
    """The first rows, parsed with one possible delimiter. The highest `rank` wins."""

    def __init__(self, lines: _Lines, skip: int, parser: RowParser, options: CsvOptions) -> None:
        self.delimiter, self.spaced, self.padded = parser.delimiter, parser.spaced, False
        self.rows: list[_Row] = []
        self.bad: list[tuple[int, BadRecord]] = []
        self.header = 0  # An index into `rows`.
        self.ambiguity: str | None = None  # The error to raise, if another row could be the header.
        gap, cells = False, 0
        for number, line in enumerate(lines[skip:], skip + 1):
            row = parser.feed(line, number)
            if isinstance(row, BadRecord):
                self.bad.append((parser.first_line, row))
            elif row is not None and not is_blank(row):
                self.rows.append(_Row(row, parser.first_line, number, gap))
                cells += len(row)
            gap = gap if row is None else isinstance(row, list) and is_blank(row)
            if len(self.rows) + len(self.bad) == _ROWS or cells > _CELLS:
                break
        if not self.rows and (unclosed := parser.close()):
            self.bad.append((parser.first_line, unclosed))
        if options.skip_lines is None and options.names is None:
            _find_header(self)

    @property
    def width(self) -> int:
        return len(self.rows[self.header].cells) if self.rows else 0

    @property
    def rank(self) -> tuple[object, ...]:
        table = self.rows[self.header :]
        fitting = sum(len(row.cells) == self.width for row in table)
        share = fitting / (len(table) + len(self.bad))
        return round(share, 1), self.ambiguity is None, self.delimiter != "|", -self.header


def is_blank(cells: list[str]) -> bool:
    return not cells[0].strip() and not "".join(cells).strip()


def find_layout(
    lines: _Lines, newline: str, options: CsvOptions, name: str, whole: bool
) -> CsvLayout | None:
    """None if these lines are too few to tell, and are not the `whole` file."""
    skip, delimiter = options.skip_lines or 0, options.delimiter
    if lines and isinstance(lines[0], str) and (declared := _DECLARED.fullmatch(lines[0])):
        skip, delimiter = max(skip, 1), delimiter or declared[1]
    usual = "\t" if ".tsv" in name.lower() else ","  # Tried first, so a single column gets it.
    delimiters = delimiter or usual + _DELIMITERS.replace(usual, "")
    candidates = [_read(lines, skip, each, newline, options) for each in delimiters]
    if not whole and len(candidates[0].rows) + len(candidates[0].bad) < _ENOUGH_ROWS:
        return None
    best = _choose(candidates)
    header = best.rows[best.header] if best.rows else None
    if options.names is not None:
        return CsvLayout(best.delimiter, options.names, skip, best.spaced, best.padded)
    if best.bad and (header is None or best.bad[0][0] < header.first_line):
        raise FormatError(best.bad[0][1].reason)
    if header is None:
        return CsvLayout(best.delimiter, (), skip)
    if best.ambiguity is not None:
        raise FormatError(best.ambiguity)
    first, last = header.first_line, header.last_line
    widths = {str(lines[number - 1]).count(best.delimiter) + 1 for number in (first, last)}
    if first < last and options.checks_merged_rows(best.delimiter) and min(widths) >= best.width:
        raise FormatError(maybe_merged(first, last))
    below = best.rows[best.header + 1 :]
    used = {n for row in below for n in row.filled}
    names = (cell.strip() or ("" if n in used else None) for n, cell in enumerate(header.cells))
    return CsvLayout(best.delimiter, tuple(names), header.last_line, best.spaced, best.padded)


def _read(
    lines: _Lines, skip: int, delimiter: str, newline: str, options: CsvOptions
) -> _Candidate:
    """Strips the spaces after delimiters only if the header and every row have them."""
    spaced = delimiter + " "
    parser = partial(RowParser, delimiter, newline, 1 << 62, options.quoted is not False)
    if delimiter != " " and any(spaced in str(line) for line in lines[skip : skip + _ROWS]):
        candidate = _Candidate(lines, skip, parser(spaced=True), options)
        table = candidate.rows[candidate.header :]
        texts = ["".join(map(str, lines[row.first_line - 1 : row.last_line])) for row in table]
        if options.names is not None and skip:  # The header that the names replace.
            texts += map(str, lines[skip - 1 : skip])
        if options.quoted is not False:
            texts = list(map(outside_quotes, texts))
        sign = re.escape(delimiter)
        tight = re.compile(f'{sign}[^ \\r"{sign}]')  # An empty or quoted cell may lack its space.
        if texts and spaced in texts[0] and not any(map(tight.search, texts)):
            candidate.padded = not any(re.search(f"[^ ]{sign}", text) for text in texts)
            return candidate
    return _Candidate(lines, skip, parser(spaced=False), options)


def _choose(candidates: list[_Candidate]) -> _Candidate:
    tables = [candidate for candidate in candidates if candidate.width > 1]
    if not tables:
        return candidates[0]
    best = max(candidate.rank for candidate in tables)
    first, *others = (candidate for candidate in tables if candidate.rank == best)
    if others and first.ambiguity is None:
        raise FormatError(
            f"Both {first.delimiter!r} and {others[0].delimiter!r} divide its rows evenly. "
            "Say which is meant, with delimiter=."
        )
    return first


def _find_header(candidate: _Candidate) -> None:
    """Takes the first row as wide as the table for the header, and any above it for a title."""
    rows = candidate.rows
    if len(rows) < 2:
        return
    counts = Counter(len(row.cells) for row in rows)
    first = len(rows[0].cells)
    usual = max(counts, key=lambda count: (counts[count], count == first > 1, count))
    # The table's width is the median, so that one stray note beside it does not count.
    span = median_high(row.filled[-1] for row in rows if len(row.cells) == usual)
    candidate.header = at = next(n for n, row in enumerate(rows) if row.filled[-1] >= span)
    header = rows[at or 1]
    if at:
        if _is_title(rows[:at], header, rows[at + 1 :]):
            return
    elif not _may_be_title(rows):
        return
    line = rows[0].first_line
    candidate.ambiguity = (
        f"Its header may be line {line} ({_shown(rows[0], candidate)}), or line "
        f"{header.first_line} ({_shown(header, candidate)}) below a title. Say which, with "
        f"skip_lines={line - 1} or skip_lines={header.first_line - 1}, and with delimiter= if it "
        f"is not {candidate.delimiter!r}."
    )


def _is_title(title: list[_Row], header: _Row, below: list[_Row]) -> bool:
    """Whether the narrow rows at the top are surely a title. They could also be a header with too
    few names, or the header of a single column whose values contain the delimiter."""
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
    """Whether the first row looks like a title even though it is as wide as the table."""
    first, second, *below = rows
    set_apart = second.after_gap and not any(row.after_gap for row in below)
    if not below or not (set_apart or first.cells[0].startswith("# ")):
        return False
    return " " in first.cells[0].strip() if len(first.cells) == 1 else _stands_out(second, below)


def _stands_out(row: _Row, below: list[_Row]) -> bool:
    """Whether `row` looks like a header: its cell lacks a feature that all values below it have."""
    for column, cell in enumerate(row.cells):
        values = [r.cells[column].strip() for r in below if column < len(r.cells)]
        values = list(filter(None, values))
        for feature in _FEATURES:
            if values and not feature.search(cell.strip()) and all(map(feature.search, values)):
                return True
    return False


def _shown(row: _Row, candidate: _Candidate) -> str:
    return repr(candidate.delimiter.join(row.cells)[:40])
