"""A pipeline's output, kept on disk with the versions of the files that it came from."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, cast

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Item, Items, T, gather, locate, marked
from asyncpipe.engine.lineage import UnknownLineage
from asyncpipe.engine.log import logger, warn
from asyncpipe.engine.replay import Replay
from asyncpipe.engine.stage import LengthQuery, Probe, Stage
from asyncpipe.engine.traits import FileUse
from asyncpipe.errors import StorageError
from asyncpipe.ops.cache.base import CacheSettings, skipped_above, variant
from asyncpipe.ops.cache.credentials import Credentials, UnheldSecretError
from asyncpipe.ops.cache.entry import CacheEntry, FrameWriter, Manifest, damaged, read_frame
from asyncpipe.ops.cache.file_versions import CONCURRENT_LOOKUPS, FileVersions
from asyncpipe.ops.cache.format_1 import lacks_origins
from asyncpipe.ops.cache.lookup import EntryLookup, entry_names
from asyncpipe.ops.readers.fetch_clips import FetchClips
from asyncpipe.ops.sources.files import FileReader
from asyncpipe.storage.drafts import LockedDraft
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import is_local

Frames: TypeAlias = AsyncGenerator[list[Any], None]
Found: TypeAlias = tuple[CacheEntry, Credentials]

_FRAME_ITEMS = 64
_BATCHES_AT_ONCE = 4
_UNHELD = (
    "Credentials are never stored, and the pipeline does not hold these for a later pass. Make the "
    "Storage or the URL outside your function, or add the credentials below the cache, as with a "
    "reader's storage=."
)


class CacheStage(CacheSettings[T]):
    """The cursor is a count and a checksum of origins, so it holds with or without an entry."""

    resume_cost = "rereads the cache up to there, or makes it again if it was not complete"

    @property
    def signature(self) -> str:
        return f"cache(version={self.version!r})"

    def length(self, query: LengthQuery) -> int | None:
        try:
            return self.upstream.length(query)
        except StorageError:
            if not entry_names(self.folder):
                raise
            return None  # `list()` asks for a length, and an entry can be read without the store.

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        count, crc = cursor or (0, 0)
        differs = f"Stage '{self.name}' now holds other items than when the state was saved."
        replay = Replay(count, crc, differs)
        # Looked up once for each pass, however many laps it has.
        known = ctx.once(("entry", self.name, variant(self, ctx)), list[Found])
        frames = self._read(ctx, *known[0]) if known else self._read_or_make(ctx, known)
        async for frame in ctx.closing(frames):
            for value, origin in frame:
                if replay.add(origin):
                    if ctx.drain.asked:
                        return
                    yield value, (replay.count, replay.crc), marked(origin, ctx.laps)
                elif ctx.pacer.due():
                    await ctx.pacer.pause()
        replay.finish()

    async def _read_or_make(self, ctx: Context, known: list[Found]) -> Frames:
        lookup = await ctx.threads.run(EntryLookup, self, ctx)
        await lookup.versions.add_sources()
        if (entry := await lookup.find()) is None:
            begun = False
            try:
                async for frame in ctx.closing(self._make(ctx, lookup, known)):
                    begun = begun or bool(frame)
                    yield frame
                return
            except Exception as error:
                if begun or (entry := await lookup.fallback_for(error)) is None:
                    raise
        known.append(found := (entry, lookup.credentials))
        del lookup  # It holds listings, which may be large.
        async for frame in ctx.closing(self._read(ctx, *found)):
            yield frame

    async def _read(self, ctx: Context, entry: CacheEntry, credentials: Credentials) -> Frames:
        _manifest_of(self, ctx).update(entry.manifest or {})
        if entry.skipped:
            ctx.stats[self.name].skipped += entry.skipped
            message = "%d samples were skipped when %s was made. Delete it to try them again."
            logger.warning(message, entry.skipped, entry.path)
        unknown = None
        if entry.format == 1 and (stage := lacks_origins(self)) is not None:
            unknown = UnknownLineage(
                f"Release 0.1.0 wrote the cache {entry.path}, and did not record what the items of "
                f"'{stage}' were made of. Delete that file, and any cache that was made from it."
            )
        with await ctx.threads.open(lambda: open(entry.path, "rb", buffering=0)) as file:
            try:
                while (frame := await ctx.threads.run(read_frame, file, credentials)) is not None:
                    yield [(v, unknown.on(origin)) for v, origin in frame] if unknown else frame
            except Exception as error:
                raise locate(damaged(entry.path, error), self.name) from error

    async def _make(self, ctx: Context, lookup: EntryLookup, known: list[Found]) -> Frames:
        """Passes the items on, and keeps them unless another process is doing so."""
        writer, before = FrameWriter(self.name, lookup.credentials), skipped_above(self, ctx)
        async with (
            _OptionalDraft(ctx.threads, lookup.lock_path) as draft,
            _recording_reads(self.upstream, ctx, lookup.versions) as (upstream, wait_for_versions),
            aclosing(upstream.open(ctx.as_epoch_0(), None)) as items,
        ):
            ended = False
            while not ended:
                waiting: deque[Item[Any]] = deque()
                try:
                    ended = await gather(items, waiting, _FRAME_ITEMS)
                except Exception:
                    yield [(value, origin) for value, _, origin in waiting]
                    raise
                frame = [(value, origin) for value, _, origin in waiting]
                try:
                    await draft.write(writer.add, frame)  # Before a later stage can change them.
                except UnheldSecretError as error:
                    await draft.__aexit__()
                    warn(f"Stage '{self.name}' does not keep this pass, since {error}. {_UNHELD}")
                if ended:
                    await wait_for_versions()
                lookup.require_versions()
                if ended and (entry := await lookup.finish(skipped_above(self, ctx) - before)):
                    _manifest_of(self, ctx).update(entry.manifest or {})
                    await draft.write(writer.finish, entry, lookup.is_stale(entry))
                    if await ctx.threads.run(os.path.exists, entry.path):
                        known.append((entry, lookup.credentials))
                        await ctx.threads.run(lookup.log_superseded, entry)
                yield frame


class _OptionalDraft(LockedDraft):
    """Writes nothing if another process has the lock, and only warns if the disk fails."""

    async def __aenter__(self) -> "_OptionalDraft":
        try:
            await self.try_to_enter()
        except OSError as error:
            await self._give_up(error)
        return self

    async def write(self, fn: Callable[..., object], *args: Any) -> None:
        try:
            await self.run(fn, *args)
        except OSError as error:
            await self._give_up(error)

    async def _give_up(self, error: OSError) -> None:
        await self.__aexit__()
        folder = os.path.dirname(self.path)
        warn(f"{folder} can't be written ({error.strerror}), so this pass is not cached.")


def _manifest_of(cache: Stage[Any], ctx: Context) -> Manifest:
    """The files that this cache's entry depends on. A cache below it depends on them too."""
    return ctx.once(("files of", cache.name), dict)


@asynccontextmanager
async def _recording_reads(
    last: Stage[T], ctx: Context, versions: FileVersions
) -> AsyncIterator[tuple[Stage[T], Callable[[], Awaitable[None]]]]:
    """Records the versions of files that are read and that no listing covers. Gives the stages
    with a probe above each reader, and a function to await at their end."""
    files: asyncio.Queue[File] = asyncio.Queue()

    async def look_up() -> None:
        while True:
            batch = [await files.get()]
            waiting = min(files.qsize(), 16 * CONCURRENT_LOOKUPS)
            batch += (files.get_nowait() for _ in range(waiting))
            await versions.add(batch)
            for _ in batch:
                files.task_done()

    async def wait_for_versions() -> None:
        await files.join()
        for stage in last.chain():
            for key, version in _manifest_of(stage, ctx).items():
                versions.found.setdefault(key, version)

    def with_probes(stage: Stage[Any]) -> Stage[Any]:
        if isinstance(stage, CacheSettings):  # An earlier cache records its own.
            return stage
        stage = stage.on_inputs(with_probes)
        if not stage.traits.files & ~FileUse.GIVES or _is_listed(stage.inputs[0]):
            return stage
        reader = cast(FileReader, stage)
        files_in = partial(_file_in, reader.field)
        if isinstance(stage, FetchClips):
            files_in = partial(stage.fn.decode.files_in)
        fields = files_in, reader.storage, files.put_nowait
        return stage.on_inputs(lambda above: _ReportFiles.below(above, *fields))

    with ctx.background() as scope:
        for _ in range(_BATCHES_AT_ONCE):
            scope.spawn(look_up)
        yield with_probes(last) if versions.enabled else last, wait_for_versions


def _is_listed(stage: Stage[Any]) -> bool:
    """Whether its items are files whose versions a listing or an earlier probe has covered."""
    traits = stage.traits
    if FileUse.GIVES in traits.files:
        return True
    return traits.keeps_values and all(map(_is_listed, stage.inputs))


class _ReportFiles(Probe[T]):
    files_in: Callable[[Any], list[Any]]
    storage: Storage | None
    report: Callable[[File], None]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            with suppress(LookupError, AttributeError, TypeError):  # The reader will raise it.
                for value in self.files_in(item[0]):
                    self.report(self._file(value))
            yield item

    def _file(self, value: Any) -> File:
        if not isinstance(value, File) and is_local(path := os.fspath(value)):
            return File(path)  # A relative path names another file in another directory.
        return as_file(value, self.storage)


def _file_in(field: Field | None, sample: Any) -> list[Any]:
    return [sample if field is None else get_field(sample, field)]
