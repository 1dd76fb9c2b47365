"""A verified local copy of an object, made by whichever process gets there first.

A copy gets its name only when it is whole, and is used while it has its checksum, or else
while its object's version is the one that was fetched.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import aclosing

from asyncpipe.engine.hashing import blake2
from asyncpipe.errors import StorageError
from asyncpipe.storage.backend import PART_BYTES
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.freshness import (
    Checksum,
    file_digest,
    fits,
    is_fresh,
    new_hasher,
    note_version,
)
from asyncpipe.storage.notes import VERIFIED, VERSION, read_note, write_note
from asyncpipe.storage.secrets import address
from asyncpipe.storage.shared_files import Exclusive, write_all
from asyncpipe.storage.urls import name_of, redact, split_chain

EXTRACTED = ".extracted"
_MAX_NAME_BYTES = 200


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
    key = blake2(address(url, file.storage).encode(), size=6).hexdigest()
    return os.path.join(folder, f"{label}-{key}", name if name.strip(".") else "file")


async def download(
    stream: Stream, path: str, checksum: Checksum | None, advance: Callable[[int, int], None]
) -> File:
    """`advance` is told of bytes that are newly expected, and of those newly received."""
    threads = stream.ctx.threads
    try:
        seen = await threads.run(_identity, path)
        if seen is None or not await is_fresh(stream, path, checksum):
            async with Exclusive(threads, path + ".part") as part:
                now = await threads.run(_identity, path)
                if checksum is None:
                    good = now not in (None, seen)  # Another process has just fetched it.
                else:
                    good = now is not None and await threads.run(fits, path, checksum)
                if not good:
                    await _fetch(stream, part, path, checksum, advance)
        return File(path, await threads.run(os.path.getsize, path))
    except OSError as error:
        raise StorageError(
            f"Could not save {redact(stream.file.url)} as {path}: {error.strerror or error}."
        ) from error


async def _fetch(
    stream: Stream,
    part: Exclusive,
    path: str,
    checksum: Checksum | None,
    advance: Callable[[int, int], None],
) -> None:
    hasher = None if checksum is None else new_hasher(checksum.algorithm)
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
        # An equal copy keeps its date, which states hold, and what was extracted from it.
        draft = None if _same_bytes(part.path, path) else part.path
        if checksum is not None:
            write_note(path, VERIFIED, str(checksum), draft)
        if stream.info is not None and stream.info.stamped:
            note_version(path, stream.info, draft)
        if draft is not None:
            os.fsync(descriptor)
            _remove_extracted(path)
            os.replace(draft, path)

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


def _identity(path: str) -> tuple[int, int, str | None] | None:
    """Changes when a process has fetched it, even if only to find it equal."""
    try:
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, read_note(path, VERSION)
    except FileNotFoundError:
        return None


def _same_bytes(new: str, old: str) -> bool:
    if not os.path.exists(old) or os.path.getsize(old) != os.path.getsize(new):
        return False
    return file_digest(new, "sha256") == file_digest(old, "sha256")


def _remove_extracted(path: str) -> None:
    """What came out of the copy that is being replaced. Renamed first, so no half is left."""
    if os.path.isdir(path + EXTRACTED):
        old = f"{path}.{os.urandom(4).hex()}.part"
        os.rename(path + EXTRACTED, old)
        shutil.rmtree(old)
