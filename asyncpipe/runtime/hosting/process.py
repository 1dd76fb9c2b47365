"""A host that is a child process: the caller's end of its sockets."""

import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import anyio

from asyncpipe.bridge.pools.fork_server import connect, describe_exit, start_python
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.relay import Borrower, NewSegment, map_segment
from asyncpipe.bridge.transport.shared_memory import SharedSegment
from asyncpipe.errors import WorkerError
from asyncpipe.runtime.hosting.link import HostKind, HostLostError
from asyncpipe.runtime.hosting.messages import (
    CLOSE,
    DRAIN,
    MORE,
    OPEN,
    REPORT,
    RETURN,
    FeedRequest,
    News,
)

_EXIT_SECONDS = 1.0
_AFTER_WORKERS_SECONDS = 0.25  # Its workers have until the deadline, and it ends after them.


class ProcessHost(HostKind):
    same_machine = True
    where = "in a host process"

    def start(self) -> "ProcessLink":
        try:
            return ProcessLink()
        except OSError as error:
            raise WorkerError(f"The host process could not be started: {error}") from error


class ProcessLink:
    def __init__(self) -> None:
        self.last_news: News | None = None
        self.borrower = Borrower(self._return_loans)
        self.answered = False  # Until it has, it has delivered nothing and is killed at a close.
        # A URL may turn out to be /dev/stdin. Only the foreground may read a terminal.
        stdin = subprocess.DEVNULL if os.isatty(0) else None
        self._process, self._control, self._lifeline = start_python(
            "asyncpipe.runtime.host.main", stdin
        )
        self._lock = threading.Lock()  # For the control socket.
        self._is_asked = False  # For a report, which has not been read yet.

    def feed(self) -> "ProcessFeed":
        return ProcessFeed(self)

    def send_request(self, request: FeedRequest, fd: int) -> None:
        body = pickle.dumps(request, 5)
        with self._lock:
            wire.send(self._control, OPEN, [body], fd)

    def news(self, timeout: float) -> News | None:
        with self._control_within(timeout) as is_mine, suppress(OSError, EOFError, ValueError):
            if is_mine and (not self._is_asked or self._read_news(0)):  # That answer is stale.
                wire.send(self._control, REPORT, [])
                self._is_asked = True
            return self._read_news(timeout) if is_mine else None
        return None

    def cause_of_death(self, error: HostLostError) -> str:
        try:
            return describe_exit(self._process.wait(_EXIT_SECONDS))
        except subprocess.TimeoutExpired:
            return str(error)
        finally:
            self._free()

    def close(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def join(self, deadline: float) -> None:
        if self._control.fileno() >= 0 and self.answered:
            deadline += _AFTER_WORKERS_SECONDS * (deadline > time.monotonic())
            with suppress(OSError, EOFError), self._control_within(deadline - time.monotonic()):
                while (news := self._read_news(deadline - time.monotonic())) is not None:
                    self.last_news = news
        self._free()

    def _return_loans(self) -> None:
        with self._control_within(0) as is_mine, suppress(OSError):
            if is_mine:  # Or else they go with a feed's next request.
                wire.send(self._control, RETURN, [pickle.dumps(self.borrower.returned())])

    @contextmanager
    def _control_within(self, seconds: float) -> Iterator[bool]:
        """Never waits for good, since a finalizer may run on the thread that has the lock."""
        is_mine = self._lock.acquire(timeout=max(0.0, seconds))
        try:
            yield is_mine
        finally:
            if is_mine:
                self._lock.release()

    def _read_news(self, timeout: float) -> News | None:
        if not wire.wait_for(self._control.fileno(), timeout):
            return None
        news: News = wire.receive(self._control)[0]
        self._is_asked = False
        return news

    def _free(self) -> None:
        if self._process.poll() is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._control_within(_EXIT_SECONDS):
            self._control.close()
        self._lifeline.close()


class ProcessFeed:
    """It has a socket of its own. Only small messages cross it, so the loop can read them."""

    def __init__(self, link: ProcessLink) -> None:
        self._link = link
        self._socket: socket.socket | None = None
        self._segments: dict[int, SharedSegment] = {}
        self._last_loan = 0
        self._closed = False

    def open(self, request: FeedRequest) -> None:
        fds: list[int] = []
        with ExitStack() as theirs:
            self._socket = connect(theirs, fds)
            try:
                self._send(MORE, [])
                self._link.send_request(request, fds[0])
            except OSError as error:
                raise HostLostError(f"could not be reached: {error!r}") from None
            finally:
                if self._closed:
                    self.close()

    async def receive(self) -> tuple[Any, list[Any]]:
        sock, link = self._socket, self._link
        assert sock is not None
        while True:
            if not wire.wait_for(sock.fileno()):
                await anyio.wait_readable(sock)
                sock.setblocking(True)  # uvloop has changed it.
            try:
                header, body, fd = wire.receive(sock)
            except (EOFError, OSError) as error:
                raise HostLostError(f"could not be reached: {error!r}") from None
            if type(header) is not NewSegment:
                break
            try:
                self._segments[header.number] = map_segment(header, fd)
            except OSError as error:
                raise WorkerError(f"A batch could not be received: {error}") from error
        link.answered, self._last_loan = True, header.number
        # Ask for the next one now, so that it is waiting when there is room for it.
        self._send(MORE, link.borrower.returned())
        buffers = link.borrower.borrow(header, self._segments)
        return body or buffers.pop(), buffers

    def drain(self) -> None:
        self._send(DRAIN, None)

    def close(self) -> None:
        self._closed = True
        self._segments.clear()
        if self._socket is not None:
            self._send(CLOSE, (self._last_loan, self._link.borrower.returned()))
            self._socket.close()

    def _send(self, command: str, argument: Any) -> None:
        if self._socket is not None:
            with suppress(OSError):  # A death shows when the next message is read.
                wire.send(self._socket, (command, argument), [])
