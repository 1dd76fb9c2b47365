"""Images, through Pillow. The format is known by content, whatever the name says."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders import _depth
from asyncpipe.errors import FormatError
from asyncpipe.extras import need

MAX_PIXELS = 89_478_485  # Where Pillow itself begins to warn.
_ORIENTATION = 0x0112
# Pillow's `Transpose` that undoes each EXIF orientation. From 5 on, the sides change places.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


@cache
def _pillow() -> Any:
    return need("PIL.Image", "Decoding images")


def decode(
    data: bytes, mode: str | None, size: int | tuple[int, int] | None, max_pixels: int, pil: bool
) -> Any:
    pillow = _pillow()
    try:
        with _open(data) as image:
            if image.width * image.height > max_pixels:
                raise pillow.DecompressionBombError(f"{image.width} x {image.height} pixels")
            if mode is None and _depth.is_deep_colour(image):
                return _deep_colour(data, size, pil)
            return _pixels(image, mode, size, pil)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise FormatError(
            f"The image is over the limit of {max_pixels:,} pixels, or over Pillow's ({error}). If "
            "that is as it should be, raise ap.decoders.image(max_pixels=...) and "
            "PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except pillow.UnidentifiedImageError:
        raise FormatError(f"It is not an image: it starts {bytes(data[:16])!r}.") from None
    except (FormatError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many kinds.
        raise FormatError(f"The image is cut short or damaged ({error}).") from error


def as_tensor(decode: Callable[[bytes], Any], from_numpy: Callable[[Any], Any], data: bytes) -> Any:
    return from_numpy(np.ascontiguousarray(np.atleast_3d(decode(data)).transpose(2, 0, 1)))


def _open(data: bytes) -> Any:
    pillow = _pillow()
    with suppress(pillow.UnidentifiedImageError):
        return pillow.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    pillow.init()
    # Pillow would hand PostScript, which is a program, to Ghostscript.
    return pillow.open(io.BytesIO(data), formats=[name for name in pillow.ID if name != "EPS"])


def _deep_colour(data: bytes, size: int | tuple[int, int] | None, pil: bool) -> npt.NDArray[Any]:
    if pil:
        raise FormatError(
            'Pillow has no mode for 16-bit colour. Use to="numpy" or to="torch", or mode="RGB".'
        )
    halves = []
    for low in (False, True):
        with _open(data) as image:
            channels = _depth.choose_half(image, low)
            halves.append(_pixels(image, None, size, False)[..., channels].astype(np.uint16))
    values: npt.NDArray[Any] = np.ascontiguousarray(halves[0] << 8 | halves[1])
    return values


def _pixels(image: Any, mode: str | None, size: int | tuple[int, int] | None, pil: bool) -> Any:
    stored = image.size
    stretch = _depth.keep_range(image) if mode is None else 1
    if size is not None and mode is not None and image.format in ("JPEG", "MPO"):
        image.draft(None, _target(stored, size, _orientation(image) >= 5))
    image.load()
    orientation = _orientation(image)
    if mode is not None:
        image = _convert(image, mode)
    if size is not None:
        stored = stored if image.format != "TIFF" else image.size
        resampling = _pillow().Resampling
        # Blending a mask's values would make up classes.
        how = resampling.NEAREST if mode is None else resampling.BILINEAR
        image = image.resize(_target(stored, size, orientation >= 5), how)
    if orientation in _UPRIGHT:
        image = image.transpose(_pillow().Transpose(_UPRIGHT[orientation]))
    if not pil:
        return _array(image, stretch)
    if mode is None and image.mode in ("1", "L", "I;16B"):
        return _pillow().fromarray(_array(image, stretch))
    image = image.copy() if image.format else image  # Apart from its file.
    for stale in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):
        image.info.pop(stale, None)  # Or `exif_transpose` would turn it again.
    return image


def _array(image: Any, stretch: int) -> npt.NDArray[Any]:
    array: npt.NDArray[Any] = np.array(image)
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) > 0, np.uint8)
    if stretch > 1:
        array //= stretch
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _target(stored: tuple[int, int], size: int | tuple[int, int], turned: bool) -> tuple[int, int]:
    """Width and height, before the image is turned upright."""
    if isinstance(size, int):
        return size * stored[0] // min(stored), size * stored[1] // min(stored)
    return size if turned else (size[1], size[0])


def _orientation(image: Any) -> int:
    if "exif" in image.info or "xmp" in image.info:
        with suppress(Exception):  # The pixels are no worse for broken EXIF.
            return value if (value := image.getexif().get(_ORIENTATION)) in _UPRIGHT else 1
    return 1


def _convert(image: Any, mode: str) -> Any:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values, top = np.asarray(image), 1 if image.mode == "F" else 0xFFFF
        any_scale = image.mode == "I" and image.format not in ("PNG", "PPM")
        if any_scale or not 0 <= values.min() <= values.max() <= top:
            raise FormatError(
                f"Its values run from {values.min()} to {values.max()}, so there is no telling "
                "which is white. Keep them with ap.decoders.image(mode=None)."
            )
        scaled = values * 255 + 0.5 if top == 1 else values >> 8
        image = _pillow().fromarray(scaled.astype(np.uint8))
    if mode != "RGBA":
        image.info.pop("transparency", None)  # Or Pillow warns that it is lost.
    return image if image.mode == mode else image.convert(mode)
