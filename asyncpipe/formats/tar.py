"""A tar parser that is fed chunks of any size.

`tarfile` needs a blocking file, takes a damaged header for the end, and is several times slower.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from asyncpipe.errors import FormatError

BLOCK = 512
_ZERO_BLOCK = bytes(BLOCK)
_FILES = b"0\x007"
_LINKS = b"12"
_IGNORED = b"3456DVgK"  # Devices, folders, pipes, labels, global headers and long link targets.
_EXTENSIONS = b"xXL"
_MAX_EXTENSION_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    data: bytes | None  # None for a link.
    start: int  # Of its first header, so parsing can begin again from here.


class TarParser:
    """Reads ustar, GNU and pax archives, from a member's `start` on."""

    def __init__(self, offset: int) -> None:
        self._offset = offset  # Of the next chunk.
        self._start = offset
        self._header: bytes | None = None  # Set while its member's data is being read.
        self._needed = BLOCK
        self._parts: list[memoryview] = []  # Of a header or data that crosses chunks.
        self._padding = 0
        self._extended: dict[bytes, bytes] = {}
        self._zero_blocks = 0

    def feed(self, chunk: bytes) -> Iterator[Member]:
        """Copies each member's bytes once, however many chunks it spans."""
        at = self._padding
        while at + self._needed <= len(chunk):
            end = at + self._needed
            if self._parts:
                piece = b"".join([*self._parts, memoryview(chunk)[at:end]])
                self._parts.clear()
            else:
                piece = chunk[at:end]
            at = end
            if self._header is not None:
                at += -len(piece) % BLOCK
                header, self._header, self._needed = self._header, None, BLOCK
                if (member := self._member(header, piece, self._offset + at)) is not None:
                    yield member
            elif piece == _ZERO_BLOCK:
                self._zero_blocks += 1
                self._needed = BLOCK
            else:
                self._needed = self._checked_size(piece, self._offset + at - BLOCK)
                self._header = piece
        if at < len(chunk):
            self._parts.append(memoryview(chunk)[at:])
            self._needed -= len(chunk) - at
        self._padding = max(0, at - len(chunk))
        self._offset += len(chunk)

    def close(self) -> None:
        if self._offset < BLOCK:
            raise FormatError(f"It is not a tar archive: it has only {self._offset} bytes.")
        if self._zero_blocks < 2:
            raise FormatError(f"The archive is cut short: it stops at byte {self._offset}.")

    def _checked_size(self, header: bytes, offset: int) -> int:
        if self._zero_blocks:
            raise FormatError(
                f"There is data at byte {offset}, after the archive's end marker. It is damaged, "
                "or several archives were joined with cat; `tar --concatenate` joins them properly."
            )
        try:
            if not _checksum_matches(header):
                raise ValueError
            kind = header[156]
            size = _number(header[124:136])
            if kind in _EXTENSIONS:
                if size > _MAX_EXTENSION_BYTES:
                    raise ValueError
            elif b"size" in self._extended:
                size = int(self._extended[b"size"])
            if size < 0:
                raise ValueError
        except ValueError:
            if offset == 0:
                raise FormatError(f"It is not a tar archive: it starts {header[:16]!r}.") from None
            raise FormatError(f"The tar header at byte {offset} is damaged.") from None
        return 0 if kind in b"12345" else size

    def _member(self, header: bytes, data: bytes, end: int) -> Member | None:
        kind = header[156]
        if kind in _EXTENSIONS:
            long_name = kind == ord("L")
            self._extended |= {b"path": _string(data)} if long_name else _pax(data, self._start)
            return None
        if kind == ord("K"):  # Part of the member that follows.
            return None
        extended, start = self._extended, self._start
        self._start = end
        name = _string(header[:100])
        if header[345] and header[257:263] == b"ustar\0":
            name = _string(header[345:500]) + b"/" + name
        if extended:
            self._extended = {}
            name = extended.get(b"path", name)
            if any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = ord("S")
        text = name.decode(errors="surrogateescape")
        if kind in _IGNORED or text.endswith("/"):
            return None
        if kind not in _FILES and kind not in _LINKS:
            raise FormatError(
                f"The member {text!r} at byte {start} is sparse or of an unknown type "
                f"({chr(kind)!r}). Pack the archive again without --sparse."
            )
        return Member(text, data if kind in _FILES else None, start)


def is_header(block: bytes) -> bool:
    try:
        return len(block) == BLOCK and _checksum_matches(block)
    except ValueError:
        return False


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for 8 GiB and up.
        return int.from_bytes(field[1:])
    return int(_string(field).strip() or b"0", 8)


def _checksum_matches(header: bytes) -> bool:
    # Adler-32's low half is one more than the sum of up to 256 bytes, and far quicker than sum().
    total = 8 * ord(" ") - 3
    for part in (header[:148], header[156:334], header[334:]):
        total += zlib.adler32(part) & 0xFFFF
    stated = _number(header[148:156])
    # Some old writers summed signed bytes.
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in header)


def _pax(data: bytes, offset: int) -> dict[bytes, bytes]:
    """Records of the form "<length> <key>=<value>\\n"."""
    records = {}
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise FormatError(f"The pax header at byte {offset} is damaged.")
        records[key] = value[:-1]
        at = end
    return records
