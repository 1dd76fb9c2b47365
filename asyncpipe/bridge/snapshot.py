"""Follows the module and class variables that a job reads, from epoch to epoch."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from types import SimpleNamespace
from typing import Any

from asyncpipe.bridge.import_time import import_time
from asyncpipe.bridge.per_worker import Getter
from asyncpipe.bridge.reach import Reach, is_script, is_users
from asyncpipe.bridge.serialization import joined
from asyncpipe.bridge.variables import (
    MISSING,
    Digest,
    Key,
    Path,
    ValuePickler,
    Variable,
    look_up,
    members,
    spelt,
)
from asyncpipe.errors import WorkerError

_LARGE = 64 << 20  # A worker's import builds such a value more cheaply than it could be sent.
_DEEPEST = 6  # Steps in a path.
_IMMUTABLE = (int, float, str, bytes, tuple, os.PathLike, type(None))

_versions = count(1)


@dataclass(frozen=True)
class _Seen:
    """It refers to nothing of the user's, which would keep their loader from being collected."""

    kind: str  # The name of its type.
    mark: object  # Equal for as long as the value is the same.
    variable: Variable | None = None  # None while the worker's own import stands.


@dataclass
class _Pickled:
    value: Any
    digest: Digest | None = None
    pickler: ValuePickler | None = None
    problem: str = ""
    paths: list[Path] = field(default_factory=list)


class Snapshots:
    def __init__(self, other_host: bool) -> None:
        self._other_host = other_host
        self._seen: dict[Path, _Seen] = {}

    def take(self, reach: Reach) -> tuple[Variable, ...]:
        """All that a new worker needs. One that has not changed is the same object as before."""
        values: dict[int, _Pickled] = {}
        for path, value in reach.variables():
            _pickle(path, value, values, reach)
        # A function that opens a handle may also set a flag, which must not go without it.
        handles = {_name(p) for each in values.values() if each.problem for p in each.paths}
        own = {name for use in reach.uses if use.mentioned & handles for name in use.stored}
        seen: dict[Path, _Seen] = {}
        for each in values.values():
            if not (paths := tuple(path for path in each.paths if _name(path) not in own)):
                continue
            found = self._handle(paths, each, reach) if each.problem else self._value(paths, each)
            seen.update(dict.fromkeys(paths, found))
        for path, before in self._seen.items():
            if path not in seen and look_up(path, sys.modules.get) is MISSING:
                if before.mark is MISSING:
                    seen[path] = before
                elif look_up(path[:-1], sys.modules.get) is not MISSING:
                    deleted = Variable((path,), (0, 0), None, next(_versions))
                    seen[path] = _Seen("", MISSING, deleted)
        self._seen = seen
        return tuple({id(v): v for each in seen.values() if (v := each.variable)}.values())

    def _value(self, paths: tuple[Path, ...], each: _Pickled) -> _Seen:
        assert each.digest is not None
        assert each.pickler is not None
        kind, mark = type(each.value).__qualname__, (each.digest, each.pickler.generators)
        before = [self._seen[path] for path in paths if path in self._seen]
        changed = any(seen.mark != mark for seen in before)
        if before and not changed:
            kept = max(before, key=lambda seen: seen.variable.version if seen.variable else -1)
            if kept.variable is None or kept.variable.paths == paths:
                return kept
            return replace(kept, variable=replace(kept.variable, paths=paths))
        if not changed and self._is_left_to_the_import(paths, each):
            return _Seen(kind, mark)
        pickler = each.pickler
        if pickler.generators:
            (pickler := ValuePickler(states=True)).dump(each.value)
        version = next(_versions) if changed else 0
        return _Seen(kind, mark, Variable(paths, each.digest, joined(pickler.finish()), version))

    def _is_left_to_the_import(self, paths: tuple[Path, ...], each: _Pickled) -> bool:
        assert each.digest is not None
        made = [(path, import_time(path[0], self._other_host)) for path in paths]
        if any(path[-1] in source.literal - source.varying for path, source in made):
            return False
        if each.digest[0] > _LARGE or type(each.value) is Getter:
            return True
        is_immutable = issubclass(type(each.value), _IMMUTABLE)
        return any(
            path[1] in source.borrowed or (is_immutable and path[-1] in source.varying)
            for path, source in made
        )

    def _handle(self, paths: tuple[Path, ...], each: _Pickled, reach: Reach) -> _Seen:
        """A value that can't be sent. What it holds is followed instead, if it has such parts."""
        kind, mark = type(each.value).__qualname__, id(each.value)
        for path in paths:
            before = self._seen.get(path)
            if before is None or before.mark == mark or _name(path) not in reach.mentioned:
                continue
            if not (_has_parts(each.value) and before.kind == kind):
                raise WorkerError(
                    f"{spelt(path)} has changed since the last epoch, and can't be pickled for a "
                    f"worker process: {each.problem}. Set what it is made from, such as a path, "
                    'and make it inside the function, or use executor="thread".'
                )
        return _Seen(kind, mark)


def _pickle(path: Path, value: Any, values: dict[int, _Pickled], reach: Reach) -> None:
    """Once for each object. Equal numbers and strings may be one object by chance, and are not."""
    is_atom = type(value) in (int, float, bool, type(None)) or (
        type(value) is str and len(value) < 1000
    )
    if is_atom or (each := values.get(id(value))) is None:
        each = _Pickled(value)
        values[id(each if is_atom else value)] = each
        pickler = ValuePickler(lambda met, _: reach.add(met))
        try:
            each.digest, each.pickler = pickler.digest(value), pickler
        except Exception as error:
            each.problem = str(error) or repr(error)
    each.paths.append(path)
    if each.problem:
        reach.add(type(value))
        reach.add(value)
        for step, part in _parts(value) if len(path) < _DEEPEST and len(each.paths) == 1 else ():
            _pickle((*path, step), part, values, reach)


def _has_parts(value: Any) -> bool:
    """An installed package's object may keep the state of its handles in its attributes."""
    home = type(value).__module__
    is_plain = issubclass(type(value), (dict, list, SimpleNamespace, Namespace))
    return is_plain or is_users(home) or is_script(home)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        pairs = list(dict.items(value))
        yield from ((Key(key), part) for key, part in pairs if type(key) in (str, int))
    elif issubclass(type(value), list):
        yield from ((Key(number), part) for number, part in enumerate(list(value)))
    elif _has_parts(value):
        yield from members(value).items()


def _name(path: Path) -> Any:
    return path[-1].key if type(path[-1]) is Key else path[-1]
