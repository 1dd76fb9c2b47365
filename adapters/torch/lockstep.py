"""Keeps a dataset's ranks in step, and their padding out of an evaluation.

The ranks meet, to agree on the data and to end at the same step. A `Gate` sits where the batches
reach the user's loop: on the pass itself or, in a torch `DataLoader`, on that one's iterator.
"""

import os
import weakref
from contextlib import suppress
from dataclasses import replace
from multiprocessing import RawValue
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from asyncpipe.adapters.evaluation.gate import WAYS_OUT, Gate, PassReport, Purpose
from asyncpipe.adapters.lightning.dataset import LightningAdapter
from asyncpipe.adapters.stack import DATALOADERS, caller
from asyncpipe.adapters.torch.steps import StepOrigins
from asyncpipe.adapters.torch.workers import WorkerCopies
from asyncpipe.checkpoint.state import Position
from asyncpipe.distributed.channel import Channel
from asyncpipe.distributed.consensus import RankConsensus
from asyncpipe.distributed.meeting import Meeting
from asyncpipe.distributed.shares import Shares
from asyncpipe.distributed.uneven import EvenSteps
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.stage import StageNames
from asyncpipe.errors import RankError
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.runtime.iterator import Pass, PassHooks
from asyncpipe.runtime.runner import Runner

T_co = TypeVar("T_co", covariant=True)

_LONGEST_PEEK = 8  # A pass that is left after at most this many items is taken for a peek.


class Lockstep:
    """One dataset's. It makes a meeting and a gate for each pass, and answers `is_padding`."""

    def __init__(
        self,
        dataset: object,
        runner: Runner,
        copies: WorkerCopies,
        trainer: LightningAdapter,
        steps: StepOrigins,
        timeout: float | None,
    ) -> None:
        self.runner = runner
        self.copies = copies
        self.steps = steps
        self.channel: Channel | None = None  # To the other ranks, from the first pass on.
        self.report = PassReport()  # The latest pass's.
        self.unfinished: Position | None = None  # The latest pass's, unless it ran to its end.
        # Set before a DataLoader's workers start, so that they inherit both.
        self.workers_report: PassReport | None = None
        self.workers_evaluate = False
        self._dataset = weakref.ref(dataset)
        self._trainer = trainer
        self._epochs = runner.epochs
        self._timeout = timeout
        self._gate: Gate | None = None
        self._consensus: RankConsensus | None = None
        _locksteps.add(self)

    def new_pass(self, hooks: PassHooks, in_dataloader: bool) -> Pass[Any]:
        if not self._is_divided():
            return Pass(self.runner, hooks)
        report = None
        if in_dataloader and self.copies.worker is not None:
            is_gated = getattr(get_worker_info(), "dataset", None) is self._dataset()
            report = self.workers_report if is_gated else None
        elif in_dataloader and (iterator := starting_iterator()) is not None:
            report = self._gate_iterator(iterator) if iterator._dataset is self._dataset() else None
        return GatedPass(self, hooks, report)

    def is_kept(self) -> bool:
        """Whether the other ranks are at this one's step. Without a connection they need not be."""
        return self.runner.in_step and bool(self.channel or self._epochs.ranks.connection())

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Any]:
        """Add the stage that meets the other ranks, and pads or drops batches."""
        if self._epochs.rank_info() == ALONE:
            return plan
        assert isinstance(plan.upstream, Shares)
        runner, step = self.runner, self._epochs.position.delivered
        name = StageNames(runner.stage.chain()).unique("uneven")
        # A rank with no data may pad with another's only if those steps are sure to be undone.
        borrows = self.report.purpose == Purpose.TRAINERS_EVALUATION
        even: EvenSteps[Any] = EvenSteps(
            plan.upstream, runner.uneven, step, self._meeting(), borrows, name=name
        )
        if runner.uneven != "allow" and name not in runner.added_stages:
            runner.added_stages.insert(0, name)
        return replace(plan, upstream=even)

    def before_workers_start(self, iterator: Any) -> None:
        """Called as a DataLoader starts each worker, whether or not it holds this dataset."""
        self.workers_evaluate = self._trainer.evaluates() or not torch.is_grad_enabled()
        if iterator._dataset is self._dataset() and self._is_divided():
            self.workers_report = self._gate_iterator(iterator)

    def new_gate(self, report: PassReport, batch_size: int) -> Gate:
        uneven = self.runner.uneven
        report.purpose = uneven == "pad" and not torch.is_grad_enabled()
        if self._trainer.evaluates():
            report.purpose = Purpose.TRAINERS_EVALUATION
        self._gate = Gate(report, batch_size, uneven, self._epochs.ranks.group)
        self._update_in_step()
        return self._gate

    def admit(self, gate: Gate) -> bool:
        """Whether the batch that has just been taken for `gate` is to be handed on."""
        if gate.taken < 2 and gate.consensus is None and gate.report.meeting >= 0:
            gate.consensus = self._consensus_of(gate.report.meeting)
            if gate.taken:  # The ranks have met only now, so these checks are overdue.
                gate.before_batch()
        admitted = False
        try:
            admitted = gate.admit()
        finally:
            if not admitted:
                self.steps.drop(gate.batch_size)
            self._update_in_step()
        if admitted:
            self._trainer.after_batch(gate)
        return admitted

    def after_load(self) -> None:
        if self._gate is not None:
            self._gate.out_of_step = self._gate.padding = False
        self._update_in_step()

    def is_padding(self, site: object) -> bool | None:
        """None if no gate has seen the latest batch. `site` identifies the code that asks."""
        copies, gate = self.copies, self._gate
        pads = copies.worker is None and self.runner.uneven == "pad"
        if not (pads and self._is_divided()):
            return None
        copies.catch_up()
        if gate is not None and (gate.report is self.workers_report or not copies.ran_elsewhere):
            if (padding := self._trainer.step_is_padding()) is not None:
                gate.flag_was_read = True
                return padding
            gate.read_flag(site)
            return gate.padding
        if copies.ran_elsewhere:
            raise RankError(
                "is_padding is not known here, since the DataLoader's dataset is another one "
                "around this. Give it this one, or pass num_workers=0."
            )
        return None

    def _is_divided(self) -> bool:
        with suppress(RankError):  # The first item raises it.
            return self._epochs.rank_info() != ALONE
        return False

    def _consensus_of(self, meeting: int) -> RankConsensus | None:
        """For the checks between batches, by the ranks whose first meeting had this number."""
        self.copies.catch_up()
        if (link := self._epochs.ranks.connection()) is None:
            return None
        if self.copies.ran_elsewhere:  # It was the ranks' workers that met, under this name.
            link = replace(link, prefix=f"{link.prefix}/{self.copies.name}")
        if self._consensus is None or self._consensus.name != (link.prefix, meeting):
            self._consensus = RankConsensus(link, meeting, self._timeout)
        return self._consensus

    def _meeting(self) -> Meeting | None:
        epochs, position = self._epochs, self._epochs.position
        if self.copies.made_in_worker:  # The rank's other workers each have such a dataset too.
            return None
        if self.channel is None and (link := epochs.ranks.connection()) is not None:
            self.channel = Channel(link, self._timeout)
        if (channel := self.channel) is None:
            return None
        must_match = {
            "seed": position.seed,
            "plan": epochs.signatures,
            "where the data is divided": epochs.division,
            "world_size": epochs.rank_info().world_size,
            "uneven": self.runner.uneven,
        }
        # Ranks that need not keep in step may have been saved in different epochs.
        same_epoch = self.runner.uneven != "allow" or not epochs.resumed
        if same_epoch:
            must_match |= {"epoch": position.epoch, "step": position.delivered}
            if position.progress is not None and position.progress.before:
                must_match["step"] = (
                    f"{position.delivered} after sample {sum(position.progress.before)}"
                )
        self.report.epoch = position.epoch if same_epoch else -1
        self.report.meetings = channel.meetings if channel.every_pass else 0
        # After one peek this may be another, so its first item must not wait for the other ranks.
        left, self.unfinished = self.unfinished, position
        peeked = left is not None and left.delivered <= _LONGEST_PEEK
        deferred = peeked and position.fresh and self.copies.worker is None
        must_meet = channel.every_pass or not channel.meetings
        return Meeting(channel, must_match, deferred) if must_meet else None

    def _gate_iterator(self, iterator: Any) -> PassReport:
        known = iterator._next_data
        return (known if isinstance(known, GatedIterator) else GatedIterator(self, iterator)).report

    def _update_in_step(self) -> None:
        out_of_step = self._gate is not None and self._gate.out_of_step
        self.runner.in_step = self.runner.uneven != "allow" and not out_of_step


class GatedPass(Pass[T_co]):
    """One rank's pass. Given a `report`, it informs a DataLoader's gate. Else it has its own."""

    def __init__(self, lockstep: Lockstep, hooks: PassHooks, report: PassReport | None) -> None:
        super().__init__(lockstep.runner, hooks)
        self.given = 0
        self._lockstep = lockstep
        self._needs_gate = report is None
        self._gate: Gate | None = None
        self._report = PassReport() if report is None else report

    def __next__(self) -> T_co:
        try:
            while True:
                self._before_item()
                item = super().__next__()
                if self._admit():
                    return item
        except (StopIteration, RankError):
            self._end()
            raise
        finally:
            del self

    async def __anext__(self) -> T_co:
        try:
            while True:
                self._before_item()
                item = await super().__anext__()
                if self._admit():
                    return item
        except (StopAsyncIteration, RankError):
            self._end()
            raise
        finally:
            del self

    def _before_item(self) -> None:
        if self.position is None:
            self._report.real, self._report.trimmed = -1, False
            if self._needs_gate and self._lockstep.copies.worker is None:
                self._gate = self._lockstep.new_gate(self._report, 1)
            elif self._needs_gate:
                self._report.purpose = self._lockstep.workers_evaluate
            self._lockstep.report = self._report
        if self._gate is not None and not self.over:
            self._gate.before_batch()
        if self.given == 1 and self._lockstep.channel is not None:
            self._lockstep.channel.go_on()

    def _admit(self) -> bool:
        report = self._report
        if report.real < 0 and self.position is not None and self.position.is_padding:
            report.real = self.given
            self._begin_padding()
        if self.given < 2:  # A deferred meeting comes between the first item and the second.
            channel = self._lockstep.channel
            report.meeting = -1 if channel is None else channel.first_meeting
        self.given += 1
        return self._gate is None or self._lockstep.admit(self._gate)

    def _begin_padding(self) -> None:
        if self._gate is not None or not self._report.purpose:
            return
        if self._needs_gate:
            raise RankError(
                "This evaluation would count padding as samples, since the DataLoader's dataset is "
                f"another one around this. Give it this one, or pass num_workers=0. Or: {WAYS_OUT}"
            )
        fetcher = caller(DATALOADERS, "_IterableDatasetFetcher")
        if fetcher is not None and fetcher.auto_collation:
            _trim_next_batch(
                weakref.proxy(fetcher), self._report, weakref.proxy(self), self._lockstep.steps
            )

    def _end(self) -> None:
        if self._gate is not None:
            self._gate.end()
        if self.position is not None and not self.over:
            self.over = True
            self.close()


def _trim_next_batch(
    fetcher: Any, report: PassReport, source: GatedPass[Any], steps: StepOrigins
) -> None:
    """Cut the padding off the batch that the DataLoader is filling, unless that is all of it."""
    collate = fetcher.collate_fn

    def trimmed(items: list[Any]) -> Any:
        fetcher.collate_fn, report.trimmed = collate, True
        kept = items[: report.real - source.given] or items
        steps.drop(len(items) - len(kept))
        return collate(kept)

    fetcher.collate_fn = trimmed


class GatedIterator:
    """Replaces `_next_data` and `_reset` of a DataLoader's iterator, in the process of the loop.

    It holds the iterator weakly, since dropping that is what ends its workers.
    """

    def __init__(self, lockstep: Lockstep, iterator: Any) -> None:
        self.report: PassReport = RawValue(PassReport)
        self._lockstep = lockstep
        self._iterator = weakref.ref(iterator)
        self._batch_size = iterator._index_sampler.batch_size if iterator._auto_collation else 1
        self._gate = lockstep.new_gate(self.report, self._batch_size)
        iterator._next_data, iterator._reset = self, self._reset

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        while True:
            self._gate.before_batch()
            try:
                batch = type(iterator)._next_data(iterator)
            except StopIteration:
                self._gate.end()
                raise
            if self._lockstep.admit(self._gate):
                return batch
            iterator._num_yielded += 1  # StatefulDataLoader matches its snapshots by this.

    def _reset(self, *args: Any, **options: Any) -> None:
        """Persistent workers begin a pass here."""
        iterator: Any = self._iterator()
        self._gate = self._lockstep.new_gate(self.report, self._batch_size)
        type(iterator)._reset(iterator, *args, **options)


def starting_iterator() -> Any:
    """The DataLoader's iterator that is being made, if one is."""
    return caller(DATALOADERS, "_BaseDataLoaderIter")


def _before_fork() -> None:
    """Nothing else tells a dataset that a DataLoader is forking its workers."""
    iterator = starting_iterator() if _locksteps and get_worker_info() is None else None
    for lockstep in list(_locksteps):
        lockstep.copies.before_new_process()
        if iterator is not None:
            lockstep.before_workers_start(iterator)


_locksteps: weakref.WeakSet[Lockstep] = weakref.WeakSet()
os.register_at_fork(before=_before_fork)
