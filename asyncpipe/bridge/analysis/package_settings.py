"""Finds the settings of installed packages that a job may read: public, simple variables.

Other variables may describe only this process, as `_initialized` or Pillow's list of plugins do.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from asyncpipe.bridge.analysis.names import (
    SPECIAL_METHODS,
    functions_in,
    is_third_party,
    names_in,
    path_of,
)
from asyncpipe.bridge.analysis.paths import MISSING, Key, Path, look_up, members
from asyncpipe.engine.fields import namespace

_CALL_DEPTH = 4
_LONGEST = 100
_SEARCHES_KEPT = 64
_ATOMS = (type(None), bool, int, float, str, bytes)
_ENTRY_POINTS = SPECIAL_METHODS | {"forward"}
_searches: dict[object, set[Path]] = {}  # Cached: a search takes up to 50 ms.


def package_settings(used: Collection[Any], names: frozenset[str]) -> Iterator[tuple[Path, Any]]:
    """`used` has the job's modules, classes and functions, and `names` those in its own code."""
    key = frozenset(map(_label, used)), names
    if (paths := _searches.get(key)) is None:
        if len(_searches) >= _SEARCHES_KEPT:
            _searches.clear()
        paths = _searches[key] = _Search().run(used, names)
    for path in sorted(paths):
        if _is_plain(value := look_up(path, sys.modules.get)):
            yield path, value


def _label(value: Any) -> object:
    """A cache key for `value` that does not keep the user's objects alive."""
    if issubclass(type(value), type):
        return tuple(map(path_of, value.__mro__))
    if type(value) is FunctionType:
        return value.__globals__.get("__name__"), value.__code__
    return str(namespace(value).get("__name__"))


class _Search:
    def __init__(self) -> None:
        self._found: set[Path] = set()
        self._stored: set[str] = set()
        self._seen: set[tuple[int, frozenset[str]]] = set()

    def run(self, used: Collection[Any], names: frozenset[str]) -> set[Path]:
        level = [(each, names) for each in used]
        for _ in range(_CALL_DEPTH):
            level = [inner for value, known in level for inner in self._visit(value, known)]
        # Leave out what the code assigns itself, such as a flag that marks a first call.
        return {path for path in self._found if path[-1] not in self._stored}

    def _visit(self, value: Any, names: frozenset[str]) -> Iterator[tuple[Any, frozenset[str]]]:
        """Records the settings that `value` reads. Yields its callees, each with `names`."""
        if type(value) is FunctionType:
            names = _names(value.__code__)
        if (id(value), names) in self._seen:
            return
        self._seen.add((id(value), names))
        for inner in functions_in(value):
            yield from self._visit(inner, names)
        if type(value) is FunctionType:
            if is_third_party(home := value.__globals__.get("__name__")):
                yield from self._read((home,), value.__globals__, names)
                if any(path[-1] in names for path in self._found):
                    self._stored |= names_in(value.__code__).stored
        elif issubclass(type(value), ModuleType):
            if is_third_party(home := (held := namespace(value)).get("__name__")):
                yield from self._read((home,), held, names)
        elif issubclass(type(value), type):
            yield from self._read_class(value, names)

    def _read_class(self, cls: type, names: frozenset[str]) -> Iterator[Any]:
        bases = [(p, members(b)) for b in cls.__mro__ if (p := path_of(b)) and is_third_party(p[0])]
        before, names = frozenset[str](), names | _ENTRY_POINTS
        while names != before:  # Add the names in each method that is reached, until none is new.
            before = names
            for method in (held[name] for _, held in bases for name in before & held.keys()):
                for fn in (method, *functions_in(method)):
                    names |= _names(fn.__code__) if type(fn) is FunctionType else frozenset()
        for path, held in bases:
            if look_up(path, sys.modules.get) in cls.__mro__:
                yield from self._read(path, held, names)

    def _read(self, owner: Path, held: Mapping[str, Any], names: frozenset[str]) -> Iterator[Any]:
        for name in sorted(name for name in names if name in held):
            path, value = (*owner, name), held[name]
            if _is_plain(value):
                if _is_public(path):
                    self._found.add(path)
            elif issubclass(type(value), ModuleType):
                yield from self._visit(value, names)
            elif issubclass(type(value), type):  # Only its attributes: methods would take seconds.
                if (home := path_of(value)) and len(path) == 2 and is_third_party(home[0]):
                    yield from self._read(home, members(value), names)
            elif callable(value) or functions_in(value):
                yield value, names
            elif type(value) is dict:  # Only keys that the code names, since it may be a registry.
                keys = (key for key in names if _is_plain(value.get(key, MISSING)))
                self._found.update((*path, Key(key)) for key in keys if _is_public(path))
            elif len(path) == 2:  # An object that holds settings.
                yield from self._read(path, members(value), names)


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[str]:
    """Its names and short strings. Far quicker than `names_in`, which decodes the bytecode."""
    inner = (_names(each) for each in code.co_consts if type(each) is CodeType)
    words = (each for each in code.co_consts if type(each) is str and len(each) < _LONGEST)
    return frozenset(code.co_names).union(words, *inner)


def _is_public(path: Path) -> bool:
    return not any(step.startswith("_") for step in path[1:])


def _is_plain(value: Any) -> bool:
    if type(value) is list:  # Such as the channels' means.
        return 0 < len(value) <= _LONGEST and all(type(each) in (int, float) for each in value)
    if type(value) in (tuple, frozenset):
        return len(value) <= _LONGEST and all(map(_is_plain, value))
    return type(value) in _ATOMS or issubclass(type(value), (PurePath, Enum))
