"""Walks audio containers. libsndfile takes a cut file for a shorter one, stops at the end of the
first of several Ogg streams, and stops an MP3 at a length that may be only its own guess."""

import re
from itertools import pairwise

from asyncpipe.errors import FormatError

_OPEN_ENDED = 0x7FFF0000  # A writer to a pipe can't know the length, and states one this large.
_OGG_HEADER = 27
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = 2, 4
_SPHERE = re.compile(rb"(sample_count|channel_count|sample_n_bytes) -i (\d+)")
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


def whole_streams(data: bytes) -> list[bytes]:
    """What libsndfile must decode, one after another, to give all of the sound."""
    if data[:4] == b"OggS":
        return _ogg(data)
    if data[:4] in (b"RIFF", b"RF64", b"FORM"):
        return [_chunked(data)]
    if data[:7] == b"NIST_1A":
        _check_sphere(data)
    return [_mp3(data)]


def cut(data: bytes) -> FormatError:
    return FormatError(f"The audio is cut short at byte {len(data)}.")


def _chunked(data: bytes) -> bytes:
    at, is_aiff = 12, data[:4] == b"FORM"
    while at + 8 <= len(data):
        kind, start = data[at : at + 4], at + 8
        size = int.from_bytes(data[at + 4 : start], "big" if is_aiff else "little")
        if kind in (b"data", b"SSND"):
            is_long = data[:4] == b"RF64"
            size = int.from_bytes(data[28:36], "little") if is_long else size
            if start + size > len(data) and (is_long or size < _OPEN_ENDED):
                raise cut(data)
            if not size and not is_aiff and int.from_bytes(data[4:8], "little") <= at:
                # Its writer never came back to fill in the sizes.
                return data[:4] + b"\xff" * 4 + data[8 : at + 4] + b"\xff" * 4 + data[start:]
            break
        at = start + size + size % 2
    return data


def _check_sphere(data: bytes) -> None:
    size = 1
    for number in dict(_SPHERE.findall(data[:1024])).values():
        size *= int(number)
    if len(data) < 1024 + size and b"shorten" not in data[:1024]:
        raise cut(data)


def _ogg(data: bytes) -> list[bytes]:
    at, flags, starts = 0, _OGG_LAST_PAGE, []
    while data[at : at + 4] == b"OggS" and at + _OGG_HEADER <= len(data):
        if flags & _OGG_LAST_PAGE and data[at + 5] & _OGG_FIRST_PAGE:
            starts.append(at)
        flags, table = data[at + 5], at + _OGG_HEADER
        at = table + data[table - 1] + sum(data[table : table + data[table - 1]])
    if not starts or at > len(data) or data[at : at + 1] == b"O" or not flags & _OGG_LAST_PAGE:
        raise cut(data)
    return [data[start:end] for start, end in pairwise([*starts, at])]


def _mp3(data: bytes) -> bytes:
    """With a Xing header that states the true number of frames. Other formats pass unchanged."""
    frames: list[bytes] = []
    at, stated = 0, []
    while True:
        if data[at : at + 3] == b"ID3":
            at += 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(data[at + 6 : at + 10]))
        elif frames and data[at : at + 3] == b"TAG":
            at += 128
        elif size := _frame_size(data[at : at + 4]):
            frame, at = data[at : at + size], at + size
            if len(frame) < size:
                raise cut(data)
            if tag := re.match(rb".{13,38}?(?:Xing|Info)\0\0\0.(....)", frame, re.DOTALL):
                stated.append(int.from_bytes(tag[1]))
            else:
                frames.append(frame)
        else:
            break
    # Where the walk lost its way, the decoder may know better.
    lost = len(data) - at > 4 and not data.startswith((b"APETAG", b"LYRICS"), at)
    if not frames or lost:
        return data
    if len(frames) + 1 < sum(stated):
        raise cut(data)
    if len(stated) == 1 and len(frames) <= stated[0] + 1:
        return data
    first = frames[0]
    header = bytes([0xFF, first[1] | 1, first[2] & 0x0C | 0x90, first[3]])
    side_information = ((17, 9), (32, 17))[first[1] >> 3 & 3 == 3][first[3] >> 6 == 3]
    xing = header + bytes(side_information) + b"Xing\0\0\0\1" + len(frames).to_bytes(4)
    return b"".join([xing.ljust(_frame_size(header), b"\0"), *frames])


def _frame_size(header: bytes) -> int:
    """0 unless it is the header of an MPEG layer III frame."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version = header[1] >> 3 & 3
    rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] >> (2, 99, 1, 0)[version]
    kilobits = _MP3_KILOBITS[version == 3][header[2] >> 4]
    if not rate or not kilobits:
        return 0
    return (144_000 if version == 3 else 72_000) * kilobits // rate + (header[2] >> 1 & 1)
