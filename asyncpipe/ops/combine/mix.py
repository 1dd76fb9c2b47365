"""A weighted blend of inputs."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import cached_property, partial
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine import machine
from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import AfterEnd, PatchedTuple, bare
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import Cursor, Items, T, locate
from asyncpipe.engine.log import logger
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.mapping.tuning import FIRST_LIMIT
from asyncpipe.engine.mix_budget import (
    UNSHARED_INPUTS,
    InputBudget,
    MixBudget,
    MixState,
    max_idle_files,
)
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.rewind import Rewind, by_input
from asyncpipe.engine.skips import final_marks
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.stats import InputStats
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.engine.used import Used
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.combine.weights import Schedule
from asyncpipe.ops.order.repeat import laps_before
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.mapping import Map

_OPEN_FILE_BYTES = 2 << 20  # Its chunks and its connection's buffers.
_SPENT = "<spent>"  # Begins the cursor of an input that has ended, if it has skipped anything.


def _is_spent(cursor: Cursor) -> bool:
    return type(cursor := bare(cursor)) is tuple and cursor[:1] == (_SPENT,)


class Mix(Combine[T]):
    """Takes from the input that is furthest behind its weight, with a random offset of up to one
    item. So the weights hold over any stretch, and the cursor needs only each input's totals.

    Those are its items, their size, and its cursor. Once the weights have changed, they go on with
    that size as it was then, and the number of the schedule's points that have been passed.
    """

    weights: tuple[float, ...]
    stop: str
    size: Callable[[Any], Any] | None
    names: tuple[str, ...] = ()
    schedule: Schedule = ()
    # Each input's place in the cursor, once others have been added or removed in this epoch.
    slots: tuple[int, ...] = field(default=(), compare=False)
    # What an item counts for, on a rank that sees only a band of each input.
    scale: float = field(default=1, compare=False)

    @property
    def traits(self) -> Traits:
        flow = Flow.MERGE if self.stop == "all" else Flow.SLICE
        return Traits(flow, Order.VARIES, keeps_values=True, by_value=self.size is not None)

    @property
    def input_slots(self) -> Sequence[int]:
        return self.slots or range(len(self.parts))

    @cached_property
    def phases(self) -> list[tuple[float, ...]]:
        """The weights at first, and from each point of the schedule on."""
        return [self.weights, *(weights for _, weights in self.schedule)]

    def reads_input(self, number: int) -> bool:
        return any(weights[number] for weights in self.phases[-(self.stop == "all") :])

    def tracker(self) -> None:
        """It needs none, since it hands on every item that it reads."""

    def seeing(self, band: Band) -> "Mix[T]":
        """Release 0.1.0 had neither names nor schedules, and its orders must stay."""
        scale = EVERY_SAMPLE.high / (band.high - band.low)
        return replace(self, scale=scale) if self.names or self.schedule else self

    @property
    def signature(self) -> str:
        def shown(weights: tuple[float, ...]) -> object:
            return dict(zip(self.names, weights, strict=True)) if self.names else list(weights)

        points = {point: shown(weights) for point, weights in self.schedule}
        options = f"stop={self.stop!r}" + f", schedule={points}" * bool(points)
        size = "" if self.size is None else f", size by {arguments.key_text(self.size)}"
        return f"mix({shown(self.weights)}, {options}{size})"

    def length(self, query: LengthQuery) -> int | None:
        if self.stop == "first" or (lengths := self.lengths(query)) is None:
            return None
        if any(any(weights) and not weights[-1] for weights in zip(*self.phases, strict=True)):
            return None
        return sum(length for length, w in zip(lengths, self.phases[-1], strict=True) if w)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.list_inputs(ctx)
        totals, slots, journal = self._totals_in(cursor), list(self.input_slots), ctx.journal
        seeds = [derive(*ctx.key, self.number, slot) for slot in slots]
        ctx.stats[self.name].show_inputs(
            ctx.epoch, ctx.rank_info.rank, partial(self._given, totals, ctx.rank_info.world_size)
        )

        def due(number: int) -> float:
            own = totals[slots[number]]
            items, size = own[0], own[1]
            jitter = hash64(seeds[number], items) / 2**64 * (size / items if items else 1)
            return float(((size - own[3] if len(own) > 3 else size) + jitter) / weights[number])

        points = [*self._own_points(ctx.rank_info), math.inf]
        given, phase = sum(each[1] for each in totals), sum(totals[0][4:])
        most = [max(each) for each in zip(*self.phases, strict=True)]
        spent = {number for number, slot in enumerate(slots) if _is_spent(totals[slot][2])}
        state = MixState(sum(most) - sum(most[n] for n in spent), ctx.input_budget)
        budget = self._budget(ctx) if ctx.input_budget is None else ctx.input_budget.mix_budget
        inputs: dict[int, Items[T]] = {}
        while True:
            weights, point = self.phases[phase], points[phase]
            dues = [(due(n), n) for n, weight in enumerate(weights) if weight and n not in spent]
            for n in (n for _, n in dues if n not in inputs):
                own = ctx.for_input(InputBudget(budget, state, n, most[n])) if budget else ctx
                inputs[n] = own.open(self.parts[n], totals[slots[n]][2])
                if ctx.pacer.due():
                    await ctx.pacer.pause()
            heapq.heapify(dues)
            base, changes = tuple(totals), list[tuple[int, Cursor]]()
            while dues and given < point:
                state.serving = number = dues[0][1]
                if number in state.waiting:
                    state.waiting.pop(number).set()
                try:
                    value, position, origin = await inputs[number].__anext__()
                except StopAsyncIteration:
                    if self.stop == "first" and not ctx.drain.asked:
                        self._warn_if_unreached(ctx, phase)
                        return
                    spent.add(heapq.heappop(dues)[1])
                    state.weight -= most[number]
                    if marks := final_marks(ctx, self.parts[number]):
                        # Opened again, it might give the samples that it skipped at its end.
                        items, size, last, *since = totals[slots[number]]
                        last = AfterEnd((_SPENT, last), marks)
                        totals[slots[number]] = items, size, last, *since
                        base, changes = tuple(totals), []
                    continue
                finally:
                    state.serving = None
                try:
                    size = 1 if self.size is None else arguments.length(self.size(value))
                except Exception as error:
                    raise locate(error, self.name, origin, value) from error
                size, slot = size * self.scale, slots[number]
                old, given = totals[slot], given + size
                new = old[0] + 1, old[1] + size, position
                totals[slot] = new + old[3:] if len(old) > 3 else new
                heapq.heapreplace(dues, (due(number), number))
                if journal is not None:
                    journal.note(slot if size == 1 else (slot, size))
                if len(totals) <= UNSHARED_INPUTS:
                    yield value, tuple(totals), origin
                    continue
                if len(changes) == len(totals):  # So copying costs O(1) for each item.
                    base, changes = tuple(totals), []
                changes.append((slot, totals[slot]))
                yield value, PatchedTuple(base, changes, len(changes)), origin
            if phase == len(self.schedule) or ctx.drain.asked:
                return
            if given < point:  # Later weights may have inputs that are not spent.
                self._warn_if_unreached(ctx, phase)
            phase += 1
            totals[:] = [(*each[:3], each[1], phase) for each in totals]

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        """A note is the slot that an output came from, with its size unless that is 1."""
        notes = [(note, 1) if type(note) is int else note for note in back.notes()]
        shares, sizes = by_input(used, (slot for slot, _ in notes)), Counter[int]()
        for how, (slot, size) in zip(used, notes, strict=False):
            sizes[slot] += size * (how is True)
        numbers = {slot: number for number, slot in enumerate(self.input_slots)}
        starts_anew, rewound = used or back.saved_signature != self.signature, []
        totals = self._totals_in(cursor, max(shares, default=0))
        for slot, (items, size, position, *since) in enumerate(totals):
            if slot in numbers and not _is_spent(position):
                position = back.input(position, shares[slot], numbers[slot])
            elif not _is_spent(position):
                position = back.set_aside(position, shares[slot], slot)
            size += sizes[slot]
            since = [size, 0] if starts_anew else since
            rewound.append((items + shares[slot].count, size, position, *since))
        return tuple(rewound)

    def items_given(self, cursor: Cursor) -> int:
        """Of those that `length` counts."""
        totals, read = self._totals_in(cursor), zip(self.input_slots, self.phases[-1], strict=True)
        return sum(totals[slot][0] for slot, weight in read if weight)

    def _totals_in(self, cursor: Cursor, last_slot: int = 0) -> list[Any]:
        totals = list((cursor.whole() if isinstance(cursor, PatchedTuple) else cursor) or ())
        return totals + [(0, 0, None)] * (1 + max(last_slot, *self.input_slots) - len(totals))

    def _own_points(self, rank_info: RankInfo) -> list[float]:
        """Each rank mixes its own share, and changes weights after its part of each count."""
        rank, ranks = rank_info if self.schedule and self.divided else ALONE
        if self.size is not None:
            return [point / ranks for point, _ in self.schedule]
        return [len(range(rank, point, ranks)) for point, _ in self.schedule]

    def _warn_if_unreached(self, ctx: Context, phase: int) -> None:
        if phase < len(self.schedule) and ctx.memo.first_time(f"schedule of {self.name}"):
            logger.warning(
                "Stage '%s' ran out of data before its schedule's point %s. It counts from 0 in "
                "each epoch and lap, so for a run of several, put repeat() on its inputs.",
                *(self.name, f"{self.schedule[phase][0]:,}"),
            )

    def _given(self, totals: list[Any], world_size: int) -> dict[str, InputStats]:
        given, names = {}, self.names or map(str, range(len(self.parts)))
        for name, part, slot in zip(names, self.parts, self.input_slots, strict=True):
            items, size, cursor, *_ = totals[slot]
            cursor = bare(cursor)[1] if _is_spent(cursor) else cursor
            laps = (items > 0) + laps_before(part, cursor, world_size)
            given[name] = InputStats(items, size if self.size is not None else items, laps)
        return given

    def _budget(self, ctx: Context) -> MixBudget | None:
        """None if the inputs are few enough that they need not share."""
        stages = list(self.chain())
        memory = ctx.stage_memory * max(1, sum(stage.traits.looks_ahead for stage in stages))
        files = sum(stage.open_files for stage in stages if isinstance(stage, Interleave))
        files += sum(isinstance(stage, Flatten) for stage in stages)  # It may run a reader.
        maps = (stage for stage in stages if isinstance(stage, Map) and is_async(stage.fn))
        calls = sum(stage.concurrency or FIRST_LIMIT for stage in maps)
        too_large = files > UNSHARED_INPUTS and files * _OPEN_FILE_BYTES > memory
        in_pieces = too_large or files > max_idle_files()
        wide = sum(not stage.inputs for stage in stages) > UNSHARED_INPUTS
        if in_pieces or wide or calls > machine.open_files() // 2:
            return MixBudget(self.name, memory, files, in_pieces)
        return None


def names_of_sources(last: Stage[Any]) -> dict[int, str]:
    """For each that lies in a named input, by its number. An outer mix's name comes first."""
    names: dict[int, str] = {}
    for mix in (stage for stage in last.chain() if isinstance(stage, Mix)):
        for name, part in zip(mix.names, mix.parts, strict=False):
            for number in (stage.input for stage in part.chain() if not stage.inputs):
                names[number] = f"{name}/{names[number]}" if number in names else name
    return names
