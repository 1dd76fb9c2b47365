"""A light HTTP client for the commonest request: all of a small object, plainly sent.

aiohttp and obstore each cost several times as much CPU for it, which the decoders need. This one
takes over once the full client has seen a run of such replies, and hands all else back to it.
"""

import asyncio
import re
import socket
import ssl
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import aiohappyeyeballs

from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.storage.backends.base import MAX_CONNECTIONS
from asyncpipe.storage.faults import TransientError, error_code, http_error

SMALL_BYTES = 1 << 20
_FIRST_RUN, _LONGEST_RUN = 16, 512
_SPARED_FILES = 256  # For the full client, whose connections stay open for a while, and the user.
_MAX_HEAD_BYTES = 64 << 10
_IDLE_SECONDS = 15.0  # After longer, something on the way may have forgotten the connection.
_NEXT_ADDRESS_SECONDS = 0.25
_REFUSALS_IN_A_ROW = 3  # Fewer may be the fault of their objects, and not of this client.

_STATUS = re.compile(rb"http/1\.1 ([2-5]\d\d)[ \r]")
_FRAMING = re.compile(
    rb"\n(?:content-length:[ \t]*(\d{1,12})[ \t]*\r"
    rb"|content-(?:length|encoding)|transfer-encoding|set-cookie)"
)
_CLOSES = re.compile(rb"\nconnection:[^\r]*close")
_WAITS = re.compile(r"\n(retry-after|ratelimit):[ \t]*([^\r]*)")


class _RawResponse(NamedTuple):
    status: int
    head: bytes
    body: bytes


_UNUSUAL = _RawResponse(0, b"", b"")
_UNANSWERED = _RawResponse(-1, b"", b"")
_BROKEN_OFF = _RawResponse(-2, b"", b"")


class ConnectionPool:
    """The connections of one backend's light clients, which share a limit."""

    def __init__(self) -> None:
        self.most = min(2 * MAX_CONNECTIONS, (machine.open_files() - _SPARED_FILES) // 4)
        self.busy = 0
        self.closed = False
        self.idle: list[deque[_HttpConnection]] = []  # Each client's, oldest first.

    def trim(self) -> None:
        """Close those that are stale, or too many."""
        stale = monotonic() - _IDLE_SECONDS
        excess = self.busy + sum(map(len, self.idle)) - self.most
        for idle in self.idle:
            while idle and (self.closed or excess > 0 or idle[0].last_used < stale):
                idle.popleft().transport.abort()
                excess -= 1

    def close(self) -> None:
        self.closed = True
        self.trim()


class SmallObjectClient:
    """For one scheme, host and port."""

    def __init__(self, threads: Threads, pool: ConnectionPool, url: str) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        self._threads = threads
        self._secure = secure
        self._tls: ssl.SSLContext | None = None
        self._pool = pool
        self._idle: deque[_HttpConnection] = deque()
        pool.idle.append(self._idle)
        self._run, self._run_needed = 0, _FIRST_RUN
        self._proven = self._probing = False
        self._refusals = 0
        self._silent: set[object] = set()  # The addresses that another has overtaken.

    @property
    def ready(self) -> bool:
        """One request goes first, so that a store which this can't read costs only that one."""
        free = self._pool.busy < self._pool.most and (self._proven or not self._probing)
        return free and self._run >= self._run_needed

    def note(self, suits: bool) -> None:
        """The full client has had a reply, which this one could have taken or not."""
        self._run = self._run + 1 if suits else 0

    async def get(self, request: bytes) -> bytes | None:
        """The body, or None if the full client has to ask again."""
        self._pool.busy += 1
        self._probing = True
        try:
            reply = _UNANSWERED
            if (connection := self._idle_connection()) is not None:
                reply = await self._exchange(connection, request)
            if reply is _UNANSWERED:  # A server may drop a kept connection at any time.
                connection = await self._connect()
                reply = await self._exchange(connection, request) if connection else _UNUSUAL
        finally:
            self._pool.busy -= 1
            self._probing = False
        if reply.status == 200:
            self._proven, self._refusals = True, 0
            return reply.body
        if reply.status < 0:
            raise TransientError("the connection closed before the whole reply had come")
        waits = dict(_WAITS.findall(reply.head.decode("latin-1").lower()))
        error = http_error(reply.status, error_code(reply.body.decode("latin-1")), waits)
        if isinstance(error, TransientError):
            raise error
        if not isinstance(error, FileNotFoundError):
            self._refusals += 1
            if reply.status < 400 or self._refusals >= _REFUSALS_IN_A_ROW:
                self._pause()
        return None

    def _pause(self) -> None:
        if self._run >= self._run_needed:
            self._run, self._proven, self._refusals = 0, False, 0
            self._run_needed = min(2 * self._run_needed, _LONGEST_RUN)

    def _idle_connection(self) -> "_HttpConnection | None":
        if self._idle and self._idle[0].last_used < monotonic() - _IDLE_SECONDS:
            self._pool.trim()
        while self._idle:
            if (connection := self._idle.pop()).reusable:
                return connection
        return None

    async def _connect(self) -> "_HttpConnection | None":
        self._pool.trim()
        try:
            if self._secure and self._tls is None:
                self._tls = await self._threads.run(ssl.create_default_context)
            opened = await asyncio.get_running_loop().create_connection(
                _HttpConnection,
                sock=await self._open_socket(),
                ssl=self._tls,
                server_hostname=self._host if self._secure else None,
            )
        except OSError:
            return None
        return opened[1]

    async def _open_socket(self) -> socket.socket:
        """The loop's own way waits minutes for an address that doesn't answer."""
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        found = sorted(found, key=lambda each: each[4] in self._silent)
        connected = await aiohappyeyeballs.start_connection(
            found, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
        )
        addresses = [each[4] for each in found]
        with suppress(OSError, ValueError):  # It has been reset already.
            overtaken = addresses[: addresses.index(connected.getpeername())]
            self._silent = self._silent.intersection(addresses).union(overtaken)
        return connected

    async def _exchange(self, connection: "_HttpConnection", request: bytes) -> _RawResponse:
        try:
            reply = await connection.ask(request)
        except BaseException:
            if connection.part_way:  # It may be slow, which only a read in chunks can tell.
                self._pause()
            connection.transport.abort()
            raise
        if connection.reusable and not self._pool.closed:
            connection.last_used = monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()
        return reply


class _HttpConnection(asyncio.Protocol):
    """Takes only replies with one Content-Length and nothing that changes the body's meaning."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reusable = True
        self.last_used = 0.0
        self._waiter: asyncio.Future[_RawResponse] | None = None
        self._head = b""
        self._status = self._left = 0
        self._parts: list[bytes] = []

    @property
    def part_way(self) -> bool:
        return bool(self._head)

    def ask(self, request: bytes) -> "asyncio.Future[_RawResponse]":
        self._waiter = waiter = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self._give_up(_UNANSWERED)
        else:
            self.transport.write(request)
        return waiter

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._give_up(_BROKEN_OFF if self._head else _UNANSWERED)

    def data_received(self, data: bytes) -> None:
        if self._waiter is None:
            return self._give_up(_UNUSUAL)
        if not self._status:
            data = self._head + data
            if (end := data.find(b"\r\n\r\n") + 4) < 4:
                self._head = data
                odd = len(data) > _MAX_HEAD_BYTES or b"\n\n" in data
                return self._give_up(_UNUSUAL) if odd else None
            self._head, data = data[:end], data[end:]
            if not self._read_head(self._head.lower()):
                return self._give_up(_UNUSUAL)
        self._parts.append(data)
        self._left -= len(data)
        if self._left < 0:
            return self._give_up(_UNUSUAL)
        if self._left == 0:
            self._answer(_RawResponse(self._status, self._head, b"".join(self._parts)))
        return None

    def _read_head(self, head: bytes) -> bool:
        status, lengths = _STATUS.match(head), _FRAMING.findall(head)
        if status is None:
            return False
        if len(lengths) != 1 or not lengths[0] or int(lengths[0]) > SMALL_BYTES:
            if status[1] != b"200":  # A refusal's body is of no use, however it is sent.
                self._give_up(_RawResponse(int(status[1]), self._head, b""))
            return False
        self._status, self._left = int(status[1]), int(lengths[0])
        self.reusable = not _CLOSES.search(head)
        return True

    def _give_up(self, reply: _RawResponse) -> None:
        self.reusable = False
        self.transport.abort()
        self._answer(reply)

    def _answer(self, reply: _RawResponse) -> None:
        waiter, self._waiter, self._head, self._status = self._waiter, None, b"", 0
        self._parts.clear()
        if waiter is not None and not waiter.done():
            waiter.set_result(reply)
