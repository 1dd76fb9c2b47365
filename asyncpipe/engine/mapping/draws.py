"""Warns of a function that draws from a global generator in the caller's process.

A generator's state can't say who drew from it, since the trainer draws meanwhile. So the first
calls of a pass are traced, and more of them if the function has a draw that it has not yet made.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.draw_tracer import Tracer, generator_of
from asyncpipe.engine.mapping.steps import Step

_CALLS_AT_FIRST, _CALLS_IN_LATER_PASSES, _CALLS_IF_SUSPECT = 16, 1, 1000
_EVENTS_PER_PASS = 20_000  # Of the tracer.
_END = object()


def draw_watch(ctx: Context, stage: str) -> "DrawWatch":
    warned = ctx.memo.warned
    return ctx.once(("draws", stage), lambda: DrawWatch(stage, warned, ctx.debug))


class DrawWatch:
    """One stage's, for one pass."""

    def __init__(self, stage: str, warned: set[str], off: bool) -> None:
        self._stage = stage
        self._key = f"draws of {stage}"
        self._warned = warned
        calls = _CALLS_IN_LATER_PASSES if f"watched {stage}" in warned else _CALLS_AT_FIRST
        warned.add(f"watched {stage}")
        self._left = 0 if off or self._key in warned else calls
        self._more = _CALLS_IF_SUSPECT - calls
        self._events = _EVENTS_PER_PASS
        self._lock = threading.Lock()

    def attach(self, step: Step) -> None:
        """Stand in for the step's function, and then give way, so that later calls pay nothing."""
        fn = step.fn

        def watched(value: Any) -> Any:
            if self._left <= 0:
                object.__setattr__(step, "fn", fn)
            return self._call(fn, value)

        if self._left > 0:
            object.__setattr__(step, "fn", watched)

    def items(self, generator: Generator[Any, Any, Any]) -> Generator[Any, None, Any]:
        """For a generator function, whose body runs after its call."""

        def watched() -> Generator[Any, None, Any]:
            with closing(generator):
                while (item := self._call(next, generator, _END)) is not _END:
                    yield item

        return watched() if self._left > 0 else generator

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        self._left -= 1
        if self._left < 0 or sys.gettrace() is not None:  # A debugger's, which must stay.
            return fn(*args)
        tracer = Tracer(look_ahead=self._more > 0)
        tracer.suspect(generator_of(fn))
        sys.settrace(tracer)
        try:
            result = fn(*args)
        finally:
            tracer.stop()
        if (name := tracer.drawn_from()) and not inspect.isawaitable(result):
            self._warn(name)
        elif (events := self._events - tracer.events) <= 0 or self._key in self._warned:
            self._left = 0
        else:
            self._events = events
            if tracer.could_draw:
                self._left, self._more = self._left + self._more, 0
        return result

    def _warn(self, generator: str) -> None:
        with self._lock:
            if self._key in self._warned:
                return
            self._warned.add(self._key)
        self._left = 0
        warnings.warn(
            f"Stage '{self._stage}' draws from the global generator of {generator}, which is not "
            "seeded for it, so its output differs from run to run and after a resume. Draw from "
            'ap.rng(), or give it executor="process", where that generator is seeded.',
            stacklevel=1,
        )
