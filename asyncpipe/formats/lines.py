"""Bytes to lines of text, with the offset after each, in whatever encoding the file has."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from asyncpipe.formats.records import Bad, too_large

HEAD_BYTES = 64 << 10
NO_RECORD = object()
# Only ASCII so far. The first other byte settles whether it is UTF-8 or Windows-1252.
UNDECIDED = "undecided"
_GUESSED_1252 = "guessed cp1252"

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# What other code pages look like when they are read as Windows-1252: long runs of high bytes, or
# a capital or a rare sign straight after a small letter.
_NOT_1252 = re.compile(rb"[\x80-\xff]{4}|[a-z][\x82-\x84\x86-\x8c\x8e\x98\x9b\x9f\xc2\xc3]")
_QUOTED = re.compile(r'"[^"]*(?:"|$)')
_SET_ENCODING = 'Name its encoding, such as encoding="cp1252" or "shift_jis".'


def by_mark(head: bytes) -> str | None:
    return next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)


def text_style(head: bytes, given: str | None, default: str, quoted: bool) -> tuple[str, str]:
    """The encoding and the character that ends lines, from a file's first bytes."""
    marked = by_mark(head)
    if marked is None:  # In UTF-16, half the bytes of ASCII's signs and digits are zero.
        even, odd = head[:512:2].count(0), head[1:512:2].count(0)
        if max(even, odd) > 4 * min(even, odd) + len(head[:512]) // 8:
            marked = "utf-16-le" if odd > even else "utf-16-be"
    encoding = given or marked or default
    if encoding in ("utf-16", "utf-32"):
        encoding = marked if marked and marked.startswith(encoding) else f"{encoding}-le"
    if encoding == UNDECIDED and any(map(_is_multibyte_utf8, head.splitlines())):
        encoding = "utf-8"
    text = head.decode("latin-1" if encoding == UNDECIDED else encoding, "ignore")
    # A stray carriage return ends no line. Old Macs' files have nothing else.
    bare = _QUOTED.sub("", text) if quoted else text  # A CSV's cells may hold either.
    seen = bare if len(head) < HEAD_BYTES else bare[:-1]
    return encoding, "\r" if "\r" in seen and "\n" not in bare else "\n"


class LineParser:
    """Lines without `newline`, but with any carriage return before it.

    `offset` and `number` are the end and the number of the line last given.
    """

    def __init__(self, offset: int, number: int, encoding: str, newline: str, limit: int) -> None:
        self.offset = offset
        self.number = number
        self.encoding = encoding
        self.newline = newline
        self._limit = limit
        self._end = newline.encode("ascii" if encoding in (UNDECIDED, _GUESSED_1252) else encoding)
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
                yield Bad(too_large(f"Line {self.number + 1}", self._limit))
        self._held += len(chunk) - start

    def close(self) -> Iterator[str | Bad]:
        line = self._finish(self._odd, 0) if self._held or self._odd else None
        if line and line != "\x1a":  # DOS's end mark.
            yield line

    def _finish(self, data: bytes, ending: int) -> str | Bad | None:
        held, self._held = self._held, 0
        self.offset += held + len(data) + ending
        self.number += 1
        if held > self._limit:
            return None  # It has been reported.
        if held:
            data, self._parts = b"".join([*self._parts, data]), []
        if len(data) > self._limit:
            return Bad(too_large(f"Line {self.number}", self._limit))
        try:
            guessing = self.encoding in (UNDECIDED, _GUESSED_1252)
            line = self._guess(data) if guessing else data.decode(self.encoding)
        except UnicodeError as error:
            return Bad(f"Line {self.number} is not {self.encoding} text ({error}). {_SET_ENCODING}")
        return line.removeprefix("\ufeff") if self.number == 1 and type(line) is str else line

    def _guess(self, data: bytes) -> str | Bad:
        if data.isascii():
            return data.decode()
        if _is_multibyte_utf8(data):
            if self.encoding == UNDECIDED:
                self.encoding = "utf-8"
                return data.decode()
            doubt = "is UTF-8, but an earlier line was not"
        elif _NOT_1252.search(data) or _mixes_in_utf8(data):
            doubt = "is not UTF-8, and does not look like Windows-1252"
        else:
            try:
                text = data.decode("cp1252")
            except UnicodeError:
                doubt = "is neither UTF-8 nor Windows-1252"
            else:
                self.encoding = _GUESSED_1252
                return text
        return Bad(f"Line {self.number} {doubt}. {_SET_ENCODING}")


class RecordParser:
    """Makes records of lines. By itself, each line is one."""

    def feed(self, line: str | Bad, number: int) -> Any:
        """The record or `Bad` that this line completes, or `NO_RECORD`."""
        return line.removesuffix("\r") if isinstance(line, str) else line

    def close(self) -> Bad | None:
        return None


def _is_multibyte_utf8(data: bytes) -> bool:
    return not data.isascii() and data.decode(errors="ignore").encode() == data


def _mixes_in_utf8(data: bytes) -> bool:
    """Whether it holds a UTF-8 letter too, and so is more likely UTF-8 that is damaged."""
    return re.search(rb"\xc3[\xa1-\xbf]|\xe2\x80[\x90-\xa6]", data) is not None
