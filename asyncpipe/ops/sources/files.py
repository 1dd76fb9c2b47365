"""The source of `File`s."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin
from asyncpipe.engine.stage import LengthQuery, Probe
from asyncpipe.engine.traits import FileUse, Flow, Traits
from asyncpipe.ops.indexed import Index, Indexed
from asyncpipe.ops.sources.hidden_files import hidden_urls
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.listing import Listing, list_files
from asyncpipe.storage.urls import redact

T = TypeVar("T")


class Listed(Indexed[T]):
    """A source that has to be listed to know its length. It keeps that in `memo.listings`."""

    def length(self, query: LengthQuery) -> int | None:
        # What another rank has made and kept can't be counted here.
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
        """With `format_2`, as it was listed for states of that format, with hidden names."""

    def listed_as(self, format: int) -> str:
        return self.name if format > 2 else f"{self.name}, with hidden names"

    async def listing(self, ctx: Context) -> Any:
        # Listed once for each loader: a folder that grows does not move its epochs about.
        listings, key = ctx.memo.listings, self.listed_as(ctx.format)
        for each in (self.name, key):
            if each not in listings:
                listings[each] = await self.list_with(ctx, self.storage, format_2=each != self.name)
        if key != self.name:
            hidden_urls(ctx).update(
                await ctx.threads.run(listings[key].beyond, listings[self.name])
            )
        return listings[key]


@dataclass(frozen=True, eq=False, repr=False)
class Files(FileSource[File]):
    patterns: tuple[str, ...]
    storage: Storage
    folder: str | None = None  # One that holds them all, if they are local.
    in_a_list: bool = False

    @property
    def signature(self) -> str:
        return "files"

    async def list_with(self, ctx: Context, storage: Storage, format_2: bool = False) -> Listing:
        stats = ctx.stats[self.name]
        return await list_files(ctx, stats, self.patterns, storage, self.in_a_list, format_2)

    async def index(self, ctx: Context) -> Index[File]:
        listing = await self.listing(ctx)
        ctx.memo.check_input(self.input, listing.summary)

        def fetch(number: int) -> tuple[File, Origin]:
            file = listing[number]
            return file, (redact(file.url), "", self.input, number)

        return Index(len(listing), fetch)


@dataclass(frozen=True, eq=False)
class ListOnly(Probe[File]):
    """Has its upstream list its files, and gives none of them."""

    async def run(self, ctx: Context, cursor: Cursor) -> Items[File]:
        assert isinstance(self.upstream, Listed)
        await self.upstream.index(ctx)
        return
        yield
