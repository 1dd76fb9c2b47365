"""Warns of a function that draws from a global generator in the caller's process.

The trainer draws meanwhile, so a change in a generator's state does not say who drew. The first
calls of a pass are therefore traced, and more of them if the code has a draw that has not yet run.

It counts as a draw if a line that names one of a generator's functions has run in the call's own
thread, and that generator's state has changed since. Neither would be enough alone.
"""

import inspect
import random
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeAlias

from numpy import random as numpy_random

from asyncpipe.engine.bytecode import DottedName, dotted_names, instructions, variables
from asyncpipe.engine.context import Context, Memo
from asyncpipe.engine.fields import namespace
from asyncpipe.engine.log import warn
from asyncpipe.engine.mapping.steps import Step

_CALLS_AT_FIRST, _CALLS_IN_LATER_PASSES, _CALLS_IF_SUSPECT = 16, 1, 1000
_EVENTS_PER_PASS = 20_000  # Tracing stops after so many trace events.
_END = object()
_Names: TypeAlias = dict[int | None, list[DottedName]]  # By line number.

_EVENTS_PER_CALL = 5000  # After so many, the rest of a call runs at full speed.

_TORCH_FUNCTIONS = {"randperm", "normal", "poisson"} | {
    f"{name}{like}" for name in ("rand", "randn", "randint") for like in ("", "_like")
}
# Recognised by name alone, since the tensor is often an expression that we can't look up.
_TENSOR_METHODS = {"bernoulli", "multinomial"} | {
    f"{name}_" for name in ("bernoulli", "exponential", "normal", "random", "uniform")
}
_MODULE_FUNCTIONS = {name for name in (*random.__all__, *numpy_random.__all__) if name.islower()}
_DRAW_NAMES = _MODULE_FUNCTIONS | _TORCH_FUNCTIONS | _TENSOR_METHODS
_STATES: dict[str, Callable[[], object]] = {
    "random": random.getstate,
    "numpy.random": lambda: [
        part.tobytes() if hasattr(part, "tobytes") else part for part in numpy_random.get_state()
    ],
    "torch": lambda: sys.modules["torch"].get_rng_state().numpy().tobytes(),
}
_OWNERS = {
    id(random.seed.__self__): "random",  # type: ignore[attr-defined]
    id(numpy_random.rand.__self__): "numpy.random",  # type: ignore[attr-defined]
}
_suspects: weakref.WeakKeyDictionary[CodeType, _Names] = weakref.WeakKeyDictionary()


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
        warn(
            f"Stage '{self._stage}' draws from the global generator of {generator}, which is not "
            "seeded for it, so its output differs from run to run and after a resume. Draw from "
            'ap.rng(), or give it executor="process", where that generator is seeded.',
            UserWarning,
        )


class DrawTracer:
    """A function for `sys.settrace`. It traces the lines only of code that might draw."""

    def __init__(self, look_ahead: bool) -> None:
        self.events = 0
        self.could_draw = False  # With `look_ahead`: whether any line, run or not, names one.
        self._look_ahead = look_ahead
        self._before: dict[str, object] = {}  # The states of the generators that lines have named.
        self._importer: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        self.events += 1
        if self.events > _EVENTS_PER_CALL:
            self.stop()
            return None
        if self._importer is not None:  # Draws made by importing a module don't count.
            if frame is self._importer and event == "return":
                self._importer = None
            return self if frame is self._importer else None
        if event == "line":
            for chain in _suspect_names(frame).get(frame.f_lineno, ()):
                name = _generator_in(chain, frame)
                if name != "torch" or not _passes_a_generator(frame.f_code):
                    self.suspect(name)
        elif event == "call":
            if frame.f_code.co_name == "<module>":
                self._importer = frame
            elif not (lines := _suspect_names(frame)):
                return None
            elif self._look_ahead and not self.could_draw:
                chains = (chain for line in lines.values() for chain in line)
                self.could_draw = any(_generator_in(chain, frame) for chain in chains)
        return self

    def suspect(self, name: str | None) -> None:
        if name is not None and name not in self._before:
            self._before[name] = _STATES[name]()

    def stop(self) -> None:
        if sys.gettrace() is self:  # Unless `breakpoint()` has taken over.
            sys.settrace(None)

    def drawn_from(self) -> str | None:
        return next((name for name, old in self._before.items() if _STATES[name]() != old), None)


def _suspect_names(frame: FrameType) -> _Names:
    """Empty for code that names no function of a generator, as nearly all code does."""
    if (lines := _suspects.get(code := frame.f_code)) is None:
        named = _DRAW_NAMES.intersection((*code.co_names, *code.co_freevars))
        aliased = any(generator_of(frame.f_globals.get(name)) for name in code.co_names)
        found = dotted_names(instructions(code)) if named or aliased else []
        if named == {"bytes"} and not aliased:  # NumPy has a `bytes`, but it is mostly the builtin.
            found = found if any("bytes" in chain[1:] for _, chain in found) else []
        lines = {}
        for line, chain in found:
            lines.setdefault(line, []).append(chain)
        _suspects[code] = lines
    return lines


def _generator_in(chain: DottedName, frame: FrameType) -> str | None:
    """The global generator that a dotted name leads to. This runs none of the user's code."""
    if chain[-1] in _TENSOR_METHODS and len(chain) > 1 and _torch() is not None:
        return "torch"
    value = variables(frame).get(chain[0], frame.f_globals.get(chain[0]))
    for name in chain[1:]:
        if id(value) in _OWNERS and name in _DRAW_NAMES:
            return _OWNERS[id(value)]
        if issubclass(type(value), ModuleType):
            value = namespace(value).get(name)
        else:
            value = inspect.getattr_static(value, name, None)
    return generator_of(value)


def generator_of(fn: Any) -> str | None:
    """The global generator that `fn` draws from, if it is one of that generator's functions."""
    while type(fn) is partial:
        if "generator" in fn.keywords:
            return None
        fn = fn.func
    kind = type(fn).__name__
    if kind != "method" and not kind.endswith("function_or_method"):  # Built in, or Cython's.
        return None
    name = fn.__name__
    if name in _TORCH_FUNCTIONS and fn is getattr(_torch(), name, None):
        return "torch"
    if name.startswith("get") and name.endswith("state"):
        return None
    return _OWNERS.get(id(getattr(fn, "__self__", None)))


def _passes_a_generator(code: CodeType) -> bool:
    """Whether it has a `generator=` keyword, with which torch leaves its global one alone."""
    names = (each if type(each) is tuple else (each,) for each in code.co_consts)
    return any(type(name) is str and name == "generator" for each in names for name in each)


def _torch() -> ModuleType | None:
    """torch, if it has been imported to the end."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_rng_state") else None
