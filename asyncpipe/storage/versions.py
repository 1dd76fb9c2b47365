"""Learns objects' current versions, to check a download or a `.cache()` entry against."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Backend, Entry, Info
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing, find
from asyncpipe.storage.retry import Tries, with_retries
from asyncpipe.storage.urls import expand_braces, is_http, is_local, is_pattern, site_of

_RETRIES = 3
_FAILURES_OF_A_SITE = 8


def with_few_retries(storage: Storage) -> Storage:
    """With a local copy to fall back on, the default half minute of retries is too long."""
    return with_retries(storage, _RETRIES) if storage.retries == Storage.retries else storage


async def look_up(ctx: Context, stats: StageCounters, file: File) -> Info | None:
    """None if there is no such object. Raises `StorageError` if the store gives no answer."""
    site = site_of(file.url)
    in_a_row = ctx.once("failures by site", Counter[str])
    down = ctx.once("sites that are down", dict[str, str])
    if site in down:  # Retrying each of a million objects would take days.
        raise StorageError(down[site])

    async def stat(backend: Backend) -> Info | None:
        try:
            return await backend.stat(file.url)
        except FileNotFoundError as error:
            if is_transient(error):
                raise
            return None

    tries = Tries(ctx, stats, with_few_retries(file.storage), file.url)
    try:
        info = await tries.until_done(stat, hedged=True)
    except StorageError as error:
        in_a_row[site] += is_transient(error.__cause__)
        if in_a_row[site] >= _FAILURES_OF_A_SITE:
            down[site] = error.args[0]
        raise
    del in_a_row[site]
    return info


class ListedVersions:
    """The versions that come with a listing, kept as hashes so that a million take 16 MB."""

    def __init__(self) -> None:
        self._pairs = array("Q")
        self._table: np.ndarray[tuple[int, ...], np.dtype[np.uint64]] | None = None

    def add(self, versions: Mapping[str, str]) -> None:
        self._pairs.extend([_hash(text) for pair in versions.items() for text in pair])

    def get(self, url: str) -> str | None:
        """Call it only after the last `add`."""
        if not self._pairs:
            return None
        if self._table is None:
            pairs = np.array(self._pairs, np.uint64).reshape(-1, 2)
            self._table = np.ascontiguousarray(pairs[pairs[:, 0].argsort()].T)
        (urls, versions), wanted = self._table, np.uint64(_hash(url))
        at = int(urls.searchsorted(wanted))
        return str(versions[at]) if at < len(urls) and urls[at] == wanted else None


async def listed_versions(
    ctx: Context, stats: StageCounters, patterns: Sequence[str], storage: Storage, listing: Listing
) -> ListedVersions:
    """Lists the remote folders and globs again, which saves asking for each file's version."""

    def folders() -> list[str]:
        urls = [url for each in patterns if not is_local(each) for url in expand_braces(each)]
        lone_folder = len(urls) == len(patterns) == 1 and listing[0].url != urls[0]
        return [url for url in urls if not is_http(url) and (lone_folder or is_pattern(url))]

    def add_known(known: Iterable[Entry]) -> None:
        for file, (version, _) in zip(listing, known, strict=True):
            versions.add({file.url: version})

    versions = ListedVersions()
    if listing.versions is not None:
        await ctx.threads.run(add_known, listing.versions)
        return versions
    for url in await ctx.threads.run(folders):
        await find(ctx, stats, url, storage, lambda _: (), versions.add)
    return versions


def _hash(text: str) -> int:
    return int.from_bytes(blake2(text.encode(errors="surrogatepass"), size=8).digest())
