"""Inside the template: a process that imports what workers need once, and forks them.

It runs none of the user's code, so its forks share no open file, thread or lock of theirs.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from asyncpipe.bridge import wire

FORK, EXIT_CODE = "fork", "exit code"
# Seconds after a close, for a worker that has not ended by then.
_INTERRUPT_AFTER, _KILL_AFTER = 0.7, 1.6


def fork_on_request(control: int, lifeline: int, preload: list[str]) -> list[int]:
    """Returns only in a fork, with the descriptors that were sent for it."""
    for module in preload if sys.platform == "linux" else ():  # macOS's libraries may not fork.
        with suppress(Exception):  # The worker will meet it again, and say so.
            importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, exit codes would be lost.
    gc.freeze()  # Or each worker's collector would copy the pages that they share.
    children: set[int] = set()
    fds: list[int] = []
    with suppress(EOFError, ConnectionError), socket.socket(fileno=control) as sock:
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
    _see_out(children)
    os._exit(0)


def _see_out(children: set[int]) -> None:
    """Wait for the workers to end by themselves, and kill whatever they have started."""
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
    with suppress(OSError):  # By both, so that it holds whichever runs first.
        os.setpgid(pid, pid)
    children.add(pid)
    return pid


def _exit_code(pid: int, children: set[int]) -> int | None:
    """A child is reaped only here, so its number can't pass to another while the parent uses it."""
    ended, status = os.waitpid(pid, os.WNOHANG) if pid in children else (0, 0)
    children.discard(ended)
    return os.waitstatus_to_exitcode(status) if ended else None
