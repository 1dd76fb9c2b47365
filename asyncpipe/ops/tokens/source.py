"""The source of a corpus's documents, or of windows that run across them."""

import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items, locate
from asyncpipe.engine.log import logger
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import FormatError, StorageError
from asyncpipe.ops.indexed import BLOCK, Index, PickedRows, Picks
from asyncpipe.ops.layout import Layout
from asyncpipe.ops.sources.files import FileSource
from asyncpipe.ops.tokens.corpus import Corpus, open_corpus
from asyncpipe.ops.tokens.documents import Mark, MarkedDocuments, StoredDocuments, with_boundaries
from asyncpipe.ops.tokens.reading import MappedWindows, Wanted, read_ranges
from asyncpipe.storage.file import Storage
from asyncpipe.storage.lookups import Lookups
from asyncpipe.storage.reading.local_disks import is_on_local_disk
from asyncpipe.storage.urls import common_folder, is_local

_RUN_BYTES, _RUN_ITEMS = 1 << 20, 1024
_LOOKUP_BYTES = 32 << 10  # The pages of an index that finding one item may take.
_NAME_THE_MARK = "eos= with the token that ends each document, or bos= with the one that begins it."

Documents = StoredDocuments | MarkedDocuments


class Tokens(FileSource[Any]):
    dtype: str | None  # As raw files are stored.
    window: int | None  # None for documents.
    stride: int
    boundaries: bool
    mark: Mark | None
    on_disk: bool = field(compare=False)

    traits = Traits(Flow.SOURCE, looks_ahead=True)
    remedy = 'which reads at random: use shuffle(block="auto"), or copy the files to a local disk'

    @property
    def signature(self) -> str:
        options = [
            self.window and f"length={self.window}, stride={self.stride}",
            self.dtype and f"dtype={self.dtype!r}",
            self.boundaries and "boundaries=True",
            self.mark and str(self.mark),
        ]
        return f"tokens({', '.join(each for each in options if each)})"

    @property
    def arrays(self) -> tuple[Any, ...]:
        if self.window is None or self.boundaries or not self.on_disk:
            return ()
        return (np.broadcast_to(np.int64(0), (1, self.window)),)  # It stands for the rows' form.

    def why_not_before(self, call: str) -> str | None:
        """One shared token is fine: it is only a target in one window, and an input in the next."""
        if call == "sample" or self.window is None or self.stride >= self.window - 1:
            return None
        return (
            f"The windows of '{self.name}' overlap, so the parts of a split() would share tokens. "
            "Split the documents and write each part with write_tokens(), or cut the windows with "
            f"take(n) and skip(n + {-(-self.window // self.stride)})."
        )

    def listed_as(self, format: int) -> str:
        """The listing under its own name has its files, and this one its items."""
        return f"items of {self.name}"

    async def list_with(self, ctx: Context, storage: Storage, format_2: bool = False) -> Corpus:
        dtype = None if self.dtype is None else np.dtype(self.dtype)
        with self._named_in_errors():
            return await open_corpus(ctx, ctx.stats[self.name], self.patterns, storage, dtype)

    async def listing(self, ctx: Context) -> Corpus:
        if self.name not in ctx.memo.listings:
            ctx.memo.listings[self.name] = await self.list_with(ctx, self.storage)
        corpus: Corpus = ctx.memo.listings[self.name]
        return corpus

    async def index(self, ctx: Context) -> Index[Any]:
        corpus = await self.listing(ctx)
        ctx.memo.check_input(self.input, corpus.summary)
        with self._named_in_errors():
            documents = await self._documents(ctx, corpus)
        size = self._count(ctx, corpus, documents)
        ctx.memo.listings[self.listed_as(ctx.format)] = range(size)
        mapped = MappedWindows(ctx, corpus, self.window) if self.window and self.on_disk else None

        def take(numbers: Array) -> Array:
            assert mapped is not None
            with self._named_in_errors():
                return mapped.take(numbers * self.stride)

        def runs(length: int | None) -> Layout:
            stored = max(1, sum(corpus.infos[part.number].size or 0 for part in corpus.parts))
            return Layout.of(size, length or min(_RUN_ITEMS, max(1, _RUN_BYTES * size // stored)))

        return Index(
            size,
            items=partial(self._items, corpus, documents, mapped),
            rows=lambda block: PickedRows(take, block, self.input, len(corpus.parts)),
            runs=runs,
        )

    async def _documents(self, ctx: Context, corpus: Corpus) -> Documents | None:
        """None for windows that need no more than their own tokens."""
        if (mark := self.mark) is not None and corpus.parts:
            widest = max((np.iinfo(part.array.dtype) for part in corpus.parts), key=lambda i: i.max)
            if not widest.min <= mark.token <= widest.max:
                raise FormatError(f"{mark} can't occur in files of {widest.dtype}. Check it.")
        if self.window is not None and (self.mark is not None or not self.boundaries):
            return None
        if self.mark is None:
            give = "Give length= for windows, or" if self.window is None else "Give"
            return await ctx.threads.run(StoredDocuments, corpus, f"{give} {_NAME_THE_MARK}")
        if corpus.scanned is None:
            documents = MarkedDocuments(corpus, self.mark)
            await documents.scan(ctx, ctx.stats[self.name])
            corpus.scanned = documents
        scanned: MarkedDocuments = corpus.scanned
        return scanned

    def _count(self, ctx: Context, corpus: Corpus, documents: Documents | None) -> int:
        if self.window is None:
            assert documents is not None
            return documents.size
        if corpus.tokens < self.window and ctx.memo.first_time(f"{self.name} has no window"):
            logger.warning(
                "Stage '%s' gives nothing: its files hold %d tokens, and a window takes %d.",
                *(self.name, corpus.tokens, self.window),
            )
        return max(0, (corpus.tokens - self.window) // self.stride + 1)

    async def _items(
        self,
        corpus: Corpus,
        documents: Documents | None,
        mapped: MappedWindows | None,
        ctx: Context,
        picks: Picks,
    ) -> Items[Any]:
        wanted, stats = self._wanted(ctx, corpus, documents, picks), ctx.stats[self.name]
        spans = mapped.read(ctx, wanted) if mapped else read_ranges(ctx, stats, corpus, wanted)
        drain, laps, mark = ctx.drain, ctx.laps, self.mark
        with self._named_in_errors():
            async with aclosing(spans):
                async for (number, draw, starts), tokens in spans:
                    if drain.asked:
                        return
                    value: Any = tokens
                    if self.boundaries:
                        value = with_boundaries(tokens, mark.starts_in(tokens) if mark else starts)
                    origin = "", "", self.input, number, *laps
                    yield value, None, origin if draw is None else (*origin, -1 - draw)

    async def _wanted(
        self, ctx: Context, corpus: Corpus, documents: Documents | None, picks: Picks
    ) -> AsyncGenerator[Wanted, None]:
        lookups = Lookups(ctx, corpus.streams(ctx, ctx.stats[self.name]))
        most = ctx.scaled(min(BLOCK, max(16, ctx.stage_memory // _LOOKUP_BYTES)))
        for positions, draws, groups in picks.growing(most):
            if ctx.drain.asked:
                return
            if len(numbers := positions.astype(np.int64)):
                within: Any = repeat(None)
                if self.window is None:
                    assert documents is not None
                    starts, ends = await documents.spans(lookups, numbers)
                else:
                    starts, ends = numbers * self.stride, numbers * self.stride + self.window
                    if isinstance(documents, StoredDocuments):
                        within = await documents.starts_within(lookups, starts, ends)
                drawn = repeat(None) if draws is None else draws.tolist()
                notes = list(zip(numbers.tolist(), drawn, within, strict=False))
                yield Wanted(starts, ends, notes, groups)
            if ctx.pacer.due():
                await ctx.pacer.pause()

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (FormatError, StorageError) as error:
            if error.stage is None:
                locate(error, self.name)
            raise


def are_on_disk(patterns: tuple[str, ...]) -> bool:
    """Not on a network mount, where page faults would fetch only a window or two at a time."""
    if not all(map(is_local, patterns)):
        return False
    fixed = {common_folder((os.path.dirname(pattern) + "/",)) for pattern in patterns}
    return all(is_on_local_disk(folder) for folder in fixed)
