"""What a worker and its parent send each other. Large arrays go through shared memory."""

import io
import os
import pickle
import socket
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncpipe.adapters.dataloader.fetching import RngKey
from asyncpipe.adapters.dataloader.variables import Values
from asyncpipe.bridge.arrays import from_tensor, is_plain_tensor, to_tensor
from asyncpipe.bridge.transport import wire
from asyncpipe.bridge.transport.shared_memory import Arena, Leases

# Smaller ones go through the socket, so keeping a batch's labels does not hold its images.
_SHARED_FROM_BYTES = 64 << 10


class BatchRequest(NamedTuple):
    index: Any
    key: RngKey | None  # None for an iterable dataset.
    reseed: bool  # State format 2 seeds the global generators from `key` for each batch.


class NewPass(NamedTuple):
    """Tells a persistent worker that another pass begins. It has no reply."""

    shared_seed: int | None


class BatchInfo(NamedTuple):
    values: Values  # Only the variables that have changed since its last reply.
    checksum: int | None
    ended: bool
    busy_s: float


class _TensorPickler(ForkingPickler):
    """Pickles as torch does, except that a plain tensor needs no /dev/shm and no descriptor."""

    def reducer_override(self, value: Any) -> Any:
        if is_plain_tensor(value):
            # Send the axes in their order in memory, so that channels_last is kept.
            axes = [] if value.is_contiguous() else list(value.dim_order())
            return _tensor, (*from_tensor(value.permute(axes) if axes else value), axes)
        if type(value) is np.ndarray and not (value.flags.forc and value.flags.writeable):
            return value.copy().__reduce_ex__(5)
        return NotImplemented


def _tensor(array: Any, dtype: str, axes: list[int]) -> torch.Tensor:
    tensor: torch.Tensor = to_tensor(array, dtype)
    return tensor.permute(np.argsort(axes).tolist()) if axes else tensor


def dump(value: Any, large: list[memoryview] | None = None) -> memoryview:
    """Large arrays are left out and added to `large`, if that is given."""

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if large is None or buffer.raw().nbytes < _SHARED_FROM_BYTES:
            return True
        large.append(buffer.raw())
        return False

    file = io.BytesIO()
    _TensorPickler(file, 5, True, keep_in_band).dump(value)
    return memoryview(file.getvalue())  # Python 3.13 cannot collect a cycle with getbuffer().


def send_reply(
    sock: socket.socket, arena: Arena, info: BatchInfo, body: memoryview, large: list[memoryview]
) -> None:
    """A large body is shared too, or the worker would wait on a full socket and not read ahead."""
    if is_shared := len(body) >= _SHARED_FROM_BYTES // 2:
        large = [*large, body]
    placement = fd = None
    if large:
        placement, places, fd = arena.place([len(buffer) for buffer in large])
        for place, buffer in zip(places, large, strict=True):
            place[:] = np.frombuffer(buffer, np.uint8)
    wire.send(sock, (placement, info), [] if is_shared else [body], fd)
    if fd is not None:
        os.close(fd)


def receive_reply(sock: socket.socket, leases: Leases) -> tuple[BatchInfo, Any, list[Any]]:
    """The info, and the body and buffers for `pickle.loads`."""
    (placement, info), body, fd = wire.receive(sock)
    large = [] if placement is None else leases.borrow(placement, fd)
    return info, body or large.pop(), large
