"""A pipeline's output, kept in memory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from asyncpipe.engine.context import Context, input_key
from asyncpipe.engine.copying import private_copy
from asyncpipe.engine.items import Origin, checksum
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.ops.cache.keeping import Variant, skipped_above, variant
from asyncpipe.ops.indexed import Index
from asyncpipe.ops.sources.files import Listed

T = TypeVar("T")


class _Pass(NamedTuple):
    variant: Variant
    items: list[tuple[Any, Origin]]
    summary: str
    skipped: int


class _Kept:
    """The latest whole pass. All loaders of the pipeline share it, and a pickle leaves it out."""

    def __init__(self) -> None:
        self.by_input: dict[int, _Pass] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


@dataclass(frozen=True, eq=False)
class Materialize(Listed[T], UnaryStage[T]):
    kept: _Kept = field(default_factory=_Kept)
    keeps_values = True

    @property
    def signature(self) -> str:
        return "materialize"

    @property
    def replays(self) -> bool:
        return True

    async def index(self, ctx: Context) -> Index[T]:
        wanted = variant(self, ctx)
        kept = self.kept.by_input.get(self.input)
        counted = ctx.once(("skips counted", self.name), list[bool])  # A pass may ask again.
        if kept is None or kept.variant != wanted:
            kept = self.kept.by_input[self.input] = await self._make(ctx, wanted)
        elif not counted:
            ctx.stats[self.name].skipped += kept.skipped
        counted.append(True)
        items = ctx.memo.listings[self.name] = kept.items
        ctx.memo.check_input(input_key(self), kept.summary)

        def fetch(number: int) -> tuple[T, Origin]:
            value, origin = items[number]
            return private_copy(value), origin  # A later stage may change it in place.

        return Index(len(items), fetch)

    async def _make(self, ctx: Context, wanted: Variant) -> _Pass:
        items, crc, before = [], 0, skipped_above(self, ctx)
        async with ctx.as_epoch_0().open(self.upstream, None) as upstream:
            async for value, _, origin in upstream:
                items.append((private_copy(value), origin))  # Its maker may use it again.
                crc = checksum(origin, crc)
        summary = f"{len(items)} kept items ({crc:08x})"
        return _Pass(wanted, items, summary, skipped_above(self, ctx) - before)
