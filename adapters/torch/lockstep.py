"""A loader that is one rank's: how it ends with the others, and what it says of its padding."""

import os
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from asyncpipe.adapters.evaluation.gate import Gate, Purpose, Report
from asyncpipe.adapters.lightning.steps import Fetch
from asyncpipe.adapters.torch.gated import DividedPass, GatedIterator, starting_iterator
from asyncpipe.adapters.torch.workers import WorkersLoader
from asyncpipe.adapters.trainers import lightnings_evaluation, lightnings_fetcher
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.distributed.channel import Channel
from asyncpipe.distributed.meeting import Meeting
from asyncpipe.distributed.roll_call import RollCall
from asyncpipe.distributed.shares import RankProgress, Shares
from asyncpipe.distributed.uneven import EvenSteps, lengths
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.stage import StageNames
from asyncpipe.errors import RankError
from asyncpipe.ops.order.prefetch import Prefetch

T_co = TypeVar("T_co", covariant=True)

_LONGEST_PEEK = 8


class DividedLoader(WorkersLoader[T_co]):
    def __init__(self, *args: Any, uneven: str, timeout: float | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._uneven = uneven
        self._timeout = timeout
        self._channel: Channel | None = None
        self._roll_call: RollCall | None = None
        self._resumed = False
        self._unfinished: Position | None = None  # Of the latest pass, unless it ran to its end.
        self._report = Report()  # The latest pass's.
        self._gate: Gate | None = None
        self._fetch: Fetch | None = None
        self._gates_fetcher: weakref.ref[Any] | None = None
        # For a DataLoader's workers, from the process that starts them.
        self._workers_report: Report | None = None
        self._workers_evaluate = False
        _loaders.add(self)

    @property
    def is_padding(self) -> bool:
        """Whether the batch in hand is a repeat, given only to keep this rank in step."""
        if self._worker is None and self._uneven == "pad" and self._is_divided():
            self._catch_up()
            gate = self._gate
            if gate is not None and (gate.report is self._workers_report or not self._elsewhere):
                if self._fetch is not None:
                    gate.looked = True
                    return self._fetch.step_is_padding
                caller = sys._getframe(1)
                gate.look((id(caller.f_code), caller.f_lasti))
                return gate.padding
            if self._elsewhere:
                raise RankError(
                    "is_padding is not known here, since the DataLoader's dataset is another one "
                    "around this. Give it this one, or pass num_workers=0."
                )
        progress = self._received.cursor
        return isinstance(progress, RankProgress) and progress.padded > 0

    @property
    def _in_step(self) -> bool:
        return self._evens and not (self._gate is not None and self._gate.apart)

    @property
    def _kept_in_step(self) -> bool:
        # Ranks that are only numbered by hand may run at any time.
        return self._in_step and (self._channel or self._ranks.connection()) is not None

    @property
    def _evens(self) -> bool:
        return self._uneven != "allow"

    def _resume(self, loaded: SavedState | list[SavedState], rank_info: RankInfo) -> None:
        if self._gate is not None:
            self._gate.apart = self._gate.padding = False
        super()._resume(loaded, rank_info)
        self._resumed = True

    def _end_epoch(self) -> None:
        self._unfinished = None
        super()._end_epoch()

    def _length(self, rank_info: RankInfo) -> int | None:
        own = super()._length(rank_info)
        if own is None or rank_info == ALONE or not self._evens:
            return own
        everyones = lengths(self._sharded, self._count, rank_info.world_size)
        return None if everyones is None else (max if self._uneven == "pad" else min)(everyones)

    def _plan_pass(self, rank_info: RankInfo) -> Prefetch[Any]:
        plan = super()._plan_pass(rank_info)
        if rank_info == ALONE:
            return plan
        assert isinstance(plan.upstream, Shares)
        name = StageNames(self._stage.chain()).unique("uneven")
        step, meeting = self._position.delivered, self._meeting(rank_info)
        # Only there is a step on another rank's batch sure to be undone.
        borrows = self._report.purpose == Purpose.LIGHTNINGS_EVALUATION
        even: EvenSteps[Any] = EvenSteps(
            plan.upstream, self._uneven, step, meeting, borrows, name=name
        )
        self._own_stages = [name] * self._evens + self._own_stages[-1:]
        return replace(plan, upstream=even)

    def _meeting(self, rank_info: RankInfo) -> Meeting | None:
        if self._made_in_worker:  # It has no connection of its own, and is not the rank's only one.
            return None
        if self._channel is None and (link := self._ranks.connection()) is not None:
            self._channel = Channel(link, self._timeout)
        if (channel := self._channel) is None:
            return None
        position = self._position
        card = {
            "seed": position.seed,
            "plan": self._signatures,
            "where the data is divided": self._division,
            "world_size": rank_info.world_size,
            "uneven": self._uneven,
        }
        # Ranks that need not keep in step may have been saved in different epochs.
        same_epoch = self._evens or not self._resumed
        if same_epoch:
            card |= {"epoch": position.epoch, "step": position.delivered}
        self._report.epoch = position.epoch if same_epoch else -1
        self._report.meetings = channel.meetings if channel.every_pass else 0
        left, self._unfinished = self._unfinished, position
        peeked = left is not None and left.delivered <= _LONGEST_PEEK
        return channel.meeting(card, deferred=peeked and position.fresh and self._worker is None)

    def _new_pass(self) -> Any:
        if not self._is_divided():
            return super()._new_pass()
        if self._worker is not None:
            is_gated = getattr(get_worker_info(), "dataset", None) is self
            return DividedPass(self, self._workers_report if is_gated else None)
        iterator = starting_iterator()
        if iterator is None or iterator._dataset is not self:
            return DividedPass(self, None)
        return DividedPass(self, GatedIterator.of(self, iterator).report)

    def __aiter__(self) -> Any:
        return DividedPass(self, None) if self._is_divided() else super().__aiter__()

    def _is_divided(self) -> bool:
        with suppress(RankError):  # The first item raises it.
            return self._rank_info() != ALONE
        return False

    def _before_workers_start(self, iterator: Any) -> None:
        """Called on the way to each worker of a DataLoader, which may or may not hold this."""
        self._workers_evaluate = lightnings_evaluation() is not None or not torch.is_grad_enabled()
        if iterator._dataset is self and self._is_divided():
            self._workers_report = GatedIterator.of(self, iterator).report

    def _new_gate(self, report: Report, batch_size: int) -> Gate:
        report.purpose = self._uneven == "pad" and not torch.is_grad_enabled()
        if lightnings_evaluation() is not None:
            report.purpose = Purpose.LIGHTNINGS_EVALUATION
        self._gate = Gate(report, batch_size, self._uneven, self._ranks.group)
        return self._gate

    def _admit(self, gate: Gate) -> bool:
        """Whether the batch that `gate` has just taken is to be handed on."""
        if not gate.taken:
            self._find_fetcher()
        if gate.taken < 2 and gate.roll_call is None and gate.report.meeting >= 0:
            gate.roll_call = self._roll_call_of(gate.report.meeting)
            if gate.taken:  # The ranks have met only now, so these checks are overdue.
                gate.before_batch()
        if not gate.admit():
            return False
        if self._gates_fetcher is not None and (fetcher := self._gates_fetcher()) is not None:
            self._fetch = Fetch.note(fetcher, gate, self._fetch)
        return True

    def _find_fetcher(self) -> None:
        fetcher = lightnings_fetcher()
        self._gates_fetcher = None if fetcher is None else weakref.ref(fetcher)
        if fetcher is None:
            self._fetch = None

    def _roll_call_of(self, meeting: int) -> RollCall | None:
        self._catch_up()
        link = self._ranks.connection()
        if link is not None and self._elsewhere:  # The ranks' workers have met, under this name.
            link = replace(link, prefix=f"{link.prefix}/{self._name}")
        if link is None:
            return None
        if self._roll_call is None or self._roll_call.name != (link.prefix, meeting):
            self._roll_call = RollCall(link, meeting, self._timeout)
        return self._roll_call


def _before_fork() -> None:
    """Nothing else tells a dataset that a DataLoader is forking its workers."""
    if get_worker_info() is None and (iterator := starting_iterator()) is not None:
        for loader in list(_loaders):
            loader._before_workers_start(iterator)


_loaders: "weakref.WeakSet[DividedLoader[Any]]" = weakref.WeakSet()
os.register_at_fork(before=_before_fork)
