"""A variable of one of the user's modules or classes, on its way from the parent to a worker."""

import importlib
import io
import mmap
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncpipe.bridge.serialization import Met, RequestPickler, load_request

MISSING = object()
_GENERATORS = {"_random.Random", "torch._C.Generator"}


class Key(NamedTuple):
    """A step into a dict or a list. Any other step is an attribute's name."""

    key: Any


Path: TypeAlias = tuple[Any, ...]  # A module's name, and the steps from there.
Digest: TypeAlias = tuple[int, int]  # A pickle's size and checksum.
Mark: TypeAlias = tuple[Digest, int]


@dataclass(frozen=True)
class Variable:
    paths: tuple[Path, ...]  # All hold one object.
    digest: Digest
    data: bytes | None  # None if it has been deleted.
    version: int  # 0 until it is seen to change. A worker's import may have made the same.

    @property
    def mark(self) -> Mark:
        return self.digest, self.version

    def is_in(self, known: dict[Path, Mark]) -> bool:
        return all(known.get(path) == self.mark for path in self.paths)


class ValuePickler(RequestPickler):
    """Refuses what would pickle, but as a mere copy of something that its process has open.

    Without `states` a random generator is only named, so that drawing from it is no change.
    """

    def __init__(self, met: Met | None = None, states: bool = False) -> None:
        super().__init__(met)
        self.generators: list[int] = []
        self._states = states

    def reducer_override(self, value: Any) -> Any:
        kind = _kind_of(type(value))
        if kind == "open" or (kind == "array" and _is_mapped(value)):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to its process")
        if kind == "generator" and not self._states:
            self.generators.append(id(value))
            return str, (type(value).__name__,)
        return super().reducer_override(value)

    def digest(self, value: Any) -> Digest:
        self.dump(value)
        size = checksum = 0
        for part in self.parts:
            raw = pickle.PickleBuffer(part).raw()
            size += len(raw)
            # Such a buffer may be a file that is far larger than memory.
            if not (type(part) is pickle.PickleBuffer and raw.readonly and len(raw) > 1 << 26):
                checksum = zlib.crc32(raw, checksum)
        return size, checksum


_kinds: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def _kind_of(cls: type) -> str:
    if (kind := _kinds.get(cls)) is None:
        names = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
        is_file = issubclass(cls, io.IOBase) and cls not in (io.BytesIO, io.StringIO)
        if is_file or cls is weakref.finalize or str(cls.__module__).startswith("multiprocessing"):
            kind = "open"
        elif names & _GENERATORS or any(name.startswith("numpy.random.") for name in names):
            kind = "generator"
        else:
            kind = "array" if issubclass(cls, np.ndarray) else ""
        _kinds[cls] = kind
    return kind


def _is_mapped(array: Any) -> bool:
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def members(owner: Any) -> dict[str, Any]:
    """A copy of its own attributes. It runs none of its code, so it wakes nothing lazy."""
    kind = type if issubclass(type(owner), type) else object
    try:
        return dict(kind.__getattribute__(owner, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def look_up(path: Path, module_of: Callable[[str], Any]) -> Any:
    value = module_of(path[0])
    for step in path[1:]:
        if type(step) is not Key:
            value = members(value).get(step, MISSING)
        elif isinstance(value, dict):
            value = dict.get(value, step.key, MISSING)
        else:
            value = (
                value[step.key] if isinstance(value, list) and step.key < len(value) else MISSING
            )
    return value


def spelt(path: Path) -> str:
    steps = (f"[{step.key!r}]" if type(step) is Key else f".{step}" for step in path[1:])
    return f"{path[0]}{''.join(steps)}"


_applied: dict[Path, Mark] = {}  # In a worker.


def apply(variables: Iterable[Variable]) -> None:
    """In a worker. One that has not changed since it was applied keeps what calls put in it."""
    for variable in variables:
        if variable.is_in(_applied):
            continue
        try:
            _apply(variable)
        except Exception as error:
            if variable.version and not isinstance(error, ImportError):
                error.add_note(f"It was setting {spelt(variable.paths[0])}, which has changed.")
                raise
        _applied.update(dict.fromkeys(variable.paths, variable.mark))


def _apply(variable: Variable) -> None:
    value = MISSING
    # An equal object of the worker's own is kept, since other things may refer to it.
    for path in () if variable.version else variable.paths:
        own = look_up(path, importlib.import_module)
        with suppress(Exception):
            if own is not MISSING and ValuePickler().digest(own) == variable.digest:
                value = own
                break
    if value is MISSING and variable.data is not None:
        value = load_request(variable.data)
    for path in variable.paths:
        if look_up(path, importlib.import_module) is not value:
            _set(look_up(path[:-1], importlib.import_module), path[-1], value)


def _set(owner: Any, step: Any, value: Any) -> None:
    if issubclass(type(owner), type):
        delattr(owner, step) if value is MISSING else setattr(owner, step, value)
        return
    held, key = (owner, step.key) if type(step) is Key else (vars(owner), step)
    place = slice(key, key + 1) if isinstance(held, list) else key
    if value is MISSING:
        del held[slice(key, None) if isinstance(held, list) else key]
    else:
        held[place] = [value] if isinstance(held, list) else value
