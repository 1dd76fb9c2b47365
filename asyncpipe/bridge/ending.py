"""Inside a worker: an orderly end, so that what its function wrote is not lost."""

import atexit
import gc
import io
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncpipe.bridge import per_worker

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@contextmanager
def until_closed(sock: socket.socket) -> Iterator[None]:
    """Left when the parent shuts the socket. Python's own exit does the rest."""
    poll = select.poll()
    poll.register(sock, select.POLLHUP)
    serving = True

    def interrupt(*_: object) -> None:
        """The template's word that a call is taking too long. Any other SIGINT is ignored."""
        if serving and poll.poll(0):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    atexit.register(_release)  # Before the user's handlers, so it runs after them.
    try:
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            try:
                yield
            finally:
                serving = False
    finally:
        _flush_files()  # Now, in case a thread or a handler holds up the exit.


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _release() -> None:
    _flush_files()
    per_worker.release()
    gc.collect()
    flush_output()


def _flush_files() -> None:
    """The collector may close a file in a cycle before its buffer is written."""
    for each in gc.get_objects():
        if type(each) in _BUFFERED:
            with suppress(Exception):
                each.flush()
    flush_output()
