"""Tensors that are not plain, for the tests on a GPU and those on its stand-in."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torchvision import tv_tensors

PROTOTYPES = pytest.mark.filterwarnings(
    "ignore:Sparse", "ignore:The PyTorch API of", "ignore:.*quantize", "ignore:TypedStorage"
)


class Metres(torch.Tensor):
    """torch keeps this type through an operation, but not its attributes."""


class Bare(torch.Tensor):
    """torch keeps neither."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Opaque(torch.Tensor):
    """Wraps another tensor, and can only be copied."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten._to_copy.default, torch.ops.aten.detach.default):
            return NotImplemented
        return cls(func(*tree_map_only(cls, lambda each: each.inner, args), **kwargs))


class Traceable(Opaque):
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Traceable(inner["inner"])


def tagged(tensor, kind):
    tensor = tensor.as_subclass(kind)
    tensor.unit = "m"
    return tensor


def nested(grid, layout):
    return torch.nested.nested_tensor([grid[:1], grid[1:]], layout=layout)


def with_holes(grid):
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 1])
    return torch.nested.narrow(grid.view(2, 2, -1), 1, starts, lengths, layout=torch.jagged)


def per_tensor(grid):
    return torch.quantize_per_tensor(grid, 0.5, 3, torch.quint8)


def per_channel(grid):
    scales, zeros = torch.tensor([0.5, 1, 2, 4]), torch.arange(4)
    return torch.quantize_per_channel(grid, scales, zeros, 0, torch.qint8)


def boxes(grid):
    return tv_tensors.BoundingBoxes(grid[:, :4], format="XYWH", canvas_size=(5, 7))


# Each makes its kind from a float tensor of 4 rows.
KINDS = {
    "sliced": lambda grid: grid[:, ::2],
    "windows": lambda grid: grid.unfold(1, 3, 1),
    "nested": lambda grid: nested(grid, torch.strided),
    "nested, transposed": lambda grid: nested(grid, torch.strided).transpose(1, 2),
    "jagged": lambda grid: nested(grid, torch.jagged),
    "jagged, transposed": lambda grid: nested(grid, torch.jagged).transpose(1, 2),
    "jagged, with holes": with_holes,
    "quantized": per_tensor,
    "quantized, a row": lambda grid: per_tensor(grid)[2],
    "quantized, sliced": lambda grid: per_tensor(grid)[:, ::2],
    "quantized by channel": per_channel,
    "coo": lambda grid: grid.to_sparse(),
    "csr": lambda grid: grid.to_sparse_csr(),
    "bsc": lambda grid: grid.to_sparse_bsc((2, 2)),
    "subclass": lambda grid: tagged(grid, Metres),
    "subclass, expanded": lambda grid: tagged(grid[0].expand(3, -1), Metres),
    "bare subclass": lambda grid: tagged(grid, Bare),
    "image": lambda grid: tv_tensors.Image(grid),
    "boxes": boxes,
    "wrapper": Opaque,
    "traceable wrapper": Traceable,
}


def make(kind, start=0):
    return KINDS[kind](torch.arange(start, start + 24.0).view(4, 6))


def dense(tensor):
    """Its values, in a plain tensor on its own device."""
    if isinstance(tensor, Opaque):
        return tensor.inner
    if tensor.is_nested:
        return torch.cat([row.flatten() for row in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_dense().as_subclass(torch.Tensor)


def described(tensor):
    """All that must be the same after a move, as data that `==` compares."""
    attributes = [getattr(tensor, name, None) for name in ("unit", "format", "canvas_size")]
    return type(tensor), tensor.dtype, tensor.layout, attributes, dense(tensor).tolist()
