"""Keeps a fork of the program from harming its parent's loaders, or crashing on what they left."""

import asyncio
import atexit
import ctypes
import os
import socket
import sys
import threading
import time
import weakref
from functools import cache

from asyncpipe.engine.concurrency import threads

_LONGEST_IMPORT_SECONDS = 10.0

_inherited: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()


def never_collect_in_a_fork(owner: object) -> None:
    """Its tasks' clean-up would flush the parent's files, and take sockets off its loop."""
    _inherited[owner] = None


def _let_imports_end() -> None:
    """A fork would wait for ever to import a module that one of our threads was importing."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name == threads.NAME}
    ours -= {threading.get_ident(), None}
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    deadline = time.monotonic() + _LONGEST_IMPORT_SECONDS
    while ours and time.monotonic() < deadline:
        if not any(getattr(lock(), "owner", None) in ours for lock in list(locks.values())):
            return
        time.sleep(0.002)


def _after_fork() -> None:
    if kept := list(_inherited):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # A global would go at the exit.
        _inherited.clear()
    if "uvloop" in sys.modules:
        _arm()


@cache
def _arm() -> None:
    atexit.register(_restart_libuvs_threads)


def _restart_libuvs_threads() -> None:
    """libuv joins its resolver's threads at exit, and crashes on those of the parent.

    In a fork it starts new ones for the first request, and this one needs no network.
    """
    loop: asyncio.AbstractEventLoop = sys.modules["uvloop"].new_event_loop()
    try:
        numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        loop.run_until_complete(loop.getnameinfo(("127.0.0.1", 0), numeric))
    finally:
        loop.close()


os.register_at_fork(before=_let_imports_end, after_in_child=_after_fork)
