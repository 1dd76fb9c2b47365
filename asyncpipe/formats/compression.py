"""Undoes a stream's compression, which is recognised by its first bytes."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import IO, Any

from asyncpipe.engine.threads import Threads
from asyncpipe.errors import FormatError
from asyncpipe.storage.backend import CHUNK_BYTES
from asyncpipe.storage.client import Stream

_MAGIC_BYTES = 10
_CODECS: dict[str, tuple[re.Pattern[bytes], Callable[[], Any]]] = {
    "gzip": (re.compile(rb"\x1f\x8b\x08"), lambda: zlib.decompressobj(31)),
    "bz2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.BZ2Decompressor),
    "xz": (re.compile(rb"\xfd7zXZ\x00"), lzma.LZMADecompressor),
}
_ZSTD = b"\x28\xb5\x2f\xfd"


class Decompressed:
    """A stream's plain bytes. `compressed` is learnt at the start, and must be given to resume."""

    def __init__(self, stream: Stream, threads: Threads, compressed: bool) -> None:
        self._stream = stream
        self._threads = threads
        self.compressed = compressed

    async def chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        """From plain byte `start` on. A compressed file has to be reread up to there."""
        seek = 0 if self.compressed else start
        async with aclosing(self._stream.chunks(seek)) as raw:
            head = b""
            while len(head) < _MAGIC_BYTES and (more := await anext(raw, b"")):
                head += more
            codec = None if seek else _recognise(head)
            if codec is None:
                yield head
                async for chunk in raw:
                    yield chunk
                return
            self.compressed = True
            frames = _Frames(codec, head)
            while True:
                plain = await self._threads.run(frames.read)
                if len(plain) > start:
                    yield plain[start:]
                start = max(0, start - len(plain))
                if not plain and not frames.feed(await anext(raw, b"")):
                    return


def is_compressed(head: bytes) -> bool:
    return _recognise(head) is not None


def plain_file(raw: IO[bytes]) -> IO[bytes]:
    """A blocking file's plain bytes, from its start."""
    raw.seek(0)
    codec = _recognise(raw.read(_MAGIC_BYTES))
    raw.seek(0)
    return raw if codec is None else io.BufferedReader(_PlainFile(raw, codec), CHUNK_BYTES)


class _PlainFile(io.RawIOBase):
    def __init__(self, raw: IO[bytes], codec: str) -> None:
        self._raw = raw
        self._frames = _Frames(codec, b"")
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            self._ready = memoryview(self._frames.read())
            if not self._ready and not self._frames.feed(self._raw.read(CHUNK_BYTES)):
                return 0
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _recognise(head: bytes) -> str | None:
    if head.startswith(_ZSTD):
        raise FormatError("Zstandard is not supported. Use gzip, bz2, xz or no compression.")
    return next((name for name, (magic, _) in _CODECS.items() if magic.match(head)), None)


class _Frames:
    """Decompresses frame after frame, a bounded piece at a time, whatever the ratio."""

    def __init__(self, codec: str, data: bytes) -> None:
        self._codec = codec
        self._input = data
        self._frame: Any = None

    def feed(self, data: bytes) -> bool:
        """Give more input, or b"" at its end. Returns whether there is more to read."""
        if not data and self._frame is not None:
            raise FormatError(f"The {self._codec} stream is cut short.")
        self._input = data
        return bool(data)

    def read(self) -> bytes:
        """Some output, or b"" once the input is used up."""
        while True:
            if self._frame is None:
                self._input = self._input.lstrip(b"\0")  # Padding may follow a frame.
                if not self._input:
                    return b""
                self._frame = _CODECS[self._codec][1]()
            try:
                plain: bytes = self._frame.decompress(self._input, CHUNK_BYTES)
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise FormatError(f"The {self._codec} stream is damaged ({error}).") from error
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
            else:
                self._input = getattr(self._frame, "unconsumed_tail", b"")
            if plain or self._frame is not None:
                return plain
