"""A pipeline's output, kept in memory."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncpipe.engine.context import Context, input_key
from asyncpipe.engine.items import Origin, checksum
from asyncpipe.engine.stage import Operator
from asyncpipe.ops.files import Listed
from asyncpipe.ops.indexed import Index
from asyncpipe.ops.shard import share_made

T = TypeVar("T")


class _Kept:
    """The latest whole pass. All loaders of the pipeline share it, and a pickle leaves it out."""

    def __init__(self) -> None:
        self.by_input: dict[int, tuple[object, list[tuple[Any, Origin]], str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


@dataclass(frozen=True, eq=False)
class Materialize(Listed[T], Operator[T]):
    kept: _Kept = field(default_factory=_Kept)
    keeps_values = True

    @property
    def signature(self) -> str:
        return "materialize"

    @property
    def replays(self) -> bool:
        return True

    async def index(self, ctx: Context) -> Index[T]:
        wanted = ctx.key[0], share_made(self, ctx)
        made, items, summary = self.kept.by_input.get(self.input, (None, [], ""))
        if made != wanted:
            items, crc = [], 0
            async with ctx.as_epoch_0().open(self.upstream, None) as upstream:
                async for value, _, origin in upstream:
                    items.append((value, origin))
                    crc = checksum(origin, crc)
            summary = f"{len(items)} kept items ({crc:08x})"
            self.kept.by_input[self.input] = wanted, items, summary
        ctx.memo.listings[self.name] = items
        ctx.memo.check_input(input_key(self), summary)
        return Index(len(items), items.__getitem__)
