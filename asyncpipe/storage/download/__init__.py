"""Makes a verified local copy of an object, in whichever process gets there first.

A copy gets its name only when it is complete. It is reused while it matches its checksum or, if
there is none, while the object still has the version that was fetched.
"""

import os
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncpipe.engine.hashing import blake2
from asyncpipe.errors import StorageError
from asyncpipe.storage import drafts
from asyncpipe.storage.backends.base import PART_BYTES
from asyncpipe.storage.backends.content_encoding import codings
from asyncpipe.storage.client import Stream
from asyncpipe.storage.download import freshness, metadata
from asyncpipe.storage.download.freshness import Checksum, file_digest
from asyncpipe.storage.drafts import Draft, LockedDraft, suppress_gone
from asyncpipe.storage.file import File
from asyncpipe.storage.secrets import address
from asyncpipe.storage.urls import name_of, redact, split_chain, without_user

EXTRACTED = ".extracted"
TRIES = 8  # Attempts at a step that other processes can interfere with.
_MAX_NAME_BYTES = 200
_MAX_SWEPT = 1000


def path_for(folder: str, file: File) -> str:
    """`folder/<remote folder>-<hash>/<name>`. The hash keeps equal names from two places apart."""
    link = split_chain(file.url)[1]
    shown = without_user(redact(link)).partition("?versionId=")[0]
    remote_folder, _, written = shown.rpartition("/")
    name = os.fsdecode(os.fsencode(re.sub(r"[/\0]", "_", name_of(file.url)))[-_MAX_NAME_BYTES:])
    url = file.url
    if name == written and name.strip(".") and not name.endswith((".part", EXTRACTED)):
        url = "/".join(url.rsplit(f"/{name}", 1))  # Files of one folder get the same hash.
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", remote_folder.rpartition("/")[2])[:40]

    def path(as_released: bool) -> str:
        key = blake2(address(url, file.storage, as_released).encode(), size=6).hexdigest()
        return os.path.join(folder, f"{label}-{key}", name if name.strip(".") else "file")

    now, released = path(False), path(True)
    return released if released != now and os.path.exists(released) else now


def replaced_marker(path: str) -> str:
    """A file that is created just before the copy is first replaced."""
    return metadata.sidecar_path(path, "replaced.1")


async def download(
    stream: Stream, path: str, checksum: Checksum | None, advance: Callable[[int, int], None]
) -> File:
    """`advance(expected, received)` is called with each increase in those byte counts."""
    threads, swept = stream.ctx.threads, stream.ctx.once("swept folders", set[str])
    failed = f"Could not save {redact(stream.file.url)} as {path}"
    try:
        if (folder := os.path.dirname(path)) not in swept:
            if len(swept) >= _MAX_SWEPT:
                swept.clear()
            swept.add(folder)
            await threads.run(drafts.sweep_beside, path)
        before = await threads.run(_identity, path)
        done = before is not None and await freshness.is_fresh(stream, path, checksum)
        for _ in range(0 if done else TRIES):
            with suppress_gone():  # Another process has deleted the draft.
                async with LockedDraft(threads, path + ".part") as lock:
                    now = await threads.run(_identity, path)
                    if checksum is None:
                        done = now not in (None, before)  # Another process has just fetched it.
                    else:
                        done = now is not None and await threads.run(checksum.matches, path)
                    done = done or await _NewCopy(stream, path, checksum, now).fetch(lock, advance)
            if done:
                break
        if not done:
            raise StorageError(f"{failed}: something else keeps deleting or replacing it.")
        return File(path, await threads.run(os.path.getsize, path))
    except OSError as error:
        raise StorageError(f"{failed}: {error.strerror or error}.") from error


@dataclass
class _NewCopy:
    """One attempt to fetch an object into a draft, and publish that at `path`."""

    stream: Stream
    path: str
    checksum: Checksum | None
    old: tuple[int, int, str | None] | None  # The identity of the copy that it replaces.
    written: int = 0

    async def fetch(self, lock: LockedDraft, advance: Callable[[int, int], None]) -> bool:
        """False if another process published its copy first."""
        self._hasher: Any = self.checksum and freshness.new_hasher(self.checksum.algorithm)
        unwritten, received = [], 0
        async with aclosing(self.stream.chunks(0, eager=True)) as chunks:
            async for chunk in chunks:
                info = self.stream.info
                assert info is not None
                size = None if codings(info.encoding) else info.size
                advance(len(chunk) if size is None else 0 if received else size, len(chunk))
                unwritten.append(chunk)
                if (received := received + len(chunk)) - self.written >= PART_BYTES // 4:
                    await lock.run(self._write, unwritten)
                    unwritten = []
        return bool(await lock.run(self._publish, unwritten))

    def _write(self, draft: Draft, chunks: list[bytes]) -> None:
        for chunk in chunks:
            drafts.write_all(draft.descriptor, chunk, self.written)
            self.written += len(chunk)
            if self._hasher is not None:
                self._hasher.update(chunk)

    def _publish(self, draft: Draft, last_chunks: list[bytes]) -> bool:
        self._write(draft, last_chunks)
        checksum, path, old = self.checksum, self.path, self.old
        if checksum is not None and (digest := self._hasher.hexdigest()) != checksum.digest:
            raise StorageError(
                f"{redact(self.stream.file.url)} has the checksum {checksum.algorithm}:{digest}, "
                f"not {checksum}, so it was not kept. Check the URL, and whether its publisher "
                "has changed it."
            )
        if old is not None:
            # If the old copy is equal, keep it: states hold its date, and it may be extracted.
            with open(path, "rb") as copy, open(draft.path, "rb") as new:
                same_size = os.fstat(copy.fileno()).st_size == self.written
                if same_size and file_digest(copy, "sha256") == file_digest(new, "sha256"):
                    self._record(copy.fileno())
                    return True
        os.fsync(draft.descriptor)
        if is_ours := _add(draft, path) if old is None else _replace(draft, path, old[:2]):
            self._record(draft.descriptor)
        return is_ours

    def _record(self, descriptor: int) -> None:
        if self.checksum is not None:
            metadata.write_metadata(self.path, descriptor, metadata.VERIFIED, str(self.checksum))
        if self.stream.info is not None and self.stream.info.has_version:
            freshness.record_version(self.path, descriptor, self.stream.info)


def _add(draft: Draft, path: str) -> bool:
    # Check in this order, or another process could create both between the two checks.
    # A folder without its copy is left over from one that was deleted.
    if os.path.isdir(path + EXTRACTED) and not os.path.exists(path):
        Path(replaced_marker(path)).touch()
    return draft.add_as(path)


def _replace(draft: Draft, path: str, old: tuple[int, int]) -> bool:
    """Replaces the old copy once: the first draft to be linked as its `successor` wins."""
    name = blake2(ascii((os.path.basename(path), old[1])).encode(), size=12).hexdigest()
    successor = os.path.join(drafts.drafts_beside(path), name)
    draft.add_as(successor)
    with suppress(FileNotFoundError):  # Another process has taken the same step.
        if (now := _identity(path)) is not None and now[:2] == old:
            Path(replaced_marker(path)).touch()
            os.replace(successor, path)
        else:
            os.unlink(successor)
    return drafts.has_name(draft.descriptor, path)


def _identity(path: str) -> tuple[int, int, str | None] | None:
    """Changes whenever a process fetches the object, even if it then keeps the old copy."""
    try:
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, metadata.read_metadata(path, metadata.VERSION)
    except FileNotFoundError:
        return None
