"""Resumes states in a pipeline that has changed: what is left of each share is rewound."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from asyncpipe.checkpoint.changes import START_OVER, PipelineChange, StageId, id_of
from asyncpipe.checkpoint.outline import Outline
from asyncpipe.checkpoint.rewinding import Rewinder, changed_shards
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.checkpoint.turns import Turns
from asyncpipe.distributed.banding import banded, groups_above_bands, still_needed
from asyncpipe.distributed.shares import RankProgress, Share, last_batch
from asyncpipe.engine.bands import EVERY_SAMPLE
from asyncpipe.engine.cursors import bare
from asyncpipe.engine.items import Cursor
from asyncpipe.engine.rewind import CannotRewindError
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import Batches, size_in
from asyncpipe.ops.combine.mix import Mix
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.seeded import Seeded
from asyncpipe.plan import sharding


def refusal(why: object, way_out: str = START_OVER) -> StateError:
    return StateError(f"The change can't be made exactly: {why}. {way_out}")


@dataclass
class Steering:
    """One change, within the epoch of `position`."""

    change: PipelineChange
    position: Position
    world_size: int  # With which that epoch began.

    @cached_property
    def sharded(self) -> Stage[Any]:
        return sharding.with_shards(self.change.stage)

    @property
    def reopens(self) -> bool:
        """Whether shares that have ended may now have more to give."""
        return bool(self.change.brings) or self.joins_ranks

    @cached_property
    def joins_ranks(self) -> bool:
        return self.world_size > 1 and bool(changed_shards(self.change, self.sharded))

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self.world_size)

    def meet(self, shares: list[Share]) -> None:
        """Call this with all of them, before any is `rewound`."""
        if self.joins_ranks and any(share.band != EVERY_SAMPLE for share in shares):
            raise refusal("ranks take turns at a shard(), and also divide its samples by a hash")
        for share in shares if self.joins_ranks else ():
            self.rewound(share)
        self._turns.has_all = True

    def rewound(self, share: Share) -> Share:
        """A share that begins here, with all that this one had left. It must not be a stripe."""
        try:
            cursor = self._cursor_of(share)
        except CannotRewindError as error:
            if not share.ended:
                raise refusal(error) from None
            return Share(share.rank, {}, at=1, ended=True, band=share.band)
        at = int(_is_forgotten(share))
        # If any are still needed, their shuffle has stayed as it was. It can't be rewound yet.
        earlier = still_needed(share.cursor, share.earlier)
        rest = Share(share.rank, share.inputs, cursor, at, share.ended)
        return rest._replace(band=share.band, earlier=earlier)

    def _cursor_of(self, share: Share) -> Cursor:
        position, stage = self.position, self.sharded
        if share.band != EVERY_SAMPLE:
            if (name := groups_above_bands(stage)) is not None:
                raise CannotRewindError(
                    f"since the world size changed, ranks divide what '{name}' makes by a hash, "
                    "and they would no longer make the same"
                )
            stage = banded(stage, share.band, share.cursor, share.earlier)
        used, first = Used((0, share.since - share.at)), share.since - share.at
        for place, bit in enumerate(reversed(f"{share.gone:b}"), first):
            used.add(place, bit == "1" and place >= 0)
        key = position.seed, position.epoch
        back = Rewinder(self.change, share.rank, self._turns, *key, position.format < 3, key)
        trail = [entries for _, excerpt in share.whole_trail() for entries in excerpt.entries]
        return back.rewound(stage, share.cursor, used, trail)

    def counted_anew(
        self, progress: RankProgress, taken: tuple[int | None, ...], shares: list[Share] | None
    ) -> RankProgress:
        """With steps counted from here. Those that each rank has `taken` become a count of
        samples, from which its length follows, if the pipeline has one. Pass all `shares`."""
        before = (
            () if progress.before == () or progress.banded else self._given(progress, taken, shares)
        )
        taken = tuple(steps and 0 for steps in taken)
        return progress._replace(taken=taken, before=before, padded=0, padding=None)

    def require_remembered(self, shares: Iterable[Share], are_all: bool) -> None:
        """For when shares that have ended are to go on."""
        if not are_all or any(map(_is_forgotten, shares)):
            raise refusal(
                "a rank has finished this epoch, and its state does not say where it left off, so "
                "it would miss its part of the data",
                "Finish the epoch without the change.",
            )

    def require_same_division(self, saved: str) -> None:
        def without_added_filters(stage: Stage[Any]) -> Stage[Any]:
            is_added = self.change.was.get(id_of(stage) or (-1, -1)) == ""
            stage = stage.on_inputs(without_added_filters)
            return stage.inputs[0] if is_added else stage

        now = sharding.division(without_added_filters(self.sharded))
        places = (sharding.places_in(each).items() for each in (saved, now))
        before, after = ({p for p in each if p[0][0] not in self.change.moved} for each in places)
        if before != after:
            raise refusal(f"the data was divided {saved}, and would now be divided {now}")

    def divides_as(self, stage: Stage[Any]) -> bool:
        """Whether ranks get the same shares with the saved numbers as with the pipeline's own."""

        def above_shards(last: Stage[Any]) -> list[Any]:
            return [
                (s.input, s.number, s.salt) if isinstance(s, Seeded) else (s.input, s.turn)
                for s in last.chain()
                if isinstance(s, Shard) or (isinstance(s, Seeded) and not s.divided)
            ]

        return above_shards(self.sharded) == above_shards(sharding.with_shards(stage))

    def _given(
        self, progress: RankProgress, taken: tuple[int | None, ...], shares: list[Share] | None
    ) -> tuple[int, ...]:
        """How many of the new pipeline's samples each rank has given. Empty if it is not known."""
        change = self.change
        samples, batch = last_batch(self.sharded)
        has_filters = any(stage.traits.flow is Flow.FILTER for stage in self.sharded.chain())
        if has_filters or samples.has_batches or self.joins_ranks:
            return ()
        if mixes := change.brings.keys() | change.drops:
            found = [_given_by_mix(self.sharded, self.rewound(s), mixes) for s in shares or ()]
            is_known = len(found) == len(taken) and None not in found
            return tuple(count or 0 for count in found if is_known)
        saved = (
            "batch(1)"
            if batch is None
            else change.was.get((batch.input, batch.number), batch.signature)
        )
        if "max_wait" in saved:
            return ()
        pairs = zip(progress.before or [0] * len(taken), taken, strict=True)
        return tuple(before + (size_in(saved) or 0) * (steps or 0) for before, steps in pairs)


def _given_by_mix(stage: Stage[Any], share: Share, mixes: set[StageId]) -> int | None:
    """By the inputs that it now reads whole. None unless it is the one mix that has changed, and
    all its items reach the end."""
    cursor = share.cursor
    while not isinstance(stage, Mix):
        if not (stage.traits.one_to_one or isinstance(stage, (Batches, ShuffleBuffer))):
            return None
        if not stage.traits.one_to_one and (cursor := bare(cursor)) is not None:
            cursor = stage.input_cursor(cursor)
        (stage,) = stage.inputs
    is_known = mixes == {id_of(stage)} and not _is_forgotten(share)
    return stage.items_given(bare(cursor)) if is_known else None


def between_epochs(state: SavedState, change: PipelineChange, own: Stage[Any]) -> SavedState:
    """The epoch begins with the pipeline's `own` numbers, which inputs' summaries must fit."""
    same_numbers = not change.moved and change.outline == Outline.of(own)
    inputs = {key: text for key, text in state.inputs.items() if same_numbers or "://" in key}
    return replace(state, inputs=inputs)


def _is_forgotten(share: Share) -> bool:
    return share.ended and share.cursor is None and share.at > 0
