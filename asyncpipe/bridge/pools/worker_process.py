"""The parent's handle on one worker process. Every call blocks, and is made from a thread."""

import errno
import os
import select
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from asyncpipe.bridge import wire
from asyncpipe.bridge.analysis.paths import Path
from asyncpipe.bridge.shared_memory import Leases
from asyncpipe.bridge.shipping.packing import Packed
from asyncpipe.bridge.shipping.payload import NotLoaded, Update
from asyncpipe.bridge.shipping.variables import Mark
from asyncpipe.bridge.template import StartError, Template, connect, describe_exit
from asyncpipe.bridge.transport.serialization import load_reply
from asyncpipe.engine.mapping.steps import Report
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError

Sent = threading.Event | None  # Set once a task has its place in a worker's queue.


class TaskLostError(Exception):
    """A task gave no result, for a reason that may lie in one of its samples."""

    def __init__(self, reason: str, stage: int | None = None) -> None:
        super().__init__(reason)
        self.stage = stage  # The number of the last stage that began, if the task was on trial.


class NeverRanError(Exception):
    """The worker was dead before it reached this task."""


class WorkerProcess:
    """A second caller's task queues behind the one that is running."""

    def __init__(self, template: Template, max_leases: int) -> None:
        self.load = 0
        self.dead = False
        self.finishing = False  # Whether it has been told to end by itself.
        self._packed: dict[str, Packed] = {}  # Each stage's, as it was last sent.
        self._variables: dict[Path, Mark] = {}
        self._ready = self._used = False
        self._leases = Leases(max_leases)
        self._template = template
        self._pid: int | None = None
        self._reaped = False
        self._ends: list[socket.socket] = []
        self._sending = threading.Lock()
        self._last_reply = threading.Event()
        self._last_reply.set()

    def start(self, packed: Packed) -> None:
        """Have it load the job now, and not at its first task. That task meets any failure."""
        with self._sending, suppress(WorkerError, StartError):
            if self._pid is None and not self.dead:
                self._spawn(packed)

    def call(
        self, packed: Packed, key: PassKey, request: list[Any], on_trial: bool, sent: Sent
    ) -> Report:
        stage = None
        replied = threading.Event()
        with self._sending:
            if self.dead:
                raise NeverRanError
            if self._pid is None:
                self._spawn(packed)
            if not self._ready:
                self._wait_until_ready()
            turn, self._last_reply = self._last_reply, replied
            with suppress(OSError):  # A death shows when the reply is read.
                if packed is not self._packed.get(packed.stage):
                    self._send_changes(packed)
                self._used = True
                wire.send(self._ends[0], (packed.stage, key, on_trial), request)
        if sent is not None:
            sent.set()
        try:
            turn.wait()
            if self.dead:
                raise NeverRanError
            while isinstance((message := wire.receive(self._ends[0]))[0], int):
                stage = message[0]
            (placement, problem), body, fd = message
            shared = [] if placement is None else self._leases.borrow(placement, fd)
        except (EOFError, OSError) as error:
            if self.finishing:
                raise NeverRanError from None
            reason = f"The worker process {self._cause_of_death(error)}."
            if on_trial and stage is None:  # It died while idle, which is not this sample's doing.
                raise NeverRanError from None
            raise TaskLostError(reason, stage) from None
        finally:
            replied.set()
        if isinstance(problem, NotLoaded):
            self.kill()
            raise WorkerError(str(problem))
        if problem is not None:
            raise TaskLostError(problem, stage)
        try:
            report: Report = load_reply(body, shared)
        except Exception as error:
            raise TaskLostError(f"The result can't be unpickled: {error!r}", stage) from error
        return report

    def finish(self) -> None:
        """Have it end after its current call. Its template kills it if that takes long."""
        if self._used and not self.dead:
            self.finishing = self.dead = True
            with suppress(OSError):
                self._ends[0].shutdown(socket.SHUT_RDWR)
        elif not self.finishing:  # It has written nothing, and may be slow to import.
            self.kill()

    def kill(self) -> None:
        self.dead = True
        if self._pid is not None and not self._reaped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)  # With anything that it started.

    def join(self, deadline: float) -> None:
        """Free all that an ended worker held, once no thread is using it."""
        if self.finishing and not self._reaped:
            self._reaped = self._hangs_up(deadline)  # Its template does the reaping.
            self.kill()
        if self._sending.acquire(timeout=max(0.1, deadline - time.monotonic())):
            self._sending.release()
        self._last_reply.wait(max(0.1, deadline - time.monotonic()))
        if self._pid is not None and not self._reaped:
            self._reap()
        for end in self._ends:
            end.close()
        self._leases.clear()

    def _hangs_up(self, deadline: float) -> bool:
        if (lifeline := self._ends[1].fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(lifeline, select.POLLIN)
        return bool(poll.poll(1000 * max(0, deadline - time.monotonic())))

    def _send_changes(self, packed: Packed) -> None:
        old, self._packed[packed.stage] = self._packed.get(packed.stage), packed
        variables = [each for each in packed.variables if not each.is_in(self._variables)]
        self._variables.update((path, each.mark) for each in variables for path in each.paths)
        job = [] if old and old.version == packed.version else [packed.job]
        update = Update(packed.stage, packed.surroundings, packed.settings, variables)
        wire.send(self._ends[0], update, job)

    def _wait_until_ready(self) -> None:
        self._ready = True
        try:
            wire.receive(self._ends[0])
        except (EOFError, OSError) as error:
            raise StartError(self._cause_of_death(error)) from None

    def _spawn(self, packed: Packed) -> None:
        fds: list[int] = []
        try:
            with ExitStack() as theirs:
                for _ in ("messages", "lifeline"):
                    self._ends.append(connect(theirs, fds))
                self._pid = self._template.fork(fds)
        except StartError:
            self.kill()
            raise
        except OSError as error:
            self.kill()
            hint = ". Lower concurrency=, or raise `ulimit -n`." * (error.errno == errno.EMFILE)
            raise WorkerError(f"A worker process could not be started: {error}{hint}") from error
        if self.dead:  # Closed while it was being spawned.
            self.kill()
        with suppress(OSError):  # A death shows when its answer is read.
            self._send_changes(packed)

    def _cause_of_death(self, error: Exception) -> str:
        self.dead = True
        if (code := self._reap()) is None:
            self.kill()
            return f"could not be reached: {error!r}"
        return describe_exit(code)

    def _reap(self) -> int | None:
        assert self._pid is not None
        code = self._template.exit_code(self._pid)
        self._reaped = self._reaped or code is not None
        return code
