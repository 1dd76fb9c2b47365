"""The stage that runs functions on items: `map`, `filter`, and all that is built on them."""

import importlib
import warnings
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Literal, TypedDict, TypeVar

from asyncpipe import arguments
from asyncpipe.bridge.pool import LOOK_AHEAD_PER_WORKER, TASKS_PER_WORKER, Pool
from asyncpipe.engine import machine
from asyncpipe.engine.concurrent_map import ConcurrentMap
from asyncpipe.engine.context import Context
from asyncpipe.engine.executors import Executor, LoopExecutor, ThreadExecutor
from asyncpipe.engine.fields import Field
from asyncpipe.engine.items import Cursor, Item, Items, locate
from asyncpipe.engine.sizes import weigh
from asyncpipe.engine.skips import OnError, Skipper
from asyncpipe.engine.stage import Operator
from asyncpipe.engine.steps import Dropped, Failure, Job, Pending, Step, is_async
from asyncpipe.engine.unordered import Unordered

T = TypeVar("T")

EXECUTORS = ("inline", "thread", "process")
_ASYNC_CONCURRENCY = 64
_SLOW_CALL_SECONDS = 0.05
_SLOW_CALLS_TO_WARN = 3  # One may be an import, or a pause that was not the function's doing.


class MapOptions(TypedDict, total=False):
    executor: Literal["inline", "thread", "process"]
    concurrency: int | None
    ordered: bool
    on_error: OnError
    name: str | None


def check_map(
    fn: Callable[[Any], Any],
    *,
    executor: str = "inline",
    concurrency: int | None = None,
    ordered: bool = True,
    field: str | int | None = None,
    on_error: OnError = "raise",
) -> dict[str, Any]:
    """`map`'s options as `Map` takes them."""
    arguments.function("fn", fn)
    arguments.one_of("executor", executor, EXECUTORS)
    arguments.error_policy(on_error)
    if is_async(fn) and executor != "inline":
        raise ValueError(f"An async function runs on the loop. Leave out executor={executor!r}.")
    if field is not None and not isinstance(field, (str, int)):
        raise TypeError(f"field must be a key or a position, not {field!r}.")
    return {
        "executor": executor,
        "concurrency": arguments.positive_or_none("concurrency", concurrency),
        "ordered": bool(ordered),
        "field": field,
        "on_error": on_error,
    }


@dataclass(frozen=True, eq=False)
class Map(Operator[T]):
    fn: Callable[[Any], Any]
    executor: str = "inline"
    concurrency: int | None = None
    ordered: bool = True
    field: Field | None = None
    filters: bool = False
    on_error: OnError = "raise"
    # Set by the planner: earlier stages that run in the same task, and whether they run on the
    # samples of the batch that this one takes.
    fused: tuple["Map[Any]", ...] = ()
    batched: bool = False

    @property
    def signature(self) -> str:
        options = [] if self.field is None else [f"field={self.field!r}"]
        options += [] if self.ordered else ["ordered=False"]
        return f"{'filter' if self.filters else 'map'}({', '.join(options)})"

    @property
    def one_to_one(self) -> bool:
        return all(
            stage.ordered and not stage.filters and stage.on_error == "raise"
            for stage in (*self.fused, self)
        )

    @property
    def looks_ahead(self) -> bool:
        return self.executor != "inline" or is_async(self.fn)

    @property
    def replays(self) -> bool:
        return not self.ordered

    @property
    def imports(self) -> tuple[str, ...]:
        """Modules that its results need in this process, loaded while the first are made."""
        return ()

    def weigh_input(self, value: Any) -> int:
        """The bytes that an item takes up until its call is over."""
        return weigh(value)

    def step(self, ctx: Context, in_worker: bool) -> Step:
        return Step(self.name, self.number, self.fn, self.field, self.filters)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        for module in self.imports:
            ctx.threads.submit(importlib.import_module, module)
        skipper = Skipper(ctx, (*self.fused, self), self.on_error)
        unordered = None if self.ordered else Unordered(self, ctx, cursor)
        items = self.upstream.run(ctx, cursor) if unordered is None else unordered.inputs()
        async with aclosing(self._outcomes(ctx, items)) as outcomes:
            async for outcome, position, origin in outcomes:
                if unordered is not None:
                    position = unordered.hand_on(*position)
                if ctx.skip_again and skipper.skips_again(origin):
                    continue
                if type(outcome) is Failure:
                    error = locate(outcome.error, outcome.stage, outcome.origin, outcome.item)
                    await skipper.skip_or_raise(error, outcome.stage, origin)
                    continue
                skipper.in_a_row = 0
                if type(outcome) is not Dropped:
                    yield outcome, skipper.mark(position), origin

    def _outcomes(self, ctx: Context, items: Items[Any]) -> Items[Any]:
        in_worker = self.executor == "process"
        job = Job(tuple(s.step(ctx, in_worker) for s in (*self.fused, self)), self.batched)
        if not self.looks_ahead:
            return self._inline(ctx, job, items)
        return self._concurrent(ctx, job, items)

    def _concurrent(self, ctx: Context, job: Job, items: Items[Any]) -> Items[Any]:
        executor: Executor
        if self.executor == "process":
            size = self.concurrency or machine.cores()
            pool = ctx.resources.get(f"workers of {self.name}", lambda: Pool(size))
            for _ in range(pool.missing):
                ctx.threads.submit(pool.start_one, job)
            call = partial(pool.run, job)
            executor = ThreadExecutor(
                ctx, job, call, TASKS_PER_WORKER * size, LOOK_AHEAD_PER_WORKER * size
            )
        elif self.executor == "thread":
            size = self.concurrency or min(32, machine.cores() + 4)
            executor = ThreadExecutor(ctx, job, job.run, size, 4 * size)
        else:
            executor = LoopExecutor(ctx, job.steps[0], self.concurrency or _ASYNC_CONCURRENCY)
        stats = ctx.stats[self.name]
        return ConcurrentMap(ctx, executor, stats, self.ordered, self.weigh_input).outcomes(items)

    async def _inline(self, ctx: Context, job: Job, items: Items[Any]) -> Items[Any]:
        """Calls the function as items are asked for, unless it turns out to give awaitables."""
        (step,) = job.steps
        stats = ctx.stats[self.name]
        slow_calls = 0
        rest = None
        try:
            async for value, cursor, origin in items:
                if ctx.pacer.due():
                    await ctx.pacer.pause()
                started = perf_counter()
                outcome = step.call(ctx.key, value, origin, on_loop=True)
                elapsed = perf_counter() - started
                stats.busy_s += elapsed
                if type(outcome) is Pending:
                    rest = _prepend((outcome, cursor, origin), items)
                    break
                if type(outcome) is not Failure and type(outcome) is not Dropped:
                    stats.items += 1
                if elapsed > _SLOW_CALL_SECONDS:
                    slow_calls += 1
                    if slow_calls == _SLOW_CALLS_TO_WARN:
                        self._warn_of_blocking(ctx, elapsed)
                yield outcome, cursor, origin
        finally:
            if rest is None:
                await items.aclose()
        if rest is not None:
            async with aclosing(self._concurrent(ctx, job, rest)) as outcomes:
                async for item in outcomes:
                    yield item

    def _warn_of_blocking(self, ctx: Context, elapsed: float) -> None:
        if ctx.guest and self.name not in ctx.memo.warned:
            ctx.memo.warned.add(self.name)
            warnings.warn(
                f"Stage '{self.name}' holds the event loop for {elapsed * 1000:.0f} ms a call. "
                'Give it executor="thread" or executor="process".',
                RuntimeWarning,
                stacklevel=1,
            )


async def _prepend(first: Item[T], items: Items[T]) -> Items[T]:
    async with aclosing(items):
        yield first
        async for item in items:
            yield item


@dataclass(frozen=True, eq=False)
class DatasetItems(Map[T]):
    """The `__getitem__` of a map-style dataset, applied to its indices."""

    @property
    def signature(self) -> Any:
        return None if self.ordered else super().signature  # A state fits the same items in a list.


@dataclass(frozen=True, eq=False)
class Decoding(Map[T]):
    @property
    def signature(self) -> str:
        return super().signature.replace("map", "decode", 1)
