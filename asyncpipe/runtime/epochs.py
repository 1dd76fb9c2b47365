"""A loader's epoch and its position in that epoch, and how both are saved and restored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakMethod

from asyncpipe import arguments
from asyncpipe.checkpoint import migrations, resuming, state
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.distributed.shares import RankProgress
from asyncpipe.engine.context import STATE_FORMAT, Memo
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import StateError
from asyncpipe.ops.sources.iterables import without_rank_checks
from asyncpipe.plan import planner, sharding

StateDicts = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # One rank's state, or every rank's.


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
        self._loaded: list[SavedState] = []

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
        return not (self.position.fresh and all(each.position.fresh for each in self._loaded))

    @property
    def was_given_state(self) -> bool:
        return self.resumed or bool(self._loaded)

    @cached_property
    def sharded(self) -> Stage[Any]:
        """The pipeline with its shards in place, as each of several ranks runs it."""
        return sharding.with_shards(self._stage)

    @cached_property
    def division(self) -> str:
        """Where those shards are, in words."""
        return sharding.division(self.sharded)

    def rank_info(self) -> RankInfo:
        return self._fixed_rank or self.ranks.rank_info()

    def set_epoch(self, epoch: int) -> None:
        epoch = arguments.integer("epoch", epoch, minimum=0)
        if self.started or epoch != self.position.epoch:
            self.reset(self.position.seed, epoch, "set_epoch()")

    def reset(self, seed: int, epoch: int, cause: str) -> None:
        """Go to the start of an epoch, and forget any loaded state."""
        self.move_to(Position(seed, epoch), cause)
        self._memo.expected, self._loaded = {}, []

    def move_to(self, position: Position, cause: str) -> None:
        if (stop := self._stop_pass()) is not None:
            stop(f"This pass was ended by {cause} on its loader, which runs one at a time.")
        if self.position.format != position.format:  # The formats list different files.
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
        self._loaded, self.started = [], True
        return rank_info

    def finish_epoch(self) -> None:
        ended = self.position
        finished = ended.cursor.finished() if ended.dealt else None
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
        saved = SavedState(position, rank_info, inputs, None if alone else self.division, in_step)
        return state.save(saved, self.signatures)

    def load_state_dict(self, given: StateDicts) -> None:
        if isinstance(given, (list, tuple)):
            states = resuming.by_rank([migrations.load(each, self.signatures) for each in given])
        else:
            states = [migrations.load(given, self.signatures)]
        for saved in states:
            if not saved.position.fresh and saved.division not in (None, self.division):
                raise StateError(
                    f"The state's data was divided {saved.division}, and is now divided "
                    f"{self.division}. Restore the pipeline's shard()."
                )
        if self._fixed_rank is not None or self.ranks.known:
            self._resume(states, self.rank_info())
        else:
            epoch = min(saved.position.epoch for saved in states)
            self.move_to(Position(states[0].position.seed, epoch), "load_state_dict()")
        self._loaded = states if self._fixed_rank is None else []

    def export(self) -> tuple[Any, ...]:
        """For `restore` in a copy of the loader. Unlike a state, it is never refused."""
        expected = self._memo.commits | self._memo.expected
        return self.position, self.started, self._loaded, self._fixed_rank, expected

    def restore(self, exported: tuple[Any, ...]) -> None:
        self.position, self.started, self._loaded, self._fixed_rank, self._memo.expected = exported

    def _apply_loaded(self) -> RankInfo:
        """Resume the loaded state, if one is kept, as the rank that this process is now."""
        rank_info = self.rank_info()
        if self._loaded:
            self._resume(self._loaded, rank_info)
        return rank_info

    def _resume(self, states: list[SavedState], rank_info: RankInfo) -> None:
        saved = resuming.resume(states, rank_info, self._in_step, self._stage)
        self.move_to(replace(saved.position), "load_state_dict()")
        self._memo.expected, self.resumed = dict(saved.inputs), True
