"""The stage behind `write_tar` and `write_jsonl`: items in, a `File` for each shard out."""

import math
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, T, gather, locate
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.tracking import BufferTracker, Tracker
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import Error, RankError, StorageError
from asyncpipe.formats import codecs
from asyncpipe.formats.writers import JsonlEncoder, TarEncoder
from asyncpipe.ops.indexed import size_of
from asyncpipe.ops.sources.files import Files
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import name_of, redact
from asyncpipe.storage.writing.publishing import Replacement, Upload
from asyncpipe.storage.writing.shard_names import NUMBER, RANK, ShardNames

_BATCH_ITEMS = 256
_SHARD_BYTES = 10**9
_MOST_UNWRITTEN = 1024  # A bound on the items read beyond the shard that is being published.


def shard_bytes(url: str, max_count: int | None, max_bytes: int | None) -> int | None:
    """The limit on a shard's size. Raises unless the pattern names shards, or else one file."""
    if (numbers := len(NUMBER.findall(url))) == 1:
        return max_bytes or (None if max_count else _SHARD_BYTES)
    file_name = url.replace(RANK, "").rpartition("/")[2]
    meant_several = numbers or max_count or max_bytes or re.search(r"%\d+d\b", url)
    if meant_several or url.endswith("/") or "*" in file_name or "{" in file_name:
        raise ValueError("The name needs one place for the shard's number, such as %06d or {:06d}.")
    return None


class Write(UnaryStage[File]):
    encoder: Callable[[], JsonlEncoder | TarEncoder]
    pattern: str
    max_count: int | None
    max_bytes: int | None
    storage: Storage
    overwrite: bool

    traits = Traits(Flow.EXPAND)  # So the planner divides its input: each rank writes its share.
    signature = None

    def tracker(self) -> Tracker:
        return _WriteTracker()

    async def run(self, ctx: Context, cursor: Cursor) -> Items[File]:
        if ctx.rank_info.world_size > 1 and RANK not in self.pattern:
            raise RankError(
                f"Each rank would write its share to the same names. Put {RANK} in the pattern, as "
                "it stands and not filled in, or leave out shard()."
            )
        names = ShardNames(self.pattern, ctx.rank_info)
        old = await self._to_replace(ctx, names)
        replacement = Replacement(old, self.storage) if old else None
        shards = _Shards(self, names, replacement)
        waiting: deque[Item[Any]] = deque()
        try:
            items = ctx.input(cursor)
            ended, failure = False, None
            while not ended and failure is None:
                try:
                    ended = await gather(items, waiting, min(_BATCH_ITEMS, shards.room))
                except Exception as error:
                    failure = error  # The shards that are complete by now are still published.
                while await ctx.threads.run(shards.fill, waiting, ended):
                    file = await self._retried(ctx, shards.publish, shards.url, "write")
                    yield file, None, ("", "", 0, shards.number)
            if failure is not None:
                raise failure
            if old:
                await self._retried(ctx, shards.commit, self.pattern, "replace the shards of")
        finally:
            await ctx.threads.finish(shards.close)

    async def _to_replace(self, ctx: Context, names: ShardNames) -> list[str]:
        """The shards of an earlier write that this one replaces. Raises if it may not."""
        own, orphans = await names.taken(ctx, ctx.stats[self.name], self.storage)
        if not names.numbered:
            own = []  # A single file is replaced in one step.
        if not (earlier := [*own, *orphans]):
            return []
        await self._refuse_inputs(ctx, set(earlier))
        if not self.overwrite and (orphans or not await self._covers(ctx, names, own)):
            more = f" and {len(earlier) - 1} more are" if len(earlier) > 1 else " is"
            raise StorageError(
                f"{redact(earlier[0])}{more} there from an earlier write, and could be left to be "
                "read with the new shards. Pass overwrite=True to replace them, or write to other "
                "names."
            )
        return own if ctx.rank_info.rank else earlier

    async def _covers(self, ctx: Context, names: ShardNames, old: list[str]) -> bool:
        """Whether each old shard is sure to have a new one of its name."""
        if self.max_count is None or not self.upstream.indexed or ctx.rank_info.world_size > 1:
            return False
        shards = math.ceil(await size_of(self.upstream, ctx) / self.max_count)
        return set(old) <= set(map(names.url, range(shards)))

    async def _refuse_inputs(self, ctx: Context, old: set[str]) -> None:
        for source in (stage for stage in self.chain() if isinstance(stage, Files)):
            with suppress(StorageError):  # The pass reports it, unless a cache is read instead.
                await source.listing(ctx)
            urls = (file.url for file in ctx.memo.listings.get(source.name, ()))
            if shared := await ctx.threads.run(old.intersection, urls):
                raise StorageError(
                    f"{redact(min(shared))} is an input of this pipeline, and a shard would "
                    "replace it. Write to other names."
                )

    async def _retried(self, ctx: Context, call: Callable[[], T], url: str, action: str) -> T:
        tries = Tries(ctx, ctx.stats[self.name], self.storage, url, action)
        while True:
            try:
                return await ctx.threads.run(call)
            except Exception as error:
                await tries.back_off(error)


class _WriteTracker(BufferTracker):
    """Counts a queue's items as delivered once they are sure to be in a published shard."""

    def gave(self, item: Item[Any]) -> Origin:
        self.finish(*[number for number in self.held if number < self.latest - _MOST_UNWRITTEN])
        return item[2]


class _Shards:
    """Encodes and writes, in a thread."""

    def __init__(self, stage: Write, names: ShardNames, replacement: Replacement | None) -> None:
        self.number = 0
        self._stage = stage
        self._names = names
        self._replacement = replacement
        self._encoder = stage.encoder()
        self._codec = codecs.by_name(name_of(stage.pattern))
        self._upload: Upload | None = None
        self._carried: bytes | None = None  # The record that did not fit in the last shard.
        self._size = self._count = 0
        self._closed = False
        self._lock = threading.Lock()  # A cancelled call may still run when `close` is called.

    @property
    def url(self) -> str:
        return self._names.url(self.number)

    @property
    def room(self) -> int:
        """The most items that the shard can still take."""
        return (self._stage.max_count or sys.maxsize) - (self._count if self._upload else 0)

    def fill(self, waiting: deque[Item[Any]], ended: bool) -> bool:
        """Writes what is waiting, until a shard is complete. Returns whether one is."""
        with self._lock:
            try:
                return not self._closed and self._fill(waiting, ended)
            except OSError as error:
                raise StorageError(f"Could not write {redact(self.url)}: {error}.") from error

    def publish(self) -> File:
        with self._lock:
            upload = self._upload
            assert upload is not None
            swap = self._replacement  # Then it stays hidden until `commit`.
            upload.publish(upload.url if swap is None else swap.hidden_url(upload.url))
            size = upload.file.tell()
            upload.close()
            self._upload, self.number = None, self.number + 1
            return File(upload.url, size, self._stage.storage)

    def commit(self) -> None:
        with self._lock:
            if self._replacement is not None and not self._closed:
                self._replacement.commit()

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self._upload is not None:
                self._upload.close()
            if self._replacement is not None:
                self._replacement.discard()

    def _fill(self, waiting: deque[Item[Any]], ended: bool) -> bool:
        stage = self._stage
        while (waiting or self._carried is not None) and not self._closed:
            record, self._carried = self._carried or self._encode(waiting.popleft()), None
            if self._upload is None:
                self._begin()
            elif stage.max_bytes is not None and self._size + len(record) > stage.max_bytes:
                self._carried = record
                return self._end()
            self._write(record)
            self._size, self._count = self._size + len(record), self._count + 1
            if self._count == stage.max_count:
                return self._end()
        if ended and self._upload is None and not self.number and not self._names.numbered:
            self._begin()  # A file with a fixed name is written even if it is empty.
        return ended and self._upload is not None and not self._closed and self._end()

    def _encode(self, item: Item[Any]) -> bytes:
        try:
            return self._encoder.encode(item[0])
        except Exception as error:
            raise locate(error, self._stage.name, item[2], item[0]) from (
                error.__cause__ if isinstance(error, Error) else error
            )

    def _begin(self) -> None:
        self._compressor = None if self._codec is None else self._codec.compressor()
        self._upload = Upload(self.url, self._stage.storage)
        self._size, self._count = len(self._encoder.ending), 0

    def _write(self, data: bytes) -> None:
        assert self._upload is not None
        self._upload.file.write(self._compressor.compress(data) if self._compressor else data)

    def _end(self) -> bool:
        assert self._upload is not None
        self._write(self._encoder.ending)
        if self._compressor is not None:
            self._upload.file.write(self._compressor.flush())
        return True
