"""Finds a FLAC's true length from its frame numbers, since the header's may be missing or wrong.

libFLAC stops at the stated length, and puts silence in the place of frames that are missing.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from asyncpipe.decoders._audio.segment import Segment

_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_TOTAL_BITS = (1 << 36) - 1
_FORM_BITS = 0x0F0F  # The sample rate and bit depth in bytes 2 and 3 of a frame's header.
_SIZE_WIDTHS, _RATE_WIDTHS = {6: 1, 7: 2}, {12: 1, 13: 2, 14: 2}
_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))


class _FrameRun(NamedTuple):
    """Frames with consecutive numbers."""

    extent: slice  # Their bytes in the file.
    first: range  # The sample numbers of the first frame.
    last: range  # Those of the last frame.


def segments(data: bytes) -> list[Segment]:
    """A segment for each of the files that were joined."""
    starts = [0, *(found.start() for found in _START.finditer(data, 1))]
    files = (data[start:end] for start, end in pairwise([*starts, len(data)]))
    return [segment for file in files for segment in _file(file)]


def first_frame(read: Callable[[int, int], bytes]) -> int:
    """Its offset, after the metadata."""
    at, is_last = 4, False
    while not is_last and len(header := read(at, at + 4)) == 4:
        is_last, at = header[0] >= 0x80, at + 4 + int.from_bytes(header[1:])
    return at


def rises(head: bytes, probes: list[bytes]) -> bool:
    """Whether the numbers start at 0 and rise through these pieces, as libFLAC's seeks assume."""
    block, starts = int.from_bytes(head[8:10]), []
    for probe in probes:
        spans = [_frame_samples(probe, found.start(), block) for found in _SYNC.finditer(probe)]
        stops = {span.stop for span in spans if span}  # Audio data can look like one header.
        starts += [span.start for span in spans if span and span.start in stops]
    first = _frame_samples(probes[0], 0, block)
    return bool(first and not first.start) and all(a < b for a, b in pairwise(starts))


def _file(data: bytes) -> list[Segment]:
    at, is_last = 4, False
    while not is_last and at < len(data):
        is_last, at = data[at] >= 0x80, at + 4 + int.from_bytes(data[at + 1 : at + 4])
    least, fields = int.from_bytes(data[8:10]), int.from_bytes(data[21:26])
    stated, sync = fields & _TOTAL_BITS, _SYNC.search(data, at)
    if sync is None or _frame_samples(data, sync.start(), least) is None:
        if stated or not is_last or at != len(data):
            raise EOFError("it has a header and no sound")
        return [Segment(data, 0)]
    runs = list(_runs(data, sync.start(), least))
    _, first, last = runs[0]
    # Too few samples mean a cut, unless the last frame is short (only a true last frame can be),
    # or the numbers don't start at 0 (it is an excerpt, which keeps the original's header).
    if len(runs) == 1 and last.stop < stated and len(last) >= least and not first.start:
        raise EOFError(
            f"its header counts {stated:,} samples, and it has {last.stop:,}. If it was shortened "
            "on purpose, as by `ffmpeg -c copy`, encode it again"
        )
    found: list[Segment] = []
    for offset, first, last in runs:
        head = bytearray(b"fLaC\x80" + data[5:42])  # Only STREAMINFO, flagged as the last block.
        head[21:26] = (fields & ~_TOTAL_BITS | last.stop & _TOTAL_BITS).to_bytes(5)
        if found:
            head[8:18] = len(first).to_bytes(2) * 2 + bytes(6)  # This run's own block size.
        found.append(Segment(b"".join([head, memoryview(data)[offset]]), last.stop - first.start))
    return found


def _runs(data: bytes, at: int, block: int) -> Iterator[_FrameRun]:
    """Splits the frames where their numbers restart: `ffmpeg -f concat -c copy` puts the frames
    of several files under the header of the first.

    Audio data can look like a frame header by chance. So a restart counts only if the previous
    frame's CRC ends just before it, or if the next header continues its numbering.
    """
    form = int.from_bytes(data[at + 2 : at + 4]) & _FORM_BITS
    offsets = (found.start() for found in re.compile(data[at : at + 2]).finditer(data, at + 1))
    offsets = (n for n in offsets if int.from_bytes(data[n + 2 : n + 4]) & _FORM_BITS == form)
    first = last = _frame_samples(data, at, block) or range(0)
    stops, stray_at, stray = {first.stop}, 0, None
    summed, crc = at, 0  # `crc` covers the bytes from the last frame's start up to `summed`.
    for offset in offsets:
        if not (span := _frame_samples(data, offset, block)):
            continue
        if not span.start:
            summed, crc = offset, _crc16(data[summed:offset], crc)
            if not crc:
                yield _FrameRun(slice(at, offset), first, last)
                at, first, last, block = offset, span, span, len(span)
                stops, stray = {span.stop}, None
                continue
        second = _frame_samples(data, offset, len(stray)) if stray and not stray.start else None
        if stray and second and second.start == stray.stop:
            yield _FrameRun(slice(at, stray_at), first, last)
            at, first, last, block = stray_at, stray, second, len(stray)
            stops, span = {second.start}, second
        if span.start in stops:
            stops.add(span.stop)
            stray = None
            if span.start >= last.start:
                last, summed, crc = span, offset, 0
        elif stray and stray.stop == span.start:
            raise EOFError(f"frames are missing before byte {stray_at}")
        else:
            stray_at, stray = offset, span
    yield _FrameRun(slice(at, None), first, last)


def _frame_samples(data: bytes, at: int, block: int) -> range | None:
    """The sample numbers of the frame that starts at `at`. None if no valid header is there."""
    header = data[at : at + 16]
    if len(header) < 6:
        return None
    size_code, rate_code = divmod(header[2], 16)
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # The frame number is encoded like UTF-8.
    number, end = header[4] & 0x7F >> ones, 4 + (ones or 1)
    for byte in header[5:end]:
        number = number << 6 | byte & 0x3F
    width = _SIZE_WIDTHS.get(size_code, 0)
    size = _BLOCKS[size_code] or int.from_bytes(header[end : end + width]) + 1
    end += width + _RATE_WIDTHS.get(rate_code, 0)
    if not size_code or end >= len(header) or _crc8(header[:end]) != header[end]:
        return None
    start = number if header[1] & 1 else number * block
    return range(start, start + size)


@lru_cache(1 << 14)  # Files of one corpus have the same headers.
def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc


def _crc16(data: bytes, crc: int) -> int:
    for byte in data:
        top = crc >> 8 ^ byte
        crc = (crc & 0xFF) << 8 ^ top << 2 ^ top << 1 ^ (0x8003 if top.bit_count() & 1 else 0)
    return crc
