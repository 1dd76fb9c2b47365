"""The fast path for an ordinary JPEG: simplejpeg decodes it, and cykooz.resizer resizes it.

It takes only files that are whole and well formed. Pillow reads the rest, and reports their faults.
"""

import importlib
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._image.geometry import Box, Region, Size

# Markers.
_START, _BASELINE, _METADATA, _SCAN, _END = b"\xff\xd8", (0xC0, 0xC1), 0xE1, 0xDA, 0xD9
_RESTARTS = range(0xD0, 0xD8)
_ROWS_BELOW = 4  # Colour is stored at a lower resolution, and blended with the next row of it.


class JpegHeader(NamedTuple):
    size: Size
    height_at: int  # Where in the file the height is.
    has_metadata: bool  # EXIF or XMP, which may give an orientation.


@cache
def _libraries() -> Any:
    """None without them. The resizer has no wheel for Linux on ARM."""
    try:
        return importlib.import_module("simplejpeg"), importlib.import_module("cykooz_resizer")
    except ImportError:
        return None


def read_header(data: bytes) -> JpegHeader | None:
    """None unless it is a baseline JPEG, grey or colour, whose one scan runs to its end."""
    if data[:2] != _START or _libraries() is None:
        return None
    at, header, has_metadata = 2, None, False
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, length, height, width, bands = struct.unpack_from(">xBHxHHB", data, at)
        has_metadata |= marker == _METADATA
        if marker in _BASELINE and height and width and bands in (1, 3):
            header = (width, height), at + 5
        at += 2 + length
        if marker == _SCAN:
            is_whole = _next_marker(data, at) == _END
            return JpegHeader(*header, has_metadata) if header and is_whole else None
    return None


def read_region(
    data: bytes, header: JpegHeader, region: Region, grey: bool
) -> npt.NDArray[Any] | None:
    """A view of the upright pixels, HWC, or None if libjpeg finds fault with the header."""
    (stored, height_at, _), (decoder, resizer) = header, _libraries()
    reduction = region.reduction
    (left, top, right, bottom), box = region.within(stored, reduction)
    # Most of the time goes on the Huffman codes, which can't be skipped. But a decoder that is told
    # of a lower picture stops after the last row that is needed.
    rows = min(stored[1], (bottom + _ROWS_BELOW) * reduction)
    shortened = bytearray(data)
    shortened[height_at : height_at + 2] = rows.to_bytes(2)
    height, width = -(-rows // reduction), -(-stored[0] // reduction)
    try:
        decoder.decode_jpeg_header(
            shortened
        )  # Strict, which the rest can't be with rows left over.
        # Four bytes a pixel suit vector instructions better than three.
        pixels = decoder.decode_jpeg(
            shortened, "GRAY" if grey else "RGBX", min_height=height, min_width=width, strict=False
        )
    except (ValueError, LookupError):
        return None
    if pixels.shape[:2] != (height, width) or min(stored[0], rows) < 8:
        return None  # In so few pixels, two scales may give the same size.
    pixels = _resized(resizer, pixels[top:bottom, left:right], box, region.size)[..., :3]
    swaps, mirrors, upends = region.turn
    pixels = pixels.swapaxes(0, 1) if swaps else pixels
    return pixels[:: -1 if upends else 1, :: -1 if mirrors else 1]


def _resized(resizer: Any, pixels: npt.NDArray[Any], box: Box, size: Size) -> npt.NDArray[Any]:
    height, width, bands = pixels.shape
    kind = resizer.PixelType.U8 if bands == 1 else resizer.PixelType.U8x4
    left, top, right, bottom = box
    # It refuses a box that a rounding error has put past the edge.
    across, down = min(right, width - 1e-9) - left, min(bottom, height - 1e-9) - top
    options = resizer.ResizeOptions(
        resizer.ResizeAlg.convolution(resizer.FilterType.bilinear),
        use_alpha=False,
        crop_box=resizer.CropBox(left, top, across, down),
    )
    source = resizer.ImageData(width, height, kind, pixels.tobytes())
    resizer.Resizer().resize(source, result := resizer.ImageData(*size, kind), options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], bands)


def _next_marker(data: bytes, start: int) -> int | None:
    """In a scan, 0xFF starts a marker unless a zero follows it. Restart markers belong to it."""
    scan = np.frombuffer(data, np.uint8)[start:]
    codes = scan[1:][(scan[:-1] == 0xFF) & (scan[1:] != 0)]
    return next((code for code in codes.tolist() if code not in _RESTARTS), None)
