"""Rewrites the inputs of a `zip`, so that the wrong items never meet.

- An input's "tail" is its last run of stages that give one item for one. A skip there leaves a gap
  that can be counted, so the whole tuple is dropped.
- A skip further up can't be traced to one tuple. It is harmless if the inputs share that stage and
  both copies skip the same samples, which is checked. Otherwise it is an error.
- Inputs that are shuffled independently are unrelated, and are not checked against each other.

Copies of one stage in several inputs are recognised by their `token`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import combinations, takewhile
from typing import Any

from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import FileUse, Flow, Resume, Skips
from asyncpipe.ops.combine import zip_probes as probes
from asyncpipe.ops.combine.zip import Zip, ZipChecks
from asyncpipe.ops.combine.zip_probes import UNRELATED, NoteEntries, Renumber
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.seeded import is_shuffle, shuffles_in
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.foreign_state import has_state
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.mapping import Map


def with_pairing(stage: Stage[Any]) -> Stage[Any]:
    return _Pairing(stage).rewritten() if isinstance(stage, Zip) and stage.paired else stage


def require_pairable(parts: tuple[Stage[Any], ...]) -> None:
    for pair in _related(parts):
        first, second = (list(parts[number].chain()) for number in pair)
        if timed := next((s for s in first + second if s.traits.timed and s.traits.batches), None):
            raise ValueError(
                f"'{timed.name}' has max_wait, so its batches would not line up with the other "
                f"inputs of zip(). Batch after zip(). {UNRELATED}"
            )
        tokens = {stage.token for stage in first if _has_one_position(stage)}
        if any(stage.token in tokens for stage in second):
            raise ValueError(
                "Two inputs of zip() read one queue, or one iterable that keeps its position, so "
                "each would get other items. Read it once, as in p.map(lambda x: (x, f(x))). "
                f"{UNRELATED}"
            )


def _has_one_position(stage: Stage[Any]) -> bool:
    """Whether two readers of this source would take items from each other."""
    if isinstance(stage, IterableSource):  # Hugging Face's is copied for each read.
        return has_state(stage.source) and hf_streams.dataset_of(stage.source) is None
    return stage.traits.resume is Resume.NEVER


def _related(parts: tuple[Stage[Any], ...]) -> list[tuple[int, int]]:
    """The pairs of inputs that have the same shuffles, or none."""
    shuffles = [shuffles_in(part).keys() for part in parts]
    return [(a, b) for a, b in combinations(range(len(parts)), 2) if shuffles[a] == shuffles[b]]


class _Pairing:
    def __init__(self, stage: Zip) -> None:
        self._zip = stage
        self._chains = [list(part.chain()) for part in stage.parts]
        self._tokens = [Counter(each.token for each in chain) for chain in self._chains]
        self._related = _related(stage.parts)
        self._tails = self._countable_tails()
        keys = [*map(self._selection_key, range(len(stage.parts)))]
        self._identical = [(a, b) for a, b in self._related if keys[a] == keys[b]]
        self._shifts = self._shifts_to_first_copies()

    def rewritten(self) -> Zip:
        numbers = range(len(self._chains))
        may_differ = [any(map(_may_diverge, chain)) for chain in self._chains]
        checks = ZipChecks(
            counted=tuple(n for n in numbers if self._tails[n]),
            watched=tuple(stage.name for n in numbers for stage in self._watched(n)),
            identical=tuple(pair for pair in self._identical if may_differ[pair[0]]),
            undividable=self._undividable(),
        )
        parts = tuple(self._rewrite(n, self._zip.parts[n], False) for n in numbers)
        return replace(self._zip, parts=parts, checks=checks)

    def _partners(self, number: int) -> list[int]:
        return [a + b - number for a, b in self._related if number in (a, b)]

    def _countable_tails(self) -> list[list[Stage[Any]]]:
        """Each input's tail, from the end back to the earliest stage in it that may skip.

        A stage that lies further up in another input is in no tail. In `zip(p, p.skip(1))`, both
        inputs must simply go on past what `p` skips.
        """
        tails = [list(_tail(part)) for part in self._zip.parts]
        further_up = {
            stage.token
            for chain, tail in zip(self._chains, tails, strict=True)
            for stage in chain
            if stage not in tail
        }
        tails = [list(takewhile(lambda s: s.token not in further_up, tail)) for tail in tails]
        for tail in tails:
            while tail and not _may_skip(tail[-1]):
                tail.pop()
        return tails

    def _selection_key(self, number: int) -> list[Hashable]:
        """All that decides which samples the input gives. Inputs with equal keys give the same."""
        key: list[Hashable] = []
        for stage in self._chains[number]:
            if is_shuffle(stage):
                key.append(stage.order_id)
            elif _goes_by_position(stage):
                key.append((stage.signature, _shards_by_hash(stage)))
            elif not stage.traits.one_to_one and stage not in self._tails[number]:
                key.append(stage.token)
        return key

    def _watched(self, number: int) -> Iterator[Stage[Any]]:
        """The stages above its tail that may skip, and that a related input does not have."""

        def is_own(stage: Stage[Any]) -> bool:
            skips = _may_skip(stage) or isinstance(stage, Flatten)  # Nested pipelines may skip.
            return skips and any(stage.token not in self._tokens[n] for n in self._partners(number))

        for stage in self._chains[number]:
            # A cache reports the skips from when it was filled, which may be an earlier run.
            kept = stage.traits.flow is Flow.STORE and any(map(is_own, stage.chain()))
            if kept or (is_own(stage) and stage not in self._tails[number]):
                yield stage

    def _undividable(self) -> str | None:
        for pair in self._related:
            hashed = any(_shards_by_hash(s) for n in pair for s in self._chains[n])
            if hashed and pair not in self._identical:
                return (
                    f"An input of '{self._zip.name}' is divided below a stage that may skip or "
                    "reorder, so a rank would not get the same places of each input. Put shard() "
                    f"above that stage. {UNRELATED}"
                )
        return None

    def _shifts_to_first_copies(self) -> dict[Stage[Any], int]:
        """For each copy of a stage of an earlier input: its source's number, less the first's."""
        firsts: dict[bytes, list[Stage[Any]]] = {}
        shifts = {}
        for chain in self._chains:
            own: defaultdict[bytes, list[Stage[Any]]] = defaultdict(list)
            for stage in chain:
                if earlier := firsts.get(stage.token):
                    first = earlier[min(len(own[stage.token]), len(earlier) - 1)]
                    shifts[stage] = stage.input - first.input
                own[stage.token].append(stage)
            firsts = own | firsts
        for a, b in reversed(self._identical):
            for stage in self._chains[b]:
                if isinstance(stage, Shard):
                    shifts[stage] = self._zip.parts[b].input - self._zip.parts[a].input
        return shifts

    def _rewrite(self, number: int, stage: Stage[Any], decides: bool) -> Stage[Any]:
        """This stage of input `number` and all above it, with their probes.

        `decides` says that a copied stage below this one picks items by value, as `filter` does.
        Then both copies of this one must get the same random numbers, or they would pick others.
        """
        shift = self._shifts.get(stage, 0)
        is_cache = stage.traits.flow is Flow.STORE and not stage.indexed
        decides = (decides or (shift != 0 and stage.traits.by_value)) and not is_cache
        new = stage.on_inputs(lambda above: self._rewrite(number, above, decides))
        if isinstance(new, Map) and self._partners(number):
            new = new.in_order()
        if self._tails[number] and stage is self._tails[number][-1]:
            new = new.on_inputs(lambda above: NoteEntries.below(above, self._zip.name, number))
        if shift and ((decides and _may_draw(stage)) or _shards_by_hash(stage)):
            new = Renumber.below(new.on_inputs(lambda above: _renumbered(above, -shift)), shift)
        diverges = _may_diverge(stage) and stage not in self._tails[number]
        for pair in self._related if diverges or isinstance(stage, IterableSource) else ():
            if number in pair and all(self._tokens[n][stage.token] == 1 for n in pair):
                if not diverges:
                    new = probes.CheckSameValues.below(new, self._zip.name, (stage.token, *pair))
                elif pair not in self._identical:
                    new = probes.CheckSameSamples.below(new, self._zip.name, (stage.token, *pair))
        return new


def _renumbered(stage: Stage[Any], shift: int) -> Stage[Any]:
    if isinstance(stage, Renumber) and stage.shift == -shift:
        return stage.upstream  # So that neighbouring maps can still be fused.
    return Renumber.below(stage, shift)


def _tail(stage: Stage[Any]) -> Iterator[Stage[Any]]:
    """The last stages, as far as each gives one item for one, skips aside."""
    while isinstance(stage, UnaryStage) and stage.traits.flow is Flow.ONE_TO_ONE:
        yield stage
        stage = stage.upstream


def _goes_by_position(stage: Stage[Any]) -> bool:
    """Whether its signature alone says which items it gives, as for `take` and `batch`."""
    traits = stage.traits
    counts = traits.flow in (Flow.SLICE, Flow.SHARD, Flow.BATCH) and not traits.by_value
    return counts and not traits.varies and bool(stage.inputs)


def _may_draw(stage: Stage[Any]) -> bool:
    """Whether it may call `ap.rng()` for each sample."""
    return stage.traits.maps and stage.traits.files is not FileUse.READS_WHOLE


def _shards_by_hash(stage: Stage[Any]) -> bool:
    return isinstance(stage, Shard) and stage.by_origin


def _may_skip(stage: Stage[Any]) -> bool:
    return stage.traits.skips is not Skips.NEVER


def _may_diverge(stage: Stage[Any]) -> bool:
    """Whether two copies of it might give different samples."""
    return _may_skip(stage) or stage.traits.by_value
