"""Keeps the stored pixel values where Pillow would rescale them or cut them down to 8 bits.

An `image` here is open but not yet loaded. These functions edit its `tile` list, which tells Pillow
how to read the pixels.
"""

import re
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncpipe.errors import FormatError

_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow multiplies 2-bit and 4-bit greys by these.
# The suffix of the raw mode with which Pillow inverts a TIFF in which 0 is white, such as a mask.
_INVERTED = re.compile(r";I$|I(?=R?$)")
_SCALING_CODECS = ("ppm", "ppm_plain")  # Their last argument is the file's highest value.


def to_8_bits(values: npt.NDArray[Any], bits: int) -> Any:
    """Scales to `uint8`. White is 1.0 for floats, and `2**bits - 1` for unsigned integers."""
    if values.dtype.kind == "u" and bits <= 16:
        return (values >> bits - 8 if bits >= 8 else values * (255 // (2**bits - 1))).astype("u1")
    if values.dtype.kind == "f" and 0 <= values.min() <= values.max() <= 1:
        return (values.astype(np.float32) * 255 + 0.5).astype(np.uint8)
    raise FormatError(
        f"Its values run from {values.min()} to {values.max()}, so there is no telling which is "
        "white. Keep them with ap.decoders.image(mode=None)."
    )


def keep_range(image: Any) -> int:
    """Stops Pillow rescaling or inverting, where possible. Returns a divisor to undo the rest."""
    if _top(image) is not None:
        _read_as(image, _raw_mode(image), 0xFFFF if image.mode == "I" else 0xFF)
    if image.format == "TIFF" and (own := _INVERTED.sub("", _raw_mode(image))) != _raw_mode(image):
        _read_as(image, own)
    return _STRETCHED.get(_raw_mode(image)[:3], 1) if image.format in ("PNG", "TIFF") else 1


def is_deep_colour(image: Any) -> bool:
    if len(image.getbands()) == 1:
        return False
    return ";16" in _raw_mode(image) if image.format == "PNG" else (_top(image) or 0) > 0xFF


def choose_half(image: Any, low: bool) -> slice:
    """Makes Pillow load the high or the `low` byte of each 16-bit value, and returns the channels
    that will hold it. Pillow keeps the high byte, so reversing the byte order gives the low one."""
    if image.tile[0][0] == "ppm":
        _read_as(image, f"RGB;16{'L' if low else 'B'}", codec="raw")
    elif _raw_mode(image) == "LA;16B":
        _read_as(image, "RGBA")
        return slice(int(low), None, 2)
    elif low:
        _read_as(image, _raw_mode(image).replace(";16B", ";16L"))
    return slice(None)


def _raw_mode(image: Any) -> str:
    options = image.tile[0][3]
    return str(options[0] if isinstance(options, tuple) else options)


def _top(image: Any) -> int | None:
    """The highest value of a PGM or PPM that Pillow would scale."""
    scaled = image.format == "PPM" and image.mode != "1" and image.tile[0][0] in _SCALING_CODECS
    return int(image.tile[0][3][-1]) if scaled else None


def _read_as(image: Any, *first: Any, codec: str | None = None) -> None:
    """Replaces the first options of each tile, or with a new `codec` all of them."""
    for number, tile in enumerate(image.tile):
        old = tile[3]
        options = (*first, *old[len(first) :]) if isinstance(old, tuple) and not codec else first[0]
        image.tile[number] = getattr(tile, "_make", tuple)((codec or tile[0], *tile[1:3], options))
