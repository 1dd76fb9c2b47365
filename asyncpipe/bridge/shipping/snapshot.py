"""Follows the module and class variables that a job reads, from epoch to epoch."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from asyncpipe.bridge.analysis.import_time import import_time
from asyncpipe.bridge.analysis.names import is_script, is_third_party, is_users
from asyncpipe.bridge.analysis.paths import MISSING, Key, Path, look_up, members, name_of, spelt
from asyncpipe.bridge.analysis.reachability import Reach
from asyncpipe.bridge.per_worker import Getter
from asyncpipe.bridge.shipping.variables import Digest, ValuePickler, Variable
from asyncpipe.bridge.transport.serialization import joined
from asyncpipe.errors import WorkerError

_LARGE = 64 << 20  # A worker's import builds such a value more cheaply than it could be sent.
_DEEPEST = 6  # Steps in a path.
_ATOMS = (int, float, bool, type(None))
_IMMUTABLE = (int, float, str, bytes, tuple, os.PathLike, type(None))

# A worker's own would silently hold none of what the parent puts in it.
_CARRY_DATA = ("multiprocessing.sharedctypes", "multiprocessing.queues")

Host: TypeAlias = Literal["same", "other", "unknown"]  # Where the workers are.

_versions = count(1)


@dataclass(frozen=True)
class _Seen:
    """It refers to nothing of the user's, which would keep their loader from being collected."""

    kind: str  # The name of its type.
    mark: object  # Equal for as long as the value is the same.
    variable: Variable | None = None  # None while the worker's own import stands.


class _Pickled:
    """A value as it is now, or the `problem` that pickling it meets."""

    def __init__(self, value: Any, same_host: bool) -> None:
        self.value = value
        self._same_host = same_host
        self.code: list[Any] = []  # The functions, classes and modules in it.
        self.digest: Digest = (0, 0)
        self.problem = ""
        pickler = ValuePickler(lambda met, _: self.code.append(met), same_host=same_host)
        self.generators = pickler.generators
        try:
            self.digest = pickler.digest(value)
        except Exception as error:
            self.problem = str(error) or repr(error)
            self.code += [type(value), value]
        else:
            if self.digest[0] <= _LARGE and not self.generators:
                self.data = joined(pickler.finish())

    @cached_property
    def data(self) -> bytes:
        return joined(ValuePickler(states=True, same_host=self._same_host).request(self.value))


Pickles: TypeAlias = dict[int, _Pickled]  # One pass's, so that its stages pickle a value once.
_Holders: TypeAlias = dict[_Pickled, list[Path]]


class Snapshots:
    def __init__(self, host: Host) -> None:
        self._other_host, self._same_host = host == "other", host == "same"
        self._seen: dict[Path, _Seen] = {}

    def take(self, reach: Reach, pickles: Pickles) -> tuple[Variable, ...]:
        """All that a new worker needs. One that has not changed is the same object as before."""
        holders: _Holders = {}
        for path, value in reach.variables():
            _gather(path, value, holders, reach, pickles, self._same_host)
        handles = {name_of(path[-1]) for each in holders if each.problem for path in holders[each]}
        own = reach.set_with(handles)
        seen: dict[Path, _Seen] = {}
        for each, held_at in holders.items():
            if not (paths := tuple(path for path in held_at if name_of(path[-1]) not in own)):
                continue
            found = self._handle(paths, each, reach) if each.problem else self._value(paths, each)
            seen.update(dict.fromkeys(paths, found))
        for path in sorted(self._seen.keys() - seen.keys(), key=spelt):
            if gone := self._gone(path, reach):
                seen[path] = gone
        self._seen = seen
        return tuple({id(v): v for each in seen.values() if (v := each.variable)}.values())

    def _gone(self, path: Path, reach: Reach) -> _Seen | None:
        """For what is no longer a variable: it was deleted, or a patch has been undone."""
        data = b"" if path in reach.definitions else None
        if data is None and look_up(path, sys.modules.get) is not MISSING:
            return None
        if (before := self._seen[path]).mark == data:
            return before
        if look_up(path[:-1], sys.modules.get) is MISSING:
            return None
        return _Seen("", data, Variable((path,), (0, 0), data, next(_versions)))

    def _value(self, paths: tuple[Path, ...], each: _Pickled) -> _Seen:
        kind, mark = type(each.value).__qualname__, (each.digest, each.generators)
        before = [self._seen[path] for path in paths if path in self._seen]
        changed = any(seen.mark != mark for seen in before)
        if before and not changed:
            kept = max(before, key=lambda seen: seen.variable.version if seen.variable else -1)
            if kept.variable is None or kept.variable.paths == paths:
                return kept
            return replace(kept, variable=replace(kept.variable, paths=paths))
        if not changed and self._is_left_to_the_import(paths, each):
            return _Seen(kind, mark)
        version = next(_versions) if changed else 0
        return _Seen(kind, mark, Variable(paths, each.digest, each.data, version))

    def _is_left_to_the_import(self, paths: tuple[Path, ...], each: _Pickled) -> bool:
        if not self._other_host and all(is_third_party(path[0]) for path in paths):
            return False  # Reading its source is slow, so a worker does that if its own differs.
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
        home = type(each.value).__module__
        is_shared = home in _CARRY_DATA or (home, kind) == ("multiprocessing.synchronize", "Event")
        for path in paths:
            if is_shared and self._same_host and name_of(path[-1]) in reach.mentioned:
                raise WorkerError(
                    f"{spelt(path)} is a {kind} that a worker process can't share: {each.problem}."
                )
            before = self._seen.get(path)
            if before is None or before.mark == mark or name_of(path[-1]) not in reach.mentioned:
                continue
            if not (_has_parts(each.value) and before.kind == kind):
                raise WorkerError(
                    f"{spelt(path)} has changed since the last epoch, and can't be pickled for a "
                    f"worker process: {each.problem}. Set what it is made from, such as a path, "
                    'and make it inside the function, or use executor="thread".'
                )
        return _Seen(kind, mark)


def _gather(
    path: Path, value: Any, holders: _Holders, reach: Reach, pickles: Pickles, same_host: bool
) -> None:
    # Equal numbers and words may be one object by chance, and must not be set together.
    if type(value) in _ATOMS or (type(value) is str and len(value) < 1000):
        each = _Pickled(value, same_host)
    else:
        each = pickles.get(id(value)) or pickles.setdefault(id(value), _Pickled(value, same_host))
    holders.setdefault(each, []).append(path)
    if len(holders[each]) == 1:
        for code in each.code:
            reach.add(code)
        for step, part in _parts(value) if each.problem and len(path) < _DEEPEST else ():
            _gather((*path, step), part, holders, reach, pickles, same_host)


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
