"""Warns of a function that draws from a global generator in the caller's process.

The trainer draws meanwhile, so a change in a generator's state does not say who drew. The first
calls of a pass are therefore traced, and more of them if the code has a draw that has not yet run.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from asyncpipe.engine.context import Context, Memo
from asyncpipe.engine.mapping.draw_tracer import DrawTracer, generator_of
from asyncpipe.engine.mapping.steps import Step

_CALLS_AT_FIRST, _CALLS_IN_LATER_PASSES, _CALLS_IF_SUSPECT = 16, 1, 1000
_EVENTS_PER_PASS = 20_000  # Tracing stops after so many trace events.
_END = object()


def global_rng_check(ctx: Context, stage: str) -> "GlobalRngCheck":
    return ctx.once(("draws", stage), lambda: GlobalRngCheck(stage, ctx.memo, ctx.debug))


class GlobalRngCheck:
    """Traces the first calls of one stage in one pass."""

    def __init__(self, stage: str, memo: Memo, off: bool) -> None:
        self._stage = stage
        self._key = f"draws of {stage}"
        self._memo = memo
        calls = _CALLS_AT_FIRST if memo.first_time(f"watched {stage}") else _CALLS_IN_LATER_PASSES
        self._calls_left = 0 if off or self._key in memo.warned else calls
        self._extra_calls = _CALLS_IF_SUSPECT - calls
        self._events = _EVENTS_PER_PASS
        self._lock = threading.Lock()

    def attach(self, step: Step) -> None:
        """Wraps the step's function until tracing is over, so that later calls pay nothing."""
        fn = step.fn

        def watched(value: Any) -> Any:
            if self._calls_left <= 0:
                object.__setattr__(step, "fn", fn)
            return self._call(fn, value)

        if self._calls_left > 0:
            object.__setattr__(step, "fn", watched)

    def items(self, generator: Generator[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Traces a generator's steps, since its body runs after the function has returned."""

        def watched() -> Generator[Any, None, Any]:
            with closing(generator):
                while (item := self._call(next, generator, _END)) is not _END:
                    yield item

        return watched() if self._calls_left > 0 else generator

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        self._calls_left -= 1
        if self._calls_left < 0 or sys.gettrace() is not None:  # Never displace a debugger.
            return fn(*args)
        tracer = DrawTracer(look_ahead=self._extra_calls > 0)
        tracer.suspect(generator_of(fn))
        sys.settrace(tracer)
        try:
            result = fn(*args)
        finally:
            tracer.stop()
        if (name := tracer.drawn_from()) and not inspect.isawaitable(result):
            self._warn(name)
        elif (events := self._events - tracer.events) <= 0 or self._key in self._memo.warned:
            self._calls_left = 0
        else:
            self._events = events
            if tracer.could_draw:
                self._calls_left, self._extra_calls = self._calls_left + self._extra_calls, 0
        return result

    def _warn(self, generator: str) -> None:
        with self._lock:
            if not self._memo.first_time(self._key):
                return
        self._calls_left = 0
        warnings.warn(
            f"Stage '{self._stage}' draws from the global generator of {generator}, which is not "
            "seeded for it, so its output differs from run to run and after a resume. Draw from "
            'ap.rng(), or give it executor="process", where that generator is seeded.',
            stacklevel=1,
        )
