"""Whole sequences in rows of one length, chosen from a buffer by best fit."""

from collections.abc import Iterator
from dataclasses import field
from typing import Any, NamedTuple

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, PackedOrigin, child
from asyncpipe.engine.replay import Point, WindowReader, bounds, other_samples, window
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.tracking import Tracker, made_of
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.engine.used import Used, all_but
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.best_fit import BestFit, Span, held_inputs, longest_wait
from asyncpipe.ops.batch.pack import Pack, PackTracker, Pads, Piece, note_row
from asyncpipe.ops.batch.token_fields import TokenFields


class _HeldSequence(NamedTuple):
    arrays: Piece
    origin: Origin
    before: Point
    offset: int = 0  # How many of its tokens lie before `arrays`.

    def piece(self, start: int, stop: int) -> Piece:
        if stop - start == len(next(iter(self.arrays.values()))):
            return self.arrays
        return {k: a[start - self.offset : stop - self.offset] for k, a in self.arrays.items()}

    def rest(self, start: int, stop: int) -> "_HeldSequence":
        """A copy, since a view would keep all of a long sequence in memory."""
        arrays = {path: array.copy() for path, array in self.piece(start, stop).items()}
        return self._replace(arrays=arrays, offset=start)


class BufferedPack(Pack):
    """The cursor is that of `BestFit`, then `(number, tokens in rows)` for each held input that
    has been cut, and the fields' `Layout` if `Pack` would have one."""

    buffer: int = field(kw_only=True)
    traits = Traits(Flow.BATCH, resume=Resume.BUFFERS, by_value=True)

    @property
    def signature(self) -> str:
        return f"{super().signature[:-1]}, buffer={self.buffer})"

    @property
    def resume_cost(self) -> str:
        return f"rereads at most {longest_wait(self.row_length, self.buffer):,} inputs"

    def tracker(self) -> Tracker:
        return _BufferedPackTracker(self)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[dict[str, Any]]:
        saved, _, _, cuts, *layout = cursor or (None, (), 0, ())
        cut, read = dict(cuts), bounds(saved)[1]
        found = TokenFields(layout[0] if layout else None, self.name, ctx.memo)
        fit, reader = BestFit(self.row_length, self.buffer), WindowReader(self, ctx, saved)
        held: dict[int, _HeldSequence] = {}
        pads: Pads = {}
        given, band = 0, self._band_after(0)

        def rows(last: Point, ended: bool) -> Iterator[Item[dict[str, Any]]]:
            nonlocal given, band, read
            for spans in fit.rows(ended):
                row, origin = self._row_of(spans, held, pads)
                for number, _, stop in spans:
                    if number in fit:
                        cut[number] = stop
                    else:
                        del held[number]
                        cut.pop(number, None)
                if ctx.journal is not None:
                    noted = [(n, start, stop * (n in fit)) for n, start, stop in spans]
                    read = note_row(ctx.journal, noted, read, last[1])
                first = held[fit.oldest].before if held else last
                own = window(first, last), fit.masks, fit.taken, tuple(cut.items())
                yield row, own if found.layout is None else (*own, found.layout), origin
                if self.earlier and band != (band := self._band_after(given := given + 1)):
                    for number in [n for n, each in held.items() if not band.takes(each.origin)]:
                        fit.drop(number)
                        cut.pop(number, None)
                        del held[number]

        lengths = dict.fromkeys(held_inputs(cursor), 0)
        unread = len(lengths)
        last: Point = reader.end
        async for value, (before, last), origin in ctx.closing(reader.items(lengths.__contains__)):
            number, length = before[1], 0
            if band.takes(origin):
                arrays, whole, _ = self._arrays(ctx, value, origin, found)
                if length := self.length_in_rows(whole):
                    held[number] = _HeldSequence(arrays, origin, before)
                elif whole:
                    ctx.stats[self.name].skipped += 1
            if not unread:
                fit.add(number, length)
            else:
                lengths[number], unread = length, unread - 1
                if not unread:
                    fit.restore(cursor, lengths)
                    last = reader.end
                    if any(each not in fit for each in held):  # Its length has changed.
                        raise StateError(other_samples(self.name))
            for item in rows(last, False):  # There are none until it is restored.
                yield item
            if length > self.row_length and number in held:
                held[number] = held[number].rest(length - length % self.row_length, length)
        for item in rows(reader.at_end(last), True):
            yield item

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        saved, _, _, cuts, *layout = cursor or (None, (), 0, ())
        inputs = all_but(held_inputs(cursor), *bounds(saved))
        for number, tokens in cuts:
            inputs.within(number).add_span(0, tokens)
        return self._window_without(back, saved, inputs, used), (), 0, (), *layout

    def _row_of(
        self, spans: list[Span], held: dict[int, _HeldSequence], pads: Pads
    ) -> tuple[dict[str, Any], Origin]:
        pieces = [held[number].piece(start, stop) for number, start, stop in spans]
        sequences = tuple(held[number].origin for number, _, _ in spans)
        origin = PackedOrigin(child(sequences[0], spans[0][1]), sequences)
        room = self.row_length - sum(stop - start for _, start, stop in spans)
        return self._row(pieces, room, origin, pads), origin


class _BufferedPackTracker(PackTracker):
    def __init__(self, stage: Pack) -> None:
        super().__init__(stage)
        self._numbers: dict[int, int] = {}  # By the `id` of the origin, which `held` keeps alive.

    def took(self, part: int, item: Item[Any]) -> None:
        super().took(part, item)
        self._numbers[id(item[2])] = self.latest

    def gave(self, item: Item[Any]) -> Origin:
        _, (_, _, taken, *_), row = item
        assert isinstance(row, PackedOrigin)
        assert isinstance(row.sequences, tuple)
        numbers = [self._numbers[id(sequence)] for sequence in row.sequences]
        origin = made_of(row, [self.held[number] for number in numbers])
        self.finish(*[number for number in numbers if number != self.latest or not taken])
        return origin

    def finish(self, *keys: int) -> None:
        for key in keys:
            self._numbers.pop(id(self.held[key].origin), None)
        super().finish(*keys)
