"""Running a plan for only the samples of one band.

Ranks that split an old rank's batches by number must all make the same batches. They don't if a
sample is skipped on one of them alone, so then they split its samples, and each makes its own.
"""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Operator, Stage
from asyncpipe.errors import StateError
from asyncpipe.ops.batching import Batch, TimedBatch
from asyncpipe.ops.bucket import Bucket
from asyncpipe.ops.mapping import Map
from asyncpipe.ops.materialize import Materialize
from asyncpipe.ops.pack import Pack
from asyncpipe.ops.zip import Zip

T = TypeVar("T")


def skips_may_differ(stage: Stage[Any]) -> bool:
    """Between two runs of it. A state holds a checksum of what `materialize()` keeps."""
    left = [stage]
    while left:
        if getattr(stage := left.pop(), "on_error", "raise") != "raise":
            return True
        left += () if isinstance(stage, Materialize) else stage.inputs
    return False


def why_no_bands(stage: Stage[Any]) -> str | None:
    """The name of a stage whose items depend on the skips above it, and then wait in another."""
    while _passes_cursors(stage):
        (stage,) = stage.inputs
    if isinstance(stage, (Pack, Bucket)):
        stage = stage.upstream
    for each in stage.chain():
        drops_tuples = isinstance(each, Zip) and each.paired
        if each.regroups and not drops_tuples and skips_may_differ(each):
            return each.name
    return None


def banded(stage: Stage[Any], band: Band) -> Stage[Any]:
    """The other samples are dropped as early as the saved cursor allows."""
    if (name := why_no_bands(stage)) is not None:
        raise StateError(
            f"This epoch was divided by sample, which can't go on if a stage above '{name}' skips. "
            "Restore on_error= until it has ended."
        )
    if _passes_cursors(stage):
        return stage.on_inputs(lambda above: banded(above, band))
    return replace(stage, band=band) if isinstance(stage, (Pack, Bucket)) else _InBand(stage, band)


def _passes_cursors(stage: Stage[Any]) -> bool:
    """Whether its cursor is its input's, so that it can go on with only some of that input."""
    if isinstance(stage, Map):
        return stage.ordered
    one_to_one = isinstance(stage, Operator) and stage.one_to_one
    return one_to_one or isinstance(stage, (Batch, TimedBatch))


@dataclass(frozen=True, eq=False)
class _InBand(Operator[T]):
    band: Band

    @property
    def signature(self) -> None:
        return None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                if self.band.takes(item[2]):
                    yield item
