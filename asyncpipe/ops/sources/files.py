"""The source of `File`s."""

from abc import abstractmethod
from typing import Any, Protocol

from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field
from asyncpipe.engine.items import Origin, T
from asyncpipe.engine.stage import LengthQuery
from asyncpipe.engine.traits import FileUse, Flow, Traits
from asyncpipe.ops.indexed import Index, Indexed
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing, list_files
from asyncpipe.storage.urls import redact


def hidden_urls(ctx: Context) -> set[str]:
    """The hidden files of an epoch that release 0.1.0 began. Its cursors, shuffles and shards count
    them, so it is finished with them, and later epochs leave them out."""
    return ctx.once("hidden files", set)


class FileReader(Protocol):
    """What a stage must have if its traits say that it reads files."""

    storage: Storage | None  # For inputs that are paths or URLs.
    field: Field | None  # Where in an input the file is, or None if the input is the file.


class Listed(Indexed[T]):
    """A stage whose length is known only once its items are in `memo.listings`."""

    def length(self, query: LengthQuery) -> int | None:
        # Other ranks' shares are materialized there, so their lengths are unknown here.
        return None if self.divided and query.rank_info.world_size > 1 else query.listed(self)

    def listed_as(self, format: int) -> str:
        """Its key in `memo.listings`, for an epoch in this state format."""
        return self.name


class FileSource(Listed[T]):
    """A source of the files that `patterns` name."""

    patterns: tuple[str, ...]
    storage: Storage

    traits = Traits(Flow.SOURCE, files=FileUse.GIVES)

    @abstractmethod
    async def list_with(self, ctx: Context, storage: Storage, format_2: bool = False) -> Listing:
        """With `format_2`, lists as release 0.1.0 did, which included hidden files."""

    def sample(self, file: File, listing: Any, number: int) -> Any:
        return file

    def listed_as(self, format: int) -> str:
        return self.name if format > 2 else f"{self.name}, with hidden names"

    async def listing(self, ctx: Context) -> Any:
        # Listed once for each loader, so files added later don't change its epochs.
        listings, key = ctx.memo.listings, self.listed_as(ctx.format)
        for each in (self.name, key):
            if each not in listings:
                listings[each] = await self.list_with(ctx, self.storage, format_2=each != self.name)
        if key != self.name:
            hidden = await ctx.threads.run(listings[key].beyond, listings[self.name])
            hidden_urls(ctx).update(hidden)
        return listings[key]

    async def index(self, ctx: Context) -> Index[T]:
        listing = await self.listing(ctx)
        ctx.memo.check_input(self.input, listing.summary)

        def fetch(number: int) -> tuple[T, Origin]:
            file = listing[number]
            return self.sample(file, listing, number), (redact(file.url), "", self.input, number)

        return Index(len(listing), fetch)


class Files(FileSource[File]):
    folder: str | None = None  # A folder that holds them all, if they are local.
    in_a_list: bool = False  # Whether they were given as a list. See partitions in sources.md.

    signature = "files"

    async def list_with(self, ctx: Context, storage: Storage, format_2: bool = False) -> Listing:
        stats = ctx.stats[self.name]
        return await list_files(ctx, stats, self.patterns, storage, self.in_a_list, format_2)
