"""The folder that a downloaded archive is unpacked into.

A folder is renamed into place only when it is complete, and never changes afterwards, since another
process may be reading it. So when a newer archive replaces the old one, it gets a new folder, and a
marker file beside the archive records that.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.log import logger
from asyncpipe.errors import FormatError, StorageError
from asyncpipe.formats.extraction import Extraction, is_whole
from asyncpipe.storage.download import EXTRACTED, TRIES, replaced_marker
from asyncpipe.storage.download.metadata import WHOLE, read_metadata, write_metadata
from asyncpipe.storage.drafts import (
    Draft,
    LockedDraft,
    drafts_beside,
    is_gone,
    remove_if_empty,
    remove_tree,
)

_TOUCH_SECONDS = 60.0
_UNUSED_SECONDS = 24 * 3600.0


async def extracted(threads: Threads, archive: str, end_marker: bool) -> str:
    for _ in range(TRIES):
        if (folder := await threads.run(_find, archive)) is not None:
            return folder
        async with LockedDraft(threads, archive + ".part") as lock:
            await lock.run(_extract, archive, end_marker, lock)
    raise StorageError(f"Could not extract {archive}: something else keeps deleting its folder.")


async def check_released_folder(threads: Threads, archive: str) -> None:
    """Has the archive extracted again if its folder lacks files. Release 0.1.0 could lose some when
    several nodes extracted at once."""
    if await threads.run(_is_unchecked, archive):
        async with LockedDraft(threads, archive + ".part") as lock:
            await lock.run(_check, archive, lock)


def _is_unchecked(archive: str) -> bool:
    """Not in a read-only folder: the result can't be recorded, so every pass would check again."""
    return (
        os.path.isdir(archive + EXTRACTED)
        and read_metadata(archive, WHOLE) is None
        and not os.path.exists(replaced_marker(archive))
        and os.access(os.path.dirname(archive), os.W_OK)
    )


def _check(_: Draft, archive: str, lock: LockedDraft) -> None:
    with open(archive, "rb") as copy:
        if not _is_unchecked(archive):  # Another process was first.
            return
        if is_whole(copy, archive + EXTRACTED, lambda: lock.leaving):
            write_metadata(archive, copy.fileno(), WHOLE, "")
        elif not lock.leaving:
            logger.warning(
                "%s lacks files, so its archive is extracted again.", archive + EXTRACTED
            )
            Path(replaced_marker(archive)).touch()


def _folder_of(archive: str, copy: IO[bytes]) -> str:
    """Call it with the archive already open: if there is no marker by then, the open file is the
    original download, and not a replacement."""
    if not os.path.exists(replaced_marker(archive)):
        return archive + EXTRACTED
    status = os.fstat(copy.fileno())
    stamp = blake2(b"%d %d" % (status.st_size, status.st_mtime_ns), size=4).hexdigest()
    return f"{archive}.{stamp}{EXTRACTED}"


def _find(archive: str) -> str | None:
    with open(archive, "rb") as copy:
        if not os.path.isdir(folder := _folder_of(archive, copy)):
            return None
    with suppress(OSError):  # It may be read-only, and most archives have no earlier folders.
        os.utime(folder)  # Record this use, so that the folder is not deleted as unused.
        now = os.path.getmtime(folder)
        for earlier in _folders(archive):
            if now - os.path.getmtime(earlier) > _UNUSED_SECONDS:
                remove_tree(earlier, drafts_beside(archive))
                remove_if_empty(drafts_beside(archive))
    return folder


def _folders(archive: str) -> list[str]:
    """All of an archive's folders. The marker lists their suffixes, to save a directory scan."""
    with open(replaced_marker(archive)) as marker:
        endings = {EXTRACTED, *(line for line in marker.read().split() if "/" not in line)}
    paths = (archive + ending for ending in sorted(endings) if ending.endswith(EXTRACTED))
    return [path for path in paths if os.path.isdir(path)]


def _extract(draft: Draft, archive: str, end_marker: bool, lock: LockedDraft) -> None:
    """May return with no folder made, if another process interfered. The caller tries again."""
    touched = time.monotonic()

    def is_cancelled() -> bool:
        nonlocal touched
        if time.monotonic() > touched + _TOUCH_SECONDS:
            touched = time.monotonic()
            draft.touch()
        return lock.leaving

    with open(archive, "rb") as copy:
        if os.path.isdir(folder := _folder_of(archive, copy)):  # Another process was first.
            return
        try:
            os.mkdir(draft.tree)
            Extraction(draft.tree, end_marker, is_cancelled).unpack(copy, os.path.basename(archive))
            if not draft.touch():  # Another process deleted it as abandoned, so files are missing.
                return
            os.rename(draft.tree, folder)
            write_metadata(archive, copy.fileno(), WHOLE, "")
        except (OSError, FormatError) as error:
            lost = not draft.touch() or (isinstance(error, OSError) and is_gone(error))
            if lost or os.path.isdir(folder):
                return
            raise
    with suppress(OSError):
        remove_tree(f"{archive}{EXTRACTED}.part", drafts_beside(archive))  # Release 0.1.0's draft.
        if folder != archive + EXTRACTED:
            _note_successor(archive, folder)


def _note_successor(archive: str, folder: str) -> None:
    if earlier := _folders(archive):
        logger.warning(
            "%s has been extracted again, into %s. The old files stay in %s for any "
            "pass that still reads them, and are deleted after a day without use.",
            *(archive, folder, ", ".join(earlier)),
        )
    with open(replaced_marker(archive), "a") as marker:
        marker.write(folder.removeprefix(archive) + "\n")
