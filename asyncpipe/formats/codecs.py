"""Detects gzip, zstd, bz2 and xz, and decompresses them in pieces of bounded size.

`bz2.open` and `lzma.open` are not used: they take a damaged later frame for the end of the file.
"""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.records import too_large
from asyncpipe.formats.signatures import identify, is_markup

MAGIC_BYTES = 128  # Also enough to recognise a store's error message saved as the file.
PIECE_BYTES = 256 << 10
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ZSTD_HEADERS_PER_CALL = 5  # A block gives at most 128 KiB.


class _ZstdFrame:
    """Decompresses one frame, a few blocks at a time, and ignores `max_length`.

    A call that meets damage gives nothing, so where calls end decides how many records a damaged
    file gives. Saved states count those records, so the calls must keep ending where they do.
    """

    def __init__(self) -> None:
        zstd = need(_ZSTD_MODULE, "Zstandard")
        # The default limit on the window refuses what `zstd --long` writes.
        options = {zstd.DecompressionParameter.window_log_max: 31}
        self._frame = zstd.ZstdDecompressor(options=options)
        self._header, self._in_blocks = b"", False
        self._to_skip = 0  # The bytes before the next header.

    def decompress(self, data: bytes, max_length: int) -> bytes:
        taken = headers = 0
        while taken < len(data) and headers < _ZSTD_HEADERS_PER_CALL:
            if step := min(self._to_skip, len(data) - taken):
                taken, self._to_skip = taken + step, self._to_skip - step
                continue
            self._header, taken = self._header + data[taken : taken + 1], taken + 1
            if len(self._header) == (3 if self._in_blocks else 5):
                self._to_skip, self._header = self._length_after(self._header), b""
                self._in_blocks, headers = True, headers + 1
        plain: bytes = self._frame.decompress(data[:taken])
        self.eof, self.unconsumed_tail = self._frame.eof, data[taken:]
        self.unused_data = self._frame.unused_data + data[taken:] if self.eof else b""
        return plain

    def _length_after(self, header: bytes) -> int:
        """By RFC 8878. No header follows the last block, or the start of a skippable frame."""
        if self._in_blocks:
            fields = int.from_bytes(header, "little")
            return sys.maxsize if fields & 1 else 1 if fields >> 1 & 3 == 1 else fields >> 3
        if header[:4] != ZSTD.magics[0]:
            return sys.maxsize
        single_segment = header[4] >> 5 & 1
        size_bytes = (single_segment, 2, 4, 8)[header[4] >> 6]
        return 1 - single_segment + (0, 1, 2, 4)[header[4] & 3] + size_bytes


def _zstd_compressor() -> Any:
    zstd = need(_ZSTD_MODULE, "Zstandard")
    return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})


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
    (b"\x28\xb5\x2f\xfd", *(bytes([0x50 + n]) + b"*M\x18" for n in range(16))),  # Or skippable.
    _ZstdFrame,
    _zstd_compressor,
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
    """Goes by content, since a store may decompress a file and keep its name. `head` is the first
    `MAGIC_BYTES` bytes. If it ends inside a magic number, the file was cut and this raises."""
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


class Decompressor:
    """Decompresses any number of frames, in pieces of bounded size whatever the ratio."""

    def __init__(self, codec: Codec, piece_bytes: int) -> None:
        self._codec = codec
        self._piece_bytes = piece_bytes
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
        """The next piece, or b"" when more input is needed. Output before damage comes first."""
        pieces, size, limit = [], 0, self._piece_bytes
        while self._error is None and size < limit and (piece := self._step()) is not None:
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
            plain: bytes = self._frame.decompress(self._input, self._piece_bytes)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own error class.
            reason = f"The {self._codec.name} stream is damaged by byte {self._fed} ({error})."
            self._error = FormatError(reason)
            return None
        if self._frame.eof:
            self._input, self._frame = self._frame.unused_data, None
            return plain
        self._input = getattr(self._frame, "unconsumed_tail", b"")
        return plain if plain or self._input else None


def decompress(codec: Codec, chunks: Iterable[bytes], piece_bytes: int) -> Iterator[bytes]:
    decompressor = Decompressor(codec, piece_bytes)
    for chunk in chain(chunks, [b""]):
        decompressor.feed(chunk)
        yield from iter(decompressor.read, b"")


def plain_file(raw: IO[bytes], name: str = "") -> IO[bytes]:
    """A blocking file that gives `raw`'s decompressed content, from its start."""
    raw.seek(0)
    codec = recognise(raw.read(MAGIC_BYTES), name)
    raw.seek(0)
    if codec is None:
        return raw
    pieces = decompress(codec, iter(partial(raw.read, PIECE_BYTES), b""), PIECE_BYTES)
    return io.BufferedReader(_IteratorFile(pieces))


def inflate(data: bytes, name: str, limit: int) -> bytes:
    plain, result = plain_file(io.BytesIO(data), name), io.BytesIO()
    while piece := plain.read(PIECE_BYTES):
        if result.tell() + len(piece) > limit:
            raise FormatError(too_large("Inflated, it", limit))
        result.write(piece)
    return result.getvalue()


class _IteratorFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._ready = self._ready or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
