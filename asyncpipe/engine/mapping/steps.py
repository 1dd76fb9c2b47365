"""Calls a user's functions on samples. The same code runs on the loop, in threads and in workers.

A call never raises: its outcome is a value, a `Dropped` or a `Failure`. So an error keeps its place
in the order, and a `StopIteration` can't pass for the end of the data.
"""

import dataclasses
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias

from asyncpipe.arguments import MisuseError, body_of, discard, plain_result
from asyncpipe.engine.fields import Field, get_field, with_field
from asyncpipe.engine.items import Item, Origin
from asyncpipe.engine.mapping.bulk import BulkReads
from asyncpipe.engine.mapping.vision_check import watch_torchvision
from asyncpipe.engine.randomness import PassKey, current_call
from asyncpipe.engine.sizes import estimate_size

CHUNK_BYTES = 4 << 20

Task: TypeAlias = Sequence[tuple[Any, Origin]]
# Each item with its outcome in place of its value. Those that are ready come together, since a
# plain iterator is cheaper to resume. Each must be used up before the next is asked for.
Outcomes: TypeAlias = AsyncGenerator[Iterator[Item[Any]], None]
BeforeCall: TypeAlias = Callable[[PassKey, int, Origin], None]


class WrongLengthError(ValueError):
    """A function of a list did not give one result for each item."""


class Dropped:
    """The outcome for a sample that a filter turned down."""


@dataclass
class Failure:
    stage: str
    error: BaseException
    item: Any
    origin: Origin
    advice: str = ""  # Added to the error's message.

    @property
    def final(self) -> bool:
        """Whether it is a mistake in the program, which no retry or skip can fix."""
        return isinstance(self.error, MisuseError)


@dataclass
class Pending:
    """An inline call that has to wait, or that gave an awaitable as `lambda u: fetch(u)` does."""

    value: Any
    awaitable: Any
    call: list[Any] | None  # For `current_call`. None if it has begun, in a context of its own.

    @property
    def begun(self) -> bool:
        """Whether the coroutine has started. Then it must continue in the same task."""
        return self.call is None


@dataclass(frozen=True, slots=True)
class Step:
    """One user stage's function."""

    name: str
    number: int
    fn: Callable[[Any], Any]
    field: Field | None = None
    filters: bool = False
    grouped: bool = False  # Whether each value is a list, and its outcome a list of outcomes.
    must_await: bool = False  # Whether it has a timeout, which can't interrupt a plain function.
    before: BeforeCall | None = None  # In a host, seeds the global generators for an inline call.
    draws: bool = True  # Whether it may use the global generators, which take 10 µs to seed.
    bulk: BulkReads | None = None  # If `fn` is the `__getitem__` of a dataset with `__getitems__`.
    # Whether its function is given the value as it is, and its result is the outcome.
    whole: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        whole = self.field is None and not (self.filters or self.grouped)
        object.__setattr__(self, "whole", whole)

    def call(self, key: PassKey, value: Any, origin: Origin, on_loop: bool = False) -> Any:
        token = current_call.set(call := [key, self.number, None if self.grouped else origin, None])
        try:
            if self.before is not None:
                self.before(key, self.number, origin)
            result = self.fn(value if self.whole else self.argument(value))
            if hasattr(result, "__await__") and inspect.isawaitable(result):
                if on_loop:
                    return Pending(value, result, call)
                discard(result)
                raise MisuseError(
                    'an async function runs on the loop; leave executor= out, or make it "inline"'
                )
            if self.whole and type(result) is not Failure:
                return result
            return self.outcome(value, result)
        except BaseException as error:
            if is_interruption(error):
                raise
            return Failure(self.name, error, value, origin)
        finally:
            current_call.reset(token)

    def is_awaitable(self, result: Any) -> bool:
        """Raises if it has to be and is not."""
        if inspect.isawaitable(result):
            return True
        if self.must_await and type(result) is not Failure:
            raise MisuseError(
                "timeout= can't interrupt a plain function that runs inline. Give it "
                'executor="thread" or "process", make it async, or leave timeout= out'
            )
        return False

    def argument(self, value: Any) -> Any:
        """What the function is given."""
        if self.field is None:
            return value
        if self.grouped:
            return [get_field(each, self.field) for each in value]
        return get_field(value, self.field)

    def outcome(self, value: Any, result: Any) -> Any:
        if not self.grouped:
            return self._one_outcome(value, result)
        is_list = isinstance(result, Sized) and not isinstance(result, (str, bytes, Mapping))
        if not is_list or len(result) != len(value):
            gave = f"{len(result)} results" if is_list else f"a {type(result).__name__}"
            raise WrongLengthError(f"with batch_size=, a list of {len(value)} gave {gave}")
        results = list(result)
        if any(hasattr(each, "__await__") and inspect.isawaitable(each) for each in results):
            discard(*results)
            raise MisuseError(
                "with batch_size=, the function gave a list of awaitables. Make it async and "
                "`return await asyncio.gather(...)`, or leave batch_size= out"
            )
        return [self._one_outcome(*pair) for pair in zip(value, results, strict=True)]

    def _one_outcome(self, value: Any, result: Any) -> Any:
        if type(result) is Failure:  # From a function that knows which part of `value` failed.
            result.stage = self.name
        elif self.filters:
            if type(result) is not bool:
                plain_result("a filter", result)
            return value if result else Dropped()
        return result if self.field is None else with_field(value, self.field, result)


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(body_of(fn))


async def awaited(fn: Callable[[Any], Any], value: Any) -> Any:
    """`partial(awaited, fn)` is an async function, for a plain one that may give an awaitable."""
    result = fn(value)
    return await result if inspect.isawaitable(result) else result


def is_interruption(error: BaseException) -> bool:
    """Whether `error` came from outside the user's code. Even its `SystemExit` is a failure."""
    asyncio = sys.modules.get("asyncio")  # Workers start sooner without it.
    if asyncio is not None and isinstance(error, asyncio.CancelledError):
        with suppress(RuntimeError):  # Not on a loop.
            return bool((task := asyncio.current_task()) and task.cancelling())
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    return isinstance(error, GeneratorExit)


@dataclass
class Report:
    """A task's outcomes, and each step's count of results and seconds of work."""

    outcomes: list[Any]
    items: list[int]
    busy_s: list[float]


@dataclass(frozen=True)
class Job:
    """Steps that run back to back on each value.

    If `batched`, each value is a batch: the last step takes it whole, and the others its samples.
    """

    steps: tuple[Step, ...]
    batched: bool = False
    sealed: bool = False  # Whether a worker's results pass through a host unread.
    one_worker: bool = False  # Whether a single worker of ours is given all the items, in order.

    def report(self, outcomes: list[Any]) -> Report:
        return Report(outcomes, [0] * len(self.steps), [0.0] * len(self.steps))

    def run(self, key: PassKey, task: Task, before_call: BeforeCall | None = None) -> Report:
        """Stops early, after at least one item, if the results turn out to be large."""
        watch_torchvision()
        report = self.report([])
        items, busy_s = report.items, report.busy_s
        calls = [
            (position, step.number, step.call, before_call if step.draws else None)
            for position, step in enumerate(self.steps)
        ]

        def apply(steps: list[Any], value: Any, origin: Origin) -> Any:
            for position, number, call, seed in steps:
                if seed is not None:
                    seed(key, number, origin)
                started = perf_counter()
                value = call(key, value, origin)
                busy_s[position] += perf_counter() - started
                if type(value) is Failure or type(value) is Dropped:
                    break
                items[position] += 1
            try:
                return value
            finally:
                del value  # A failure's traceback refers to this frame, and to its callers.

        def begun(values: list[Any], origin: Origin) -> tuple[list[Any], list[Any]]:
            """The values after the first step, if one call makes them all, and the steps left."""
            if (first := self.steps[0]).bulk is None:
                return values, calls
            if before_call is not None:
                before_call(key, first.number, origin)
            started = perf_counter()
            samples = first.bulk.read(values)
            busy_s[0] += perf_counter() - started
            items[0] += len(samples or ())
            return (values, calls) if samples is None else (samples, calls[1:])

        def apply_to_batch(batch: list[Any], origins: Origin) -> Any:
            batch, steps = begun(batch, origins[0])
            samples, each = [], steps[:-1]
            batch.reverse()  # Popping frees each input, so that results can reuse its memory.
            for origin in origins:
                samples.append(outcome := apply(each, batch.pop(), origin))
                if type(outcome) is Failure:
                    return outcome
            return apply(calls[-1:], samples, origins)

        size = 0
        for pair in task:
            outcome = apply_to_batch(*pair) if self.batched else apply(calls, *pair)
            report.outcomes.append(outcome)
            if len(task) > 1 and (size := size + estimate_size(outcome)) >= CHUNK_BYTES:
                break
        outcome = None
        return report
