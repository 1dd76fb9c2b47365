"""WAV and its kin, whose header states a length. libsndfile takes a cut one for a shorter one, and
refuses or empties some whose writer could not go back to fill the length in."""

import math
import re
from typing import Literal, NamedTuple

from asyncpipe.decoders._audio import mp3
from asyncpipe.decoders._audio.segment import Stream


class _Layout(NamedTuple):
    first: int  # Where the first chunk is.
    name: int  # The width of a chunk's name,
    width: int  # and of its size.
    order: Literal["little", "big"]
    align: int
    counted: int = 0  # How much of its own header a chunk's size includes.


_WAV, _AIFF = _Layout(12, 4, 4, "little", 2), _Layout(12, 4, 4, "big", 2)
LAYOUTS = {
    **dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _WAV),
    **dict.fromkeys([b"RIFX", b"FORM"], _AIFF),
    b"riff": _Layout(40, 16, 8, "little", 8, 24),
    b"caff": _Layout(8, 4, 8, "big", 1),
}
_OPEN_ENDED = {4: 2_000_000_000, 8: 1 << 62}  # A writer to a pipe states a size this large, or 0.
_EMPTY_SIZES = {b"FORM": 8, b"caff": 4}  # Their sound starts with so many bytes of fields.
_MOST_JUNK = 1024  # Inside a file, after its sound.
_SOUND = (b"data", b"SSND", b"BODY")
_MPEG = (b"\x50\0", b"\x55\0")  # As a WAV's format.
_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_SPHERE = re.compile(rb"(sample_count|channel_count|sample_n_bytes) -i (\d+)")


def chunked(data: bytes) -> list[Stream]:
    """One for each of the files that were joined."""
    streams: list[Stream] = []
    rest = memoryview(data)
    while rest[:4] == data[:4] and rest[8:12] == data[8:12]:
        found, end = _first_file(rest, LAYOUTS[data[:4]])
        streams += found
        rest = rest[end:]
    return streams


def au(data: bytes) -> list[Stream]:
    order: Literal["little", "big"] = "big" if data[:4] == b".snd" else "little"
    start, size = int.from_bytes(data[4:8], order), int.from_bytes(data[8:12], order)
    if not 0 < size < _OPEN_ENDED[4]:
        return [Stream(data[:8] + b"\xff" * 4 + data[12:])]
    if start + size > len(data):
        raise _short(start + size)
    return [Stream(data)]


def sphere(data: bytes) -> list[Stream]:
    size = math.prod(map(int, dict(_SPHERE.findall(data[:1024])).values()))
    if len(data) < 1024 + size and b"shorten" not in data[:1024]:
        raise _short(1024 + size)
    return [Stream(data)]


def _short(stated: int) -> EOFError:
    return EOFError(f"its header says that the sound ends at byte {stated}")


def _first_file(data: memoryview, form: _Layout) -> tuple[list[Stream], int]:
    """Its sound, with true sizes, and where it ends."""
    head, start, is_mpeg = _head(data, form)
    if not start:
        raise EOFError("it has a header and no sound")
    # Where the sizes of the file and of the sound are. A CAF has none for the file.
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
        # A cut leaves both sizes too large, and in step. Some writers state the file's for both.
        if file_end - len(data) not in (0, 8) or end <= file_end:
            raise _short(end)
        end = len(data)
    elif not any(_is_chunk(data, at, form) for at in (end, end + -size % form.align)):
        # The header is from before the first sample, or this one number from before the last.
        is_stale = file_end == len(data) > end + _MOST_JUNK and any(data[end : end + _MOST_JUNK])
        if is_stale or size <= _EMPTY_SIZES.get(magic, 0):
            end = file_end = len(data)
    if not end <= file_end <= len(data):
        file_end = end if data[end : end + 4] == data[:4] else len(data)
    if is_mpeg:
        return mp3.streams(bytes(data[start:end])), file_end
    sizes = [(inner, end - start + form.counted), (outer, len(head) + file_end - start - slack)]
    for place, number in sizes[: 1 if magic == b"caff" else 2]:
        width = len(head[place])
        head[place] = min(number, 256**width - 1).to_bytes(width, form.order)
    return [Stream(b"".join([head, data[start:file_end]]))], file_end


def _head(data: memoryview, form: _Layout) -> tuple[bytearray, int, bool]:
    """All before the sound, where that starts or 0, and whether it is MPEG."""
    head, at, is_mpeg = bytearray(data[: form.first]), form.first, False
    while (start := at + form.name + form.width) <= len(data):
        if (name := bytes(data[at : at + 4])) in _SOUND:
            return head + data[at:start], start, is_mpeg
        is_mpeg = is_mpeg or (name == b"fmt " and data[start : start + 2] in _MPEG)
        end = start + max(0, _size(data, at, form))
        padding = (at - end) % form.align
        head += data[at:end].tobytes() + bytes(padding)
        # Some writers leave out the byte that evens an odd size.
        is_left_out = _is_chunk(data, end, form) and not _is_chunk(data, end + padding, form)
        at = end if is_left_out else end + padding
    return head, 0, is_mpeg


def _size(data: memoryview, at: int, form: _Layout) -> int:
    return int.from_bytes(data[at + form.name :][: form.width], form.order) - form.counted


def _is_chunk(data: memoryview, at: int, form: _Layout) -> bool:
    fits = at + form.name + form.width + _size(data, at, form) <= len(data)
    return bool(_NAME.match(data[at:])) and (fits or data[at : at + 4] in (*_SOUND, b"LIST"))
