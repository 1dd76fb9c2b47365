"""Bytes to lines of text, with the offset after each, and the encoding that a file is read in."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from asyncpipe.errors import FormatError
from asyncpipe.formats.records import MAX_OVERRUN_BYTES, Bad, too_large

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
_SET_ENCODING = 'Name its encoding, such as encoding="cp1252", "cp1250" or "shift_jis".'


def choose_encoding(head: bytes, given: str | None) -> str:
    """What a byte order mark says, else the `given` encoding, else UTF-8."""
    for mark, name in _BOMS.items():
        if head.startswith(mark):
            return name
    # UTF-16 often passes for UTF-8, but has a zero byte beside every sign and line end.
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
    # A stray carriage return ends no line. Old Macs' files have nothing else.
    bare = _QUOTED.sub("", text) if quoted else text  # A CSV's cells may hold either.
    seen = bare if len(head) < HEAD_BYTES else bare[:-1]
    return "\r" if "\r" in seen and "\n" not in bare else "\n"


class LineParser:
    """Lines without `newline`, but with any carriage return before it.

    `offset` and `number` are the end and the number of the line last given.
    """

    def __init__(self, offset: int, number: int, encoding: str, newline: str, limit: int) -> None:
        self.offset = offset
        self.number = number
        self._encoding = encoding
        self._limit = limit
        self._end = newline.encode(encoding)
        # This one names its character set once, for the whole file, and lines are decoded alone.
        self._preamble = b"\x1b$)C" if encoding == "iso2022_kr" else b""
        self._odd = b""  # Of a character that is split between chunks.
        self._parts: list[bytes] = []
        self._held = 0

    def feed(self, chunk: bytes) -> Iterator[str | Bad]:
        width = len(self._end)
        if width > 1:
            chunk = self._odd + chunk
            whole = len(chunk) - len(chunk) % width
            chunk, self._odd = chunk[:whole], chunk[whole:]
        start = seek = 0
        while (end := chunk.find(self._end, seek)) >= 0:
            if end % width:  # Halves of two other characters.
                seek = end + 1
                continue
            if (line := self._finish(chunk[start:end], width)) is not None:
                yield line
            start = seek = end + width
        if start < len(chunk) and self._held <= self._limit:
            self._parts.append(chunk[start:])
            if self._held + len(chunk) - start > self._limit:
                self._parts.clear()
                self.number += 1
                yield Bad(too_large(f"Line {self.number}", self._limit))
        self._held += len(chunk) - start
        if self._held > self._limit + MAX_OVERRUN_BYTES:
            raise FormatError(too_large(f"Line {self.number}, which does not end,", self._limit))

    def close(self) -> Iterator[str | Bad]:
        line = self._finish(self._odd, 0) if self._held or self._odd else None
        if line and line != "\x1a":  # DOS's end mark.
            yield line

    def _finish(self, data: bytes, ending: int) -> str | Bad | None:
        held, self._held = self._held, 0
        self.offset += held + len(data) + ending
        if held > self._limit:
            return None  # It has been counted and reported.
        self.number += 1
        if held:
            data, self._parts = b"".join([*self._parts, data]), []
        if len(data) > self._limit:
            return Bad(too_large(f"Line {self.number}", self._limit))
        try:
            line = (self._preamble + data).decode(self._encoding)
        except UnicodeError as error:
            reason = f"Line {self.number} is not {self._encoding} text ({error}). {_SET_ENCODING}"
            return Bad(reason, data.decode(self._encoding, "replace"))
        return line.removeprefix("\ufeff") if self.number == 1 else line


class RecordParser:
    """Makes records of lines. By itself, each line is one."""

    def feed(self, line: str | Bad, number: int) -> Any:
        """The record or `Bad` that this line completes, or `NO_RECORD`."""
        return line.removesuffix("\r") if isinstance(line, str) else line

    def close(self) -> Bad | None:
        return None
