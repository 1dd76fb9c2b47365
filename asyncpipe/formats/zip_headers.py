"""Makes a zip member's directory entry from its own header, so that one read is enough for it.

Writers leave some of the facts out of a header, or put them after the data. So each reading of it
is tried against a checksum of what the directory says.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from zipfile import ZipInfo

from asyncpipe.formats.zip import UTF8_NAME, ZipEntry, member_name

_HEADER = struct.Struct("<6xHH4xIIIHH")
_ZIP64_FIELD = b"\x01\x00\x10\x00"
_DESCRIPTORS = struct.Struct("<III"), struct.Struct("<IQQ")


def tag_of(entry: ZipEntry) -> int:
    facts = entry.name, entry.stored_name, entry.method, entry.packed, entry.size, entry.crc
    return zlib.crc32(ascii((facts, entry.end - entry.start)).encode())


def entry_from_header(data: bytes, start: int, tag: int) -> ZipEntry | None:
    """`data` is the member's whole span. None if only the directory can tell."""
    with suppress(struct.error, UnicodeError):
        flags, method, crc, packed, size, name_length, extra_length = _HEADER.unpack_from(data)
        extra_start = _HEADER.size + name_length
        stored, extra = (
            data[_HEADER.size : extra_start],
            data[extra_start : extra_start + extra_length],
        )
        for name in _names(stored, flags, extra):
            for crc_now, *sizes in _sizes(data, extra, crc, packed, size):
                span = start, start + len(data)
                entry = ZipEntry(
                    name, stored, 0, *span, method, sizes[0], sizes[1], crc_now, False, None
                )
                if tag_of(entry) == tag:
                    return entry
    return None


def _names(stored: bytes, flags: int, extra: bytes) -> Iterator[str]:
    """Only the directory says whether Windows wrote it, with backslashes between folders."""
    info = ZipInfo(stored.decode("utf-8" if flags & UTF8_NAME else "cp437"))
    info.flag_bits, info.extra = flags, extra
    for info.create_system in (3, 0):
        yield member_name(info)


def _sizes(
    data: bytes, extra: bytes, crc: int, packed: int, size: int
) -> Iterator[tuple[int, ...]]:
    yield crc, packed, size
    for descriptor in _DESCRIPTORS:
        yield descriptor.unpack(data[-descriptor.size :])
    if (at := extra.find(_ZIP64_FIELD)) >= 0:
        yield crc, *reversed(struct.unpack_from("<QQ", extra, at + len(_ZIP64_FIELD)))
