"""Refuses a NumPy image that one of torchvision's v2 transforms would pass through untouched.

What a transform is really given shows only when it is called, since any code may hold it or convert
its input. So this wraps torchvision's own methods, and checks only inside a pipeline's call.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import numpy as np

from asyncpipe.engine.randomness import current_call
from asyncpipe.errors import UsageError

_V2 = "torchvision.transforms.v2"
_HARMLESS = ("Identity", "ToPureTensor", "Sanitize")  # These leave every image as it is.

_in_transform: ContextVar[bool] = ContextVar("asyncpipe_transform", default=False)


def watch_torchvision() -> None:
    """Does nothing until the program has imported the transforms."""
    if _V2 in sys.modules and hasattr(sys.modules[_V2], "ToImage"):  # Its import has finished.
        _watch(sys.modules[_V2].Transform)


def call_watched(transform: Callable[..., Any], *values: Any) -> Any:
    """Calls a function with the check on, outside a stage."""
    watch_torchvision()
    token = _in_transform.set(True)
    try:
        return transform(*values)
    finally:
        _in_transform.reset(token)


@cache
def _watch(kind: Any) -> None:
    if kind.__module__.startswith(_V2):
        # A `forward` that was bound before now still calls `check_inputs`.
        for name in vars(kind).keys() & {"forward", "check_inputs"}:
            setattr(kind, name, _checked(vars(kind)[name]))
        for subclass in kind.__subclasses__():
            _watch(subclass)


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    compiling = getattr(sys.modules["torch"].compiler, "is_compiling", bool)

    @wraps(method)
    def checked(self: Any, *inputs: Any, **options: Any) -> Any:
        # `torch.compile` can't trace a context variable.
        if not compiling() and (_in_transform.get() or current_call.get(None) is not None):
            _check(self, list(_leaves(inputs)))
        return method(self, *inputs, **options)

    return checked


def _leaves(value: Any) -> Iterator[Any]:
    for part in value.values() if isinstance(value, Mapping) else value:
        if isinstance(part, (list, tuple, dict)):
            yield from _leaves(part)
        else:
            yield part


def _check(transform: Any, inputs: list[Any]) -> None:
    arrays = [each for each in inputs if isinstance(each, np.ndarray) and each.ndim > 1]
    if not arrays:
        return
    v2 = sys.modules[_V2]
    if isinstance(transform, v2.RandomApply):
        # Check its first transform now, since it may not be applied for many samples.
        first = next(iter(transform.transforms), None)
        if type(first).__module__.startswith(_V2):
            _check(first, inputs)
    containers = v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder
    if isinstance(transform, containers) or not _wants_images(transform):
        return
    sizes = {size for each in inputs if (size := _image_size(each))}
    moves_pixels = type(transform).__module__ == f"{_V2}._geometry"
    for array in arrays:
        # Beside a real image, an array is labels or boxes, unless it is a photo or a mask.
        is_photo = array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (3, 4)
        is_mask = moves_pixels and not sizes.isdisjoint((array.shape[:2], array.shape[-2:]))
        if not sizes or is_photo or is_mask:
            raise UsageError(
                f"torchvision's {type(transform).__name__} was given a NumPy array of shape "
                f"{array.shape}, and v2 transforms pass those through untouched. Decode with "
                'ap.decoders.image(to="pil") or to="torch", or start the transform with '
                "v2.ToImage(). Wrap a mask in tv_tensors.Mask, and make a batch with "
                'collate(to="torch").'
            )


def _wants_images(transform: Any) -> bool:
    """Whether it works on images, but not on arrays."""
    kinds = [kind for kind in transform._transformed_types if isinstance(kind, type)]
    images = sys.modules["torchvision"].tv_tensors.Image, sys.modules["PIL.Image"].Image
    return (
        any(issubclass(image, kind) for image in images for kind in kinds)
        and not issubclass(np.ndarray, tuple(kinds))
        and not type(transform).__name__.startswith(_HARMLESS)
    )


def _image_size(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, sys.modules["PIL.Image"].Image):
        return value.height, value.width
    tv, tensor = sys.modules["torchvision"].tv_tensors, sys.modules["torch"].Tensor
    is_tensor = isinstance(value, tensor) and not isinstance(value, tv.TVTensor)
    # A plain tensor with rows of up to four numbers is boxes or points.
    if isinstance(value, (tv.Image, tv.Video)) or (
        is_tensor and (value.ndim > 2 or (value.ndim == 2 and value.shape[1] > 4))
    ):
        return tuple(value.shape[-2:])
    return None
