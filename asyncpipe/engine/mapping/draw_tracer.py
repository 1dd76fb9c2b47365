"""Tells whether one call draws from a global generator. Tracing affects only the call's thread.

A draw is a line that ran there and names a generator's function, followed by a change in that
generator's state.
"""

import dis
import inspect
import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import CodeType, FrameType, ModuleType
from typing import Any

from numpy import random as numpy_random

_EVENTS_PER_CALL = 5000  # After so many, the rest of a call runs at full speed.

_TORCH_FUNCTIONS = {"randperm", "normal", "poisson"} | {
    f"{name}{like}" for name in ("rand", "randn", "randint") for like in ("", "_like")
}
# Known by name alone, since a tensor is seldom a plain variable.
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
_verdicts: weakref.WeakKeyDictionary[CodeType, bool] = weakref.WeakKeyDictionary()


class Tracer:
    def __init__(self, look_ahead: bool) -> None:
        self.events = 0
        self.could_draw = False  # Whether any line names a generator, if asked to `look_ahead`.
        self._look_ahead = look_ahead
        self._before: dict[str, object] = {}  # The states of the generators that lines have named.
        self._importer: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        self.events += 1
        if self.events > _EVENTS_PER_CALL:
            self.stop()
            return None
        code = frame.f_code
        if self._importer is not None:  # What a module draws as it loads is not the function's.
            if frame is self._importer and event == "return":
                self._importer = None
            return self if frame is self._importer else None
        if event == "call":
            if code.co_name == "<module>":
                self._importer = frame
            elif not _may_draw(frame):
                return None
            elif self._look_ahead and not self.could_draw:
                chains = (chain for line in _chains(code).values() for chain in line)
                self.could_draw = any(_generator_in(chain, frame) for chain in chains)
        if event == "line":
            for chain in _chains(code).get(frame.f_lineno, ()):
                name = _generator_in(chain, frame)
                if name != "torch" or not _passes_a_generator(code):
                    self.suspect(name)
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


def _may_draw(frame: FrameType) -> bool:
    """A quick look, since reading a function's instructions is slow."""
    if (verdict := _verdicts.get(code := frame.f_code)) is None:
        named = not _draw_names().isdisjoint((*code.co_names, *code.co_freevars))
        renamed = (generator_of(frame.f_globals.get(name)) for name in code.co_names)
        verdict = _verdicts[code] = named or any(renamed)
    return verdict


@lru_cache(maxsize=256)
def _chains(code: CodeType) -> dict[int | None, list[list[str]]]:
    """The dotted names on each line. One that follows an expression begins with ""."""
    lines: dict[int | None, list[list[str]]] = defaultdict(list)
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
    """Looks names up without running any of the user's code."""
    if chain[-1] in _TENSOR_METHODS and len(chain) > 1 and _torch() is not None:
        return "torch"
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0]))
    for name in chain[1:]:
        if id(value) in _OWNERS and name in _draw_names():
            return _OWNERS[id(value)]
        if issubclass(type(value), ModuleType):
            value = object.__getattribute__(value, "__dict__").get(name)
        else:
            value = inspect.getattr_static(value, name, None)
    return generator_of(value)


def generator_of(fn: Any) -> str | None:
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
    names = (each if type(each) is tuple else (each,) for each in code.co_consts)
    return any(type(name) is str and name == "generator" for each in names for name in each)


def _torch() -> ModuleType | None:
    """It lacks `get_rng_state` until its import ends."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_rng_state") else None
