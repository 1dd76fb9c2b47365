"""A count of bytes that many machines keep without a lock. Every call here blocks.

It is the name of an empty folder, `<used>-<ever added>`, and changes by a rename. Of two that
start from one name only the first succeeds, so no change is lost.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress

from asyncpipe.storage.drafts import Draft, is_gone

_NAME = re.compile(r"(\d+)-(\d+)")
_TRIES = 200


class BusyError(Exception):
    """Other processes are in the way. A read does not wait for the cache."""


class UsageCounter:
    """`count` adds up the files as they are."""

    def __init__(self, folder: str, drafts: str, count: Callable[[], int]) -> None:
        self._folder = folder
        self._drafts = drafts
        self._count = count

    def used(self) -> int:
        return self._change(lambda used, added: (used, added))[0]

    def add(self, size: int, limit: int) -> bool:
        """Unless that takes it over `limit`."""

        def grown(used: int, added: int) -> tuple[int, int]:
            return (used + size, added + size) if used + size <= limit else (used, added)

        return self._change(grown)[0] + size <= limit

    def subtract(self, size: int) -> None:
        if size:
            self._change(lambda used, added: (max(0, used - size), added))

    def correct(self, count: Callable[[], int]) -> None:
        """`count` may have missed what others add while it runs, so that goes on top."""
        before = self._change(lambda used, added: (used, added))[1]
        counted = count()
        self._change(lambda used, added: (counted + max(0, added - before), added))

    def _change(self, new: Callable[[int, int], tuple[int, int]]) -> tuple[int, int]:
        """Returns the values that were replaced."""
        for tries in range(_TRIES):
            try:
                found = [m for m in map(_NAME.fullmatch, os.listdir(self._folder)) if m]
                if len(found) == 1:
                    old = int(found[0][1]), int(found[0][2])
                    if (values := new(*old)) != old:
                        os.rename(self._path(old), self._path(values))
                    return old
                # A listing beside a rename may show both names or neither, but not for long.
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
        draft = Draft(self._drafts)
        try:
            os.makedirs(os.path.join(draft.tree, f"{self._count()}-0"))
            with suppress(OSError):  # Another process was first.
                os.rename(draft.tree, self._folder)
        finally:
            draft.close()

    def _path(self, values: tuple[int, int]) -> str:
        return os.path.join(self._folder, f"{values[0]}-{values[1]}")
