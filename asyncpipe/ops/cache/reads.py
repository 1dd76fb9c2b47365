"""Notes the files that readers above a cache are given by anything other than a listing."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import FileUse
from asyncpipe.ops.cache.entry import Manifest
from asyncpipe.ops.cache.file_versions import LOOK_UPS, Survey
from asyncpipe.ops.cache.keeping import CacheSettings
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import is_local

T = TypeVar("T")

_BATCHES_AT_ONCE = 4


def read_by(cache: Stage[Any], ctx: Context) -> Manifest:
    """The files of this cache's entry, for a cache below it."""
    return ctx.once(("files of", cache.name), dict)


@asynccontextmanager
async def watching_reads(
    last: Stage[T], ctx: Context, survey: Survey
) -> AsyncIterator[tuple[Stage[T], Callable[[], Awaitable[None]]]]:
    """The stages with their readers watched, and a wait for the versions of all that was read."""
    files: asyncio.Queue[File] = asyncio.Queue()

    async def look_up() -> None:
        while True:
            batch = [await files.get()]
            batch += (files.get_nowait() for _ in range(min(files.qsize(), 16 * LOOK_UPS)))
            await survey.add(batch)
            for _ in batch:
                files.task_done()

    async def caught_up() -> None:
        await files.join()
        for stage in last.chain():
            for key, version in read_by(stage, ctx).items():
                survey.found.setdefault(key, version)

    def watched(stage: Stage[Any]) -> Stage[Any]:
        if isinstance(stage, CacheSettings):  # An earlier cache watches its own.
            return stage
        stage = stage.on_inputs(watched)
        if not stage.traits.files & ~FileUse.GIVES or _is_listed(stage.inputs[0]):
            return stage
        storage, field = getattr(stage, "storage", None), getattr(stage, "field", None)
        return stage.on_inputs(
            lambda above: _NoteFiles.below(above, field, storage, files.put_nowait)
        )

    with ctx.background() as scope:
        for _ in range(_BATCHES_AT_ONCE):
            scope.spawn(look_up)
        yield watched(last) if survey.enabled else last, caught_up


def _is_listed(stage: Stage[Any]) -> bool:
    traits = stage.traits
    if FileUse.GIVES in traits.files:
        return True
    return traits.keeps_values and all(map(_is_listed, stage.inputs))


@dataclass(frozen=True, eq=False)
class _NoteFiles(Probe[T]):
    field: Field | None
    storage: Storage | None
    note: Callable[[File], None]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            with suppress(LookupError, AttributeError, TypeError):  # The reader will say so.
                self.note(self._file(item[0]))
            yield item

    def _file(self, value: Any) -> File:
        value = value if self.field is None else get_field(value, self.field)
        if not isinstance(value, File) and is_local(path := os.fspath(value)):
            return File(path)  # A relative path names another file in another directory.
        return as_file(value, self.storage)
