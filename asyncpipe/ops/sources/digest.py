"""An order-sensitive checksum of items, which is the same for equal items in every process.

Saved states hold these checksums, so the results must not change. They depend even on the names of
the digester functions, by which `digest` sorts values of mixed types.

For speed it handles many items at once, a field at a time, so that the loops run in C. `budget` is
roughly how many values to look at in each item. Text, bytes, arrays in memory and lists of numbers
are always read whole. Anything else over the budget adds its length and evenly spaced elements.
"""

import dataclasses
import datetime
import io
import marshal
import math
import os
from array import array as typed_array
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, pairwise
from numbers import Number
from types import MappingProxyType
from typing import Any
from uuid import UUID
from zlib import crc32

import numpy as np
from zlib_ng import zlib_ng

from asyncpipe.ops.sources.tables import Rows
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import unsigned

_MAX_DEPTH = 8
_SHORT_TEXT = 256  # Shorter texts are joined, which is quicker than a checksum of each.
_MIN_FIELDS = 128
_WHOLE_VIEW_BYTES = 128 << 20
_SAMPLES = 64  # Values taken from an array that is not read whole. Each may be a disk read.
_NUMBERS = {int, float, bool, type(None)}
_TABLES = {"pandas.DataFrame", "pandas.Series", "pyarrow.Table", "pyarrow.RecordBatch"}
_TABLES |= {"pyarrow.Array", "pyarrow.ChunkedArray", "polars.DataFrame"}
_PRINTABLE = (Number, Enum, UUID, range, datetime.date, datetime.time, datetime.timedelta)

_Digest = Callable[[list[Any], int, int, int], int]


def digest(values: list[Any], budget: int, crc: int = 0, depth: int = _MAX_DEPTH) -> int:
    """`crc`, extended by these values."""
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return _numbers(values, budget, crc, depth)
    digesters = {kind: _digester_for(kind) for kind in kinds}
    used = sorted(set(digesters.values()), key=lambda digester: digester.__name__)
    if len(used) == 1:
        return used[0](values, budget, crc, depth)
    groups: list[list[Any]] = [[] for _ in used]
    group_of = {kind: used.index(digester) for kind, digester in digesters.items()}
    indices = bytes(map(group_of.__getitem__, map(type, values)))
    for index, value in zip(indices, values, strict=True):
        groups[index].append(value)
    crc = crc32(indices, crc)
    for digester, group in zip(used, groups, strict=True):
        crc = digester(group, budget, crc, depth)
    return crc


def plain_parts(array: Any) -> list[Any]:
    """Dense arrays with the values of an array or tensor, even a sparse, nested or quantized."""
    if isinstance(array, np.ndarray):
        return [array]
    tensor = array.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if "sparse" in str(tensor.layout):
        tensor = tensor.to_sparse_coo().coalesce()
        return [tensor.indices(), tensor.values()]
    return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj()]


def is_read_whole(array: Any) -> bool:
    """False for a memmap, and for a large strided view, which broadcasting can make enormous."""
    dense = array.flags.forc if isinstance(array, np.ndarray) else array.is_contiguous()
    small = math.prod(array.shape) * array.dtype.itemsize <= _WHOLE_VIEW_BYTES
    return bool(dense or small) and not isinstance(array, np.memmap)


def digest_part(array: Any, part: slice, crc: int) -> int:
    """`crc`, extended by this part of an array's or a tensor's values, counted row by row."""
    if not isinstance(array, np.ndarray):
        try:
            array = array.detach().numpy()
        except (TypeError, RuntimeError):  # It is on a GPU, or of a type that NumPy lacks.
            try:
                return crc32(array.detach().reshape(-1)[part].cpu().double().numpy(), crc)
            except (TypeError, RuntimeError):
                return crc
    array = np.asarray(array)
    values = array.reshape(-1)[part] if array.flags.c_contiguous else array.flat[part]
    if array.dtype.hasobject:
        return digest(values.tolist(), _SAMPLES, crc, 1)
    # The same checksum as zlib's, and as fast as memory is. Each pass waits for it.
    return zlib_ng.crc32(np.ascontiguousarray(values).view(np.uint8).data, crc)


@lru_cache(256)
def _digester_for(kind: type) -> _Digest:
    if kind in _NUMBERS:
        return _numbers
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if bases & {"numpy.ndarray", "torch.Tensor"}:
        return _arrays
    if bases & _TABLES:
        return _tables
    if kind.__module__ == "PIL.Image" and kind.__name__ == "Image":  # A subclass may be unloaded.
        return _images
    digesters: dict[Any, _Digest] = {
        str: _texts,
        (bytes, bytearray): _blobs,
        np.generic: _scalars,
        os.PathLike: _paths,
        File: _files,
        dict: _dicts,
        (list, tuple): _sequences,
        (set, frozenset): _sets,
        (deque, typed_array, memoryview, MappingProxyType, io.BytesIO, slice, partial): _holders,
        _PRINTABLE: _printed,
    }
    return next((fn for kinds, fn in digesters.items() if issubclass(kind, kinds)), _objects)


def _numbers(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return crc32(marshal.dumps(values, 2), crc)  # Newer formats depend on object identity.


def _texts(values: list[Any], budget: int, crc: int, depth: int) -> int:
    most = max(_SHORT_TEXT, 16 * budget)
    if max(map(len, values)) > most:
        values = [unsigned(each) if "://" in each[:16] else each for each in values]
        crc = _each_whole([each for each in values if len(each) > most], _of_text, crc)
        values = [each[:most] for each in values]
    text = "\0".join(values)
    if "://" in text and ("?" in text or "@" in text):  # Ignore signatures in URLs, which expire.
        text = "\0".join([unsigned(each) if "://" in each[:16] else each for each in values])
    return crc32(text.encode(errors="surrogatepass"), crc)


def _each_whole(values: list[Any], checksum: Callable[[Any], int], crc: int) -> int:
    """Checksums each value whole. An object that several items share is read only once."""
    known = {key: checksum(each) for key, each in {id(each): each for each in values}.items()}
    return _numbers([known[id(each)] for each in values], 0, crc, 0)


def _of_text(text: str) -> int:
    return crc32(text.encode(errors="surrogatepass"))


def _of_numbers(values: Any) -> int:
    return _numbers(list(values), 0, 0, 0) if set(map(type, values)) <= _NUMBERS else 0


def _of_array(array: Any) -> int:
    crc = 0
    for part in plain_parts(array):
        size = math.prod(part.shape)
        step = 1 if is_read_whole(part) else size // _SAMPLES | 1
        crc = digest_part(part, slice(None, None, step), crc + size)
    return crc


def _blobs(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return _each_whole(values, crc32, crc)


def _scalars(values: list[Any], budget: int, crc: int, depth: int) -> int:
    plain = [each.item() for each in values]
    plain = [str(each) if isinstance(each, np.generic) else each for each in plain]
    return digest(plain, budget, crc)


def _paths(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return digest(list(map(os.fspath, values)), budget, crc)


def _files(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return digest([each.url for each in values], budget, crc)


def _printed(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return _texts(list(map(str, values)), budget, crc, depth)


def _arrays(values: list[Any], budget: int, crc: int, depth: int) -> int:
    return _each_whole(values, _of_array, crc)


def _sequences(values: list[Any], budget: int, crc: int, depth: int) -> int:
    crc, longest = _lengths(values, crc), max(map(len, values))
    if not (budget and depth and longest):
        return crc
    if longest > budget:
        crc = _each_whole([each for each in values if len(each) > budget], _of_numbers, crc)
        values = [each[:: len(each) // budget + 1] for each in values]
    members = list(chain.from_iterable(values))
    if longest <= 8 and len(members) == longest * len(values):  # Records, such as (path, label).
        for index in range(longest):
            crc = digest(members[index::longest], budget // longest, crc, depth - 1)
        return crc
    return digest(members, budget * len(values) // len(members), crc, depth - 1)


def _dicts(values: list[Any], budget: int, crc: int, depth: int) -> int:
    crc, most = _lengths(values, crc), max(budget, _MIN_FIELDS)
    if max(map(len, values)) > most:
        values = [each for each in values if len(each) <= most]
    keys = set().union(*values)
    if not (budget and depth and keys):
        return crc
    if len(keys) * len(values) > 4 * sum(map(len, values)):  # They have few keys in common.
        pairs = [[(key, each[key]) for key in _in_order(each, depth)] for each in values]
        return _sequences(pairs, budget, crc, depth)
    names = _in_order(keys, depth)
    crc = digest(names, budget // len(keys), crc, depth - 1)
    for name in names:
        crc = digest([dict.get(each, name) for each in values], budget // len(keys), crc, depth - 1)
    return crc


def _sets(values: list[Any], budget: int, crc: int, depth: int) -> int:
    small = [_in_order(each, depth) if depth and len(each) <= budget else [] for each in values]
    return _sequences(small, budget, _lengths(values, crc), depth)


def _tables(values: list[Any], budget: int, crc: int, depth: int) -> int:
    ends = [[rows[0], rows[len(rows) - 1]] if len(rows) else [] for rows in map(Rows, values)]
    return _sequences(ends, budget, _lengths(values, crc), depth)


def _images(values: list[Any], budget: int, crc: int, depth: int) -> int:
    nearest = 0
    small = [(x.size, x.resize((8, 8), nearest).tobytes() if all(x.size) else b"") for x in values]
    return _sequences(small, budget, crc, depth)


def _holders(values: list[Any], budget: int, crc: int, depth: int) -> int:
    """Built-in containers whose contents can't be reached through attributes."""

    def contents(value: Any) -> Any:
        if isinstance(value, (slice, partial)):
            return value.__reduce__()[1:]
        if isinstance(value, io.BytesIO):
            return b"" if value.closed else value.getvalue()
        if isinstance(value, (deque, MappingProxyType)):
            return list(value) if isinstance(value, deque) else dict(value)
        return np.asarray(value)

    return _sequences([[contents(each)] for each in values], budget, crc, depth)


def _objects(values: list[Any], budget: int, crc: int, depth: int) -> int:
    names = [each.__name__ if isinstance(each, type) else type(each).__name__ for each in values]
    public = list(map(_attributes, values))
    crc = _dicts(public, budget, _texts(names, 0, crc, 0), depth)
    if not depth or all(each is values[0] for each in values):
        return crc
    marks = (_dicts([each], _SAMPLES, 0, 1) for each in public)
    if any(mark != later for mark, later in pairwise(marks)):
        return crc
    # Only private attributes tell these apart. One that some of them lack is a cache.
    private = [_attributes(each, private=True) for each in values]
    common = [name for name in private[0] if all(x.get(name) is not None for x in private)]
    return _dicts([{name: each[name] for name in common} for each in private], budget, crc, depth)


def _attributes(value: Any, private: bool = False) -> dict[str, Any]:
    """The attributes that identify an item. Private ones are often caches, so come separately."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
    elif callable(value):
        names = ["__name__"]
    else:
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        own = _attribute(value, "__dict__") or ()
        names = [name for name in (*slots, *own) if name.startswith("_") == private]
    return {name: _attribute(value, name) for name in names}


def _attribute(value: Any, name: str) -> Any:
    try:
        return object.__getattribute__(value, name)  # A `__getattr__` might do anything.
    except AttributeError:
        return None


def _in_order(members: Any, depth: int) -> list[Any]:
    if set(map(type, members)) in ({str}, {int}):
        return sorted(members)
    return sorted(members, key=lambda each: digest([each], _SAMPLES, 0, depth - 1))


def _lengths(values: list[Any], crc: int) -> int:
    return crc32(marshal.dumps(list(map(len, values)), 2), crc)
