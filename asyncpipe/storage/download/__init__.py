"""A verified local copy of an object, made by whichever process gets there first.

A copy gets its name only when it is whole, and is used while it has its checksum, or else
while its object's version is the one that was fetched.
"""

import os
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TypeAlias

from asyncpipe.engine.hashing import blake2
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import PART_BYTES
from asyncpipe.storage.client import Stream
from asyncpipe.storage.content_encoding import codings
from asyncpipe.storage.download.freshness import (
    Checksum,
    file_digest,
    fits,
    is_fresh,
    new_hasher,
    note_version,
)
from asyncpipe.storage.drafts import Draft, has_name, is_gone
from asyncpipe.storage.file import File
from asyncpipe.storage.notes import VERIFIED, VERSION, beside, read_note, write_note
from asyncpipe.storage.secrets import address
from asyncpipe.storage.shared_files import Turn, drafts_beside, sweep_beside, write_all
from asyncpipe.storage.urls import name_of, redact, split_chain, without_user

Identity: TypeAlias = tuple[int, int, str | None] | None

EXTRACTED = ".extracted"
TRIES = 8  # For work that other processes have got in the way of.
_MAX_NAME_BYTES = 200
_MAX_SWEPT = 1000


def path_for(folder: str, file: File) -> str:
    """`folder/<the remote folder>-<hash>/<name>`, so that like names from two places don't meet."""
    link = split_chain(file.url)[1]
    shown = without_user(redact(link)).partition("?versionId=")[0]
    remote_folder, _, written = shown.rpartition("/")
    name = os.fsdecode(os.fsencode(re.sub(r"[/\0]", "_", name_of(file.url)))[-_MAX_NAME_BYTES:])
    url = file.url
    if name == written and name.strip(".") and not name.endswith((".part", EXTRACTED)):
        url = "/".join(url.rsplit(f"/{name}", 1))  # It shares a folder with its neighbours.
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", remote_folder.rpartition("/")[2])[:40]

    def path(as_released: bool) -> str:
        key = blake2(address(url, file.storage, as_released).encode(), size=6).hexdigest()
        return os.path.join(folder, f"{label}-{key}", name if name.strip(".") else "file")

    now, released = path(False), path(True)
    return released if released != now and os.path.exists(released) else now


def replaced_marker(path: str) -> str:
    """A file that exists from just before a copy is first replaced."""
    return beside(path, "replaced.1")


async def download(
    stream: Stream, path: str, checksum: Checksum | None, advance: Callable[[int, int], None]
) -> File:
    """`advance` is told of bytes that are newly expected, and of those newly received."""
    threads, swept = stream.ctx.threads, stream.ctx.once("swept folders", set[str])
    failed = f"Could not save {redact(stream.file.url)} as {path}"
    try:
        if (folder := os.path.dirname(path)) not in swept:
            if len(swept) >= _MAX_SWEPT:
                swept.clear()
            swept.add(folder)
            await threads.run(sweep_beside, path)
        seen = await threads.run(_identity, path)
        done = seen is not None and await is_fresh(stream, path, checksum)
        for _ in range(TRIES):
            done = done or await _take_turn(stream, path, checksum, advance, seen)
        if not done:
            raise StorageError(f"{failed}: something else keeps deleting or replacing it.")
        return File(path, await threads.run(os.path.getsize, path))
    except OSError as error:
        raise StorageError(f"{failed}: {error.strerror or error}.") from error


async def _take_turn(
    stream: Stream,
    path: str,
    checksum: Checksum | None,
    advance: Callable[[int, int], None],
    seen: Identity,
) -> bool:
    """False if another process was first with its copy, or has deleted the draft."""
    threads = stream.ctx.threads
    try:
        async with Turn(threads, path + ".part") as turn:
            now = await threads.run(_identity, path)
            if checksum is None:
                good = now not in (None, seen)  # Another process has just fetched it.
            else:
                good = now is not None and await threads.run(fits, path, checksum)
            return good or await _fetch(stream, turn, path, checksum, advance, now)
    except OSError as error:
        if is_gone(error):
            return False
        raise


async def _fetch(
    stream: Stream,
    turn: Turn,
    path: str,
    checksum: Checksum | None,
    advance: Callable[[int, int], None],
    old: Identity,
) -> bool:
    hasher = None if checksum is None else new_hasher(checksum.algorithm)
    written = 0

    def write(draft: Draft, chunks: list[bytes]) -> None:
        nonlocal written
        for chunk in chunks:
            write_all(draft.descriptor, chunk, written)
            written += len(chunk)
            if hasher is not None:
                hasher.update(chunk)

    def note(descriptor: int) -> None:
        if checksum is not None:
            write_note(path, descriptor, VERIFIED, str(checksum))
        if stream.info is not None and stream.info.has_version:
            note_version(path, descriptor, stream.info)

    def publish(draft: Draft, chunks: list[bytes]) -> bool:
        write(draft, chunks)
        if hasher is not None and checksum is not None and hasher.hexdigest() != checksum.digest:
            raise StorageError(
                f"{redact(stream.file.url)} has the checksum {checksum.algorithm}:"
                f"{hasher.hexdigest()}, not {checksum}, so it was not kept. Check the URL, and "
                "whether its publisher has changed it."
            )
        if old is not None:
            # An equal copy keeps its date, which states hold, and what was extracted from it.
            with open(path, "rb") as copy, open(draft.path, "rb") as new:
                same_size = os.fstat(copy.fileno()).st_size == written
                if same_size and file_digest(copy, "sha256") == file_digest(new, "sha256"):
                    note(copy.fileno())
                    return True
        os.fsync(draft.descriptor)
        if is_ours := _add(draft, path) if old is None else _replace(draft, path, old[:2]):
            note(draft.descriptor)
        return is_ours

    unwritten: list[bytes] = []
    received = 0
    async with aclosing(stream.chunks(0, eager=True)) as chunks:
        async for chunk in chunks:
            assert stream.info is not None
            size = None if codings(stream.info.encoding) else stream.info.size
            advance(len(chunk) if size is None else 0 if received else size, len(chunk))
            unwritten.append(chunk)
            if (received := received + len(chunk)) - written >= PART_BYTES // 4:
                await turn.run(write, unwritten)
                unwritten = []
    return bool(await turn.run(publish, unwritten))


def _add(draft: Draft, path: str) -> bool:
    # In this order, or another process could make both between the two looks.
    if os.path.isdir(path + EXTRACTED) and not os.path.exists(path):  # Of a copy that was deleted.
        Path(replaced_marker(path)).touch()
    return draft.add_as(path)


def _replace(draft: Draft, path: str, old: tuple[int, int]) -> bool:
    """Of the drafts for one old copy, only the first to get the name `heir` takes its place."""
    name = blake2(ascii((os.path.basename(path), old[1])).encode(), size=12).hexdigest()
    heir = os.path.join(drafts_beside(path), name)
    draft.add_as(heir)
    with suppress(FileNotFoundError):  # Another process has taken the same step.
        if (now := _identity(path)) is not None and now[:2] == old:
            Path(replaced_marker(path)).touch()
            os.replace(heir, path)
        else:
            os.unlink(heir)
    return has_name(draft.descriptor, path)


def _identity(path: str) -> Identity:
    """Changes when a process has fetched it, even if only to find it equal."""
    try:
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, read_note(path, VERSION)
    except FileNotFoundError:
        return None
