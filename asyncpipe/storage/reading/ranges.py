"""Reads a large object in order, over several connections when one is too slow.

A read begins as one direct request, which is all that a small object, a slow consumer or a server
without ranges ever costs. Parts are fetched in parallel once the consumer has had to wait.
"""

import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import TypeAlias

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.items import Items
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import PART_BYTES, Chunks
from asyncpipe.storage.reading.signed_links import StandbyRequest
from asyncpipe.storage.reading.transfer import RangeIgnoredError, Transfer, VersionedObject
from asyncpipe.storage.urls import is_http

# Waits until that many bytes fit in memory. Calls the function first, if it has to wait.
Claim: TypeAlias = Callable[[int, Callable[[], None]], Awaitable[None]]

_MAX_PARTS_PER_STAGE = 16
_FIRST_WINDOW = 4
_WAITING_SHARE = 0.25


@dataclass
class _PartInFlight:
    at: int  # The offset of its next chunk.
    end: int
    transfer: Transfer
    chunks: Queue[bytes]
    cancel: Callable[[], None]


class ParallelRead:
    def __init__(
        self, obj: VersionedObject, start: int, end: int | None, eager: bool, failures: int
    ) -> None:
        self._obj = obj
        self._position = start
        self._direct = Transfer(obj, start, end, failures=failures)
        self._standby: StandbyRequest | None = None  # Owns `_direct` while parts are being read.
        self._parts: deque[_PartInFlight] = deque()
        budget = obj.ctx.input_budget
        is_tight = budget is not None and budget.mix_budget.reads_in_pieces
        self._max_parts = 1 if is_tight else obj.file.storage.ranges
        self._window = self._max_parts if eager else 0
        self._measured_from = start, perf_counter()
        self._waited = 0.0

    async def chunks(self, claim: Claim | None = None) -> Chunks:
        direct, pacer = self._direct, self._obj.ctx.pacer  # A standby has the same `end`.
        try:
            chunk = await direct.read()
            if claim is not None and direct.end is not None:
                await claim(direct.end - self._position, direct.close)
            self._waited = perf_counter() - self._measured_from[1]
            while chunk:
                self._position += len(chunk)
                if self._position == direct.end:
                    self._take_direct().close()
                    yield chunk
                    return
                self._adapt()
                self._top_up()
                yield chunk
                if pacer.due():
                    await pacer.pause()
                asked = perf_counter()
                chunk = await self._next()
                self._waited += perf_counter() - asked
        finally:
            self._take_direct().close()
            self._drop(len(self._parts))

    async def _next(self) -> bytes:
        # The link has expired. Return to the standby request now, before the server drops it.
        refused = self._standby is not None and self._standby.refused.is_set()
        if refused and self._parts and self._parts[-1].end != self._direct.end:
            self._stop_splitting()
        while self._parts and self._parts[0].at <= self._position:
            part = self._parts[0]
            if not part.chunks.ready():
                if self._standby or not self._direct.is_open:
                    await part.chunks.wait()
                elif part.end > self._position:
                    break  # Keep reading the direct request until this part has data.
                else:
                    self._drop(1)
                    if part.transfer.is_failing:
                        self._stop_splitting()  # The server may allow a client only one connection.
                    continue
            try:
                item = part.chunks.pop()
            except (RangeIgnoredError, StorageError) as error:
                # A link may be good for one request only, or have expired since the first.
                is_open = self._standby or self._direct.is_open
                if self._obj.replaced or (type(error) is StorageError and not is_open):
                    raise
                self._stop_splitting()
                break
            self._hand_over()  # A part has delivered, so the parts do work.
            if item is None:
                self._drop(1)
                self._top_up()
                continue
            at, part.at = part.at, part.at + len(item[0])
            if part.at > self._position:
                return item[0][self._position - at :]
        self._take_direct().position = self._position
        return await self._direct.read()

    def _hand_over(self) -> None:
        """The parts have taken over, so close the first request or keep it on standby."""
        if not is_http(self._obj.file.url):  # Other stores' clients sign each request anew.
            self._direct.close()
        elif self._standby is None and self._direct.is_open:
            self._standby = StandbyRequest(self._obj, self._direct, lambda: self._position)

    def _take_direct(self) -> Transfer:
        if self._standby is not None:
            self._direct, self._standby = self._standby.take(), None
        return self._direct

    def _stop_splitting(self) -> None:
        self._max_parts = 1
        self._drop(len(self._parts))

    def _adapt(self) -> None:
        """After each 4 MiB, doubles the parts in flight if the consumer waited, or drops one."""
        start, started = self._measured_from
        if self._position - start >= PART_BYTES:
            now = perf_counter()
            if self._waited > _WAITING_SHARE * (now - started):
                self._window = min(self._max_parts, max(_FIRST_WINDOW, 2 * self._window))
            elif self._window > _FIRST_WINDOW:
                self._window -= 1
            self._measured_from, self._waited = (self._position, now), 0.0

    def _top_up(self) -> None:
        end = self._direct.end
        if end is None or self._max_parts == 1 or not self._direct.splittable:
            return
        # The direct request reads one more part's worth, while the parts get started.
        start = self._parts[-1].end if self._parts else self._position + PART_BYTES
        if not self._parts and end - start < PART_BYTES:
            return
        window = self._window - (not self._parts or self._parts[0].at > self._position)
        fitting = self._obj.ctx.stage_memory // 2 // PART_BYTES
        most = min(fitting, max(_MAX_PARTS_PER_STAGE, self._max_parts))
        while start < end and len(self._parts) < window and len(self._held) < most:
            stop = min(end, start + PART_BYTES)
            self._held.add(transfer := Transfer(self._obj, start, stop, must_seek=True))
            chunks: Queue[bytes] = Queue(sys.maxsize, sys.maxsize, StageCounters())
            cancel = self._obj.ctx.spawn(_fill, chunks, transfer)
            self._parts.append(_PartInFlight(start, stop, transfer, chunks, cancel))
            start = stop

    def _drop(self, count: int) -> None:
        for _ in range(count):
            (part := self._parts.popleft()).cancel()
            self._held.remove(part.transfer)

    @cached_property
    def _held(self) -> set[Transfer]:
        """The parts of all this stage's reads. A read that may add none goes on without them."""
        return self._obj.ctx.once(("parts", id(self._obj.stats)), set)


async def _fill(queue: Queue[bytes], transfer: Transfer) -> None:
    async def chunks() -> Items[bytes]:
        with closing(transfer):
            while chunk := await transfer.read():
                yield chunk, None, ()

    await queue.fill_and_end(chunks())
