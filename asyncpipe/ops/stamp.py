"""Lets a stage that rereads its input notice that a file which was read whole has changed."""

import zlib
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Items, stamped
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.ops.cache import CacheStage
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.readers.download import Download
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.readers.read_bytes import ReadBytes
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe

T = TypeVar("T")

_ON_THE_LOOP = 1 << 20  # Bytes, whose checksum takes under a millisecond.


def with_stamps(stage: Stage[T], reread: bool = False, opened: bool = False) -> Stage[T]:
    """`reread` says that a resume makes this stage's items again, and `opened` that a user's
    function then gets them, and may open them if they are files."""
    if isinstance(
        stage, CacheStage
    ):  # Its entry keeps the stamps, so nothing below may alter them.
        return stage.on_inputs(lambda above: with_stamps(above, reread=True))
    if opened and isinstance(stage, (FileSource, Download)):
        return SizeStamp.below(stage)
    if isinstance(stage, ReadBytes):
        reader = stage.on_inputs(with_stamps)
        return Stamp.below(reader, reader.field) if reread else reader
    if isinstance(stage, Interleave):  # It has the version of each file that it opens.
        return stage.on_inputs(with_stamps)
    opened = opened or (reread and type(stage) is Map) or isinstance(stage, Pipe)
    reread = reread or (stage.replays and not isinstance(stage, Zip))
    return stage.on_inputs(lambda above: with_stamps(above, reread, opened))


@dataclass(frozen=True, eq=False)
class Stamp(Probe[Any]):
    """A file's version is the checksum of its bytes, so that a copy of the data still fits."""

    field: Field | None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        async with ctx.open(self.upstream, cursor) as items:
            async for value, position, origin in items:
                if ctx.format > 2:
                    data = value if self.field is None else get_field(value, self.field)
                    large = len(data) > _ON_THE_LOOP
                    crc = await ctx.threads.run(zlib.crc32, data) if large else zlib.crc32(data)
                    origin = stamped(origin, f"{crc:08x}")
                yield value, position, origin


@dataclass(frozen=True, eq=False)
class SizeStamp(Probe[Any]):
    """For files that only a user's function reads. Their times would differ in a mere copy."""

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        async with ctx.open(self.upstream, cursor) as items:
            async for value, position, origin in items:
                if ctx.format > 2:
                    file = value["image"] if isinstance(value, dict) else value
                    origin = stamped(origin, f"{file.size} bytes")
                yield value, position, origin
