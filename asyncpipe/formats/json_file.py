"""Parses a file of one JSON value: an array element by element, and anything else whole."""

import codecs
from collections.abc import Iterator
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.json_marks import Delimiters
from asyncpipe.formats.json_text import JsonSyntaxError, NotJsonLines, parse_json, value_end
from asyncpipe.formats.lines import SET_ENCODING
from asyncpipe.formats.records import MAX_OVERRUN_BYTES, BadRecord, too_large

_BLANK = " \t\r\n\ufeff\x1a"  # With the byte order mark, and DOS's end mark.
_VALUE_STARTS = ("[", "{", '"', "-", *"0123456789", "true", "false", "null", "NaN", "Infinity")
_SHOWN_CHARS = 16


class NotOneJsonValue(NotJsonLines):
    """It too needs another reader, so `on_error="skip"` does not skip it."""


def start_of_array(head: bytes, encoding: str) -> int | None:
    """The offset of the file's `[`, or None if it begins with another value."""
    text = head.decode(encoding, "replace").lstrip(_BLANK)[:_SHOWN_CHARS]
    if not any(start.startswith(text[: len(start)]) for start in _VALUE_STARTS):
        raise FormatError(
            f"It is not JSON: it starts {text!r}. If a comment, a variable's name or other text "
            "stands before the value, remove that."
        )
    return head.find("[".encode(encoding)) if text.startswith("[") else None


def is_blank(head: bytes, encoding: str) -> bool:
    return not head.decode(encoding, "replace").strip(_BLANK)


def refuse_json_lines(head: bytes, encoding: str) -> None:
    """Raises if a second value follows the first within these bytes."""
    text = head.decode(encoding, "replace").strip(_BLANK)
    if 0 < (end := value_end(text)) < len(text):
        _refuse_another_value(text[end:])


def _refuse_another_value(rest: str) -> None:
    value = rest.lstrip(_BLANK)
    if value.startswith(_VALUE_STARTS) and set(rest[: -len(value)]) & {"\n", "\r"}:
        raise NotOneJsonValue(
            "It has several JSON values, as JSONL does, and not one. Use read_jsonl(). If a value "
            "takes several lines, first convert it with jq -c '.'."
        )


def value_in(data: bytes, encoding: str) -> Any:
    """`data` must be the very bytes that a parser has found a good record in."""
    return parse_json(_decoded(data, encoding).strip(_BLANK))


def _decoded(data: bytes, encoding: str, errors: str = "strict") -> str:
    # ISO-2022-KR declares its character set once per file, but each element is decoded separately.
    return (b"\x1b$)C" + data if encoding == "iso2022_kr" else data).decode(encoding, errors)


def _record_in(data: bytes, encoding: str, start: int | None) -> Any:
    """Bad syntax raises: after it, what looks like an element may be a part of another."""
    try:
        return value_in(data, encoding)
    except UnicodeError as error:
        reason = f"is not {encoding} text ({error}). {SET_ENCODING}"
        text = _decoded(data, encoding, "replace").strip(_BLANK)
        is_whole = value_end(text) == len(text)
    except FormatError as error:
        reason, is_whole = f"{error.args[0]}.", not isinstance(error, JsonSyntaxError)
    reason = f"{'It' if start is None else _element_at(start)} {reason}"
    if not is_whole:
        raise FormatError(reason)
    return BadRecord(reason)


def _element_at(start: int) -> str:
    return f"The element at byte {start:,}"


class WholeValueParser:
    """Yields the file's one value. `data` is then its bytes, and `offset` is where they end."""

    def __init__(self, encoding: str, limit: int) -> None:
        self.offset = 0
        self.data = b""
        self._encoding = encoding
        self._limit = limit
        self._parts: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Any]:
        self._parts.append(chunk)
        self.offset += len(chunk)
        if self.offset > self._limit:
            refuse_json_lines(b"".join(self._parts)[: self._limit], self._encoding)
            what = "It is no array, so it is read as one value. That"
            raise FormatError(too_large(what, self._limit))
        return iter(())

    def close(self) -> Iterator[Any]:
        self.data, self._parts = b"".join(self._parts), []
        try:
            record = _record_in(self.data, self._encoding, None)
        except FormatError:
            refuse_json_lines(self.data, self._encoding)
            raise
        yield record


class ElementParser:
    """Yields an array's elements. It is fed the file from `offset`, where a delimiter is.

    `data` is the bytes of the last element, and `offset` the place of the delimiter after it. An
    element waits for that delimiter, since a number that was cut would still parse.
    """

    def __init__(self, offset: int, encoding: str, limit: int) -> None:
        self.offset = self._fed = offset
        self.data = b""
        self._encoding = encoding
        self._limit = limit
        self._delimiters = Delimiters(encoding)
        self._start: int | None = None  # Of the open element.
        self._bracket: int | None = None  # Where the array's [ ends, if this parser has met it.
        self._parts: list[bytes] = []  # What earlier chunks had of it, unless it is over the limit.
        self._partial_unit = b""
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        self._rest = ""  # What follows the array, with any white space cut short.

    def feed(self, chunk: bytes) -> Iterator[Any]:
        if self._delimiters.closed:
            self._check_rest(chunk)
            return
        width, encoding, limit = self._delimiters.width, self._encoding, self._limit
        chunk = self._partial_unit + chunk
        whole = len(chunk) - len(chunk) % width
        units, self._partial_unit = chunk[:whole], chunk[whole:]
        base, begin, self._fed = self._fed, 0, self._fed + whole
        ends = self._delimiters.find(units) if units else []
        last = ends[-1] if self._delimiters.closed else None
        for end in ends:
            start, self.offset = self._start, base + end
            data, begin, self._start = units[begin:end], end + width, base + end + width
            if self._parts:
                data, self._parts = b"".join([*self._parts, data]), []
            if start is None:
                self._bracket = self._start if units[end:begin] == "[".encode(encoding) else None
            elif self.offset - start > limit:
                yield from self._over_the_limit(start, base, self.offset)
            elif end != last or self._has_last_element(start, data, units[end:begin]):
                self.data = data
                yield _record_in(data, encoding, start)
        if last is not None:
            self._check_rest(chunk[begin:])
        elif self._start is not None and self._fed - self._start > limit:
            self._parts = []
            yield from self._over_the_limit(self._start, base, self._fed)
        elif begin < whole:
            self._parts.append(units[begin:])

    def close(self) -> Iterator[Any]:
        if not self._delimiters.closed:
            raise FormatError(
                f"It is cut short at byte {self._fed + len(self._partial_unit):,}, before the end "
                f"of its array, or else the element at byte {self._start or self.offset:,} lacks a "
                "quote or a bracket."
            )
        self._check_rest(b"", is_last=True)
        return iter(())

    def _has_last_element(self, start: int, data: bytes, closer: bytes) -> bool:
        if closer != "]".encode(self._encoding):
            raise FormatError(f"It is damaged: its array ends with }} at byte {self.offset:,}.")
        if (has_none := is_blank(data, self._encoding)) and start != self._bracket:
            raise FormatError(
                f"It has a comma before the ] at byte {self.offset:,}, which JSON forbids."
            )
        return not has_none

    def _over_the_limit(self, start: int, before: int, now: int) -> Iterator[BadRecord]:
        """The element has grown from `before` to `now`. It is reported once, as it passes."""
        if before - start <= self._limit:
            yield BadRecord(too_large(_element_at(start), self._limit))
        if now - start > self._limit + MAX_OVERRUN_BYTES:
            raise FormatError(too_large(f"{_element_at(start)}, which does not end,", self._limit))

    def _check_rest(self, data: bytes, is_last: bool = False) -> None:
        rest = self._rest + self._decoder.decode(data, is_last)
        value = rest.lstrip(_BLANK)
        self._rest = "".join(set(rest[: len(rest) - len(value)])) + value
        if len(value) >= _SHOWN_CHARS or (value and is_last):
            _refuse_another_value(self._rest)
            raise FormatError(
                f"It goes on after its array, which ends at byte {self.offset:,}, with "
                f"{value[:_SHOWN_CHARS]!r}."
            )
