"""How a worker or a host ends: not on a signal, but with its parent, and with files flushed."""

import atexit
import ctypes
import fcntl
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from asyncpipe.bridge import per_worker
from asyncpipe.bridge.analysis.names import is_user_module
from asyncpipe.bridge.transport import wire

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_DEFINITIONS = (type, FunctionType, ModuleType, int, float, str)  # Finalizers may need these.


def ignore_signals() -> Callable[[], None]:
    """The trainer may want more batches before it saves. Returns a call that spares later forks.

    Unlike SIG_IGN, a handler is not inherited by programs that the user's function starts.
    """
    usual = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGINT, signal.SIGTERM)}

    def spare_forks() -> None:
        for number, handler in usual.items():
            os.register_at_fork(after_in_child=partial(signal.signal, number, handler))

    return spare_forks


def die_with_parent(lifeline: int) -> None:
    """The parent never writes to this socket, so it becomes readable only when the parent dies."""

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
        return
    # The kernel does the killing, so it works even while a function holds the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if wire.wait_for(lifeline):  # It died before we were listening.
        os._exit(1)


def end_process(jobs: dict[str, Any]) -> NoReturn:
    """Exit as Python does, so that what the function wrote is not lost. But tear down only the
    user's modules: torch takes half a second."""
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
