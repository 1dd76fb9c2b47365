"""One rank's part of an epoch.

Normally that is one share: all the batches that this rank makes. If the world size changes within
an epoch, what is left of the old ranks' shares is dealt to the new ranks (checkpoint/resuming.py).
Each then runs the plan as those old ranks would have, and keeps only its own part.

"Batch" here means an item that the consumer receives, whatever it is.
"""

from collections.abc import Callable, Iterator
from contextlib import aclosing
from itertools import count, groupby, islice, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncpipe.distributed.banding import EarlierBands, banded
from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import entries_between, in_arrears, trim_journals
from asyncpipe.engine.dealing import WHOLE, RankInfo, Stripe
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.journal import Excerpt, MarkedCursor
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.indexed import BLOCK, Block, Indexed, Picks, size_of
from asyncpipe.ops.sources.iterables import iterables_in

Trail: TypeAlias = tuple[tuple[int, Excerpt], ...]

_TRAIL_STEPS = 16  # A trail has at least two stretches of so many steps.
_MOST_OPEN = 16  # Shares at once. Each has its own buffers and files.


class Share(NamedTuple):
    """Some of the batches that `rank` makes in this epoch."""

    rank: int
    inputs: dict[str, str]  # That rank's `Memo.found`.
    cursor: Cursor = None
    at: int = 0  # How many batches lie before the cursor.
    ended: bool = False
    # The batches that had been delivered when the share was dealt: all those before `since`, and
    # batch `since + n` if bit n of `gone` is set.
    since: int = 0
    gone: int = 0
    stripe: Stripe = WHOLE  # This rank's part of the batches that were left then.
    band: Band = EVERY_SAMPLE  # Or its part of the samples, if a stage may skip. See banding.py.
    earlier: EarlierBands = ()
    # If other ranks read the same stream: its latest journals, in stretches that each end at the
    # batch of that number. A change of the pipeline needs them for what lies between two ranks.
    # None for a stripe that release 0.1.0 began: each rank's journals then count from elsewhere.
    trail: Trail | None = ()
    trail_end: tuple[Cursor] | None = None  # The cursor up to which those go, if it has moved on.

    @property
    def is_shared(self) -> bool:
        """Whether other ranks give some of its later batches, or have given them."""
        return self.stripe != WHOLE or bool(self.gone)

    @property
    def passes_over(self) -> bool:
        return self.is_shared or self.since > self.at

    def moved_to(self, cursor: Cursor, at: int) -> "Share":
        share = self
        if self.trail_end is not None and self._stretch_of(at) != self._stretch_of(self.at):
            oldest = at - 2 * _TRAIL_STEPS * self.stripe.period
            trail = tuple(each for each in self.whole_trail() if each[0] > oldest)
            share = self._replace(trail=trail, trail_end=(self.cursor,))
        return share._replace(cursor=cursor, at=at)

    def whole_trail(self) -> Trail:
        entries = self.trail_end and entries_between(self.trail_end[0], self.cursor)
        if not entries:
            return self.trail or ()
        return joined_trails(
            [*(self.trail or ()), (self._stretch_of(self.at), Excerpt.of(entries))]
        )

    def _stretch_of(self, at: int) -> int:
        return at + -at % (_TRAIL_STEPS * self.stripe.period)

    def progress_at(self, batch: int) -> float:
        """A narrower band gets further through its share with each batch."""
        return (batch - self.since + 0.5) / (self.band.high - self.band.low)

    def turn_of(self, batch: int) -> int | None:
        """Its number among the batches that were left, if it is one of them."""
        offset = batch - self.since
        if offset < 0 or self.gone >> offset & 1:
            return None
        before = self.gone if offset >= self.gone.bit_length() else self.gone % (1 << offset)
        return offset - before.bit_count()

    def batches(self) -> Iterator[int]:
        """The numbers of the batches that this rank has yet to give. It never ends."""
        for batch in count(max(self.at, self.since)):
            if (turn := self.turn_of(batch)) is not None and self.stripe.takes(turn):
                yield batch


def joined_trails(stretches: list[tuple[int, Excerpt]]) -> Trail:
    by_end: dict[int, Excerpt] = {}
    for end, excerpt in stretches:
        known = by_end.setdefault(end, excerpt)
        by_end[end] = known if known == excerpt else Excerpt.of(known.entries + excerpt.entries)
    return tuple(sorted(by_end.items()))


class RankProgress(NamedTuple):
    """The cursor of a divided pass."""

    world_size: int  # With which the epoch began.
    shares: tuple[Share, ...]
    # Set when the epoch is dealt anew: how many batches of each original rank had been delivered,
    # or None if all had. From this each rank can work out the others' lengths.
    taken: tuple[int | None, ...] | None = None
    padded: int = 0  # How many batches of padding this rank has given.
    padding: Cursor = None  # In the rerun of its epoch that makes them.
    banded: bool = False  # Whether shares are split by sample. Then no rank's length is known.
    # Set once the pipeline has changed, when `taken` begins again: how many samples of each
    # original rank had been delivered by then. Empty if that does not give its length.
    before: tuple[int, ...] | None = None

    @classmethod
    def own(cls, rank_info: RankInfo, since: int = 0) -> "RankProgress":
        return cls(rank_info.world_size, (Share(rank_info.rank, {}, since=since),))

    @property
    def dealt(self) -> bool:
        """Whether the epoch has been divided anew, after a change of world size or pipeline."""
        return self.taken is not None

    def is_own(self, rank_info: RankInfo) -> bool:
        """Whether all that this rank has is what it began the epoch with."""
        own = [(rank_info.rank, WHOLE, EVERY_SAMPLE, 0)]
        shares = [(s.rank, s.stripe, s.band, s.gone) for s in self.shares if not s.ended]
        return not self.dealt or (self.world_size == rank_info.world_size and shares == own)

    def trim_journals(self) -> None:
        trim_journals(self.padding)
        for share in self.shares:
            trim_journals(share.cursor if share.trail_end is None else share.trail_end[0])

    def finished(self) -> "RankProgress":
        """Each share keeps its cursor, since a new input of a mix would make it go on."""
        ended = (share._replace(ended=True) for share in self.shares)
        return self._replace(shares=tuple(ended))


class Shares(UnaryStage[T]):
    """Runs the plan once for each of this rank's shares, and takes batches from them in turn.

    So the shares advance together, as they did on the old ranks. If the world size changes again,
    they have about as much left, and ranks that split one share are near each other in it.
    """

    traits = Traits(Flow.REORDER, keeps_values=True)
    signature = None

    async def run(self, ctx: Context, cursor: RankProgress) -> Items[T]:
        shares = list(cursor.shares)
        takes_turns = cursor.world_size > 1 and any(s.counts_turns for s in self.chain())
        for together in self._groups(cursor):
            inputs, batches, due = {}, {}, {}
            for n in together:
                own, stage = await self._prepare(ctx, cursor, shares[n], len(together))
                inputs[n] = own.open(stage, shares[n].cursor)
                if (shares[n].is_shared or takes_turns) and shares[n].trail is not None:
                    shares[n] = shares[n]._replace(trail_end=(shares[n].cursor,))
                batches[n] = shares[n].batches()
                due[n] = next(batches[n])
            while due:
                n = min(due, key=lambda n: shares[n].progress_at(due[n]))
                share = shares[n]
                if (item := await anext(inputs[n], None)) is not None:
                    shares[n] = share.moved_to(item[1], due[n] + 1)
                    due[n] = next(batches[n])
                    yield item[0], cursor._replace(shares=tuple(shares)), item[2]
                elif ctx.drain.asked:
                    return
                else:
                    shares[n] = share._replace(ended=True)
                    del due[n]

    def _groups(self, progress: RankProgress) -> list[list[int]]:
        """The unfinished shares, in groups. Each group is read to its end before the next."""
        left = [n for n, share in enumerate(progress.shares) if not share.ended]
        if iterables_in(self) or any(s.endless_stage(False) for s in self.chain()):
            return [left]  # One that never ends would keep out all after it.
        # Finished shares keep their places, so that a resume makes the same groups.
        return [list(group) for _, group in groupby(left, lambda n: n // _MOST_OPEN)]

    async def _prepare(
        self, ctx: Context, progress: RankProgress, share: Share, among: int
    ) -> tuple[Context, Stage[Any]]:
        stage, is_own = self.upstream, progress.is_own(ctx.rank_info)
        rank_info = RankInfo(share.rank, progress.world_size)
        if progress.dealt:
            ctx = ctx.as_rank(rank_info, share.inputs, among)
        if not is_own or in_arrears(share.cursor):  # Those count on the order being as it was.
            stage = await ctx.threads.run(as_rank, stage, rank_info, among)
        if share.band != EVERY_SAMPLE:
            stage = banded(stage, share.band, share.cursor, share.earlier)
        if share.passes_over:
            stage = only_batches(stage, share)
        return ctx, stage


def as_rank(stage: Stage[Any], rank_info: RankInfo, among: int = 1) -> Stage[Any]:
    """The plan as that rank ran it, made repeatable. `among` such copies will be open at once."""
    return stage.on_inputs(lambda part: as_rank(part, rank_info, among)).for_rank(rank_info, among)


def last_batch(stage: Stage[Any]) -> tuple[Stage[Any], Batch[Any] | None]:
    """The stage that gives the samples, and the `batch` of them if only maps follow that."""
    last = stage
    while stage.traits.one_to_one:
        (stage,) = stage.inputs
    return (stage.upstream, stage) if isinstance(stage, Batch) else (last, None)


def only_batches(stage: Stage[Any], share: Share, unit: int = 1) -> Stage[Any]:
    """The plan for only the share's batches, to be opened at its cursor.

    The other batches' samples are dropped above `batch` and the maps, so they are never decoded.
    `unit` is how many of this stage's items make one batch.
    """
    if isinstance(stage, Batch):
        return stage.on_inputs(lambda part: only_batches(part, share, unit * stage.size))
    if stage.traits.one_to_one:
        return stage.on_inputs(lambda part: only_batches(part, share, unit))

    share = share._replace(inputs={}, cursor=None, trail=(), trail_end=None)  # A host is sent it.

    def numbers() -> Iterator[int]:
        for batch in share.batches():
            yield from range((batch - share.at) * unit, (batch - share.at + 1) * unit)

    return (_KeepNumberedIndexed if isinstance(stage, Indexed) else _KeepNumbered)(
        stage, numbers, share.is_shared
    )


class _KeepNumbered(UnaryStage[T]):
    numbers: Callable[[], Iterator[int]]  # The items to keep, counted from the cursor. Endless.
    traces: bool
    traits = Traits(Flow.SLICE, keeps_values=True)
    signature = None

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return self._counted(ctx, self.numbers(), cursor)

    async def _counted(self, ctx: Context, numbers: Iterator[int], cursor: Cursor) -> Items[T]:
        number, due = 0, next(numbers)
        ctx = ctx.begin_tracing() if self.traces else ctx
        async for item in ctx.open(self.upstream, cursor):
            if number == due:
                due = next(numbers)
                yield item
            number += 1


class _KeepNumberedIndexed(_KeepNumbered[T]):
    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        size, given_already, first = await size_of(self.upstream, ctx), 0, cursor or 0
        if (
            type(cursor) is MarkedCursor
        ):  # It has arrears, so it is read in order until those are over.
            async with aclosing(self._counted(ctx, self.numbers(), cursor)) as items:
                async for item in items:
                    yield item
                    given_already += 1
                    if type(item[1]) is not MarkedCursor:
                        first = item[1] - 1 - next(islice(self.numbers(), given_already - 1, None))
                        break
                else:
                    return

        def positions() -> Iterator[int]:
            numbers = islice(self.numbers(), given_already, None)
            return takewhile(size.__gt__, (first + n for n in numbers))

        def blocks() -> Iterator[Block]:
            rest = positions()
            while len(block := np.fromiter(islice(rest, BLOCK), np.uint64)):
                yield Block(block)

        given = positions()
        async for value, _, origin in ctx.input(Picks(blocks)):
            yield value, next(given) + 1, origin
