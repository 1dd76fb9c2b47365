"""Rewrites the inputs of a `zip`, so that the wrong items never meet.

A skip in an input's last stages leaves a gap that can be counted, and drops the tuple. A skip
further up can't be traced to one tuple. It is harmless if all inputs share that stage and skip
alike, which is checked, and otherwise it is an error. Inputs that are shuffled apart are not held
to each other.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import combinations, takewhile
from typing import Any, TypeVar

from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import FileUse, Flow, Resume
from asyncpipe.ops.combine.lineage import is_shuffle, may_skip, order_of
from asyncpipe.ops.combine.zip import Checks, Zip
from asyncpipe.ops.combine.zip_orders import orders
from asyncpipe.ops.combine.zip_probes import UNRELATED, CountItems, Renumber, SameItems, Witness
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.foreign_state import has_state
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.mapping import Map

T = TypeVar("T")


def with_pairing(stage: Stage[T]) -> Stage[T]:
    stage = stage.on_inputs(with_pairing)
    if isinstance(stage, Zip) and stage.paired:
        paired: Stage[Any] = _Pairing(stage).rewritten()
        return paired
    return stage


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
    if isinstance(stage, IterableSource):  # Hugging Face's is copied for each read.
        return has_state(stage.source) and hf_streams.dataset_of(stage.source) is None
    return stage.traits.resume is Resume.NEVER


def _related(parts: tuple[Stage[Any], ...]) -> list[tuple[int, int]]:
    """The pairs of inputs that have the same shuffles, or none."""
    shuffles = [orders(part).keys() for part in parts]
    return [(a, b) for a, b in combinations(range(len(parts)), 2) if shuffles[a] == shuffles[b]]


class _Pairing:
    def __init__(self, stage: Zip) -> None:
        self._zip = stage
        self._chains = [list(part.chain()) for part in stage.parts]
        self._tokens = [Counter(each.token for each in chain) for chain in self._chains]
        self._related = _related(stage.parts)
        self._tails = self._countable_tails()
        shapes = [*map(self._shape, range(len(stage.parts)))]
        self._twins = [(a, b) for a, b in self._related if shapes[a] == shapes[b]]
        self._shifts = self._shifts_to_first_copies()

    def rewritten(self) -> Zip:
        numbers = range(len(self._chains))
        may_differ = [any(map(_may_diverge, chain)) for chain in self._chains]
        checks = Checks(
            counted=tuple(n for n in numbers if self._tails[n]),
            watched=tuple(stage.name for n in numbers for stage in self._watched(n)),
            twins=tuple(pair for pair in self._twins if may_differ[pair[0]]),
            undividable=self._undividable(),
        )
        parts = tuple(self._rewrite(n, self._zip.parts[n], False) for n in numbers)
        return replace(self._zip, parts=parts, checks=checks)

    def _partners(self, number: int) -> list[int]:
        return [a + b - number for a, b in self._related if number in (a, b)]

    def _countable_tails(self) -> list[list[Stage[Any]]]:
        """Each input's last stages, up to the first of them that may skip.

        In `zip(p, p.skip(1))` both must go on past what `p` skips, so `p` is in neither tail.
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
            while tail and not may_skip(tail[-1]):
                tail.pop()
        return tails

    def _shape(self, number: int) -> list[Hashable]:
        """All that decides which samples the input gives."""
        shape: list[Hashable] = []
        for stage in self._chains[number]:
            if is_shuffle(stage):
                shape.append(order_of(stage))
            elif _goes_by_position(stage):
                shape.append((stage.signature, getattr(stage, "by_origin", False)))
            elif not stage.traits.one_to_one and stage not in self._tails[number]:
                shape.append(stage.token)
        return shape

    def _watched(self, number: int) -> Iterator[Stage[Any]]:
        def is_own(stage: Stage[Any]) -> bool:
            skips = may_skip(stage) or isinstance(stage, Flatten)  # Its pipelines may.
            return skips and any(stage.token not in self._tokens[n] for n in self._partners(number))

        for stage in self._chains[number]:
            # These count what was skipped when they were made, which may be in an earlier run.
            kept = stage.traits.flow is Flow.STORE and any(map(is_own, stage.chain()))
            if kept or (is_own(stage) and stage not in self._tails[number]):
                yield stage

    def _undividable(self) -> str | None:
        for pair in self._related:
            hashed = any(getattr(s, "by_origin", False) for n in pair for s in self._chains[n])
            if hashed and pair not in self._twins:
                return (
                    f"An input of '{self._zip.name}' is divided below a stage that may skip or "
                    "reorder, so a rank would not get the same places of each input. Put shard() "
                    f"above that stage. {UNRELATED}"
                )
        return None

    def _shifts_to_first_copies(self) -> dict[Stage[Any], int]:
        """For each stage that an earlier input has too: how far their sources' numbers differ."""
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
        for a, b in reversed(self._twins):
            for stage in self._chains[b]:
                if isinstance(stage, Shard):
                    shifts[stage] = self._zip.parts[b].input - self._zip.parts[a].input
        return shifts

    def _rewrite(self, number: int, stage: Stage[Any], decides: bool) -> Stage[Any]:
        """`decides` says that a shared stage below this one chooses by what it is given."""
        shift = self._shifts.get(stage, 0)
        is_cache = stage.traits.flow is Flow.STORE and not stage.indexed
        decides = (decides or (shift != 0 and stage.traits.by_value)) and not is_cache
        new = stage.on_inputs(lambda above: self._rewrite(number, above, decides))
        if isinstance(new, Map) and self._partners(number):
            new = new.in_order()
        if self._tails[number] and stage is self._tails[number][-1]:
            new = new.on_inputs(lambda above: CountItems.below(above, self._zip.name, number))
        draws = decides and _may_draw(stage)
        if shift and (draws or getattr(stage, "by_origin", False)):
            new = Renumber.below(new.on_inputs(lambda above: _renumbered(above, -shift)), shift)
        diverges = _may_diverge(stage) and stage not in self._tails[number]
        for pair in self._related if diverges or isinstance(stage, IterableSource) else ():
            if number in pair and all(self._tokens[n][stage.token] == 1 for n in pair):
                if not diverges:
                    new = SameItems.below(new, self._zip.name, (stage.token, *pair))
                elif pair not in self._twins:
                    new = Witness.below(new, self._zip.name, (stage.token, *pair))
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


def _may_diverge(stage: Stage[Any]) -> bool:
    return may_skip(stage) or stage.traits.by_value
