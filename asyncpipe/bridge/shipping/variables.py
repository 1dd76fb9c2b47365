"""Pickles a variable of a module or a class in the parent, and sets it in a worker."""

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
from asyncpipe.bridge.analysis.paths import MISSING, Path, assign, format_path, look_up
from asyncpipe.bridge.shipping import own_generators
from asyncpipe.bridge.transport.generators import library_of
from asyncpipe.bridge.transport.mappings import FileGoneError
from asyncpipe.bridge.transport.references import References, memory_owner
from asyncpipe.bridge.transport.serialization import RequestPickler, Visitor

Digest: TypeAlias = tuple[int, int]  # A pickle's size and checksum.
Revision: TypeAlias = tuple[Digest, int]


@dataclass(frozen=True)
class VariableUpdate:
    paths: tuple[Path, ...]  # Every place that refers to this one object.
    digest: Digest
    data: bytes | None  # None deletes it. Empty restores the function or class that it replaced.
    version: int  # 0 until it is seen to change. Until then a worker may keep an equal value.

    @property
    def revision(self) -> Revision:
        return self.digest, self.version

    def is_in(self, known: dict[Path, Revision]) -> bool:
        return all(known.get(path) == self.revision for path in self.paths)


class ValuePickler(RequestPickler):
    """Refuses open files, locks and maps that would pickle only as a disconnected copy.

    Unless `states` is set, it leaves out generators' states, so that a draw is not a change.
    """

    def __init__(
        self, visit: Visitor | None = None, states: bool = False, same_host: bool = False
    ) -> None:
        super().__init__(visit, References() if same_host else None)
        self.left_out: list[int] = []  # The ids of the generators and their parts.
        self._states = states

    def _reduce_a_copy(self, value: Any) -> Any:
        kind = _kind_of(type(value))
        if kind == "open" or (kind == "array" and isinstance(memory_owner(value), mmap.mmap)):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to its process")
        if kind == "generator" and not self._states:
            self.left_out.append(id(value))
            return str, (type(value).__name__,)
        return super()._reduce_a_copy(value)

    def digest(self, value: Any) -> Digest:
        self.dump(value)
        size = checksum = 0
        for part in self.parts:
            raw = pickle.PickleBuffer(part).raw()
            size += len(raw)
            # Skip a huge read-only buffer: it may be a file that is far larger than memory.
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
        elif library_of(cls) or any(name.startswith("numpy.random.") for name in names):
            kind = "generator"
        else:
            kind = "array" if issubclass(cls, np.ndarray) else ""
        _kinds[cls] = kind
    return kind


_applied: dict[Path, Revision] = {}  # In a worker.
_definitions: dict[Path, Any] = {}  # Originals of the functions and classes that were replaced.


def apply(variables: Iterable[VariableUpdate]) -> None:
    """In a worker. An unchanged variable is skipped, so it keeps what calls have stored in it."""
    for variable in variables:
        if variable.is_in(_applied):
            continue
        try:
            _apply(variable)
        except FileGoneError:
            raise
        except Exception as error:
            if variable.version and not isinstance(error, ImportError):
                name = format_path(variable.paths[0])
                error.add_note(f"It was setting {name}, which has changed.")
                raise
        _applied.update(dict.fromkeys(variable.paths, variable.revision))


def _apply(variable: VariableUpdate) -> None:
    value = MISSING
    # If the worker's import made an equal object, keep that one: other things may refer to it.
    for path in () if variable.version else variable.paths:
        own = look_up(path, importlib.import_module)
        with suppress(Exception):
            if own is not MISSING and (pickler := ValuePickler()).digest(own) == variable.digest:
                own_generators.watch(variable.paths, pickler.generators)
                value = own
                break
        if is_third_party(path[0]) and path[-1] in import_time(path[0], False).varying:
            return
    if value is MISSING and variable.data:
        value = own_generators.load_watched(variable.paths, variable.data)
    for path in variable.paths:
        own = look_up(path, importlib.import_module)
        if variable.data == b"":
            value = _definitions.get(path, own)
        if own is not value:
            if callable(own) or isinstance(own, (classmethod, property, ModuleType)):
                _definitions.setdefault(path, own)
            assign(look_up(path[:-1], importlib.import_module), path[-1], value)
