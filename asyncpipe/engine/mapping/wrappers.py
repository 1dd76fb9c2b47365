"""Executors that wrap another, to add retries, a timeout, a rate, `batch_size=` or a budget."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field, replace
from random import SystemRandom
from time import monotonic
from typing import Any, cast

from asyncpipe.engine.concurrency.countdown import Countdown
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Item, Items, Origin
from asyncpipe.engine.mapping.executors import ChunkExecutor, Executor
from asyncpipe.engine.mapping.steps import (
    Dropped,
    Failure,
    Outcomes,
    Pending,
    Task,
    WrongLengthError,
)
from asyncpipe.engine.mix_budget import InputBudget
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.engine.stats import StageCounters

_FIRST_BACKOFF = 0.05
_MAX_BACKOFF = 5.0
_TIMER_SLACK = 0.002  # Lateness up to this is caught up on. A longer pause allows no burst.

_jitter = SystemRandom()
_CHUNK_ITEMS = 256
_MIN_CHUNK = 16  # With fewer items, sending a task to a thread costs more than running it.


@dataclass
class _Wrapper:
    chunk = 1
    _inner: Executor

    @property
    def concurrency(self) -> int:
        return self._inner.concurrency

    @property
    def look_ahead(self) -> int:
        return self._inner.look_ahead


@dataclass
class RetryingExecutor(_Wrapper):
    _ctx: Context
    _name: str
    _retries: int
    _timeout: float | None
    _rate: float | None
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def call(self, value: Any, origin: Origin) -> Any:
        for failures in range(self._retries):
            outcome = await self._once(value, origin)
            if type(outcome) is not Failure or outcome.final:
                return outcome
            del outcome  # The failure's traceback refers to this frame.
            self._ctx.stats[self._name].retries += 1
            backoff = min(_MAX_BACKOFF, _FIRST_BACKOFF * 2 ** min(failures, 20))
            await asyncio.sleep(backoff * _jitter.uniform(0.5, 1.0))
        return await self._once(value, origin)

    async def _once(self, value: Any, origin: Origin) -> Any:
        if self._rate is not None:
            async with self._turn:
                due, name = self._ctx.memo.paces, self._name
                if (wait := due.setdefault(name, 0.0) - monotonic()) > 0:
                    await asyncio.sleep(wait)
                due[name] = max(due[name], monotonic() - _TIMER_SLACK) + 1 / self._rate
        countdown = Countdown(self._timeout)
        try:
            return await countdown.watch(self._inner.call(value, origin))
        except TimeoutError:
            return Failure(self._name, countdown.error(), value, origin)


@dataclass
class GroupedExecutor(_Wrapper):
    """Each item is a list of samples. If a call on one fails, it is repeated sample by sample.

    That way an error names the right sample, and what is skipped does not depend on the grouping.
    """

    _stats: StageCounters
    _stops_at_failure: bool

    async def call(self, value: list[Any], origin: Origin) -> list[Any]:
        return await self._outcomes(value, origin)

    async def _outcomes(self, values: list[Any], origins: Any) -> list[Any]:
        outcome = await self._inner.call(values, origins)
        if type(outcome) is not Failure:
            self._stats.items += sum(type(each) is not Dropped for each in outcome) - 1
            return list(outcome)
        if outcome.final or isinstance(outcome.error, WrongLengthError):
            return [outcome] * len(values)
        if len(values) == 1:
            return [replace(outcome, item=values[0], origin=origins[0])]
        outcomes = []
        for value, origin in zip(values, origins, strict=True):
            outcomes += await self._outcomes([value], (origin,))
            if self._stops_at_failure and type(outcomes[-1]) is Failure:
                break
        return outcomes


async def in_groups(items: Items[Any], size: int) -> Items[Any]:
    def as_item(group: Iterable[Item[Any]]) -> Item[Any]:
        values, cursors, origins = zip(*group, strict=True)
        return list(values), cursors, origins

    group = []
    async with aclosing(items):
        try:
            async for item in items:
                group.append(item)
                if len(group) == size:
                    yield as_item(group)
                    group = []
        except Exception:
            if group:  # Deliver the items that came before the error.
                yield as_item(group)
            raise
    if group:
        yield as_item(group)


async def ungrouped(groups: Outcomes) -> Outcomes:
    async with aclosing(groups):
        async for ready in groups:
            yield (item for group in ready for item in zip(*group, strict=False))


class BudgetedExecutor:
    """Limits another executor's look-ahead to its input's part of the mix's budget."""

    def __init__(self, inner: Executor, budget: InputBudget, gated: bool) -> None:
        """With `gated`, each `call` also takes one of the slots in `MixBudget.calls`."""
        self._inner = inner
        self._budget = budget
        self._gate = budget.mix_budget.calls if gated else nullcontext()
        self._result_bytes = 0

    @property
    def chunk(self) -> int:
        return min(self._inner.chunk, max(_MIN_CHUNK, self._budget.scaled(_CHUNK_ITEMS)))

    @property
    def concurrency(self) -> int:
        return self._budget.scaled(self._inner.concurrency)

    @property
    def look_ahead(self) -> int:
        return self._budget.scaled(self._inner.look_ahead)

    async def call(self, value: Any, origin: Origin) -> Any:
        if type(value) is Pending:  # That call has been made already.
            return await self._inner.call(value, origin)
        await self._wait_for_room()
        async with self._gate:
            outcome = await self._inner.call(value, origin)
        self._result_bytes = estimate_size(outcome)
        return outcome

    async def run(self, task: Task) -> list[Any]:
        await self._wait_for_room()
        outcomes = await cast(ChunkExecutor, self._inner).run(task)
        self._result_bytes = estimate_size(outcomes[-1])
        return outcomes

    async def _wait_for_room(self) -> None:
        if self._result_bytes > self._budget.memory:  # There is no room to queue even one result.
            await self._budget.wait_for_turn()
