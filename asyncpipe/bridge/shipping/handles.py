"""Pickles a job without the handles that its objects open on first use.

Reading `dataset[0]` between epochs may leave an open file on the dataset. A worker opens its own.
"""

from functools import cached_property
from types import FunctionType
from typing import Any

from asyncpipe.bridge.analysis.names import Names, is_script, is_user_module, names_in
from asyncpipe.bridge.analysis.paths import members
from asyncpipe.bridge.transport.serialization import RequestPickler, can_pickle


class WithoutHandles(RequestPickler):
    def reducer_override(self, value: Any) -> Any:
        home = type(value).__module__
        if not (is_user_module(home) or is_script(home)) or isinstance(value, type):
            return super().reducer_override(value)
        reduced = value.__reduce_ex__(5)
        if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
            return NotImplemented
        state = dict(reduced[2])
        held = {
            name: each for cls in type(value).__mro__[::-1] for name, each in members(cls).items()
        }
        code = {name: _names(each) for name, each in held.items()}
        declared = code.pop("__init__", None)
        for name in list(state):
            is_cached = isinstance(held.get(name), cached_property)
            is_lazy = is_cached or any(_opens(name, each, code) for each in code.values() if each)
            if is_lazy and not can_pickle(state[name], self._references is not None):
                if declared is not None and name in declared.stored and not is_cached:
                    state[name] = None
                else:
                    del state[name]
        return *reduced[:2], state or None, *reduced[3:]


def _names(member: Any) -> Names | None:
    fn = member.fget if isinstance(member, property) else member
    return names_in(fn.__code__) if type(fn) is FunctionType else None


def _opens(name: str, method: Names, code: dict[str, Names | None]) -> bool:
    """Whether `method` reads attribute `name`, and also sets it or calls a method that does."""
    called = (code.get(other) for other in method.loaded)
    return name in method.loaded and any(name in each.stored for each in (method, *called) if each)
