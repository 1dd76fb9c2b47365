"""A pipeline's output, kept on disk. docs/operators.md describes the format."""

import hashlib
import logging
import os
import pickle
import struct
import warnings
import zlib
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import cloudpickle

from asyncpipe.bridge.serialization import dump_value
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, checksum, gather, locate, marked
from asyncpipe.engine.stage import Count, Operator
from asyncpipe.errors import FormatError, StateError
from asyncpipe.ops.shard import share_made
from asyncpipe.storage.shared_files import Exclusive, write_all

T = TypeVar("T")

_MAGIC = b"asyncpipe items 1\n"
_FRAME = struct.Struct("<QQI")  # Its bytes, the items up to its end, and a CRC-32 of all that.
_FRAME_ITEMS = 64

logger = logging.getLogger("asyncpipe")


@dataclass(frozen=True, eq=False)
class Cache(Operator[T]):
    """The cursor is a count and a checksum of origins, which fit a cold cache as well as a warm."""

    folder: str
    version: str | int | None
    keeps_values = True

    @property
    def signature(self) -> str:
        return f"cache(version={self.version!r})"

    @property
    def replays(self) -> bool:
        return True

    def length(self, count: Count) -> int | None:
        return self.upstream.length(count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        given, saved_crc = cursor or (0, 0)
        count = crc = 0
        async with aclosing(self._pairs(ctx)) as pairs:
            async for value, origin in pairs:
                count, crc = count + 1, checksum(origin, crc)
                if count == given and crc != saved_crc:
                    break
                if count > given:
                    if ctx.drain.asked:
                        return
                    ctx.stats[self.name].items += 1
                    yield value, (count, crc), marked(origin, ctx.laps)
                if ctx.pacer.due():
                    await ctx.pacer.pause()
        if count < given or (count == given and crc != saved_crc):
            raise StateError(
                f"Stage '{self.name}' now holds other items than when the state was saved."
            )

    async def _pairs(self, ctx: Context) -> AsyncGenerator[tuple[Any, Origin], None]:
        path = await ctx.threads.run(self._path, ctx.key[0], share_made(self, ctx))
        source = self._read if await ctx.threads.run(os.path.exists, path) else self._make
        async with aclosing(source(ctx, path)) as frames:
            async for frame in frames:
                for pair in frame:
                    yield pair

    def _path(self, seed: int, share: str) -> str:
        plan = [
            (s.signature, s.name, s.input, s.contents) for s in self.upstream.chain() if s.signature
        ]
        key = repr((plan, self.version, seed, share)).encode()
        return os.path.join(
            self.folder, f"{hashlib.blake2b(key, digest_size=12).hexdigest()}.items"
        )

    async def _read(self, ctx: Context, path: str) -> AsyncGenerator[list[Any], None]:
        with await ctx.threads.open(lambda: open(path, "rb", buffering=0)) as file:
            try:
                while isinstance(frame := await ctx.threads.run(_read_frame, file), list):
                    yield frame
            except Exception as error:
                damage = FormatError(f"Can't read the cache {path} ({error}). Delete that file.")
                raise locate(damage, self.name, None, None) from error
        if frame:
            ctx.stats[self.name].skipped += frame
            logger.warning(
                "%d samples were skipped when %s was made. Delete it to try them again.",
                frame,
                path,
            )

    def _skipped(self, ctx: Context) -> int:
        return sum(ctx.stats[stage.name].skipped for stage in self.upstream.chain())

    async def _make(self, ctx: Context, path: str) -> AsyncGenerator[list[Any], None]:
        """Passes the items on, and keeps them unless another process is doing so."""
        async with (
            _Draft(ctx, path) as draft,
            ctx.as_epoch_0().open(self.upstream, None) as items,
        ):
            ended, before = False, self._skipped(ctx)
            while not ended:
                waiting: deque[Item[Any]] = deque()
                try:
                    ended = await gather(items, waiting, _FRAME_ITEMS)
                except Exception:
                    yield [(value, origin) for value, _, origin in waiting]
                    raise
                frame = [(value, origin) for value, _, origin in waiting]
                # Written first, as a later stage may change them.
                await draft.add(self.name, frame, self._skipped(ctx) - before if ended else None)
                yield frame


class _Draft(Exclusive):
    def __init__(self, ctx: Context, path: str) -> None:
        super().__init__(ctx.threads, path + ".part")
        self._final = path
        self._size = self._count = 0

    async def __aenter__(self) -> "_Draft":
        try:
            await self.try_to_enter()
        except OSError as error:
            await self._give_up(error)
        return self

    async def add(self, stage: str, frame: list[Any], skipped: int | None) -> None:
        """`skipped` comes with the last frame."""
        try:
            await self.run(self._write, stage, frame, skipped)
        except OSError as error:
            await self._give_up(error)

    async def _give_up(self, error: OSError) -> None:
        await self.__aexit__()
        message = f"{self._final} can't be written ({error.strerror}), so this pass is not cached."
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _write(self, descriptor: int, stage: str, frame: list[Any], skipped: int | None) -> None:
        data = b"" if self._size else _MAGIC
        self._count += len(frame)
        data += _framed(_pickled(stage, frame), self._count)
        if skipped is not None:
            data += _framed(pickle.dumps(skipped), self._count)
        write_all(descriptor, data, self._size)
        self._size += len(data)
        if skipped is not None:
            os.ftruncate(descriptor, self._size)
            os.fsync(descriptor)
            os.replace(self.path, self._final)


def _pickled(stage: str, pairs: list[Any]) -> bytes:
    try:
        return dump_value(pairs)
    except Exception as error:
        for value, origin in pairs:
            try:
                cloudpickle.dumps(value)
            except Exception:
                raise locate(error, stage, origin, value) from error
        raise locate(error, stage, None, None) from error


def _framed(data: bytes, count: int) -> bytes:
    return _FRAME.pack(len(data), count, zlib.crc32(data, zlib.crc32(b"%d" % count))) + data


def _read_frame(file: IO[bytes]) -> list[Any] | int:
    """Items, or at the file's end the count of those that were skipped."""
    if not file.tell() and file.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("it is of another format")
    at = file.tell()
    size, count, _ = _FRAME.unpack(head := file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
    data = b""
    while len(data) < size <= os.fstat(file.fileno()).st_size and (
        more := file.read(size - len(data))
    ):
        data += more
    if _framed(data, count)[: _FRAME.size] != head:
        raise ValueError(f"it is cut or damaged at byte {at}")
    pairs: list[Any] | int = pickle.loads(data)
    return pairs
