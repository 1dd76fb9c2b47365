"""Hedging: a slow request is sent again, and whichever answers first is used."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Generic, TypeVar

from asyncpipe.engine.context import Context

T = TypeVar("T")

_REQUESTS_PER_HEDGE = 20
_MAX_SAVED_HEDGES = 50
_MIN_DELAY = 0.02
# A hedge can be slow too, and in a long run those cases are what delays an ordered read.
_MOST_HEDGES = 2
_MIN_TIME_FOR_A_HEDGE = 0.1
_SAMPLES = 256
_SAMPLES_PER_UPDATE = 16

# Lets a backend refuse to send a hedge to a rate-limited site.
is_hedge: ContextVar[bool] = ContextVar("asyncpipe_hedge", default=False)


class Hedger:
    """Tracks one store's latency, and a budget that allows one hedge for every 20 requests."""

    def __init__(self) -> None:
        self.delay: float | None = None
        self._latencies: deque[float] = deque(maxlen=_SAMPLES)
        self._answered = 0
        self._credit = 0

    def earn(self) -> None:
        self._credit = min(self._credit + 1, _MAX_SAVED_HEDGES * _REQUESTS_PER_HEDGE)

    def spend(self) -> bool:
        if self._credit < _REQUESTS_PER_HEDGE:
            return False
        self._credit -= _REQUESTS_PER_HEDGE
        return True

    def learn(self, latency: float) -> None:
        self._latencies.append(latency)
        self._answered += 1
        if self._answered % _SAMPLES_PER_UPDATE == 0:
            # The 80th percentile. With many slow requests, a higher one would be a slow one itself.
            usual = sorted(self._latencies)[len(self._latencies) * 4 // 5]
            self.delay = max(_MIN_DELAY, 2 * usual)


@dataclass(repr=False)
class Race(Generic[T]):
    """A request and its hedges. A hedge that wins makes `limit` expire, cancelling the request.

    The request runs in its caller's task, so one that is on time costs only a timer.
    """

    ctx: Context
    hedger: Hedger
    delay: float | None  # None takes the hedger's.
    request: Callable[[], Awaitable[T]]
    limit: asyncio.Timeout
    won: list[T] = field(default_factory=list)
    _cancel_hedges: tuple[Callable[[], None], ...] = ()

    async def first(self, late_after: float, on_late: Callable[[], None]) -> T:
        """Makes the request. Calls `on_late` when a hedge is due, or after `late_after` seconds."""
        self._on_late = on_late
        self._started = monotonic()
        self.hedger.earn()
        self._check_in(min(self.delay or self.hedger.delay or _MIN_DELAY, late_after))
        try:
            result = await self.request()
        finally:
            self._timer.cancel()
            for cancel in self._cancel_hedges:
                cancel()
        self.hedger.learn(monotonic() - self._started)
        return result

    def _check_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        self._on_late()
        elapsed = monotonic() - self._started
        delay = self.delay or self.hedger.delay
        if delay is not None and elapsed > 0.9 * delay and self.hedger.spend():
            self._cancel_hedges += (self.ctx.spawn(self._hedge),)
            if len(self._cancel_hedges) < _MOST_HEDGES:
                self._check_in(max(_MIN_TIME_FOR_A_HEDGE, elapsed))
        else:
            early = delay is not None and elapsed < 0.9 * delay
            self._check_in((delay or 0) - elapsed if early else max(_MIN_DELAY, elapsed / 2))

    async def _hedge(self) -> None:
        is_hedge.set(True)
        # The first request may still succeed, and reports its own failure.
        with suppress(Exception):
            self.won.append(await self.request())
            self.limit.reschedule(0)
        self._timer.cancel()  # A store that is failing gets no more hedges.
