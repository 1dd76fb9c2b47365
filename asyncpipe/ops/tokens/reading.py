"""Reads spans of a corpus's tokens: by ranges from anywhere, or gathered from maps."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import FormatError
from asyncpipe.ops.tokens.corpus import Corpus, TokenFile
from asyncpipe.storage.mapped import MappedFiles
from asyncpipe.storage.scattered import Ranges, ScatteredReads
from asyncpipe.storage.urls import redact

_GATHERED_BYTES = 2 << 20


class Wanted(NamedTuple):
    """Spans of tokens in the order of their use. Each has a note to hand back."""

    starts: Array
    ends: Array
    notes: list[Any]
    groups: Array | None


Spans = AsyncGenerator[tuple[Any, Array], None]  # Each one's note and tokens.


async def read_ranges(
    ctx: Context, stats: StageCounters, corpus: Corpus, wanted: AsyncGenerator[Wanted, None]
) -> Spans:
    facts = [(part.number, part.array.offset, part.array.dtype.itemsize) for part in corpus.parts]
    table = np.array(facts, np.int64)

    async def ranges() -> AsyncGenerator[Ranges, None]:
        async with aclosing(wanted):
            async for starts, ends, notes, groups in wanted:
                spans, parts, lows, highs = corpus.pieces(starts, ends)
                files, offsets, widths = table[parts].T
                is_last = np.append(spans[1:] != spans[:-1], True).tolist()
                own = map(notes.__getitem__, spans.tolist())
                yield Ranges(
                    files,
                    offsets + lows * widths,
                    (highs - lows) * widths,
                    list(zip(own, parts.tolist(), is_last, strict=True)),
                    None if groups is None else groups[spans],
                )

    held: list[Array] = []
    reads = ScatteredReads(ctx, stats, corpus.streams(ctx, stats))
    async with aclosing(reads.read(ranges())) as pieces:
        async for (note, number, is_last), data in pieces:
            if isinstance(data, Exception):
                raise data
            part = corpus.parts[number]
            stored = _checked(np.frombuffer(data, part.array.dtype), corpus, part)
            held.append(stored.astype(np.int64))
            if is_last:
                yield note, held.pop() if len(held) == 1 else np.concatenate(held)
                held.clear()


class MappedWindows:
    """Windows of files on a local disk. NumPy copies them without the GIL, page faults and all."""

    def __init__(self, ctx: Context, corpus: Corpus, length: int) -> None:
        self._maps = ctx.outermost.resources.get("mapped files", MappedFiles)
        self._corpus, self._length = corpus, length
        common = np.result_type(*(part.array.dtype for part in corpus.parts))
        self._dtype = common if common.kind in "iu" else np.int64

    def take(self, starts: Array) -> Array:
        """A row for each start, no wider than the files need. Blocks."""
        corpus, length = self._corpus, self._length
        if len(corpus.parts) == 1:
            return self._rows(0, starts, length)
        rows = np.empty((len(starts), length), self._dtype)
        owners = corpus.part_at(starts)
        crosses = starts + length > corpus.firsts[owners + 1]
        order = np.flatnonzero(~crosses)
        order = order[owners[order].argsort(kind="stable")]
        numbers, firsts = np.unique(owners[order], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            rows[own] = self._rows(number, starts[own] - corpus.firsts[number], length)
        for row in np.flatnonzero(crosses).tolist():
            start, at = starts[row : row + 1], 0
            for _, number, low, high in zip(*corpus.pieces(start, start + length), strict=True):
                if count := int(high - low):
                    rows[row, at : at + count] = self._rows(number, np.array([low]), count)[0]
                    at += count
        return rows

    async def read(self, ctx: Context, wanted: AsyncGenerator[Wanted, None]) -> Spans:
        async def gather(starts: Array) -> Array:
            return await ctx.threads.run(self.take, starts)

        async with aclosing(wanted):
            async for starts, _, notes, _ in wanted:
                room = ctx.scaled(min(_GATHERED_BYTES, ctx.stage_memory // 4))
                step, left = max(1, room // (8 * self._length)), iter(notes)
                jobs = [starts[at : at + step] for at in range(0, len(starts), step)]
                async with aclosing(fetched_ahead(ctx, jobs, gather, 1)) as gathered:
                    async for _, rows in gathered:
                        for row in rows:
                            yield next(left), row.astype(np.int64)

    def _rows(self, number: int, starts: Array, length: int) -> Array:
        corpus = self._corpus
        part = corpus.parts[number]
        dtype, path, info = part.array.dtype, corpus[part.number].url, corpus.infos[part.number]
        offsets = part.array.offset + starts * dtype.itemsize
        rows = self._maps.rows(path, info, offsets, length * dtype.itemsize)
        return _checked(rows.view(dtype), corpus, part)


def _checked(tokens: Array, corpus: Corpus, part: TokenFile) -> Array:
    if tokens.itemsize == 8 and tokens.dtype.kind == "u" and int(tokens.max(initial=0)) >> 63:
        raise FormatError(
            f"{redact(corpus[part.number].url)} holds {tokens.max()}, which does not fit in int64. "
            "Check that it holds tokens, and that dtype= is right."
        )
    return tokens
