"""Lets a stage that rereads its input notice that a file which `read_bytes` read has changed."""

import zlib
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Items, stamped
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.ops.cache import Cache
from asyncpipe.ops.read_bytes import ReadBytes
from asyncpipe.ops.zip import Zip

T = TypeVar("T")

_ON_THE_LOOP = 1 << 20  # Bytes, whose checksum takes under a millisecond.


def with_stamps(stage: Stage[T], reread: bool = False) -> Stage[T]:
    if isinstance(stage, Cache):  # Its key has the files' versions.
        return stage
    rereads = reread or (stage.replays and not isinstance(stage, Zip))
    stage = stage.on_inputs(lambda above: with_stamps(above, rereads))
    return Stamp.below(stage, stage.field) if reread and isinstance(stage, ReadBytes) else stage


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
