"""Turns paths, folders, globs and brace ranges into one fixed list of files."""

import asyncio
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import StorageError
from asyncpipe.storage import local_walk
from asyncpipe.storage.backend import Entry, Named
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.packed import Packed, Sorter
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import (
    expand_braces,
    is_local,
    is_pattern,
    is_unfinished,
    redact,
    unsigned,
)


class Listing:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._entries = Packed()
        self._digest = blake2(size=8)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> File:
        return File(*self._entries[index], self.storage)

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries.append(entry)
            self._digest.update(unsigned(entry[0]).encode(errors="surrogateescape") + b"\0")

    @property
    def summary(self) -> str:
        return f"a list of {len(self)} files ({self._digest.hexdigest()})"


async def list_files(
    ctx: Context, stats: StageStats, patterns: Sequence[str], storage: Storage
) -> Listing:
    listing = Listing(storage)
    urls = (url for pattern in patterns for url in expand_braces(pattern))
    # Only a lone URL is worth a request to learn whether it is a folder.
    lone = len(patterns) == 1 and next(expand_braces(patterns[0])) == patterns[0]
    while (pattern := await ctx.threads.run(_add_plain_urls, listing, urls, lone)) is not None:
        found = await find(ctx, stats, pattern, storage)
        before = len(listing)
        await ctx.threads.run(listing.extend, found.sorted())
        if len(listing) == before:
            raise StorageError(f"No files match {redact(pattern)!r}.")
    return listing


def _add_plain_urls(listing: Listing, urls: Iterator[str], lone: bool) -> str | None:
    """Add URLs up to the first that has to be listed, and return that one."""
    for url in urls:
        if lone or is_pattern(url) or (is_local(url) and os.path.isdir(url)):
            return url
        listing.extend([(url, local_walk.size_of(url) if is_local(url) else None)])
    return None


def _entries(named: Iterable[Named]) -> Iterable[Entry]:
    return (entry for _, entry in named)


async def find(
    ctx: Context,
    stats: StageStats,
    pattern: str,
    storage: Storage,
    select: Callable[[Iterable[Named]], Iterable[Entry]] = _entries,
    note_versions: Callable[[dict[str, str]], None] | None = None,
) -> Sorter:
    """What `select` makes of the files, each of which comes with its name below the folder."""
    found = Sorter()
    adding = asyncio.Lock()

    async def add(named: Iterable[Named]) -> None:
        async with adding:
            whole = (pair for pair in named if not is_unfinished(pair[1][0]))
            await ctx.threads.run(found.add, select(whole))

    def local() -> Iterator[Named]:
        return ((entry[0].removeprefix(pattern), entry) for entry in local_walk.find(pattern))

    if is_local(pattern):
        await Tries(ctx, stats, storage, pattern, "list").until_done(lambda _: add(local()))
    else:
        walk = await ctx.threads.run(importlib.import_module, "asyncpipe.storage.walk")  # fsspec.
        await walk.Walk(ctx, stats, storage, pattern, add, note_versions).run()
    return found
