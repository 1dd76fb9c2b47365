"""Looks each item up in a table."""

from collections.abc import Callable, Mapping
from functools import cache
from inspect import isawaitable
from itertools import islice
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import Field, with_field
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.mapping.vision_check import call_watched
from asyncpipe.engine.stage import Remembered, UnaryStage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.tracking import Tracker
from asyncpipe.engine.traits import Flow, Skips, Traits
from asyncpipe.errors import Error
from asyncpipe.ops.sources.lists import of_list

_ABSENT = object()


class JoinTable(Remembered):
    """A mapping, or a pipeline of pairs. That is read once, and kept for all later loaders."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._read: Mapping[Any, Any] | None = source if isinstance(source, Mapping) else None
        self.lasts = self._read is None
        self.checksum: int | None = None  # Of a pipeline's pairs, which may differ on a resume.

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinTable, (self._source,)

    async def get(self, ctx: Context, stats: StageCounters) -> Mapping[Any, Any]:
        if self._read is None:
            table = {}
            async with self._source.loader(**ctx.nested_options) as loader:
                async for pair in loader:
                    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                        raise TypeError(f"a table's items are (key, value) pairs, not {pair!r:.80}")
                    if pair[0] in table:
                        raise ValueError(f"the table has the key {pair[0]!r} twice")
                    table[pair[0]] = pair[1]
            stats.include(loader.stats().values())
            self.checksum = await ctx.threads.run(lambda: [0, *of_list(list(table.items()))][-1])
            self._read = table
        return self._read


class Join(UnaryStage[Any]):
    table: JoinTable
    key: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any] | None
    into: Field | None
    missing: str

    resume_cost = "reads its table, in a new process"

    @property
    def signature(self) -> str:
        return f"join({arguments.key_text(self.key)}, into={self.into!r}, missing={self.missing!r})"

    @property
    def traits(self) -> Traits:
        if self.missing == "skip":
            return Traits(Flow.ONE_TO_ONE, skips=Skips.REPEATABLY, by_value=True)
        return Traits(Flow.ONE_TO_ONE)

    def tracker(self) -> Tracker:
        return Tracker()

    async def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        stats = ctx.stats[self.name]
        try:
            table = await self.table.get(ctx, stats)
        except Error:
            raise
        except Exception as error:
            raise locate(error, self.name) from error
        ctx.memo.check_input(f"{self.input}.{self.number}", f"a table of {len(table)} keys")
        if self.table.checksum is not None:
            summary = f"a table with the checksum {self.table.checksum:08x}"
            ctx.memo.check_input(f"{self.input}.{self.number} (its rows)", summary)
        any_row = cache(lambda: next((row for row in table.values() if row is not None), None))
        async for item, position, origin in ctx.input(cursor):
            try:
                joined = self._joined(item, table, any_row)
                if self.merge is not None and isawaitable(joined):
                    joined = await joined
            except Exception as error:
                raise locate(error, self.name, origin, item) from error
            if joined is _ABSENT:
                stats.skipped += 1
            else:
                yield joined, position, origin

    def _joined(self, item: Any, table: Mapping[Any, Any], any_row: Callable[[], Any]) -> Any:
        """`any_row` gives any row of the table. A missing row gets its fields, each as None."""
        key = self.key(item)
        value = table.get(key, _ABSENT)
        if value is _ABSENT:
            if self.missing == "skip":
                return _ABSENT
            if self.missing == "raise":
                example = "".join(f" Its keys are like {first!r}." for first in islice(table, 1))
                raise LookupError(
                    f'the table has no key {key!r}.{example} Or pass missing="skip" or "none"'
                )
            value = None
        if self.merge is not None:
            return call_watched(self.merge, item, value)
        if self.into is not None:
            return with_field(item, self.into, value)
        if isinstance(item, Mapping) and isinstance(value, Mapping):
            return {**item, **value}
        if isinstance(item, Mapping) and value is None and isinstance(any_row(), Mapping):
            return {**dict.fromkeys(any_row()), **item}
        return item, value
