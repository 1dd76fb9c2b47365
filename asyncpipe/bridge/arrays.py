"""Tensors as NumPy arrays and back, so that a worker can stack without importing torch.

The pickles of cached items name its functions, so this module can't move.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Stack:
    """Arrays of one shape, left unstacked so that they can be written directly to shared memory."""

    rows: Sequence[Array] | Array
    dtype: np.dtype[Any]
    tensor: str | None  # None for an array. For a tensor, the `dtype` argument of `to_tensor`.

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.rows[0].shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, buffer: Array) -> Array:
        out = buffer.view(self.dtype).reshape(self.shape)
        if isinstance(self.rows, np.ndarray):
            out[...] = self.rows
        else:
            for place, row in enumerate(self.rows):  # Quicker than `np.stack`, for small rows.
                out[place] = row
        return buffer

    def build(self) -> Any:
        buffer = self.write(np.empty(self.nbytes, np.uint8))
        return from_buffer(buffer, self.dtype, self.shape, self.tensor)


def from_buffer(
    buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...], tensor: str | None
) -> Any:
    array = np.frombuffer(buffer, dtype).reshape(shape)
    return array if tensor is None else to_tensor(array, tensor)


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a CPU tensor that its shape, dtype and bytes describe in full."""
    torch = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and torch is not None
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def from_tensor(tensor: Any) -> tuple[Array, str]:
    """A NumPy view of a plain tensor, and the name of its dtype if NumPy lacks that dtype."""
    tensor = tensor.resolve_conj().resolve_neg()
    try:
        return tensor.numpy(), ""
    except TypeError:
        integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return tensor.view(integer).numpy(), str(tensor.dtype).removeprefix("torch.")


def to_tensor(array: Array, dtype: str) -> Any:
    import torch

    # `from_numpy` keeps the array alive, and so its shared memory. `torch.frombuffer` does not.
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, dtype)) if dtype else tensor


def is_sparse_tensor(value: Any) -> bool:
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    return is_tensor and "sparse" in str(value.layout) and not value.__dict__


def to_sparse_tensor(layout: Any, parts: tuple[Any, ...]) -> Any:
    import torch

    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=False, is_coalesced=parts[3])
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)
