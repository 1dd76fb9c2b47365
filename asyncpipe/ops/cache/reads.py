"""Records the versions of files that are read above a cache, and that no listing covers."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import FileUse
from asyncpipe.ops.cache.base import CacheSettings
from asyncpipe.ops.cache.entry import Manifest
from asyncpipe.ops.cache.file_versions import CONCURRENT_LOOKUPS, FileVersions
from asyncpipe.ops.sources.files import FileReader
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import is_local

_BATCHES_AT_ONCE = 4


def manifest_of(cache: Stage[Any], ctx: Context) -> Manifest:
    """The files that this cache's entry depends on. A cache below it depends on them too."""
    return ctx.once(("files of", cache.name), dict)


@asynccontextmanager
async def recording_reads(
    last: Stage[T], ctx: Context, versions: FileVersions
) -> AsyncIterator[tuple[Stage[T], Callable[[], Awaitable[None]]]]:
    """Gives the stages with a probe above each reader, and a function to await at their end."""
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
            for key, version in manifest_of(stage, ctx).items():
                versions.found.setdefault(key, version)

    def with_probes(stage: Stage[Any]) -> Stage[Any]:
        if isinstance(stage, CacheSettings):  # An earlier cache records its own.
            return stage
        stage = stage.on_inputs(with_probes)
        if not stage.traits.files & ~FileUse.GIVES or _is_listed(stage.inputs[0]):
            return stage
        reader = cast(FileReader, stage)
        fields = reader.field, reader.storage, files.put_nowait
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
    field: Field | None
    storage: Storage | None
    report: Callable[[File], None]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            with suppress(LookupError, AttributeError, TypeError):  # The reader will raise it.
                self.report(self._file(item[0]))
            yield item

    def _file(self, value: Any) -> File:
        value = value if self.field is None else get_field(value, self.field)
        if not isinstance(value, File) and is_local(path := os.fspath(value)):
            return File(path)  # A relative path names another file in another directory.
        return as_file(value, self.storage)
