"""The parent's handle on one worker process. Every call blocks, and is made from a thread."""

import errno
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress

from asyncpipe.bridge.analysis.paths import Path
from asyncpipe.bridge.pools.fork_server import ForkServer, StartError, connect, describe_exit
from asyncpipe.bridge.pools.recovery import TaskLostError, TaskRequest, read_reply
from asyncpipe.bridge.shipping.payload import LoadFailure, Payload
from asyncpipe.bridge.shipping.variables import Revision
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.shared_memory import Leases
from asyncpipe.engine.mapping.steps import Report
from asyncpipe.errors import WorkerError


class NeverRanError(Exception):
    """The worker was dead before it reached this task."""


class WorkerProcess:
    """Several threads may call it. Their tasks run in turn, and they read replies in that order."""

    def __init__(self, server: ForkServer, max_leases: int) -> None:
        self.load = 0  # Tasks that it has been given and has not answered.
        self.dead = False
        self.finishing = False  # Whether it has been told to end by itself.
        self._payloads: dict[str, Payload] = {}  # The last one sent, by stage.
        self._variables: dict[Path, Revision] = {}
        self._ready = self._used = False
        self._leases = Leases(max_leases)
        self._server = server
        self._pid: int | None = None
        self._reaped = False
        self._sockets: list[socket.socket] = []  # For messages, and the worker's lifeline.
        self._sending = threading.Lock()
        self._last_reply = threading.Event()
        self._last_reply.set()

    def start(self, payload: Payload) -> None:
        """Start it ahead of its first task. If that fails, the first task reports the error."""
        with self._sending, suppress(WorkerError, StartError):
            if self._pid is None and not self.dead:
                self._spawn(payload)

    def call(self, payload: Payload, request: TaskRequest) -> Report:
        stage = None
        replied = threading.Event()
        with self._sending:
            if self.dead:
                raise NeverRanError
            if self._pid is None:
                self._spawn(payload)
            if not self._ready:
                self._wait_until_ready()
            turn, self._last_reply = self._last_reply, replied
            with suppress(OSError):  # A death shows when the reply is read.
                if payload is not self._payloads.get(payload.stage):
                    self._send_changes(payload)
                self._used = True
                header = payload.stage, request.key, request.isolated
                wire.send(self._sockets[0], header, request.body)
        if request.sent is not None:
            request.sent.set()
        try:
            turn.wait()
            if self.dead:
                raise NeverRanError
            while isinstance((message := wire.receive(self._sockets[0]))[0], int):
                stage = message[0]  # The worker announces each stage of an isolated task.
            (placement, problem), body, fd = message
            shared = [] if placement is None else self._leases.borrow(placement, fd)
        except (EOFError, OSError) as error:
            if self.finishing:
                raise NeverRanError from None
            reason = f"The worker process {self._cause_of_death(error)}."
            if request.isolated and stage is None:  # It died while idle: not this sample's fault.
                raise NeverRanError from None
            raise TaskLostError(reason, stage) from None
        finally:
            replied.set()
        if isinstance(problem, LoadFailure):
            self.kill()
        return read_reply(problem, body, shared, stage)

    def finish(self) -> None:
        """Have it end after its current call. The fork server kills it if that takes too long."""
        if self._used and not self.dead:
            self.finishing = self.dead = True
            with suppress(OSError):
                self._sockets[0].shutdown(socket.SHUT_RDWR)
        elif not self.finishing:  # It has nothing to flush, and may be in a slow import.
            self.kill()

    def kill(self) -> None:
        self.dead = True
        if self._pid is not None and not self._reaped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)  # Its whole group, with any children.

    def join(self, deadline: float) -> None:
        """Free all that an ended worker held, once no thread is using it."""
        if self.finishing and not self._reaped:
            # Its lifeline closes when it exits, and the fork server reaps it.
            lifeline = self._sockets[1].fileno()
            self._reaped = lifeline < 0 or wire.wait_for(lifeline, deadline - time.monotonic())
            self.kill()
        if self._sending.acquire(timeout=max(0.1, deadline - time.monotonic())):
            self._sending.release()
        self._last_reply.wait(max(0.1, deadline - time.monotonic()))
        if self._pid is not None and not self._reaped:
            self._reap()
        for end in self._sockets:
            end.close()
        self._leases.clear()

    def _send_changes(self, payload: Payload) -> None:
        old, self._payloads[payload.stage] = self._payloads.get(payload.stage), payload
        variables = tuple(each for each in payload.variables if not each.is_in(self._variables))
        self._variables.update((path, each.revision) for each in variables for path in each.paths)
        job = [] if old and old.version == payload.version else [payload.job]
        wire.send(self._sockets[0], payload._replace(job=b"", variables=variables), job)

    def _wait_until_ready(self) -> None:
        self._ready = True
        try:
            wire.receive(self._sockets[0])
        except (EOFError, OSError) as error:
            raise StartError(self._cause_of_death(error)) from None

    def _spawn(self, payload: Payload) -> None:
        fds: list[int] = []
        try:
            with ExitStack() as theirs:
                for _ in ("messages", "lifeline"):
                    self._sockets.append(connect(theirs, fds))
                self._pid = self._server.fork(fds)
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
            self._send_changes(payload)

    def _cause_of_death(self, error: Exception) -> str:
        self.dead = True
        if (code := self._reap()) is None:
            self.kill()
            return f"could not be reached: {error!r}"
        return describe_exit(code)

    def _reap(self) -> int | None:
        assert self._pid is not None
        code = self._server.exit_code(self._pid)
        self._reaped = self._reaped or code is not None
        return code
