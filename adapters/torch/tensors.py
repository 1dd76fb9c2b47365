"""Pins and moves one tensor of any kind, and finds the memory behind it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor


def pinned(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        return tensor
    if _is_wrapper(tensor):
        return _pinned_wrapper(tensor)
    source = _copyable(tensor)
    if source.is_quantized:
        return _as_original(_pinned_quantized(source), tensor)
    if source.layout is torch.strided and not source.is_nested and not _is_dense(source):
        # torch can't pin what `expand` gives, and would pin the gaps in a slice too.
        source = _as_original(source.contiguous(), tensor)
    return _as_original(source.pin_memory(), tensor)


def moved(tensor: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
    if _is_wrapper(tensor):
        return tensor.to(device, non_blocking=non_blocking)
    source = tensor if tensor.device == device else _copyable(tensor)
    return _as_original(source.to(device, non_blocking=non_blocking), tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that a subclass says it is made of."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [] if flatten is None else [getattr(tensor, name) for name in flatten()[0]]


def own_memory(tensor: Tensor) -> list[Tensor]:
    """Plain tensors over its memory, since only those have a `record_stream`."""
    if _is_wrapper(tensor):
        return []
    with torch._C.DisableTorchFunctionSubclass():
        return list(_plain_parts(tensor))


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.layout is torch.sparse_coo:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    elif tensor.layout is torch.strided:
        if tensor.is_nested or tensor.is_quantized or _dispatches(tensor):
            yield _bytes_of(tensor)
        else:
            yield tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
        if tensor.is_quantized and tensor.qscheme() != torch.per_tensor_affine:
            yield from (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())


def _dispatches(tensor: Tensor) -> bool:
    """Whether its class runs each operation itself, and so may refuse any."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass with no memory of its own, as a jagged nested tensor is."""
    if not _dispatches(tensor):
        return False
    with suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():
        return not tensor.untyped_storage().data_ptr()
    return True


def _copyable(tensor: Tensor) -> Tensor:
    """Unless it is contiguous, `to` refuses a nested tensor, and may not move a quantized one."""
    if (tensor.is_nested or tensor.is_quantized) and not tensor.is_contiguous():
        return tensor.contiguous()
    return tensor


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def _bytes_of(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pinned_quantized(tensor: Tensor) -> Tensor:
    """torch's `pin_memory` builds an ordinary tensor, which has no place for the scale."""
    if tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor = tensor.clone()
    storage = _bytes_of(tensor).pin_memory().untyped_storage()
    return tensor.detach().set_(storage, 0, tensor.shape, tensor.stride())


def _pinned_wrapper(tensor: Tensor) -> Tensor:
    if type(tensor).pin_memory is not Tensor.pin_memory:
        return tensor.pin_memory()
    if not hasattr(tensor, "__tensor_flatten__"):
        with suppress(NotImplementedError, TypeError):  # How a subclass declines an operation.
            return tensor.pin_memory()
        return tensor  # It can still be copied, only more slowly.
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    # Jagged tensors can be combined only while they have the very same offsets.
    inner |= {name: pinned(inner[name]) for name in (["_values"] if tensor.is_nested else names)}
    kind: Any = type(tensor)
    return cast(Tensor, kind.__tensor_unflatten__(inner, context, tensor.size(), tensor.stride()))


def _as_original(result: Tensor, original: Tensor) -> Tensor:
    """Gives back a subclass's type and attributes, where its own methods have dropped them."""
    kind = type(original)
    if kind is Tensor or isinstance(original, torch.nn.Parameter):
        return result
    if type(result) is Tensor:
        result = result.as_subclass(kind)
    if type(result) is kind:
        vars(result).update(vars(original) | vars(result))
    return result
