"""The parts of containers, arrays and tensors."""

import copyreg
import gc
import marshal
import os
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from asyncpipe.ops.cache.fingerprinting.libraries import library_of
from asyncpipe.ops.cache.fingerprinting.parts import SCALARS, HashInput, HashInputs, WalkNotes

WEIGHTS = "weights"

_PLAIN = SCALARS | {list, tuple, dict}
_PICKLING = {"__new__", "__slots__", "__getstate__", "__reduce__", "__reduce_ex__"}
_CHUNK = 256
_PLAIN_DEPTH = 8
_PLAIN_MEMBERS = 1 << 22
_PLAIN_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20


def of_members(members: Iterable[Any], notes: WalkNotes) -> HashInputs:
    """Plain data is hashed a chunk at a time, at the speed of C."""
    left = iter(members)
    while chunk := list(islice(left, _CHUNK)):
        if len(chunk) == _CHUNK and _are_records(chunk):
            yield HashInput("", type(chunk[0]))
            chunk = list(map(vars, chunk))
        if (leaves := _plain_leaves(chunk)) is None:
            yield from (HashInput("", each) for each in chunk)
        else:
            notes.leaves += leaves
            # marshal's later formats depend on whether equal strings are the same object.
            yield marshal.dumps(chunk, 2)


def of_dict(mapping: dict[Any, Any], notes: WalkNotes) -> HashInputs:
    keys, values = list(mapping), list(mapping.values())
    yield from of_members(keys, notes)
    if len(keys) > _CHUNK or _plain_leaves(values) is not None:
        yield from of_members(values, notes)
        return
    for key, value in zip(keys, values, strict=True):
        yield HashInput(f"[{key!r}]" if type(key) in (str, int) else "", value)


def _are_records(members: list[Any]) -> bool:
    """Whether all have the same user-defined class, whose whole state is its `__dict__`."""
    kind, *others = set(map(type, members))
    if others or kind is object or kind in copyreg.dispatch_table:
        return False
    return all(
        library_of(base.__module__) is None and _PICKLING.isdisjoint(vars(base))
        for base in kind.__mro__[:-1]
    ) and "__dict__" in vars(kind.__mro__[-2])


def _plain_leaves(level: list[Any]) -> list[list[Any]] | None:
    """The nesting levels that hold strings. None unless it is plain data of a modest size."""
    leaves = []
    for _ in range(_PLAIN_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN or len(level) > _PLAIN_MEMBERS:
            return None
        if bytes in kinds and sum(len(x) for x in level if type(x) is bytes) > _PLAIN_BYTES:
            return None
        if str in kinds:
            leaves.append(level)
        if kinds <= SCALARS:
            return leaves
        level = gc.get_referents(*level)
    return None


def of_array(array: np.ndarray[Any, Any], notes: WalkNotes) -> HashInputs:
    yield f"{array.dtype.descr if array.dtype.names else array.dtype.str} {array.shape}"
    if array.dtype.hasobject:
        yield from of_members(array.ravel().tolist(), notes)
    elif isinstance(array, np.memmap) and array.mode == "r" and array.filename:
        # It may be far larger than memory, so the file's size and time stand for its contents.
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        start, status = array.ctypes.data - whole.ctypes.data, os.stat(array.filename)
        version = status.st_size, status.st_mtime_ns
        yield ascii((os.fspath(array.filename), array.offset, start, array.strides, version))
    elif array.dtype.kind == "U":
        yield from of_members(array.ravel().tolist(), notes)
    elif array.nbytes <= _BLOCK_BYTES or not array.ndim:
        yield array.tobytes()
    else:
        count = max(1, _BLOCK_BYTES * len(array) // array.nbytes)
        for first in range(0, len(array), count):
            yield array[first : first + count].tobytes()


def of_tensor(tensor: Any) -> HashInputs:
    """Its hash is the same on any device."""
    torch = sys.modules["torch"]
    yield HashInput("", type(tensor))
    if torch.nn.parameter.is_lazy(tensor):
        return
    yield (form := f"{tensor.dtype} {tuple(tensor.shape)}")
    if tensor.is_meta:
        return
    data = tensor.detach().cpu()
    if data.layout != torch.strided:
        data = data.to_sparse_coo().coalesce()
        yield HashInput("", (data.indices(), data.values()))
        return
    data = data.as_subclass(torch.Tensor)
    data = data.dequantize() if data.is_quantized else data.resolve_conj().resolve_neg()
    flat = data.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    values = flat.view(torch.uint8).numpy().data
    if isinstance(tensor, torch.nn.Parameter):
        yield HashInput("", values, (tensor, (WEIGHTS, form)))
    else:
        yield values
