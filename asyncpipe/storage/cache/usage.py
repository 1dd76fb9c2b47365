"""A byte count that many machines update without a lock. Every call here blocks.

The count is the name of an empty folder, `<used>-<ever added>`, and a rename updates it. Of two
renames from the same name only the first succeeds, so this is a compare-and-swap.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable
from contextlib import closing, suppress

from asyncpipe.storage.shared_folders.drafts import Draft, is_gone

_NAME = re.compile(r"(\d+)-(\d+)")
_TRIES = 200


class BusyError(Exception):
    """Other processes hold the lock or keep changing the count. The read goes on uncached."""


class UsageCounter:
    """`count` adds up the files on disk, for when the counter is missing."""

    def __init__(self, folder: str, drafts: str, count: Callable[[], int]) -> None:
        self._folder = folder
        self._drafts = drafts
        self._count = count

    def used(self) -> int:
        return self._change(lambda used, added: (used, added))[0]

    def add(self, size: int, limit: int) -> bool:
        """Adds `size` and returns True, unless that would exceed `limit`."""

        def grown(used: int, added: int) -> tuple[int, int]:
            return (used + size, added + size) if used + size <= limit else (used, added)

        return self._change(grown)[0] + size <= limit

    def subtract(self, size: int) -> None:
        if size:
            self._change(lambda used, added: (max(0, used - size), added))

    def correct(self, count: Callable[[], int]) -> None:
        """Sets it to `count()`, plus what others add meanwhile, which the count may miss."""
        before = self._change(lambda used, added: (used, added))[1]
        counted = count()
        self._change(lambda used, added: (counted + max(0, added - before), added))

    def _change(self, new: Callable[[int, int], tuple[int, int]]) -> tuple[int, int]:
        """Applies `new` to `(used, ever added)` atomically, and returns the old values."""
        for tries in range(_TRIES):
            try:
                found = [m for m in map(_NAME.fullmatch, os.listdir(self._folder)) if m]
                if len(found) == 1:
                    old = int(found[0][1]), int(found[0][2])
                    if (values := new(*old)) != old:
                        os.rename(self._path(old), self._path(values))
                    return old
                # During a rename, both names or neither may show. If that lasts, start again.
                # again.
                if tries == _TRIES // 2:
                    shutil.rmtree(self._folder)
            except OSError as error:
                if error.errno == errno.EXDEV:  # A folder of a container's image can't be renamed.
                    shutil.rmtree(self._folder, ignore_errors=True)
                elif not is_gone(error):
                    raise
            if not os.path.isdir(self._folder):
                self._create()
        raise BusyError

    def _create(self) -> None:
        with closing(Draft(self._drafts)) as draft:
            os.makedirs(os.path.join(draft.tree, f"{self._count()}-0"))
            with suppress(OSError):  # Another process was first.
                os.rename(draft.tree, self._folder)

    def _path(self, values: tuple[int, int]) -> str:
        return os.path.join(self._folder, f"{values[0]}-{values[1]}")
