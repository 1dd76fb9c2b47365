"""A FLAC's true length, from its last frame. Its header's may be missing, or another file's."""

import re
from contextlib import suppress
from itertools import pairwise

from asyncpipe.decoders._stream import Stream

_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_TOTAL_BITS = (1 << 36) - 1
_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))


def streams(data: bytes) -> list[Stream]:
    """One for each of the files that were joined."""
    starts = [0, *(found.start() for found in _START.finditer(data, 1))]
    return [_stream(data[start:end]) for start, end in pairwise([*starts, len(data)])]


def _stream(data: bytes) -> Stream:
    at, is_last = 4, False
    while not is_last and at < len(data):
        is_last, at = data[at] >= 0x80, at + 4 + int.from_bytes(data[at + 1 : at + 4])
    least, fields = int.from_bytes(data[8:10]), int.from_bytes(data[21:26])
    stated, sync = fields & _TOTAL_BITS, _SYNC.search(data, at)
    if sync is None or (first := _span(data, sync.start(), least)) is None:
        if stated or not is_last or at != len(data):
            raise EOFError("it has a header and no sound")
        return Stream(data, 0)
    last = _last_span(data, sync.start(), least) or first
    # Only the last frame may be a short one, and an excerpt keeps the numbers of its frames.
    if last.stop < stated and len(last) >= least and not first.start:
        raise EOFError(
            f"its header counts {stated:,} samples, and it has {last.stop:,}. If it was shortened "
            "on purpose, as by `ffmpeg -c copy`, encode it again"
        )
    if last.stop != stated:
        total = fields & ~_TOTAL_BITS | last.stop & _TOTAL_BITS
        data = data[:21] + total.to_bytes(5) + data[26:]
    return Stream(data, last.stop - first.start)


def _last_span(data: bytes, first: int, block: int) -> range | None:
    """Sound may look like a frame's header, but not like the one after another."""
    later: dict[int, range] = {}
    at, sync = len(data), data[first : first + 2]
    while (at := data.rfind(sync, first, at)) >= 0:
        if span := _span(data, at, block):
            if span.stop in later:
                return later[span.stop]
            later[span.start] = span
    return None


def _span(data: bytes, at: int, block: int) -> range | None:
    """The samples of the frame whose header is here, if one is."""
    header = data[at : at + 16]
    with suppress(IndexError):
        size_code, rate_code = divmod(header[2], 16)
        ones = 8 - (header[4] ^ 0xFF).bit_length()  # Its number is written as UTF-8 is.
        number, end = header[4] & 0x7F >> ones, 4 + max(1, ones)
        for byte in header[5:end]:
            number = number << 6 | byte & 0x3F
        width = {6: 1, 7: 2}.get(size_code, 0)
        size = _BLOCKS[size_code] or int.from_bytes(header[end : end + width]) + 1
        end += width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
        if size_code and _crc8(header[:end]) == header[end]:
            start = number if header[1] & 1 else number * block
            return range(start, start + size)
    return None


def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc
