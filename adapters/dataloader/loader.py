"""Which epoch a DataLoader is in, and which of its loops a state describes."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from asyncpipe.adapters.dataloader.checkpoint import Checkpoints
from asyncpipe.adapters.dataloader.iterators import CLOSED, BaseIterator, InProcess
from asyncpipe.adapters.dataloader.multiprocess import WithWorkers
from asyncpipe.adapters.dataloader.passes import Epoch
from asyncpipe.adapters.dataloader.position import Position, WorkerCursor
from asyncpipe.adapters.dataloader.timing import Timing
from asyncpipe.adapters.lightning import fit
from asyncpipe.errors import Error, StateError


class Epochs:
    def __init__(self, loader: Any, position: Position) -> None:
        self._loader: Any = weakref.proxy(loader)  # Dropping the loader must end its workers.
        self._checkpoints = Checkpoints(loader)
        self._latest = Epoch(position, loaded=position.begun)
        self._passes: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._fetcher: Callable[[], Any] = lambda: None  # Lightning's, which may read ahead.
        self._fetched = -1
        self.iterators: weakref.WeakSet[BaseIterator] = weakref.WeakSet()
        self.timing = Timing()
        self.draining = self.closed = False

    @property
    def current(self) -> Epoch:
        """The loop that gave the latest batch, unless that was a peek from inside another."""
        epoch = self._latest
        peeked = not epoch.started or (epoch.owner() is None and epoch.position.delivered <= 1)
        return epoch.outer if peeked and epoch.outer and epoch.outer.under_way else epoch

    @property
    def number(self) -> int:
        epoch = self.current
        return epoch.position.epoch + (epoch.started and not epoch.under_way)

    def set_epoch(self, number: int) -> None:
        epoch = self.current
        if epoch.started or number != epoch.position.epoch or not epoch.loaded:
            self._move_to(Epoch(self._fresh(number)), "set_epoch()")

    def save(self) -> dict[str, Any]:
        epoch = self.current
        if epoch.refusal is not None:
            return dict(epoch.refusal[1])
        fetcher = self._fetcher()
        is_behind = epoch.received is not None and (fetcher is None or fetcher.batches)
        position, values = epoch.received if epoch.received and is_behind else (epoch.position, {})
        self._settle(position)
        return self._checkpoints.save(self._loader, position, values)

    def load(self, state: Any) -> None:
        saved, state = self._checkpoints.read(self._loader, state)
        self._move_to(Epoch(Position(0)), "load_state_dict()")
        if (kept := self._kept()) is not None:
            kept.close()
        position, why = self._checkpoints.restore(self._loader, saved)
        if not position.begun and position.format_2_seed is None:
            self._latest = Epoch(position)
            position = self._fresh(position.epoch)
        self._latest = Epoch(position, loaded=True, refusal=(why, state) if why else None)

    def close(self) -> None:
        with suppress(Exception):  # The state stays readable.
            self._settle(self.current.position)
        self.closed = True
        for epoch in list(self._passes):
            epoch.ended_by, epoch.over = CLOSED, True
        for iterator in list(self.iterators):
            iterator.close()

    def waits_for_lightning(self) -> bool:
        """When it resumes, it makes the iterator before it has moved on to the right epoch."""
        if fit.fit_epoch() is None:
            return False
        if (state := fit.take_saved_state(self._loader.__repr__.__self__)) is not None:
            with suppress(StateError):  # Between epochs, the data may be changed.
                self.load(state)
        return self.current.loaded and not self.current.started

    def begin(self) -> Epoch:
        if self.closed:
            raise Error(CLOSED)
        before = self.current
        number = before.position.epoch + before.started
        number = max(number, fit.fit_epoch() or 0)
        if before.loaded and not before.started and number == before.position.epoch:
            if before.refusal is not None:
                raise StateError(before.refusal[0])
            epoch = Epoch(before.position.copy(), loaded=True)
        else:
            epoch = Epoch(self._fresh(number), outer=before if before.under_way else None)
        if self._kept() is not None:
            self._end_passes("a new loop, since persistent workers serve one at a time")
        before.outer = None
        self._checkpoints.used = True
        self._passes.add(epoch)
        self._latest = epoch
        fetcher, self._fetched = fit.calling_fetcher(), -1
        self._fetcher = (lambda: None) if fetcher is None else weakref.ref(fetcher)
        return epoch

    def opener(self, epoch: Epoch) -> Callable[[], BaseIterator]:
        """What is per thread is read now. The rest may be done on another."""
        pins = self._loader.pin_memory and torch.accelerator.is_available()
        device = torch.accelerator.current_device_index() if pins else None
        return partial(self._open, epoch, device)

    def enter(self, epoch: Epoch, reads_ahead: bool) -> None:
        """Called before each batch."""
        if not epoch.started and self._latest.under_way and self._latest is not epoch:
            epoch.outer = self._latest
        epoch.started, self._latest = True, epoch
        if (fetcher := self._fetcher()) is not None and fetcher.length is None:
            reads_ahead, self._fetched = fetcher.fetched != self._fetched, fetcher.fetched
        if reads_ahead:
            epoch.received = epoch.position.copy(), self._checkpoints.quick_values()

    def end(self, epoch: Epoch, whole: bool) -> None:
        epoch.over, epoch.received, self.draining = True, None, False
        if whole and not epoch.ended_by:
            self._latest = Epoch(Position(epoch.position.epoch + 1))

    def _open(self, epoch: Epoch, device: int | None) -> BaseIterator:
        loader, position, untouched = self._loader, epoch.position, epoch.position.copy()
        arguments = loader, position, self._checkpoints.variables, self.timing
        iterator: BaseIterator
        try:
            if (kept := self._kept()) is not None and not position.begun:
                kept.begin_again(loader, position)
                iterator = kept
            elif loader.num_workers:
                loader.check_worker_number_rationality()
                iterator = WithWorkers(*arguments, device=device)
                loader._iterator = iterator if loader.persistent_workers else None
            else:
                iterator = InProcess(*arguments)
        except BaseException:  # So that another loop tries the same again.
            epoch.position, epoch.started, loader._iterator = untouched, False, None
            raise
        self.iterators.add(iterator)
        return iterator

    def _kept(self) -> WithWorkers | None:
        """The persistent workers, if they are running."""
        kept = self._loader._iterator
        usable = isinstance(kept, WithWorkers) and kept.pid == os.getpid() and not kept.closed
        return kept if usable else None

    def _settle(self, position: Position) -> None:
        """Between passes, note where the persistent workers will go on from."""
        if not position.begun and (kept := self._kept()) is not None:
            position.seed, position.workers = kept.position.seed, kept.settled()

    def _fresh(self, number: int) -> Position:
        """Persistent workers that are not running go on from where the state left them."""
        loader, before = self._loader, self.current.position
        if not loader.persistent_workers or len(before.workers) != loader.num_workers:
            return Position(number)
        workers = [WorkerCursor.before(each.values) for each in before.workers]
        return Position(number, seed=before.seed, workers=workers)

    def _move_to(self, epoch: Epoch, cause: str) -> None:
        self._end_passes(f"{cause} on its loader")
        self._latest = epoch

    def _end_passes(self, cause: str) -> None:
        for epoch in list(self._passes):
            if not epoch.over:
                epoch.ended_by, epoch.over = f"This pass was ended by {cause}.", True
