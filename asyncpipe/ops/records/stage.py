"""A reader with random access. `index()` puts one of these in the place of a streaming reader."""

from abc import abstractmethod
from asyncio import Lock
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace

from asyncpipe.engine.context import Context, current_pass, input_key
from asyncpipe.engine.items import Cursor, Items, Origin, T, locate, record_of
from asyncpipe.engine.traits import Resume, Skips, Traits
from asyncpipe.errors import Error, FormatError, StorageError
from asyncpipe.formats import codecs
from asyncpipe.formats.record_index import Array
from asyncpipe.formats.records import in_file
from asyncpipe.ops.indexed import Block, Index, Picks
from asyncpipe.ops.layout import Layout
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Catalog, Part, open_catalog
from asyncpipe.ops.records.folder import IndexOptions
from asyncpipe.ops.seeded import shuffles_in
from asyncpipe.ops.sources.files import Listed
from asyncpipe.storage.file import File
from asyncpipe.storage.seeking import NotSeekableError


class IndexedReader(Listed[T], Interleave[T]):
    """A subclass has the streaming reader as its last base, and so that one's options."""

    _: KW_ONLY
    indexing: IndexOptions = field(default=IndexOptions(), compare=False)

    files_at_once = 16
    remedy = 'which waits for storage: make fewer requests with shuffle(block="auto")'
    resume_cost = None  # type: ignore[assignment]

    @abstractmethod
    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        """All that decides a file's index, beside its bytes. None if that can't be told."""

    @abstractmethod
    async def scan(self, ctx: Context, scan: Scan) -> None:
        """Adds the file's records to its index, and raises where the stream would."""

    @abstractmethod
    def fetch(self, ctx: Context, catalog: Catalog, picks: Picks) -> Items[T]: ...

    @abstractmethod
    def layout_of(self, catalog: Catalog, length: int | None) -> Layout: ...

    @property
    def signature(self) -> str:
        return f"{super().signature}.index()"

    @property
    def graph_line(self) -> str:
        return f"{self.name}  [indexed]"

    @property
    def traits(self) -> Traits:
        """What is skipped is settled before the first item, and a state has its checksum."""
        skips = Skips.NEVER if self.on_error == "raise" else Skips.REPEATABLY
        return replace(super().traits, resume=Resume.DIRECT, skips=skips)

    def why_not_before(self, call: str) -> str | None:
        if call == "split by key" or not (shuffles := shuffles_in(self)):
            return None
        return (
            f"{call}() goes by position, but '{next(iter(shuffles.values())).name}' gives the "
            "files a new order each epoch. Leave that out, and shuffle the records instead."
        )

    def tracker(self) -> None:  # type: ignore[override]
        return None

    async def index(self, ctx: Context) -> Index[T]:
        """An order or a length that left out the records after a fault would be wrong."""
        if (catalog := await self._catalog(ctx)).fault is not None:
            raise catalog.fault
        self._check_unchanged(ctx, catalog)
        ctx.memo.listings[self.name] = _Seen(len(catalog), catalog.summary)
        return self.index_of(catalog)

    def index_of(self, catalog: Catalog) -> Index[T]:
        return Index(
            len(catalog),
            items=lambda ctx, picks: self.fetch(ctx, catalog, picks),
            runs=lambda length: self.layout_of(catalog, length),
        )

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """Read in order, it meets a fault where the stream does."""
        catalog = await self._catalog(ctx)
        if catalog.fault is not None and not isinstance(cursor, Picks):
            self._check_unchanged(ctx, catalog)
            ctx = ctx.with_index(self.name, self.index_of(catalog))
        async for item in ctx.closing(super().run(ctx, cursor)):
            yield item
        if catalog.fault is not None and not ctx.drain.asked:
            raise catalog.fault

    def located(self, error: Exception, part: Part, origin: Origin) -> Error:
        if isinstance(error, FormatError) and not error.stage:
            error.args = in_file(part.origin[0], error.args[0]).args
        return locate(error, self.name, origin, part.value)

    async def report(self, ctx: Context, catalog: Catalog) -> None:
        """Counts and logs what the stream would in one pass, beside its errors."""

    def _check_unchanged(self, ctx: Context, catalog: Catalog) -> None:
        """Other records would move the parts of a split, and ranks compare only their first."""
        ctx.memo.check_input(input_key(self.input, self.number, False), catalog.summary)
        seen = ctx.memo.listings.get(self.name)
        if isinstance(seen, _Seen) and seen.summary != catalog.summary:
            message = (
                f"A file has changed or is gone: this loader began with {seen.summary}, and now "
                f"finds {catalog.summary}. Restore the file, or make a new loader."
            )
            raise catalog.fault or locate(StorageError(message), self.name)

    async def _catalog(self, ctx: Context) -> Catalog:
        """Each pass looks at the files once, or once for each lap that has them in a new order."""
        latest = current_pass.get(ctx).once((self.name, ctx.only_counts), _Latest)
        order = ctx.key if shuffles_in(self) else ()
        async with latest.lock:
            if latest.catalog is None or latest.order != order:
                try:
                    catalog = await open_catalog(ctx, self, self, await self.recipe(ctx))
                except StorageError as error:  # Of the indexes' folder.
                    error.stage = error.stage or self.name
                    raise
                latest.order, latest.catalog = order, catalog
                if not ctx.only_counts:
                    await self.report(ctx, catalog)
            return latest.catalog


@dataclass(frozen=True)
class _Seen:
    size: int
    summary: str

    def __len__(self) -> int:
        return self.size


class _Latest:
    def __init__(self) -> None:
        self.lock = Lock()
        self.order: tuple[int, ...] = ()
        self.catalog: Catalog | None = None


def origins_of(
    ctx: Context, catalog: Catalog, block: Block, owners: Array, numbers: Array
) -> Iterator[Origin]:
    """The same that the stream gives these records, so that `ap.rng()` is the same too."""
    origins = _numbered(catalog.parts, ctx.laps, block, owners, numbers)
    return map(record_of, origins, numbers.tolist()) if catalog.has_made_files else origins


def _numbered(
    parts: list[Part], laps: tuple[int, ...], block: Block, owners: Array, numbers: Array
) -> Iterator[Origin]:
    pairs = zip(owners.tolist(), numbers.tolist(), strict=True)
    if block.draws is None:
        return ((*parts[owner].origin, number, *laps) for owner, number in pairs)
    drawn = zip(pairs, block.draws.tolist(), strict=True)
    return ((*parts[owner].origin, number, *laps, -1 - draw) for (owner, number), draw in drawn)


def refuse_compressed(codec: codecs.Codec | None, way_out: str) -> None:
    if codec is not None:
        raise NotSeekableError(
            f"It is compressed with {codec.name}, so it can't seek, which index() needs. "
            f"{way_out}, or leave out index() and shuffle through a buffer, as in shuffle(1000)."
        )
