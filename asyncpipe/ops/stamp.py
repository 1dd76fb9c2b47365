"""Stamps samples' origins with their file's version, so that a resume notices a changed file."""

import zlib
from typing import Any, cast

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, get_field
from asyncpipe.engine.items import Cursor, Items, T, stamped
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.traits import FileUse, Flow, Runs
from asyncpipe.ops.sources.files import FileReader

_ON_THE_LOOP = 1 << 20  # Up to this size, a checksum takes under a millisecond.


def with_stamps(stage: Stage[T], reread: bool = False, opened: bool = False) -> Stage[T]:
    """Adds the probes that put a file's version into its samples' origins.

    `reread` says that a resume makes this stage's items again. `opened` says that a user's code
    then gets them, and may open them if they are files.
    """
    traits = stage.traits
    if traits.flow is Flow.STORE and not stage.indexed:
        # A cache's entry keeps the stamps, so they must not depend on the stages below it.
        return stage.on_inputs(lambda above: with_stamps(above, reread=True))
    if FileUse.READS_RECORDS in traits.files:  # It stamps its records itself.
        return stage.on_inputs(with_stamps)
    if opened and FileUse.GIVES in traits.files:
        return SizeStamp.below(stage)
    if traits.files is FileUse.READS_WHOLE:
        reader = stage.on_inputs(with_stamps)
        return Stamp.below(reader, cast(FileReader, reader).field) if reread else reader
    # An unordered map rereads inputs too, but only those whose results it has not given yet.
    reruns = reread or (traits.rereads and not traits.maps)
    opened = opened or (reruns and traits.runs is not Runs.NOTHING and not traits.files)
    reread = reread or (traits.rereads and traits.flow is not Flow.ZIP)
    return stage.on_inputs(lambda above: with_stamps(above, reread, opened))


class Stamp(Probe[Any]):
    """A file's version is the checksum of its bytes, so that a copy of the data still fits."""

    field: Field | None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        async for value, position, origin in ctx.input(cursor):
            if not ctx.in_format_2_epoch:
                data = value if self.field is None else get_field(value, self.field)
                large = len(data) > _ON_THE_LOOP
                crc = await ctx.threads.run(zlib.crc32, data) if large else zlib.crc32(data)
                origin = stamped(origin, f"{crc:08x}")
            yield value, position, origin


class SizeStamp(Probe[Any]):
    """For files that only a user's function reads. A date would make a copy look changed."""

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        async for value, position, origin in ctx.input(cursor):
            if not ctx.in_format_2_epoch:
                file = value["image"] if isinstance(value, dict) else value
                origin = stamped(origin, f"{file.size} bytes")
            yield value, position, origin
