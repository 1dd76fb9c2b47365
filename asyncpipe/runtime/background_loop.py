"""An event loop on a thread of its own, for callers that have none or must not use theirs."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

# uvloop imports this module lazily, which fails if the main thread has ended by then.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


class BackgroundLoop:
    """Each loader has its own, so a slow inline function in one does not delay the others.

    anyio's portal would wait for its thread on closing, which a finalizer must not do.
    """

    def __init__(self, before_end: Callable[[], Awaitable[None]] | None = None) -> None:
        import uvloop

        self._loop = uvloop.new_event_loop()
        self._before_end = before_end
        self._closing = asyncio.Event()
        running = threading.Event()
        self._thread = threading.Thread(
            target=self._serve, args=(running,), name="asyncpipe", daemon=True
        )
        self.threads = [self._thread]
        self._thread.start()
        running.wait()

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        self._loop.call_soon_threadsafe(fn, *args)

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        coroutine = asyncio.wait_for(awaitable, None)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        # Queued on the loop, so that every earlier `call` still runs first.
        with suppress(RuntimeError):  # Closed already.
            self.call(self._closing.set)

    def join(self, deadline: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, running: threading.Event) -> None:
        async def main() -> None:
            running.set()
            await self._closing.wait()
            if self._before_end is not None:
                await self._before_end()

        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        try:
            runner.run(main())
        finally:
            try:
                runner.close()
            except RuntimeError:
                # At exit, Python 3.12.0 to 3.12.2 refuse the thread that ends the loop's executor.
                if threading.main_thread().is_alive():
                    raise


def run(awaitable: Awaitable[T]) -> T:
    """Wait for `awaitable` from sync code, also where a loop is running, as in a notebook."""
    if not isinstance(awaitable, Awaitable):
        raise TypeError(f"run() takes an awaitable, such as pipe.to_list(), not {awaitable!r}.")
    loop = BackgroundLoop()
    try:
        return loop.wait_for(awaitable)
    finally:
        loop.close()
        loop.join(time.monotonic() + 1.0)
