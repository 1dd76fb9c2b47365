"""Chooses the part of an image to keep, and its new size, before any pixel is decoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from asyncpipe.decoders._draws import next_draws

Size: TypeAlias = tuple[int, int]  # Width and height, in Pillow's order.
Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right and bottom.

_TRIES = 10  # As in torchvision.
# For each EXIF orientation: whether showing the picture swaps its axes, and then whether it
# reverses its columns and its rows.
_TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_ORIENTATIONS = {turn: number for number, turn in _TURNS.items()}


class Region(NamedTuple):
    """What to take from an image, as it is stored: resize `box` to `size`, and then turn it."""

    box: Box
    size: Size
    orientation: int  # With any flip.
    # Whether the filter may blend in pixels around the box, as when a resize comes before a crop.
    blends: bool = False

    @property
    def turn(self) -> tuple[bool, bool, bool]:
        return _TURNS[self.orientation]

    @property
    def reduction(self) -> int:
        """The most by which a JPEG may be shrunk as it is decoded. Other factors are not faster."""
        left, top, right, bottom = self.box
        spare = min((right - left) / self.size[0], (bottom - top) / self.size[1])
        return next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))

    def within(self, stored: Size, reduction: int = 1) -> tuple[tuple[int, int, int, int], Box]:
        """The pixels that are needed of the reduced image, and the box in those."""
        left, top, right, bottom = (edge / reduction for edge in self.box)
        stride = max((right - left) / self.size[0], (bottom - top) / self.size[1], 1)
        margin = stride if self.blends else 0
        x, y = max(0, math.floor(left - margin)), max(0, math.floor(top - margin))
        x_end = math.ceil(min(right + margin, stored[0] / reduction))
        y_end = math.ceil(min(bottom + margin, stored[1] / reduction))
        return (x, y, x_end, y_end), (left - x, top - y, right - x, bottom - y)


@dataclass(frozen=True)
class Recipe:
    """The options of `decoders.image` that move pixels. Its sizes are `(height, width)`."""

    size: int | tuple[int, int] | None
    crop: str | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    resize: int  # The shorter side before a centre crop.

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def draw(self, mode: str | None) -> "Framing":
        """Always as many numbers, so that one option does not change what another draws."""
        return Framing(self, next_draws(3 + 2 * _TRIES, mode) if self.is_random else ())


class Framing(NamedTuple):
    """A recipe with one sample's random numbers. All pages or frames of a file share them."""

    recipe: Recipe
    draws: Sequence[float]

    def region(self, stored: Size, orientation: int) -> Region:
        swaps, mirrors, upends = _TURNS.get(orientation, _TURNS[1])
        width, height = stored[::-1] if swaps else stored
        (left, top, right, bottom), size = self._upright(width, height)
        if mirrors:
            left, right = width - right, width - left
        if upends:
            top, bottom = height - bottom, height - top
        box = (top, left, bottom, right) if swaps else (left, top, right, bottom)
        flips = self.recipe.flip and self.draws[0] < 0.5
        turned = _ORIENTATIONS[swaps, mirrors != flips, upends]
        return Region(box, size[::-1] if swaps else size, turned, self.recipe.crop == "center")

    def _upright(self, width: int, height: int) -> tuple[Box, Size]:
        size, whole = self.recipe.size, (0, 0, width, height)
        if size is None:
            return whole, (width, height)
        if isinstance(size, int):
            return whole, _with_shorter_side(size, width, height)
        if self.recipe.crop == "random":
            return self._random_box(width, height), size[::-1]
        if self.recipe.crop == "center":
            return _central_box(self.recipe.resize, size[::-1], width, height), size[::-1]
        return whole, size[::-1]

    def _random_box(self, width: int, height: int) -> Box:
        """The distribution of torchvision's `RandomResizedCrop`."""
        (least, most), (narrowest, widest) = self.recipe.scale, self.recipe.ratio
        _, across, down, *tries = self.draws
        for of_area, of_ratio in zip(tries[::2], tries[1::2], strict=True):
            area = width * height * (least + of_area * (most - least))
            aspect = narrowest * (widest / narrowest) ** of_ratio
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(across * (width - w + 1)), int(down * (height - h + 1))
                return left, top, left + w, top + h
        # None fits, as in a panorama, so take the middle at the nearest ratio that is allowed.
        w = max(1, min(width, round(height * widest)))
        h = max(1, min(height, round(width / narrowest)))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


def _with_shorter_side(side: int, width: int, height: int) -> Size:
    return side * width // min(width, height), side * height // min(width, height)


def _central_box(resize: int, size: Size, width: int, height: int) -> Box:
    """What torchvision's `Resize` and then `CenterCrop` keep, with their rounding."""
    wide, high = _with_shorter_side(resize, width, height)
    left, top = round((wide - size[0]) / 2), round((high - size[1]) / 2)
    right, bottom = left + size[0], top + size[1]
    return left * width / wide, top * height / high, right * width / wide, bottom * height / high
