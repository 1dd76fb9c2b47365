"""A tar parser that is fed chunks of any size.

`tarfile` needs a blocking file, takes a damaged header for the end, and is several times slower.
"""

import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from asyncpipe.errors import FormatError
from asyncpipe.formats.records import too_large
from asyncpipe.formats.signatures import describe

BLOCK = 512
_ZERO_BLOCK = bytes(BLOCK)
_FILES = b"0\x007"
_LINKS = b"12"
_HARD_LINK = ord("1")
_IGNORED = b"3456DVg"  # Devices, folders, pipes, labels and global headers.
_EXTENSIONS = b"xXLK"
_GNU_KEYS = {ord("L"): b"path", ord("K"): b"linkpath"}
_ADLER_PRIME = 65521
_MAX_JOINED_BYTES = 4 << 20
_MAX_EXTENSION_BYTES = 1 << 20
NO_END_MARKER = (
    "No member is cut, but the end marker is missing. If you know that it is whole, as some tools "
    "write no marker, pass end_marker=False."
)


@dataclass(slots=True)
class TarEntry:
    name: str
    data: bytes | None  # None if it is not wanted, is a link, or has a `problem`.
    start: int  # The offset of its first header. Parsing can resume from here.
    end: int
    problem: str | None = None
    target: str | None = None  # For a hard link, the name of the member that it points to.
    data_start: int = 0  # This and `size` are set only if `data` is None.
    size: int = 0


class TarParser:
    """Reads ustar, GNU and pax archives, from an entry's `start` on.

    A member that is over `limit`, or that `wants` rejects, is yielded without its data, which is
    skipped and never buffered. Without `keeps_data`, so is every member.
    """

    def __init__(
        self, offset: int, limit: int, wants: Callable[[str], bool] | None, keeps_data: bool = True
    ) -> None:
        self._keeps_data = keeps_data
        self._offset = offset  # Where the next chunk starts.
        self._limit = limit
        self.wants = wants
        self._start = offset
        self._kind: int | None = None  # Set while a member's data is being read.
        self._name = self._target = ""
        self._needed = BLOCK
        self._parts: list[memoryview] = []  # The pieces of a header or member that spans chunks.
        self._large: io.BytesIO | None = None  # Used instead when one join would block the loop.
        self._to_skip = 0
        self._extended: dict[bytes, bytes] = {}  # pax or GNU values for the next member.
        self._zero_blocks = 0

    def feed(self, chunk: bytes) -> Iterator[TarEntry]:
        """Copies each member's bytes once, however many chunks it spans."""
        at = self._to_skip
        while at + self._needed <= len(chunk):
            end = at + self._needed
            spans = self._parts or self._large
            piece = self._joined(memoryview(chunk)[at:end]) if spans else chunk[at:end]
            at, self._needed = end, BLOCK
            if self._kind is not None:
                at += -len(piece) % BLOCK
                kind, self._kind = self._kind, None
                if kind in _GNU_KEYS:
                    self._extended[_GNU_KEYS[kind]] = _string(piece)
                elif kind in _EXTENSIONS:
                    self._extended |= _pax(piece, self._start)
                else:
                    yield self._entry(piece, self._offset + at)
            elif piece == _ZERO_BLOCK:
                self._zero_blocks += 1
            else:
                size, kind = self._checked_size(piece, self._offset + at - BLOCK), piece[156]
                if kind not in _EXTENSIONS:
                    kind = self._read_name(piece)
                    wanted = kind not in _IGNORED and (self.wants is None or self.wants(self._name))
                    is_plain = kind in _FILES and size <= self._limit
                    if not (wanted and is_plain and self._keeps_data):
                        data_start, at = self._offset + at, at + size + -size % BLOCK
                        problem = self._problem(kind) if wanted and not is_plain else None
                        entry = self._entry(None, self._offset + at, problem)
                        entry.data_start, entry.size = data_start, size
                        if kind == _HARD_LINK:
                            entry.target = self._target
                        if kind not in _IGNORED:
                            yield entry
                        continue
                    if (end := at + size) <= len(chunk):  # As for most small members.
                        data, at = chunk[at:end], end + -size % BLOCK
                        yield self._entry(data, self._offset + at)
                        continue
                self._kind, self._needed = kind, size
        if at < len(chunk):
            self._buffer_part(memoryview(chunk)[at:])
        self._to_skip = max(0, at - len(chunk))
        self._offset += len(chunk)

    def skip(self, most: int) -> int:
        """Returns how many of the next bytes are of no use, and takes it that they won't be fed."""
        count = min(most, self._to_skip)
        self._offset, self._to_skip = self._offset + count, self._to_skip - count
        return count

    @property
    def is_within_a_member(self) -> bool:
        return self._kind is not None or bool(self._extended or self._parts)

    def close(self, end_marker: bool) -> None:
        if self._offset < BLOCK:
            raise not_a_tar(b"".join(self._parts))
        if self._zero_blocks >= 2:
            return
        cut = f"The archive is cut short: it stops at byte {self._offset}."
        if self._kind is not None or self._to_skip or self._extended or any(map(any, self._parts)):
            raise FormatError(cut)
        if end_marker:
            raise FormatError(f"{cut} {NO_END_MARKER}")

    def _checked_size(self, header: bytes, offset: int) -> int:
        if self._zero_blocks:
            raise FormatError(
                f"There is data at byte {offset}, after the archive's end marker. It is damaged, "
                "or several archives were joined with cat; `tar --concatenate` joins them properly."
            )
        try:
            if not _checksum_matches(header):
                raise ValueError
            kind = header[156]
            size = _number(header[124:136])
            if kind in _EXTENSIONS:
                if size > _MAX_EXTENSION_BYTES:
                    raise ValueError
            elif b"size" in self._extended:
                size = int(self._extended[b"size"])
            if size < 0:
                raise ValueError
        except ValueError:
            if offset == 0:
                raise not_a_tar(header) from None
            raise FormatError(f"The tar header at byte {offset} is damaged.") from None
        return 0 if kind in b"12345" else size

    def _buffer_part(self, part: memoryview) -> None:
        if not self._parts and self._large is None and self._needed > _MAX_JOINED_BYTES:
            self._large = io.BytesIO()
        (self._parts.append if self._large is None else self._large.write)(part)
        self._needed -= len(part)

    def _joined(self, last: memoryview) -> bytes:
        parts, large, self._parts, self._large = self._parts, self._large, [], None
        if large is None:
            return b"".join([*parts, last])
        large.write(last)
        return large.getvalue()

    def _read_name(self, header: bytes) -> int:
        """Returns the member's kind, which its name or its extended header may change."""
        kind, name = header[156], header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = _string(header[345:500]) + b"/" + name
        if kind in _LINKS:
            target = self._extended.get(b"linkpath") or _string(header[157:257])
            self._target = target.decode(errors="surrogateescape")
        if extended := self._extended:
            self._extended = {}
            name = extended.get(b"path", name)
            if any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = ord("S")
        self._name = name.decode(errors="surrogateescape")
        if name[-1:] == b"/":
            return ord("5")
        if kind not in _FILES and kind not in _LINKS and kind not in _IGNORED:
            raise FormatError(
                f"The member {self._name!r} at byte {self._start} is sparse or of an unknown type "
                f"({chr(kind)!r}). Pack the archive again without --sparse."
            )
        return kind

    def _problem(self, kind: int) -> str | None:
        if kind == _HARD_LINK:
            return None
        member = f"The member {self._name!r} at byte {self._start}"
        if kind in _FILES:
            return too_large(member, self._limit)
        return (
            f"{member} is a link, a symbolic one to {self._target!r}. Use download(extract=True), "
            "which follows it, or pack the archive again with `tar --dereference`."
        )

    def _entry(self, data: bytes | None, end: int, problem: str | None = None) -> TarEntry:
        start, self._start = self._start, end
        return TarEntry(self._name, data, start, end, problem)


def not_a_tar(head: bytes) -> FormatError:
    found = f"it has only {len(head)} bytes" if len(head) < BLOCK else f"it starts {head[:16]!r}"
    cause = " For a zip, use read_archive()." * head.startswith(b"PK")
    if what := describe(head, "tar", "zip"):
        cause = f" It is {what}."
    return FormatError(f"It is not a tar archive: {found}.{cause}")


def is_header(block: bytes) -> bool:
    try:
        return len(block) == BLOCK and _checksum_matches(block)
    except ValueError:
        return False


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for 8 GiB and up.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _checksum_matches(header: bytes) -> bool:
    # Adler-32's low half is the sum of the bytes, modulo a prime, and far quicker than sum().
    field = header[148:156]
    total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(field) & 0xFFFF) + 8 * ord(" ")
    excess = total - _number(field)
    if excess % _ADLER_PRIME:  # Some old writers summed signed bytes.
        excess -= 256 * sum(byte > 127 for byte in header)
    return not excess % _ADLER_PRIME


def _pax(data: bytes, offset: int) -> dict[bytes, bytes]:
    """Records of the form "<length> <key>=<value>\\n"."""
    records = {}
    at = 0
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise FormatError(f"The pax header at byte {offset} is damaged.")
        records[key] = value[:-1]
        at = end
    return records
