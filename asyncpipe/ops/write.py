"""The stage behind `write_tar` and `write_jsonl`: items in, a `File` for each shard out."""

import re
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, gather, locate
from asyncpipe.engine.stage import Operator
from asyncpipe.errors import Error, RankError, StorageError
from asyncpipe.formats import codecs
from asyncpipe.formats.writers import JsonlEncoder, TarEncoder
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing
from asyncpipe.storage.publishing import Upload, exists
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import name_of, redact

Encoder: TypeAlias = JsonlEncoder | TarEncoder

RANK = "{rank}"
NUMBER = re.compile(r"%(?:0(\d+))?d|\{(?!rank\})\w*(?::0(\d+)d?|:d)?\}")
_BATCH_ITEMS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Write(Operator[File]):
    encoder: Callable[[], Encoder]
    pattern: str
    max_count: int | None
    max_bytes: int | None
    storage: Storage

    @property
    def signature(self) -> None:
        return None

    def url(self, number: int) -> str:
        return NUMBER.sub(lambda m: str(number).zfill(int(m[1] or m[2] or 0)), self.pattern)

    def run(self, ctx: Context, cursor: Cursor) -> Items[File]:
        if ctx.place.world_size > 1 and RANK not in self.pattern:
            raise RankError(
                f"Each rank would write its share to the same names. Put {RANK} in the pattern, as "
                "it stands and not filled in, or leave out shard()."
            )
        own = replace(self, pattern=self.pattern.replace(RANK, str(ctx.place.rank)))
        return own._written(ctx, cursor)

    async def _written(self, ctx: Context, cursor: Cursor) -> Items[File]:
        shards = _Shards(self)
        waiting: deque[Item[Any]] = deque()
        try:
            async with ctx.open(self.upstream, cursor) as items:
                ended, failure = False, None
                while not ended and failure is None:
                    try:
                        ended = await gather(items, waiting, min(_BATCH_ITEMS, shards.room))
                    except Exception as error:
                        failure = error  # The shards that are complete by now are still published.
                    while await ctx.threads.run(shards.fill, waiting, ended):
                        yield await self._publish(ctx, shards), None, ("", "", 0, shards.number)
                if failure is not None:
                    raise failure
        finally:
            await ctx.threads.finish(shards.close)
        following = self.url(shards.number)
        if following != self.pattern and await ctx.threads.run(exists, following, self.storage):
            warnings.warn(
                f"{shards.number} shards were written, but {redact(following)} is there from "
                "before. Delete the older shards, or a glob will read them too.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _refuse_inputs(self, listings: list[Any]) -> None:
        """A shard could replace a file that has yet to be read."""
        if (place := NUMBER.search(self.pattern)) is None:
            return
        before, after = self.pattern[: place.start()], self.pattern[place.end() :]
        ours = re.compile(rf"{re.escape(before)}\d+{re.escape(after)}")
        for listing in (each for each in listings if isinstance(each, Listing)):
            for url in (listing[number].url for number in range(len(listing))):
                if ours.fullmatch(url):
                    raise StorageError(
                        f"{redact(url)} is an input of this pipeline, and a shard could replace it "
                        "before it is read. Write to other names."
                    )

    async def _publish(self, ctx: Context, shards: "_Shards") -> File:
        if not shards.number:
            await ctx.threads.run(self._refuse_inputs, list(ctx.memo.listings.values()))
        tries = Tries(ctx, ctx.stats[self.name], self.storage, self.url(shards.number), "write")
        while True:
            try:
                return await ctx.threads.run(shards.publish)
            except Exception as error:
                await tries.back_off(error)


class _Shards:
    """Encodes and writes, in a thread."""

    def __init__(self, stage: Write) -> None:
        self.number = 0
        self._stage = stage
        self._encoder = stage.encoder()
        self._codec = codecs.by_name(name_of(stage.pattern))
        self._upload: Upload | None = None
        self._carried: bytes | None = None  # The record that did not fit.
        self._size = self._count = 0
        self._closed = False
        self._lock = threading.Lock()  # A cancelled call may still run when `close` is called.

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
                url = redact(self._stage.url(self.number))
                raise StorageError(f"Could not write {url}: {error}.") from error

    def publish(self) -> File:
        with self._lock:
            upload = self._upload
            assert upload is not None
            upload.publish()
            size = upload.file.tell()
            upload.close()
            self._upload, self.number = None, self.number + 1
            return File(upload.url, size, self._stage.storage)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self._upload is not None:
                self._upload.close()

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
        if ended and self._upload is None and not self.number and stage.url(0) == stage.pattern:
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
        self._upload = Upload(self._stage.url(self.number), self._stage.storage)
        self._size, self._count = len(self._encoder.ending), 0

    def _write(self, data: bytes) -> None:
        assert self._upload is not None
        self._upload.file.write(
            data if self._compressor is None else self._compressor.compress(data)
        )

    def _end(self) -> bool:
        assert self._upload is not None
        self._write(self._encoder.ending)
        if self._compressor is not None:
            self._upload.file.write(self._compressor.flush())
        return True
