"""Messages on a blocking Unix socket: a small header, a body, and perhaps a file descriptor."""

import os
import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTHS = struct.Struct("!QQ")
_MAX_PARTS = 512  # Below every system's limit on the buffers of one call.
_SMALL = 256 << 10
_MAX_READ = 1 << 30  # macOS refuses a read of 2 GiB.


def send(sock: socket.socket, header: Any, body: Sequence[Any], fd: int | None = None) -> None:
    """Sends the parts without copying, in as few system calls as it can: each releases the GIL."""
    head = pickle.dumps(header)
    parts = [pickle.PickleBuffer(part).raw() for part in body]
    parts.insert(0, memoryview(_LENGTHS.pack(len(head), sum(map(len, parts))) + head))
    fds = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))]
    first = 0
    while first < len(parts):
        sent = sock.sendmsg(parts[first : first + _MAX_PARTS], fds)
        fds = []
        while first < len(parts) and sent >= len(parts[first]):
            sent -= len(parts[first])
            first += 1
        if sent:
            parts[first] = parts[first][sent:]


def receive(sock: socket.socket) -> tuple[Any, bytes, int | None]:
    """The header, the body and the descriptor. Raises `EOFError` if the other side is gone."""
    start, fds, _, _ = socket.recv_fds(sock, _LENGTHS.size, 1)
    try:
        head_size, body_size = _LENGTHS.unpack(start + _read(sock, _LENGTHS.size - len(start)))
        if body_size < _SMALL:  # Saves a system call, at the cost of a small copy.
            both = _read(sock, head_size + body_size)
            head, body = both[:head_size], both[head_size:]
        else:
            head, body = _read(sock, head_size), _read(sock, body_size)
        return pickle.loads(head), body, fds[0] if fds else None
    except BaseException:
        for fd in fds:
            os.close(fd)
        raise


def wait_for(fd: int, seconds: float = 0, event: int = select.POLLIN) -> bool:
    """Whether the event happens in time. Unlike `select.select`, it takes any descriptor."""
    poll = select.poll()
    poll.register(fd, event)
    return bool(poll.poll(1000 * max(0, seconds)))


def _read(sock: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(sock.recv(min(size, _MAX_READ), socket.MSG_WAITALL))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)
