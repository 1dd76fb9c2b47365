"""Arrays whose memory is used again once nothing refers to it."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

_KEPT = 6


class Recycler:
    """For any threads. `malloc` returns megabytes to the system as soon as they are freed, and
    faulting them in again costs more than filling them does."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray[Any, Any]] = deque(maxlen=_KEPT)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        size, memory = math.prod(shape) * np.dtype(dtype).itemsize, None
        with suppress(IndexError):
            memory = self._free.pop()
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that each view of this array keeps it alive, and not `memory`.
        array = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array.reshape(shape)
