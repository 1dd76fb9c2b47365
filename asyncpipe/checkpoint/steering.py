"""Resumes states in a pipeline that has changed: what is left of each share is rewound."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from asyncpipe.checkpoint.changes import START_OVER, PipelineChange, id_of
from asyncpipe.checkpoint.outline import Outline
from asyncpipe.checkpoint.rewinding import Rewinder
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.distributed.banding import banded, groups_above_bands
from asyncpipe.distributed.shares import RankProgress, Share, last_batch
from asyncpipe.engine.bands import EVERY_SAMPLE
from asyncpipe.engine.items import Cursor
from asyncpipe.engine.rewind import CannotRewindError
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import size_in
from asyncpipe.ops.order.repeat import Repeat
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.seeded import Seeded
from asyncpipe.plan import sharding


def refusal(why: object, way_out: str = START_OVER) -> StateError:
    return StateError(f"The change can't be made exactly: {why}. {way_out}")


@dataclass
class Steering:
    """One change, within the epoch of `position`."""

    change: PipelineChange
    position: Position

    @cached_property
    def sharded(self) -> Stage[Any]:
        return sharding.with_shards(self.change.stage)

    def rewound(self, share: Share, world_size: int) -> Share:
        """A share that begins here, with all that this one had left. It must not be a stripe."""
        try:
            cursor = self._cursor_of(share, world_size)
        except CannotRewindError as error:
            if not share.ended:
                raise refusal(error) from None
            return Share(share.rank, {}, at=1, ended=True, band=share.band)
        at = int(_is_forgotten(share))
        return Share(share.rank, dict(share.inputs), cursor, at, share.ended, band=share.band)

    def _cursor_of(self, share: Share, world_size: int) -> Cursor:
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
        seed, epoch = position.seed, position.epoch
        back = Rewinder(self.change, world_size, seed, epoch, position.format < 3, (seed, epoch))
        trail = [entries for _, excerpt in share.trail for entries in excerpt.entries]
        return back.rewound(stage, share.cursor, used, trail)

    def counted_anew(self, progress: RankProgress, taken: tuple[int | None, ...]) -> RankProgress:
        """With steps counted from here. Those that each rank has `taken` become a count of
        samples, from which its length follows, if the pipeline has one."""
        before, unit = progress.before, self._samples_in_a_step()
        if unit is None or before == () or progress.banded:
            before = ()
        else:
            pairs = zip(before or [0] * len(taken), taken, strict=True)
            before = tuple(samples + unit * (steps or 0) for samples, steps in pairs)
        taken = tuple(steps and 0 for steps in taken)
        return progress._replace(taken=taken, before=before, padded=0, padding=None)

    def require_remembered(self, shares: Iterable[Share], are_all: bool) -> None:
        """For when shares that have ended are to go on, with an input that is new to them."""
        if not are_all or any(map(_is_forgotten, shares)):
            raise refusal(
                "a rank has finished this epoch, and its state does not say where it left off, so "
                "it would miss its part of an input",
                "Finish the epoch without the change.",
            )

    def require_same_division(self, saved: str) -> None:
        def places(division: str) -> set[str]:
            found = re.finditer(r"after stage \d+ of input (\d+)( by hash)?", division)
            return {each[0] for each in found if int(each[1]) not in self.change.moved}

        if places(saved) != places(now := sharding.division(self.sharded)):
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

    def _samples_in_a_step(self) -> int | None:
        change = self.change
        samples, batch = last_batch(change.stage)
        if change.loses_count or samples.has_batches:
            return None
        for stage in samples.chain() if change.brings else ():
            counts = isinstance(stage, Repeat) or stage.traits.flow is Flow.SLICE
            if counts and any(id_of(each) in change.brings for each in stage.chain()):
                return None
        if batch is None:
            return 1
        saved = change.was.get((batch.input, batch.number), batch.signature)
        return None if "max_wait" in saved else size_in(saved)


def between_epochs(state: SavedState, change: PipelineChange, own: Stage[Any]) -> SavedState:
    """The epoch begins with the pipeline's `own` numbers, which inputs' summaries must fit."""
    same_numbers = not change.moved and change.outline == Outline.of(own)
    inputs = {key: text for key, text in state.inputs.items() if same_numbers or "://" in key}
    return replace(state, inputs=inputs)


def _is_forgotten(share: Share) -> bool:
    return share.ended and share.cursor is None and share.at > 0
