"""One epoch's batches, made by workers."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import dataloader as torch_loader
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe.adapters.dataloader import format_2, messages, worker_handle
from asyncpipe.adapters.dataloader.iterators import CLOSED, DATAPIPES, BaseIterator
from asyncpipe.adapters.dataloader.position import Position, WorkerCursor
from asyncpipe.adapters.dataloader.worker import Setup
from asyncpipe.adapters.dataloader.worker_handle import Job, Worker
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.randomness import sample_seed
from asyncpipe.errors import Error

if TYPE_CHECKING:
    from concurrent.futures import Future


class WithWorkers(BaseIterator):
    """Workers take steps in turn, and each has `prefetch_factor` of them at a time."""

    def __init__(self, loader: Any, position: Position, *others: Any, device: int | None) -> None:
        resumes, self.pid, self._device = position.begun, os.getpid(), device
        self._jobs: dict[int, Job] = {}
        self._lock = threading.RLock()  # A cancelled `async for` may still be in a call.
        super().__init__(loader, position, *others)
        self._prefetch_factor = loader.prefetch_factor
        self._in_order = getattr(loader, "in_order", True)
        if not self._prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        due = self._replay() if resumes and not self._is_iterable else {}
        position.workers = position.workers or [WorkerCursor.before({})] * self._num_workers
        self._pinner = self._start_pinner() if self._pin_memory else None
        self._crew: list[Worker] = []
        # Unlike atexit's, this runs before multiprocessing ends its daemons, also in a child.
        self._stop = multiprocessing.util.Finalize(
            self, _stop, (self._crew, self._pinner), exitpriority=10
        )
        try:
            self._start_workers(loader)
            if resumes:
                self._go_on(due)
            else:
                self._reset(loader, first_iter=True)
        except BaseException:
            self.close()
            raise

    @property
    def _workers(self) -> list[Any]:
        """The processes, under torch's name for them."""
        return [worker.process for worker in self._crew]

    @property
    def closed(self) -> bool:
        return not self._stop.still_active()

    def close(self) -> None:
        self._stop()

    _shutdown_workers = close

    def abort(self) -> None:
        if not self.closed and self.pid == os.getpid():
            worker_handle.stop(self._crew, hurry=True)
        self.close()

    def begin_again(self, loader: Any, position: Position) -> None:
        """The next pass of persistent workers."""
        with self._lock:
            position.seed, position.workers = self._seed, self.settled()
            self._prepare(loader, position)
            self._reset(loader)

    def settled(self) -> list[WorkerCursor]:
        """Where the workers will begin their next pass. As in torch, they finish what they have."""
        with self._lock:
            try:
                while waited := [worker for worker in self._crew if worker.unanswered]:
                    self._wait(waited[0].unanswered[0])
            except BaseException:
                self.abort()
                raise
            return [WorkerCursor.before(worker.cursor.values) for worker in self._crew]

    def queued(self) -> int:
        return sum(job.cursor is not None for job in list(self._jobs.values()))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        position = self.position
        self._index_sampler = self._recorded_sampler
        super()._reset(loader, first_iter)
        self._index_sampler = loader._index_sampler
        self._jobs.clear()
        position.begun = True
        # Workers that go on from a state were started before a DataPipe's seed was drawn.
        if not first_iter or (position.shared_seed is None and self._shared_seed is not None):
            position.shared_seed = self._shared_seed
            for worker in self._crew:
                worker.begin_pass(self._shared_seed)
        self._send(self._prefetch_factor * self._num_workers)

    def _go_on(self, indices: dict[int, Any]) -> None:
        position = self.position
        self._num_yielded = position.delivered
        for step, number in position.due.items():
            if self._is_iterable or step in indices:
                self._submit(step, indices.get(step), self._crew[number])
        position.due = {step: job.worker.number for step, job in self._jobs.items()}
        if position.due:
            position.turn = (next(reversed(position.due.values())) + 1) % self._num_workers
        if not position.exhausted:
            self._send(self._prefetch_factor * self._num_workers - len(self._jobs))

    def _start_workers(self, loader: Any) -> None:
        position, init = self.position, loader.worker_init_fn
        if isinstance(self._dataset, DATAPIPES):
            init = partial(
                torch_loader._sharding_worker_init_fn, init, self._world_size, self._rank
            )
        context = loader.multiprocessing_context or torch.multiprocessing
        for number, cursor in enumerate(position.workers):
            seed = self._seed + number
            numpy_seed = torch_worker._generate_state(self._seed, number)  # type: ignore[no-untyped-call]
            if position.format_2_seed is not None:
                numpy_seed = format_2.numpy_seed(seed)
            setup = Setup(
                self._fetcher,
                init,
                number,
                self._num_workers,
                self._prefetch_factor,
                seed,
                numpy_seed,
            )
            self._crew.append(Worker(context, setup, cursor, position.shared_seed))
            self._crew[-1].start()

    def _start_pinner(self) -> Threads:
        thread = Threads(1)
        thread.submit(torch.accelerator.set_device_index, self._device)
        return thread

    def _next_data(self) -> Any:
        with self._lock:
            self._pass_over_failure()
            while True:
                job = self._next_job()
                assert job.cursor is not None
                if not job.is_end:
                    break
                self.position.workers[job.worker.number] = job.cursor
                for other in [each for each in self._jobs.values() if each.worker is job.worker]:
                    del self._jobs[other.step], self.position.due[other.step]
            del self._jobs[job.step]
            self._failed, self._after_failure = job.step, job.cursor
            self._send(1)
            if job.error is not None:
                raise job.error
            if isinstance(job.batch, ExceptionWrapper):
                job.batch.reraise()  # type: ignore[no-untyped-call]
            batch = job.batch if job.pinning is None else job.pinning.result()
            self._pass_over_failure()
            return batch

    def _pass_over_failure(self) -> None:
        if (step := self._failed) is not None:
            self.position.workers[self.position.due[step]] = self._after_failure
            del self.position.due[step]
            self._failed = None

    def _next_job(self) -> Job:
        if not self._jobs:
            if not self._persistent_workers:
                self.close()
            raise StopIteration
        self._receive(0)
        while True:
            candidates: Iterator[Job] = iter(self._jobs.values())
            first = next(candidates)
            if first.cursor is not None:
                return first
            if not self._in_order and (job := next((j for j in candidates if j.cursor), None)):
                return job
            self._wait(first)

    def _wait(self, job: Job) -> None:
        """Until any worker has replied."""
        started = time.monotonic()
        while not self._receive(min(1.0, self._timeout or 1.0)):
            waited = time.monotonic() - started
            if 0 < self._timeout <= waited and not job.worker.catching_up:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            self._timing.waiting(waited, job.worker.number, job.index)

    def _receive(self, seconds: float) -> bool:
        received = False
        while not self.closed and (
            ready := worker_handle.readable(self._crew, seconds * (not received))
        ):
            for worker in ready:
                try:
                    job = worker.receive()
                except Exception:
                    if self.closed:  # Meanwhile, by another thread.
                        break
                    raise
                received = True
                if job is not None and not job.is_end:
                    self._timing.count("dataset", job.busy_s)
                    job.pinning = self._pin(job.batch)
        if self.closed:
            raise Error(CLOSED)
        return received

    def _pin(self, batch: Any) -> Future[Any] | None:
        if self._pinner is None:
            return None
        return self._pinner.submit(pin_memory, batch, self._pin_memory_device)

    def _send(self, most: int) -> None:
        position = self.position
        for _ in range(0 if self.draining else most):
            if (worker := self._next_worker()) is None:
                return
            if self._is_iterable:
                position.due[position.steps] = worker.number
                index, position.steps = None, position.steps + 1
            else:
                try:
                    index = self._next_indices(worker.number)
                except StopIteration:
                    continue
            position.turn = (worker.number + 1) % self._num_workers
            self._submit(position.steps - 1, index, worker)

    def _next_worker(self) -> Worker | None:
        position, loads = self.position, [0] * self._num_workers
        for job in self._jobs.values():
            loads[job.worker.number] += 1
        for offset in range(self._num_workers):
            number = (position.turn + offset) % self._num_workers
            if not position.workers[number].ended:
                if loads[number] < self._prefetch_factor:
                    return self._crew[number]
                if self._in_order:
                    break
        return None

    def _submit(self, step: int, index: Any, worker: Worker) -> None:
        call = self._call(step, index) if not self._is_iterable else None
        seed = sample_seed(*call) if call and self.position.format_2_seed is not None else None
        request = messages.dump(messages.Task(index, call, seed))
        self._jobs[step] = job = Job(step, worker, request, index)
        worker.submit(job)


def _stop(crew: list[Worker], pinner: Threads | None) -> None:
    worker_handle.stop(crew)
    if pinner is not None:
        pinner.close()
