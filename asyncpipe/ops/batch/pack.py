"""Sequences end to end in rows of one length."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import Cursor, Item, Items, Origin, PackedOrigin, child, locate
from asyncpipe.engine.replay import Point, WindowReader, window
from asyncpipe.engine.tracking import BufferTracker, Tracker, made_of
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.ops.batch.batching import Banded
from asyncpipe.ops.batch.padding import Fill, checked_fill, fill_for, usual_pad
from asyncpipe.ops.batch.token_fields import (
    TOKENS,
    Path,
    TokenFields,
    name_of,
    named_fields,
    token_field,
)

OVERFLOWS = ("split", "truncate", "skip", "raise")

_Piece: TypeAlias = dict[Path, Array]  # Part of one sequence, in each field.
_Pads: TypeAlias = dict[tuple[Path, Any, bool], Any]  # By field, dtype, and whether it is used.


class Pack(Banded[dict[str, Any]]):
    """The cursor has the window of the sequence being packed, and how many of its tokens are used.

    Unless the user named the `fields`, it also has their `Layout`, as found in earlier samples.
    """

    row_length: int
    fields: tuple[str, ...] | None
    overflow: str
    pad: Any
    # After a change of world size, for the rows that a shuffle below rereads: `(rows, band)` says
    # that the rows before that number were made with that band.
    earlier: tuple[tuple[int, Band], ...] = field(default=(), compare=False)
    traits = Traits(Flow.BATCH, resume=Resume.REREADS, by_value=True)
    resume_cost = "makes one input again"

    @property
    def signature(self) -> str:
        options = f"overflow={self.overflow!r}, padded={self.pad is not None}"
        return f"pack({self.row_length}, fields={list(self.fields or [TOKENS])}, {options})"

    def tracker(self) -> Tracker:
        return _PackTracker(self)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[dict[str, Any]]:
        saved, taken, *layout = cursor or (None, 0)
        stats = ctx.stats[self.name]
        found = TokenFields(layout[0] if layout else None, self.name, ctx.memo)
        pieces: list[_Piece] = []
        sequences: list[Origin] = []
        pads: _Pads = {}
        room, begins = self.row_length, ()  # The row's free tokens, and its origin.
        rows, band = 0, self._band_after(0)

        def position(first: Point, last: Point, taken: int) -> Cursor:
            own = window(first, last), taken
            return own if found.layout is None else (*own, found.layout)

        items = ctx.closing(WindowReader(self, ctx, saved).items())
        async for value, (before, after), origin in items:
            if not band.takes(origin):
                taken = 0
                continue
            arrays, length = self._arrays(value, origin, found)
            if length > self.row_length and self.overflow != "split":
                stats.skipped += self.overflow == "skip"
                length = self.row_length * (self.overflow == "truncate")
            while left := length - taken:
                if self.overflow == "split" or left <= room:
                    begins = begins if pieces else child(origin, taken)
                    count = min(left, room)
                    pieces.append({k: a[taken : taken + count] for k, a in arrays.items()})
                    sequences.append(origin)
                    taken, room = taken + count, room - count
                    if room:
                        break
                row = self._row(pieces, room, begins, pads)
                yield row, position(before, after, taken), PackedOrigin(begins, tuple(sequences))
                pieces, sequences, room = [], [], self.row_length
                if self.earlier:
                    band = self._band_after(rows := rows + 1)
                    if not band.takes(origin):
                        break
            taken = 0
        if pieces and self.pad is None:
            stats.skipped += len(pieces)
        elif pieces:
            row = self._row(pieces, room, begins, pads)
            yield row, position(after, after, 0), PackedOrigin(begins, tuple(sequences))

    def _band_after(self, rows: int) -> Band:
        return next((band for until, band in self.earlier if rows < until), self.band)

    def _arrays(self, value: Any, origin: Origin, found: TokenFields) -> tuple[_Piece, int]:
        try:
            arrays = found.of(value) if self.fields is None else named_fields(value, self.fields)
            length = len(next(iter(arrays.values())))
            if length > self.row_length and self.overflow == "raise":
                raise ValueError(f"its {length} tokens don't fit a row of {self.row_length}")
        except Exception as error:
            raise locate(error, self.name, origin, value) from error
        return arrays, length

    def _row(self, pieces: list[_Piece], room: int, origin: Origin, pads: _Pads) -> dict[str, Any]:
        lengths = [len(next(iter(piece.values()))) for piece in pieces]
        row: dict[str, Any] = {}
        try:
            columns = {path: _joined([piece[path] for piece in pieces]) for path in pieces[0]}
            if ("position_ids",) not in columns:
                columns["position_ids",] = np.concatenate([*map(np.arange, lengths)])
            if ("segment_ids",) not in columns:
                columns["segment_ids",] = np.repeat(np.arange(1, len(pieces) + 1), lengths)
            for path, column in columns.items():
                parent = row
                for key in path[:-1]:
                    parent = parent.setdefault(key, {})
                padded = column if self.pad is None else self._padded(path, column, room, pads)
                parent[path[-1]] = padded
            for name in self.pad if isinstance(self.pad, Mapping) else ():
                get_field(row, name)
        except (TypeError, ValueError, KeyError) as error:
            raise locate(error, self.name, origin) from error
        return row

    def _padded(self, path: Path, column: Array, room: int, pads: _Pads) -> Array:
        if (key := (path, column.dtype, room > 0)) not in pads:
            pads[key] = checked_fill(self._fill(path), column.dtype, name_of(path), room > 0)
        if not room:
            return column
        return np.concatenate([column, np.full((room, *column.shape[1:]), pads[key], column.dtype)])

    def _fill(self, path: Path) -> Fill:
        """A single `pad` number is for the tokens alone. Other fields get their usual pad, or 0."""
        is_tokens = path == (token_field(self.fields),)
        if is_tokens and usual_pad(path[0]) is None and not isinstance(self.pad, Mapping):
            return Fill(self.pad, named=True)
        by_field = self.pad if is_tokens or isinstance(self.pad, Mapping) else {}
        fill: Fill | None = Fill(by_field, named=True)
        for key in path:
            fill = fill_for(fill, key, is_tokens)
        return Fill(0) if fill is None or isinstance(fill.value, Mapping) else fill


class _PackTracker(BufferTracker):
    """A sequence is finished once its last token is in a row."""

    def __init__(self, stage: Pack) -> None:
        super().__init__()
        self._stage = stage

    def asks_again(self, part: int) -> None:
        if self.latest in self.held and not self._tokens():
            self.finish(self.latest)

    def gave(self, item: Item[Any]) -> Origin:
        taken = item[1][1]  # Of the latest input.
        origin = made_of(item[2], list(self.held.values()))
        unfinished = self.latest in self.held and taken < self._tokens()
        self.finish(*[n for n in self.held if n < self.latest or not unfinished])
        return origin

    def ended(self) -> None:
        """Without `pad`, the sequences that fill no row go back to their queue."""
        if self._stage.pad is not None:
            super().ended()

    def _tokens(self) -> int:
        """How many of the latest sequence's tokens go into rows."""
        stage, value = self._stage, self.held[self.latest].value
        name = (stage.fields or (TOKENS,))[0]
        bare = name == TOKENS and not isinstance(value, Mapping)
        tokens = value if bare else get_field(value, name)
        if len(tokens) <= stage.row_length or stage.overflow == "split":
            return len(tokens)
        return stage.row_length if stage.overflow == "truncate" else 0


def _joined(parts: list[Array]) -> Array:
    """Integers become int64, which holds any pad and is what an embedding layer takes."""
    if any(part.dtype == np.uint64 and part.max(initial=0) >= 2**63 for part in parts):
        raise ValueError("a field holds an integer that does not fit in int64")
    wide = all(part.dtype.kind in "iu" for part in parts)
    return np.concatenate(parts, dtype=np.int64 if wide else None, casting="unsafe")
