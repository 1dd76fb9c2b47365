"""Progress bars, on stderr or in a notebook."""

import asyncio
import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from asyncpipe.engine.context import Context

_REFRESH_SECONDS = 0.1


class DrawnBytes:
    def __init__(self, label: str) -> None:
        self._bar = bar_class()(desc=label, unit="B", unit_scale=True, mininterval=0)

    def show(self, done: int, total: int) -> None:
        self._bar.total = total
        if done > self._bar.n:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


class BytesBar:
    """A bar of bytes, from the first byte until it is closed or the pass ends.

    With `shown=None`, it is drawn only on a terminal.
    """

    drawn_by: Any = DrawnBytes  # A host has its caller draw it.

    def __init__(self, ctx: Context, label: str, shown: bool | None) -> None:
        self._ctx = ctx
        self._label = label
        self._due = bool(sys.stderr and sys.stderr.isatty()) if shown is None else shown
        self._expected = 0
        self._done = 0
        self._bar: Any = None
        self._stop: Callable[[], None] = lambda: None

    def advance(self, expected: int, done: int) -> None:
        self._expected += expected
        self._done += done
        if self._due:
            self._due = False
            self._stop = self._ctx.spawn(self._show)

    def close(self) -> None:
        self._stop()

    async def _show(self) -> None:
        try:
            await self._ctx.threads.run(bar_class)
            while True:
                self._draw()
                await asyncio.sleep(_REFRESH_SECONDS)
        finally:
            self._draw()  # Also for a download that was over before the first was drawn.
            self._bar.close()

    def _draw(self) -> None:
        if self._bar is None:
            self._bar = self.drawn_by(self._label)
        self._bar.show(self._done, self._expected)


@cache
def bar_class() -> Any:
    """tqdm, without its monitor thread or its lock, which sets multiprocessing's start method."""
    widgets = "ipykernel" in sys.modules and importlib.util.find_spec("ipywidgets")
    tqdm = importlib.import_module("tqdm.auto" if widgets else "tqdm").tqdm

    return type("BytesBar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
