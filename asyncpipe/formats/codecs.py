"""gzip, zstd, bz2 and xz: telling them apart, and undoing them a bounded piece at a time."""

import bz2
import io
import lzma
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from asyncpipe.errors import FormatError
from asyncpipe.extras import need
from asyncpipe.formats.records import too_large
from asyncpipe.formats.signatures import identify, is_markup

MAGIC_BYTES = 128  # Enough to tell a store's error message too.
PIECE_BYTES = 256 << 10
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_BLOCKS_PER_CALL = 4  # Each gives at most 128 KiB.


class _Zstd:
    """zstandard can't limit its output, so it is given only a few blocks at a time."""

    def __init__(self) -> None:
        zstandard = need("zstandard", "Zstandard")
        # The default refuses what `zstd --long` writes.
        self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._error = zstandard.ZstdError
        self._header = b""
        self._in_blocks = False
        self._to_pass: float = 0  # The bytes before the next header.

    def decompress(self, data: bytes, max_length: int) -> bytes:
        taken = blocks = 0
        while taken < len(data) and blocks <= _ZSTD_BLOCKS_PER_CALL:
            if self._to_pass:
                step = int(min(self._to_pass, len(data) - taken))
                taken, self._to_pass = taken + step, self._to_pass - step
                continue
            self._header += data[taken : taken + 1]
            taken += 1
            if len(self._header) == (3 if self._in_blocks else 5):
                self._to_pass, self._header = self._length_after(self._header), b""
                self._in_blocks = True
                blocks += 1
        try:
            plain: bytes = self._frame.decompress(data[:taken]) if taken else b""
        except self._error as error:
            raise OSError(str(error)) from error
        self.eof = self._frame.eof
        self.unconsumed_tail = data[taken:]
        self.unused_data = self._frame.unused_data + data[taken:] if self.eof else b""
        return plain

    def _length_after(self, header: bytes) -> float:
        """By RFC 8878. After the last block, and in a skippable frame, there is no more output."""
        if self._in_blocks:
            fields = int.from_bytes(header, "little")
            return float("inf") if fields & 1 else 1 if fields >> 1 & 3 == 1 else fields >> 3
        if header[:4] != _ZSTD_MAGIC:
            return float("inf")
        single_segment = header[4] >> 5 & 1
        size_bytes = (single_segment, 2, 4, 8)[header[4] >> 6]
        return 1 - single_segment + (0, 1, 2, 4)[header[4] & 3] + size_bytes


@dataclass(frozen=True)
class Codec:
    name: str
    extensions: tuple[str, ...]
    magics: tuple[bytes, ...]
    decompressor: Callable[[], Any]
    compressor: Callable[[], Any]


_BZ2_STARTS = (b"1AY&SY", b"\x17rE8P\x90")
GZIP = Codec(
    "gzip",
    ("gz", "gzip", "tgz"),
    (b"\x1f\x8b\x08",),
    lambda: zlib.decompressobj(31),
    lambda: zlib.compressobj(wbits=31),
)
ZSTD = Codec(
    "zstd",
    ("zst", "zstd", "tzst"),
    (_ZSTD_MAGIC, *(bytes([0x50 + n]) + b"*M\x18" for n in range(16))),
    _Zstd,
    lambda: need("zstandard", "Zstandard").ZstdCompressor(write_checksum=True).compressobj(),
)
BZ2 = Codec(
    "bz2",
    ("bz2", "tbz", "tbz2"),
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in _BZ2_STARTS),
    bz2.BZ2Decompressor,
    bz2.BZ2Compressor,
)
XZ = Codec("xz", ("xz", "txz"), (b"\xfd7zXZ\x00",), lzma.LZMADecompressor, lzma.LZMACompressor)
_CODECS = (GZIP, ZSTD, BZ2, XZ)
_BY_EXTENSION = {extension: codec for codec in _CODECS for extension in codec.extensions}


def by_name(name: str) -> Codec | None:
    return _BY_EXTENSION.get(name.rpartition(".")[2].lower())


def recognise(head: bytes, name: str = "") -> Codec | None:
    """By content, since stores undo compression and keep the name. `head` is `MAGIC_BYTES` long,
    or else the whole file, which may have been cut even before the end of its magic number."""
    for codec in _CODECS:
        if head.startswith(codec.magics):
            return codec
    for codec in _CODECS:
        could_be_text = len(head) < 4 and head.isascii() and head.decode().isprintable()
        likely = codec is by_name(name) or not could_be_text
        if likely and any(magic.startswith(head) for magic in codec.magics):
            raise FormatError(f"The {codec.name} stream is cut short at byte {len(head)}.")
    if named := by_name(name):
        kind, phrase = identify(head)
        if kind in ("pointer", "error") or (kind == "html" and not is_markup(name)):
            raise FormatError(f"It is not {named.name}, but {phrase}.")
        if head.startswith(bytes(10)):
            raise FormatError(f"It is not {named.name}: at byte 0 it has {head[:10]!r}.")
    return None


class Frames:
    """Decompresses frame after frame, a bounded piece at a time, whatever the ratio."""

    def __init__(self, codec: Codec, piece_bytes: int = PIECE_BYTES) -> None:
        self._codec = codec
        self._most = piece_bytes
        self._input = b""
        self._frame: Any = None
        self._fed = 0
        self._error: FormatError | None = None

    def feed(self, data: bytes) -> bool:
        """Give more input, or b"" at its end. Returns whether there is more to read."""
        if not data and self._frame is not None:
            raise FormatError(f"The {self._codec.name} stream is cut short at byte {self._fed}.")
        self._input = data
        self._fed += len(data)
        return bool(data)

    def read(self) -> bytes:
        """Some output, or b"" once the input is used up. What precedes damage is given first."""
        pieces, size = [], 0
        while self._error is None and size < self._most and (piece := self._step()) is not None:
            pieces.append(piece)
            size += len(piece)
        if self._error is not None and not size:
            raise self._error
        return b"".join(pieces)

    def _step(self) -> bytes | None:
        if self._frame is None:
            self._input = self._input.lstrip(b"\0")  # Padding may follow a frame.
            if not self._input:
                return None
            self._frame = self._codec.decompressor()
        try:
            plain: bytes = self._frame.decompress(self._input, self._most)
        except (zlib.error, lzma.LZMAError, OSError) as error:
            name = self._codec.name
            self._error = FormatError(
                f"The {name} stream is damaged by byte {self._fed} ({error})."
            )
            return None
        if self._frame.eof:
            self._input, self._frame = self._frame.unused_data, None
            return plain
        self._input = getattr(self._frame, "unconsumed_tail", b"")
        return plain if plain or self._input else None


def plain_file(raw: IO[bytes], name: str = "") -> IO[bytes]:
    """A blocking file's plain bytes, from its start."""
    raw.seek(0)
    codec = recognise(raw.read(MAGIC_BYTES), name)
    raw.seek(0)
    return raw if codec is None else io.BufferedReader(_PlainFile(raw, codec))


def inflate(data: bytes, name: str, limit: int) -> bytes:
    plain, result = plain_file(io.BytesIO(data), name), io.BytesIO()
    while piece := plain.read(PIECE_BYTES):
        if result.tell() + len(piece) > limit:
            raise FormatError(too_large("Inflated, it", limit))
        result.write(piece)
    return result.getvalue()


class _PlainFile(io.RawIOBase):
    def __init__(self, raw: IO[bytes], codec: Codec) -> None:
        self._raw = raw
        self._frames = Frames(codec)
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            self._ready = memoryview(self._frames.read())
            if not self._ready and not self._frames.feed(self._raw.read(PIECE_BYTES)):
                return 0
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
