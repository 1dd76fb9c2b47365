"""Where documents begin and end: by what the format says, or by a token that marks them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import FormatError
from asyncpipe.ops.tokens.corpus import Corpus, TokenFile
from asyncpipe.storage.lookups import Lookup, Lookups
from asyncpipe.storage.scattered import Ranges, ScatteredReads
from asyncpipe.storage.urls import redact

_LEAST_STRETCH, _MOST_STRETCHES = 2048, 1 << 21
_SCANNED_TOKENS = 1 << 19
_LOOKED_AT_TOKENS = 1 << 22


class Mark(NamedTuple):
    """A token that ends each document, or else begins it."""

    token: int
    ends: bool

    def __str__(self) -> str:
        return f"{'eos' if self.ends else 'bos'}={self.token}"

    def starts_in(self, tokens: Array) -> Array:
        return np.flatnonzero(tokens == self.token) + self.ends


class StoredDocuments:
    """Those of Megatron's index, or the rows of an array. None spans two files."""

    def __init__(self, corpus: Corpus, way_out: str) -> None:
        self._corpus = corpus
        counts = [0]
        for array, number, index, _ in corpus.parts:
            if index is None and array.row is None:
                raise FormatError(
                    f"{redact(corpus[number].url)} is {array.kind}, which does not say where "
                    f"documents end. {way_out}"
                )
            counts.append(index.documents if index else array.tokens // (array.row or 1))
        self._firsts = np.cumsum(counts, dtype=np.int64)
        self.size = int(self._firsts[-1])

    async def spans(self, lookups: Lookups, numbers: Array) -> tuple[Array, Array]:
        """The starts and ends of these documents."""
        parts, owners = self._corpus.parts, self._firsts.searchsorted(numbers, "right") - 1
        within = zip(owners.tolist(), (numbers - self._firsts[owners]).tolist(), strict=True)
        found = await lookups.run((parts[n].idx_number, _span(parts[n], at)) for n, at in within)
        starts, ends = np.array(found, np.int64).T + self._corpus.firsts[owners]
        return starts, ends

    async def starts_within(self, lookups: Lookups, starts: Array, ends: Array) -> list[Array]:
        """For each span, where documents begin in it, counted from its start."""
        corpus = self._corpus
        pieces = corpus.pieces(starts, ends)
        spans, owners, lows, highs = (each.tolist() for each in pieces)
        shifts = (corpus.firsts[pieces.parts] - starts[pieces.spans]).tolist()
        parts = [corpus.parts[n] for n in owners]
        jobs = zip((p.idx_number for p in parts), map(_starts, parts, lows, highs), strict=True)
        found: dict[int, Array] = {}
        for span, shift, own in zip(spans, shifts, await lookups.run(jobs), strict=True):
            found[span] = np.append(found[span], own + shift) if span in found else own + shift
        return list(found.values())


def _span(part: TokenFile, number: int) -> Lookup[tuple[int, int]]:
    if part.idx is not None:
        return (yield from part.idx.document(number))
    row = part.array.row or 0
    return number * row, (number + 1) * row


def _starts(part: TokenFile, start: int, end: int) -> Lookup[Array]:
    if part.idx is not None:
        return (yield from part.idx.starts_within(start, end))
    row = part.array.row or 1
    return np.arange(start + -start % row, end, row)


class MarkedDocuments:
    """Found by reading the corpus once. They run across files, as those of llm.c's shards do.

    It keeps only a count of the marks in each stretch of tokens, and there are at most so many
    stretches. To find a mark, it reads that stretch again.
    """

    def __init__(self, corpus: Corpus, mark: Mark) -> None:
        self._corpus, self._mark = corpus, mark
        self._stretch = max(_LEAST_STRETCH, -(-corpus.tokens // _MOST_STRETCHES))
        stretches = -(-np.diff(corpus.firsts) // self._stretch)
        self._firsts = np.cumsum(np.append(0, stretches))  # Each file's first stretch.
        self._before = np.zeros(self._firsts[-1] + 1, np.int64)  # The marks before each stretch.
        self._skipped = (
            0  # 1 if the first mark is the corpus's first token, and so divides nothing.
        )
        self.size = 0

    async def scan(self, ctx: Context, stats: StageCounters) -> None:
        corpus, mark = self._corpus, self._mark
        streams = corpus.streams(ctx, stats)
        async with aclosing(ScatteredReads(ctx, stats, streams).read(self._everything())) as chunks:
            async for (part, first), data in chunks:
                if isinstance(data, Exception):
                    raise data
                await ctx.threads.run(self._count, np.frombuffer(data, part.array.dtype), first)
        marks = int(np.cumsum(self._before, out=self._before)[-1])
        if corpus.tokens and not marks:
            raise FormatError(
                f"{mark} is nowhere in {redact(corpus[0].url)} or any other file. Check that it is "
                "the tokenizer's, and that dtype= is right."
            )
        if marks:
            first, last = await self._starts(Lookups(ctx, streams), np.array([0, marks - 1]))
            self._skipped = int(first == 0)
            self.size = marks - self._skipped + int(last < corpus.tokens)

    async def spans(self, lookups: Lookups, numbers: Array) -> tuple[Array, Array]:
        """The starts and ends of these documents."""
        marks, places = np.unique(np.append(numbers - 1, numbers), return_inverse=True)
        marks += self._skipped
        edges = np.where(marks < 0, 0, self._corpus.tokens)
        exist = np.flatnonzero((marks >= 0) & (marks < self._before[-1]))
        at_once = max(1, _LOOKED_AT_TOKENS // self._stretch)
        for start in range(0, len(exist), at_once):
            own = exist[start : start + at_once]
            edges[own] = await self._starts(lookups, marks[own])
        return edges[places[: len(numbers)]], edges[places[len(numbers) :]]

    async def _everything(self) -> AsyncGenerator[Ranges, None]:
        """In chunks of whole stretches. Each note has the file, and the chunk's first stretch."""
        step = max(1, _SCANNED_TOKENS // self._stretch) * self._stretch
        for part, first in zip(self._corpus.parts, self._firsts.tolist(), strict=False):
            array, width = part.array, part.array.dtype.itemsize
            starts = np.arange(0, array.tokens, step)
            sizes = np.minimum(step, array.tokens - starts) * width
            notes = [(part, first + start // self._stretch) for start in starts.tolist()]
            files = np.full(len(starts), part.number)
            yield Ranges(files, array.offset + starts * width, sizes, notes)

    def _count(self, tokens: Array, first: int) -> None:
        counts = np.bincount(np.flatnonzero(tokens == self._mark.token) // self._stretch)
        self._before[first + 1 : first + 1 + len(counts)] = counts

    async def _starts(self, lookups: Lookups, marks: Array) -> Array:
        """Where the documents begin that the marks with these numbers divide off."""
        stretches = self._before.searchsorted(marks, "right") - 1
        owners = self._firsts.searchsorted(stretches, "right") - 1
        starts = (stretches - self._firsts[owners]) * self._stretch
        parts = [self._corpus.parts[n] for n in owners.tolist()]
        found = map(self._find, parts, starts.tolist(), (marks - self._before[stretches]).tolist())
        within = await lookups.run(zip((part.number for part in parts), found, strict=True))
        return np.asarray(self._corpus.firsts[owners] + starts + within)

    def _find(self, part: TokenFile, start: int, number: int) -> Lookup[int]:
        _, dtype, offset, tokens, _ = part.array
        end = min(tokens, start + self._stretch)
        (data,) = yield [(offset + start * dtype.itemsize, offset + end * dtype.itemsize)]
        return int(self._mark.starts_in(np.frombuffer(data, dtype))[number])


def with_boundaries(tokens: Array, starts: Array) -> dict[str, Array]:
    """As a row of `pack`: positions restart with each piece, and segments count from 1."""
    inside = np.unique(starts[(starts > 0) & (starts < len(tokens))])
    edges = np.concatenate([[0], inside, [len(tokens)]])
    lengths = edges[1:] - edges[:-1]
    return {
        "input_ids": tokens,
        "position_ids": np.arange(len(tokens)) - edges[:-1].repeat(lengths),
        "segment_ids": np.arange(1, len(edges)).repeat(lengths),
    }
