"""Running a plan for only the samples of one band.

Ranks that split an old rank's batches by number must all make the same batches. They don't if a
sample is skipped on one of them alone, so then they split its samples, and each makes its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Resume, Skips, Traits
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import Banded
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.transform.expand import Flatten

T = TypeVar("T")

# For a buffer of packed rows: the band of which the rows were made, up to each row's number.
Earlier: TypeAlias = tuple[tuple[int, Band], ...]


def skips_may_differ(stage: Stage[Any], nested: bool) -> bool:
    """Between two runs of it. `nested` says that a pipeline which `flat_map` runs may skip."""
    left = [stage]
    while left:
        stage = left.pop()
        if stage.traits.skips is Skips.ON_ERROR or (nested and isinstance(stage, Flatten)):
            return True
        # A state holds a checksum of what `materialize()` keeps.
        left += () if stage.traits.flow is Flow.STORE and stage.indexed else stage.inputs
    return False


def why_no_bands(stage: Stage[Any], nested: bool) -> str | None:
    """The name of a stage whose items depend on the skips above it, and then wait in another."""
    for cut in _cuts(stage):
        above = (cut is _first_to_hold(stage) and _pack_above(cut)) or cut
        for each in (above.upstream if isinstance(above, Banded) else above).chain():
            drops_tuples = isinstance(each, Zip) and each.paired
            if each.traits.regroups and not drops_tuples and skips_may_differ(each, nested):
                return each.name
    return None


def before_narrowing(stage: Stage[Any], cursor: Cursor, earlier: Earlier, band: Band) -> Earlier:
    """What a share must remember if its band changes at `cursor`."""
    if cursor is None or _pack_above(_first_to_hold(stage)) is None:
        return ()
    (_, oldest, _), read, *_ = cursor[0]
    return (*((row, then) for row, then in earlier if row > oldest), (read, band))


def banded(stage: Stage[Any], band: Band, cursor: Cursor, earlier: Earlier) -> Stage[Any]:
    """The other samples are dropped as early as `cursor` allows."""
    if (name := why_no_bands(stage, False)) is not None:
        raise StateError(
            f"This epoch was divided by sample, which can't go on if a stage above '{name}' skips. "
            "Restore on_error= until it has ended."
        )
    cuts = set(_cuts(stage))

    def narrowed(each: Stage[Any]) -> Stage[Any]:
        if each not in cuts:
            return each.on_inputs(narrowed)
        if isinstance(each, Banded):
            return replace(each, band=band)
        if each is not _first_to_hold(stage) or (pack := _pack_above(each)) is None:
            return _InBand(each, band, by_first_sequence=False)
        # The buffer rereads rows that were made of a wider band, and they must come out the same.
        oldest = 0 if cursor is None else cursor[0][0][1]
        rows = tuple((row - oldest, then) for row, then in earlier if row > oldest)

        def with_pack(above: Stage[Any]) -> Stage[Any]:
            if above is pack:
                return replace(pack, band=band, earlier=rows)
            return above.on_inputs(with_pack)

        return _InBand(with_pack(each), band, by_first_sequence=True)

    return narrowed(stage)


def _first_to_hold(stage: Stage[Any]) -> Stage[Any]:
    """From the end, the first whose cursor is not its input's. Those after it hold nothing."""
    while (traits := stage.traits).resume is Resume.DIRECT and (
        traits.maps or traits.one_to_one or traits.batches
    ):
        (stage,) = stage.inputs
    return stage


def _cuts(stage: Stage[Any]) -> Iterator[Stage[Any]]:
    """The stages in which, or below which, the other samples are dropped."""
    stage = _first_to_hold(stage)
    if stage.traits.flow is Flow.MERGE and not stage.indexed:
        for part in stage.inputs:
            yield from _cuts(part)
    else:
        yield stage


def _pack_above(buffer: Stage[Any]) -> Pack | None:
    """The one whose rows this shuffles, if it does."""
    if not isinstance(buffer, ShuffleBuffer):
        return None
    stage = buffer.upstream
    while stage.traits.one_to_one:
        (stage,) = stage.inputs
    return stage if isinstance(stage, Pack) else None


@dataclass(frozen=True, eq=False)
class _InBand(UnaryStage[T]):
    band: Band
    by_first_sequence: bool  # Of a packed row, whose origin adds a place within that.

    traits = Traits(Flow.FILTER, keeps_values=True)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            if self.band.takes(item[2][:-1] if self.by_first_sequence else item[2]):
                yield item
