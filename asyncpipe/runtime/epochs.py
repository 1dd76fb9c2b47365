"""A loader's epoch and its position in that epoch, and how both are saved and restored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakMethod

from asyncpipe import arguments
from asyncpipe.checkpoint import changes, migrations, resuming, state
from asyncpipe.checkpoint.changes import PipelineChange
from asyncpipe.checkpoint.outline import Outline
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.distributed.shares import RankProgress
from asyncpipe.engine.context import STATE_FORMAT, Memo
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.origins import Labels
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import StateError
from asyncpipe.ops.combine.mix import names_of_sources
from asyncpipe.ops.sources.iterables import without_rank_checks
from asyncpipe.plan import planner, sharding

StateDicts = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # One rank's state, or every rank's.


@dataclass
class _Numbered:
    stage: Stage[Any]

    @cached_property
    def sharded(self) -> Stage[Any]:
        return sharding.with_shards(self.stage)

    @cached_property
    def division(self) -> str:
        return sharding.division(self.sharded)


class EpochTracker:
    """Runs nothing itself. Before it moves to a new position it calls `stop_pass` with a reason.

    A pass updates `position` in place. Any other change replaces it with a new object.
    `in_step` says that all ranks must resume from the same step.
    """

    def __init__(
        self,
        stage: Stage[Any],
        ranks: Ranks,
        position: Position,
        memo: Memo,
        stop_pass: Callable[[str], None],
        in_step: bool,
    ) -> None:
        self.ranks = ranks
        self.position = position  # What the consumer has received.
        self.started = False  # Whether a pass has begun from `position`. It may have ended since.
        self.running = False  # Whether that pass is still under way.
        self.drained_early = False  # Whether a drain has emptied a buffer, so no state is exact.
        self.resumed = False  # Whether a state has ever been applied.
        self.signatures = [each.signature for each in stage.chain() if each.signature]
        self.why_not_resumable = planner.why_not_resumable(stage)
        self._stage = stage
        self._memo = memo
        self._stop_pass = WeakMethod(stop_pass)  # A cycle would keep a dropped loader's workers.
        self._in_step = in_step
        # init_process_group() may come after load_state_dict(). So the rank is fixed only by the
        # first pass that knows it, and until then a loaded state is kept, to be applied again.
        self._fixed_rank: RankInfo | None = None
        self._loaded: tuple[list[SavedState], PipelineChange | None] | None = None
        # The pipeline with the numbers of this epoch, by the position's outline.
        self._numbered: dict[str | None, _Numbered] = {None: _Numbered(stage)}

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self.position.epoch + (self.started and not self.running)

    @property
    def next_epoch(self) -> int:
        return self.position.epoch + self.started

    @property
    def format(self) -> int:
        """The state format of the running pass, or else of the next."""
        return STATE_FORMAT if self.started and not self.running else self.position.format

    @property
    def is_mid_epoch(self) -> bool:
        """Whether the position, or a loaded state that is still to be applied, is past a start."""
        loaded = self._loaded[0] if self._loaded else ()
        return not (self.position.fresh and all(each.position.fresh for each in loaded))

    @property
    def was_given_state(self) -> bool:
        return self.resumed or bool(self._loaded)

    @property
    def stage(self) -> Stage[Any]:
        """The pipeline. In an epoch in which it has changed, it has the saved one's numbers."""
        return self._numbered_by(self.position.outline).stage

    @property
    def sharded(self) -> Stage[Any]:
        """`stage` with its shards in place, as each of several ranks runs it."""
        return self._numbered_by(self.position.outline).sharded

    @property
    def division(self) -> str:
        """Where those shards are, in words."""
        return self._numbered_by(self.position.outline).division

    @property
    def labels(self) -> Labels:
        """Empty if every source has its own number, and none has a name."""
        labels, names = {}, names_of_sources(self._stage)
        for now, own in zip(self.stage.chain(), self._stage.chain(), strict=True):
            if not own.inputs and (now.input != own.input or own.input in names):
                labels[now.input] = own.input, names.get(own.input)
        return labels

    def rank_info(self) -> RankInfo:
        return self._fixed_rank or self.ranks.rank_info()

    def set_epoch(self, epoch: int) -> None:
        epoch = arguments.integer("epoch", epoch, minimum=0)
        if self.started or epoch != self.position.epoch:
            self.reset(self.position.seed, epoch, "set_epoch()")

    def reset(self, seed: int, epoch: int, cause: str) -> None:
        """Go to the start of an epoch, and forget any loaded state."""
        self.move_to(Position(seed, epoch), cause)
        self._memo.expected, self._loaded = {}, None

    def move_to(self, position: Position, cause: str) -> None:
        if (stop := self._stop_pass()) is not None:
            stop(f"This pass was ended by {cause} on its loader, which runs one at a time.")
        # The formats list different files, and outlines give inputs other numbers.
        if (self.position.format, self.position.outline) != (position.format, position.outline):
            self._memo.found, self._memo.expected = {}, {}
        self.position, self.started, self.drained_early = position, False, False

    def leave_started_epoch(self) -> None:
        """A pass counts as a whole epoch, even if its loop was left early."""
        if self.started:
            self.move_to(Position(self.position.seed, self.next_epoch), "a new loop")

    def begin_pass(self) -> RankInfo:
        """Set the position from which a new pass starts, and return the rank that it runs as."""
        rank_info = self._apply_loaded()
        self.leave_started_epoch()
        if rank_info != ALONE:
            sharding.require_divisible(self.sharded, rank_info)
            self.position.cursor = self.position.progress or RankProgress.own(rank_info)
        self._fixed_rank = rank_info if self._fixed_rank or self.ranks.known else None
        self._loaded, self.started = None, True
        return rank_info

    def finish_epoch(self) -> None:
        ended = self.position
        is_needed = ended.dealt or (ended.progress and resuming.may_go_on(self._stage))
        finished = ended.cursor.finished() if is_needed else None
        self.move_to(Position(ended.seed, ended.epoch + 1, finished=finished), "its end")

    def state_dict(self, earlier: Position | None = None, in_step: bool = False) -> dict[str, Any]:
        """`earlier` is a position of this pass to save instead of the latest.

        With `in_step`, the other ranks are at the same step, so they may resume from this state.
        """
        if self.why_not_resumable is not None:
            raise StateError(self.why_not_resumable)
        if self.drained_early:
            raise StateError(
                "drain() empties buffers ahead of their time, so no position describes what has "
                "come since. Take the state before drain(), or call set_epoch() first."
            )
        rank_info, position = self._apply_loaded(), earlier or self.position
        if position.delivered and not position.progress:  # The pass ran undivided.
            rank_info = ALONE
        alone = rank_info == ALONE and not (position.finished or position.progress)
        inputs = without_rank_checks(self._memo.found) | self._memo.commits | self._memo.expected
        division = None if alone else self._numbered_by(position.outline).division
        position = replace(position, outline=position.outline or self._outline)
        saved = SavedState(position, rank_info, inputs, division, in_step)
        return state.save(saved, self.signatures)

    def load_state_dict(self, given: StateDicts, allow: Iterable[str] = ()) -> None:
        words = changes.checked_words(allow)
        dicts: Any = given if isinstance(given, (list, tuple)) else [given]
        states = [state.load(each, None) for each in dicts]
        # By what they were saved from, since a thousand ranks' states need just one comparison.
        found: dict[Any, PipelineChange | None] = {}
        compared = []
        for data, saved in zip(dicts, states, strict=True):
            position = saved.position
            key = tuple(map(str, data["plan"])), position.outline, position.format, saved.division
            if key not in found:
                found[key] = self._compare(*key, words)
            compared.append((saved.position.epoch, change := found[key]))
            self._take_numbers(saved, change)
        change = min(compared, key=lambda pair: pair[0])[1] if compared else None
        if dicts is given:
            states = resuming.by_rank(states)
            if len({key[0] for key in found}) > 1 and any(found.values()):
                raise StateError("The states are of different pipelines, and so of different jobs.")
        if self._fixed_rank is not None or self.ranks.known:
            self._resume(states, change, self.rank_info())
        else:
            epoch = min(saved.position.epoch for saved in states)
            self.move_to(Position(states[0].position.seed, epoch), "load_state_dict()")
        self._loaded = (states, change) if self._fixed_rank is None else None

    def export(self) -> tuple[Any, ...]:
        """For `restore` in a copy of the loader. Unlike a state, it is never refused."""
        expected = self._memo.commits | self._memo.expected
        return self.position, self.started, self._loaded, self._fixed_rank, expected

    def restore(self, exported: tuple[Any, ...]) -> None:
        self.position, self.started, self._loaded, self._fixed_rank, self._memo.expected = exported

    @cached_property
    def _outline(self) -> str | None:
        """None if the signatures say all that it would."""
        outline = Outline.of(self._stage)
        return None if outline == Outline.of_chain(self.signatures) else outline.packed()

    def _numbered_by(self, outline: str | None) -> _Numbered:
        if outline not in self._numbered:
            stage = changes.compare(self._stage, self.signatures, outline, frozenset()).stage
            self._numbered = {None: self._numbered[None], outline: _Numbered(stage)}
        return self._numbered[outline]

    def _compare(
        self,
        plan: tuple[str, ...],
        outline: str | None,
        format: int,
        division: str | None,
        allow: frozenset[str],
    ) -> PipelineChange | None:
        """None if the state is plainly of this very pipeline."""
        if list(plan) == self.signatures and outline in (None, self._outline) and not allow:
            return None
        same = migrations.is_same_stage if format == 2 else str.__eq__
        return changes.compare(self._stage, list(plan), outline, allow, same, division)

    def _take_numbers(self, saved: SavedState, change: PipelineChange | None) -> None:
        """Gives a state that needs no rewinding the outline that it is to go on with."""
        position = saved.position
        if change:
            position.outline = None
            return
        # Only a change deals an epoch with other numbers than the pipeline's own.
        is_steered = position.progress is not None and position.progress.before is not None
        position.outline = (
            change.outline_unless(self._stage) if change is not None and is_steered else None
        )
        division = self._numbered_by(position.outline).division if saved.division else None
        if not position.fresh and saved.division != division:
            raise StateError(
                f"The state's data was divided {saved.division}, and is now divided "
                f"{division}. Restore the pipeline's shard()."
            )

    def _apply_loaded(self) -> RankInfo:
        """Resume the loaded state, if one is kept, as the rank that this process is now."""
        rank_info = self.rank_info()
        if self._loaded:
            self._resume(*self._loaded, rank_info)
        return rank_info

    def _resume(
        self, states: list[SavedState], change: PipelineChange | None, rank_info: RankInfo
    ) -> None:
        if change:
            saved = resuming.resume_changed(states, rank_info, change, self._stage)
        else:
            saved = resuming.resume(states, rank_info, self._in_step, self._stage)
        self.move_to(replace(saved.position), "load_state_dict()")
        self._memo.expected, self.resumed = dict(saved.inputs), True
