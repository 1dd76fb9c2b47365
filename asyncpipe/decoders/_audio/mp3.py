"""Finds an MP3's frames among its tags and junk, and counts them.

libsndfile stops at the length that a Xing header states. Without one, it stops at a length that it
estimates from the sizes of the file and of the first frame. It also stops at junk.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from asyncpipe.decoders._audio.segment import Segment

_MPEG_1, _LAYER_3 = 3, 1  # Their codes in a frame's header.
_KILOBITS = {  # MPEG-1's bit rates, by whether it is layer III.
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    False: (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
}
_LOW_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe2-\xe5\xf2-\xf5\xfa-\xfd][^\xf0-\xff].)", re.S)  # Layer II or III.
_SYNC_OR_TAG = re.compile(_SYNC.pattern + rb"|ID3[\x02-\x04]\0|APETAGEX", re.S)
_ID3 = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.S)
_XING = re.compile(rb"(?:Xing|Info)\0\0\0([\0-\x0f])(.{8})", re.S)
_STEADY_BITS = 0xFFFF0CCF  # The header bits that stay the same from frame to frame.
_RUN = 3  # This many frames in a row are unlikely to be a chance match.
_FREE_SIZES = 21, 5762  # A frame's size range in free format, whose header has no bit rate.


class _Header(NamedTuple):
    size: int  # Without the padding byte. 0 in free format.
    padding: int
    samples: int
    kind: tuple[int, int, bool]  # The version and layer, the rate, and whether it is mono.


def segments(data: bytes) -> list[Segment]:
    """A new segment starts wherever the rate or channels change. Empty if it is not MPEG audio."""
    frames = _frames(data)
    # Any large file has a few bytes that look like frames.
    if 16 * sum(map(len, frames)) < len(data) and not starts_with_frame(data):
        return []
    stated = {n: counts for n, frame in enumerate(frames) if (counts := _stated(frame))}
    for start, end in pairwise([*stated, len(frames)]):
        _check_counts(frames[start:end], *stated[start])
    parts = groupby(enumerate(frames), lambda numbered: _parse(numbered[1][:4]).kind)
    return [_segment(dict(part), stated) for _, part in parts]


def starts_with_frame(data: bytes) -> bool:
    return _header(data[:4]) is not None


def id3_size(data: bytes, at: int) -> int:
    tag = _ID3.match(data, at)
    return 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(tag[1])) if tag else 0


def _check_counts(frames: list[bytes], count: int, size: int) -> None:
    """Raises if the file is cut, which makes both of a Xing header's counts too high. One count
    alone may be wrong: some writers include the header's own frame, or the bytes of their tags."""
    missing, lacking = count - (len(frames) - 1), size - sum(map(len, frames))
    is_cut = missing > 1 and (lacking > 0 or not size)
    if is_cut or (missing == 1 and lacking in _possible_sizes(frames[0])):
        raise EOFError(f"its Xing header counts {count:,} frames, and {missing:,} are missing")


def _segment(frames: dict[int, bytes], stated: dict[int, tuple[int, int]]) -> Segment:
    sound = [frame for n, frame in frames.items() if n not in stated]
    at, first = next(iter(frames.items()))
    has_one_xing = at in stated and len(sound) + 1 == len(frames) and first[36:40] != b"VBRI"
    if has_one_xing and stated[at][0] - len(sound) in (0, 1):
        # Keep the Xing frame, which tells the decoder how much added silence to trim.
        return Segment(b"".join(frames.values()), exact=False)
    if not sound:
        raise EOFError("it has a header and no sound")
    # Pad with zeros so that libsndfile's estimate is high enough. The read stops before them.
    padded = (len(sound) + 1) * max(map(len, sound))
    return Segment(b"".join(sound), len(sound) * _parse(sound[0][:4]).samples, padded)


def _possible_sizes(frame: bytes) -> set[int]:
    words = (frame[:2] + bytes([rate << 4 | frame[2] & 15, frame[3]]) for rate in range(1, 15))
    return {_parse(word).size + padding for word in words for padding in (0, 1)}


def _stated(frame: bytes) -> tuple[int, int] | None:
    """The frames and bytes that a Xing or VBRI header counts, or 0 for each that it doesn't."""
    if frame[36:40] == b"VBRI":
        return int.from_bytes(frame[50:54]), int.from_bytes(frame[46:50])
    if not (xing := _XING.search(frame, 13, 54)):
        return None
    has_frames, has_bytes = xing[1][0] & 1, xing[1][0] >> 1 & 1
    size = int.from_bytes(xing[2][4 * has_frames :][:4])
    return int.from_bytes(xing[2][:4]) * has_frames, size * has_bytes


def _frames(data: bytes) -> list[bytes]:
    start, run = _next_run(data, 0)
    if not run:  # A very short file, or one with junk after every frame.
        start, run = 0, _run(data, 0)
        if not run:
            return []
    frames = _isolated_frames(data, 0, start, run[0])
    counted = (_stated((frames or run)[0]) or (0, 0))[0] + 1
    while run:
        frames += run
        end = start + sum(map(len, run))
        start, run = _next_run(data, end)
        if len(frames) != counted or counted == 1:
            frames += _isolated_frames(data, end, start, frames[-1])
    rest = data[end : end + _FREE_SIZES[1]]
    is_begun = rest == b"\xff" or (rest[:2] == frames[-1][:2] and not _run(rest, 0, frames[-1]))
    if is_begun and (len(frames) != counted or counted == 1):
        raise EOFError("its last frame is not whole")
    return frames


def _next_run(data: bytes, at: int) -> tuple[int, list[bytes]]:
    # Quiet samples often look like free format, so it counts only in a file that starts in it.
    is_free = starts_with_frame(data) and not _parse(data[:4]).size
    for start in _syncs(data, at, len(data)):
        if (is_free or data[start + 2] >> 4) and len(run := _run(data, start)) >= _RUN:
            return start, run
    return len(data), []


def _isolated_frames(data: bytes, at: int, stop: int, like: bytes) -> list[bytes]:
    """Frames amid junk, too few for a run. They count only if their header resembles `like`'s."""
    frames = []
    for start in _syncs(data, at, stop):
        differences = int.from_bytes(data[start : start + 4]) ^ int.from_bytes(like[:4])
        if start >= at and not differences & _STEADY_BITS:
            for frame in _run(data, start, like):
                if (start := start + len(frame)) <= stop:
                    frames.append(frame)
                    at = start
    return frames


def _syncs(data: bytes, at: int, stop: int) -> Iterator[int]:
    """The offsets where a frame may start. Tags are skipped, since cover art can hold any bytes."""
    while found := _SYNC_OR_TAG.search(data, at, stop):
        at = found.start()
        if found[0] == b"APETAGEX":
            is_header = int.from_bytes(data[at + 20 : at + 24], "little") >> 29 & 1
            at += 32 + is_header * int.from_bytes(data[at + 12 : at + 16], "little")
        elif found[0] != b"\xff":
            at += id3_size(data, at) or 1
        else:
            yield at
            at += 1


def _run(data: bytes, at: int, like: bytes = b"") -> list[bytes]:
    """The whole frames of one kind that follow each other from here."""
    frames: list[bytes] = []
    if (first := _header(data[at : at + 4])) is None:
        return frames
    free = (
        0 if first.size else len(like) - _parse(like[:4]).padding if like else _free_size(data, at)
    )
    while (header := _header(data[at : at + 4])) and header.kind == first.kind:
        end = at + (header.size or free) + header.padding
        if not (header.size or free) or end > len(data):
            break
        frames.append(data[at:end])
        at = end
    return frames


def _free_size(data: bytes, at: int) -> int:
    """The distance to the next header that differs at most in its padding."""
    start, stop = (at + size for size in _FREE_SIZES)
    twins = (data[at : at + 2] + bytes([data[at + 2] & ~2 | padding]) for padding in (0, 2))
    offsets = [offset for twin in twins if (offset := data.find(twin, start, stop)) > 0]
    return min(offsets) - at - _parse(data[at : at + 4]).padding if offsets else 0


@lru_cache(1024)
def _header(word: bytes) -> _Header | None:
    return _parse(word) if _SYNC.match(word) and word[2] & 0x0C != 0x0C else None


@lru_cache(1024)
def _parse(word: bytes) -> _Header:
    version, is_layer_3 = word[1] >> 3 & 3, word[1] >> 1 & 3 == _LAYER_3
    rate = (44100, 48000, 32000)[word[2] >> 2 & 3] >> (2, 0, 1, 0)[version]
    kilobits = (_KILOBITS[is_layer_3] if version == _MPEG_1 else _LOW_KILOBITS)[word[2] >> 4]
    samples = 576 if is_layer_3 and version != _MPEG_1 else 1152
    kind = word[1] >> 1, rate, word[3] >= 0xC0
    return _Header(samples * 125 * kilobits // rate, word[2] >> 1 & 1, samples, kind)
