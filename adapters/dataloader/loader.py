"""The loader inside `ap.DataLoader`. It owns the epoch, the position, the workers and the stats."""

import asyncio
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from asyncpipe import arguments
from asyncpipe.adapters import gpu
from asyncpipe.adapters.dataloader.checkpoint import Checkpointer
from asyncpipe.adapters.dataloader.discovery import is_iterable, nested_samplers
from asyncpipe.adapters.dataloader.fetching import ASYNC_DATASET
from asyncpipe.adapters.dataloader.iterators import CLOSED, BaseIterator, SingleProcessIterator
from asyncpipe.adapters.dataloader.multiprocess import MultiprocessIterator
from asyncpipe.adapters.dataloader.position import BatchPosition, WorkerCursor
from asyncpipe.adapters.dataloader.variables import Values, generators_in, values_of
from asyncpipe.adapters.lightning.fetches import FetchLog
from asyncpipe.adapters.lightning.fit import fit_epoch
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import OUTPUT
from asyncpipe.engine.stats import StageCounters, Stats
from asyncpipe.errors import Error, StateError
from asyncpipe.observe.diagnosis import KEEPS_UP, NEGLIGIBLE_WAIT

_REMEDIES = {
    "sampler": "which runs in this process: make it cheaper",
    "dataset": "which is slow to give its samples: raise num_workers, or make them cheaper",
}


@dataclass(eq=False)
class PassRecord:
    """What the loader knows of one pass, or of the one to come. It outlives the iterator."""

    position: BatchPosition
    loaded: bool = False  # Whether the position came from a state.
    refusal: tuple[str, Any] | None = None  # Why that state can't be resumed, and the state.
    started: bool = False  # Whether a batch has been asked for.
    over: bool = False
    ended_by: str | None = None  # If the pass was cut off, the error for whoever reads on.
    owner: Callable[[], object] = lambda: None  # A weak reference to the user's iterator.
    outer: "PassRecord | None" = None  # The pass that was under way when this one began.
    # While a batch has been read ahead and not yet received: the position and generators before it.
    received: tuple[BatchPosition, Values] | None = None
    fetches: FetchLog[tuple[BatchPosition, Values]] | None = None  # The same, for Lightning's.

    @property
    def under_way(self) -> bool:
        return self.started and not self.over and self.owner() is not None


class BatchLoader:
    """It runs no pipeline, since it must give torch's exact order and seeds.

    A pass calls `begin` and `opener` once, then `before_batch` and `after_batch`, and last `end`.
    """

    def __init__(self, dataloader: DataLoader[Any], start: BatchPosition | None = None) -> None:
        # Its arguments are read at each use, since torch lets a program change them between epochs.
        # A weak proxy, since dropping the DataLoader must end its persistent workers.
        self._dataloader: DataLoader[Any] = weakref.proxy(dataloader)
        for name in ("collate_fn", "worker_init_fn"):
            if (function := getattr(self._dataloader, name)) is not None:
                arguments.plain_function(name, function)
        if is_async(getattr(self._dataloader.dataset, "__getitem__", id)):
            raise TypeError(ASYNC_DATASET)
        self._checkpointer = Checkpointer(self._dataloader)
        self._latest = PassRecord(start, start.begun) if start else PassRecord(BatchPosition(0))
        self._passes: weakref.WeakSet[PassRecord] = weakref.WeakSet()
        self._iterators: weakref.WeakSet[MultiprocessIterator] = weakref.WeakSet()
        self._closed = self.draining = False
        self.persistent: object = None  # The iterator whose workers are kept between passes.
        self._stats: defaultdict[str, StageCounters] = defaultdict(StageCounters)
        self._elapsed = 0.0

    @property
    def epoch(self) -> int:
        record = self._current
        return record.position.epoch + (record.started and not record.under_way)

    @property
    def resume_pending(self) -> bool:
        return self._current.loaded and not self._current.started

    def next_position(self) -> BatchPosition:
        record = self._current
        if self.resume_pending:
            return record.position.copy()
        return BatchPosition(record.position.epoch + record.started)

    def set_epoch(self, epoch: int) -> None:
        if not self.resume_pending or epoch != self._current.position.epoch:
            self._move_to(self._start_of(epoch), "set_epoch()")
        samplers = (self._dataloader.sampler, *nested_samplers(self._dataloader.batch_sampler))
        for sampler in {id(each): each for each in samplers}.values():
            if (set_epoch := getattr(sampler, "set_epoch", None)) is not None:
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        record = self._current
        if record.refusal is not None:
            return dict(record.refusal[1])
        earlier = record.fetches.before_untrained() if record.fetches else record.received
        position, values = earlier or (record.position, {})
        self._note_persistent_workers(position)
        return self._checkpointer.save(position, values)

    def load_state_dict(self, given: Any) -> None:
        saved, state = self._checkpointer.read(given)
        self._move_to(BatchPosition(0), "load_state_dict()")
        if (workers := self._live_workers()) is not None:
            workers.close()
        position, why = self._checkpointer.restore(saved)
        if not position.begun and position.format_2_seed is None:
            position = self._start_of(position.epoch, after=position)
        self._latest = PassRecord(position, loaded=True, refusal=(why, state) if why else None)

    def stats(self) -> Stats:
        dataloader, elapsed = self._dataloader, self._elapsed
        names = ["sampler"] * (not is_iterable(dataloader)) + ["dataset", OUTPUT]
        stats = Stats({name: self._stats[name].snapshot(elapsed) for name in names})
        output, capacity = stats[OUTPUT], dataloader.num_workers * (dataloader.prefetch_factor or 0)
        output.queued = sum(each.queued() for each in self._iterators)
        output.fill = min(1.0, output.queued / max(1, capacity))
        stats.elapsed_s, stats.waited_s = elapsed, output.wait_s
        if not output.items:
            stats.advice = "No item has come."
        elif output.wait_s < NEGLIGIBLE_WAIT * elapsed:
            stats.advice = KEEPS_UP
        else:
            name = "sampler" if self._stats["sampler"].busy_s > output.wait_s / 2 else "dataset"
            stats.bottleneck, stats.advice = name, f"The bottleneck is '{name}', {_REMEDIES[name]}."
        return stats

    async def drain(self) -> None:
        self.draining = True
        await asyncio.sleep(0)  # A consumer's task may have been made, and not yet have run.
        record = self._current
        while record.under_way:
            consumer = getattr(record.owner(), "consumer", None)
            if consumer is None or consumer is asyncio.current_task() or consumer.done():
                return
            await asyncio.sleep(0.005)

    def close(self) -> None:
        with suppress(Exception):  # So that a state can still be taken afterwards.
            self._note_persistent_workers(self._current.position)
        self._closed = True
        for record in list(self._passes):
            record.ended_by, record.over = CLOSED, True
        for iterator in list(self._iterators):
            iterator.close()

    def begin(self, owner: object) -> PassRecord:
        """Start a pass, from the loaded state if one is waiting. `owner` is the user's iterator."""
        if self._closed:
            raise Error(CLOSED)
        before = self._current
        epoch = max(before.position.epoch + before.started, fit_epoch() or 0)
        if self.resume_pending and epoch == before.position.epoch:
            if before.refusal is not None:
                raise StateError(before.refusal[0])
            record = PassRecord(before.position.copy(), loaded=True)
        else:
            record = PassRecord(self._start_of(epoch), outer=before if before.under_way else None)
        if self._live_workers() is not None:
            self._end_passes("a new loop, since persistent workers serve one at a time")
        before.outer, record.owner = None, weakref.ref(owner)
        self._checkpointer.used = True
        self._passes.add(record)
        self._latest, record.fetches = record, FetchLog.find()
        return record

    def opener(self, record: PassRecord) -> Callable[[], BaseIterator]:
        """A function that opens the pass on any thread, pinning memory for this thread's device."""
        pins = self._dataloader.pin_memory and torch.accelerator.is_available()
        device = gpu.current_accelerator_index() if pins else None
        return partial(self._open, record, device, threading.get_ident())

    def before_batch(self, record: PassRecord, reads_ahead: bool) -> None:
        """`reads_ahead` says that a state may be taken before the consumer receives this batch."""
        if not record.started and self._latest.under_way and self._latest is not record:
            record.outer = self._latest
        record.started, self._latest = True, record
        if reads_ahead:
            record.received = self._snapshot(record)
        if record.fetches is not None:
            record.fetches.note(partial(self._snapshot, record))

    def after_batch(self, record: PassRecord, waited_s: float, since_last_s: float) -> None:
        record.position.delivered += 1
        self._stats[OUTPUT].items += 1
        self._stats[OUTPUT].wait_s += waited_s
        self._stats["dataset"].wait_s += waited_s
        self._elapsed += since_last_s

    def end(self, record: PassRecord, completed: bool) -> None:
        record.over, record.received, self.draining = True, None, False
        if completed and not record.ended_by:
            following = BatchPosition(record.position.epoch + 1)
            self._latest = PassRecord(following, fetches=record.fetches)

    @property
    def _current(self) -> PassRecord:
        """The pass that gave the latest batch, unless that was a peek from inside another pass."""
        record = self._latest
        peeked = not record.started or (record.owner() is None and record.position.delivered <= 1)
        return record.outer if peeked and record.outer and record.outer.under_way else record

    def _snapshot(self, record: PassRecord) -> tuple[BatchPosition, Values]:
        """Leaves out the other variables, which are costly to read and seldom change in a pass."""
        return record.position.copy(), values_of(generators_in(self._checkpointer.variables))

    def _open(self, record: PassRecord, device: int | None, consumer: int) -> BaseIterator:
        dataloader, position, untouched = self._dataloader, record.position, record.position.copy()
        common = dataloader, position, self._checkpointer.variables, self._stats
        iterator: BaseIterator
        try:
            if (workers := self._live_workers()) is not None and not position.begun:
                workers.begin_again(dataloader, position)
                iterator = workers
            elif dataloader.num_workers:
                dataloader.check_worker_number_rationality()
                iterator = MultiprocessIterator(*common, device=device)
                self._iterators.add(iterator)
                self.persistent = iterator if dataloader.persistent_workers else None
            else:
                iterator = SingleProcessIterator(*common)
                if device is not None and threading.get_ident() != consumer:
                    gpu.use_accelerator(device)  # The thread of an `async for` pins.
        except BaseException:  # The next loop starts from the same position.
            record.position, record.started, self.persistent = untouched, False, None
            raise
        return iterator

    def _live_workers(self) -> MultiprocessIterator | None:
        kept = self.persistent
        return kept if isinstance(kept, MultiprocessIterator) and kept.is_running else None

    def _note_persistent_workers(self, position: BatchPosition) -> None:
        """Between passes, their generators run on into the next epoch, so a state needs them."""
        if not position.begun and (workers := self._live_workers()) is not None:
            position.seed, position.workers = workers.position.seed, workers.wait_until_idle()

    def _start_of(self, epoch: int, after: BatchPosition | None = None) -> BatchPosition:
        """Persistent workers that have to be started go on from where they were in `after`."""
        dataloader, after = self._dataloader, after or self._current.position
        if not dataloader.persistent_workers or len(after.workers) != dataloader.num_workers:
            return BatchPosition(epoch)
        workers = [WorkerCursor.starting_with(each.values) for each in after.workers]
        return BatchPosition(epoch, seed=after.seed, workers=workers)

    def _move_to(self, position: BatchPosition, cause: str) -> None:
        self._end_passes(f"{cause} on its loader")
        self._latest = PassRecord(position)

    def _end_passes(self, cause: str) -> None:
        for record in list(self._passes):
            if not record.over:
                record.ended_by, record.over = f"This pass was ended by {cause}.", True
