"""Reads a TIFF's pages. tifffile lists them, and decodes those that Pillow would get wrong."""

import io
import logging
import math
import struct
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._image import bit_depth, pixel_limit, tiff_strips
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION = 0x0112
_READ_ALL = "Read all of it with ap.decoders.image(mode=None)."

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _MASK, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 4, 5, 6, 8
_MODES = {_WHITE_IS_ZERO: "L", _GREY: "L", _PALETTE: "P", _RGB: "RGB", _CMYK: "CMYK"}
_ALPHAS = {1: "a", 2: "A"}  # By the kind of the first extra band. The first is premultiplied.
_OLD_JPEG, _JPEG = 6, 7
_FEW_PAGES = 64
# What Pillow reads correctly, as (photometric, number of bands, *kinds of the extra bands).
_PILLOWS_LAYOUTS = frozenset(
    {(_RGB, 3), (_YCBCR, 3), (_LAB, 3), (_CMYK, 4), (_RGB, 4)}
    | {(_GREY, 2, 2), (_PALETTE, 2, 2), (_RGB, 4, 2)}
)
# None, CCITT, LZW, JPEG, deflate and PackBits, which every build of Pillow has.
_PILLOWS_COMPRESSIONS = frozenset({1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32946})
_is_decoding = ContextVar("is_decoding_tiff", default=False)


class Bands(NamedTuple):
    """A page's stored values, unconverted."""

    values: npt.NDArray[Any]  # HW, or HWC.
    orientation: int
    is_picture: bool  # Whether the bands are grey or RGB, with or without alpha.


def read_pages(pillow: Any, data: bytes, whole: bool, limit: float) -> Iterator[Any]:
    """Yields each page as a Pillow image, valid only until the next. With `whole` (`mode=None`),
    a page that tifffile decodes is yielded as `Bands`."""
    tifffile = need("tifffile", "Decoding TIFF")
    # For LSM and ScanImage files, tifffile would compute the page offsets and not check them.
    with tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_scanimage=False) as file:
        chain = _chain(file, data)
        pages = _data_pages(chain)
        stack = _stack_behind(file, len(data)) if len(chain) == 1 else None
        counts = [page.imagedepth * (stack.size // page.size if stack else 1) for page in pages]
        if sum(counts) > 1 and not whole:
            raise FormatError(f"It is a TIFF of {sum(counts)} pages, not one picture. {_READ_ALL}")
        pixels = sum(
            count * page.imagelength * page.imagewidth * -(-page.samplesperpixel // 4)
            for count, page in zip(counts, pages, strict=True)
        )
        pixel_limit.check(pixels, limit, ", counting every page and every four bands")
        image = copy = None
        borders = {len(data), *(page.offset for page in chain)}
        for page, count in zip(pages, counts, strict=True):
            if page.compression == 1:
                tiff_strips.check_raw(page, borders)
            elif page.compression == _JPEG and not page.jpegheader:
                tiff_strips.check_jpeg(pillow, page, data)
            elif page.compression in tiff_strips.FAX:
                tiff_strips.check_fax(page, copy := copy or bytearray(data))
            # Pillow's time is quadratic in the number of pages, so prefer tifffile for long stacks.
            is_far = len(pages) > _FEW_PAGES and page.photometric in (_GREY, _RGB)
            if count == 1 and not is_far and _suits_pillow(page) and _suits_pillow(chain[0]):
                image = image or pillow.open(io.BytesIO(data), formats=["TIFF"])
                image.seek(page.index)
                yield image
                continue
            if not whole:
                _check_is_picture(page)
            for values in _planes(page, stack or page, len(data)):
                yield _bands(page, values) if whole else _picture(pillow, page, values)


def _chain(file: Any, data: bytes) -> list[Any]:
    """All pages. Raises if their linked list is broken, where tifffile would silently stop."""
    pages: dict[int, Any] = {}
    form, link = file.tiff, None
    for page in file.pages:
        if pages.setdefault(page.offset, page) is not page:  # The list has a cycle.
            return list(pages.values())
        (tags,) = struct.unpack_from(form.tagnoformat, data, page.offset)
        at = page.offset + form.tagnosize + tags * form.tagsize
        (link,) = struct.unpack_from(form.offsetformat, data, at)
    if link != 0:
        raise ValueError(f"page {len(pages) + 1} of the TIFF is missing")
    return list(pages.values())


def _data_pages(chain: list[Any]) -> list[Any]:
    """Drops thumbnails, overviews and masks. Cameras store the picture in a thumbnail's SubIFD."""
    pages = [
        page
        for top in chain
        for page in ((top.pages or ()) if top.is_reduced else [top])
        if not (page.is_reduced or page.is_mask or page.photometric == _MASK)
    ]
    return pages or chain[:1]


def _stack_behind(file: Any, length: int) -> Any:
    """The whole stack, if only its first page has a header, as ImageJ and others may write it."""
    page = file.pages.first
    # A page that was copied out of a stack may keep its description, but nothing follows it.
    size = page.nbytes + page.nbytes % 2
    has_more = page.is_contiguous and page.offset < page.dataoffsets[0] < length - size
    if not (file.is_stk or (has_more and (file.is_imagej or file.is_shaped))):
        return None
    series = file.series[0]
    if file.is_imagej and series.kind != "imagej" and file.imagej_metadata.get("images", 1) > 1:
        raise ValueError("pages of the ImageJ stack are missing")
    return series if series.size > page.size else None


def _suits_pillow(page: Any) -> bool:
    """For other pages Pillow drops bands or bits, misreads signs or byte order, or returns junk."""
    if page.samplesperpixel == 1:
        fits = page.photometric <= _PALETTE and page.bitspersample in (1, 2, 4, 8)
        fits = fits and (page.planarconfig == 1 or page.compression != 1)
    else:
        layout = page.photometric, page.samplesperpixel, *page.extrasamples
        fits = layout in _PILLOWS_LAYOUTS and page.bitspersample == 8
        fits = fits and (page.planarconfig == 1 or page.compression == _JPEG)
    listed = page.tags.valueof("StripOffsets", page.dataoffsets)  # tifffile drops any surplus.
    return bool(
        fits
        and page.sampleformat == 1
        and page.compression in _PILLOWS_COMPRESSIONS
        and all(page.databytecounts)
        and (page.compression == _OLD_JPEG or _has_every_segment(page, math.inf))
        and (page.compression != 1 or len(listed) == math.prod(page.chunked))
        and not page.is_subifd
        and not (page.parent.is_bigtiff and page.parent.byteorder == ">")
    )


def _planes(page: Any, source: Any, length: int) -> npt.NDArray[Any]:
    """NHWC, however the bands are stored."""
    is_one_block = page.is_contiguous and page.dataoffsets[0]
    if page.dtype is None or not (is_one_block or _has_every_segment(page, length)):
        raise ValueError("the TIFF's pixels are missing, or of no known type")
    _raise_logged_errors()
    token = _is_decoding.set(True)
    try:
        values: npt.NDArray[Any] = source.asarray(maxworkers=1)
    except Exception as error:
        if "imagecodecs" in str(error):
            need("imagecodecs", "This TIFF's compression")
        raise
    finally:
        _is_decoding.reset(token)
    values = np.moveaxis(values.reshape(-1, *page.shaped), 1, -1)
    values = values.reshape(-1, page.imagelength, page.imagewidth, page.samplesperpixel)
    return values.astype(np.uint8) if values.dtype == bool else values


def _has_every_segment(page: Any, length: float) -> bool:
    """A sparse file gives an omitted strip or tile no bytes, and no offset or else the next's."""
    count, room = math.prod(page.chunked), length if page.compression != 1 else math.inf
    starts = page.dataoffsets[:count]
    segments = zip(starts, page.databytecounts, (*starts[1:], 0), strict=False)
    return count <= min(len(starts), len(page.databytecounts)) and all(
        0 < at <= room - size if size else not at or (page.is_tiled and following in (0, at))
        for at, size, following in segments
    )


@cache
def _raise_logged_errors() -> None:
    """tifffile fills in missing pixels and only logs it, where a handler could be switched off."""
    logger: Any = logging.getLogger("tifffile")
    original = logger.error

    def error(message: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        if _is_decoding.get() and "zero byte count" not in str(message):  # That is a sparse tile.
            raise ValueError(f"the TIFF's pixels are missing ({message})")
        original(message, *args, stacklevel=stacklevel + 1, **options)

    logger.error = error


def _colours(page: Any) -> str:
    """Pillow's mode for the leading bands, or "" if the file does not say what they mean."""
    if page.photometric == _YCBCR and page.compression == _JPEG and page.planarconfig == 1:
        return "RGB"  # The codec has converted it.
    mode = _MODES.get(page.photometric, "")
    if mode in ("L", "RGB") and page.extrasamples:
        return mode + _ALPHAS.get(page.extrasamples[0], "")
    return mode


def _check_is_picture(page: Any) -> None:
    """Extra bands after RGB may be dropped, like alpha. Several grey bands are all data."""
    mode, bands = _colours(page), page.samplesperpixel
    if not mode or bands < len(mode) or (bands > len(mode) and mode[0] == "L"):
        raise FormatError(
            f"It is a TIFF of {bands} band{'s' * (bands > 1)}, and does not say which are red, "
            f"green and blue. {_READ_ALL}"
        )


def _bands(page: Any, values: npt.NDArray[Any]) -> Bands:
    mode = _colours(page)
    is_picture = mode in ("L", "P", "LA", "RGB", "RGBA") and len(mode) == values.shape[2]
    return Bands(values if values.shape[2] > 1 else values[..., 0], _orientation(page), is_picture)


def _picture(pillow: Any, page: Any, values: npt.NDArray[Any]) -> Any:
    mode = _colours(page)
    if mode == "P":
        mode, values = "RGB", bit_depth.to_8_bits(page.colormap.T, 16)[values[..., 0]]
    else:
        values = bit_depth.to_8_bits(values[..., : len(mode)], page.bitspersample)
    if page.photometric == _WHITE_IS_ZERO:
        values[..., 0] = 255 - values[..., 0]
    image = pillow.frombytes(mode, (page.imagewidth, page.imagelength), values.tobytes())
    image = image.convert(mode.upper()) if mode[-1] == "a" else image
    exif = pillow.Exif()
    exif[ORIENTATION] = _orientation(page)
    image.info["exif"] = exif.tobytes()
    return image


def _orientation(page: Any) -> int:
    return int(page.tags.valueof(ORIENTATION, 1))
