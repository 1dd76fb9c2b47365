"""Compares the module and class variables that a job reads with those of the last epoch."""

import os
import sys
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from asyncpipe.bridge.analysis.import_time import import_time
from asyncpipe.bridge.analysis.names import is_script, is_third_party, is_user_module
from asyncpipe.bridge.analysis.paths import MISSING, Path, format_path, look_up, name_of, steps
from asyncpipe.bridge.analysis.reachability import Reachability
from asyncpipe.bridge.per_worker import _Getter
from asyncpipe.bridge.shipping.variables import Digest, ValuePickler, VariableUpdate
from asyncpipe.bridge.transport.serialization import dump_request, joined
from asyncpipe.errors import WorkerError

_LARGE = 64 << 20  # A worker's import builds such a value more cheaply than it could be sent.
_DEEPEST = 6  # Steps in a path.
_ATOMS = (int, float, bool, type(None))
_IMMUTABLE = (int, float, str, bytes, tuple, os.PathLike, type(None))

# If a worker made its own object of these modules, it would silently miss the parent's data.
_CARRY_DATA = ("multiprocessing.sharedctypes", "multiprocessing.queues")

Host: TypeAlias = Literal["same", "other", "unknown"]  # Where the workers are.

_versions = count(1)


@dataclass(frozen=True)
class _LastSeen:
    """It must not refer to the user's objects, which could keep their loader alive."""

    kind: str  # The name of its type.
    identity: object  # Equal for as long as the value is the same.
    variable: VariableUpdate | None = None  # None while workers use the value that they import.


class _Pickled:
    """A value's pickle and digest, or else the `problem` that prevents pickling it."""

    def __init__(self, value: Any, same_host: bool) -> None:
        self.value = value
        self._same_host = same_host
        self.code: list[Any] = []  # The functions, classes and modules in it.
        self.digest: Digest = (0, 0)
        self.problem = ""
        pickler = ValuePickler(lambda code, _: self.code.append(code), same_host=same_host)
        self.generators = pickler.left_out
        try:
            self.digest = pickler.digest(value)
            if pickler.generators:  # The digest leaves them out, and `SystemRandom` can't be sent.
                dump_request(pickler.generators)
        except Exception as error:
            self.problem = str(error) or repr(error)
            self.code += [type(value), value]
        else:
            if self.digest[0] <= _LARGE and not self.generators:
                self.data = joined(pickler.finish())

    @cached_property
    def data(self) -> bytes:
        return joined(ValuePickler(states=True, same_host=self._same_host).request(self.value))


Pickles: TypeAlias = dict[int, _Pickled]  # By `id`. A pass's stages share it, to pickle each once.
_Holders: TypeAlias = dict[_Pickled, list[Path]]


class VariableTracker:
    def __init__(self, host: Host) -> None:
        self._other_host, self._same_host = host == "other", host == "same"
        self._seen: dict[Path, _LastSeen] = {}

    def updates(self, reach: Reachability, pickles: Pickles) -> tuple[VariableUpdate, ...]:
        """All that a new worker needs. An unchanged variable gives the same object as last time."""
        holders: _Holders = {}
        for path, value in reach.variables():
            self._gather(path, value, holders, reach, pickles)
        handles = {name_of(path[-1]) for each in holders if each.problem for path in holders[each]}
        own = reach.assigned_with(handles)
        seen: dict[Path, _LastSeen] = {}
        for each, held_at in holders.items():
            if not (paths := tuple(path for path in held_at if name_of(path[-1]) not in own)):
                continue
            if each.problem:
                seen.update(dict.fromkeys(paths, self._of_unpicklable(paths, each, reach)))
            else:
                seen.update(dict.fromkeys(paths, self._of_value(paths, each)))
        for path in sorted(self._seen.keys() - seen.keys(), key=format_path):
            if gone := self._of_removed(path, reach):
                seen[path] = gone
        self._seen = seen
        return tuple({id(v): v for each in seen.values() if (v := each.variable)}.values())

    def _gather(
        self, path: Path, value: Any, holders: _Holders, reach: Reachability, pickles: Pickles
    ) -> None:
        each = pickles.get(id(value)) or _Pickled(value, self._same_host)
        # Python may intern equal numbers and short strings, so sharing an `id` does not link them.
        if not (type(value) in _ATOMS or (type(value) is str and len(value) < 1000)):
            pickles[id(value)] = each
        holders.setdefault(each, []).append(path)
        if len(holders[each]) == 1:
            for code in each.code:
                reach.add(code)
            goes_deeper = each.problem and len(path) < _DEEPEST and _has_parts(value)
            for step, part in steps(value) if goes_deeper else ():
                self._gather((*path, step), part, holders, reach, pickles)

    def _of_removed(self, path: Path, reach: Reachability) -> _LastSeen | None:
        """The snapshot for a variable that has been deleted, or a monkeypatch that was undone."""
        data = b"" if path in reach.definitions else None
        if data is None and look_up(path, sys.modules.get) is not MISSING:
            return None
        if (before := self._seen[path]).identity == data:
            return before
        if look_up(path[:-1], sys.modules.get) is MISSING:
            return None
        return _LastSeen("", data, VariableUpdate((path,), (0, 0), data, next(_versions)))

    def _of_value(self, paths: tuple[Path, ...], each: _Pickled) -> _LastSeen:
        kind, identity = type(each.value).__qualname__, (each.digest, each.generators)
        before = [self._seen[path] for path in paths if path in self._seen]
        changed = any(seen.identity != identity for seen in before)
        if before and not changed:
            kept = max(before, key=lambda seen: seen.variable.version if seen.variable else -1)
            if kept.variable is None or kept.variable.paths == paths:
                return kept
            return replace(kept, variable=replace(kept.variable, paths=paths))
        if not changed and self._workers_make_their_own(paths, each):
            return _LastSeen(kind, identity)
        version = next(_versions) if changed else 0
        return _LastSeen(kind, identity, VariableUpdate(paths, each.digest, each.data, version))

    def _workers_make_their_own(self, paths: tuple[Path, ...], each: _Pickled) -> bool:
        if not self._other_host and all(is_third_party(path[0]) for path in paths):
            return False  # Parsing a package is slow, so the worker does it, if its value differs.
        made = [(path, import_time(path[0], self._other_host)) for path in paths]
        if any(path[-1] in source.literal - source.varying for path, source in made):
            return False
        if each.digest[0] > _LARGE or type(each.value) is _Getter:
            return True
        is_immutable = issubclass(type(each.value), _IMMUTABLE)
        return any(
            path[1] in source.borrowed or (is_immutable and path[-1] in source.varying)
            for path, source in made
        )

    def _of_unpicklable(
        self, paths: tuple[Path, ...], each: _Pickled, reach: Reachability
    ) -> _LastSeen:
        """Raises if workers need the value itself. Otherwise `_gather` has followed its parts."""
        kind, identity = type(each.value).__qualname__, id(each.value)
        home = type(each.value).__module__
        is_shared = home in _CARRY_DATA or (home, kind) == ("multiprocessing.synchronize", "Event")
        for path in paths:
            if name_of(path[-1]) not in reach.mentioned:
                continue
            name, before = format_path(path), self._seen.get(path)
            if is_shared and self._same_host:
                raise WorkerError(
                    f"{name} is a {kind} that a worker process can't share: {each.problem}."
                )
            if before is None or before.identity == identity:
                continue
            if not (_has_parts(each.value) and before.kind == kind):
                raise WorkerError(
                    f"{name} has changed since the last epoch, and can't be pickled for a "
                    f"worker process: {each.problem}. Set what it is made from, such as a path, "
                    'and make it inside the function, or use executor="thread".'
                )
        return _LastSeen(kind, identity)


def _has_parts(value: Any) -> bool:
    """Whether to send its parts. Not for a package's object, whose attributes may be OS handles."""
    home = type(value).__module__
    is_plain = issubclass(type(value), (dict, list, SimpleNamespace, Namespace))
    return is_plain or is_user_module(home) or is_script(home)
