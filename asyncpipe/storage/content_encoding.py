"""Undoes a Content-Encoding. Backends and the cache hold an object's bytes as they are stored."""

import importlib
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncpipe.errors import FormatError, StorageError
from asyncpipe.storage.backends.base import CHUNK_BYTES
from asyncpipe.storage.urls import name_of, redact

if TYPE_CHECKING:
    from asyncpipe.storage.client import Stream

Chunks: TypeAlias = AsyncGenerator[bytes, None]

_GZIP_MAGIC = b"\x1f\x8b"
# The names and first bytes of files that are compressed in their own right.
_COMPRESSED_FILES = {
    "gzip": ((".gz", ".gzip", ".tgz"), _GZIP_MAGIC),
    "zstd": ((".zst", ".zstd", ".tzst"), b"\x28\xb5\x2f\xfd"),
}
# Decoding in even steps bounds the output, and makes what precedes damage the same on every run.
_STEP_BYTES = 16 << 10
_ZSTD_STEP_BYTES = 4 << 10  # It may give 32,000 times as much, where gzip gives 1,000.
_HEAD_BYTES = 160 << 10  # Holds the first block of any zstd frame.


class _Brotli:
    """With zlib's interface."""

    unused_data = b""

    def __init__(self) -> None:
        self._stream = importlib.import_module("brotli").Decompressor()
        self.decompress = self._stream.process

    @property
    def eof(self) -> bool:
        return bool(self._stream.is_finished())


_FRAMES: dict[str, Callable[[bytes], Any]] = {
    "gzip": lambda _: zlib.decompressobj(31),
    # With zlib's header, as the standard says, or bare, as some servers send it.
    "deflate": lambda head: zlib.decompressobj(15 if head[0] & 15 == 8 else -15),
    "br": lambda _: _Brotli(),
    "zstd": lambda _: importlib.import_module("zstandard").ZstdDecompressor().decompressobj(),
}


class _Decoder:
    def __init__(self, coding: str, url: str) -> None:
        self._coding = coding
        self._what = f"{redact(url)} has Content-Encoding: {coding}"
        self._frame: Any = None

    def feed(self, data: bytes) -> bytes:
        pieces = []
        try:
            while data := data.lstrip(b"\0") if self._is_between_gzip_members() else data:
                self._frame = self._frame or _FRAMES[self._coding](data)
                pieces.append(self._frame.decompress(data))
                if not self._frame.eof:
                    break
                data, self._frame = self._frame.unused_data, None
        except ModuleNotFoundError as error:
            raise StorageError(
                f"{self._what}, which needs a package: pip install {error.name}"
            ) from error
        except Exception as error:
            raise FormatError(f"{self._what}, but does not decode as that ({error}).") from error
        return b"".join(pieces)

    def end(self) -> None:
        if self._frame is not None:
            raise FormatError(f"{self._what}, and is cut short.")

    def _is_between_gzip_members(self) -> bool:
        return self._frame is None and self._coding == "gzip"


def codings(header: str) -> list[str]:
    """Outermost first. Other words, such as `aws-chunked` or `utf-8`, leave the bytes as is."""
    words = (word.strip().removeprefix("x-") for word in reversed(header.lower().split(",")))
    return [word for word in words if word in _FRAMES]


def decode(data: bytes, header: str, url: str) -> bytes:
    """A whole object's content."""
    names = codings(header)
    for name in [] if _is_mislabelled(data, names) else names:
        data = (decoder := _Decoder(name, url)).feed(data)
        decoder.end()
    return data


async def content(
    stream: "Stream", stored: Callable[[int, int | None], Chunks], start: int, end: int | None
) -> Chunks:
    """`[start:end]` of an object's content. Only a reply tells whether it is encoded, and then
    it has to be read from its start. Sets `stream.decoded`."""
    span = (0, None) if stream.decoded else (start, end)
    async with aclosing(stored(*span)) as raw:
        head = await anext(raw, b"")
        names = codings(stream.info.encoding) if stream.info is not None else []
        if names and stream.decoded is None and span == (0, None):
            while len(head) < _HEAD_BYTES and (more := await anext(raw, b"")):
                head += more
            stream.decoded = await stream.ctx.threads.run(_is_a_layer, head, names, stream.file.url)
        if not names or stream.decoded is False:
            while head:
                yield head
                head = await anext(raw, b"")
            return
        if span == (0, None):
            pieces, at = raw, 0
            for name in names:
                pieces, head = _undo(stream, name, head, pieces), b""
            async with aclosing(pieces):
                async for piece in pieces:
                    if wanted := piece[max(0, start - at) : None if end is None else end - at]:
                        yield wanted
                    at += len(piece)
                    if end is not None and at >= end:
                        break
            return
    if stream.decoded is None:
        async with aclosing(content(stream, stored, 0, None)) as probe:
            await anext(probe, b"")
    async with aclosing(content(stream, stored, start, end)) as chunks:
        async for chunk in chunks:
            yield chunk


async def _undo(stream: "Stream", coding: str, head: bytes, rest: Chunks) -> Chunks:
    decoder = _Decoder(coding, stream.file.url)
    step = _ZSTD_STEP_BYTES if coding == "zstd" else _STEP_BYTES
    stream.ctx.hold("decoder", _HEAD_BYTES)
    async with aclosing(rest):
        while head := head or await anext(rest, b""):
            while len(head) < step and (more := await anext(rest, b"")):
                head += more
            usable = len(head) - len(head) % step or len(head)
            for at in range(0, usable, step):
                plain = await stream.ctx.threads.run(decoder.feed, head[at : at + step])
                for cut in range(0, len(plain), CHUNK_BYTES):
                    yield plain[cut : cut + CHUNK_BYTES]
            head = head[usable:]
    decoder.end()


def _is_mislabelled(head: bytes, names: list[str]) -> bool:
    """Uploads often set the header on every file, compressed or not, and stores never check."""
    return names[:1] == ["gzip"] and not _GZIP_MAGIC.startswith(head[:2])


def _is_a_layer(head: bytes, names: list[str], url: str) -> bool:
    """Whether the file lies below the encoding. On an `a.gz`, it may only repeat the name."""
    if not head or _is_mislabelled(head, names):
        return False
    endings, magic = _COMPRESSED_FILES.get(names[0], ((), b""))
    if names[1:] or not name_of(url).lower().endswith(endings):
        return True
    decoder = _Decoder(names[0], url)
    pieces = (decoder.feed(head[at : at + 1024]) for at in range(0, len(head), 1024))
    return next(filter(None, pieces), b"").startswith(magic)
