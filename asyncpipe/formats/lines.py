"""Splits bytes into lines of text, and keeps the byte offset from which to resume."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.records import MAX_OVERRUN_BYTES, BadRecord, too_large

HEAD_BYTES = 64 << 10
NO_RECORD = object()

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_QUOTED = re.compile(r'"[^"]*(?:"|$)')
SET_ENCODING = 'Name its encoding, such as encoding="cp1252", "cp1250" or "shift_jis".'


def choose_encoding(head: bytes, given: str | None) -> str:
    """The byte order mark's encoding if there is one, else the `given` one, else UTF-8."""
    for mark, name in _BOMS.items():
        if head.startswith(mark):
            return name
    # UTF-16 often decodes as UTF-8 without an error, but has a zero byte in each ASCII character.
    start = head[: head.find(b"\n") + 3 if b"\n" in head else None].rstrip(b"\0")
    if given is None and (4 * start.count(0) > len(start) or b"\n\0" in start or b"\0\n" in start):
        raise FormatError(
            "Its first line has zero bytes, so it is damaged or is not UTF-8 text. If it is "
            'text, name its encoding, such as encoding="utf-16-le" or "utf-16-be".'
        )
    if given not in ("utf-16", "utf-32"):
        return given or "utf-8"
    if head[::2].count(0) > head[1::2].count(0) and given == "utf-16":
        raise FormatError(
            "It has no byte order mark, and may be big-endian. Say which it is, with "
            'encoding="utf-16-be" or "utf-16-le".'
        )
    return f"{given}-le"


def choose_newline(head: bytes, encoding: str, quoted: bool) -> str:
    """The character that ends lines, from a file's first bytes."""
    text = head.decode(encoding, "ignore")
    # CR ends lines only in a file with no LF at all, as classic Mac OS wrote them.
    bare = _QUOTED.sub("", text) if quoted else text  # A CSV's cells may hold either.
    seen = bare if len(head) < HEAD_BYTES else bare[:-1]
    return "\r" if "\r" in seen and "\n" not in bare else "\n"


class LineParser:
    """Yields lines without their `newline`. The CR of a CRLF is left for the caller to remove.

    `offset` is the byte after the last line yielded, `number` is that line's number, and `data`
    its bytes, unless it is over the limit.
    """

    def __init__(self, offset: int, number: int, encoding: str, newline: str, limit: int) -> None:
        self.offset = offset
        self.number = number
        self.data = b""
        self._encoding = encoding
        self._limit = limit
        self._end = newline.encode(encoding)
        # ISO-2022-KR declares its character set once per file, but each line is decoded separately.
        self._preamble = b"\x1b$)C" if encoding == "iso2022_kr" else b""
        self._partial_char = b""  # The start of a UTF-16 or UTF-32 unit that a chunk ended in.
        self._parts: list[bytes] = []
        self._pending = 0  # The bytes so far of a line that spans chunks.

    def feed(self, chunk: bytes) -> Iterator[str | BadRecord]:
        width = len(self._end)
        if width > 1:
            chunk = self._partial_char + chunk
            whole = len(chunk) - len(chunk) % width
            chunk, self._partial_char = chunk[:whole], chunk[whole:]
        start = seek = 0
        while (end := chunk.find(self._end, seek)) >= 0:
            if end % width:  # Not a newline: the match straddles two characters.
                seek = end + 1
                continue
            if (line := self._finish(chunk[start:end], width)) is not None:
                yield line
            start = seek = end + width
        if start < len(chunk) and self._pending <= self._limit:
            self._parts.append(chunk[start:])
            if self._pending + len(chunk) - start > self._limit:
                self._parts.clear()
                self.number += 1
                yield BadRecord(too_large(f"Line {self.number}", self._limit))
        self._pending += len(chunk) - start
        if self._pending > self._limit + MAX_OVERRUN_BYTES:
            raise FormatError(too_large(f"Line {self.number}, which does not end,", self._limit))

    def close(self) -> Iterator[str | BadRecord]:
        line = self._finish(self._partial_char, 0) if self._pending or self._partial_char else None
        if line and line != "\x1a":  # DOS's end mark.
            yield line

    def _finish(self, data: bytes, ending: int) -> str | BadRecord | None:
        pending, self._pending = self._pending, 0
        self.offset += pending + len(data) + ending
        if pending > self._limit:
            return None  # `feed` has already counted and reported this line.
        self.number += 1
        if pending:
            data, self._parts = b"".join([*self._parts, data]), []
        if len(data) > self._limit:
            return BadRecord(too_large(f"Line {self.number}", self._limit))
        self.data = data
        try:
            line = (self._preamble + data).decode(self._encoding)
        except UnicodeError as error:
            reason = f"Line {self.number} is not {self._encoding} text ({error}). {SET_ENCODING}"
            return BadRecord(reason, data.decode(self._encoding, "replace"))
        return line.removeprefix("\ufeff") if self.number == 1 else line


class RecordParser:
    """Turns lines into records. In this base class each line is a record."""

    within_a_record = False  # Whether the lines so far have left one unfinished.

    def feed(self, line: str | BadRecord, number: int) -> Any:
        """The record or `BadRecord` that this line completes, or `NO_RECORD`."""
        return line.removesuffix("\r") if isinstance(line, str) else line

    def close(self) -> BadRecord | None:
        return None
