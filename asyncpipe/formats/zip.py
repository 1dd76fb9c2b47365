"""A zip's members, from ranges of it. `zipfile` reads the directory.

Its member reader is not used: it can't bound what bzip2 and LZMA give when a size is a lie.
"""

import lzma
import stat
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from asyncpipe.errors import FormatError
from asyncpipe.formats import codecs
from asyncpipe.formats.records import Bad, too_large
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD = 0, 8, 12, 14, 93
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_UNICODE_PATH = 0x7075
_SPAN_BYTES = 4 << 20
_QUICK_BYTES = 32 << 10
_GAP_BYTES = 32 << 10  # Fetching this much for nothing beats another request.


class ZipEntry(NamedTuple):
    name: str
    stored_name: bytes
    number: int
    start: int
    end: int
    method: int
    packed: int
    size: int
    crc: int
    problem: str | None


def ends_well(tail: bytes) -> bool:
    return tail[-22:-18] == MAGICS[1]


def read_directory(file: IO[bytes], wants: Callable[[str], bool], limit: int) -> list[ZipEntry]:
    try:
        with zipfile.ZipFile(file) as archive:
            members, directory_at = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, ValueError, OSError, RuntimeError, struct.error) as error:
        size = file.seek(0, 2)
        file.seek(0)
        if what := describe(file.read(SIGNATURE_BYTES), "zip", "tar"):
            raise FormatError(f"It is not a zip. It is {what}.") from None
        raise FormatError(
            f"It is not a zip, or is cut short or damaged: no directory ends at byte {size} "
            f"({error})."
        ) from error
    check_whole(file, archive)
    starts = sorted([*(member.header_offset for member in members), directory_at])
    entries = []
    for number, member in enumerate(members):
        name, start = member_name(member), member.header_offset
        if not name.endswith("/") and wants(name):
            end = starts[min(len(starts) - 1, bisect_right(starts, start))]
            end = min(end, start + _LOCAL_HEADER.size + (128 << 10) + member.compress_size)
            problem = _problem(member, f"The member {name!r} at byte {start}", limit)
            stored = _stored_name(member)
            sizes = member.compress_size, member.file_size, member.CRC
            entries.append(
                ZipEntry(name, stored, number, start, end, member.compress_type, *sizes, problem)
            )
    return entries


def spans(entries: list[ZipEntry]) -> list[list[ZipEntry]]:
    """Runs of members that one request fetches. One with a problem stands alone, unfetched."""
    runs: list[list[ZipEntry]] = []
    size = 0
    for entry in entries:
        size += max(entry.size, entry.end - entry.start)
        last = runs[-1][-1] if runs else None
        near = last is not None and 0 <= entry.start - last.end <= _GAP_BYTES
        if last and near and size <= _SPAN_BYTES and not (entry.problem or last.problem):
            runs[-1].append(entry)
        else:
            runs.append([entry])
            size = max(entry.size, entry.end - entry.start)
    return runs


def is_quick(span: list[ZipEntry]) -> bool:
    """Whether each member takes less time to unpack than a thread takes to get the GIL back."""
    return all(e.size <= _QUICK_BYTES and e.method in (_STORED, _DEFLATE) for e in span)


def unpack(span: list[ZipEntry], data: bytes) -> Iterator[bytes | Bad]:
    view, base = memoryview(data), span[0].start
    return (_unpack(entry, view[entry.start - base : entry.end - base]) for entry in span)


def _unpack(entry: ZipEntry, stored: memoryview) -> bytes | Bad:
    if entry.problem is not None:
        return Bad(entry.problem)
    try:
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(stored)
        packed = stored[_LOCAL_HEADER.size + name_length + extra_length :][: entry.packed]
        data = _decompress(entry, packed)
        name = bytes(stored[_LOCAL_HEADER.size :][:name_length])
        found = magic, name, len(data), zlib.crc32(data)
        if found == (MAGICS[0], entry.stored_name, entry.size, entry.crc):
            return data
        reason = "its name, size or checksum is wrong"
    except (struct.error, zlib.error, lzma.LZMAError, OSError, FormatError) as error:
        reason = str(error)
    return Bad(f"The member {entry.name!r} at byte {entry.start} is damaged ({reason}).")


def _decompress(entry: ZipEntry, packed: memoryview) -> bytes:
    decompressor: Any
    if entry.method == _STORED:
        return bytes(packed)
    if entry.method == _DEFLATE:
        decompressor = zlib.decompressobj(-15)
    elif entry.method == _LZMA:  # As a .lzma file of unknown length.
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE)
        decompressor.decompress(bytes(packed[4:9]) + b"\xff" * 8)
        return bytes(decompressor.decompress(packed[9:], entry.size))
    else:
        return codecs.inflate(bytes(packed), "", entry.size)
    return bytes(decompressor.decompress(packed, entry.size + 1))


def _problem(member: zipfile.ZipInfo, subject: str, limit: int) -> str | None:
    if max(member.file_size, member.compress_size) > limit:
        return too_large(subject, limit)
    if member.flag_bits & _ENCRYPTED:
        return f"{subject} is encrypted. Unpack it with its password first."
    if stat.S_ISLNK(member.external_attr >> 16):
        return f"{subject} is a link. Pack the archive again without --symlinks."
    if member.compress_type not in (_STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD):
        return f"{subject} uses compression method {member.compress_type}. Pack it with deflate."
    return None


def check_whole(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """`zipfile` passes over members after a damaged length. In a cut zip of zips, it finds the
    directory of an inner one."""
    members = archive.infolist()
    file.seek(max(0, (size := file.seek(0, 2)) - (64 << 10) - 22))
    tail = file.read()
    stated = int.from_bytes(tail[tail.rfind(MAGICS[1]) + 10 :][:2], "little")
    if stated not in (len(members) % 0x10000, 0xFFFF):
        raise FormatError(f"Its directory is damaged: it lists {len(members)} of {stated} members.")
    if min([archive.start_dir, *(member.header_offset for member in members)]) > 0:
        file.seek(0)
        if file.read(4) == MAGICS[0]:
            raise FormatError(f"It is cut short at byte {size}: its first member is not listed.")


def member_name(member: zipfile.ZipInfo) -> str:
    name = member.orig_filename
    if not member.flag_bits & _UTF8_NAME:
        stored = _stored_name(member)
        with suppress(UnicodeError):  # macOS and others write UTF-8 without saying so.
            name = (_unicode_path(member.extra, stored) or stored).decode()
    name = name.partition("\0")[0]
    return name.replace("\\", "/") if member.create_system == 0 else name


def _stored_name(member: zipfile.ZipInfo) -> bytes:
    return member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437")


def _unicode_path(extra: bytes, stored: bytes) -> bytes | None:
    """Info-ZIP's field for a name in a local code page. Its CRC shows if the name has changed."""
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        field, at = extra[at + 4 : at + 4 + size], at + 4 + size
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return field[5:]
    return None
