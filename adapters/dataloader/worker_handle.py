"""The parent's handle on a worker, which starts it again if it dies."""

import os
import pickle
import select
import signal
import socket
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from asyncpipe.adapters.dataloader import messages, worker
from asyncpipe.adapters.dataloader.position import WorkerCursor
from asyncpipe.bridge import wire
from asyncpipe.bridge.shared_memory import Leases
from asyncpipe.bridge.template import describe_exit
from asyncpipe.errors import WorkerError

_TRIES = 3
_HURRIED_SECONDS = 1.0
_BATCHES_IN_HAND = 4  # Of each worker's. Any more that the caller keeps are copies.
_SOCKET_BYTES = 1 << 20  # The system may grant less.


class WorkerDiedError(WorkerError, RuntimeError):
    """torch raises a `RuntimeError` for this."""


@dataclass(eq=False)
class Job:
    """A task that has been sent, and in time its reply."""

    step: int
    worker: "Worker"
    request: memoryview
    index: Any
    batch: Any = None  # Or an `ExceptionWrapper`.
    error: Exception | None = None
    is_end: bool = False
    cursor: WorkerCursor | None = None  # The worker's after it, once it has replied.
    busy_s: float = 0.0
    pinning: Any = None


class Worker:
    def __init__(
        self, context: Any, setup: worker.Setup, cursor: WorkerCursor, shared_seed: int | None
    ) -> None:
        self.number = setup.number
        self.cursor = cursor  # As of its latest reply.
        self.unanswered: deque[Job] = deque()
        self.process: Any = None
        self.sock: socket.socket | None = None
        self.catching_up = False  # Whether it is running through an iterable dataset again.
        self.stopped = False
        self._context, self._setup, self._shared_seed = context, setup, shared_seed
        self._is_iterable = isinstance(setup.fetcher.dataset, IterableDataset)
        self._deaths = 0  # Since its latest reply.
        _all_workers.add(self)

    def start(self) -> None:
        self._leases = Leases(self._setup.prefetch + _BATCHES_IN_HAND)
        self.sock, theirs = socket.socketpair()
        self.sock.settimeout(None)
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            arguments = theirs, self._setup, self.cursor, self._shared_seed
            process = self._context.Process(target=worker.main, args=arguments, daemon=True)
            process.start()
        self.process, self.catching_up = process, self._is_iterable and self.cursor.count > 0
        for job in self.unanswered:
            self._send(job.request)

    def submit(self, job: Job) -> None:
        self.unanswered.append(job)
        self._send(job.request)

    def begin_pass(self, shared_seed: int | None) -> None:
        self.cursor, self._shared_seed = WorkerCursor.before(self.cursor.values), shared_seed
        self._send(messages.dump(messages.NewPass(shared_seed)))

    def receive(self) -> Job | None:
        """The job that it has answered, or None if it has died and been replaced."""
        assert self.sock is not None
        try:
            report, body, buffers = messages.receive_reply(self.sock, self._leases)
        except (EOFError, ConnectionError):
            return self._replace()
        except BaseException:  # Half a message may have been read.
            self._discard()
            raise
        job = self.unanswered[0]
        try:
            job.batch = pickle.loads(body, buffers=buffers)
        except Exception as error:
            self.process.join(0.2)
            if not self.process.is_alive():  # A tensor that torch shares is fetched from it.
                return self._replace()
            job.error = error
        old = self.cursor
        checksum = old.checksum if report.checksum is None else report.checksum
        values = old.values | report.values
        self.cursor = WorkerCursor(values, old.at_start, old.count + 1, checksum, report.ended)
        job.cursor, job.busy_s, job.is_end = self.cursor, report.busy_s, report.ended
        self._deaths, self.catching_up = 0, False
        return self.unanswered.popleft()

    def _replace(self) -> Job | None:
        """Gives the job that is blamed, once too many processes have died on it."""
        if self.stopped:
            return None
        self.process.join(0.5)
        code, self._deaths = self.process.exitcode, self._deaths + 1
        self._discard()
        self.process.join()
        if self._deaths < _TRIES:
            self.close_socket()
            self.start()
            return None
        job, self._deaths = self.unanswered.popleft(), 0
        how = "hung up" if code is None else describe_exit(code)
        task = "" if job.index is None else f", before it had made the batch of {job.index!r:.200}"
        job.error = WorkerDiedError(
            f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly: it {how}. That "
            f"happened {_TRIES} times in a row{task}."
        )
        # An iterable can't be taken past that batch.
        job.cursor = self.cursor = self.cursor._replace(ended=self._is_iterable)
        return job

    def close_socket(self) -> None:
        if self.sock is not None:
            self.sock.close()

    def hang_up(self) -> None:
        if self.sock is not None:
            with suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)

    def _discard(self) -> None:
        """What it has sent is dropped, so the next read finds it dead."""
        self.process.kill()
        self.close_socket()
        self.sock, other = socket.socketpair()
        other.close()

    def _send(self, request: memoryview) -> None:
        assert self.sock is not None
        try:
            wire.send(self.sock, None, [request])
        except OSError:
            pass  # A death shows when the reply is read.
        except BaseException:
            self._discard()
            raise


def readable(workers: Sequence[Worker], seconds: float) -> list[Worker]:
    """Those with a reply to read, or that have died with a task."""
    busy = {each.sock.fileno(): each for each in workers if each.unanswered and each.sock}
    poll = select.poll()
    for fd in busy:
        poll.register(fd, select.POLLIN)
    if ready := poll.poll(1000 * seconds):
        return [busy[fd] for fd, _ in ready]
    for each in busy.values() if seconds else ():
        if not each.process.is_alive():  # A process that it started may be holding its socket.
            each.hang_up()
    return []


def stop(workers: Sequence[Worker], hurry: bool = False) -> None:
    """They finish the batch that they are making, unless there is a hurry."""
    for each in workers:
        each.stopped = True
        each.hang_up()
    deadline = time.monotonic() + (_HURRIED_SECONDS if hurry else worker.GRACE_SECONDS)
    processes = [each.process for each in workers if each.process is not None]
    for process in processes if hurry else ():
        if process.is_alive():
            os.kill(process.pid, signal.SIGINT)
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for each in workers:
            each.unanswered.clear()
            each.close_socket()


_all_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _disown_workers() -> None:
    """A fork that kept the sockets would keep the workers alive after their parent."""
    for each in list(_all_workers):
        each.close_socket()


os.register_at_fork(after_in_child=_disown_workers)
