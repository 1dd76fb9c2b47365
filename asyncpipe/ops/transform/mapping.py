"""The stage that runs functions on items: `map`, `filter`, and all that is built on them."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, ClassVar

from asyncpipe.bridge.pools.external import ExternalPool, host_of
from asyncpipe.bridge.pools.process_pool import (
    LOOK_AHEAD_PER_WORKER,
    TASKS_PER_WORKER,
    OrderedExecutor,
    pool_for,
    pool_owner,
)
from asyncpipe.bridge.shipping.global_settings import with_callers_settings
from asyncpipe.bridge.shipping.packing import remote_job
from asyncpipe.bridge.worker import seeding
from asyncpipe.bridge.worker.deadline import WithDeadline
from asyncpipe.engine import machine
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.fields import Field
from asyncpipe.engine.items import Cursor, Item, Items, T, locate, prepend
from asyncpipe.engine.mapping.bulk import BulkReads, reads_in_bulk
from asyncpipe.engine.mapping.concurrent_map import ConcurrentMap
from asyncpipe.engine.mapping.executors import Executor, LoopExecutor, ThreadExecutor
from asyncpipe.engine.mapping.inline import InlineCalls
from asyncpipe.engine.mapping.steps import Dropped, Failure, Job, Outcomes, Pending, Step, is_async
from asyncpipe.engine.mapping.tuning import FIRST_LIMIT
from asyncpipe.engine.mapping.vision_check import watch_torchvision
from asyncpipe.engine.mapping.wrappers import (
    BudgetedExecutor,
    GroupedExecutor,
    RetryingExecutor,
    in_groups,
    ungrouped,
)
from asyncpipe.engine.randomness import current_call
from asyncpipe.engine.replay import Unordered
from asyncpipe.engine.rewind import CannotRewindError, Rewind
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.engine.skips import OnError, Skipper
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.tracking import release
from asyncpipe.engine.traits import FileUse, Flow, Order, Resume, Runs, Skips, Traits
from asyncpipe.engine.used import Used

DEBUG = "debug"  # An executor that only the planner sets: in place, and one at a time.
_USED_UP = object()
_NONE_READY: Item[Any] = _USED_UP, None, ()
_SPARE_THREADS = 64  # A call in a thread can't be cancelled, and runs on after its timeout.


def _tuning(default: Any) -> Any:
    """A field that never changes an item, and so is left out of a cache's key."""
    return dataclasses.field(default=default, compare=False)


class Map(UnaryStage[T]):
    fn: Callable[[Any], Any]
    executor: str | futures.Executor = dataclasses.field(default="inline", compare=False)
    concurrency: int | None = _tuning(None)
    ordered: bool = True
    field: Field | None = None
    filters: bool = False
    on_error: OnError = "raise"
    batch_size: int | None = None
    retries: int = _tuning(0)
    timeout: float | None = _tuning(None)
    must_await: bool = _tuning(False)  # It has a timeout that only an awaitable result can obey.
    rate: float | None = _tuning(None)
    label: str | None = None  # The signature's name for a method that is built on this stage.
    checks: bool = False  # Whether its function only checks each item, and returns it.
    draws: bool = _tuning(True)  # Whether its function may use the global generators.
    # The planner sets the rest.
    fused: tuple["Map[Any]", ...] = _tuning(())  # Earlier stages that run in the same task.
    batched: bool = _tuning(False)  # Whether those run on each sample of this stage's batch.
    keeps_order: bool = _tuning(False)  # Overrides `ordered=False`, where two runs must agree.
    unread: bool = _tuning(False)  # Whether its results leave a host before any stage reads them.

    may_overload: ClassVar[bool] = True  # Whether a failure may mean too many calls at once.
    file_use: ClassVar[FileUse] = FileUse.NONE

    @property
    def signature(self) -> str:
        options = [] if self.field is None else [f"field={self.field!r}"]
        options += [] if self.ordered else ["ordered=False"]
        return f"{self.label or ('filter' if self.filters else 'map')}({', '.join(options)})"

    @property
    def traits(self) -> Traits:
        filters = [step.filters for step in self.steps]
        return Traits(
            Flow.FILTER if any(filters) else Flow.ONE_TO_ONE,
            Order.FIXED if self.ordered else Order.TIMED,
            Resume.DIRECT if self.ordered else Resume.REREADS,
            runs=self._runs,
            skips=Skips.NEVER if self.on_error == "raise" else Skips.ON_ERROR,
            files=self.file_use,
            keeps_values=self.checks or all(filters),
            by_value=any(filters),
            looks_ahead=self._looks_ahead,
        )

    @property
    def steps(self) -> tuple["Map[Any]", ...]:
        return (*self.fused, self)

    @property
    def _runs(self) -> Runs:
        if self.executor == "process":
            return Runs.PROCESS
        if host_of(self.executor) != "unknown":
            return Runs.POOL
        if self.executor not in ("inline", DEBUG):
            return Runs.THREAD
        return Runs.ASYNC if is_async(self.fn) else Runs.INLINE

    @property
    def _looks_ahead(self) -> bool:
        if self.executor == DEBUG:
            return False
        return self.executor != "inline" or is_async(self.fn) or not self.simply_called

    @property
    def simply_called(self) -> bool:
        return not (self.batch_size or self.retries or self.timeout or self.rate)

    @property
    def remedy(self) -> str:
        if self.rate:
            return "which keeps to its rate=: raise that, or make the calls faster"
        if self.executor == "process":
            spare = (self.concurrency or machine.cores()) < machine.cores()
            more = "raise its concurrency=" if spare else "give the job more cores"
            return f"which keeps its workers busy: {more}, make it cheaper, or cache() its results"
        if is_async(self.fn):
            more = "raise its concurrency=" if self.concurrency else "make fewer with batch_size="
            return f"whose calls are slow: {more}, or give any computing in it to a process map()"
        if self.executor in ("inline", DEBUG):
            return 'which holds the event loop: give it executor="process" or "thread"'
        return 'whose calls are slow: raise its concurrency=, or use executor="process"'

    @property
    def resume_cost(self) -> str | None:
        return None if self.ordered else "rereads the inputs that were under way"

    @property
    def graph_line(self) -> str:
        where = self.executor if isinstance(self.executor, str) else type(self.executor).__name__
        notes = ["async" if is_async(self.fn) else where]
        notes += [f"concurrency={self.concurrency}"] if self.concurrency else []
        notes += ["one task a batch"] if self.batched else ["fused"] if self.fused else []
        return f"{' + '.join(step.name for step in self.steps)}  [{', '.join(notes)}]"

    @property
    def fusable(self) -> bool:
        """Whether it is a process stage whose task can take in a neighbour's work."""
        in_order = self.executor == "process" and self.ordered
        return in_order and self.simply_called and not self.batched

    def with_fusion(self) -> Stage[T]:
        above = self.upstream
        if self.fusable and isinstance(above, Map) and (step := above.as_step_of(self)):
            return replace(self, upstream=step.upstream, fused=step.steps)
        return self

    def as_step_of(self, later: "Map[Any]") -> "Map[T] | None":
        """This stage as it would run in the task of the next one, or None if it can't."""
        alike = (self.concurrency, self.on_error) == (later.concurrency, later.on_error)
        return self if self.fusable and alike else None

    def for_debugging(self) -> Stage[T]:
        return replace(self, executor=DEBUG)

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[T]:
        return self.in_order()

    def in_order(self) -> "Map[T]":
        """With its outputs in order. Its signature and cursor stay those of `ordered=False`."""
        return self if self.ordered else replace(self, keeps_order=True)

    def inputs_for(self, outputs: int) -> int:
        return outputs + (self.batch_size or 1) - 1

    @property
    def rewinds(self) -> bool:
        return not self.ordered

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        if used and self.traits.flow is not Flow.ONE_TO_ONE:
            raise CannotRewindError(f"'{self.name}' has ordered=False, and ranks share its output")
        return Unordered.rewind(back, cursor, used)

    def tracker(self) -> None:
        """It needs none, since `run` releases each item that it drops."""

    @property
    def warns_of_draws(self) -> bool:
        """Whether its function would draw from the same global generators as the training loop.

        An async function does not count, since its draws are mostly for jitter in retries.
        """
        in_a_pool = isinstance(self.executor, futures.ThreadPoolExecutor)
        return (in_a_pool or self.executor in ("inline", "thread")) and not is_async(self.fn)

    # The bytes that an item takes up until its call is over.
    weigh_input = staticmethod(estimate_size)

    def step(self, ctx: Context, in_worker: bool) -> Step:
        fn = WithDeadline(self.fn, self.timeout) if in_worker and self.timeout else self.fn
        options = self.field, self.filters, bool(self.batch_size), self.must_await
        return Step(self.name, self.number, fn, *options, draws=self.draws)

    def job(self, ctx: Context) -> Job:
        in_worker = self.executor == "process"
        steps = tuple(each.step(ctx, in_worker) for each in self.steps)
        one_worker = in_worker and self.concurrency == 1
        return Job(steps, self.batched, in_worker and self.unread, one_worker)

    def supervised(self, ctx: Context, cursor: Cursor) -> Items[T]:
        # Unsupervised: its executors count and pace calls as they finish, for fused stages too, and
        # its input must be closed by the task that reads it, which may not be this one.
        return self.run(ctx, cursor)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        skipper = Skipper(ctx, self.steps, self.on_error)
        unordered = None if self.ordered else Unordered(self, ctx, cursor)
        items = self.upstream.open(ctx, cursor) if unordered is None else unordered.inputs()
        job, pacer = self._job_for_pass(ctx), ctx.pacer
        skip_again, in_wide_mix = ctx.skip_again, ctx.input_budget is not None
        outcomes: Outcomes | None = None  # None for as long as the calls are made inline.
        ready: Iterator[Item[Any]] = iter(())
        if self._eager or (not self._looks_ahead and self.executor != DEBUG):
            inline = InlineCalls(ctx, job.steps[0], self._eager)
        else:
            outcomes = self._concurrent(ctx, job, items)
        try:
            while True:
                if outcomes is None:
                    try:
                        outcome, position, origin = await items.asend(None)
                    except StopAsyncIteration:
                        break
                    if (started := perf_counter()) > pacer.deadline:
                        await pacer.pause()
                        started = perf_counter()
                    outcome = inline.call(outcome, origin, started)
                    if type(outcome) is Pending:
                        outcomes = self._concurrent(ctx, job, items, (outcome, position, origin))
                        continue
                else:
                    outcome, position, origin = next(ready, _NONE_READY)
                    if outcome is _USED_UP:
                        try:
                            ready = await outcomes.asend(None)
                        except StopAsyncIteration:
                            break
                        continue
                if unordered is not None:
                    position = unordered.mark_delivered(*position)
                if skip_again and skipper.skips_again(origin):
                    continue
                if (kind := type(outcome)) is Failure:
                    error = locate(outcome.error, outcome.stage, outcome.origin, outcome.item)
                    if outcome.advice:
                        error.args = (f"{Exception.__str__(error)}\n{outcome.advice}",)
                    try:
                        if outcome.final:
                            raise error
                        await skipper.skip_or_raise(error, outcome.stage, origin)
                    finally:
                        del error, outcome  # Its traceback refers to this frame.
                    release(origin)
                    continue
                skipper.in_a_row = 0
                if kind is Dropped:
                    release(origin)
                elif not in_wide_mix:
                    yield outcome, skipper.mark(position) if skipper.log else position, origin
                else:  # Keep no reference to it: in a wide mix, thousands of those would add up.
                    box, outcome = [outcome], None
                    yield box.pop(), skipper.mark(position), origin
        finally:
            outcome, ready = None, iter(())  # A failure's traceback may refer to this frame.
            await (outcomes or items).aclose()
        await skipper.finish(from_start=cursor is None)

    def _job_for_pass(self, ctx: Context) -> Job:
        """`job`, with the global generators seeded or watched where its function may use them."""
        watch_torchvision()
        job = self.job(ctx)
        if self.warns_of_draws and self.executor == "inline" and seeding.for_inline is not None:
            job = replace(job, steps=(replace(job.steps[0], before=seeding.for_inline),))
        elif self.warns_of_draws:
            from asyncpipe.engine.mapping.draws import global_rng_check  # No host needs it.

            global_rng_check(ctx, self.name).attach(job.steps[0])
        return job

    @property
    def _eager(self) -> bool:
        """Whether its coroutines run inline until one has to wait, which saves tasks and queues."""
        plain = type(self) is Map and self.executor == "inline" and is_async(self.fn)
        # Then another task takes over the stages above, which a user's generator may not allow.
        movable = not any(stage.traits.runs is Runs.GENERATOR for stage in self.chain())
        return plain and movable and self.simply_called and self.ordered

    def _concurrent(
        self, ctx: Context, job: Job, items: Items[Any], pending: Item[Any] | None = None
    ) -> Outcomes:
        """The outcomes for `items`, after that of the inline call that is `pending`."""
        if pending is not None and not pending[0].begun:
            items, pending = prepend(pending, items), None
        stats, executor = ctx.stats[self.name], self._executor(ctx, job)
        if self.retries or self.timeout or self.rate:
            # A worker enforces the timeout itself, and a debugger's pause must not trigger it.
            timeout = None if self.executor in ("process", DEBUG) else self.timeout
            executor = RetryingExecutor(executor, ctx, self.name, self.retries, timeout, self.rate)
        if self.batch_size:
            executor = GroupedExecutor(executor, stats, self.on_error == "raise")
            items = in_groups(items, self.batch_size)
        if self.executor == DEBUG:
            outcomes = _one_by_one(executor, items)
        else:
            if ctx.input_budget is not None:
                # Reads of storage have a gate of their own.
                gated = self.executor == "inline" and self.may_overload
                executor = BudgetedExecutor(executor, ctx.input_budget, gated)
            ordered = self.ordered or self.keeps_order
            calls = ConcurrentMap(ctx, executor, stats, ordered, self.weigh_input)
            outcomes = calls.outcomes(items, pending)
        return ungrouped(outcomes) if self.batch_size else outcomes

    def _executor(self, ctx: Context, job: Job) -> Executor:
        if self.executor == "process":
            size = self.concurrency or machine.default_workers()
            owner = pool_owner(ctx.resources, self.name, self.input, size)
            pool, remote = pool_for(ctx.resources, owner, size), remote_job(ctx, self.name, job)
            for _ in range(pool.missing):
                ctx.threads.submit(pool.start_one, remote)
            if size == 1:
                return OrderedExecutor(ctx, job, pool, remote, owner)
            call = partial(pool.run, remote)
            return ThreadExecutor(
                ctx, job, call, TASKS_PER_WORKER * size, LOOK_AHEAD_PER_WORKER * size, owner=owner
            )
        if self.executor in ("inline", DEBUG):
            # With a timeout or a rate the concurrency is not tuned: more calls could only do harm.
            fixed = self.concurrency or (FIRST_LIMIT if self.timeout or self.rate else None)
            return LoopExecutor(ctx, job.steps[0], fixed, self.may_overload)
        # Send a user's pool no more calls than it has workers, or they could time out in its queue.
        workers = getattr(self.executor, "_max_workers", None)
        size = self.concurrency or workers or min(32, machine.cores() + 4)
        run: Callable[..., Any] = with_callers_settings(job.run)
        if isinstance(given := self.executor, futures.Executor):
            remote = remote_job(ctx, self.name, job, host=host_of(given))
            external = ctx.resources.get(f"pool of {self.name}", lambda: ExternalPool(given))
            run = external.call(remote)
        return ThreadExecutor(ctx, job, run, size, 4 * size, _SPARE_THREADS if self.timeout else 0)


async def _one_by_one(executor: Executor, items: Items[Any]) -> Outcomes:
    async with aclosing(items):
        async for value, cursor, origin in items:
            token = current_call.set([])  # The executor's value must not reach later stages.
            outcome = await executor.call(value, origin)
            current_call.reset(token)
            yield iter([(outcome, cursor, origin)])


class DatasetItems(Map[T]):
    """The `__getitem__` of a map-style dataset, applied to its indices."""

    @property
    def signature(self) -> Any:
        # Without one, a state of the dataset also fits a list of the same items.
        return None if self.ordered else super().signature

    def step(self, ctx: Context, in_worker: bool) -> Step:
        step, dataset = super().step(ctx, in_worker), getattr(self.fn, "__self__", None)
        in_bulk = self.simply_called and reads_in_bulk(dataset)
        return replace(step, bulk=BulkReads(dataset)) if in_bulk else step
