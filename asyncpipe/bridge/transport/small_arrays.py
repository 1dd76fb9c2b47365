"""Pickles a dict's many small arrays as one buffer. One by one, each costs more than its bytes."""

from pickle import PickleBuffer
from typing import Any

import numpy as np

from asyncpipe.bridge.transport.references import memory_owner
from asyncpipe.bridge.transport.serialization import SHARED_FROM_BYTES
from asyncpipe.bridge.transport.shared_memory import Lease

_FROM_FIELDS = 8
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLefd"))


def packed(value: Any) -> Any:
    """What to pickle in place of `value`. It is unpickled as a copy of `value`."""
    is_wide = type(value) is dict and len(value) >= _FROM_FIELDS
    return _PackedDict(value) if is_wide and np.ndarray in map(type, value.values()) else value


class _PackedDict:
    def __init__(self, fields: dict[Any, Any]) -> None:
        self._fields = fields

    def __reduce__(self) -> tuple[Any, ...]:
        fields, rest = self._fields, self._fields.copy()
        alike: dict[tuple[np.dtype[Any], tuple[int, ...]], list[Any]] = {}
        for name, array in fields.items():
            if type(array) is np.ndarray and array.flags.carray:
                alike.setdefault((array.dtype, array.shape), []).append(name)
        blocks = []
        for (dtype, shape), names in alike.items():
            if shape and dtype in _PLAIN_DTYPES and fields[names[0]].nbytes < SHARED_FROM_BYTES:
                data = PickleBuffer(bytearray().join([fields[name] for name in names]))
                blocks.append((names, dtype.str, shape, data))
                rest.update(dict.fromkeys(names))
        return _unpacked, (rest, blocks)


def _unpacked(fields: dict[Any, Any], blocks: list[tuple[Any, ...]]) -> dict[Any, Any]:
    """To keep one array must not be to keep them all. So they are views only of shared memory, of
    which little is ever on loan, and only if that loan holds no large field."""
    is_all_small = sum(len(names) for names, *_ in blocks) == len(fields)
    for names, dtype, shape, data in blocks:
        block = np.frombuffer(data, dtype).reshape(len(names), *shape)
        if is_all_small and type(memory_owner(data)) is Lease:
            fields.update(zip(names, block, strict=True))
        else:
            fields.update(zip(names, map(np.ndarray.copy, block), strict=True))
    return fields
