"""From a position in one pipeline to the same position in a changed one.

A buffer holds items that came through the old filter or mix, and a resume can't make those again.
So from the last stage up, each empties its buffers back into its input, and says which of those
inputs have been used. Above the last change, a stage gives what it gave before. Its cursor gets
those numbers as its arrears, and it leaves them out (engine/tracing.py).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from asyncpipe.checkpoint.changes import PipelineChange, id_of
from asyncpipe.checkpoint.turns import Taken, Turns
from asyncpipe.engine.cursors import excerpts_in, skips_in
from asyncpipe.engine.items import Cursor
from asyncpipe.engine.journal import Arrears, Key, MarkedCursor, Passage, joined_passages
from asyncpipe.engine.replay import bounds
from asyncpipe.engine.rewind import NOT_NOTED, CannotRewindError
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.tracing import key_of, own_mark
from asyncpipe.engine.traits import FileUse, Flow, Skips
from asyncpipe.engine.used import Used
from asyncpipe.ops.batch.batching import Batches, size_in
from asyncpipe.ops.batch.collate import is_collated
from asyncpipe.ops.transform.expand import Unbatch

_ASIDE = "<removed>"  # Begins the cursor of an input that a mix no longer has.


def changed_shards(change: PipelineChange, last: Stage[Any]) -> list[Stage[Any]]:
    """Those at which the ranks have to be rewound together."""
    return [each for each in last.chain() if each.counts_turns and change.may_alter(each)]


@dataclass(frozen=True)
class Rewinder:
    """For one share of an epoch, and as a `Rewind`, for one stage of it."""

    change: PipelineChange
    rank: int
    turns: Turns
    seed: int
    epoch: int
    in_format_2_epoch: bool
    key: tuple[int, ...]
    lap_numbers: tuple[int, ...] = ()
    # What the stages below have found in the state: by the first two numbers of a journal's key.
    entries: dict[Key, list[Passage]] = field(default_factory=dict)
    skips: tuple[tuple[int, ...], ...] = ()
    spare: int = 0  # So many outputs that count as used may lie beyond the end, in a short batch.
    parts_are_samples: bool = False
    # The stage that is being rewound, how many outputs it had given, and how many more matter.
    stage: Stage[Any] | None = None
    given: int = 0
    wanted: int = 0

    @property
    def world_size(self) -> int:
        return self.turns.world_size

    def rewound(
        self, last: Stage[Any], cursor: Cursor, used: Used, entries: Iterable[Passage]
    ) -> Cursor:
        for stage in last.chain():
            why = stage.why_input_is_fixed(self.world_size)
            if why and any(map(self._may_differ, stage.inputs)):
                hint = '. If no filter above it has changed, leave "filter" out of allow='
                hint *= not self._has_changed(stage)
                raise CannotRewindError(f"'{stage.name}' lies below it, and {why}{hint}")
        return self._knowing([*excerpts_in(cursor), *entries])._rewound(last, cursor, used)

    # What a stage may ask.

    @property
    def saved_signature(self) -> str:
        assert self.stage is not None
        return self.change.was.get((self.stage.input, self.stage.number), str(self.stage.signature))

    def notes(self) -> Iterator[Any]:
        assert self.stage is not None
        found = (each._replace(kept=None) for each in self._entries_of(self.stage) if each.notes)
        entries = self._from(self.given, found)
        notes = [] if entries is None else entries.notes[self.given - entries.start :]
        return iter(self._enough(notes, self.wanted, self.stage))

    def events(self) -> Iterator[list[Any]]:
        assert self.stage is not None
        found = (each._replace(notes=[], kept=None) for each in self._entries_of(self.stage))
        entries, by_output = self._from(self.given, found), defaultdict(list)
        for output, event in entries.events if entries else ():
            by_output[output].append(event)
        outputs = self._enough(
            range(self.given, entries.end if entries else 0), self.wanted, self.stage
        )
        return (by_output.get(output, []) for output in outputs)

    def input(self, cursor: Cursor, used: Used, number: int = 0, lap: int | None = None) -> Cursor:
        stage, back = self.stage, self
        assert stage is not None
        if lap is not None:  # As in `Context.for_lap`.
            key = (*self.key, stage.number, lap) if lap else self.key
            back = replace(back, key=key, lap_numbers=(*self.lap_numbers, lap))
        if type(cursor) is tuple and cursor[:1] == (_ASIDE,):
            earlier, cursor = Arrears.unpacked(cursor[2]), cursor[1]
            back, used = back._knowing(earlier.entries, earlier.skips), earlier.used.then(used)
        return back._above()._rewound(stage.inputs[number], cursor, used)

    def window(self, saved: Cursor, used: Used) -> Cursor:
        assert self.stage is not None
        (start, _, crc), _, last_crc, between = saved or ((None, 0, 0), 0, 0, ())
        first, read = bounds(saved)
        back = self._knowing((), skips_in(between))._above()
        check = (read - first, crc, last_crc)
        cursor = back._rewound(self.stage.inputs[0], start, used.moved(-first), check)
        return (cursor, 0, 0), 0, 0, ()

    def in_turns(self, turn: int, rounds: int, cursor: Cursor, used: Used) -> Cursor:
        stage = self.stage
        assert stage is not None

        def rewound(start: Cursor, all_used: Used, ranks: list[Rewinder]) -> Cursor:
            known = (e for rank in ranks for each in rank.entries.values() for e in each)
            spare = (self.spare + 1) * self.world_size - 1 if self.spare else 0
            back = replace(self._above(), entries={}, spare=spare)._knowing(known)
            return back._rewound(stage.inputs[0], start, all_used)

        own = Taken((self.rank - turn) % self.world_size, rounds, cursor, used, self)
        return self.turns.start(stage.name, key_of(stage, self.lap_numbers), own, rewound)

    def set_aside(self, cursor: Cursor, used: Used, slot: int) -> Cursor:
        assert self.stage is not None
        if not used and (cursor is None or (type(cursor) is tuple and cursor[:1] == (_ASIDE,))):
            return cursor
        outlines = self.change.outline.chain()
        outline = next(each for each in outlines if (each.input, each.number) == id_of(self.stage))
        sources = {each.input for each in outline.inputs[slot].chain()}
        entries = [e for key, each in self.entries.items() if key[0] in sources for e in each]
        return _ASIDE, cursor, Arrears(used, None, list(self.skips), entries).packed()

    # One stage that has a position, with the maps and filters below it.

    def _rewound(self, stage: Stage[Any], cursor: Cursor, used: Used, window: Any = None) -> Cursor:
        """`window` has the length and the two checksums of one that was read from `cursor`."""
        if cursor is None and not used and not self._joins_ranks(stage):
            return None
        by_item = []
        while stage.passes_cursor(self.world_size):
            by_item.append(stage)
            (stage,) = stage.inputs
        mark = own_mark(cursor, key_of(stage, self.lap_numbers))
        owed = Arrears.unpacked(mark.arrears) if mark.arrears else Arrears(Used(), None, [], [])
        back = self._knowing(owed.entries, owed.skips)
        back, used = back._through(by_item, stage, mark.given, owed.used, used)
        ahead = used.moved(-mark.given)

        # Ranks that share batches leave samples out above the last `batch`, so it can't owe any.
        must = self._has_changed(stage) or (isinstance(stage, Batches) and not ahead.parts)
        if must or self._may_differ(stage) or (stage.traits.in_line and ahead):
            try:
                if not stage.rewinds:
                    why = "lies below it, and can't hand back what it has read"
                    raise CannotRewindError(f"'{stage.name}' {why}")
                own = replace(back, stage=stage, given=mark.given, wanted=ahead.end)
                return stage.rewind(own, mark.cursor, ahead)
            except CannotRewindError:
                # Else it stays as it is. If a filter above it has changed, a checksum will show.
                if must:
                    raise
        window = window if self._leaves_origins(by_item, stage) else None
        return back._owing(stage, mark, owed, ahead.moved(mark.given), window)

    def _through(
        self, by_item: list[Stage[Any]], stage: Stage[Any], given: int, owed: Used, used: Used
    ) -> tuple["Rewinder", Used]:
        """What is used of all of the stage's outputs, if so much is of those that came through."""
        keeps_batches = all(
            each.traits.keeps_values or is_collated(each) or each.signature == "map_each()"
            for each in by_item
        )
        back = replace(self, parts_are_samples=self.parts_are_samples and keeps_batches)
        found = [e._replace(notes=[]) for e in self._entries_of(stage) if e.kept is not None]
        dropper = next((each for each in by_item if self._dropped_some(each)), None)
        if not used or not (found or dropper):
            return back, owed.plus(owed.moved(-given).renumbered(used).moved(given))
        entries = self._from(given, found)
        kept = [n for n in (entries and entries.kept) or () if n >= given]
        through = Used()
        for how, number in zip(used, self._enough(kept, used.end, dropper or stage), strict=False):
            through.add_span(given, number)  # They were turned down, and their time has passed.
            through.add(number, how)
            given = number + 1
        return replace(back, spare=0), owed.plus(through)

    def _owing(
        self, stage: Stage[Any], mark: MarkedCursor, owed: Arrears, used: Used, window: Any
    ) -> Cursor:
        """The stage's cursor, with arrears if it needs them."""
        own = self._entries_of(stage)
        checks = [(e.end, e.crc) for e in own if e.crc is not None and e.end > mark.given]
        checks += [owed.check] if owed.check else []
        if window is not None and not checks and not mark.arrears:
            length, crc, last_crc = window
            mark, checks = mark._replace(crc=crc), [(mark.given + length, last_crc)]
        check = max(checks, default=None) if used and not stage.indexed else None
        unchecked = check is None or check[0] < used.end - self.spare
        if used and unchecked and not stage.indexed and self._may_differ(stage):
            raise CannotRewindError(NOT_NOTED.format(stage.name))
        # A later change may rewind it. The filters below it are then no longer these.
        above = {key_of(each, ()) for part in stage.inputs for each in part.chain()}
        entries = [each._replace(kept=None) for each in own]
        entries += [each for key in above for each in self.entries.get(key, ())]
        if not used and not (entries and stage.rewinds):
            return mark._replace(arrears=None) if mark.given else mark.cursor
        arrears = Arrears(used, check, list(self.skips), entries if stage.rewinds else [])
        return mark._replace(arrears=arrears.packed())

    def _above(self) -> "Rewinder":
        """For the input of the stage that is being rewound."""
        stage = self.stage
        assert stage is not None
        spare = self.spare if stage.traits.flow is Flow.SLICE and len(stage.inputs) == 1 else 0
        if isinstance(stage, Batches):
            spare = (self.spare + 1) * (size_in(self.saved_signature) or 1) - 1
        samples = isinstance(stage, Unbatch) or (
            self.parts_are_samples and stage.traits.keeps_values
        )
        return replace(self, spare=spare, parts_are_samples=samples)

    def _knowing(
        self, entries: Iterable[Passage], skips: Iterable[tuple[int, ...]] = ()
    ) -> "Rewinder":
        new = defaultdict[Key, list[Passage]](list)
        for each in entries:
            new[each.key[:2]].append(each)
        more = {key: [*self.entries.get(key, ()), *each] for key, each in new.items()}
        known = self.entries | more if more else self.entries
        return replace(self, entries=known, skips=(*self.skips, *skips))

    def _entries_of(self, stage: Stage[Any]) -> list[Passage]:
        key = key_of(stage, self.lap_numbers)
        return [each for each in self.entries.get(key[:2], ()) if each.key == key]

    def _from(self, start: int, entries: Iterable[Passage]) -> Passage | None:
        """Those from this output on, unless some are missing."""
        joined = [each for each in joined_passages(entries) if each.end > start]
        return joined[0] if len(joined) == 1 and joined[0].start <= start else None

    def _enough(self, found: Sequence[Any], wanted: int, stage: Stage[Any]) -> Sequence[Any]:
        if len(found) < wanted - self.spare:
            raise CannotRewindError(NOT_NOTED.format(stage.name))
        return found

    def _dropped_some(self, stage: Stage[Any]) -> bool:
        """Whether it did in the saved run, which may have had another `on_error`."""
        traits = stage.traits
        if self._is_added(stage) or not stage.signature:
            return traits.divides and self.world_size > 1
        drops = traits.flow is not Flow.ONE_TO_ONE or traits.skips is Skips.REPEATABLY
        sources = {each.input for each in stage.chain()} if self.skips else ()
        return drops or any(skip[0] == stage.number and skip[1] in sources for skip in self.skips)

    def _leaves_origins(self, by_item: list[Stage[Any]], stage: Stage[Any]) -> bool:
        """Whether the stage below these saw the origins as `stage` gave them. See ops/stamp.py."""
        saved = (each.traits for each in by_item if not self._is_added(each))
        as_given = all(traits.one_to_one and not traits.files for traits in saved)
        return as_given and FileUse.GIVES not in stage.traits.files

    def _joins_ranks(self, stage: Stage[Any]) -> bool:
        return self.world_size > 1 and bool(changed_shards(self.change, stage))

    def _is_added(self, stage: Stage[Any]) -> bool:
        return self.change.was.get(id_of(stage) or (-1, -1)) == ""

    def _may_differ(self, stage: Stage[Any]) -> bool:
        return self.change.may_alter(stage)

    def _has_changed(self, stage: Stage[Any]) -> bool:
        """Or may have, where no checksum would show it."""
        changed = any(id_of(each) in self.change.was for each in stage.chain())
        return changed or self._joins_ranks(stage)
