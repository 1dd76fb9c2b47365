"""Unpacks a local archive into a folder, and never anywhere else. Every call here blocks.

Links are made last, so no member can be written through one.
"""

import errno
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Self

from asyncpipe.errors import Error, FormatError
from asyncpipe.formats.codecs import plain_file, recognise
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe, identify
from asyncpipe.formats.tar.parser import BLOCK, NO_END_MARKER, is_header, not_a_tar
from asyncpipe.formats.zip import MAGICS, member_name, read_directory, read_member

_COPY_BYTES = 1 << 20
_MAX_TARGET_BYTES = 4096
_TAR_NAME = re.compile(
    r"\.(tar(\.(gz|gzip|bz2|xz|zstd?|lz|lz4|lzma|br|z))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE
)
_ARCHIVE_NAME = re.compile(r"\.(zip|7z|rar)$", re.IGNORECASE)
_COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
_OTHER_ARCHIVES = (b"Rar!\x1a\x07", b"7z\xbc\xaf\x27\x1c")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError)


def is_packed(path: str) -> bool:
    """Whether to extract it. Formats that are zips inside, such as .npz, are left as they are."""
    if _ARCHIVE_NAME.search(path) or _TAR_NAME.search(path) or _COMPRESSED_NAME.search(path):
        return True
    with open(path, "rb") as file:
        head = file.read(SIGNATURE_BYTES)
    if head.startswith(_OTHER_ARCHIVES) or recognise(head) is not None or is_header(head[:BLOCK]):
        return True
    # A file host's link often has no extension. If it gave an error page, extracting reports that.
    is_placeholder = identify(head)[0] in ("pointer", "html", "error")
    return not os.path.splitext(path)[1] and (head.startswith(MAGICS) or is_placeholder)


def is_whole(raw: IO[bytes], folder: str, is_cancelled: Callable[[], bool]) -> bool:
    """Whether the folder has a file for each of the archive's members."""
    try:
        return bool(os.listdir(folder)) and all(
            not is_cancelled() and any(os.path.lexists(f"{folder}/{name}") for name in names)
            for names in _member_names(raw)
        )
    except _DAMAGE:
        return False


def _member_names(raw: IO[bytes]) -> Iterator[tuple[str, ...]]:
    """For each member, the names that it may have on disk. A lone compressed file has none."""
    if raw.read(SIGNATURE_BYTES).startswith(MAGICS):
        with zipfile.ZipFile(raw) as members:
            for each in members.infolist():
                if not (name := member_name(each)).endswith("/"):
                    yield name, each.filename
    elif is_header(plain_file(raw).read(BLOCK)):
        plain = plain_file(raw)
        with tarfile.open(fileobj=plain, mode="r:" if plain is raw else "r|") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isfile() or member.islnk() or member.issym():
                    yield (member.name,)


class Extraction:
    def __init__(self, folder: str, end_marker: bool, is_cancelled: Callable[[], bool]) -> None:
        self._folder = os.path.realpath(folder)
        self._end_marker = end_marker
        self._is_cancelled = is_cancelled
        self._symlinks: dict[str, tuple[str, str]] = {}  # By path: the name and the target.

    def unpack(self, raw: IO[bytes], name: str) -> None:
        try:
            head = raw.read(SIGNATURE_BYTES)
            if head.startswith(MAGICS) or name.lower().endswith(".zip"):
                return self._zip(raw)
            if is_header(plain_head := plain_file(raw).read(BLOCK)) or _TAR_NAME.search(name):
                if any(plain_head) and not is_header(plain_head):
                    raise not_a_tar(plain_head)
                return self._tar(plain_file(raw))
            if recognise(head, name) is None:
                if what := describe(head, "zip", "tar"):
                    raise FormatError(f"It can't be extracted. It is {what}.")
                raise FormatError(f"It is no archive, and not compressed: it starts {head[:16]!r}.")
            return self._write(_COMPRESSED_NAME.sub("", name) or "file", _pieces(plain_file(raw)))
        except _DAMAGE as error:
            raise FormatError(f"It is damaged, cut short or no archive ({error}).") from error
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            clash = os.path.relpath(error.filename2 or error.filename, self._folder)
            raise FormatError(f"It holds two things that are called {clash!r}.") from error
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise FormatError(f"It is damaged ({error.strerror}).") from error

    def _zip(self, raw: IO[bytes]) -> None:
        for entry in read_directory(raw, allow_links=True):
            raw.seek(max(0, entry.start))  # A damaged directory may point before the start.
            pieces = read_member(raw, entry, _COPY_BYTES)
            if entry.is_link:
                # Asking for a second piece has the first one checked.
                target = b"".join(islice(pieces, 2))[:_MAX_TARGET_BYTES].partition(b"\0")[0]
                self._symlinks[self._path_for(entry.name)] = entry.name, os.fsdecode(target)
            else:
                self._write(entry.name, pieces)
        for path in self._make_symlinks():  # A broken link becomes a file, as with `zipfile`.
            os.unlink(path)
            Path(path).write_bytes(os.fsencode(self._symlinks[path][1]))

    def _tar(self, plain: IO[bytes]) -> None:
        header = _StrictHeader if self._end_marker else _HeaderOrEnd
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=header) as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # Or it keeps them all.
                if member.issym():
                    self._symlinks[self._path_for(member.name)] = member.name, member.linkname
                elif member.islnk():
                    self._copy(member)
                elif member.isdir():
                    os.makedirs(self._path_for(member.name.lstrip("/")), exist_ok=True)
                elif member.isfile() and (data := archive.extractfile(member)) is not None:
                    self._write(member.name, _pieces(data))
            while rest := archive.fileobj.read(_COPY_BYTES):  # Also reaches gzip's checksum.
                if rest.strip(b"\0"):
                    raise FormatError("There is data after the archive's end marker.")
        if broken := self._make_symlinks():
            name, target = self._symlinks[broken[0]]
            raise FormatError(f"The link {name!r} leads nowhere or outside, to {target!r}.")

    def _write(self, name: str, pieces: Iterable[bytes]) -> None:
        with open(self._path_for(name), "wb") as file:
            for piece in pieces:
                if self._is_cancelled():
                    raise Error("The extraction was cancelled.")
                file.write(piece)

    def _copy(self, link: tarfile.TarInfo) -> None:
        path, target = self._path_for(link.name), self._path_for(link.linkname)
        if target in self._symlinks:
            self._symlinks[path] = (link.name, self._symlinks[target][1])
        elif not os.path.isfile(target):
            raise FormatError(f"The link {link.name!r} is to a file that the archive lacks.")
        elif target != path:
            with open(target, "rb") as data:
                self._write(link.name, _pieces(data))

    def _make_symlinks(self) -> list[str]:
        """Returns the paths of the links that are dangling, or that lead outside the folder."""
        # Every member's folders exist by now, so a link in the way of one clashes with it.
        for path, (_, target) in self._symlinks.items():
            os.symlink(target or path, path)  # An empty target is invalid: make a loop.
        # Check after making them all, since a later link can change where an earlier one leads.
        return [path for path in self._symlinks if not self._leads_inside(path)]

    def _leads_inside(self, path: str) -> bool:
        try:
            real = os.path.realpath(path, strict=True)
        except OSError:
            return False
        return not os.path.isabs(os.readlink(path)) and f"{real}/".startswith(f"{self._folder}/")

    def _path_for(self, name: str) -> str:
        """Also makes the parent folders. No symlink exists yet, so none can redirect the path."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise FormatError(f"The member {name!r} would be written outside the folder.")
        os.makedirs(os.path.join(self._folder, *parts[:-1]), exist_ok=True)
        return os.path.join(self._folder, *parts)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _COPY_BYTES), b"")


class _StrictHeader(tarfile.TarInfo):
    """Raises at a damaged or missing header, which `tarfile` would take for the archive's end."""

    end_marker = True

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError" or (kind == "EmptyHeaderError" and not cls.end_marker):
                raise
            if kind == "EmptyHeaderError" and 0 < archive.offset == archive.fileobj.tell():
                cut = f"The archive is cut short: it stops at byte {archive.offset}."
                raise FormatError(f"{cut} {NO_END_MARKER}") from None
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error


class _HeaderOrEnd(_StrictHeader):
    end_marker = False
