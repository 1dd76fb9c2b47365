"""Inside a worker: an orderly end, so that what its function wrote is not lost."""

import atexit
import ctypes
import gc
import io
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from asyncpipe.bridge import per_worker
from asyncpipe.bridge.analysis.names import is_user_module

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_DEFINITIONS = (type, FunctionType, ModuleType, int, float, str)  # Finalizers may need these.


@contextmanager
def until_closed(sock: socket.socket) -> Iterator[None]:
    """The block ends quietly when the parent shuts the socket."""
    poll = select.poll()
    poll.register(sock, select.POLLHUP)
    serving = True

    def interrupt(*_: object) -> None:
        """After a close, the fork server sends SIGINT to end a slow call. Ignore any other."""
        if serving and poll.poll(0):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            yield
        finally:
            serving = False


def end(jobs: dict[str, Any]) -> NoReturn:
    """Exit as Python does, but tear down only the user's modules: torch takes half a second."""
    _flush_files()  # First, in case a thread or a handler hangs until we are killed.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush_files()
    per_worker.release()
    jobs.clear()
    gc.collect()
    for name in filter(is_user_module, reversed(list(sys.modules))):
        held = vars(sys.modules[name])
        for key in reversed(list(held)):
            if not (key.startswith("__") or issubclass(type(held[key]), _DEFINITIONS)):
                held[key] = None
    gc.collect()
    _flush_files()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _flush_files() -> None:
    """In a reference cycle, the collector may close a raw file before its buffer is flushed."""
    for each in gc.get_objects():
        if type(each) in _BUFFERED:
            with suppress(Exception):
                each.flush()
    flush_output()
