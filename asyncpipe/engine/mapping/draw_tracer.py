"""Tells whether one call draws from a global generator, by tracing the call's own thread.

It counts as a draw if a line that names one of a generator's functions has run, and that
generator's state has changed since. Neither would be enough alone.
"""

import dis
import inspect
import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeAlias

from numpy import random as numpy_random

from asyncpipe.engine.fields import members_of

# By line number, the dotted names on it. One that follows an expression begins with "".
_Names: TypeAlias = dict[int | None, list[list[str]]]

_EVENTS_PER_CALL = 5000  # After so many, the rest of a call runs at full speed.

_TORCH_FUNCTIONS = {"randperm", "normal", "poisson"} | {
    f"{name}{like}" for name in ("rand", "randn", "randint") for like in ("", "_like")
}
# Recognised by name alone, since the tensor is often an expression that we can't look up.
_TENSOR_METHODS = {"bernoulli", "multinomial"} | {
    f"{name}_" for name in ("bernoulli", "exponential", "normal", "random", "uniform")
}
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


@cache
def _draw_names() -> frozenset[str]:
    public = (name for name in (*random.__all__, *numpy_random.__all__) if name.islower())
    return frozenset({*public, *_TORCH_FUNCTIONS, *_TENSOR_METHODS})


def _suspect_names(frame: FrameType) -> _Names:
    """Empty for code that names no function of a generator, as nearly all code does."""
    if (lines := _suspects.get(code := frame.f_code)) is None:
        named = _draw_names().intersection((*code.co_names, *code.co_freevars))
        aliased = any(generator_of(frame.f_globals.get(name)) for name in code.co_names)
        lines = _dotted_names(code) if named or aliased else {}
        if named == {"bytes"} and not aliased:  # NumPy has a `bytes`, but it is mostly the builtin.
            is_numpys = any("bytes" in chain[1:] for line in lines.values() for chain in line)
            lines = lines if is_numpys else {}
        _suspects[code] = lines
    return lines


def _dotted_names(code: CodeType) -> _Names:
    lines: _Names = defaultdict(list)
    chain: list[str] | None = None
    for each in dis.get_instructions(code):
        on_line = lines[each.positions.lineno if each.positions else None]
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if chain is None:
                on_line.append(chain := [""])
            chain.append(each.argval)
        elif any(kind in each.opname for kind in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            # Newer Pythons join two instructions into one.
            on_line.append(chain := [each.argval if type(each.argval) is str else each.argval[-1]])
        elif each.opname != "EXTENDED_ARG":
            chain = None
    return lines


def _generator_in(chain: list[str], frame: FrameType) -> str | None:
    """The global generator that a dotted name leads to. This runs none of the user's code."""
    if chain[-1] in _TENSOR_METHODS and len(chain) > 1 and _torch() is not None:
        return "torch"
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0]))
    for name in chain[1:]:
        if id(value) in _OWNERS and name in _draw_names():
            return _OWNERS[id(value)]
        if issubclass(type(value), ModuleType):
            value = members_of(value).get(name)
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
