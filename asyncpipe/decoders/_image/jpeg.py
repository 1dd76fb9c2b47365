"""The fast path for an ordinary JPEG: simplejpeg decodes it, and cykooz.resizer resizes it.

It takes only files that are whole and well formed. Pillow reads the rest, and reports their faults.
"""

import importlib
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncpipe.decoders._image.geometry import Box, Region, Size

_BASELINE, _SCAN, _END = (0xC0, 0xC1), 0xDA, 0xD9
_RESTARTS = 0xD0, 0xD7
_ROWS_BELOW = 16  # Colour is stored at a lower resolution, and blended with the block below.


@cache
def _libraries() -> tuple[Any, Any] | None:
    """None without them. The resizer has no wheel for Linux on ARM."""
    try:
        return importlib.import_module("simplejpeg"), importlib.import_module("cykooz_resizer")
    except ImportError:
        return None


def read_region(data: bytes, stored: Size, region: Region, grey: bool) -> npt.NDArray[Any] | None:
    """A view of the upright pixels, HWC, or None if this path does not take the file."""
    if (libraries := _libraries()) is None or (height_at := _place_of_height(data)) is None:
        return None
    decoder, resizer = libraries
    reduction = region.reduction
    (left, top, right, bottom), box = region.within(stored, reduction)
    # Most of the time goes on the Huffman codes, which can't be skipped. But a decoder that is told
    # of a lower picture stops after the last row that is needed.
    rows = min(stored[1], bottom * reduction + _ROWS_BELOW)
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


def _place_of_height(data: bytes) -> int | None:
    """Where the header has the height, if it is a baseline JPEG whose one scan runs to its end."""
    at, found = 2, None
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker in _BASELINE:
            found = at + 5
        at += 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN:
            return found if found and _next_marker(data, at) == _END else None
    return None


def _next_marker(data: bytes, start: int) -> int | None:
    """In a scan, 0xFF starts a marker unless a zero follows it. Restart markers belong to it."""
    scan = np.frombuffer(data, np.uint8)[start:]
    codes = scan[1:][np.flatnonzero(scan[:-1] == 0xFF)]
    codes = codes[codes != 0]
    return next((code for code in codes.tolist() if not _RESTARTS[0] <= code <= _RESTARTS[1]), None)
