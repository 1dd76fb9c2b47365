"""Takes the sound out of an Ogg file. libsndfile stops after the first of a chain of streams, takes
a cut one for a shorter one, and can't read FLAC in it or sound beside video."""

import re
import zlib
from collections.abc import Iterator
from itertools import pairwise

from asyncpipe.decoders._audio import flac
from asyncpipe.decoders._audio.segment import Segment
from asyncpipe.errors import FormatError

_MAGIC, _HEADER = b"OggS\0", 27
_FIRST_PAGE, _LAST_PAGE = 2, 4
_FLAC = b"\x7fFLAC"
_CODECS = (b"\x01vorbis", b"OpusHead", _FLAC)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# Where each of a WAV's channels is in Vorbis and Opus, which have the centre second.
WAV_ORDERS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


def is_opus(data: bytes) -> bool:
    return data.startswith(_MAGIC) and _body(data[:512]).startswith(b"OpusHead")


def rises(probes: list[bytes]) -> bool:
    """Whether one stream's page numbers rise through these pieces of a file, from its start."""
    if not _body(probes[0]).startswith(_CODECS[:2]):
        return False
    serial = re.escape(probes[0][14:18])
    pages = re.compile(_MAGIC + rb"[\0-\7].{8}" + serial + rb"(.{4})", re.S)
    found = [pages.findall(probe) for probe in probes]
    numbers = [int.from_bytes(number, "little") for each in found for number in each]
    return bool(found[-1]) and all(a < b for a, b in pairwise(numbers))


def segments(data: bytes) -> list[Segment]:
    """The first audio track of each link. A chained Ogg is several files, or links, in a row."""
    links: list[list[bytes]] = []
    serial, was_first = None, False
    for page in _pages(data):
        if is_first := bool(page[5] & _FIRST_PAGE):
            serial = serial if was_first else None
            if serial is None and _body(page).startswith(_CODECS):
                serial = page[14:18]
                links.append([])
        if page[14:18] == serial:
            links[-1].append(page)
        was_first = is_first
    if not links:
        raise FormatError(
            "It is Ogg without Vorbis, Opus or FLAC in it, and asyncpipe does not support other "
            "codecs, such as Speex. Convert it to FLAC, or pass your own decoder."
        )
    return [segment for pages in links for segment in _link(pages)]


def _pages(data: bytes) -> Iterator[bytes]:
    end = 0
    while (at := data.find(_MAGIC, end)) >= 0:
        table = at + _HEADER
        segments = int.from_bytes(data[table - 1 : table])
        end = table + segments + sum(data[table : table + segments])
        if end > len(data) or _checksum(page := data[at:end]) != page[22:26]:
            raise EOFError(f"its page at byte {at} is not whole")
        yield page
    if not end or (
        0 < len(data) - end < 5 and _MAGIC.startswith(data[end:]) and not page[5] & _LAST_PAGE
    ):
        raise EOFError("its last page is not whole")


def _link(pages: list[bytes]) -> list[Segment]:
    # A recording that was stopped has no last-page flag, but ends with a whole packet of sound.
    last = pages[-1]
    is_open = last[26] and last[_HEADER + last[26] - 1] == 255
    if not last[5] & _LAST_PAGE and (is_open or not any(last[6:14])):
        raise EOFError("its last packet is missing or not whole")
    if _body(pages[0]).startswith(_FLAC):
        return flac.segments(b"".join(map(_body, pages))[9:])
    return [Segment(b"".join(_flagged(page, page is last) for page in pages))]


def _flagged(page: bytes, is_last: bool) -> bytes:
    if bool(page[5] & _LAST_PAGE) == is_last:
        return page
    page = page[:5] + bytes([page[5] ^ _LAST_PAGE]) + page[6:]
    return page[:22] + _checksum(page) + page[26:]


def _body(page: bytes) -> bytes:
    return page[_HEADER + page[26] :]


def _checksum(page: bytes) -> bytes:
    """Ogg's CRC-32. zlib computes it if each byte's bits are reversed and its inversions undone."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return (zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED)
