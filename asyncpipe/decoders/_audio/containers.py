"""WAV, AIFF, CAF, AU and SPHERE, whose headers state a length. libsndfile reads a cut file as a
shorter one, and fails or returns nothing for some that were written to a pipe without a length."""

import math
import re
from typing import Literal, NamedTuple

from asyncpipe.decoders._audio import mp3
from asyncpipe.decoders._audio.segment import Segment


class _ChunkFormat(NamedTuple):
    first: int  # Where the first chunk is.
    name: int  # The bytes in a chunk's name.
    width: int  # The bytes in a chunk's size field.
    order: Literal["little", "big"]
    align: int
    counted: int = 0  # How much of its own header a chunk's size includes.


_WAV, _AIFF = _ChunkFormat(12, 4, 4, "little", 2), _ChunkFormat(12, 4, 4, "big", 2)
LAYOUTS = {
    **dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _WAV),
    **dict.fromkeys([b"RIFX", b"FORM"], _AIFF),
    b"riff": _ChunkFormat(40, 16, 8, "little", 8, 24),
    b"caff": _ChunkFormat(8, 4, 8, "big", 1),
}
# By the size field's width. A writer to a pipe states at least this size, or 0, as a placeholder.
_OPEN_ENDED = {4: 2_000_000_000, 8: 1 << 62}
_EMPTY_SIZES = {b"FORM": 8, b"caff": 4}  # The size of a sound chunk that has no samples.
_MAX_JUNK = 1024  # More than this after the stated end may be sound that the header omits.
_SOUND = (b"data", b"SSND", b"BODY")
_MPEG = (b"\x50\0", b"\x55\0")  # The WAV format tags of MP2 and MP3.
_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_SPHERE = re.compile(rb"(sample_count|channel_count|sample_n_bytes) -i (\d+)")


def chunked(data: bytes) -> list[Segment]:
    """A segment for each of the files that were concatenated."""
    segments: list[Segment] = []
    rest = memoryview(data)
    while rest[:4] == data[:4] and rest[8:12] == data[8:12]:
        found, end = _first_file(rest, LAYOUTS[data[:4]])
        segments += found
        rest = rest[end:]
    return segments


def au(data: bytes) -> list[Segment]:
    order: Literal["little", "big"] = "big" if data[:4] == b".snd" else "little"
    start, size = int.from_bytes(data[4:8], order), int.from_bytes(data[8:12], order)
    if not 0 < size < _OPEN_ENDED[4]:
        return [Segment(data[:8] + b"\xff" * 4 + data[12:])]
    if start + size > len(data):
        raise _short(start + size)
    return [Segment(data)]


def sphere(data: bytes) -> list[Segment]:
    size = math.prod(map(int, dict(_SPHERE.findall(data[:1024])).values()))
    if len(data) < 1024 + size and b"shorten" not in data[:1024]:
        raise _short(1024 + size)
    return [Segment(data)]


def _short(stated: int) -> EOFError:
    return EOFError(f"its header says that the sound ends at byte {stated}")


def _first_file(data: memoryview, form: _ChunkFormat) -> tuple[list[Segment], int]:
    """The first file's segments, with corrected size fields, and the offset where it ends."""
    head, start, is_mpeg = _head(data, form)
    if not start:
        raise EOFError("it has a header and no sound")
    # The size fields of the whole file (`outer`, which CAF lacks) and of the sound chunk (`inner`).
    outer, inner = slice(form.name, form.name + form.width), slice(len(head) - form.width, None)
    magic = bytes(head[:4])
    if magic in (b"RF64", b"BW64") and head[12:16] == b"ds64":
        head[:4], outer, inner = b"RF64", slice(20, 28), slice(28, 36)
    slack = 0 if form.counted else 8
    file_end = 0 if magic == b"caff" else int.from_bytes(head[outer], form.order) + slack
    size = int.from_bytes(head[inner], form.order) - form.counted
    end = start + max(0, size)
    if size >= _OPEN_ENDED[len(head[inner])]:
        end = file_end = len(data)
    elif end > len(data):
        # It is cut, unless its writer put the whole file's size in both fields, as some do.
        if file_end - len(data) not in (0, 8) or end <= file_end:
            raise _short(end)
        end = len(data)
    elif not any(_is_chunk(data, at, form) for at in (end, end + -size % form.align)):
        # No chunk follows the stated end. The writer may have written the header before any sound,
        # or have updated only the file's size, and then the sound runs to the end.
        is_stale = file_end == len(data) > end + _MAX_JUNK and any(data[end : end + _MAX_JUNK])
        if is_stale or size <= _EMPTY_SIZES.get(magic, 0):
            end = file_end = len(data)
    if not end <= file_end <= len(data):
        file_end = end if data[end : end + 4] == data[:4] else len(data)
    if is_mpeg:
        return mp3.segments(bytes(data[start:end])), file_end
    sizes = [(inner, end - start + form.counted), (outer, len(head) + file_end - start - slack)]
    for field, number in sizes[: 1 if magic == b"caff" else 2]:
        width = len(head[field])
        head[field] = min(number, 256**width - 1).to_bytes(width, form.order)
    return [Segment(b"".join([head, data[start:file_end]]))], file_end


def _head(data: memoryview, form: _ChunkFormat) -> tuple[bytearray, int, bool]:
    """The bytes before the sound, the sound's offset (0 if none), and whether it is MPEG."""
    head, at, is_mpeg = bytearray(data[: form.first]), form.first, False
    while (start := at + form.name + form.width) <= len(data):
        if (name := bytes(data[at : at + 4])) in _SOUND:
            return head + data[at:start], start, is_mpeg
        is_mpeg = is_mpeg or (name == b"fmt " and data[start : start + 2] in _MPEG)
        end = start + max(0, _size(data, at, form))
        padding = (at - end) % form.align
        head += data[at:end].tobytes() + bytes(padding)
        # Some writers leave out the padding byte after a chunk of odd size.
        is_left_out = _is_chunk(data, end, form) and not _is_chunk(data, end + padding, form)
        at = end if is_left_out else end + padding
    return head, 0, is_mpeg


def _size(data: memoryview, at: int, form: _ChunkFormat) -> int:
    return int.from_bytes(data[at + form.name :][: form.width], form.order) - form.counted


def _is_chunk(data: memoryview, at: int, form: _ChunkFormat) -> bool:
    fits = at + form.name + form.width + _size(data, at, form) <= len(data)
    return bool(_NAME.match(data[at:])) and (fits or data[at : at + 4] in (*_SOUND, b"LIST"))
