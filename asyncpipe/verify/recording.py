"""Reads one pass of a loader, and records what came."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any, Self

from asyncpipe.engine.stats import Stats
from asyncpipe.runtime.loader import Loader
from asyncpipe.verify import stages
from asyncpipe.verify.report import Delivered, Scenario
from asyncpipe.verify.snapshots import snapshot


@dataclass
class Recording:
    """One pass, from step `start` and for at most `limit` items. An error ends it, and is kept."""

    limit: int
    start: int = 0
    rank: int | None = None
    keeps_states: bool = False
    values: list[Any] = field(default_factory=list)  # The items themselves.
    items: list[Delivered] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)  # Before the first item, and after each.
    error: Exception | None = None
    state_error: Exception | None = None  # Why `states` ends early.
    length: int | None = None  # What `len(loader)` promised.
    stats: Stats = field(default_factory=Stats)

    def at(self, index: int) -> Delivered:
        """Stands for an item that may not have come."""
        return Delivered(None, index, self.rank)

    def few_steps(self) -> list[int]:
        """Both ends, the step beside each, and the middle."""
        last = len(self.items)
        return sorted({0, min(1, last), last // 2, max(0, last - 1), last})

    def measure(self, loader: Loader[Any]) -> Self:
        with suppress(TypeError):  # The length is not known.
            self.length = len(loader)
        return self

    def read(self, loader: Loader[Any], state: Any = None) -> Self:
        return self._read(loader, state, lambda: zip(loader, repeat("")))

    def read_with_sources(self, loader: Loader[Any]) -> Self:
        return self._read(loader, None, lambda: stages.with_sources(loader))

    def _read(
        self, loader: Loader[Any], state: Any, start: Callable[[], Iterator[tuple[Any, str]]]
    ) -> Self:
        try:
            if state is not None:
                loader.load_state_dict(state)
            self._add_state(loader)
            for value, source in islice(start(), self.limit):
                self._add(value, loader, source)
        except Exception as error:
            self.error = error
        return self

    async def read_async(self, loader: Loader[Any]) -> Self:
        try:
            async for value in loader:
                self._add(value, loader)
                if len(self.items) == self.limit:
                    break
        except Exception as error:
            self.error = error
        return self

    def require_no_error(self, scenario: Scenario) -> None:
        if (error := self.error) is not None:
            at = self.at(self.start + len(self.items))
            raise scenario.broken(at, f"got {type(error).__name__}: {error}") from error

    def _add(self, value: Any, loader: Loader[Any], source: str = "") -> None:
        index = self.start + len(self.items)
        self.values.append(value)
        self.items.append(Delivered(snapshot(value), index, self.rank, source))
        self._add_state(loader)

    def _add_state(self, loader: Loader[Any]) -> None:
        if self.keeps_states and self.state_error is None:
            try:
                self.states.append(json.loads(json.dumps(loader.state_dict())))
            except Exception as error:
                self.state_error = error
