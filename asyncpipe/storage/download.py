"""A verified local copy of an object, made by whichever process gets there first.

A copy gets its name only when it is whole, so one that exists needs no request.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from asyncpipe.errors import StorageError
from asyncpipe.storage.backend import PART_BYTES
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.secrets import address
from asyncpipe.storage.shared_files import Exclusive, write_all
from asyncpipe.storage.urls import name_of, redact, split_chain

EXTRACTED = ".extracted"
_VERIFIED = "user.asyncpipe.verified.1"
_MAX_NAME_BYTES = 200


class Checksum(NamedTuple):
    algorithm: str
    digest: str

    @classmethod
    def parse(cls, text: object) -> "Checksum":
        if not isinstance(text, str):
            raise TypeError(f'A checksum is a string such as "sha256:9f86...", not {text!r}.')
        algorithm, _, digest = text.strip().lower().partition(":")
        known = algorithm in hashlib.algorithms_guaranteed and not algorithm.startswith("shake")
        length = 2 * _hasher(algorithm).digest_size if known else 0
        if not known or not re.fullmatch(f"[0-9a-f]{{{length}}}", digest):
            detail = f" with {length} hex digits" if known else ""
            raise ValueError(f'A checksum looks like "sha256:9f86..."{detail}, not {text!r}.')
        return cls(algorithm, digest)

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.digest}"


def path_for(folder: str, file: File) -> str:
    """`folder/<the remote folder>-<hash>/<name>`, so that like names from two places don't meet."""
    link = split_chain(file.url)[1]
    shown = redact(link).partition("?versionId=")[0]
    remote_folder, _, written = shown.rpartition("/")
    name = os.fsdecode(os.fsencode(re.sub(r"[/\0]", "_", name_of(file.url)))[-_MAX_NAME_BYTES:])
    url = file.url
    if name == written and name.strip(".") and not name.endswith((".part", EXTRACTED)):
        url = "/".join(url.rsplit(f"/{name}", 1))  # It shares a folder with its neighbours.
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", remote_folder.rpartition("/")[2])[:40]
    key = hashlib.blake2b(address(url, file.storage).encode(), digest_size=6).hexdigest()
    return os.path.join(folder, f"{label}-{key}", name if name.strip(".") else "file")


async def download(
    stream: Stream, path: str, checksum: Checksum | None, advance: Callable[[int, int], None]
) -> File:
    """`advance` is told of bytes that are newly expected, and of those newly received."""
    threads = stream.ctx.threads
    try:
        if (size := await threads.run(_size_if_good, path, checksum, False)) is None:
            async with Exclusive(threads, path + ".part") as part:
                if (size := await threads.run(_size_if_good, path, checksum, True)) is None:
                    size = await _fetch(stream, part, path, checksum, advance)
    except OSError as error:
        raise StorageError(
            f"Could not save {redact(stream.file.url)} as {path}: {error.strerror or error}."
        ) from error
    return File(path, size)


async def _fetch(
    stream: Stream,
    part: Exclusive,
    path: str,
    checksum: Checksum | None,
    advance: Callable[[int, int], None],
) -> int:
    hasher = None if checksum is None else _hasher(checksum.algorithm)
    written = 0

    def write(descriptor: int, chunks: list[bytes]) -> None:
        nonlocal written
        for chunk in chunks:
            write_all(descriptor, chunk, written)
            written += len(chunk)
            if hasher is not None:
                hasher.update(chunk)

    def publish(descriptor: int, chunks: list[bytes]) -> None:
        write(descriptor, chunks)
        if hasher is not None and checksum is not None and hasher.hexdigest() != checksum.digest:
            raise StorageError(
                f"{redact(stream.file.url)} has the checksum {checksum.algorithm}:"
                f"{hasher.hexdigest()}, not {checksum}, so it was not kept. Check the URL, and "
                "whether its publisher has changed it."
            )
        os.ftruncate(descriptor, written)  # A process that was killed may have left more.
        os.fsync(descriptor)
        _remove_extracted(path)
        os.replace(part.path, path)
        _mark_verified(path, checksum)

    unwritten: list[bytes] = []
    received = 0
    async with aclosing(stream.chunks(0, eager=True)) as chunks:
        async for chunk in chunks:
            assert stream.info is not None
            size = stream.info.size
            advance(len(chunk) if size is None else 0 if received else size, len(chunk))
            unwritten.append(chunk)
            if (received := received + len(chunk)) - written >= PART_BYTES // 4:
                await part.run(write, unwritten)
                unwritten = []
    await part.run(publish, unwritten)
    return written


def _size_if_good(path: str, checksum: Checksum | None, may_hash: bool) -> int | None:
    try:
        size = os.path.getsize(path)
    except FileNotFoundError:
        return None
    if checksum is None:
        return size
    with suppress(OSError, AttributeError):
        if os.getxattr(path, _VERIFIED) == _stamp(path, checksum):
            return size
    if not may_hash:  # Left to the one process that holds the lock.
        return None
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, lambda: _hasher(checksum.algorithm)).hexdigest()
    if digest != checksum.digest:
        return None
    _mark_verified(path, checksum)
    return size


def _mark_verified(path: str, checksum: Checksum | None) -> None:
    """Saves hashing it again at each start, where the filesystem has extended attributes."""
    if checksum is not None:
        with suppress(OSError, AttributeError):
            os.setxattr(path, _VERIFIED, _stamp(path, checksum))


def _stamp(path: str, checksum: Checksum) -> bytes:
    status = os.stat(path)
    return f"{checksum} {status.st_size} {status.st_mtime_ns}".encode()


def _remove_extracted(path: str) -> None:
    """What came out of the copy that is being replaced. Renamed first, so no half is left."""
    if os.path.isdir(path + EXTRACTED):
        old = f"{path}.{os.urandom(4).hex()}.part"
        os.rename(path + EXTRACTED, old)
        shutil.rmtree(old)


def _hasher(algorithm: str) -> Any:
    return hashlib.new(algorithm, usedforsecurity=False)
