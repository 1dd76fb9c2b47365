"""Runs a sampler, or an iterable dataset, so that it can be run again to the same place."""

import copy
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Self

import torch

from asyncpipe.adapters.dataloader.position import Position
from asyncpipe.adapters.dataloader.variables import Values, Variable, values_of

# Each takes about 3 kB of a state.
MOST_DRAWS = 1000


class Recording:
    """Stands in for the source, and keeps the position's count, checksum and draws up to date.

    `source` gives pairs: an item, and the checksum of the items so far.
    """

    def __init__(
        self,
        source: Iterable[tuple[Any, int]],
        generators: Mapping[str, Variable],
        position: Position,
    ) -> None:
        self._source, self._generators, self._position = source, generators, position
        self._left: Values = {}  # Each generator, as the source last left it.
        self.failures = 0  # They count as steps only once the source has gone on after them.

    def __iter__(self) -> Self:
        self._items = self._watched(iter, self._source)
        self._position.starts += 1
        return self

    def __next__(self) -> Any:
        return self.step(None)

    def step(self, worker: int | None) -> Any:
        """The next item, which is noted as due from that worker, if one is given."""
        position = self._position
        try:
            pair = self._watched(next, self._items, None)
        except BaseException:
            self.failures += 1
            raise
        # No call from here on, so a signal's handler never finds the position half changed.
        if pair is not None or not self.failures:
            position.steps, self.failures = position.steps + self.failures + 1, 0
            position.exhausted = pair is None
        if pair is None:
            raise StopIteration
        item, position.checksum = pair
        if worker is not None:
            position.due[position.steps - 1] = worker
        return item

    def replay(self) -> tuple[dict[int, Any], int, Exception | None]:
        """Gives the items of the steps that are due, their checksum, and the last error met."""
        position, draws = self._position, dict[int, Values]()
        calls = position.starts + position.steps
        position.draws = [draw for draw in position.draws if draw[0] < calls]
        for call, name, state in position.draws:
            draws.setdefault(call, {})[name] = state
        due, checksum, error = {}, 0, None
        for call in range(calls):
            for name, state in draws.get(call, {}).items():
                if name in self._generators:
                    self._generators[name].set(state)
            if call < position.starts:
                self._items = iter(self._source)
                continue
            try:
                pair = next(self._items, None)
            except Exception as failure:  # The first run may have gone on after it too.
                pair, error = None, failure
            if pair is not None:
                checksum = pair[1]
                if call - position.starts in position.due:
                    due[call - position.starts] = pair[0]
        drawn = {name for _, name, _ in position.draws} & self._generators.keys()
        self._left = {name: self._generators[name].get() for name in drawn}
        return due, checksum, error

    def _watched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        position = self._position
        if len(position.draws) > MOST_DRAWS:
            return function(*arguments)
        before = values_of(self._generators)
        try:
            return function(*arguments)
        finally:
            for name, generator in self._generators.items():
                if (after := generator.get()) != before[name]:
                    if self._left.get(name) != before[name]:
                        call = position.starts + position.steps + self.failures
                        position.draws.append((call, name, before[name]))
                    self._left[name] = after


class Indices:
    """A sampler as the source of a recording."""

    def __init__(self, sampler: Iterable[Any], batched: bool) -> None:
        self._sampler, self._batched = sampler, batched

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        self._checksum = 0
        return map(self._pair, self._sampler)

    def _pair(self, index: Any) -> tuple[Any, int]:
        if self._batched and not isinstance(index, Sized):
            index = list(index)
        text = _to_json(index).encode()
        self._checksum = zlib.crc32(text, self._checksum)
        # A sampler may reuse its list or array.
        index = index.clone() if isinstance(index, torch.Tensor) else copy.copy(index)
        return index, self._checksum


def _spelt(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else type(index).__name__


_to_json = json.JSONEncoder(default=_spelt, skipkeys=True, check_circular=False).encode
