"""Tuples of one item from each input. pairing.py plans the checks that keep the inputs in line."""

from collections import deque
from collections.abc import Sized
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import (
    Cursor,
    Item,
    Items,
    Origin,
    PackedOrigin,
    identity,
    locate,
    numbers_within,
    stamped,
    version_of,
)
from asyncpipe.engine.log import warn
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.tracking import Tracker, made_of
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.errors import PlacementError, UsageError
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.combine.zip_probes import DIVERGED, UNRELATED, entered_samples
from asyncpipe.ops.indexed import Index, Indexed, nearest_index, size_of
from asyncpipe.ops.order.block_shuffle import PermuteBlocks
from asyncpipe.ops.seeded import shuffles_in
from asyncpipe.ops.sources.iterables import IterableSource

_SKIPPED: Item[None] = (None, None, ())


@dataclass(frozen=True)
class ZipChecks:
    counted: tuple[int, ...] = ()  # Inputs whose last stages may skip. A skip drops the tuple.
    watched: tuple[str, ...] = ()  # Stages whose skips would shift one input against another.
    identical: tuple[tuple[int, int], ...] = ()  # Pairs of inputs that must give the same samples.
    undividable: str | None = None  # Why several ranks would pair the wrong items.


class Zip(Combine[tuple[Any, ...]]):
    strict: bool
    paired: bool = True
    checks: ZipChecks = field(default_factory=ZipChecks, compare=False)  # Set by the planner.
    # Which items meet depends on their order, so a resume needs that to be the same.
    traits = Traits(Flow.ZIP, resume=Resume.REREADS)

    @property
    def signature(self) -> str:
        return f"zip({len(self.parts)}{', indexed' * self.indexed})"

    def tracker(self) -> Tracker:
        return _ZipTracker()

    def length(self, query: LengthQuery) -> int | None:
        return None if (lengths := self.lengths(query)) is None else min(lengths)

    async def list_inputs(self, ctx: Context) -> None:
        self._skips_before(ctx)  # First, since listing a `materialize()` runs it, and it may skip.
        await super().list_inputs(ctx)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[tuple[Any, ...]]:
        await self._check_inputs(ctx)
        async for item in ctx.closing(self._tuples(ctx, cursor or (None,) * len(self.parts))):
            yield item

    async def _check_inputs(self, ctx: Context) -> None:
        self._skips_before(ctx)
        if self.checks.undividable and ctx.rank_info.world_size > 1:
            raise PlacementError(self.checks.undividable)
        if self.paired:
            await _check_orders(self, ctx)

    def _skips_before(self, ctx: Context) -> dict[str, int]:
        """Each watched stage's skips at this pass's first call. Stats include earlier passes."""
        return ctx.once(
            ("skips before", self.name),
            lambda: {name: ctx.stats[name].lost_samples for name in self.checks.watched},
        )

    async def _tuples(self, ctx: Context, cursors: tuple[Cursor, ...]) -> Items[tuple[Any, ...]]:
        skips_before = self._skips_before(ctx)
        inputs = [ctx.open(*pair) for pair in zip(self.parts, cursors, strict=True)]
        for number in self.checks.counted:
            with_gaps = _with_gaps(inputs[number], entered_samples(ctx, self.name, number))
            inputs[number] = ctx.closing(with_gaps)
        while True:
            row = []
            for items in inputs:
                row.append(await anext(items, None))
                if row[-1] is None and (not self.strict or ctx.drain.asked):
                    return
            if all(item is None for item in row):
                return
            self._check_skips(ctx, skips_before)
            if any(item is None for item in row):
                ended = next(n for n, item in enumerate(row) if item is None)
                raise self._uneven(f"input {ended} ended before the others")
            if self.checks.counted and any(item is _SKIPPED for item in row):
                ctx.stats[self.name].skipped += 1
                continue
            values, positions, origins = zip(*filter(None, row), strict=True)
            for pair in self.checks.identical:
                first, second = (numbers_within(origins[n], self.parts[n].input) for n in pair)
                if first != second:
                    raise locate(UsageError(DIVERGED), self.name)
            origin = origins[0] if ctx.in_format_2_epoch else _joined(origins)
            yield values, positions, PackedOrigin(origin, origins)

    def _check_skips(self, ctx: Context, before: dict[str, int]) -> None:
        """A stage counts a skip before it gives its next item, so this is never too late."""
        for name, count in before.items():
            if ctx.stats[name].lost_samples != count:
                message = (
                    f"'{name}' has skipped in one input, so the items after it would meet the "
                    f"wrong partners. Move it after zip(), or make it that input's last stage. "
                )
                raise locate(UsageError(message + UNRELATED), self.name)

    def _uneven(self, how: str) -> Exception:
        return locate(ValueError(f"{how}. To stop with the shortest, pass strict=False"), self.name)


class ZipIndexed(Indexed[tuple[Any, ...]], Zip):
    @property
    def arrays(self) -> tuple[Any, ...]:
        each = [part.arrays if isinstance(part, Indexed) else () for part in self.parts]
        return sum(each, ()) if all(each) and not self.checks.identical else ()

    async def index(self, ctx: Context) -> Index[tuple[Any, ...]]:
        await self._check_inputs(ctx)
        indexes = [await nearest_index(part, ctx) for part in self.parts]
        sizes = [index.size for index in indexes]
        self._check_skips(ctx, self._skips_before(ctx))
        if self.strict and len(set(sizes)) > 1:
            raise self._uneven(f"its inputs have {sizes} items")
        cut = [index.stretch(0, min(sizes)) for index in indexes if index.runs or index.clusters]
        return Index(
            min(sizes),
            items=lambda own, picks: self._tuples(own, (picks,) * len(sizes)),
            rows=lambda block: [ctx.indexes[part.name].pick_rows(block) for part in self.parts],
            runs=cut[0].runs if cut else None,
            clusters=next((index.clusters for index in cut if index.clusters), ()),
        )


class _ZipTracker(Tracker):
    def gave(self, item: Item[Any]) -> Origin:
        origin = made_of(item[2], list(self.held.values()), whole=True)
        self.finish(*self.held)
        return origin

    def ended(self) -> None:
        """An item that has found no partner goes back to its queue."""


async def _with_gaps(items: Items[Any], entered: deque[Origin]) -> Items[Any]:
    """With a placeholder for each sample that entered the input's last stages and did not leave."""
    entered.clear()
    async for item in items:
        while entered.popleft() != identity(item[2]):
            yield _SKIPPED
        yield item
    for _ in range(len(entered)):
        yield _SKIPPED


def _joined(origins: tuple[Origin, ...]) -> Origin:
    """The first input's origin with all inputs' versions, so a resume notices any changed file."""
    origin = origins[0]
    for other in origins[1:]:
        if version := version_of(other):
            origin = stamped(origin, version)
    return origin


async def _check_orders(stage: Stage[Any], ctx: Context) -> None:
    """Raises if two shuffles have one seed but can't share an order. Warns if inputs that may be
    of one length are shuffled independently, and not both with a seed."""
    for first, second in combinations(map(shuffles_in, stage.inputs), 2):
        for order in first.keys() & second.keys():
            one, other = first[order], second[order]
            if one.seed is not None:
                if isinstance(one, PermuteBlocks) and _sources_of(one) != _sources_of(other):
                    raise _not_alike(stage, one, other, "their blocks may differ")
                sizes = [await _size(each, ctx, exact=True) for each in (one, other)]
                if None not in sizes and sizes[0] != sizes[1]:
                    raise _not_alike(stage, one, other, f"they shuffle {sizes} items")
        only_first = [shuffle for order, shuffle in first.items() if order not in second]
        only_second = [shuffle for order, shuffle in second.items() if order not in first]
        for one, other in product(only_first, only_second):
            if one.seed is not None and one.seed == other.seed:
                raise _not_alike(stage, one, other, "their buffers differ")
            if None in (one.seed, other.seed) and stage.name not in ctx.memo.warned:
                known = {await _size(one, ctx), await _size(other, ctx)} - {None}
                if len(known) < 2 and ctx.memo.first_time(stage.name):
                    _warn(stage, one, other)


def _sources_of(shuffle: Stage[Any]) -> list[bytes]:
    """The stages that decide where its blocks lie."""
    return [stage.token for stage in shuffle.inputs[0].chain() if not stage.traits.one_to_one]


async def _size(stage: Stage[Any], ctx: Context, exact: bool = False) -> int | None:
    """How many items it gives, if that is known. Unless `exact`, filters and skips don't count."""
    while isinstance(stage, UnaryStage) and not isinstance(stage, Indexed):
        traits = stage.traits
        keeps_count = traits.one_to_one or traits.shuffles
        if not keeps_count and (exact or not (traits.keeps_values or traits.maps)):
            return None
        stage = stage.upstream
    if isinstance(stage, Indexed):
        return await size_of(stage, ctx)
    source = stage.source if isinstance(stage, IterableSource) else None
    return await ctx.threads.run(len, source) if isinstance(source, Sized) else None


def _not_alike(stage: Stage[Any], one: Stage[Any], other: Stage[Any], why: str) -> Exception:
    message = (
        f"'{one.name}' and '{other.name}' have one seed, but can't share an order since {why}. To "
        "keep pairs together, shuffle after zip(). For independent orders, give different seeds."
    )
    return locate(UsageError(message), stage.name)


def _warn(stage: Stage[Any], one: Stage[Any], other: Stage[Any]) -> None:
    warn(
        f"The inputs of '{stage.name}' are shuffled independently, by '{one.name}' and "
        f"'{other.name}', so it pairs their items at random. To keep pairs together, shuffle after "
        "zip(), or give both the same seed: shuffle(seed=0). If random pairs are meant, give them "
        "different seeds, or pass paired=False to zip().",
        UserWarning,
    )
