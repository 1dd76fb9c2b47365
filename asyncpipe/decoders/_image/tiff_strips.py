"""Finds strips that hold fewer pixels than their TIFF's header says. libtiff would make them up."""

import io
import logging
import struct
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from asyncpipe.engine.extras import need

FAX = frozenset({2, 3, 4, 32771})
_complaints: ContextVar[set[str] | None] = ContextVar("libtiff_complaints", default=None)


def check_raw(page: Any, borders: set[int]) -> None:
    """`borders` are where the file's pages begin, and where it ends."""
    counts = page.databytecounts
    if page.is_subsampled or not counts or not all(counts):
        return
    planes, depth, height, width, bands = page.shaped
    bits = page.bitspersample
    bits = sum(bits) if isinstance(bits, tuple) else bits * bands
    first_row = -(-min(page.tilewidth or width, width) * bits // 8)
    first = min(page.tilelength or page.rowsperstrip, height) * first_row
    total = planes * depth * height * -(-width * bits // 8)
    if counts[0] >= first and sum(counts) >= total:
        return
    # Some writers get the counts wrong. Then the pixels end just where something else begins.
    end = page.dataoffsets[0] + total
    ends = {end, end + end % 2}
    if ends.isdisjoint(borders) and ends.isdisjoint(tag.valueoffset for tag in page.tags):
        raise ValueError("the TIFF's pixels are missing: its size and its byte counts disagree")


def check_jpeg(pillow: Any, page: Any, data: bytes) -> None:
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    if not all(data.rfind(b"\xff\xd9", at, at + size) >= 0 for at, size in segments if size):
        raise ValueError("the TIFF's pixels are missing from one of its JPEG streams")
    if page.is_tiled:
        return
    last = (page.imagelength - 1) // page.rowsperstrip
    for number in {0, last}:
        if number < len(segments) and all(segments[number]):
            at, size = segments[number]
            width, height = _jpeg_size(pillow, data[at : at + size]) or (page.imagewidth, 1 << 16)
            rows = min(page.rowsperstrip, page.imagelength - number * page.rowsperstrip)
            if width < page.imagewidth or height < rows:
                raise ValueError("the TIFF's pixels are missing: its header overstates its size")


def _jpeg_size(pillow: Any, stream: bytes) -> tuple[int, int] | None:
    """None for a kind of JPEG that Pillow does not read, such as one of 12 bits."""
    with suppress(OSError):
        size: tuple[int, int] = pillow.open(io.BytesIO(stream), formats=["JPEG"]).size
        return size
    return None


def check_fax(page: Any, copy: bytearray) -> None:
    """Decodes the page to hear libtiff's warnings, which Pillow drops. It changes `copy`."""
    imagecodecs, form = need("imagecodecs", "Decoding a fax TIFF"), page.parent.tiff
    # As the first page, since finding each by its number would take quadratic time.
    struct.pack_into(form.offsetformat, copy, form.offsetsize, page.offset)
    _collect_warnings()
    token = _complaints.set(heard := set[str]())
    try:
        with suppress(RuntimeError, ValueError, IndexError):  # The decoder proper will judge it.
            imagecodecs.tiff_decode(copy, 0, verbose=True)
    finally:
        _complaints.reset(token)
    if heard & {"Premature EOL", "Premature EOF"}:
        raise ValueError("the TIFF's pixels are missing from some lines of the fax")


@cache
def _collect_warnings() -> None:
    """Not by a handler, which could be switched off."""
    logger: Any = logging.getLogger("imagecodecs")
    original = logger.warning

    def warning(message: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        if (heard := _complaints.get()) is None:
            original(message, *args, stacklevel=stacklevel + 1, **options)
        else:
            heard.add(str(message).partition(" at line")[0])

    logger.warning = warning
