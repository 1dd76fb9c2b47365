"""Pickles a dict's many small arrays as one buffer. One by one, each costs more than its bytes."""

from pickle import PickleBuffer
from typing import Any

import numpy as np

from asyncpipe.bridge.transport.serialization import SHARED_FROM_BYTES

_FROM_FIELDS = 8
_PLAIN_DTYPES = {np.dtype(code): code for code in "?bBhHiIlLefd"}


def packed(value: Any) -> Any:
    """What to pickle in place of `value`. It is unpickled as a copy of `value`."""
    is_wide = type(value) is dict and len(value) >= _FROM_FIELDS
    return _PackedDict(value) if is_wide and np.ndarray in map(type, value.values()) else value


class _PackedDict:
    def __init__(self, fields: dict[Any, Any]) -> None:
        self._fields = fields

    def __reduce__(self) -> tuple[Any, ...]:
        rest, arrays, layout = self._fields.copy(), [], []
        for name, array in self._fields.items():
            is_plain = type(array) is np.ndarray and array.ndim == 1 and array.flags.carray
            code = is_plain and _PLAIN_DTYPES.get(array.dtype)
            if code and (size := array.nbytes) < SHARED_FROM_BYTES:
                rest[name] = None
                arrays.append(array)
                layout.append((name, code, size))
        return _unpacked, (rest, layout, PickleBuffer(b"".join(arrays)))


def _unpacked(fields: dict[Any, Any], layout: list[tuple[Any, str, int]], buffer: Any) -> Any:
    """Each array gets memory of its own, so that keeping one does not hold the others."""
    data, end = memoryview(buffer), 0
    for name, code, size in layout:
        fields[name] = np.frombuffer(bytearray(data[end : (end := end + size)]), code)
    return fields
