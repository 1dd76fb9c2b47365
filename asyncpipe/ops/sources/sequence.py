"""The source of a list, an array or a table, and of a map-style dataset's indices."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import is_plain_tensor
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T, locate
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.traits import Flow, Runs, Traits
from asyncpipe.ops.indexed import Index, Indexed, PickedRows
from asyncpipe.ops.sources.lists import DatasetCheck, ListCheck
from asyncpipe.ops.sources.tables import Rows

_NUMBERS = np.typecodes["AllInteger"] + "?efdFD"


class SequenceSource(Indexed[T]):
    items: Any  # Anything with a length whose `__getitem__` costs nothing.
    slow_len: bool = field(default=False, compare=False)
    check: ListCheck | DatasetCheck | None = field(default=None, compare=False)

    traits = Traits(Flow.SOURCE)
    signature = "source(indexed)"

    def length(self, query: LengthQuery) -> int:
        return len(self.items)

    @property
    def arrays(self) -> tuple[Any, ...]:
        items = self.items
        # Not a subclass, such as a masked array, and no long double, which torch lacks.
        is_array = type(items) in (np.ndarray, np.memmap) and items.dtype.char in _NUMBERS
        return (items,) if is_array or is_plain_tensor(items) else ()

    async def prepare(self, ctx: Context, plan: Stage[Any], dealt: bool) -> None:
        if self.check is not None:
            runs = ctx.once(
                "where maps run", lambda: {s.traits.runs for s in plan.chain() if s.traits.maps}
            )
            # A map outside our workers may change the list's own items.
            await self.check.run(ctx, self.input, bool(runs - {Runs.PROCESS}))

    async def index(self, ctx: Context) -> Index[T]:
        if isinstance(rows := getattr(self.items, "dataset", self.items), Rows):
            rows.refresh()
        try:
            size = await ctx.threads.run(len, self.items) if self.slow_len else len(self.items)
        except Exception as error:
            raise locate(error, self.name) from error
        ctx.memo.check_input(self.input, f"a source of {size} items")
        return Index(
            size,
            lambda n: (self.items[n], ("", "", self.input, n)),
            rows=lambda block: PickedRows(self.items, block, self.input),
        )


@dataclass(frozen=True)
class DatasetIndices:
    """A dataset's indices. Its length is asked for only when a pass starts, as that may be I/O."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> int:
        return index
