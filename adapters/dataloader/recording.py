"""Runs a sampler, or an iterable dataset, and records enough to replay it to the same step."""

import copy
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Self

import torch

from asyncpipe.adapters.dataloader.position import BatchPosition
from asyncpipe.adapters.dataloader.variables import Values, Variables, values_of

MAX_DRAWS = 1000  # Generator states to record in a pass. Each takes about 3 kB of a saved state.


class RecordedSource:
    """Wraps the source, and keeps the position's step count, checksum and `draws` up to date.

    `source` yields pairs: an item, and the checksum of the items so far. A generator's state is
    recorded when the source first draws from it, and again whenever other code has drawn between.
    """

    def __init__(
        self, source: Iterable[Any], generators: Variables, position: BatchPosition
    ) -> None:
        self._source, self._generators, self._position = source, generators, position
        self._left: Values = {}  # Each generator's state after the source's last draw.
        self.failures = 0  # Errors in a row. They count as steps only if an item follows.

    def __iter__(self) -> Self:
        self._items = self._recorded(iter, self._source)
        self._position.starts += 1
        return self

    def __next__(self) -> Any:
        return self.step(None)

    def step(self, worker: int | None) -> Any:
        """The next item. If `worker` is given, the step is noted as due from that worker."""
        position = self._position
        try:
            pair = self._recorded(next, self._items, None)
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
        """Returns the undelivered steps' items, the checksum of all, and the last error raised."""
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

    def _recorded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        position = self._position
        if len(position.draws) > MAX_DRAWS:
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


class ChecksummedSampler:
    """A sampler's indices, each with the running checksum, for `RecordedSource`."""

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


def _as_json_value(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else type(index).__name__


_to_json = json.JSONEncoder(default=_as_json_value, skipkeys=True, check_circular=False).encode
