"""Runs many small searches in files, whose next read depends on the last.

They advance in rounds. Each round fetches, all at once, the pages that any of them is waiting for.
"""

from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import FormatError
from asyncpipe.storage.client import Stream
from asyncpipe.storage.scattered import Ranges, ScatteredReads
from asyncpipe.storage.urls import redact

_PAGE = 8 << 10
_KEPT_BYTES = 16 << 20

Spans: TypeAlias = list[tuple[int, int]]
# It does no I/O: it yields the starts and ends of ranges within its file, and is sent their bytes.
Lookup: TypeAlias = Generator[Spans, list[bytes], T]
_Waiting: TypeAlias = tuple[int, int, Lookup[Any], Spans | None]  # With its number and its file's.


class Lookups:
    """`stream_of` gives the stream for a file's number, whose version must be known already."""

    def __init__(self, ctx: Context, stream_of: Callable[[int], Stream]) -> None:
        self._ctx = ctx
        self._stream_of = stream_of
        self._pages: OrderedDict[tuple[int, int], bytes] = OrderedDict()

    async def run(self, jobs: Iterable[tuple[int, Lookup[T]]]) -> list[T]:
        """The result of each lookup, in the file with that number."""
        ctx = self._ctx
        waiting: list[_Waiting] = [(at, *job, None) for at, job in enumerate(jobs)]
        results: list[Any] = [None] * len(waiting)
        while waiting:
            missing: set[tuple[int, int]] = set()
            waiting = await ctx.threads.run(self._advance, waiting, results, missing)
            if missing:
                reads = ScatteredReads(ctx, StageCounters(), self._stream_of)
                async with aclosing(reads.read(self._ranges(sorted(missing)))) as pages:
                    async for key, data in pages:
                        if isinstance(data, Exception):
                            raise data
                        self._pages[key] = data
        kept = ctx.scaled(min(_KEPT_BYTES, ctx.stage_memory // 4)) // _PAGE
        while len(self._pages) > kept:
            self._pages.popitem(last=False)
        return results

    def _advance(
        self, waiting: list[_Waiting], results: list[Any], missing: set[tuple[int, int]]
    ) -> list[_Waiting]:
        """Runs each as far as the pages at hand allow. Returns those that have not ended."""
        left: list[_Waiting] = []
        for at, file, lookup, spans in waiting:
            try:
                spans = next(lookup) if spans is None else spans
                while (found := self._read(file, spans, missing)) is not None:
                    spans = lookup.send(found)
                left.append((at, file, lookup, spans))
            except StopIteration as end:
                results[at] = end.value
            except FormatError as error:
                raise FormatError(f"{redact(self._stream_of(file).file.url)}: {error}") from None
        return left

    def _read(self, file: int, spans: Spans, missing: set[tuple[int, int]]) -> list[bytes] | None:
        pages, found = self._pages, []
        for start, end in spans:
            first, at = divmod(start, _PAGE)
            if end - start + at <= _PAGE and (page := pages.get((file, first))):
                found.append(page[at : at + end - start])
                continue
            keys = [(file, n) for n in range(first, -(-end // _PAGE))] if end > start else []
            if absent := [key for key in keys if key not in pages]:
                missing.update(absent)
            else:
                found.append(b"".join(map(pages.__getitem__, keys))[at : at + end - start])
        return found if len(found) == len(spans) else None

    async def _ranges(self, keys: list[tuple[int, int]]) -> AsyncGenerator[Ranges, None]:
        files, numbers = np.array(keys, np.int64).T
        ends = np.array([self._stream_of(file).size for file, _ in keys], np.int64)
        yield Ranges(files, numbers * _PAGE, np.minimum(_PAGE, ends - numbers * _PAGE), keys)
