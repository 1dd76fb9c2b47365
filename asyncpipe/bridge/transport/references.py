"""Pickles arrays and buffers that lie in a mapped file as references to that file.

That covers shared tensors and `multiprocessing`'s values, which are backed by files too.
"""

import ctypes
import mmap
import operator
import sys
import weakref
from typing import Any, cast

import numpy as np

from asyncpipe.bridge.analysis.names import is_script, path_of
from asyncpipe.bridge.arrays import Array
from asyncpipe.bridge.transport.mappings import FileMapping, Mappings
from asyncpipe.bridge.transport.primitives import primitive_bases, reduce_primitive

_ARRAYS = (np.ndarray, np.memmap, np.recarray)
_C_DATA = ctypes.Array.__mro__[1]
_LARGE_ITEM = 4 << 20  # A smaller one is copied in less time than it takes to find its file.
# Cached, since every task may hold rows of the same map, and finding its file takes a millisecond.
_files: weakref.WeakKeyDictionary[mmap.mmap, tuple[object, FileMapping | None]]
_files = weakref.WeakKeyDictionary()


class References:
    """One for each pickle. All views of one mapping in that pickle share one map in the worker."""

    def __init__(self, of_items: bool = False) -> None:
        self._mappings = Mappings()
        self._of_items = of_items
        self.plain: set[type] = set()  # Types that never go by reference, so callers can skip them.

    def reduce(self, value: Any) -> Any:
        """Returns what `Pickler.reducer_override` should."""
        if (kind := type(value)) in _ARRAYS:
            return NotImplemented if value.base is None else self._array(value)
        if kind is mmap.mmap:
            return self._mmap(value)
        if kind is memoryview and value.c_contiguous and len(value.format) == 1:
            if found := self._find(np.frombuffer(value, np.uint8)):
                return _view, (*found, value.nbytes, value.format, value.shape, value.readonly)
        elif issubclass(kind, _C_DATA):
            start = ctypes.addressof(value)
            mapping = self._mappings.around(start, start + ctypes.sizeof(value))
            if mapping and mapping.access != mmap.ACCESS_READ:
                return cast(Any, kind).from_buffer, (mapping, start - mapping.address)
        elif kind in (type(ctypes.Array), type(ctypes.Structure)):
            return _c_type(value)
        elif (name := (kind.__module__, kind.__name__)) == ("pyarrow.lib", "Buffer"):
            if value.is_cpu and self._find(view := np.frombuffer(value, np.uint8)):
                return sys.modules["pyarrow"].py_buffer, (view,)
        elif name in (("torch.storage", "TypedStorage"), ("torch.storage", "UntypedStorage")):
            return self._storage(value)
        elif names := primitive_bases(kind):
            return reduce_primitive(value, names)
        elif kind is not memoryview:
            self.plain.add(kind)
        return NotImplemented

    def _array(self, array: Array) -> Any:
        if (found := self._find(array)) is None:
            return NotImplemented
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        names = ("filename", "offset", "mode") * (type(array) is np.memmap)
        return _array, (type(array), *found, *layout, {n: getattr(array, n) for n in names})

    def _mmap(self, memory: mmap.mmap) -> Any:
        start = np.frombuffer(memory, np.uint8).ctypes.data
        if (mapping := self._mappings.around(start, start + len(memory))) is None:
            raise TypeError(
                "it maps no file that another process can open; map a named file, or use "
                "multiprocessing.RawArray"
            )
        return _seek, (mapping.part(start, len(memory)), memory.tell())

    def _storage(self, storage: Any) -> Any:
        """For a tensor that torch pickles itself, such as one that requires a gradient."""
        torch, untyped = sys.modules["torch"], getattr(storage, "_untyped_storage", storage)
        if untyped.device.type != "cpu" or (untyped.resizable() and not untyped.is_shared()):
            return NotImplemented
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped)
        if self._find(whole.numpy()) is None:
            return NotImplemented
        return _storage, (whole, None if untyped is storage else storage.dtype)

    def _find(self, array: Array) -> tuple[FileMapping, int] | None:
        """Its mapping and the offset of its first element, or None if it should be copied."""
        owner = memory_owner(array)
        if owner is None or type(owner) in (bytes, bytearray) or not array.size:
            return None
        # Writable shared memory is never copied, or neither side would see the other's writes.
        is_shared = isinstance(owner, mmap.mmap) or getattr(owner, "is_shared", bool)()
        is_small = self._of_items and array.nbytes < _LARGE_ITEM
        if is_small and not (is_shared and array.flags.writeable):
            return None
        first = array.ctypes.data
        spans = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        start = first + sum(span for span in spans if span < 0)
        end = first + sum(span for span in spans if span > 0) + array.itemsize
        if self._of_items and isinstance(owner, mmap.mmap):
            place = np.frombuffer(owner, np.uint8).ctypes.data, len(owner)  # `resize` changes it.
            if (known := _files.get(owner)) is None or known[0] != place:
                known = _files[owner] = place, self._mappings.around(start, end)
            mapping = known[1]
        else:
            mapping = self._mappings.around(start, end)
        if mapping is None or not mapping.holds(start, end):
            return None
        # Each task would otherwise carry the changed pages of the whole mapping.
        is_private_part = mapping.access == mmap.ACCESS_COPY and 2 * array.nbytes < mapping.size
        return None if self._of_items and is_private_part else (mapping, first - mapping.address)


def memory_owner(view: Any) -> Any:
    """The object behind a chain of arrays and memoryviews. None if an array owns the memory."""
    while isinstance(view, (np.ndarray, memoryview)):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view


def _array(
    kind: type[Array],
    memory: mmap.mmap,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...],
    writeable: bool,
    attributes: dict[str, Any],
) -> Array:
    buffer: Any = memory
    if writeable and (whole := np.frombuffer(memory, np.uint8)).flags.writeable is False:
        # A tensor over a read-only map. Make its array look writable, or torch would warn.
        buffer = (ctypes.c_char * len(memory)).from_address(whole.ctypes.data)
        buffer.memory = memory
    array = np.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    array.flags.writeable = writeable
    if attributes:
        vars(array).update(attributes, _mmap=memory)
    return array


def _view(
    memory: mmap.mmap, offset: int, size: int, format: Any, shape: tuple[int, ...], readonly: bool
) -> Any:
    view = memoryview(memory)[offset : offset + size].cast(format, shape)
    return view.toreadonly() if readonly else view


def _seek(memory: mmap.mmap, position: int) -> mmap.mmap:
    memory.seek(position)
    return memory


def _c_type(kind: Any) -> Any:
    """Pickles a ctypes type by value, which cloudpickle can't."""
    if issubclass(kind, ctypes.Array):
        is_made = "_Array_" in kind.__name__
        return (operator.mul, (kind._type_, kind._length_)) if is_made else NotImplemented
    if not is_script(kind.__module__) and path_of(kind):
        return NotImplemented
    made = {"__dict__", "__weakref__", *(field[0] for field in kind._fields_)}
    own = {name: each for name, each in vars(kind).items() if name not in made}
    return type, (kind.__name__, kind.__bases__, own)


def _storage(whole: Any, dtype: Any) -> Any:
    return whole.untyped_storage() if dtype is None else whole.view(dtype)._typed_storage()
