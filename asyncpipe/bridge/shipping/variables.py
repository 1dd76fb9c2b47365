"""A variable of a module or a class, on its way from the parent to a worker."""

import importlib
import io
import mmap
import pickle
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.bridge.analysis.import_time import import_time
from asyncpipe.bridge.analysis.names import is_third_party
from asyncpipe.bridge.analysis.paths import MISSING, Path, assign, look_up, spelt
from asyncpipe.bridge.mappings import FileGoneError
from asyncpipe.bridge.transport.references import References
from asyncpipe.bridge.transport.serialization import Met, RequestPickler, load_request

_GENERATORS = {"_random.Random", "torch._C.Generator"}


Digest: TypeAlias = tuple[int, int]  # A pickle's size and checksum.
Mark: TypeAlias = tuple[Digest, int]


@dataclass(frozen=True)
class Variable:
    paths: tuple[Path, ...]  # All hold one object.
    digest: Digest
    data: bytes | None  # None if it has been deleted, and empty if its definition is back.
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

    def __init__(
        self, met: Met | None = None, states: bool = False, same_host: bool = False
    ) -> None:
        super().__init__(met, References() if same_host else None)
        self.generators: list[int] = []
        self._states = states

    def _reduce_a_copy(self, value: Any) -> Any:
        kind = _kind_of(type(value))
        if kind == "open" or (kind == "array" and _is_mapped(value)):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to its process")
        if kind == "generator" and not self._states:
            self.generators.append(id(value))
            return str, (type(value).__name__,)
        return super()._reduce_a_copy(value)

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


_applied: dict[Path, Mark] = {}  # In a worker.
_definitions: dict[Path, Any] = {}  # The functions and classes that have been replaced there.


def apply(variables: Iterable[Variable]) -> None:
    """In a worker. One that has not changed since it was applied keeps what calls put in it."""
    for variable in variables:
        if variable.is_in(_applied):
            continue
        try:
            _apply(variable)
        except Exception as error:
            if isinstance(error, FileGoneError):
                raise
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
        if is_third_party(path[0]) and path[-1] in import_time(path[0], False).varying:
            return
    if value is MISSING and variable.data:
        value = load_request(variable.data)
    for path in variable.paths:
        own = look_up(path, importlib.import_module)
        if variable.data == b"":
            value = _definitions.get(path, own)
        if own is not value:
            if callable(own) or isinstance(own, (classmethod, property, ModuleType)):
                _definitions.setdefault(path, own)
            assign(look_up(path[:-1], importlib.import_module), path[-1], value)
