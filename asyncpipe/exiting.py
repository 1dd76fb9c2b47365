"""Ends the loaders that are open at exit, in order with the program's `weakref` finalizers.

A client's finalizer may close its sockets, which crashes a loop that is still reading them. So
loaders end before any finalizer. One with a pass half read ends in that pass's finalizer, since
a younger finalizer may yet read on.
"""

import atexit
import os
import threading
import traceback
import weakref

from asyncpipe.errors import Error
from asyncpipe.lifetime import Lifetime

lifetimes: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()
_begun = _interrupted = False


def end_unread() -> None:
    """At exit, end each loader whose pass no one can read on."""
    global _interrupted
    if not _begun or threading.current_thread() is not threading.main_thread():
        return
    ending = [each for each in lifetimes if each.pid == os.getpid() and not each.being_read]
    for lifetime in ending:
        if not lifetime.resources.closed:
            lifetime.signal()
    for lifetime in ending:
        try:
            lifetime.resources.join(wait=not _interrupted)
        except KeyboardInterrupt:  # Raised, it would skip every finalizer that is left.
            _interrupted = True
            traceback.print_exc()


def _begin() -> None:
    global _begun
    _begun, report = True, threading.excepthook

    def report_unless_closed(args: threading.ExceptHookArgs) -> None:
        """A daemon thread that still reads is told that its pass was closed, which is no news."""
        if not (args.exc_type is Error and threading.current_thread().daemon):
            report(args)

    threading.excepthook = report_unless_closed
    end_unread()


# Finalizers run youngest first, so ours is made just before. They run from an exit handler that
# the first finalizer registers, and handlers too run youngest first.
weakref.finalize(_begin, int).detach()
atexit.register(weakref.finalize, _begin, _begin)
