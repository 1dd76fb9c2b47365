"""Finds the variables of the user's own modules and classes that a job may read.

Pickle sends an importable function or class by name, and a worker imports it afresh. So what the
program has since set on those modules and classes is in no pickle, and is found from the code.
"""

import dis
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumType
from functools import cache, cached_property, lru_cache, partialmethod
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from asyncpipe.bridge.paths import Captured, Path, captured, look_up, members

_STANDARD_LIBRARY = os.path.join(os.path.dirname(dis.__file__), "")
_LOOKS_UP_ANY_NAME = {"getattr", "vars", "__dict__", "globals"}
_CONSTANTS = (type(None), int, float, str, bytes, type, FunctionType)
_SPECIAL_METHODS = {"__call__", "__getitem__", "__getitems__", "__iter__"}


class Names(NamedTuple):
    """Those in a function's code, and in the functions inside it."""

    globals: frozenset[str]
    mentioned: frozenset[str]  # With attributes and strings.
    loaded: frozenset[str]
    stored: frozenset[str]
    imports: frozenset[str]  # A relative one begins with dots.


class Reach:
    """Grows as it is shown the functions, classes and modules that pickling meets."""

    def __init__(self) -> None:
        self.mentioned: set[str] = set()
        self._functions: list[tuple[str, Names]] = []  # All but constructors.
        self.definitions: set[Path] = set()  # Of functions and classes, which any import makes.
        self._seen: dict[tuple[int, bool], Any] = {}
        self._modules: dict[str, ModuleType] = {}  # Those that are used as objects.
        self._found: dict[Path, Any] = {}
        self._given: set[Path] = set()

    def add(self, value: Any, by_value: bool = False) -> None:
        """A function that is pickled `by_value` takes its globals along."""
        if (id(value), by_value) in self._seen:
            return
        self._seen[id(value), by_value] = value
        if issubclass(type(value), ModuleType):
            if is_users(name := members(value).get("__name__")):
                self._modules[name] = value
        elif issubclass(type(value), type):
            for cls in () if by_value else value.__mro__:
                self._add_class(cls)
        elif type(value) is FunctionType:
            self._add_function(value, by_value)
        for inner in () if by_value else _functions_in(value):
            self.add(inner)

    def variables(self) -> Iterator[tuple[Path, Any]]:
        """Each once, including those that are reached while this is being read."""
        while True:
            every = not _LOOKS_UP_ANY_NAME.isdisjoint(self.mentioned)
            for home, module in list(self._modules.items()):
                for name, value in members(module).items():
                    is_data = not (callable(value) or issubclass(type(value), ModuleType))
                    if name in self.mentioned or (every and is_data):
                        self._add_variable((home, name), value)
            if not (found := self._found):
                return
            self._found = {}
            yield from found.items()

    def set_with(self, handles: set[str]) -> set[str]:
        """The handles that the job opens for itself, and any flags that it sets as it does."""
        found: set[str] = set()
        for function, names in self._functions:
            is_called = function in self.mentioned or function in _SPECIAL_METHODS
            if names.stored & names.loaded & handles or (is_called and names.mentioned & handles):
                found |= names.stored
        return found

    def _add_function(self, fn: FunctionType, by_value: bool) -> None:
        home = fn.__globals__.get("__name__")
        if not (is_users(home) or is_script(home)):
            return
        names = names_in(fn.__code__)
        self.mentioned |= names.mentioned
        if fn.__name__ not in ("__init__", "__post_init__", "__setstate__"):
            self._functions.append((fn.__name__, names))
        for name in names.imports:
            with suppress(ImportError):
                self.add(sys.modules.get(resolve_name(name, fn.__globals__.get("__package__"))))
        if by_value or not is_users(home):
            return
        if "globals" in names.globals:
            self.add(sys.modules[home])
        for name in sorted(names.globals & fn.__globals__.keys()):
            self._add_variable((home, name), fn.__globals__[name])
        if (path := _path_of(fn)) and look_up(path, sys.modules.get) is fn:
            for name, value in members(fn).items():
                self._add_variable((*path, name), value)
            for name, value in captured(fn).items():
                if not isinstance(value, _CONSTANTS):
                    self._add_variable((*path, Captured(name)), value)

    def _add_class(self, cls: type) -> None:
        if not is_users(getattr(cls, "__module__", None)):
            return
        path = None if isinstance(cls, EnumType) else _path_of(cls)
        for name, value in members(cls).items():
            if inner := _functions_in(value) + [value] * (type(value) is FunctionType):
                self.add(value)
                is_patch = all(_is_a_stranger(each, cls) for each in inner)
                if path and is_patch and isinstance(value, (FunctionType, staticmethod)):
                    self._add_variable((*path, name), value)
                elif path:
                    self.definitions.add((*path, name))
            elif path and not hasattr(type(value), "__get__") and name != "_abc_impl":
                self._add_variable((*path, name), value)

    def _add_variable(self, path: Path, value: Any) -> None:
        name = str(path[-1])
        if path in self._given or (name.startswith("__") and name not in _SPECIAL_METHODS):
            return
        self._given.add(path)
        if _path_of(value) == path or _is_a_fixed_module(path, value):
            self.definitions.add(path)
            self.add(value)
        else:
            self._found[path] = value


def is_script(module: object) -> bool:
    return module in ("__main__", "__mp_main__")


def is_users(module: object) -> TypeGuard[str]:
    """Whether it can be imported, and is neither installed nor Python's own."""
    if not isinstance(module, str) or is_script(module) or module.split(".")[0] == "asyncpipe":
        return False
    held = members(sys.modules.get(module))
    place = held.get("__file__") or next(iter(held.get("__path__") or ()), None)
    return isinstance(place, str) and not _is_installed(place)


@cache
def _is_installed(place: str) -> bool:
    in_python = place.startswith(_STANDARD_LIBRARY)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(place.split(os.sep))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: dict[str, set[str]] = {name: set() for name in Names._fields}
    recent: list[Any] = [0, None]  # An import's level and list come just before it.
    for each in dis.get_instructions(code):
        value, operation = each.argval, each.opname
        if isinstance(value, CodeType):
            for kind, names in names_in(value)._asdict().items():
                found[kind] |= names
        elif operation == "IMPORT_NAME":
            found["imports"].add("." * recent[0] + value)
            found["imports"].update([value.split(".")[0]] * (not recent[0]))
        elif operation in ("STORE_GLOBAL", "STORE_ATTR"):
            found["stored"].add(value)
        elif isinstance(value, str) and (each.opcode in dis.hasname or operation == "LOAD_CONST"):
            found["loaded"].add(value)
            found["globals"].update([value] * (operation in ("LOAD_GLOBAL", "LOAD_NAME")))
        if operation != "EXTENDED_ARG":
            recent = [recent[1], value]
    found["mentioned"] = found["loaded"] | found["stored"]
    return Names(**{kind: frozenset(names) for kind, names in found.items()})


def _functions_in(value: Any) -> list[Any]:
    """Those that a decorator or a descriptor holds."""
    inner: list[Any] = []
    if issubclass(type(value), (staticmethod, classmethod)):
        inner = [value.__func__]
    elif issubclass(type(value), property):
        inner = [value.fget]
    elif issubclass(type(value), (cached_property, partialmethod)):
        inner = [value.func]
    elif callable(value) and not issubclass(type(value), type):
        inner = [members(value).get("__wrapped__")]
        inner += (each for each in captured(value).values() if type(each) is FunctionType)
    return [each for each in inner if each is not None]


def _is_a_fixed_module(path: Path, value: Any) -> bool:
    """Whether it is a module under its own name, or one that could not be sent by name."""
    if not issubclass(type(value), ModuleType):
        return False
    name = str(members(value).get("__name__"))
    return name.rpartition(".")[2] == path[-1] or sys.modules.get(name) is not value


def _is_a_stranger(fn: Any, cls: type) -> bool:
    """Whether it was defined outside the class, and so may have been put there later."""
    return not str(getattr(fn, "__qualname__", "")).startswith(f"{cls.__qualname__}.")


def _path_of(value: Any) -> Path | None:
    """Where a function or class is defined, if it can be looked up there."""
    if not issubclass(type(value), (type, FunctionType)):
        value = members(value).get("__wrapped__") if callable(value) else None
    name = getattr(value, "__qualname__", "<")
    return None if "<" in name else (value.__module__, *name.split("."))
