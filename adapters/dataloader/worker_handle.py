"""The parent's handle on a worker, which starts it again if it dies."""

import gc
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from asyncpipe.adapters.dataloader import messages, worker
from asyncpipe.adapters.dataloader.position import WorkerCursor
from asyncpipe.bridge.pools.fork_server import closed_in_forks, describe_exit
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.shared_memory import Leases
from asyncpipe.errors import WorkerError

_TRIES = 3
_HURRIED_SECONDS = 1.0
_BATCHES_IN_HAND = 4  # A worker's batches that the caller may keep before more are copied.
_SOCKET_BYTES = 1 << 20  # The system may grant less.


class WorkerDiedError(WorkerError, RuntimeError):
    """Also a `RuntimeError`, since that is what torch raises when a worker dies."""


@dataclass(eq=False)
class PendingBatch:
    """A request that has been sent to a worker, and later its reply."""

    step: int
    worker: int
    request: memoryview
    index: Any
    batch: Any = None  # Or an `ExceptionWrapper`.
    error: Exception | None = None
    is_end: bool = False
    cursor: WorkerCursor | None = None  # The worker's cursor after it. None until it replies.
    busy_s: float = 0.0
    pinning: Any = None


def _dead_socket() -> socket.socket:
    """One whose other end is closed, so that a read finds the worker dead."""
    sock, other = socket.socketpair()
    other.close()
    return sock


def _pyav_scalers() -> list[Any]:
    """PyAV keeps one for each thread. A fork frees those of the threads that it lacks, and would
    wait for ever for each scaler's own threads."""
    by_thread = getattr(sys.modules.get("av.video.frame"), "_thread_local", None)
    return [each.copy() for each in gc.get_referents(by_thread) if type(each) is dict]


@dataclass(eq=False)
class WorkerHandle:
    context: Any  # multiprocessing's.
    setup: worker.WorkerSetup
    cursor: WorkerCursor  # As of its latest reply.
    shared_seed: int | None
    unanswered: deque[PendingBatch] = field(default_factory=deque)
    process: Any = None
    sock: socket.socket = field(default_factory=_dead_socket)
    replaying: bool = False  # Whether it is running an iterable dataset again, up to the cursor.
    stopped: bool = False
    _deaths: int = 0  # Since its latest reply.

    def start(self) -> None:
        self._leases = Leases(self.setup.prefetch + _BATCHES_IN_HAND)
        self.sock.close()
        self.sock, theirs = socket.socketpair()
        self.sock.settimeout(None)
        closed_in_forks.add(self.sock)
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            arguments = theirs, self.setup, self.cursor, self.shared_seed
            process = self.context.Process(target=worker.main, args=arguments, daemon=True)
            scalers = _pyav_scalers()  # This frame keeps them for as long as a fork lives.
            process.start()
            del scalers
        self.process = process
        self.replaying = self.setup.fetcher.is_iterable and self.cursor.count > 0
        for pending in self.unanswered:
            self._send(pending.request)

    def submit(self, pending: PendingBatch) -> None:
        self.unanswered.append(pending)
        self._send(pending.request)

    def begin_pass(self, shared_seed: int | None) -> None:
        self.cursor, self.shared_seed = WorkerCursor.starting_with(self.cursor.values), shared_seed
        self._send(messages.dump(messages.NewPass(shared_seed)))

    def receive(self) -> PendingBatch | None:
        """The batch that it has answered, or None if it has died and been replaced."""
        try:
            info, body, buffers = messages.receive_reply(self.sock, self._leases)
        except (EOFError, ConnectionError):
            return self._replace()
        except BaseException:  # Half a message may have been read.
            self._discard()
            raise
        pending = self.unanswered[0]
        try:
            pending.batch = pickle.loads(body, buffers=buffers)
        except Exception as error:
            self.process.join(0.2)
            if not self.process.is_alive():  # Loading a tensor that torch shared needs its sender.
                return self._replace()
            pending.error = error
        old = self.cursor
        checksum = old.checksum if info.checksum is None else info.checksum
        values = old.values | info.values
        self.cursor = WorkerCursor(values, old.at_start, old.count + 1, checksum, info.ended)
        pending.cursor, pending.busy_s, pending.is_end = self.cursor, info.busy_s, info.ended
        self._deaths, self.replaying = 0, False
        return self.unanswered.popleft()

    def _replace(self) -> PendingBatch | None:
        """Starts another process. After too many deaths, fails the oldest batch and returns it."""
        if self.stopped:
            return None
        self.process.join(0.5)
        code, self._deaths = self.process.exitcode, self._deaths + 1
        self._discard()
        self.process.join()
        if self._deaths < _TRIES:
            self.start()
            return None
        pending, self._deaths = self.unanswered.popleft(), 0
        how = "hung up" if code is None else describe_exit(code)
        index = pending.index
        task = "" if index is None else f", before it had made the batch of {index!r:.200}"
        pending.error = WorkerDiedError(
            f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly: it {how}. That "
            f"happened {_TRIES} times in a row{task}."
        )
        # An iterable dataset can't skip the deadly batch, so this worker's share of it ends.
        pending.cursor = self.cursor = self.cursor._replace(ended=self.setup.fetcher.is_iterable)
        return pending

    def hang_up(self) -> None:
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _discard(self) -> None:
        """Kills it, and drops what it has sent."""
        self.process.kill()
        self.sock.close()
        self.sock = _dead_socket()

    def _send(self, request: memoryview) -> None:
        try:
            wire.send(self.sock, None, [request])
        except OSError:
            pass  # A death shows when the reply is read.
        except BaseException:
            self._discard()
            raise


def readable(workers: Sequence[WorkerHandle], seconds: float) -> list[WorkerHandle]:
    """The workers that have a reply to read, or have died with a request unanswered."""
    busy = {each.sock.fileno(): each for each in workers if each.unanswered}
    poll = select.poll()
    for fd in busy:
        poll.register(fd, select.POLLIN)
    if ready := poll.poll(1000 * seconds):
        return [busy[fd] for fd, _ in ready]
    for each in busy.values() if seconds else ():
        if not each.process.is_alive():  # A process that it started may be holding its socket.
            each.hang_up()
    return []


def stop(workers: Sequence[WorkerHandle], hurry: bool = False) -> None:
    """Lets the workers finish the batches that they are making, or with `hurry` interrupts them."""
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
            each.sock.close()
