"""Reads a zip's members from byte ranges of it. `zipfile` reads only the directory.

`zipfile`'s member reader decompresses bzip2 and LZMA with no limit on memory, lacks zstd before
Python 3.14, and is several times slower on small members.
"""

import io
import lzma
import stat
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from asyncpipe.errors import FormatError
from asyncpipe.formats import codecs
from asyncpipe.formats.records import BadRecord, too_large
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_HEADER_BYTES = _LOCAL_HEADER.size + (128 << 10)  # With the longest name and extra field.
_STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD = 0, 8, 12, 14, 93
_METHODS = (_STORED, _DEFLATE, _BZIP2, _LZMA, _ZSTD)
_ENCRYPTED, UTF8_NAME = 0x1, 0x800
_UNICODE_PATH = 0x7075
_SPAN_BYTES = 4 << 20
_QUICK_BYTES = 32 << 10
_GAP_BYTES = 32 << 10  # Fetching this many unwanted bytes is cheaper than another request.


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
    is_link: bool
    problem: str | None  # Why it can't be read, as far as the directory tells.


def has_footer(tail: bytes) -> bool:
    return tail[-22:-18] == MAGICS[1]


def read_directory(
    file: IO[bytes],
    wants: Callable[[str], bool] | None = None,
    limit: int = 1 << 64,
    allow_links: bool = False,
) -> list[ZipEntry]:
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
    _check_directory(file, archive)
    starts = sorted([*(member.header_offset for member in members), directory_at])
    entries = []
    for number, member in enumerate(members):
        name, start = member_name(member), member.header_offset
        if name.endswith("/") or (wants is not None and not wants(name)):
            continue
        # It ends before the next member, so that overlapping ones can't multiply the data.
        end = starts[min(len(starts) - 1, bisect_right(starts, start))]
        end = min(end, start + _MAX_HEADER_BYTES + member.compress_size)
        is_link = stat.S_ISLNK(member.external_attr >> 16)
        problem = _problem(member, name, limit, is_link and not allow_links)
        about = member.compress_type, member.compress_size, member.file_size, member.CRC
        stored = _stored_name(member)
        entries.append(ZipEntry(name, stored, number, start, end, *about, is_link, problem))
    return entries


def spans(entries: list[ZipEntry]) -> list[list[ZipEntry]]:
    """Groups nearby members so that one request fetches each group. A member with a `problem` is
    a group by itself, which the caller need not fetch."""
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
    """Whether to unpack it on the event loop: in a thread, waiting for the GIL would cost more."""
    return all(e.size <= _QUICK_BYTES and e.method in (_STORED, _DEFLATE) for e in span)


def unpack(span: list[ZipEntry], data: bytes) -> Iterator[bytes | BadRecord]:
    """Each member's content. `data` is the zip's bytes from the span's start to its end."""
    file = io.BytesIO(data)
    for entry in span:
        file.seek(entry.start - span[0].start)
        try:
            yield b"".join(read_member(file, entry, max(entry.packed, entry.size) + 1))
        except FormatError as error:
            yield BadRecord(error.args[0])


def read_member(file: IO[bytes], entry: ZipEntry, piece_bytes: int) -> Iterator[bytes]:
    """A member's content in pieces, checked after the last. `file` must be at `entry.start`."""
    if entry.problem is not None:
        raise FormatError(entry.problem)
    try:
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        name = file.read(name_length + extra_length)[:name_length]
        room = entry.end - entry.start - _LOCAL_HEADER.size - name_length - extra_length
        left = range(min(entry.packed, room), 0, -piece_bytes)
        chunks = (file.read(min(count, piece_bytes)) for count in left)
        size = crc = 0
        for piece in chunks if entry.method == _STORED else _decompress(entry, chunks, piece_bytes):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
            if size > entry.size:
                break
            yield piece
        if (magic, name, size, crc) != (MAGICS[0], entry.stored_name, entry.size, entry.crc):
            raise FormatError("its name, size or checksum is wrong")
    except (struct.error, zlib.error, lzma.LZMAError, FormatError) as error:
        raise FormatError(
            f"The member {entry.name!r} at byte {entry.start} is damaged ({error})."
        ) from None


def _decompress(entry: ZipEntry, chunks: Iterator[bytes], piece_bytes: int) -> Iterator[bytes]:
    decompressor: Any
    if entry.method == _DEFLATE:
        decompressor, left = zlib.decompressobj(-15), entry.size + 1  # One more shows a wrong size.
    elif entry.method == _LZMA:
        # Read as a .lzma file of unknown length. It may have no end marker, so stop at its size.
        decompressor, left = lzma.LZMADecompressor(lzma.FORMAT_ALONE), entry.size
        first = next(chunks, b"")
        chunks = chain([first[4:9] + b"\xff" * 8 + first[9:]], chunks)
    else:
        codec = codecs.BZ2 if entry.method == _BZIP2 else codecs.ZSTD
        yield from codecs.decompress(codec, chunks, piece_bytes)
        return
    for data in chunks:
        while left and not decompressor.eof:
            if not (piece := decompressor.decompress(data, min(left, piece_bytes))):
                break
            yield piece
            left, data = left - len(piece), getattr(decompressor, "unconsumed_tail", b"")


def _problem(member: zipfile.ZipInfo, name: str, limit: int, is_link: bool) -> str | None:
    if member.file_size > limit or member.compress_size > limit:
        fault = too_large("", limit)
    elif member.flag_bits & _ENCRYPTED:
        fault = " is encrypted. Unpack it with its password first."
    elif is_link:
        fault = " is a link. Pack the archive again without --symlinks."
    elif member.compress_type not in _METHODS:
        fault = f" uses compression method {member.compress_type}. Pack it with deflate."
    else:
        return None
    return f"The member {name!r} at byte {member.header_offset}{fault}"


def _check_directory(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """Catches two faults that `zipfile` misses. It silently drops the entries after a damaged
    length, and in a cut zip of zips it reads the directory of an inner zip."""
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
    if not member.flag_bits & UTF8_NAME and (member.extra or not name.isascii()):
        stored = _stored_name(member)
        with suppress(UnicodeError):  # macOS and others write UTF-8 without saying so.
            name = (_unicode_path(member.extra, stored) or stored).decode()
    name = name.partition("\0")[0]
    return name.replace("\\", "/") if member.create_system == 0 else name


def _stored_name(member: zipfile.ZipInfo) -> bytes:
    name = member.orig_filename  # ASCII is the same in both, and UTF-8 is far quicker.
    return name.encode("utf-8" if member.flag_bits & UTF8_NAME or name.isascii() else "cp437")


def _unicode_path(extra: bytes, stored: bytes) -> bytes | None:
    """The UTF-8 name in Info-ZIP's Unicode Path field. It is stale if its CRC is not `stored`'s."""
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        field, at = extra[at + 4 : at + 4 + size], at + 4 + size
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
            return field[5:]
    return None
