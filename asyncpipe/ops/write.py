"""The stage behind the writers: items in, a `File` for each shard out."""

import math
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Generic

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, T, gather, locate
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.tracking import BufferTracker, Tracker
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import Error, RankError, StorageError
from asyncpipe.formats import codecs
from asyncpipe.formats.writers import JsonlEncoder, TarEncoder
from asyncpipe.ops.indexed import size_of
from asyncpipe.ops.sources.files import FileSource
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
    pattern: str
    max_count: int | None
    max_bytes: int | None
    storage: Storage
    overwrite: bool

    traits = Traits(Flow.EXPAND)  # So the planner divides its input: each rank writes its share.
    signature = None
    ends_rewinding = True

    def tracker(self) -> Tracker:
        return _WriteTracker()

    @abstractmethod
    def shards(self, names: ShardNames, replacement: Replacement | None) -> "Shards[Any]": ...

    def files_of(self, url: str) -> list[str]:
        """The files that make up the shard with this name, or the patterns for this pattern."""
        return [url]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[File]:
        if ctx.rank_info.world_size > 1 and RANK not in self.pattern:
            raise RankError(
                f"Each rank would write its share to the same names. Put {RANK} in the pattern, as "
                "it stands and not filled in, or leave out shard()."
            )
        names = ShardNames(self.pattern, ctx.rank_info)
        old = await self.to_replace(ctx, names)
        replacement = Replacement(old, self.storage) if old else None
        shards = self.shards(names, replacement)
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

    async def to_replace(self, ctx: Context, names: ShardNames) -> list[str]:
        """The shards of an earlier write that this one replaces. Raises if it may not."""
        each_kind = [replace(names, pattern=pattern) for pattern in self.files_of(self.pattern)]
        taken = [await each.taken(ctx, ctx.stats[self.name], self.storage) for each in each_kind]
        own, orphans = (sorted(chain(*lists)) for lists in zip(*taken, strict=True))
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
        return set(old) <= {url for n in range(shards) for url in self.files_of(names.url(n))}

    async def _refuse_inputs(self, ctx: Context, old: set[str]) -> None:
        for source in (stage for stage in self.chain() if isinstance(stage, FileSource)):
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


class Shards(ABC, Generic[T]):
    """Encodes items as records of type `T`, and writes them, in a thread."""

    def __init__(self, stage: Write, names: ShardNames, replacement: Replacement | None) -> None:
        self.number = 0
        self.stage = stage
        self.replacement = replacement
        self.uploads: list[Upload] = []  # The open shard's unpublished files, in their order.
        self._names = names
        self._carried: T | None = None  # The record that did not fit in the last shard.
        self._count = 0
        self._closed = False
        self._lock = threading.Lock()  # A cancelled call may still run when `close` is called.

    @abstractmethod
    def encode(self, item: Any) -> T: ...

    @abstractmethod
    def size_with(self, record: T) -> int:
        """The bytes that the open shard would have."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def write(self, record: T) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    def abandon(self) -> None:
        """Called before the `uploads` of a shard that is not whole are dropped."""

    @property
    def url(self) -> str:
        return self._names.url(self.number)

    @property
    def room(self) -> int:
        """The most items that the shard can still take."""
        return (self.stage.max_count or sys.maxsize) - (self._count if self.uploads else 0)

    def fill(self, waiting: deque[Item[Any]], ended: bool) -> bool:
        """Writes what is waiting, until a shard is complete. Returns whether one is."""
        with self._lock:
            try:
                if is_complete := not self._closed and self._fill(waiting, ended):
                    self.end()
            except OSError as error:
                raise StorageError(f"Could not write {redact(self.url)}: {error}.") from error
            return is_complete

    def publish(self) -> File:
        with self._lock:
            swap = self.replacement  # Then it stays hidden until `commit`.
            while self.uploads:  # A retry goes on with the file that failed.
                upload = self.uploads[0]
                upload.publish(upload.url if swap is None else swap.hidden_url(upload.url))
                size = upload.file.tell()
                self.uploads.pop(0).close()
            self.number += 1
            return File(upload.url, size, self.stage.storage)

    def commit(self) -> None:
        with self._lock:
            if self.replacement is not None and not self._closed:
                self.replacement.commit()

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self.uploads:
                self.abandon()
            for upload in self.uploads:
                upload.close()
            if self.replacement is not None:
                self.replacement.discard()

    def _fill(self, waiting: deque[Item[Any]], ended: bool) -> bool:
        stage = self.stage
        while (waiting or self._carried is not None) and not self._closed:
            record, self._carried = self._carried or self._encode(waiting.popleft()), None
            if not self.uploads:
                self._open()
            elif stage.max_bytes is not None and self.size_with(record) > stage.max_bytes:
                self._carried = record
                return True
            self.write(record)
            self._count += 1
            if self._count == stage.max_count:
                return True
        if ended and not self.uploads and not self.number and not self._names.numbered:
            self._open()  # A file with a fixed name is written even if it is empty.
        return ended and bool(self.uploads) and not self._closed

    def _encode(self, item: Item[Any]) -> T:
        try:
            return self.encode(item[0])
        except Exception as error:
            raise locate(error, self.stage.name, item[2], item[0]) from (
                error.__cause__ if isinstance(error, Error) else error
            )

    def _open(self) -> None:
        self.uploads, self._count = [Upload(self.url, self.stage.storage)], 0
        self.begin()


class WriteRecords(Write):
    """Shards that are their records' bytes in a row."""

    encoder: Callable[[], JsonlEncoder | TarEncoder]

    def shards(self, names: ShardNames, replacement: Replacement | None) -> Shards[Any]:
        return _RecordShards(self, names, replacement)


class _RecordShards(Shards[bytes]):
    def __init__(
        self, stage: WriteRecords, names: ShardNames, replacement: Replacement | None
    ) -> None:
        super().__init__(stage, names, replacement)
        self._encoder = stage.encoder()
        self._codec = codecs.by_name(name_of(stage.pattern))

    def encode(self, item: Any) -> bytes:
        return self._encoder.encode(item)

    def size_with(self, record: bytes) -> int:
        return self._size + len(record)

    def begin(self) -> None:
        self._compressor = None if self._codec is None else self._codec.compressor()
        self._size = len(self._encoder.ending)

    def write(self, record: bytes) -> None:
        self._size += len(record)
        self.uploads[0].file.write(
            self._compressor.compress(record) if self._compressor else record
        )

    def end(self) -> None:
        self.write(self._encoder.ending)
        if self._compressor is not None:
            self.uploads[0].file.write(self._compressor.flush())
