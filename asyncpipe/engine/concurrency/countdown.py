"""A timeout that counts timer ticks, so that a blocked event loop uses up only one tick."""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_TICKS = 8


class Countdown:
    def __init__(self, seconds: float | None) -> None:
        self.limit = asyncio.timeout(None)
        self.seconds = seconds
        self.tick_seconds = math.inf if seconds is None else seconds / _TICKS
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            self._tick(_TICKS)

    def error(self) -> Exception:
        return TimeoutError(f"the call took over {self.seconds:g} s")

    async def watch(self, call: Awaitable[T], started: bool = True) -> T:
        try:
            async with self.limit:
                if started:
                    self._tick(_TICKS)
                return await call
        except TimeoutError:
            if not self.limit.expired():  # The call raised a TimeoutError of its own.
                raise
            raise self.error() from None
        finally:
            if self._timer is not None:
                self._timer.cancel()

    def _tick(self, left: int) -> None:
        if self.seconds is not None and not self.limit.expired():
            if left:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(self.tick_seconds, self._tick, left - 1)
            else:
                self.limit.reschedule(0)
