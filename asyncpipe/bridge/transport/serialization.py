"""Pickles jobs and tasks for workers, and their replies for the parent."""

import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from asyncpipe.bridge.arrays import (
    Array,
    Stack,
    from_buffer,
    from_tensor,
    is_plain_tensor,
    is_sparse_tensor,
    to_sparse_tensor,
    to_tensor,
)
from asyncpipe.bridge.per_worker import _Getter
from asyncpipe.bridge.transport.exceptions import (
    IN_WORKER,
    dump_exception,
    load_exception,
    try_load,
)
from asyncpipe.bridge.transport.generators import global_name_of, library_of
from asyncpipe.bridge.transport.references import References
from asyncpipe.engine.mapping.steps import Dropped, Failure, Report

Visitor: TypeAlias = Callable[[Any, bool], None]

# Smaller arrays go through the socket, so keeping a batch's labels does not hold its images.
SHARED_FROM_BYTES = 64 << 10

# Classes that can't be imported, such as a script's, by the number that the parent gave them.
# Replies name them by number: by value, cloudpickle would overwrite the parent's methods.
_parent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_class_numbers: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
# In a host, by stage: calls that load the workers' jobs, if a reply names one of their classes.
class_loaders: dict[str, Callable[[], object]] = {}


class _BasePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None) -> None:
        # A list of parts, since pickle hands large strings to `write` without copying them.
        self.parts: list[Any] = []
        file = SimpleNamespace(write=self.parts.append)
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)

    def reducer_override(self, value: Any) -> Any:
        if is_plain_tensor(value):  # torch would pickle a view's whole storage, and in band.
            return to_tensor, from_tensor(value)
        if is_sparse_tensor(value):  # torch would keep each one that it unpickles for ever.
            return to_sparse_tensor, value.__reduce_ex__(5)[1]
        if type(value) is np.ndarray and not value.flags.forc:  # NumPy would keep it in band.
            return np.ascontiguousarray(value).__reduce_ex__(5)
        return super().reducer_override(value)


class RequestPickler(_BasePickler):
    """Calls `visit` with each function, class and module, and whether it is pickled by value."""

    def __init__(self, visit: Visitor | None = None, references: References | None = None) -> None:
        """`references` is for a worker on this host, which can map what this process has mapped."""
        super().__init__(None)
        self._references = references
        if (script := sys.modules["__main__"]).__name__ == "__mp_main__":
            cloudpickle.register_pickle_by_value(script)  # Its name in a child of `mp.spawn`.
        self._classes: dict[int, type] = {}
        self._visit = visit
        self.generators: list[Any] = []  # The random generators that it has copied.

    def request(self, value: Any) -> list[Any]:
        self.dump(value)
        return self.finish()

    def finish(self) -> list[Any]:
        """The parts of what has been dumped, for `load_request`."""
        self.dump((dict(self._classes), list(self.generators)))
        return self.parts

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Getter:
            return value.reduce_for_a_worker()
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks show.
            return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if library_of(type(value)):
            # `from random import randint` binds a method of one, and a copy would not be seeded.
            if name := global_name_of(value):
                return resolve_name, (name,)
            self.generators.append(value)
        references, reduced = self._references, NotImplemented
        if references is not None and type(value) not in references.plain:
            reduced = references.reduce(value)
        if reduced is NotImplemented:
            reduced = self._reduce_a_copy(value)
        by_value = reduced is not NotImplemented
        if by_value and isinstance(value, type):
            number = _class_numbers.get(value, id(value))  # A host keeps its parent's numbers.
            self._classes[number] = _parent_classes[number] = value
            if len(reduced) > 2:  # Pickling an instance adds this, which would look like a change.
                reduced[2][0].pop("__slotnames__", None)
        if self._visit is not None:
            if callable(value) or isinstance(value, ModuleType):
                self._visit(value, by_value)
            elif by_value and reduced[0] is to_tensor:
                self._visit(type(value), False)
        return reduced

    def _reduce_a_copy(self, value: Any) -> Any:
        return super().reducer_override(value)


def _in_file(name: str, build: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return build(*arguments).replace(co_filename=name)


def joined(parts: list[Any]) -> bytes:
    return b"".join(pickle.PickleBuffer(part).raw() for part in parts)


def is_joined(data: bytes, parts: list[Any]) -> bool:
    """Whether `data == joined(parts)`, without the copy."""
    start = 0
    for part in parts:
        if not data.startswith(raw := pickle.PickleBuffer(part).raw(), start):
            return False
        start += len(raw)
    return start == len(data)


def dump_value(value: Any) -> bytes:
    """For `pickle.loads`, in any process."""
    pickler = _BasePickler(None)
    pickler.dump(value)
    return joined(pickler.parts)


def dump_request(value: Any, same_host: bool = False, *, items: bool = False) -> list[Any]:
    return RequestPickler(None, References(items) if same_host else None).request(value)


def can_pickle(value: Any, same_host: bool = False) -> bool:
    try:
        dump_request(value, same_host)
    except Exception:
        return False
    return True


def load_request(body: bytes, kind: Callable[[Any], Any] = pickle.Unpickler) -> Any:
    return load_with_generators(body, kind)[0]


def load_with_generators(
    body: bytes, kind: Callable[[Any], Any] = pickle.Unpickler
) -> tuple[Any, list[Any]]:
    """The value, and the random generators in it."""
    unpickler = kind(io.BytesIO(body))
    value, (classes, generators) = unpickler.load(), unpickler.load()
    _parent_classes.update(classes)
    _class_numbers.update({cls: number for number, cls in classes.items()})
    return value, generators


@dataclass
class _ToSeal:
    result: Any


class Sealed:
    """A worker's result that a host passes on without unpickling it. Pickled, it is the result.

    So the host imports none of the result's classes, such as torch's.
    """

    def __init__(self, body: bytes, buffers: list[Array]) -> None:
        self._parts = body, buffers
        self.nbytes = len(body) + sum(map(len, buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unsealed, self._parts


def _unsealed(body: bytes, buffers: list[Array]) -> Any:
    return pickle.loads(body, buffers=buffers)


class ReplyPickler(_BasePickler):
    def __init__(self, shared: list[Stack] | None) -> None:
        self._shared = shared is not None
        self._stacks: dict[pickle.PickleBuffer, Stack] = {}
        stacks = self._stacks  # Not through `self`: a cycle would keep the samples alive.

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            assert shared is not None
            if buffer in stacks:
                shared.append(stacks[buffer])
            elif buffer.raw().nbytes >= SHARED_FROM_BYTES:
                shared.append(Stack(np.frombuffer(buffer.raw(), np.uint8), np.dtype("u1"), None))
            else:
                return True
            return False

        super().__init__(keep_in_band if self._shared else None)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Stack:
            if self._shared and value.nbytes >= SHARED_FROM_BYTES:
                buffer = self._placeholder(value)
            else:
                buffer = pickle.PickleBuffer(value.write(np.empty(value.nbytes, np.uint8)).data)
            return from_buffer, (buffer, value.dtype, value.shape, value.tensor)
        if type(value) is np.memmap:  # Sent as a plain array, which the consumer may change.
            return np.require(np.asarray(value), requirements=["C", "W"]).__reduce_ex__(5)
        if type(value) is Failure:
            error, trace = value.error, "".join(traceback.format_exception(value.error))
            chain = (each and dump_exception(each, try_dump) for each in (error, error.__cause__))
            return _load_failure, (value.stage, value.origin, trace, try_dump(value.item), *chain)
        if type(value) is _ToSeal:
            stacks: list[Stack] = []
            body = joined(dump_reply(value.result, stacks))
            return Sealed, (body, list(map(self._placeholder, stacks)))
        if isinstance(value, type) and value in _class_numbers:
            return _parent_class, (_class_numbers[value],)
        return super().reducer_override(value)

    def _placeholder(self, stack: Stack) -> pickle.PickleBuffer:
        """The rows are stacked later, directly into a segment."""
        self._stacks[buffer := pickle.PickleBuffer(bytearray(1))] = stack
        return buffer


def dump_reply(value: Any, shared: list[Stack] | None = None) -> list[Any]:
    """The pickle's parts. Large arrays are left out and added to `shared`, if that is given."""
    pickler = ReplyPickler(shared)
    pickler.dump(value)
    return pickler.parts


def sealed(report: Report) -> Report:
    """The same report, whose results will arrive as `Sealed`."""
    outcomes = [
        each if type(each) in (Failure, Dropped) else _ToSeal(each) for each in report.outcomes
    ]
    return replace(report, outcomes=outcomes)


def _parent_class(number: int) -> type:
    for load in () if number in _parent_classes else list(class_loaders.values()):
        load()
    return _parent_classes[number]


def _load_failure(stage: str, origin: Any, trace: str, item: bytes, *errors: Any) -> Failure:
    error, cause = (each and load_exception(each) for each in errors)
    error.__cause__ = cause
    error.add_note(f"{IN_WORKER}\n{trace.rstrip()}")
    return Failure(stage, error, try_load(item), origin)


def try_dump(value: Any) -> bytes:
    try:
        return joined(dump_reply(value))
    except Exception:
        return b""
