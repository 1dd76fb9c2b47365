"""TFRecord's framing: a 64-bit length, its masked CRC-32C, the data, and the data's."""

import struct
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, nullcontext

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import Codec, recognise
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import BadRecord, too_large
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe
from asyncpipe.storage.urls import name_of

HEADER_BYTES, FOOTER_BYTES = 12, 4

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_ZLIB = Codec("zlib", (), (), zlib.decompressobj, zlib.compressobj)


class TfrecordFraming:
    def __init__(self) -> None:
        self._crc: Callable[[bytes], int] = need("google_crc32c", "TFRecord").value

    def checksum(self, data: bytes) -> int:
        crc = self._crc(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    def size_at(self, data: bytes, at: int = 0) -> int | None:
        """The size of the record that begins there, with its framing. None if none does."""
        if len(data) - at < HEADER_BYTES:
            return None
        length, checksum = _HEADER.unpack_from(data, at)
        is_sound = checksum == self.checksum(data[at : at + 8])
        return HEADER_BYTES + length + FOOTER_BYTES if is_sound else None

    def payload(self, data: bytes, at: int, end: int, offset: int) -> bytes | BadRecord:
        """Of the record at `data[at:end]`, which is at `offset` in its file."""
        payload = data[at + HEADER_BYTES : end - FOOTER_BYTES]
        if self.checksum(payload) == stored_checksum(data, end):
            return payload
        return BadRecord(f"{record_at(offset)} is damaged: its checksum does not match.")

    def codec_of(self, head: bytes, name: str) -> Codec | None:
        """`head` is the file's first `SIGNATURE_BYTES`."""
        if self.size_at(head) is not None:  # A length may look like a codec's magic number.
            return None
        is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and not (head[0] << 8 | head[1]) % 31
        return recognise(head, name) or (_ZLIB if is_zlib else None)

    def check_start(self, head: bytes) -> None:
        """`head` is the first `SIGNATURE_BYTES` once decompressed."""
        if self.size_at(head) is not None:
            return
        if (what := describe(head, "tfrecord")) is not None:
            raise FormatError(f"It is not TFRecord. It is {what}.")
        if len(head) >= HEADER_BYTES:
            raise FormatError(
                f"It is not TFRecord, or is damaged at byte 0: it starts {head[:16]!r}, which is "
                "no length with its checksum."
            )


def stored_checksum(data: bytes, end: int) -> int:
    """Of the record that ends there."""
    return _FOOTER.unpack_from(data, end - FOOTER_BYTES)[0]  # type: ignore[no-any-return]


def record_at(offset: int) -> str:
    return f"The record at byte {offset:,}"


class PlainRecords(Plain):
    """It knows TensorFlow's ZLIB option too, and takes no plain file for a compressed one."""

    async def chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        seek = 0 if self.compressed else start
        async with aclosing(self.stream.chunks(seek)) as raw:
            source, codec = Peekable(raw), None
            if not seek:
                head = await source.peek(SIGNATURE_BYTES)
                codec = TfrecordFraming().codec_of(head, name_of(self.stream.file.url))
            self.compressed, at = codec is not None, seek
            plain = aclosing(self._inflate(codec, source)) if codec else nullcontext(source)
            async with plain as pieces:
                async for piece in pieces:
                    if (at := at + len(piece)) > start:
                        yield piece[start - at :]


class FrameParser:
    """Yields each record's data. That record spans `start` to `offset`, and has `checksum`."""

    def __init__(self, framing: TfrecordFraming, offset: int, limit: int) -> None:
        self.start = self.offset = self._fed = offset
        self.checksum = 0
        self._framing = framing
        self._most = HEADER_BYTES + limit + FOOTER_BYTES
        self._limit = limit
        self._parts: list[bytes] = []  # The file from `offset` on.
        self._wanted = offset + HEADER_BYTES  # How far it must be fed before there is work to do.

    def feed(self, chunk: bytes) -> Iterator[bytes | BadRecord]:
        self._fed += len(chunk)
        if self._fed > self.offset:  # Or else it is within a record that is over the limit.
            self._parts.append(chunk[self.offset - self._fed :])
        if self._fed < self._wanted:
            return
        data, at, framing = b"".join(self._parts), 0, self._framing
        self._parts = []
        while len(data) - at >= HEADER_BYTES:
            if (size := framing.size_at(data, at)) is None:
                raise FormatError(
                    f"It is damaged at byte {self.offset:,}, where a record's length does not "
                    "match its checksum."
                )
            if size <= self._most and at + size > len(data):
                break
            self.start, self.offset, at = self.offset, self.offset + size, at + size
            if size > self._most:
                yield BadRecord(too_large(record_at(self.start), self._limit))
            else:
                self.checksum = stored_checksum(data, at)
                yield framing.payload(data, at - size, at, self.start)
        else:
            size = HEADER_BYTES
        self._parts, self._wanted = [data[at:]], self.offset + size

    def close(self) -> None:
        if self._fed != self.offset:
            start = self.offset if self._fed > self.offset else self.start
            raise FormatError(
                f"It is cut short at byte {self._fed:,}, within the record at byte {start:,}."
            )
