"""Turns paths, folders, globs and brace ranges into one fixed list of files."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence

from asyncpipe.engine.context import Context
from asyncpipe.errors import StorageError
from asyncpipe.storage import client
from asyncpipe.storage.backend import Entry
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.local import size_of
from asyncpipe.storage.urls import expand_braces, is_local, is_pattern, redact, unsigned


class Listing:
    """Packed, since a million Python strings would cost several times their text."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._text = bytearray()
        self._offsets = array("q", [0])
        self._sizes = array("q")
        self._digest = hashlib.blake2b(digest_size=8)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> File:
        text = self._text[self._offsets[index] : self._offsets[index + 1]]
        size = self._sizes[index]
        return File(
            text.decode(errors="surrogateescape"), None if size < 0 else size, self._storage
        )

    def extend(self, entries: Iterable[Entry]) -> None:
        for url, size in entries:
            self._text += url.encode(errors="surrogateescape")
            self._offsets.append(len(self._text))
            self._sizes.append(-1 if size is None else size)
            self._digest.update(unsigned(url).encode(errors="surrogateescape") + b"\0")

    @property
    def summary(self) -> str:
        return f"a list of {len(self)} files ({self._digest.hexdigest()})"


async def list_files(ctx: Context, patterns: Sequence[str], storage: Storage) -> Listing:
    listing = Listing(storage)
    urls = (url for pattern in patterns for url in expand_braces(pattern))
    # Only a lone URL is worth a request to learn whether it is a folder.
    lone = len(patterns) == 1 and next(expand_braces(patterns[0])) == patterns[0]
    while (pattern := await ctx.threads.run(_add_plain_urls, listing, urls, lone)) is not None:
        found = await client.find(ctx, pattern, storage)
        before = len(listing)
        await ctx.threads.run(_add_sorted, listing, found)
        if len(listing) == before:
            raise StorageError(f"No files match {redact(pattern)!r}.")
    return listing


def _add_plain_urls(listing: Listing, urls: Iterator[str], lone: bool) -> str | None:
    """Add URLs up to the first that has to be listed, and return that one."""
    for url in urls:
        if lone or is_pattern(url) or (is_local(url) and os.path.isdir(url)):
            return url
        listing.extend([(url, size_of(url) if is_local(url) else None)])
    return None


def _add_sorted(listing: Listing, entries: Iterable[Entry]) -> None:
    listing.extend(sorted(entries, key=lambda entry: entry[0]))
