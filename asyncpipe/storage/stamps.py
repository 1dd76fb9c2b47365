"""The versions that come with a store's listing, which save a request for each object."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stats import StageStats
from asyncpipe.storage.file import Storage
from asyncpipe.storage.listing import Listing, find
from asyncpipe.storage.urls import expand_braces, is_http, is_local, is_pattern


class ListedVersions:
    """As hashes, so that a million take 16 MB."""

    def __init__(self) -> None:
        self._pairs = array("Q")
        self._table: np.ndarray[tuple[int, ...], np.dtype[np.uint64]] | None = None

    def add(self, versions: Mapping[str, str]) -> None:
        self._pairs.extend([_hash(text) for pair in versions.items() for text in pair])

    def get(self, url: str) -> str | None:
        """Once all have been added."""
        if not self._pairs:
            return None
        if self._table is None:
            pairs = np.array(self._pairs, np.uint64).reshape(-1, 2)
            self._table = np.ascontiguousarray(pairs[pairs[:, 0].argsort()].T)
        (urls, versions), wanted = self._table, np.uint64(_hash(url))
        at = int(urls.searchsorted(wanted))
        return str(versions[at]) if at < len(urls) and urls[at] == wanted else None


async def listed_versions(
    ctx: Context, stats: StageStats, patterns: Sequence[str], storage: Storage, listing: Listing
) -> ListedVersions:
    """Lists again the remote folders and globs that made `listing`."""

    def folders() -> list[str]:
        urls = [url for each in patterns if not is_local(each) for url in expand_braces(each)]
        lone_folder = len(urls) == len(patterns) == 1 and listing[0].url != urls[0]
        return [url for url in urls if not is_http(url) and (lone_folder or is_pattern(url))]

    stamps = ListedVersions()
    for url in await ctx.threads.run(folders):
        await find(ctx, stats, url, storage, lambda _: (), stamps.add)
    return stamps


def _hash(text: str) -> int:
    return int.from_bytes(blake2(text.encode(errors="surrogatepass"), size=8).digest())
