"""Inside the fork server, which imports what workers need once and then forks them.

It runs none of the user's code, so workers share none of the user's files, threads or locks.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from asyncpipe.bridge.transport import wire

FORK, EXIT_CODE = "fork", "exit code"
# Seconds after a close, for a worker that has not ended by then.
_INTERRUPT_AFTER, _KILL_AFTER = 0.7, 1.6


def fork_on_request(control: int, lifeline: int) -> list[int]:
    """Returns only in a fork, with the descriptors that were sent for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it stayed ignored, exit codes would be lost.
    children: set[int] = set()
    fds: list[int] = []
    with suppress(EOFError, ConnectionError), socket.socket(fileno=control) as sock:
        _preload(wire.receive(sock)[0])
        while True:
            (request, number), _, fd = wire.receive(sock)
            if request == EXIT_CODE:
                wire.send(sock, _exit_code(number, children), [])
                continue
            fds.append(-1 if fd is None else fd)
            if len(fds) == number:
                if (pid := _fork(children)) == 0:
                    os.close(lifeline)
                    return fds
                while fds:
                    os.close(fds.pop())
                wire.send(sock, pid, [])
    _end_workers(children)
    os._exit(0)


def _preload(modules: list[str]) -> None:
    for module in modules if sys.platform == "linux" else ():  # Unsafe to fork on macOS.
        with suppress(Exception):  # The worker's own import will fail too, and report it.
            importlib.import_module(module)
    gc.freeze()  # Or each worker's collector would copy the pages that they share.


def _end_workers(children: set[int]) -> None:
    """Wait for the workers, interrupt and then kill the slow ones, and kill what they started."""
    closed = time.monotonic()
    for seconds, number in (_INTERRUPT_AFTER, signal.SIGINT), (_KILL_AFTER, signal.SIGKILL):
        while children and time.monotonic() < closed + seconds:
            time.sleep(0.002)
            for child in list(children):
                if _exit_code(child, children) is not None:
                    _kill_group(child)
        for child in children:
            os.kill(child, number)
    for child in children:
        _kill_group(child)
        os.waitpid(child, 0)


def _kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _fork(children: set[int]) -> int | OSError:
    try:
        pid = os.fork()
    except OSError as error:
        return error
    with suppress(OSError):  # Parent and child both do this, since either may run first.
        os.setpgid(pid, pid)
    children.add(pid)
    return pid


def _exit_code(pid: int, children: set[int]) -> int | None:
    """Workers are reaped only on request, so no pid is reused while the parent may signal it."""
    ended, status = os.waitpid(pid, os.WNOHANG) if pid in children else (0, 0)
    children.discard(ended)
    return os.waitstatus_to_exitcode(status) if ended else None
