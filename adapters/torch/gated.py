"""Puts a `Gate` where a divided pass's batches reach the user's loop.

That is on the pass itself or, if the dataset is in a torch `DataLoader`, on its iterator.
"""

import os
import weakref
from multiprocessing import RawValue
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import get_worker_info

from asyncpipe.adapters.evaluation.gate import WAYS_OUT, Gate, PassReport, Purpose
from asyncpipe.adapters.stack import caller
from asyncpipe.adapters.torch.lockstep import Lockstep
from asyncpipe.adapters.torch.workers import WorkerCopies
from asyncpipe.errors import RankError
from asyncpipe.runtime.iterator import Pass, PassHooks
from asyncpipe.runtime.runner import Runner

T_co = TypeVar("T_co", covariant=True)

_DATALOADERS = ("torch.utils.data.", "torchdata.", "asyncpipe.adapters.dataloader.")


class TrainerSteps(Protocol):
    """The adapter of a trainer whose steps lag behind its fetching. It deals with their padding."""

    def evaluates(self) -> bool: ...
    def after_batch(self, gate: Gate) -> None: ...
    def step_is_padding(self) -> bool | None: ...


class Gatekeeper:
    """Makes one dataset's gates, a new one for each pass, and answers `is_padding`."""

    def __init__(
        self,
        dataset: object,
        runner: Runner,
        copies: WorkerCopies,
        lockstep: Lockstep,
        trainer: TrainerSteps,
    ) -> None:
        self.runner = runner
        self.copies = copies
        self.lockstep = lockstep
        # Set before a DataLoader's workers start, so that they inherit both.
        self.workers_report: PassReport | None = None
        self.workers_evaluate = False
        self._dataset = weakref.ref(dataset)
        self._trainer = trainer
        self._gate: Gate | None = None
        _gatekeepers.add(self)

    def new_pass(self, hooks: PassHooks, in_dataloader: bool) -> Pass[Any]:
        if not self.lockstep.is_divided():
            return Pass(self.runner, hooks)
        report = None
        if in_dataloader and self.copies.worker is not None:
            is_gated = getattr(get_worker_info(), "dataset", None) is self._dataset()
            report = self.workers_report if is_gated else None
        elif in_dataloader and (iterator := starting_iterator()) is not None:
            report = self._gate_iterator(iterator) if iterator._dataset is self._dataset() else None
        return GatedPass(self, hooks, report)

    def before_workers_start(self, iterator: Any) -> None:
        """Called as a DataLoader starts each worker, whether or not it holds this dataset."""
        self.workers_evaluate = self._trainer.evaluates() or not torch.is_grad_enabled()
        if iterator._dataset is self._dataset() and self.lockstep.is_divided():
            self.workers_report = self._gate_iterator(iterator)

    def new_gate(self, report: PassReport, batch_size: int) -> Gate:
        uneven = self.runner.uneven
        report.purpose = uneven == "pad" and not torch.is_grad_enabled()
        if self._trainer.evaluates():
            report.purpose = Purpose.TRAINERS_EVALUATION
        self._gate = Gate(report, batch_size, uneven, self.runner.epochs.ranks.group)
        self._update_in_step()
        return self._gate

    def admit(self, gate: Gate) -> bool:
        """Whether the batch that has just been taken for `gate` is to be handed on."""
        if gate.taken < 2 and gate.consensus is None and gate.report.meeting >= 0:
            gate.consensus = self.lockstep.consensus(gate.report.meeting)
            if gate.taken:  # The ranks have met only now, so these checks are overdue.
                gate.before_batch()
        try:
            admitted = gate.admit()
        finally:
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
        if not (pads and self.lockstep.is_divided()):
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

    def _gate_iterator(self, iterator: Any) -> PassReport:
        known = iterator._next_data
        return (known if isinstance(known, GatedIterator) else GatedIterator(self, iterator)).report

    def _update_in_step(self) -> None:
        out_of_step = self._gate is not None and self._gate.out_of_step
        self.runner.in_step = self.runner.uneven != "allow" and not out_of_step


class GatedPass(Pass[T_co]):
    """One rank's pass. Given a `report`, it informs a DataLoader's gate. Else it has its own."""

    def __init__(self, keeper: Gatekeeper, hooks: PassHooks, report: PassReport | None) -> None:
        super().__init__(keeper.runner, hooks)
        self.given = 0
        self._keeper = keeper
        self._lockstep = keeper.lockstep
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
            if self._needs_gate and self._keeper.copies.worker is None:
                self._gate = self._keeper.new_gate(self._report, 1)
            elif self._needs_gate:
                self._report.purpose = self._keeper.workers_evaluate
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
        return self._gate is None or self._keeper.admit(self._gate)

    def _begin_padding(self) -> None:
        if self._gate is not None or not self._report.purpose:
            return
        if self._needs_gate:
            raise RankError(
                "This evaluation would count padding as samples, since the DataLoader's dataset is "
                f"another one around this. Give it this one, or pass num_workers=0. Or: {WAYS_OUT}"
            )
        fetcher = caller(_DATALOADERS, "_IterableDatasetFetcher")
        if fetcher is not None and fetcher.auto_collation:
            _trim_next_batch(weakref.proxy(fetcher), self._report, weakref.proxy(self))

    def _end(self) -> None:
        if self._gate is not None:
            self._gate.end()
        if self.position is not None and not self.over:
            self.over = True
            self.close()


def _trim_next_batch(fetcher: Any, report: PassReport, source: GatedPass[Any]) -> None:
    """Cut the padding off the batch that the DataLoader is filling, unless that is all of it."""
    collate = fetcher.collate_fn

    def trimmed(items: list[Any]) -> Any:
        fetcher.collate_fn, report.trimmed = collate, True
        return collate(items[: report.real - source.given] or items)

    fetcher.collate_fn = trimmed


class GatedIterator:
    """Replaces `_next_data` and `_reset` of a DataLoader's iterator, in the process of the loop.

    It holds the iterator weakly, since dropping that is what ends its workers.
    """

    def __init__(self, keeper: Gatekeeper, iterator: Any) -> None:
        self.report: PassReport = RawValue(PassReport)
        self._keeper = keeper
        self._iterator = weakref.ref(iterator)
        self._batch_size = iterator._index_sampler.batch_size if iterator._auto_collation else 1
        self._gate = keeper.new_gate(self.report, self._batch_size)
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
            if self._keeper.admit(self._gate):
                return batch
            iterator._num_yielded += 1  # StatefulDataLoader matches its snapshots by this.

    def _reset(self, *args: Any, **options: Any) -> None:
        """Persistent workers begin a pass here."""
        iterator: Any = self._iterator()
        self._gate = self._keeper.new_gate(self.report, self._batch_size)
        type(iterator)._reset(iterator, *args, **options)


def starting_iterator() -> Any:
    """The DataLoader's iterator that is being made, if one is."""
    return caller(_DATALOADERS, "_BaseDataLoaderIter")


def _before_fork() -> None:
    """Nothing else tells a dataset that a DataLoader is forking its workers."""
    iterator = starting_iterator() if _gatekeepers and get_worker_info() is None else None
    for keeper in list(_gatekeepers):
        keeper.copies.before_new_process()
        if iterator is not None:
            keeper.before_workers_start(iterator)


_gatekeepers: weakref.WeakSet[Gatekeeper] = weakref.WeakSet()
os.register_at_fork(before=_before_fork)
