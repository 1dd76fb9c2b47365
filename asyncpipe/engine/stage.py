"""The stage contract: a frozen description, and an async generator that runs it."""

from __future__ import annotations

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from typing import Any, Generic, Self, dataclass_transform

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.journal import MarkedCursor
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.tracing import traced
from asyncpipe.engine.tracking import Tracker, tracker_for
from asyncpipe.engine.traits import CAUTIOUS, TRANSPARENT, Flow, Traits
from asyncpipe.engine.used import Used

OUTPUT = "output"  # The name of the queue that the consumer reads.


class Operator(ABC, Generic[T]):
    """A resumable stage. Subclass it, write `run`, and pass an instance to `Pipeline.apply`.

    The built-in stages subclass it too. docs/extending.md has an example and the rules.
    """

    @abstractmethod
    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """An async generator of `(value, cursor, origin)`, which reads `ctx.input(...)`.

        Given a cursor that it has yielded, it must yield exactly what followed that item. `None`
        is the start. It need not count its items, pause for the event loop or close its input.
        """

    @property
    def traits(self) -> Traits:
        """What the planner may assume. By default the stage is never divided, fused or moved."""
        return CAUTIOUS

    @property
    def signature(self) -> str | None:
        """What a saved state must agree on: by default, the class's name and its plain data."""
        slots = (name for kind in type(self).__mro__ for name in vars(kind).get("__slots__", ()))
        texts = {name: _as_text(getattr(self, name, self)) for name in (*vars(self), *slots)}
        settings = (f"{name}={text}" for name, text in texts.items() if text is not None)
        return f"{type(self).__name__}({', '.join(settings)})"


def _as_text(value: Any) -> str | None:
    """The same in every process, and short. None for what is not plain data, such as a function."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        parts = [
            str(_as_text(part)) for part in (value.items() if isinstance(value, dict) else value)
        ]
        text = f"[{', '.join(sorted(parts) if isinstance(value, Set) else parts)}]"
    elif isinstance(value, (int, float, str, bytes, range, Enum, type(None))):
        text = ascii(value)
    else:
        return None
    return text if len(text) <= 60 else f"checksum {zlib.crc32(text.encode()):08x}"


class Remembered:
    """A field in which a pass leaves something for later ones. A host keeps its first copy."""

    lasts = True


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Frozen:
    """Makes each subclass a frozen dataclass, so that plans can share stages and `replace` them."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # No repr, since fields hold URLs with secrets, and whole datasets.
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Stage(_Frozen, Operator[T]):
    """An operator at its place in a pipeline.

    Every field is part of the key of a `cache()` below it. One that only tunes has `compare=False`.
    """

    _: KW_ONLY
    name: str = field(default="", compare=False)
    # Keys the stage's randomness, so it counts only the user's stages, and none that just tunes.
    number: int = 0
    input: int = 0  # The number of its source, or of the first of several.
    # Random, and the same in all copies of a stage, which shows where a pipeline is used twice.
    # It says nothing about what the stage does, so no cache key or state may include it.
    token: bytes = field(default_factory=lambda: os.urandom(8), compare=False)

    @property
    def signature(self) -> str | None:
        """Set it to None for a stage that changes no item and no cursor, and so is in no state."""
        return type(self).__name__

    def open(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """Its items, counted and paced. The caller must close them, and that closes its inputs.

        Use `ctx.input` or `ctx.open`, which close for you, unless another task will read them.
        """
        if ctx.keeps_journals and self.ends_rewinding:
            ctx = ctx.without_journals()
        if ctx.tracing or type(cursor) is MarkedCursor:
            return traced(self, ctx, cursor)
        return self.supervised(ctx, cursor)

    def supervised(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """`open`, once any journal has been seen to."""
        return ctx.supervise(self, cursor, ctx.stats[self.name])

    # The tree

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return ()

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return self

    @property
    def input_slots(self) -> Sequence[int]:
        """Each input's place, which stays the same when others are added or removed."""
        return range(len(self.inputs))

    def on_inputs(self, change: Callable[[Stage[Any]], Stage[Any]]) -> Self:
        return self.with_inputs(tuple(map(change, self.inputs)))

    def chain(self) -> Iterator[Stage[Any]]:
        """Every stage from the sources down to this one."""
        stages: list[Stage[Any]] = []
        left: list[Stage[Any]] = [self]
        while left:
            stages.append(stage := left.pop())
            left += stage.inputs
        return iter(stages[::-1])

    @property
    def divided(self) -> bool:
        """Whether each rank gets other items from it."""
        return any(stage.traits.divides for stage in self.chain())

    @property
    def has_batches(self) -> bool:
        return any(stage.traits.batches for stage in self.chain())

    # How many items

    @property
    def indexed(self) -> bool:
        """Whether the output has a length and random access."""
        return False

    def length(self, query: LengthQuery) -> int | None:
        return None

    def endless_stage(self, read_whole: bool) -> Stage[Any] | None:
        """The stage that is sure to keep this one from ending. It may be this one.

        Unless the output is `read_whole`, a later stage may stop before it gets that far.
        """
        return None

    def inputs_for(self, outputs: int) -> int | None:
        """How many items it must be given before so many outputs are ready. None for all."""
        return None if self.traits.flow is Flow.STORE else outputs

    # Other forms of the stage, for the planner. By default it stays as it is.

    def with_fusion(self) -> Stage[T]:
        """With the stage above it in the same worker task, if both allow that."""
        return self

    @property
    def steps(self) -> tuple[Stage[Any], ...]:
        """The stages that have been fused into it, and then itself."""
        return (self,)

    def as_last(self) -> Stage[T]:
        """For when no other stage reads its values."""
        return self

    def for_debugging(self) -> Stage[T]:
        """Running in this process, on one item at a time."""
        return self

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[T]:
        """Giving what that rank got, on any rank, with `among` such copies open at once."""
        return self

    # A change of the pipeline. See checkpoint/rewinding.py.

    def passes_cursor(self, world_size: int) -> bool:
        """Whether it treats each item by itself, and has no position of its own."""
        return False

    @property
    def follows_index(self) -> bool:
        """Whether an output's number says which samples it has, so that it needs no journal."""
        return self.indexed

    @property
    def rewinds(self) -> bool:
        return type(self).rewind is not Stage.rewind and not self.indexed

    @property
    def ends_rewinding(self) -> bool:
        """Whether no change above it can be rewound. The planner's own stages don't count."""
        return not (self.rewinds or self.passes_cursor(1)) and bool(self.inputs and self.signature)

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        """A cursor at which it holds nothing, and will give what follows `cursor` but for the
        outputs that are `used`. What it held is read again, through the changed stages."""
        raise NotImplementedError

    def input_cursor(self, cursor: Cursor) -> Cursor:
        """The one within this, for a stage with one input. None if it does not say."""
        return cursor[0][0][0] if self.rewinds else None  # Most that do begin with a window.

    @property
    def counts_turns(self) -> bool:
        """Whether it is a shard that can be rewound, together with those of the other ranks."""
        return False

    def why_input_is_fixed(self, world_size: int) -> str | None:
        """Why a change above it could go wrong unnoticed."""
        return None

    # Checks and reports

    async def prepare(self, ctx: Context, plan: Stage[Any], dealt: bool) -> None:
        """Called before a pass reads anything. A `dealt` epoch began on another world size."""

    def why_not_divisible(self, rank_info: RankInfo) -> str | None:
        return None

    def why_not_before(self, call: str) -> str | None:
        """Why "split", "split by key" or "sample" would go wrong anywhere below it."""
        return None

    def tracker(self) -> Tracker | None:
        """What follows the items of an `asyncio.Queue` through one run of the stage."""
        return None if self.indexed else tracker_for(self.traits.flow)

    @property
    def graph_line(self) -> str:
        """What `graph()` shows for it."""
        return self.name

    @property
    def remedy(self) -> str | None:
        """Ends "The bottleneck is 'name', ...". None for a stage that is never one by itself."""
        return None

    @property
    def resume_cost(self) -> str | None:
        """Ends "On a resume, 'name' ...". None if a resume costs it nothing."""
        return None


class UnaryStage(Stage[T]):
    """A stage with one input."""

    upstream: Stage[Any]

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return (self.upstream,)

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return replace(self, upstream=inputs[0])

    @property
    def indexed(self) -> bool:
        return self.traits.one_to_one and self.upstream.indexed

    def length(self, query: LengthQuery) -> int | None:
        keeps_count = self.traits.one_to_one or self.traits.flow is Flow.REORDER
        return self.upstream.length(query) if keeps_count else None

    def passes_cursor(self, world_size: int) -> bool:
        traits = self.traits
        by_item = traits.flow in (Flow.ONE_TO_ONE, Flow.FILTER, Flow.SPLIT) and not traits.rereads
        return traits.one_to_one or (by_item and not self.indexed)

    def endless_stage(self, read_whole: bool) -> Stage[Any] | None:
        may_stop = self.traits.flow in (Flow.REGROUP, Flow.UNKNOWN)
        return None if may_stop else self.upstream.endless_stage(read_whole)


class Probe(UnaryStage[T]):
    """A stage that the planner adds. It changes no value or cursor, and is in no state or stats."""

    traits = TRANSPARENT
    signature = None

    @classmethod
    def below(cls, stage: Stage[Any], *fields: Any, name: str = "") -> Self:
        name = name or f"{cls.__name__} below {stage.name}"
        return cls(stage, *fields, name=name, number=stage.number, input=stage.input)

    def supervised(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return ctx.supervise(self, cursor, StageCounters())


def without_probes(stage: Stage[T]) -> Stage[T]:
    """The nearest stage, from this one up, that the planner did not add."""
    return without_probes(stage.upstream) if isinstance(stage, Probe) else stage


@dataclass(frozen=True)
class LengthQuery:
    """What lengths depend on."""

    listed: Callable[[Stage[Any]], int]  # The length of a source that has to be listed first.
    rank_info: RankInfo = ALONE
    known: dict[str, int | None] = field(default_factory=dict)

    def undivided(self, stage: Stage[Any]) -> int | None:
        """Asked once for all ranks, since a dataset's `len` may be slow."""
        if stage.name not in self.known:
            self.known[stage.name] = stage.length(self)
        return self.known[stage.name]


class StageNames:
    """Gives out names that no stage has yet."""

    def __init__(self, stages: Iterable[Stage[Any]]) -> None:
        self._taken = {OUTPUT, *(stage.name for stage in stages)}
        self._copies: dict[str, int] = {}  # The last number tried, so that a search starts there.

    def unique(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._copies[name] = self._copies.get(name, 1) + 1
            unique = f"{name} #{self._copies[name]}"
        self._taken.add(unique)
        return unique
