"""Checks the options of `decoders.image` that move pixels."""

from typing import Any

from asyncpipe import arguments
from asyncpipe.decoders._image.geometry import Recipe

# torchvision's defaults.
_SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_CENTRAL_SHARE = 224 / 256


def checked_size(size: Any) -> int | tuple[int, int] | None:
    if not isinstance(size, (tuple, list)):
        return arguments.positive_or_none("size", size)
    if len(size) != 2:
        raise ValueError(f"size must be the shorter side or (height, width), not {size!r}.")
    height, width = (arguments.integer("size", side, minimum=1) for side in size)
    return height, width


def checked_recipe(size: Any, crop: Any, flip: Any, scale: Any, ratio: Any, resize: Any) -> Recipe:
    size = checked_size(size)
    if crop is not None:
        arguments.one_of("crop", crop, ("random", "center"))
        if size is None:
            raise ValueError(f"crop={crop!r} needs the size of the result, as in size=224.")
        size = (size, size) if isinstance(size, int) else size
    if flip not in (True, False):
        raise TypeError(f"flip must be True, to mirror half of the images, or False, not {flip!r}.")
    needs = ("scale", scale, "random"), ("ratio", ratio, "random"), ("resize", resize, "center")
    for name, value, kind in needs:
        if value is not None and crop != kind:
            raise ValueError(f"{name}= is an option of crop={kind!r}. Add that, or leave it out.")
    scale = _SCALE if scale is None else _bounds("scale", scale, _SCALE)
    if scale[0] > 1:
        raise ValueError(f"scale is a share of the image's area, such as {_SCALE}, not {scale}.")
    ratio = _RATIO if ratio is None else _bounds("ratio", ratio, (0.75, 1.33))
    if not ratio[0]:
        raise ValueError(f"ratio is a width over a height, and must be more than 0, not {ratio}.")
    shorter_side = _shorter_side(resize, max(size)) if crop == "center" else 0
    return Recipe(size, crop, bool(flip), scale, ratio, shorter_side)


def _bounds(name: str, value: Any, example: tuple[float, float]) -> tuple[float, float]:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if not is_pair or not all(map(arguments.is_number, value)):
        raise TypeError(f"{name} must be two numbers, such as {example}, not {value!r}.")
    if not 0 <= value[0] <= arguments.positive_number(name, value[1]):
        raise ValueError(f"{name} must be (least, most), from 0 up, not {value!r}.")
    return float(value[0]), float(value[1])


def _shorter_side(resize: Any, longer_side: int) -> int:
    if resize is None:
        return round(longer_side / _CENTRAL_SHARE)
    if (side := arguments.integer("resize", resize)) < longer_side:
        raise ValueError(
            f"resize={side} could leave an image smaller than its crop, {longer_side}."
        )
    return side
