"""Sequences end to end in rows of one length."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import field
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.bands import Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import Cursor, Item, Items, Origin, PackedOrigin, child, locate
from asyncpipe.engine.journal import Journal
from asyncpipe.engine.replay import Point, WindowReader, bounds, window
from asyncpipe.engine.rewind import CannotRewindError, Rewind
from asyncpipe.engine.tracking import BufferTracker, Tracker, made_of
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.engine.used import ALL, Used
from asyncpipe.ops.batch.batching import STILL_SHARED, Banded
from asyncpipe.ops.batch.best_fit import Span
from asyncpipe.ops.batch.padding import TOKENS, Fill, checked_fill, fill_for, usual_pad
from asyncpipe.ops.batch.token_fields import (
    Path,
    TokenFields,
    name_of,
    named_fields,
    token_field,
)

OVERFLOWS = ("split", "truncate", "skip", "raise")
_UINT64 = np.dtype(np.uint64)

Piece: TypeAlias = dict[Path, Array]  # Part of one sequence, in each field.
Pads: TypeAlias = dict[tuple[Path, Any, bool], Any]  # By field, dtype, and whether it is used.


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

    @property
    def resume_cost(self) -> str:
        return "makes one input again"

    @property
    def signature(self) -> str:
        options = f"overflow={self.overflow!r}, padded={self.pad is not None}"
        return f"pack({self.row_length}, fields={list(self.fields or [TOKENS])}, {options})"

    def tracker(self) -> Tracker:
        return PackTracker(self)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[dict[str, Any]]:
        saved, taken, *layout = cursor or (None, 0)
        stats = ctx.stats[self.name]
        found = TokenFields(layout[0] if layout else None, self.name, ctx.memo)
        pieces: list[Piece] = []
        sequences: list[Origin] = []
        pads: Pads = {}
        room, begins = self.row_length, ()  # The row's free tokens, and its origin.
        rows, band = 0, self._band_after(0)
        journal, read, spans = ctx.journal, bounds(saved)[1], list[Span]()

        def position(first: Point, last: Point, taken: int) -> Cursor:
            own = window(first, last), taken
            return own if found.layout is None else (*own, found.layout)

        reader = WindowReader(self, ctx, saved)
        async for value, (before, after), origin in ctx.closing(reader.items()):
            if not band.takes(origin):
                taken = 0
                continue
            arrays, length, ends = self._arrays(ctx, value, origin, found)
            if length > self.row_length and self.overflow != "split":
                stats.skipped += self.overflow == "skip"
                length = self.row_length * (self.overflow == "truncate")
            while left := length - taken:
                if self.overflow == "split" or left <= room:
                    begins = begins if pieces else child(origin, taken)
                    count = min(left, room, ends[bisect_right(ends, taken)] - taken)
                    if journal is not None:
                        spans.append((before[1], taken, 0 if count == left else taken + count))
                    pieces.append({k: a[taken : taken + count] for k, a in arrays.items()})
                    sequences.append(origin)
                    taken, room = taken + count, room - count
                    if room:
                        continue
                row = self._row(pieces, room, begins, pads)
                if journal is not None:
                    read = note_row(journal, spans, read, after[1])
                yield row, position(before, after, taken), PackedOrigin(begins, tuple(sequences))
                pieces, sequences, spans, room = [], [], [], self.row_length
                if self.earlier:
                    band = self._band_after(rows := rows + 1)
                    if not band.takes(origin):
                        break
            taken = 0
        if pieces and self.pad is None:
            stats.skipped += len(pieces)
        elif pieces:
            after = reader.at_end(after)
            row = self._row(pieces, room, begins, pads)
            if journal is not None:
                note_row(journal, spans, read, after[1])
            yield row, position(after, after, 0), PackedOrigin(begins, tuple(sequences))

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        saved, taken, *layout = cursor or (None, 0)
        inputs = Used()
        if taken:
            inputs.within(bounds(saved)[0]).add_span(0, taken if self.overflow == "split" else ALL)
        return self._window_without(back, saved, inputs, used), 0, *layout

    def _window_without(self, back: Rewind, saved: Cursor, inputs: Used, rows: Used) -> Cursor:
        """An empty one, from which neither these inputs come nor the tokens in these rows."""
        if self.earlier:
            raise CannotRewindError(STILL_SHARED.format(self.name))
        if rows.parts:
            raise CannotRewindError(f"a row of '{self.name}' has been delivered in part")
        read = bounds(saved)[1]
        for is_used, (more, *spans) in zip(rows, back.notes(), strict=False):
            read += more
            for span in spans if is_used else ():
                age, start, stop = (span, 0, 0) if type(span) is int else span
                inputs.within(read - age).add_span(start, stop or ALL)
        return back.window(saved, inputs)

    def length_in_rows(self, length: int) -> int:
        """How many tokens of such a sequence go into rows."""
        if length <= self.row_length or self.overflow == "split":
            return length
        return self.row_length if self.overflow == "truncate" else 0

    def _band_after(self, rows: int) -> Band:
        return next((band for until, band in self.earlier if rows < until), self.band)

    def _arrays(
        self, ctx: Context, value: Any, origin: Origin, found: TokenFields
    ) -> tuple[Piece, int, Sequence[int]]:
        """The tokens that are still due, their number, and where each stretch of them ends."""
        try:
            arrays = found.of(value) if self.fields is None else named_fields(value, self.fields)
            length = len(next(iter(arrays.values())))
            if length > self.row_length and self.overflow == "raise":
                raise ValueError(f"its {length} tokens don't fit a row of {self.row_length}")
        except Exception as error:
            raise locate(error, self.name, origin, value) from error
        if (used := ctx.used_part_of(origin)) is None:
            return arrays, length, (length,)
        edges = [0, *(min(edge, length) for span in used.spans for edge in span), length]
        due = [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]
        ends = list(accumulate(each.stop - each.start for each in due))
        return (
            {k: np.concatenate([a[each] for each in due]) for k, a in arrays.items()},
            ends[-1],
            ends,
        )

    def _row(self, pieces: list[Piece], room: int, origin: Origin, pads: Pads) -> dict[str, Any]:
        first = next(iter(pieces[0]))
        lengths = [len(piece[first]) for piece in pieces]
        row: dict[str, Any] = {}
        try:
            columns = {path: _joined([piece[path] for piece in pieces]) for path in pieces[0]}
            if ("position_ids",) not in columns:
                positions = np.arange(max(lengths))
                columns["position_ids",] = np.concatenate([positions[:n] for n in lengths])
            if ("segment_ids",) not in columns:
                columns["segment_ids",] = np.arange(1, len(pieces) + 1).repeat(lengths)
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

    def _padded(self, path: Path, column: Array, room: int, pads: Pads) -> Array:
        if (key := (path, column.dtype, room > 0)) not in pads:
            pads[key] = checked_fill(self._fill(path), column.dtype, name_of(path), room > 0)
        if not room:
            return column
        padded = np.empty((self.row_length, *column.shape[1:]), column.dtype)
        padded[:-room], padded[-room:] = column, pads[key]
        return padded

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


def note_row(journal: Journal, spans: list[Span], read_before: int, read: int) -> int:
    """A span that reaches its sequence's end has the stop 0. A whole one is just its age."""
    noted = [(read - n, start, stop) if start or stop else read - n for n, start, stop in spans]
    journal.note((read - read_before, *noted))
    return read


class PackTracker(BufferTracker):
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
        return stage.length_in_rows(len(tokens))


def _joined(parts: list[Array]) -> Array:
    """Integers become int64, which holds any pad and is what an embedding layer takes."""
    dtypes = {part.dtype for part in parts}
    if _UINT64 in dtypes and any(p.dtype == _UINT64 and p.max(initial=0) >= 2**63 for p in parts):
        raise ValueError("a field holds an integer that does not fit in int64")
    wide = all(dtype.kind in "iu" for dtype in dtypes)
    return np.concatenate(parts, dtype=np.int64 if wide else None, casting="unsafe")
