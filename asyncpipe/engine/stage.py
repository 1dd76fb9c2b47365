"""The stage contract: a frozen description, and an async generator that runs it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import Cursor, Items

if TYPE_CHECKING:
    from asyncpipe.engine.context import Context

T = TypeVar("T")

OUTPUT = "output"  # The name of the queue that the consumer reads.


class StageNames:
    """Gives out names that no stage has yet."""

    def __init__(self, stages: Iterable[Stage[Any]]) -> None:
        self._taken = {OUTPUT, *(stage.name for stage in stages)}
        self._copies: dict[str, int] = {}  # So that many stages of one name cost no more each.

    def unique(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._copies[name] = self._copies.get(name, 1) + 1
            unique = f"{name} #{self._copies[name]}"
        self._taken.add(unique)
        return unique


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


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(ABC, Generic[T]):
    name: str = ""
    # Keys the stage's randomness, so it counts the user's stages and ignores planning and tuning.
    number: int = 0
    input: int = 0  # The number of its source, or of the first of several.
    # Random, and the same in all copies of a stage: it shows that a pipeline is used twice. It says
    # nothing of what the stage does, so it belongs in no key or state.
    token: bytes = field(default_factory=lambda: os.urandom(8))

    shuffles: ClassVar[bool] = False  # Whether its purpose is a new order each epoch.
    varies: ClassVar[bool] = False  # Whether its order may differ between epochs at all.
    regroups: ClassVar[bool] = False  # Whether which items it makes depends on their order.
    batches: ClassVar[bool] = False
    keeps_to_a_task: ClassVar[bool] = False  # As a user's generator may have to.
    keeps_values: ClassVar[bool] = False  # Whether it only chooses among them, or orders them.
    holds_back: ClassVar[bool] = False  # Whether its cursor differs once its input has ended.

    @abstractmethod
    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """The items that follow `cursor`."""

    @property
    @abstractmethod
    def signature(self) -> str | None:
        """What a saved state must agree on, or None if the stage is only tuning."""

    @property
    def indexed(self) -> bool:
        """Whether the output has a length and random access."""
        return False

    @property
    def looks_ahead(self) -> bool:
        """Whether the stage queues items, and so takes a share of the memory budget."""
        return False

    @property
    def replays(self) -> bool:
        """Whether a resume rereads some of the input, and needs it in the same order."""
        return False

    @property
    def endless(self) -> bool:
        return False

    @property
    def timed(self) -> bool:
        """Whether its output depends on timing."""
        return False

    @property
    def divides(self) -> bool:
        """Whether it gives each rank other items."""
        return False

    @property
    def divided(self) -> bool:
        return any(stage.divides for stage in self.chain())

    @property
    def remedy(self) -> str | None:
        """Ends "The bottleneck is 'name', ...". None for a stage that is never one by itself."""
        return None

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return ()

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return self

    def on_inputs(self, change: Callable[[Stage[Any]], Stage[Any]]) -> Self:
        return self.with_inputs(tuple(map(change, self.inputs)))

    def length(self, count: LengthQuery) -> int | None:
        return None

    def chain(self) -> Iterator[Stage[Any]]:
        """Every stage from the sources down to this one."""
        stages: list[Stage[Any]] = []
        left: list[Stage[Any]] = [self]
        while left:
            stages.append(stage := left.pop())
            left += stage.inputs
        return iter(stages[::-1])


@dataclass(frozen=True, eq=False)
class UnaryStage(Stage[T]):
    upstream: Stage[Any]

    @property
    def one_to_one(self) -> bool:
        """Whether the i-th output depends on the i-th input alone."""
        return False

    @property
    def indexed(self) -> bool:
        return self.one_to_one and self.upstream.indexed

    def length(self, count: LengthQuery) -> int | None:
        return self.upstream.length(count) if self.one_to_one else None

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return (self.upstream,)

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return replace(self, upstream=inputs[0])


@dataclass(frozen=True, eq=False)
class Probe(UnaryStage[T]):
    """A stage that the planner adds. It changes no value and no cursor, and no state names it."""

    keeps_values = True

    @classmethod
    def below(cls, stage: Stage[Any], *fields: Any) -> Self:
        name = f"{cls.__name__} below {stage.name}"
        return cls(stage, *fields, name=name, number=stage.number, input=stage.input)

    @property
    def signature(self) -> None:
        return None

    @property
    def one_to_one(self) -> bool:
        return True
