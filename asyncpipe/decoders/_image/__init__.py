"""Decodes images with Pillow. The format is detected from the content, never from the name."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._image import bit_depth, jpeg, pixel_limit, tiff
from asyncpipe.decoders._image.geometry import Framing, Recipe, Region, Size
from asyncpipe.engine.extras import need
from asyncpipe.errors import Error, FormatError
from asyncpipe.formats.signatures import describe, wrong_kind

# Not MPO, whose other pictures are a camera's previews and depth maps, nor PSD's layers.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_JPEGS = ("JPEG", "MPO")
# For each dtype, one that Pillow supports in a single band and that loses nothing.
_PILLOWS_TYPES = {"uint8": "u1", "uint16": "u2", "float16": "f4", "float32": "f4"}
_PILLOWS_TYPES |= dict.fromkeys(["int8", "int16", "int32"], "i4")
# Pillow's `Transpose` that undoes each EXIF orientation. From 5 on, the sides change places.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


@cache
def _pillow() -> Any:
    return need("PIL.Image", "Decoding images")


def decode(data: bytes, mode: str | None, recipe: Recipe, max_pixels: int | None, to: str) -> Any:
    pillow = _pillow()
    read = partial(_frames, data, mode, recipe.draw(mode), to)
    try:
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
        planar = (np.atleast_3d(frame).transpose(2, 0, 1) for frame in frames)
        frames = [np.require(frame, None, ["C", "W"]) for frame in planar]
    if len(frames) == 1:
        return frames[0]
    return frames if to == "pil" else _stacked(frames)


def as_tensor(decode: Callable[[bytes], Any], from_numpy: Callable[[Any], Any], data: bytes) -> Any:
    return from_numpy(decode(data))


def _frames(data: bytes, mode: str | None, framing: Framing, to: str, limit: float) -> list[Any]:
    if (fast := _from_jpeg(data, mode, framing, to, limit)) is not None:
        return [fast]
    pil = to == "pil"
    if bytes(data[:4]) in tiff.MAGIC:
        return [
            _from_bands(page, framing, pil)
            if isinstance(page, tiff.Bands)
            else _pixels(page, mode, framing, pil)
            for page in tiff.read_pages(_pillow(), bytes(data), mode is None, limit)
        ]
    with _open(data) as image:
        count = getattr(image, "n_frames", 1) if mode is None and image.format in _ANIMATED else 1
        pixel_limit.check(count * image.width * image.height, limit, " in all frames" * (count > 1))
        if mode is None and bit_depth.is_deep_colour(image):
            if count > 1:
                raise FormatError("It is an animation in 16-bit colour, which is not supported.")
            return [_deep_colour(data, framing, pil)]
        if count == 1:
            return [_pixels(image, mode, framing, pil)]
        if image.format == "GIF":  # Each frame has a palette of its own, and is drawn on the last.
            mode = "RGBA" if "transparency" in image.info else "RGB"
        frames = []
        for number in range(count):
            image.seek(number)
            frames.append(_pixels(image.convert(mode) if mode else image, None, framing, pil))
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


def _from_jpeg(data: bytes, mode: str | None, framing: Framing, to: str, limit: float) -> Any:
    """What `_pixels` gives, to within rounding, or None if the fast path does not apply."""
    applies = mode in ("RGB", "L") and framing.recipe.size is not None
    header = jpeg.read_header(data) if applies else None
    if header is None or header.size[0] * header.size[1] > limit:
        return None
    orientation, info = 1, {}
    if header.has_metadata or to == "pil":
        with _open(data) as image:
            orientation, info = _orientation(image), image.info
    region = framing.region(header.size, orientation)
    if (view := jpeg.read_region(data, header, region, grey=mode == "L")) is None:
        return None
    if to == "torch":
        return view  # It is copied as its axes are moved.
    pixels = np.empty(view.shape, np.uint8)
    for band in range(view.shape[2]):  # NumPy is slow to copy rows of three bytes.
        pixels[..., band] = view[..., band]
    pixels = pixels[..., 0] if mode == "L" else pixels
    return _without_exif(_pillow().fromarray(pixels), info) if to == "pil" else pixels


def _deep_colour(data: bytes, framing: Framing, pil: bool) -> npt.NDArray[Any]:
    if pil:
        raise _no_mode("16-bit colour")
    halves = []
    for low in (False, True):
        with _open(data) as image:
            channels = bit_depth.choose_half(image, low)
            halves.append(_pixels(image, None, framing, False)[..., channels].astype(np.uint16))
    values: npt.NDArray[Any] = np.ascontiguousarray(halves[0] << 8 | halves[1])
    return values


def _from_bands(bands: tiff.Bands, framing: Framing, pil: bool) -> Any:
    """Does what `_pixels` does for `mode=None`, in NumPy, since Pillow may not hold this array."""
    values, orientation, is_picture = bands
    height, width = values.shape[:2]
    region = framing.region((width, height), orientation)
    if framing.recipe.size is not None:
        values = values[np.ix_(*_nearest((width, height), region))]
    swaps, mirrors, upends = region.turn
    values = values.swapaxes(0, 1) if swaps else values
    values = values[:: -1 if upends else 1, :: -1 if mirrors else 1]
    values = np.ascontiguousarray(values)
    if not pil:
        return values
    if values.ndim == 2 and values.dtype.name in _PILLOWS_TYPES:
        return _pillow().fromarray(values.astype(_PILLOWS_TYPES[values.dtype.name]))
    if is_picture and values.dtype == np.uint8:
        return _pillow().fromarray(values)
    raise _no_mode(f"{np.atleast_3d(values).shape[2]} bands of {values.dtype}")


def _nearest(stored: Size, region: Region) -> list[npt.NDArray[Any]]:
    """The rows and columns that Pillow's NEAREST picks, so that an image and its mask line up."""
    (needed, box), picks = region.within(stored), []
    for axis in (1, 0):
        line = _pillow().fromarray(np.arange(needed[axis], needed[axis + 2], dtype=np.int32)[None])
        span = box[axis], 0, box[axis + 2], 1
        line = line.resize((region.size[axis], 1), _pillow().Resampling.NEAREST, span)
        picks.append(np.asarray(line).ravel())
    return picks


def _no_mode(what: str) -> FormatError:
    return FormatError(f'Pillow has no mode for {what}. Use to="numpy" or to="torch".')


def _pixels(image: Any, mode: str | None, framing: Framing, pil: bool) -> Any:
    stored, reduction, resizes = image.size, 1, framing.recipe.size is not None
    stretch = bit_depth.keep_range(image) if mode is None else 1
    if resizes and mode is not None and image.format in _JPEGS:
        most = framing.region(stored, _orientation(image)).reduction
        if drafted := image.draft(None, (stored[0] // most, stored[1] // most)):
            reduction = round(stored[0] / drafted[1][2])
    image.load()
    stored = image.size if image.format == "TIFF" else stored  # Loading turns a TIFF upright.
    region = framing.region(stored, _orientation(image))
    if mode is not None:
        image = _convert(image, mode)
    if resizes:
        resampling = _pillow().Resampling
        # Blending a mask's values would make up classes.
        how = resampling.NEAREST if mode is None else resampling.BILINEAR
        needed, box = region.within(stored, reduction)
        image = image if needed == (0, 0, *image.size) else image.crop(needed)
        image = image.resize(region.size, how, box)
    if region.orientation in _UPRIGHT:
        image = image.transpose(_pillow().Transpose(_UPRIGHT[region.orientation]))
    if not pil:
        return _array(image, stretch)
    if mode is None and image.mode in ("1", "L", "I;16B"):
        return _pillow().fromarray(_array(image, stretch))
    return _without_exif(image.copy() if image.format else image, image.info)  # Without its file.


def _without_exif(image: Any, info: dict[str, Any]) -> Any:
    """Or `exif_transpose` would turn it again."""
    stale = "exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"
    image.info = {key: value for key, value in info.items() if key not in stale}
    return image


def _array(image: Any, stretch: int) -> npt.NDArray[Any]:
    array: npt.NDArray[Any] = np.array(image)
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) > 0, np.uint8)
    if stretch > 1:
        array //= stretch
    return array.astype(array.dtype.newbyteorder("="), copy=False)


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
