"""Finds the variables of the user's own modules and classes that a job may read.

Pickle sends an importable function or class by name, and a worker imports it afresh. That loses
whatever the program has set on those modules and classes, so it is found by reading the bytecode.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumType
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from asyncpipe.bridge.analysis.names import (
    SPECIAL_METHODS,
    Names,
    functions_in,
    is_script,
    is_user_module,
    names_in,
    path_of,
)
from asyncpipe.bridge.analysis.package_settings import package_settings
from asyncpipe.bridge.analysis.paths import Captured, Path, captured, look_up, members

_LOOKS_UP_ANY_NAME = {"getattr", "vars", "__dict__", "globals"}
_CONSTANTS = (type(None), int, float, str, bytes, type, FunctionType)


class Reachability:
    """Call `add` with each function, class and module in a job's pickle, then read `variables`."""

    def __init__(self) -> None:
        self.mentioned: set[str] = set()
        self._functions: list[tuple[str, Names]] = []  # All but constructors.
        self.definitions: set[Path] = set()  # Functions and classes, which workers get by import.
        self._seen: dict[tuple[int, bool], Any] = {}
        self._modules: dict[str, ModuleType] = {}  # Those whose attributes the code may read.
        self._found: dict[Path, Any] = {}
        self._reported: set[Path] = set()

    def add(self, value: Any, by_value: bool = False) -> None:
        """If a function is pickled `by_value`, its globals are in that pickle and are skipped."""
        if (id(value), by_value) in self._seen:
            return
        self._seen[id(value), by_value] = value
        if issubclass(type(value), ModuleType):
            if is_user_module(name := members(value).get("__name__")):
                self._modules[name] = value
        elif issubclass(type(value), type):
            for cls in () if by_value else value.__mro__:
                self._add_class(cls)
        elif type(value) is FunctionType:
            self._add_function(value, by_value)
        for inner in () if by_value else functions_in(value):
            self.add(inner)

    def variables(self) -> Iterator[tuple[Path, Any]]:
        """Yields each variable once, including any that `add` finds during the iteration."""
        while True:
            every = not _LOOKS_UP_ANY_NAME.isdisjoint(self.mentioned)
            for home, module in list(self._modules.items()):
                for name, value in members(module).items():
                    is_data = not (callable(value) or issubclass(type(value), ModuleType))
                    if name in self.mentioned or (every and is_data):
                        self._add_variable((home, name), value)
            if not (found := self._found):
                yield from package_settings(self._seen.values(), frozenset(self.mentioned))
                return
            self._found = {}
            yield from found.items()

    def assigned_with(self, handles: set[str]) -> set[str]:
        """The names that code which opens or uses these handles assigns. Workers set their own."""
        found: set[str] = set()
        for function, names in self._functions:
            is_called = function in self.mentioned or function in SPECIAL_METHODS
            if names.stored & names.loaded & handles or (is_called and names.mentioned & handles):
                found |= names.stored
        return found

    def _add_function(self, fn: FunctionType, by_value: bool) -> None:
        home = fn.__globals__.get("__name__")
        if not (is_user_module(home) or is_script(home)):
            return
        names = names_in(fn.__code__)
        self.mentioned |= names.mentioned
        if fn.__name__ not in ("__init__", "__post_init__", "__setstate__"):
            self._functions.append((fn.__name__, names))
        for name in names.imports:
            with suppress(ImportError):
                self.add(sys.modules.get(resolve_name(name, fn.__globals__.get("__package__"))))
        if by_value or not is_user_module(home):
            return
        if "globals" in names.globals:
            self.add(sys.modules[home])
        for name in sorted(names.globals & fn.__globals__.keys()):
            self._add_variable((home, name), fn.__globals__[name])
        if (path := path_of(fn)) and look_up(path, sys.modules.get) is fn:
            for name, value in members(fn).items():
                self._add_variable((*path, name), value)
            for name, value in captured(fn).items():
                if not isinstance(value, _CONSTANTS):
                    self._add_variable((*path, Captured(name)), value)

    def _add_class(self, cls: type) -> None:
        if not is_user_module(getattr(cls, "__module__", None)):
            return
        path = None if isinstance(cls, EnumType) else path_of(cls)
        for name, value in members(cls).items():
            if inner := functions_in(value) + [value] * (type(value) is FunctionType):
                self.add(value)
                is_patch = all(_is_defined_elsewhere(each, cls) for each in inner)
                if path and is_patch and isinstance(value, (FunctionType, staticmethod)):
                    self._add_variable((*path, name), value)
                elif path:
                    self.definitions.add((*path, name))
            elif path and not hasattr(type(value), "__get__") and name != "_abc_impl":
                self._add_variable((*path, name), value)

    def _add_variable(self, path: Path, value: Any) -> None:
        name = str(path[-1])
        if path in self._reported or (name.startswith("__") and name not in SPECIAL_METHODS):
            return
        self._reported.add(path)
        if path_of(value) == path or _is_a_fixed_module(path, value):
            self.definitions.add(path)
            self.add(value)
        else:
            self._found[path] = value


def _is_a_fixed_module(path: Path, value: Any) -> bool:
    """Whether it is a module that a plain import put there, or one that can't be sent by name."""
    if not issubclass(type(value), ModuleType):
        return False
    name = str(members(value).get("__name__"))
    return name.rpartition(".")[2] == path[-1] or sys.modules.get(name) is not value


def _is_defined_elsewhere(fn: Any, cls: type) -> bool:
    """Whether it was defined outside the class, and so may be a monkeypatch."""
    return not str(getattr(fn, "__qualname__", "")).startswith(f"{cls.__qualname__}.")
