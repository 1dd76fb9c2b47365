"""Running a plan for only the samples of one band: a range of hashes (engine/bands.py).

After a change of world size, several new ranks may split one old rank's batches by their numbers.
That needs all of them to make the same batches, which fails if a sample is skipped on only one.
So if a stage may skip, they split the samples by hash instead, and each makes its own batches.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import bare, in_arrears
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.replay import bounds
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.tracing import key_of
from asyncpipe.engine.traits import Flow, Resume, Skips, Traits
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import Banded
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.transform.expand import Flatten

# For a shuffle of packed rows, which a resume must make again: `(number, band)` says that the rows
# before that number were packed from that band.
EarlierBands: TypeAlias = tuple[tuple[int, Band], ...]


def skips_may_differ(stage: Stage[Any], nested: bool) -> bool:
    """Whether two runs may skip different samples. With `nested`, a `flat_map` may too."""
    left = [stage]
    while left:
        stage = left.pop()
        if stage.traits.skips is Skips.ON_ERROR or (nested and isinstance(stage, Flatten)):
            return True
        # Skips above `materialize()` can't differ unnoticed: a state has a checksum of its items.
        left += () if stage.traits.flow is Flow.STORE and stage.indexed else stage.inputs
    return False


def why_no_bands(stage: Stage[Any], nested: bool) -> str | None:
    """The name of a stage that rules out bands, as `batch` does in `map().batch().shuffle(n)`.

    It lies above the place where bands apply, and a skip would change the groups that it makes.
    """
    return next((each.name for each in _groups(stage) if skips_may_differ(each, nested)), None)


def groups_above_bands(stage: Stage[Any]) -> str | None:
    """The name of a stage whose groups the ranks divide, and so must all make alike."""
    return next((each.name for each in _groups(stage)), None)


def _groups(stage: Stage[Any]) -> Iterator[Stage[Any]]:
    for cut in _cuts(stage):
        above = (cut is _last_with_cursor(stage) and _pack_above(cut)) or cut
        for each in (above.upstream if isinstance(above, Banded) else above).chain():
            if each.traits.regroups and not (isinstance(each, Zip) and each.paired):
                yield each


def before_narrowing(
    stage: Stage[Any], cursor: Cursor, earlier: EarlierBands, band: Band
) -> EarlierBands:
    """A share's new `earlier`, if `band` is about to be narrowed at `cursor`."""
    if cursor is None or _pack_above(_last_with_cursor(stage)) is None:
        return ()
    return still_needed(cursor, (*earlier, (bounds(bare(cursor)[0])[1], band)))


def still_needed(cursor: Cursor, earlier: EarlierBands) -> EarlierBands:
    """Those for rows that a resume from this cursor makes again."""
    return tuple(each for each in earlier if each[0] > bounds(bare(cursor)[0])[0])


def owes_groups(stage: Stage[Any], cursor: Cursor) -> bool:
    """Whether it has arrears of batches or rows, which a narrower band would make otherwise."""
    last = _last_with_cursor(stage)
    packs = [last, pack] if (pack := _pack_above(last)) is not None else []
    makers = [*packs, *(cut for cut in _cuts(stage) if isinstance(cut, Banded))]
    return not {key_of(each, ()) for each in makers}.isdisjoint(in_arrears(cursor))


def banded(stage: Stage[Any], band: Band, cursor: Cursor, earlier: EarlierBands) -> Stage[Any]:
    """The plan for this band alone. Other samples are dropped as early as `cursor` stays valid."""
    if (name := why_no_bands(stage, False)) is not None:
        raise StateError(
            f"This epoch was divided by sample, which can't go on if a stage above '{name}' skips. "
            "Restore on_error= until it has ended."
        )
    cuts = set(_cuts(stage))

    def narrowed(each: Stage[Any]) -> Stage[Any]:
        if each not in cuts:
            each = each.on_inputs(narrowed)
            return each.seeing(band) if isinstance(each, Mix) else each
        if isinstance(each, Banded):
            return replace(each, band=band)
        if each is not _last_with_cursor(stage) or (pack := _pack_above(each)) is None:
            return _InBand(each, band, by_first_sequence=False)
        # The buffer rereads rows that were made of a wider band, and they must come out the same.
        oldest = 0 if cursor is None else bounds(bare(cursor)[0])[0]
        rows = tuple((row - oldest, then) for row, then in earlier if row > oldest)

        def with_pack(above: Stage[Any]) -> Stage[Any]:
            if above is pack:
                return replace(pack, band=band, earlier=rows)
            return above.on_inputs(with_pack)

        return _InBand(with_pack(each), band, by_first_sequence=True)

    return narrowed(stage)


def _last_with_cursor(stage: Stage[Any]) -> Stage[Any]:
    """The last stage that has a cursor of its own. Those after it just hand on their input's."""
    while (traits := stage.traits).resume is Resume.DIRECT and (
        traits.maps or traits.one_to_one or traits.batches
    ):
        (stage,) = stage.inputs
    return stage


def _cuts(stage: Stage[Any]) -> Iterator[Stage[Any]]:
    """Where other bands' samples are dropped: within a `Banded` stage, or else just below it."""
    stage = _last_with_cursor(stage)
    if stage.traits.flow is Flow.MERGE and not stage.indexed:
        for part in stage.inputs:
            yield from _cuts(part)
    else:
        yield stage


def _pack_above(buffer: Stage[Any]) -> Pack | None:
    """The `pack` whose rows this stage shuffles, if it does."""
    if not isinstance(buffer, ShuffleBuffer):
        return None
    stage = buffer.upstream
    while stage.traits.one_to_one:
        (stage,) = stage.inputs
    return stage if isinstance(stage, Pack) else None


class _InBand(UnaryStage[T]):
    band: Band
    by_first_sequence: bool  # For packed rows, whose origin is a sequence's plus an offset.
    traits = Traits(Flow.FILTER, keeps_values=True)
    signature = None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            if self.band.takes(item[2][:-1] if self.by_first_sequence else item[2]):
                yield item
