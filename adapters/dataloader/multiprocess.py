"""The iterator whose batches are made by worker processes."""

import multiprocessing.util
import os
import threading
import time
from functools import partial
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader
from torch.utils.data import dataloader as torch_loader
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe.adapters import gpu
from asyncpipe.adapters.dataloader import messages, worker_handle
from asyncpipe.adapters.dataloader.iterators import CLOSED, DATAPIPES, BaseIterator
from asyncpipe.adapters.dataloader.position import BatchPosition, WorkerCursor
from asyncpipe.adapters.dataloader.worker import WorkerSetup
from asyncpipe.adapters.dataloader.worker_handle import PendingBatch, WorkerHandle
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.log import logger
from asyncpipe.errors import Error

_LONG_WAIT = 30  # Seconds.


class MultiprocessIterator(BaseIterator):
    """Workers take steps in turn, and each has `prefetch_factor` of them at a time."""

    def __init__(
        self, loader: DataLoader[Any], position: BatchPosition, *others: Any, device: int | None
    ) -> None:
        self._pid = os.getpid()
        self._pending: dict[int, PendingBatch] = {}  # By step, in the order of the steps.
        self._lock = threading.RLock()  # A cancelled `async for` may still be in a call.
        super().__init__(loader, position, *others)
        self._prefetch_factor = loader.prefetch_factor or 0
        self._in_order = getattr(loader, "in_order", True)
        if not self._prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        due = self._replay() if position.begun and not self._is_iterable else {}
        position.workers = position.workers or [WorkerCursor.starting_with({})] * self._num_workers
        self._pin_thread = Threads(1)
        self._handles: list[WorkerHandle] = []
        # Unlike atexit's, this runs before multiprocessing ends its daemons, also in a child.
        self._stop = multiprocessing.util.Finalize(
            self, _stop, (self._handles, self._pin_thread), exitpriority=10
        )
        try:
            self._start_workers(loader)
            if self._pin_memory:  # Only now, since this initialises CUDA, which spoils a fork.
                self._pin_thread.submit(gpu.use_accelerator, device)
                self._pin_thread.submit(gpu.use_one_core)
            if position.begun:
                self._resume(due)
            else:
                self._reset(loader, first_iter=True)
        except BaseException:
            self.close()
            raise

    @property
    def _workers(self) -> list[Any]:
        """The processes, under torch's name for them."""
        return [worker.process for worker in self._handles]

    @property
    def is_running(self) -> bool:
        """False in a fork too, since the workers are the parent's."""
        return self._stop.still_active() and self._pid == os.getpid()

    def close(self) -> None:
        self._stop()

    _shutdown_workers = close

    def abort(self) -> None:
        if self.is_running:
            worker_handle.stop(self._handles, hurry=True)
        self.close()

    def begin_again(self, loader: DataLoader[Any], position: BatchPosition) -> None:
        """Starts the next pass on persistent workers."""
        with self._lock:
            position.seed, position.workers = self._seed, self.wait_until_idle()
            self._start_recording(loader, position)
            self._reset(loader)

    def wait_until_idle(self) -> list[WorkerCursor]:
        """Lets workers finish their steps, as torch does. Returns their next pass's cursors."""
        with self._lock:
            try:
                while busy := [worker for worker in self._handles if worker.unanswered]:
                    self._wait(busy[0].unanswered[0])
            except BaseException:
                self.abort()
                raise
            return [WorkerCursor.starting_with(worker.cursor.values) for worker in self._handles]

    def queued(self) -> int:
        """How many batches are ready and waiting."""
        return sum(each.cursor is not None for each in list(self._pending.values()))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        position = self.position
        self._index_sampler = self._recorded_sampler
        super()._reset(loader, first_iter)
        self._index_sampler = loader._index_sampler
        self._pending.clear()
        position.begun = True
        # Workers that were restored from a state started before a DataPipe's seed was drawn.
        if not first_iter or (position.shared_seed is None and self._shared_seed is not None):
            position.shared_seed = self._shared_seed
            for worker in self._handles:
                worker.begin_pass(self._shared_seed)
        self._dispatch(self._prefetch_factor * self._num_workers)

    def _resume(self, indices: dict[int, Any]) -> None:
        """Sends each undelivered step to the worker that had it, and then fills the queues."""
        position = self.position
        self._num_yielded = position.delivered
        position.due = {s: n for s, n in position.due.items() if self._is_iterable or s in indices}
        for step, number in position.due.items():
            self._submit(step, indices.get(step), number)
        if not position.exhausted:
            self._dispatch(self._prefetch_factor * self._num_workers - len(self._pending))

    def _start_workers(self, loader: DataLoader[Any]) -> None:
        position, init = self.position, loader.worker_init_fn
        if isinstance(self._dataset, DATAPIPES):
            shard = torch_loader._sharding_worker_init_fn
            init = partial(shard, init, self._world_size, self._rank)
        context = loader.multiprocessing_context or torch.multiprocessing
        in_format_2 = position.format_2_seed is not None
        for number, cursor in enumerate(position.workers):
            sizes = self._num_workers, self._prefetch_factor
            setup = WorkerSetup(self._fetcher, init, number, *sizes, self._seed, in_format_2)
            self._handles.append(WorkerHandle(context, setup, cursor, position.shared_seed))
            self._handles[-1].start()

    def _next_data(self) -> Any:
        with self._lock:
            self._retire_step()
            while (pending := self._next_reply()).is_end:  # That worker's iterable has run out.
                assert pending.cursor is not None
                self.position.workers[pending.worker] = pending.cursor
                for step in [s for s, p in self._pending.items() if p.worker == pending.worker]:
                    del self._pending[step], self.position.due[step]
            del self._pending[pending.step]
            self._in_hand, self._cursor_in_hand = pending.step, pending.cursor
            self._dispatch(1)
            if pending.error is not None:
                raise pending.error
            if isinstance(pending.batch, ExceptionWrapper):
                pending.batch.reraise()  # type: ignore[no-untyped-call]
            batch = pending.batch if pending.pinning is None else pending.pinning.result()
            self._retire_step()
            return batch

    def _retire_step(self) -> None:
        if (step := self._in_hand) is not None and self._cursor_in_hand is not None:
            # No call between these, so a signal handler never saves a half-changed position.
            self.position.workers[self.position.due[step]] = self._cursor_in_hand
            del self.position.due[step]
            self._in_hand = None

    def _next_reply(self) -> PendingBatch:
        if not self._pending:
            if not self._persistent_workers:
                self.close()
            raise StopIteration
        self._receive(0)
        while True:
            first = next(iter(self._pending.values()))
            for pending in [first] if self._in_order else self._pending.values():
                if pending.cursor is not None:
                    return pending
            self._wait(first)

    def _wait(self, wanted: PendingBatch) -> None:
        """Waits for a reply from any worker. `wanted` is what the log blames for a long wait."""
        started = time.monotonic()
        while not self._receive(min(1.0, self._timeout or 1.0)):
            waited = time.monotonic() - started
            if 0 < self._timeout <= waited and not self._handles[wanted.worker].replaying:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            if int(waited) == _LONG_WAIT:  # True once, since each turn takes about a second.
                task = "" if wanted.index is None else f" on {wanted.index!r:.200}"
                message = "No batch has come for %d s. Waiting for worker %d%s."
                logger.warning(message, waited, wanted.worker, task)

    def _receive(self, seconds: float) -> bool:
        """Reads all replies that are ready, waiting `seconds` for the first. False if none came."""
        received, is_open = False, self._stop.still_active
        while is_open() and (ready := worker_handle.readable(self._handles, seconds)):
            received, seconds = True, 0
            for worker in ready:
                try:
                    pending = worker.receive()
                except Exception:
                    if not is_open():  # Another thread has closed the loader meanwhile.
                        break
                    raise
                if pending is not None and not pending.is_end:
                    self._count("dataset", pending.busy_s)
                    if self._pin_memory:
                        pin = partial(pin_memory, pending.batch, self._pin_memory_device)
                        pending.pinning = self._pin_thread.submit(pin)
        if not is_open():
            raise Error(CLOSED)
        return received

    def _dispatch(self, most: int) -> None:
        position = self.position
        for _ in range(0 if self.draining else most):
            if (worker := self._next_worker()) is None:
                return
            if self._is_iterable:
                position.due[position.steps] = worker
                index, position.steps = None, position.steps + 1
            else:
                try:
                    index = self._next_indices(worker)
                except StopIteration:
                    continue
            self._submit(position.steps - 1, index, worker)

    def _next_worker(self) -> int | None:
        position, loads = self.position, [0] * self._num_workers
        for pending in self._pending.values():
            loads[pending.worker] += 1
        for offset in range(self._num_workers):
            number = (position.turn + offset) % self._num_workers
            if not position.workers[number].ended:
                if loads[number] < self._prefetch_factor:
                    return number
                if self._in_order:
                    break
        return None

    def _submit(self, step: int, index: Any, worker: int) -> None:
        self.position.turn = (worker + 1) % self._num_workers
        key = None if self._is_iterable else self._rng_key(step, index)
        request = messages.BatchRequest(index, key, self.position.format_2_seed is not None)
        self._pending[step] = PendingBatch(step, worker, messages.dump(request), index)
        self._handles[worker].submit(self._pending[step])


def _stop(workers: list[WorkerHandle], pin_thread: Threads) -> None:
    worker_handle.stop(workers)
    pin_thread.close()
