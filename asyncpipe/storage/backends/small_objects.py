"""A minimal HTTP client for the commonest requests: a GET of a small object, or a small range.

aiohttp and obstore each spend several times as much CPU on that. This client takes over once the
full one has had a streak of such replies, and leaves any other reply to the full one.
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
from asyncpipe.storage.backends.base import MAX_CONNECTIONS, SMALL_BYTES, Info
from asyncpipe.storage.faults import TransientError, error_code, http_error

_FIRST_STREAK, _LONGEST_STREAK = 16, 512
_RESERVED_FILES = 256  # Descriptors left for the full client's idle connections, and the user.
_MAX_HEAD_BYTES = 64 << 10
_IDLE_SECONDS = 15.0  # After that, a NAT or a firewall may have dropped the connection.
_NEXT_ADDRESS_SECONDS = 0.25
_REFUSALS_IN_A_ROW = 3  # Fewer may be due to the objects, rather than to this client.

_STATUS = re.compile(rb"http/1\.1 ([2-5]\d\d)[ \r]")
_FRAMING = re.compile(
    rb"\n(?:content-length:[ \t]*(\d{1,12})[ \t]*\r"
    rb"|content-(?:length|encoding)|transfer-encoding|set-cookie)"
)
_CLOSES = re.compile(rb"\nconnection:[^\r]*close")
# Only the full client keeps to a rate limit, so a reply that announces one does not match.
_ABOUT_RANGE = re.compile(rb"\n(content-range|etag|ratelimit):[ \t]*([^\r]*)", re.IGNORECASE)
_WAITS = re.compile(r"\n(retry-after|ratelimit):[ \t]*([^\r]*)")


class _RawResponse(NamedTuple):
    status: int
    head: bytes
    body: bytes


_UNSUPPORTED = _RawResponse(0, b"", b"")
_UNANSWERED = _RawResponse(-1, b"", b"")
_BROKEN_OFF = _RawResponse(-2, b"", b"")


class ConnectionPool:
    """The connections of one backend's small-object clients, which share a limit."""

    def __init__(self) -> None:
        self.limit = min(2 * MAX_CONNECTIONS, (machine.open_files() - _RESERVED_FILES) // 4)
        self.busy = 0
        self.closed = False
        self.idle: list[deque[_HttpConnection]] = []  # Each client's, oldest first.
        self._tls: ssl.SSLContext | None = None
        self._loading = asyncio.Lock()

    async def tls(self, threads: Threads) -> ssl.SSLContext:
        async with self._loading:  # Loading certificates is slow, and hundreds may connect at once.
            self._tls = self._tls or await threads.run(ssl.create_default_context)
        return self._tls

    def trim(self) -> None:
        """Closes idle connections that are stale or over the limit."""
        stale = monotonic() - _IDLE_SECONDS
        excess = self.busy + sum(map(len, self.idle)) - self.limit
        for idle in self.idle:
            while idle and (self.closed or excess > 0 or idle[0].last_used < stale):
                idle.popleft().transport.abort()
                excess -= 1

    def close(self) -> None:
        self.closed = True
        self.trim()


class SmallObjectClient:
    """For one scheme, host and port."""

    _pauses_if_cut_short = True

    def __init__(self, threads: Threads, pool: ConnectionPool, url: str) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        self._threads = threads
        self._secure = secure
        self._pool = pool
        self._idle: deque[_HttpConnection] = deque()
        pool.idle.append(self._idle)
        self._streak, self._streak_needed = 0, _FIRST_STREAK
        self._proven = self._probing = False  # Whether a request has succeeded, or is under way.
        self._refusals = 0
        self._slow_addresses: set[object] = set()  # Those that lost a race to connect.

    @property
    def ready(self) -> bool:
        """Allows one request until one succeeds, so an unsuitable store wastes only that one."""
        free = self._pool.busy < self._pool.limit and (self._proven or not self._probing)
        return free and self._streak >= self._streak_needed

    def record(self, suits: bool) -> None:
        """Counts a reply to the full client. `suits` says that this one could have read it."""
        self._streak = self._streak + 1 if suits else 0

    async def get(self, request: bytes) -> bytes | None:
        """The body, or None if the full client has to ask again."""
        reply = await self._ask(request)
        return self._settle(reply, reply.status == 200)

    async def _ask(self, request: bytes) -> _RawResponse:
        self._pool.busy += 1
        self._probing = True
        try:
            reply = _UNANSWERED
            if (connection := self._idle_connection()) is not None:
                reply = await self._exchange(connection, request)
            if reply is _UNANSWERED:  # A server may drop a kept connection at any time.
                connection = await self._connect()
                reply = await self._exchange(connection, request) if connection else _UNSUPPORTED
        finally:
            self._pool.busy -= 1
            self._probing = False
        return reply

    def _settle(self, reply: _RawResponse, is_right: bool) -> bytes | None:
        if is_right:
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
        if self._streak >= self._streak_needed:
            self._streak, self._proven, self._refusals = 0, False, 0
            self._streak_needed = min(max(2 * self._streak_needed, _FIRST_STREAK), _LONGEST_STREAK)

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
            tls = await self._pool.tls(self._threads) if self._secure else None
            opened = await asyncio.get_running_loop().create_connection(
                _HttpConnection,
                sock=await self._open_socket(),
                ssl=tls,
                server_hostname=self._host if self._secure else None,
            )
        except OSError:
            return None
        return opened[1]

    async def _open_socket(self) -> socket.socket:
        """Races the host's addresses. The loop by itself would wait minutes for a silent one."""
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        found = sorted(found, key=lambda each: each[4] in self._slow_addresses)
        connected = await aiohappyeyeballs.start_connection(
            found, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
        )
        addresses = [each[4] for each in found]
        with suppress(OSError, ValueError):  # It has been reset already.
            overtaken = addresses[: addresses.index(connected.getpeername())]
            self._slow_addresses = self._slow_addresses.intersection(addresses).union(overtaken)
        return connected

    async def _exchange(self, connection: "_HttpConnection", request: bytes) -> _RawResponse:
        try:
            reply = await connection.ask(request)
        except BaseException:
            # It may just be slow, which only the full client can tell.
            if connection.head and self._pauses_if_cut_short:
                self._pause()
            connection.transport.abort()
            raise
        if connection.reusable and not self._pool.closed:
            connection.last_used = monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()
        return reply


class SmallRangeClient(SmallObjectClient):
    """For ranges, with a streak of its own: a site may suit one kind of read and not the other."""

    _pauses_if_cut_short = False  # Hedges do that all the time. `Stream` deals with a stall.

    def __init__(self, threads: Threads, pool: ConnectionPool, url: str) -> None:
        super().__init__(threads, pool, url)
        # An epoch starts with hundreds of reads at once, which would each open a connection of the
        # full client during a streak or a probe. So those are needed only after a bad reply.
        self._streak_needed, self._proven = 1, True

    async def get_range(self, request: bytes, start: int, end: int, known: Info) -> bytes | None:
        """Like `get`, for a reply that must be exactly this range of this version."""
        reply = await self._ask(request)
        found = sorted([(name.lower(), value) for name, value in _ABOUT_RANGE.findall(reply.head)])
        expected = [
            (b"content-range", f"bytes {start}-{end - 1}/{known.size}".encode()),
            (b"etag", known.version.encode(errors="surrogateescape")),
        ]
        is_part = reply.status == 206 and len(reply.body) == end - start
        return self._settle(reply, is_part and found == expected)


class _HttpConnection(asyncio.Protocol):
    """Accepts only replies with one Content-Length, and no encoding or cookie."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reusable = True
        self.last_used = 0.0
        self._waiter: asyncio.Future[_RawResponse] | None = None
        self.head = b""  # Of the reply that is arriving.
        self._status = self._left = 0
        self._parts: list[bytes] = []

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
        self._give_up(_BROKEN_OFF if self.head else _UNANSWERED)

    def data_received(self, data: bytes) -> None:
        if self._waiter is None:
            return self._give_up(_UNSUPPORTED)
        if not self._status:
            data = self.head + data
            if (end := data.find(b"\r\n\r\n") + 4) < 4:
                self.head = data
                odd = len(data) > _MAX_HEAD_BYTES or b"\n\n" in data
                return self._give_up(_UNSUPPORTED) if odd else None
            self.head, data = data[:end], data[end:]
            if not self._read_head(self.head.lower()):
                return self._give_up(_UNSUPPORTED)
        self._parts.append(data)
        self._left -= len(data)
        if self._left < 0:
            return self._give_up(_UNSUPPORTED)
        if self._left == 0:
            self._answer(_RawResponse(self._status, self.head, b"".join(self._parts)))
        return None

    def _read_head(self, head: bytes) -> bool:
        status, lengths = _STATUS.match(head), _FRAMING.findall(head)
        if status is None:
            return False
        if len(lengths) != 1 or not lengths[0] or int(lengths[0]) > SMALL_BYTES:
            if status[1] != b"200":  # An error's status is enough, so its body is not needed.
                self._give_up(_RawResponse(int(status[1]), self.head, b""))
            return False
        self._status, self._left = int(status[1]), int(lengths[0])
        self.reusable = not _CLOSES.search(head)
        return True

    def _give_up(self, reply: _RawResponse) -> None:
        self.reusable = False
        self.transport.abort()
        self._answer(reply)

    def _answer(self, reply: _RawResponse) -> None:
        waiter, self._waiter, self.head, self._status = self._waiter, None, b"", 0
        self._parts.clear()
        if waiter is not None and not waiter.done():
            waiter.set_result(reply)
