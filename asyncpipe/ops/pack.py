"""Sequences end to end in rows of one length."""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.bridge.collation import cannot_pad_booleans
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import Cursor, Items, Origin, child, locate
from asyncpipe.engine.replay import Replay, window
from asyncpipe.engine.stage import Operator

OVERFLOWS = ("split", "truncate", "skip", "raise")

_Piece: TypeAlias = list[Array]  # Part of one sequence, in each field.


@dataclass(frozen=True, eq=False)
class Pack(Operator[dict[str, Any]]):
    """The cursor is the window of the one sequence under way, and the tokens taken from it."""

    row_length: int
    fields: tuple[str, ...]
    overflow: str
    pad: Any
    batches = regroups = True

    @property
    def signature(self) -> str:
        options = f"overflow={self.overflow!r}, padded={self.pad is not None}"
        return f"pack({self.row_length}, fields={list(self.fields)}, {options})"

    @property
    def contents(self) -> object:
        return repr(self.pad)

    @property
    def replays(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[dict[str, Any]]:
        saved, taken = cursor or (None, 0)
        stats = ctx.stats[self.name]
        pieces: list[_Piece] = []
        room, begins = self.row_length, ()
        async with aclosing(Replay(self, ctx, saved).items(lambda _: True)) as items:
            async for value, (before, after), origin in items:
                arrays = self._arrays(value, origin)
                if len(arrays[0]) > self.row_length and self.overflow != "split":
                    stats.skipped += self.overflow == "skip"
                    arrays = [a[: self.row_length * (self.overflow == "truncate")] for a in arrays]
                while left := len(arrays[0]) - taken:
                    if self.overflow == "split" or left <= room:
                        begins = begins if pieces else child(origin, taken)
                        count = min(left, room)
                        pieces.append([array[taken : taken + count] for array in arrays])
                        taken, room = taken + count, room - count
                        if room:
                            break
                    stats.items += 1
                    yield self._row(pieces, room, begins), (window(before, after), taken), begins
                    pieces, room = [], self.row_length
                    if ctx.pacer.due():
                        await ctx.pacer.pause()
                taken = 0
        if pieces and self.pad is None:
            stats.skipped += len(pieces)
        elif pieces:
            stats.items += 1
            yield self._row(pieces, room, begins), (window(after, after), 0), begins

    def _arrays(self, value: Any, origin: Origin) -> list[Array]:
        try:
            bare = self.fields == ("input_ids",) and not isinstance(value, Mapping)
            given = [value] if bare else [get_field(value, field) for field in self.fields]
            arrays = [np.asarray(each) for each in given]
            for each, array in zip(given, arrays, strict=True):
                if not array.ndim or array.dtype.kind not in "biuf":
                    raise TypeError(f"pack() takes sequences of numbers, not {each!r:.60}")
            if len(set(lengths := list(map(len, arrays)))) > 1:
                raise ValueError(f"the fields {list(self.fields)} have the lengths {lengths}")
            if lengths[0] > self.row_length and self.overflow == "raise":
                raise ValueError(f"its {lengths[0]} tokens don't fit a row of {self.row_length}")
        except Exception as error:
            raise locate(error, self.name, origin, value) from error
        return arrays

    def _row(self, pieces: list[_Piece], room: int, origin: Origin) -> dict[str, Any]:
        lengths = [len(piece[0]) for piece in pieces]
        row = {}
        for field, parts in zip(self.fields, zip(*pieces, strict=True), strict=True):
            joined = np.concatenate(parts)
            # Wide enough for any pad, and what an embedding takes.
            joined = joined.astype(np.int64, copy=False) if joined.dtype.kind in "iu" else joined
            fill = (self.pad[field] if isinstance(self.pad, Mapping) else self.pad) or 0
            if room and joined.dtype.kind == "b" and fill not in (0, 1):
                raise locate(cannot_pad_booleans(repr(field), fill), self.name, origin, None)
            padding = np.full((room, *joined.shape[1:]), fill, joined.dtype)
            row[field] = np.concatenate([joined, padding]) if room else joined
        row["position_ids"] = np.concatenate([*map(np.arange, lengths), np.zeros(room, np.int64)])
        row["segment_ids"] = np.repeat([*range(1, len(pieces) + 1), 0], [*lengths, room])
        return row
