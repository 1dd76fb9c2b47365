"""Finds the commas between the elements of a JSON array in its bytes, without parsing them."""

import codecs
import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from asyncpipe.errors import FormatError

_MARKS = '",[]{}\\'
_ANY_MARK = re.compile(f"[{re.escape(_MARKS)}]".encode())
_COUNTS = bytes(chr(byte) in _MARKS[:-1] for byte in range(256))
_DEPTH_CHANGES = np.array([(chr(n) in "[{") - (chr(n) in "]}") for n in range(256)], np.int8)


class Delimiters:
    """It is fed an array from a delimiter on: its `[`, a comma between two elements, or its `]`."""

    def __init__(self, encoding: str) -> None:
        self.width = len(",".encode(encoding))
        self.closed = False  # Whether the last delimiter was the array's end.
        self._as_ascii = _ascii_view(encoding)
        self._depth: int | None = None
        self._in_string = self._escaped = False

    def find(self, data: bytes) -> list[int]:
        """Their offsets in `data`, which is one or more whole code units."""
        text = self._as_ascii(data)
        if self._depth is None:
            text, self._depth = text[:1].replace(b"[", b",") + text[1:], 1
        if self._escaped:
            text = b" " + text[1:]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._escaped = text.endswith(b"\\")
        at = np.flatnonzero(np.frombuffer(text.translate(_COUNTS), np.bool_))
        if not len(at):
            return []
        marks = np.frombuffer(text, np.uint8)[at]
        outside = np.logical_xor.accumulate(marks == ord('"')) == self._in_string
        depths = (_DEPTH_CHANGES.take(marks) * outside).cumsum() + self._depth
        self._in_string, self._depth = not outside[-1], int(depths[-1])
        delimits = (marks == ord(",")) & outside & (depths == 1)
        if depths.min() < 1:
            last = int((depths < 1).argmax())
            delimits[last], delimits[last + 1 :], self.closed = True, False, True
        found: list[int] = (at[delimits] * self.width).tolist()
        return found


def _ascii_view(encoding: str) -> Callable[[bytes], bytes]:
    """A function that gives a byte for each code unit: for JSON's marks, the one in ASCII."""
    if encoding == "utf-8":
        return bytes
    if encoding.startswith(("utf-16", "utf-32")):
        order = ">" if encoding.endswith("be") else "<"
        return partial(_narrowed, f"{order}u{len(','.encode(encoding))}")
    if (table := _single_bytes(encoding)) is not None:
        return lambda data: data.translate(table)
    if _MARKS.encode(encoding) != _MARKS.encode():
        raise FormatError(f"A JSON array can't be streamed in {encoding}. Convert it to UTF-8.")
    return partial(_without_trail_bytes, codecs.getincrementaldecoder(encoding)("replace"))


def _narrowed(dtype: str, data: bytes) -> bytes:
    return bytes(np.minimum(np.frombuffer(data, dtype), 255).astype(np.uint8))


@cache
def _single_bytes(encoding: str) -> bytes | None:
    """A table for `translate`, or None if a character may take several bytes."""
    decoder = codecs.getincrementaldecoder(encoding)
    chars = [decoder("replace").decode(bytes([byte])) for byte in range(256)]
    return "".join(chars).encode("ascii", "replace") if set(map(len, chars)) == {1} else None


def _without_trail_bytes(decoder: codecs.IncrementalDecoder, data: bytes) -> bytes:
    """In Shift JIS, GBK or Big5, a character's second byte may be that of a mark."""
    text, start = bytearray(data), 0
    for found in _ANY_MARK.finditer(data):
        if not decoder.decode(data[start : (start := found.end())]).endswith(found[0].decode()):
            text[start - 1] = ord(" ")
    decoder.decode(data[start:])
    return bytes(text)
