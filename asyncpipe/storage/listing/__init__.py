"""Turns paths, folders, globs and brace ranges into one fixed list of files."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pkgutil import resolve_name

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.storage import urls
from asyncpipe.storage.backends.base import Entry, Named
from asyncpipe.storage.file import DEFAULT_STORAGE, File, Storage
from asyncpipe.storage.listing import local
from asyncpipe.storage.listing.hidden import NameFilter
from asyncpipe.storage.listing.packed import EntrySorter, PackedEntries
from asyncpipe.storage.partitions import Partitioning, root_of
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import expand_braces, is_local, is_pattern, redact


class Listing:
    """A list of files, with a hash of their URLs by which a saved state sees a change."""

    versions: PackedEntries | None = None  # Each file's, in order, if it lists what can't change.

    def __init__(
        self, storage: Storage, partitioning: Partitioning | None = None, format_2: bool = False
    ) -> None:
        self._format_2 = format_2
        self.storage = storage
        self.partitioning = partitioning
        self._entries = PackedEntries()
        self._digest = blake2(size=8)
        self._hash = ""  # Takes the digest's place in a copy.

    def __getstate__(self) -> dict[str, object]:
        """For a finished listing. A running hash can't be pickled."""
        return vars(self) | {"_digest": None, "_hash": self._hash or self._digest.hexdigest()}

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> File:
        url, size = self._entries[index]
        partition = None if self.partitioning is None else self.partitioning.of(url)
        return File(url, size, self.storage, partition)

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries.append(entry)
            name = urls.unsigned(entry[0])
            name = urls.without_user(name) if self._format_2 else name
            self._digest.update(name.encode(errors="surrogateescape") + b"\0")
            if self.partitioning is not None:
                self.partitioning.add(entry[0])

    def beyond(self, other: "Listing") -> set[str]:
        """The URLs in this listing that the other lacks."""
        if self.summary == other.summary:
            return set()
        return {url for url, _ in self._entries}.difference(url for url, _ in other._entries)

    @property
    def summary(self) -> str:
        return f"a list of {len(self)} files ({self._hash or self._digest.hexdigest()})"


async def list_files(
    ctx: Context,
    stats: StageCounters,
    patterns: Sequence[str],
    storage: Storage,
    in_a_list: bool,
    format_2: bool,
) -> Listing:
    """With `format_2`, hidden names are kept, as saved states of that format expect."""
    partitioning = Partitioning(await ctx.threads.run(root_of, patterns, in_a_list))
    listing = Listing(storage, partitioning, format_2)
    names = (url for pattern in patterns for url in expand_braces(pattern))
    # Whether a plain URL is a folder takes a request to learn, so ask only if it is the only URL.
    lone = len(patterns) == 1 and next(expand_braces(patterns[0])) == patterns[0]
    while (pattern := await ctx.threads.run(_add_plain_urls, listing, names, lone)) is not None:
        name_filter = NameFilter(dots=not format_2, markers=not format_2)
        found = await find(ctx, stats, pattern, storage, name_filter=name_filter)
        before = len(listing)
        await ctx.threads.run(listing.extend, found.sorted())
        if len(listing) == before:
            raise StorageError(f"No files match {redact(pattern)!r}{name_filter.no_match_hint()}.")
        if "*" not in pattern and not format_2:  # With a glob, the user has chosen the files.
            problem = name_filter.table_problem(redact(pattern))
            partitioning.problem = problem or partitioning.problem
    return listing


def listing_of(folder: str, entries: Iterable[Entry], hidden: bool) -> Listing:
    """The listing of a local folder whose files are known already."""
    name_filter, found = NameFilter(dots=not hidden, markers=not hidden), EntrySorter()
    found.add(e for e in entries if name_filter.keeps_path(e[0].removeprefix(folder), ["**"]))
    partitioning = Partitioning(folder)
    listing = Listing(DEFAULT_STORAGE, partitioning)
    listing.extend(found.sorted())
    if not hidden:
        partitioning.problem = name_filter.table_problem(folder) or partitioning.problem
    return listing


def _add_plain_urls(listing: Listing, names: Iterator[str], lone: bool) -> str | None:
    """Add URLs up to the first that has to be listed, and return that one."""
    for url in names:
        if lone or is_pattern(url):
            return url
        is_folder, size = local.look_at(url) if is_local(url) else (False, None)
        if is_folder:
            return url
        listing.extend([(url, size)])
    return None


def _entries(named: Iterable[Named]) -> Iterable[Entry]:
    return (entry for _, entry in named)


async def find(
    ctx: Context,
    stats: StageCounters,
    pattern: str,
    storage: Storage,
    select: Callable[[Iterable[Named]], Iterable[Entry]] = _entries,
    on_versions: Callable[[dict[str, str]], None] = lambda _: None,
    name_filter: NameFilter | None = None,
) -> EntrySorter:
    """Lists one pattern. `select` gets the entries with their relative paths, and picks some."""
    found, name_filter = EntrySorter(), name_filter or NameFilter()
    tries, adding = partial(Tries, ctx, stats, storage, pattern, "list"), asyncio.Lock()

    def keep(named: Iterable[Named], versions: dict[str, str]) -> None:
        on_versions(versions)
        found.add(select(named))

    async def add(named: Iterable[Named], versions: dict[str, str]) -> None:
        async with adding:
            await ctx.threads.run(keep, named, versions)

    if is_local(pattern):
        await tries().until_done(lambda _: add(local.find(pattern, name_filter), {}))
    else:
        # That module imports fsspec, which is too slow for the loop.
        kind = await ctx.threads.run(resolve_name, f"{__name__}.remote:RemoteListing")
        await kind(ctx, tries, pattern, name_filter, add).run()
    return found
