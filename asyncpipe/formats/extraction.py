"""Unpacks a local archive into a folder, and never anywhere else. Every call here blocks.

Links are made last, so no member can be written through one.
"""

import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Self

from asyncpipe.errors import Error, FormatError
from asyncpipe.formats.compression import is_compressed, plain_file
from asyncpipe.formats.tar import BLOCK, is_header

_COPY_BYTES = 1 << 20
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_NAME = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


def is_packed(path: str) -> bool:
    """Whether there is anything to extract. Formats that are zips inside, such as .npz, are not."""
    if path.lower().endswith(".zip") or _TAR_NAME.search(path) or _COMPRESSED_NAME.search(path):
        return True
    with open(path, "rb") as file:
        head = file.read(BLOCK)
    nameless_zip = head.startswith(_ZIP_MAGIC) and not os.path.splitext(path)[1]
    return nameless_zip or is_compressed(head) or is_header(head)


class Extraction:
    def __init__(self, folder: str, given_up: Callable[[], bool]) -> None:
        self._folder = os.path.realpath(folder)
        self._given_up = given_up

    def unpack(self, path: str) -> None:
        name = os.path.basename(path)
        try:
            with open(path, "rb") as raw:
                head = raw.read(BLOCK)
                if head.startswith(_ZIP_MAGIC) or name.lower().endswith(".zip"):
                    return self._zip(raw)
                is_tar = is_header(plain_file(raw).read(BLOCK))
                if is_tar or _TAR_NAME.search(name):
                    return self._tar(plain_file(raw))
                if not is_compressed(head):
                    raise FormatError(f"It is not compressed: it starts {head[:16]!r}.")
                return self._write(_COMPRESSED_NAME.sub("", name) or "file", plain_file(raw))
        except _DAMAGE as error:
            raise FormatError(f"It is damaged, cut short or no archive ({error}).") from error
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            clash = os.path.relpath(error.filename2 or error.filename, self._folder)
            raise FormatError(f"It holds two things that are called {clash!r}.") from error

    def _zip(self, raw: IO[bytes]) -> None:
        with zipfile.ZipFile(raw) as archive:
            for member in archive.infolist():
                if member.is_dir():
                    continue
                try:
                    data = archive.open(member)
                except RuntimeError as error:  # Encrypted, or compressed in an unknown way.
                    raise FormatError(f"The member {member.filename!r}: {error}.") from error
                with data:
                    self._write(member.filename, data)

    def _tar(self, plain: IO[bytes]) -> None:
        links = []
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=_StrictHeader) as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                if member.issym() or member.islnk():
                    links.append(member)
                elif member.isfile() and (data := archive.extractfile(member)) is not None:
                    self._write(member.name, data)
            while rest := archive.fileobj.read(_COPY_BYTES):  # Also reaches gzip's checksum.
                if rest.strip(b"\0"):
                    raise FormatError("There is data after the archive's end marker.")
        self._link(links)

    def _write(self, name: str, data: IO[bytes]) -> None:
        with open(self._place(name), "wb") as file:
            while chunk := data.read(_COPY_BYTES):
                if self._given_up():
                    raise Error("The extraction was cancelled.")
                file.write(chunk)

    def _link(self, links: list[tarfile.TarInfo]) -> None:
        for link in sorted(links, key=tarfile.TarInfo.issym):
            path = self._place(link.name)
            if link.issym():
                os.symlink(link.linkname, path)
            elif not os.path.isfile(target := self._place(link.linkname)):
                raise FormatError(f"The link {link.name!r} is to a file that the archive lacks.")
            elif target != path:
                shutil.copyfile(target, path)
        # Only now, since a later link can change where an earlier one leads.
        for link in filter(tarfile.TarInfo.issym, links):
            path = os.path.realpath(self._place(link.name))
            if os.path.isabs(link.linkname) or not self._holds(path):
                raise FormatError(f"The link {link.name!r} leads outside, to {link.linkname!r}.")
            if not os.path.exists(path):
                raise FormatError(f"The link {link.name!r} is to a file that the archive lacks.")

    def _place(self, name: str) -> str:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        path = os.path.join(self._folder, *parts)
        inside = parts and self._holds(os.path.realpath(os.path.dirname(path)))
        if name.startswith("/") or ".." in parts or not inside:
            raise FormatError(f"The member {name!r} would be written outside the folder.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def _holds(self, real_path: str) -> bool:
        return (real_path + "/").startswith(self._folder + "/")


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error
