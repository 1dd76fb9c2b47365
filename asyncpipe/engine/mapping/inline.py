"""Makes a map's calls in the task that asks for its items, with no queue between them."""

import inspect
from collections.abc import Generator
from contextvars import Context as Variables
from time import perf_counter
from types import CoroutineType, coroutine
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Origin
from asyncpipe.engine.log import warn
from asyncpipe.engine.mapping.concurrent_map import context_for
from asyncpipe.engine.mapping.steps import Dropped, Failure, Pending, Step, is_interruption
from asyncpipe.engine.mapping.vision_check import watch_torchvision
from asyncpipe.engine.randomness import PassKey, current_call

_TRACED_SECONDS = 0.0001
_SLOW_CALL_SECONDS = 0.05
_SLOW_CALLS_TO_WARN = 3  # One may be an import, or a pause that was not the function's doing.
_NO_RESULT = frozenset({Failure, Dropped, Pending})


class InlineCalls:
    """Calls a plain function, or an `eager` async one, until a call turns out to need waiting."""

    def __init__(self, ctx: Context, step: Step, eager: bool) -> None:
        self._ctx = ctx
        self._step = step
        self._stats = ctx.stats[step.name]
        self._slow_calls = 0
        self._variables = context_for(self._stats) if eager else None
        if eager:
            self._start_calls()

    def call(self, value: Any, origin: Origin, started: float) -> Any:
        """The call's outcome, or else a `Pending`, after which there may be no more calls."""
        stats, variables = self._stats, self._variables
        stats.inline_call = origin
        try:
            if variables is None:
                outcome = self._step.call(self._ctx.key, value, origin, True)
            else:
                try:
                    outcome = variables.run(self._send, (value, origin))
                except BaseException as error:
                    if is_interruption(error):
                        raise
                    outcome = Failure(self._step.name, error, value, origin)
                    self._start_calls()  # The error has ended the generator.
                if self._calls.gi_yieldfrom is not None:
                    outcome = Pending(value, _continue(self._calls, outcome, variables), None)
            stats.busy_s += (elapsed := perf_counter() - started)
            if type(outcome) not in _NO_RESULT:
                stats.items += 1
            if elapsed > _TRACED_SECONDS:
                self._note_long_call(started, elapsed)
            return outcome
        finally:
            stats.inline_call = outcome = None  # A failure's traceback refers to this frame.

    def _start_calls(self) -> None:
        self._calls: Any = _eager_calls(self._step, self._ctx.key)
        self._send = self._calls.send
        next(self._calls)

    def _note_long_call(self, started: float, elapsed: float) -> None:
        ctx, name = self._ctx, self._step.name
        watch_torchvision()  # The call may have imported it.
        if self._stats.trace is not None:
            self._stats.trace(0, started, started + elapsed)
        if elapsed > _SLOW_CALL_SECONDS and self._variables is None and ctx.on_callers_loop:
            self._slow_calls += 1
            if self._slow_calls == _SLOW_CALLS_TO_WARN and ctx.memo.first_time(name):
                warn(
                    f"Stage '{name}' holds the event loop for {elapsed * 1000:.0f} ms a call. "
                    'Give it executor="thread" or executor="process".'
                )


@coroutine
def _eager_calls(step: Step, key: PassKey) -> Generator[Any, tuple[Any, Origin], None]:
    """Is sent each value with its origin, and yields the outcome, or what the call waits for.

    A result comes back through `yield from` sooner than in the `StopIteration` of a `send`.
    """
    fn, number, whole, set_call = step.fn, step.number, step.whole, current_call.set
    box: list[Any] = [None]  # So that no variable holds a sample between calls.
    while True:
        value, origin = yield box.pop()
        set_call([key, number, origin, None])
        result = fn(value if whole else step.argument(value))
        result = yield from (result if type(result) is CoroutineType else _resolved(result))
        box.append(result if whole and type(result) is not Failure else step.outcome(value, result))
        value = result = None


async def _resolved(result: Any) -> Any:
    """For an object that is only marked as an async function, and gives no coroutine."""
    return await result if inspect.isawaitable(result) else result


@coroutine
def _continue(calls: Any, awaited: Any, variables: Variables) -> Generator[Any, Any, Any]:
    """Awaits the coroutine in which `calls` is waiting. Dropping `calls` would close it."""
    begun = calls.gi_yieldfrom
    try:
        while True:
            try:
                answer = yield awaited
            except BaseException as error:
                awaited = variables.run(begun.throw, error)
            else:
                awaited = variables.run(begun.send, answer)
    except StopIteration as end:
        return end.value
