"""A pipeline's output, kept in memory."""

from contextlib import aclosing
from dataclasses import field
from typing import Any, NamedTuple

from asyncpipe.engine.context import Context, input_key
from asyncpipe.engine.copying import private_copy
from asyncpipe.engine.items import Origin, T, checksum
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.ops.cache.base import STORES, Variant, skipped_above, variant
from asyncpipe.ops.indexed import Index
from asyncpipe.ops.sources.files import Listed


class _KeptItems(NamedTuple):
    variant: Variant
    items: list[tuple[Any, Origin]]
    summary: str
    skipped: int


class _KeptByInput(dict[int, _KeptItems]):
    """The latest complete pass. All loaders of the pipeline share it, and it pickles as empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeptByInput, ()


class Materialize(Listed[T], UnaryStage[T]):
    kept: _KeptByInput = field(default_factory=_KeptByInput, compare=False)
    traits = STORES
    signature = "materialize"
    resume_cost = "runs all that is above it, in a new process"

    async def index(self, ctx: Context) -> Index[T]:
        wanted = variant(self, ctx)
        kept = self.kept.get(self.input)
        counted = ctx.once(("skips counted", self.name), list[bool])  # Only once in each pass.
        if kept is None or kept.variant != wanted:
            kept = self.kept[self.input] = await self._make(ctx, wanted)
        elif not counted:
            ctx.stats[self.name].skipped += kept.skipped
        counted.append(True)
        items = ctx.memo.listings[self.name] = kept.items
        ctx.memo.check_input(input_key(self.input, self.number, self.divided), kept.summary)

        def fetch(number: int) -> tuple[T, Origin]:
            value, origin = items[number]
            return private_copy(value), origin  # A later stage may change it in place.

        return Index(len(items), fetch)

    async def _make(self, ctx: Context, wanted: Variant) -> _KeptItems:
        items, crc, before = [], 0, skipped_above(self, ctx)
        async with aclosing(self.upstream.open(ctx.as_epoch_0(), None)) as upstream:
            async for value, _, origin in upstream:
                items.append((private_copy(value), origin))  # The stage above may reuse it.
                crc = checksum(origin, crc)
        summary = f"{len(items)} kept items ({crc:08x})"
        return _KeptItems(wanted, items, summary, skipped_above(self, ctx) - before)
