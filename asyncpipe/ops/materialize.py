"""A pipeline's output, kept in memory."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Origin, checksum
from asyncpipe.engine.stage import Operator
from asyncpipe.ops.files import Listed
from asyncpipe.ops.indexed import Index

T = TypeVar("T")


class _Kept:
    """The latest whole pass. All loaders of the pipeline share it, and a pickle leaves it out."""

    def __init__(self) -> None:
        self.by_input: dict[int, tuple[int, list[tuple[Any, Origin]], str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


@dataclass(frozen=True, eq=False)
class Materialize(Listed[T], Operator[T]):
    kept: _Kept = field(default_factory=_Kept)

    @property
    def signature(self) -> str:
        return "materialize"

    @property
    def replays(self) -> bool:
        return True

    async def index(self, ctx: Context) -> Index[T]:
        seed, items, summary = self.kept.by_input.get(self.input, (None, [], ""))
        if seed != ctx.key[0]:
            items, crc = [], 0
            async with ctx.as_epoch_0().open(self.upstream, None) as upstream:
                async for value, _, origin in upstream:
                    items.append((value, origin))
                    crc = checksum(origin, crc)
            summary = f"{len(items)} kept items ({crc:08x})"
            self.kept.by_input[self.input] = ctx.key[0], items, summary
        ctx.memo.listings[self.name] = items
        ctx.check_input(f"{self.input}.{self.number}", summary)
        return Index(len(items), items.__getitem__)
