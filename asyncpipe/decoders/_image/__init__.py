"""Decodes images with Pillow. The format is detected from the content, never from the name."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._image import bit_depth, pixel_limit, tiff
from asyncpipe.engine.extras import need
from asyncpipe.errors import Error, FormatError
from asyncpipe.formats.signatures import describe, wrong_kind

_Size: TypeAlias = int | tuple[int, int] | None

# Not MPO, whose other pictures are a camera's previews and depth maps, nor PSD's layers.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
# For each dtype, one that Pillow supports in a single band and that loses nothing.
_PILLOWS_TYPES = {"uint8": "u1", "uint16": "u2", "float16": "f4", "float32": "f4"}
_PILLOWS_TYPES |= dict.fromkeys(["int8", "int16", "int32"], "i4")
# Pillow's `Transpose` that undoes each EXIF orientation. From 5 on, the sides change places.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


@cache
def _pillow() -> Any:
    return need("PIL.Image", "Decoding images")


def decode(data: bytes, mode: str | None, size: _Size, max_pixels: int | None, to: str) -> Any:
    pillow = _pillow()
    try:
        read = partial(_frames, data, mode, size, to == "pil")
        frames = pixel_limit.within_limit(pillow, max_pixels, read)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many kinds.
        if cause := wrong_kind(data, "an image", "image"):
            raise cause from None
        is_unknown = isinstance(error, pillow.UnidentifiedImageError)
        if is_unknown and not describe(data):
            raise FormatError(f"It is not an image: it starts {bytes(data[:16])!r}.") from None
        detail = "Pillow can't read its header" if is_unknown else error
        raise FormatError(f"The image is cut short or damaged ({detail}).") from error
    if to == "torch":
        frames = [np.ascontiguousarray(np.atleast_3d(f).transpose(2, 0, 1)) for f in frames]
    if len(frames) == 1:
        return frames[0]
    return frames if to == "pil" else _stacked(frames)


def as_tensor(decode: Callable[[bytes], Any], from_numpy: Callable[[Any], Any], data: bytes) -> Any:
    return from_numpy(decode(data))


def _frames(data: bytes, mode: str | None, size: _Size, pil: bool, limit: float) -> list[Any]:
    if bytes(data[:4]) in tiff.MAGIC:
        return [
            _from_bands(page, size, pil)
            if isinstance(page, tiff.Bands)
            else _pixels(page, mode, size, pil)
            for page in tiff.read_pages(_pillow(), bytes(data), mode is None, limit)
        ]
    with _open(data) as image:
        count = getattr(image, "n_frames", 1) if mode is None and image.format in _ANIMATED else 1
        pixel_limit.check(count * image.width * image.height, limit, " in all frames" * (count > 1))
        if mode is None and bit_depth.is_deep_colour(image):
            if count > 1:
                raise FormatError("It is an animation in 16-bit colour, which is not supported.")
            return [_deep_colour(data, size, pil)]
        if count == 1:
            return [_pixels(image, mode, size, pil)]
        if image.format == "GIF":  # Each frame has a palette of its own, and is drawn on the last.
            mode = "RGBA" if "transparency" in image.info else "RGB"
        frames = []
        for number in range(count):
            image.seek(number)
            frames.append(_pixels(image.convert(mode) if mode else image, None, size, pil))
        return frames


def _stacked(frames: list[npt.NDArray[Any]]) -> npt.NDArray[Any]:
    kinds = list(dict.fromkeys(f"{frame.dtype} {frame.shape}" for frame in frames))
    if len(kinds) > 1:
        raise FormatError(
            f"Its {len(frames)} pages differ, as {kinds[0]} and {kinds[1]}, so they make no array. "
            'to="pil" gives a list of them, and size=(height, width) gives them one size.'
        )
    return np.stack(frames)


def _open(data: bytes) -> Any:
    pillow = _pillow()
    with suppress(pillow.UnidentifiedImageError):
        return pillow.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    pillow.init()
    # Pillow would hand PostScript, which is a program, to Ghostscript.
    return pillow.open(io.BytesIO(data), formats=[name for name in pillow.ID if name != "EPS"])


def _deep_colour(data: bytes, size: _Size, pil: bool) -> npt.NDArray[Any]:
    if pil:
        raise _no_mode("16-bit colour")
    halves = []
    for low in (False, True):
        with _open(data) as image:
            channels = bit_depth.choose_half(image, low)
            halves.append(_pixels(image, None, size, False)[..., channels].astype(np.uint16))
    values: npt.NDArray[Any] = np.ascontiguousarray(halves[0] << 8 | halves[1])
    return values


def _from_bands(bands: tiff.Bands, size: _Size, pil: bool) -> Any:
    """Does what `_pixels` does for `mode=None`, in NumPy, since Pillow may not hold this array."""
    values, orientation, is_picture = bands
    if size is not None:
        width, height = _target(values.shape[1::-1], size, orientation in (5, 6, 7, 8))
        values = values[np.ix_(_nearest(len(values), height), _nearest(values.shape[1], width))]
    if orientation in _UPRIGHT:
        values = values.swapaxes(0, 1) if orientation >= 5 else values
        values = np.flip(values, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4])
    values = np.ascontiguousarray(values)
    if not pil:
        return values
    if values.ndim == 2 and values.dtype.name in _PILLOWS_TYPES:
        return _pillow().fromarray(values.astype(_PILLOWS_TYPES[values.dtype.name]))
    if is_picture and values.dtype == np.uint8:
        return _pillow().fromarray(values)
    raise _no_mode(f"{np.atleast_3d(values).shape[2]} bands of {values.dtype}")


def _nearest(old: int, new: int) -> npt.NDArray[Any]:
    """The indices that Pillow's NEAREST resize picks, so that an image and its mask line up."""
    row = _pillow().fromarray(np.arange(old, dtype=np.int32)[None])
    return np.asarray(row.resize((new, 1), _pillow().Resampling.NEAREST)).ravel()


def _no_mode(what: str) -> FormatError:
    return FormatError(f'Pillow has no mode for {what}. Use to="numpy" or to="torch".')


def _pixels(image: Any, mode: str | None, size: _Size, pil: bool) -> Any:
    stored = image.size
    stretch = bit_depth.keep_range(image) if mode is None else 1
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
    image = image.copy() if image.format else image  # Detach it from its file.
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


def _target(stored: tuple[int, ...], size: int | tuple[int, int], turned: bool) -> tuple[int, int]:
    """Width and height, before the image is turned upright."""
    if isinstance(size, int):
        return size * stored[0] // min(stored), size * stored[1] // min(stored)
    return size if turned else (size[1], size[0])


def _orientation(image: Any) -> int:
    if "exif" in image.info or "xmp" in image.info:
        with suppress(Exception):  # The pixels are no worse for broken EXIF.
            return value if (value := image.getexif().get(tiff.ORIENTATION)) in _UPRIGHT else 1
    return 1


def _convert(image: Any, mode: str) -> Any:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values = np.asarray(image)
        if image.mode == "I" and image.format in ("PNG", "PPM"):
            values = values.astype(np.uint16)
        image = _pillow().fromarray(bit_depth.to_8_bits(values, 8 * values.itemsize))
    if mode != "RGBA":
        image.info.pop("transparency", None)  # Or Pillow warns that it is lost.
    return image if image.mode == mode else image.convert(mode)
