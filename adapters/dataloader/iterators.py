"""One epoch's batches, and the iterator that makes them in this process.

The iterators extend torch's own base class, so they call the sampler and draw their seeds exactly
when torch's do. That is what makes one seed give the same batches.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import dataloader as torch_loader
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe.adapters.dataloader import format_2
from asyncpipe.adapters.dataloader.discovery import is_torchs, nested_samplers
from asyncpipe.adapters.dataloader.fetching import Call, Fetcher
from asyncpipe.adapters.dataloader.position import Position
from asyncpipe.adapters.dataloader.recording import MOST_DRAWS, Indices, Recording
from asyncpipe.adapters.dataloader.timing import Timing
from asyncpipe.adapters.dataloader.variables import (
    GLOBALS,
    Generator,
    Variable,
    assign,
    preserved,
    values_of,
)
from asyncpipe.errors import StateError

CLOSED = "The loader is closed. Make a new DataLoader."
DATAPIPES = (data.IterDataPipe, data.MapDataPipe)


class _View:
    """What torch's base class is shown in place of the loader."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        self._loader, self._index_sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class BaseIterator(torch_loader._BaseDataLoaderIter):
    _next_data: Any
    _dataset: Any

    def __init__(
        self, loader: Any, position: Position, variables: Mapping[str, Variable], timing: Timing
    ) -> None:
        self._variables, self._timing = variables, timing
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._fetcher = Fetcher(
            loader.dataset,
            loader.collate_fn,
            loader._auto_collation,
            loader.batch_size,
            loader.drop_last,
        )
        self._prepare(loader, position)
        if position.seed is None:
            super().__init__(_View(loader, self._recorded_sampler))  # type: ignore[arg-type]
            position.seed, position.shared_seed = int(self._base_seed), self._shared_seed
        else:  # The seeds were drawn by the run that was saved.
            with preserved({"torch": GLOBALS["torch"], **self._generators}):
                super().__init__(_View(loader, ()))  # type: ignore[arg-type]
        self._index_sampler = loader._index_sampler
        self._seed = position.seed

    @property
    def is_whole(self) -> bool:
        """Whether its end is the epoch's, and not that of a drain or a failed source."""
        return not (self.draining or self.source.failures)

    def close(self) -> None:
        """End any workers."""

    def abort(self) -> None:
        """`close`, without waiting for their batches."""

    def _prepare(self, loader: Any, position: Position) -> None:
        self.position, self.draining = position, False
        self._failed: int | None = None  # The step of the latest error, if nothing has come since.
        self._generators = {n: v for n, v in self._variables.items() if isinstance(v, Generator)}
        source: Any = self._fetcher
        watched = self._generators
        if not self._is_iterable:
            sampler = loader._index_sampler
            if all(map(is_torchs, nested_samplers(sampler))):
                watched = {n: v for n, v in watched.items() if n not in ("random", "numpy")}
            if position.format_2_seed is not None:
                sampler = format_2.Sampler(sampler, loader.generator, position)
            source = Indices(sampler, loader._auto_collation)
        self.source = Recording(source, watched, position)
        # A state has only those that had changed since the start when it was taken.
        others = {n: v for n, v in self._variables.items() if n not in self._generators}
        position.at_start = values_of(others) | position.at_start

    @property
    def _recorded_sampler(self) -> Any:
        """For torch's base class to call iter() on."""
        return () if self._is_iterable else self.source

    def _replay(self) -> dict[int, Any]:
        """Takes the source to the position, and gives the indices of the steps that are due."""
        position = self.position
        assign(self._variables, position.at_start)
        with preserved(self._generators):
            due, checksum, error = self.source.replay()
        if position.checksum is None:  # Another rank's sampler has other indices.
            position.checksum = checksum
        if checksum == position.checksum:
            self._num_yielded = position.delivered
            return due
        what = "dataset" if self._is_iterable else "sampler"
        remedy = (
            "Give it a generator of its own: it shares one with other code, which drew in between "
            f"more than {MOST_DRAWS} times."
            if len(position.draws) > MOST_DRAWS
            else "Give it the same options and set_epoch(), have its order depend on no more, and "
            "give each rank the state that it saved."
        )
        raise StateError(
            f"The {what}'s first {position.steps - position.exhausted} batches are not those of "
            f"the saved run. {remedy}"
        ) from error

    def _next_indices(self, worker: int) -> Any:
        started = time.perf_counter()
        index = self.source.step(worker)
        self._timing.count("sampler", time.perf_counter() - started)
        return index

    def _call(self, step: int, index: Any) -> Call:
        if self.position.format_2_seed is not None:
            return format_2.call(self.position, step, index, self._auto_collation)
        return (self._seed, self.position.epoch), 1, ("", "", 0, step)

    def _pass_over_failure(self) -> None:
        """A batch that failed is still due, until the caller goes on without it."""
        if self._failed is not None:
            del self.position.due[self._failed]
            self._failed = None


class InProcess(BaseIterator):
    """All runs on the caller's thread when it is asked for, so it may use that thread's handles."""

    def __init__(self, loader: Any, position: Position, *others: Any) -> None:
        resumes = position.begun
        super().__init__(loader, position, *others)
        if self._timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if isinstance(self._dataset, DATAPIPES):
            data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        if position.shared_seed is not None:
            generator = torch.Generator().manual_seed(position.shared_seed)
            data.graph_settings.apply_random_seed(self._dataset, generator)
        self._due = self._replay() if resumes else {}
        if not position.starts:
            iter(self.source)
        position.begun = True

    def _next_data(self) -> Any:
        if self.draining:
            raise StopIteration
        self._pass_over_failure()
        position = self.position
        if self._is_iterable:
            started = time.perf_counter()
            batch = self.source.step(None)
        else:
            step = next(iter(self._due), None)
            index = self._next_indices(0) if step is None else self._due.pop(step)
            self._failed = step = position.steps - 1 if step is None else step
            started = time.perf_counter()
            batch = self._fetcher.fetch(index, self._call(step, index))
        self._timing.count("dataset", time.perf_counter() - started)
        if self._pin_memory:
            batch = pin_memory(batch, self._pin_memory_device)  # type: ignore[no-untyped-call]
        self._pass_over_failure()
        return batch
