"""The one retry policy, which every request to every store goes through."""

import asyncio
import copy
import errno
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from random import SystemRandom
from time import monotonic
from typing import TypeVar

from asyncpipe.engine.concurrency.countdown import Countdown
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import logger
from asyncpipe.engine.outages import StoreFault, WatchedRead, host_of
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import Error, StorageError
from asyncpipe.storage import backends, faults
from asyncpipe.storage.backends.base import Backend
from asyncpipe.storage.backends.hedging import Race
from asyncpipe.storage.file import Storage
from asyncpipe.storage.secrets import as_cause, explain
from asyncpipe.storage.urls import redact

T = TypeVar("T")

_FIRST_BACKOFF = 0.1
_MAX_BACKOFF = 8.0
_MAX_RETRY_AFTER = 300.0
_FIRST_TIMEOUT = 10.0
_MAX_TIMEOUT = 60.0
_MAX_WHOLE_CALL_TIMEOUT = 600.0
_PROBE_RETRIES = 1
_FAILURES_TO_WARN = 6
_WAIT_TO_WARN = 10.0
_SECONDS_BETWEEN_WARNINGS = 60.0

_jitter = SystemRandom()  # Differs between ranks, and leaves the global generator alone.


def with_retries(storage: Storage, retries: int) -> Storage:
    storage = copy.copy(storage)
    storage.retries = retries
    return storage


@dataclass(repr=False)
class Tries:
    """Counts the failures of one operation. Its caller resets `failures` when it makes progress."""

    ctx: Context
    stats: StageCounters
    storage: Storage
    url: str
    action: str = "read"
    visit: WatchedRead | None = None
    failures: int = 0

    async def until_done(
        self, request: Callable[[Backend], Awaitable[T]], hedged: bool = False
    ) -> T:
        while True:
            try:
                return await self.once(request, hedged)
            except Exception as error:
                await self.back_off(error)

    async def once(
        self,
        request: Callable[[Backend], Awaitable[T]],
        hedged: bool = False,
        discard: Callable[[T], object] = lambda _: None,
        backend: Backend | None = None,
    ) -> T:
        """One try at `request(backend)`. If it is hedged, unused results go to `discard`."""
        backend = backend or await backends.connect(self.ctx.outermost, self.url, self.storage)
        self._backend = (backend.for_retries or backend) if self.failures else backend
        call = partial(request, self._backend)
        hedge = self.storage.hedge
        # A store that is failing gets no extra requests.
        if not hedged or not hedge or self.failures or backend.hedger is None:
            return self._report_success(await self.follow_up(call))
        stall = _StallTimeout(self._timeout(backend))
        race = Race(self.ctx, backend.hedger, None if hedge is True else hedge, call, stall.limit)
        try:
            # The race's timer starts the stall timeout, so a prompt request sets only one timer.
            first = race.first(stall.tick_seconds, stall.start)
            return self._report_success(await stall.watch(first, started=False))
        except faults.TransientError:
            if race.won:
                return self._report_success(race.won.pop())
            raise
        finally:
            for unused in race.won:
                discard(unused)

    async def follow_up(self, call: Callable[[], Awaitable[T]]) -> T:
        """Makes a call on the last request's backend, such as for a chunk, under the timeout."""
        stall = _StallTimeout(self._timeout(self._backend))
        if self._backend.call_limit is None:
            return await stall.watch(call())
        async with self._backend.call_limit:
            return await stall.watch(call())

    async def back_off(self, error: Exception) -> None:
        """Waits before the next try. Raises if the failure is permanent or the tries are used."""
        if isinstance(error, Error):
            raise error
        is_free = isinstance(error, faults.TransientError) and not error.uses_a_try
        if not (is_free and self.storage.retries):
            self.failures += 1
        asked = faults.wait_before_retry(error)
        if asked is None or self.failures > self.storage.retries:
            count = f" after {self.failures} {'try' if self.failures == 1 else 'tries'}"
            failure = StorageError(self._describe(error, "" if asked is None else count))
            failure._fault = await self._diagnose(error, refused=asked is None)
            try:
                raise failure from as_cause(error, self.url, self.storage)
            finally:
                del failure, error  # Its traceback refers to this frame.
        if self.failures == _FAILURES_TO_WARN or asked >= _WAIT_TO_WARN:
            self._warn(error, min(asked, _MAX_RETRY_AFTER))
        self.stats.retries += 1
        backoff = min(_MAX_BACKOFF, _FIRST_BACKOFF * 2 ** min(max(0, self.failures - 1), 20))
        await asyncio.sleep(min(asked, _MAX_RETRY_AFTER) + backoff * _jitter.uniform(0.5, 1.0))

    def _report_success(self, result: T) -> T:
        if self.visit is not None:
            self.visit.served()
        return result

    async def _diagnose(self, error: Exception, refused: bool) -> StoreFault | None:
        host = host_of(self.url)
        if refused and (host is None or faults.is_object_error(error)):
            return None
        if self.visit is None:
            return StoreFault(host or "the file system")
        return await self.visit.fault(self._probe)

    async def _probe(self, url: str) -> bool:
        """Whether the store is up: it serves this other object, or says that it is missing."""

        async def first_byte(backend: Backend) -> None:
            with closing(await backend.get(url, 0, 1, None)) as body:
                await body.read()

        storage = with_retries(self.storage, min(self.storage.retries, _PROBE_RETRIES))
        try:
            await Tries(self.ctx, StageCounters(), storage, url).until_done(first_byte)
        except StorageError as error:
            return error._fault is None
        return True

    def _timeout(self, backend: Backend) -> float | None:
        """The default starts short and doubles, so that a slow store succeeds on a later try."""
        if not backend.timed:
            return None
        most = _MAX_WHOLE_CALL_TIMEOUT if backend.hides_progress else _MAX_TIMEOUT
        return self.storage.timeout or min(most, _FIRST_TIMEOUT * 2.0 ** min(self.failures, 10))

    def _describe(self, error: Exception, count: str) -> str:
        reason = explain(error, self.url, self.storage)
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            reason += ". Raise the limit with `ulimit -n`, or lower concurrency= or interleave="
        return f"Could not {self.action} {redact(self.url)}{count}: {reason}"

    def _warn(self, error: Exception, wait: float) -> None:
        if self.ctx.memo.first_time(f"retrying {monotonic() // _SECONDS_BETWEEN_WARNINGS}"):
            count = f" in {self.failures} tries" if self.failures > 1 else ""
            pause = f" in {wait:.0f} s, as the store asks" if wait >= _WAIT_TO_WARN else ""
            logger.warning("Still trying%s. %s", pause, self._describe(error, count))


class _StallTimeout(Countdown):
    def error(self) -> Exception:
        return faults.StalledError(f"it timed out, with nothing received for {self.seconds:g} s")
