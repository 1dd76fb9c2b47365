"""A checksum of items in their order, which equal items have in every process.

It takes many items at once, a field at a time, so that the loops run in C. `room` is about how many
values it may look at in each. Text, bytes, arrays in memory and lists of numbers count whole. Of
anything else that is larger it takes the length and evenly spaced parts.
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

from asyncpipe.ops.sources.tables import Rows
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import unsigned

_DEEPEST = 8
_LEAST_TEXT = 256  # Shorter texts are joined, which is quicker than a checksum of each.
_LEAST_FIELDS = 128
_WHOLE_VIEW_BYTES = 128 << 20
_SPOTS = 64  # Of an array that is not read whole. Each may be a read from disk.
_NUMBERS = {int, float, bool, type(None)}
_TABLES = {"pandas.DataFrame", "pandas.Series", "pyarrow.Table", "pyarrow.RecordBatch"}
_TABLES |= {"pyarrow.Array", "pyarrow.ChunkedArray", "polars.DataFrame"}
_PRINTABLE = (Number, Enum, UUID, range, datetime.date, datetime.time, datetime.timedelta)

_Digest = Callable[[list[Any], int, int, int], int]


def digest(values: list[Any], room: int, crc: int = 0, depth: int = _DEEPEST) -> int:
    """`crc`, extended by these values."""
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return _numbers(values, room, crc, depth)
    ways = {kind: _way_for(kind) for kind in kinds}
    used = sorted(set(ways.values()), key=lambda way: way.__name__)
    if len(used) == 1:
        return used[0](values, room, crc, depth)
    groups: list[list[Any]] = [[] for _ in used]
    group_of = {kind: used.index(way) for kind, way in ways.items()}
    places = bytes(map(group_of.__getitem__, map(type, values)))
    for place, value in zip(places, values, strict=True):
        groups[place].append(value)
    crc = crc32(places, crc)
    for way, group in zip(used, groups, strict=True):
        crc = way(group, room, crc, depth)
    return crc


def plain_parts(array: Any) -> list[Any]:
    """The ordinary arrays that hold its values, if it is a sparse, nested or quantized tensor."""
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
    """Not one on disk, nor a large view, which may be far larger than the memory behind it."""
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
        return digest(values.tolist(), _SPOTS, crc, 1)
    return crc32(np.ascontiguousarray(values).view(np.uint8).data, crc)


@lru_cache(256)
def _way_for(kind: type) -> _Digest:
    if kind in _NUMBERS:
        return _numbers
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if bases & {"numpy.ndarray", "torch.Tensor"}:
        return _arrays
    if bases & _TABLES:
        return _tables
    if kind.__module__ == "PIL.Image" and kind.__name__ == "Image":  # A subclass has yet to load.
        return _images
    ways: dict[Any, _Digest] = {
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
    return next((way for kinds, way in ways.items() if issubclass(kind, kinds)), _objects)


def _numbers(values: list[Any], room: int, crc: int, depth: int) -> int:
    return crc32(marshal.dumps(values, 2), crc)  # Later versions show which objects are shared.


def _texts(values: list[Any], room: int, crc: int, depth: int) -> int:
    most = max(_LEAST_TEXT, 16 * room)
    if max(map(len, values)) > most:
        values = [unsigned(each) if "://" in each[:16] else each for each in values]
        crc = _each_whole([each for each in values if len(each) > most], _of_text, crc)
        values = [each[:most] for each in values]
    text = "\0".join(values)
    if "://" in text and ("?" in text or "@" in text):  # A link that is signed again is the same.
        text = "\0".join([unsigned(each) if "://" in each[:16] else each for each in values])
    return crc32(text.encode(errors="surrogatepass"), crc)


def _each_whole(values: list[Any], checksum: Callable[[Any], int], crc: int) -> int:
    """One value that many items share is read once."""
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
        step = 1 if is_read_whole(part) else size // _SPOTS | 1
        crc = digest_part(part, slice(None, None, step), crc + size)
    return crc


def _blobs(values: list[Any], room: int, crc: int, depth: int) -> int:
    return _each_whole(values, crc32, crc)


def _scalars(values: list[Any], room: int, crc: int, depth: int) -> int:
    plain = [each.item() for each in values]
    return digest(
        [str(each) if isinstance(each, np.generic) else each for each in plain], room, crc
    )


def _paths(values: list[Any], room: int, crc: int, depth: int) -> int:
    return digest(list(map(os.fspath, values)), room, crc)


def _files(values: list[Any], room: int, crc: int, depth: int) -> int:
    return digest([each.url for each in values], room, crc)


def _printed(values: list[Any], room: int, crc: int, depth: int) -> int:
    return _texts(list(map(str, values)), room, crc, depth)


def _arrays(values: list[Any], room: int, crc: int, depth: int) -> int:
    return _each_whole(values, _of_array, crc)


def _sequences(values: list[Any], room: int, crc: int, depth: int) -> int:
    crc, longest = _lengths(values, crc), max(map(len, values))
    if not (room and depth and longest):
        return crc
    if longest > room:
        crc = _each_whole([each for each in values if len(each) > room], _of_numbers, crc)
        values = [each[:: len(each) // room + 1] for each in values]
    members = list(chain.from_iterable(values))
    if longest <= 8 and len(members) == longest * len(values):  # Records, such as (path, label).
        for place in range(longest):
            crc = digest(members[place::longest], room // longest, crc, depth - 1)
        return crc
    return digest(members, room * len(values) // len(members), crc, depth - 1)


def _dicts(values: list[Any], room: int, crc: int, depth: int) -> int:
    crc, most = _lengths(values, crc), max(room, _LEAST_FIELDS)
    if max(map(len, values)) > most:
        values = [each for each in values if len(each) <= most]
    keys = set().union(*values)
    if not (room and depth and keys):
        return crc
    if len(keys) * len(values) > 4 * sum(map(len, values)):  # They have few keys in common.
        pairs = [[(key, each[key]) for key in _in_order(each, depth)] for each in values]
        return _sequences(pairs, room, crc, depth)
    names = _in_order(keys, depth)
    crc = digest(names, room // len(keys), crc, depth - 1)
    for name in names:
        crc = digest([dict.get(each, name) for each in values], room // len(keys), crc, depth - 1)
    return crc


def _sets(values: list[Any], room: int, crc: int, depth: int) -> int:
    small = [_in_order(each, depth) if depth and len(each) <= room else [] for each in values]
    return _sequences(small, room, _lengths(values, crc), depth)


def _tables(values: list[Any], room: int, crc: int, depth: int) -> int:
    ends = [[rows[0], rows[len(rows) - 1]] if len(rows) else [] for rows in map(Rows, values)]
    return _sequences(ends, room, _lengths(values, crc), depth)


def _images(values: list[Any], room: int, crc: int, depth: int) -> int:
    nearest = 0
    small = [(x.size, x.resize((8, 8), nearest).tobytes() if all(x.size) else b"") for x in values]
    return _sequences(small, room, crc, depth)


def _holders(values: list[Any], room: int, crc: int, depth: int) -> int:
    """Python's own types, whose contents are no attributes."""

    def contents(value: Any) -> Any:
        if isinstance(value, (slice, partial)):
            return value.__reduce__()[1:]
        if isinstance(value, io.BytesIO):
            return b"" if value.closed else value.getvalue()
        if isinstance(value, (deque, MappingProxyType)):
            return list(value) if isinstance(value, deque) else dict(value)
        return np.asarray(value)

    return _sequences([[contents(each)] for each in values], room, crc, depth)


def _objects(values: list[Any], room: int, crc: int, depth: int) -> int:
    names = [each.__name__ if isinstance(each, type) else type(each).__name__ for each in values]
    public = list(map(_attributes, values))
    crc = _dicts(public, room, _texts(names, 0, crc, 0), depth)
    if not depth or all(each is values[0] for each in values):
        return crc
    marks = (_dicts([each], _SPOTS, 0, 1) for each in public)
    if any(mark != later for mark, later in pairwise(marks)):
        return crc
    # Only private attributes tell these apart. One that some of them lack is a cache.
    private = [_attributes(each, private=True) for each in values]
    common = [name for name in private[0] if all(x.get(name) is not None for x in private)]
    return _dicts([{name: each[name] for name in common} for each in private], room, crc, depth)


def _attributes(value: Any, private: bool = False) -> dict[str, Any]:
    """Those that say which item it is. Private ones are often caches."""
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
    return sorted(members, key=lambda each: digest([each], _SPOTS, 0, depth - 1))


def _lengths(values: list[Any], crc: int) -> int:
    return crc32(marshal.dumps(list(map(len, values)), 2), crc)
