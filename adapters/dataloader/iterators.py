"""The base of the iterators that make an epoch's batches, and the one that uses no workers.

They extend torch's own base class, so they call the sampler and draw their seeds exactly when
torch's do. That is what makes one seed give the same batches.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader as torch_loader
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe.adapters.dataloader import format_2
from asyncpipe.adapters.dataloader.discovery import has_custom_sampler, is_iterable
from asyncpipe.adapters.dataloader.fetching import BatchFetcher, RngKey
from asyncpipe.adapters.dataloader.position import BatchPosition
from asyncpipe.adapters.dataloader.recording import MAX_DRAWS, ChecksummedSampler, RecordedSource
from asyncpipe.adapters.dataloader.variables import (
    Variables,
    assign,
    generators_in,
    preserved,
    values_of,
)
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StateError

CLOSED = "The loader is closed. Make a new DataLoader."
DATAPIPES = (data.IterDataPipe, data.MapDataPipe)


@dataclass
class _WithSampler:
    """Stands in for a DataLoader, to make torch's base iterator use another sampler."""

    _loader: Any
    _index_sampler: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class BaseIterator(torch_loader._BaseDataLoaderIter):
    _next_data: Any
    _dataset: Any

    def __init__(
        self,
        loader: data.DataLoader[Any],
        position: BatchPosition,
        variables: Variables,
        stats: Mapping[str, StageCounters],
    ) -> None:
        self._variables, self._generators = variables, generators_in(variables)
        self._stats, self._is_iterable = stats, is_iterable(loader)
        self._fetcher = BatchFetcher(
            loader.dataset,
            loader.collate_fn,
            loader._auto_collation,
            loader.batch_size,
            loader.drop_last,
            self._is_iterable,
        )
        self._start_recording(loader, position)
        if position.seed is None:
            super().__init__(_WithSampler(loader, self._recorded_sampler))  # type: ignore[arg-type]
            position.seed, position.shared_seed = int(self._base_seed), self._shared_seed
        else:  # The saved run has drawn the seeds, so the draws that torch makes here are undone.
            with preserved(self._generators):
                super().__init__(_WithSampler(loader, ()))  # type: ignore[arg-type]
        self._index_sampler = loader._index_sampler
        self._seed = position.seed

    @property
    def completed(self) -> bool:
        """Whether it stopped at the end of the epoch, and not for a drain or a failed source."""
        return not (self.draining or self._source.failures)

    def abort(self) -> None:
        """End any workers, without waiting for their batches."""

    def _start_recording(self, loader: data.DataLoader[Any], position: BatchPosition) -> None:
        self.position, self.draining = position, False
        self._in_hand: int | None = None  # The step that is being delivered, or that has raised.
        source: Any = self._fetcher
        watched = self._generators
        if not self._is_iterable:
            sampler = loader._index_sampler
            if not has_custom_sampler(loader):
                watched = {n: v for n, v in watched.items() if n not in ("random", "numpy")}
            if position.format_2_seed is not None:
                sampler = format_2.SeededSampler(sampler, loader.generator, position)
            source = ChecksummedSampler(sampler, loader._auto_collation)
        self._source = RecordedSource(source, watched, position)
        # torch calls iter() on this. An iterable dataset is started later, or in the workers.
        self._recorded_sampler = () if self._is_iterable else self._source
        # A state leaves out the starting values that were still current when it was taken.
        others = {n: v for n, v in self._variables.items() if n not in self._generators}
        position.at_start = values_of(others) | position.at_start

    def _replay(self) -> dict[int, Any]:
        """Runs the source up to the position, and returns the indices of the undelivered steps."""
        position = self.position
        assign(self._variables, position.at_start)
        with preserved(self._generators):
            due, checksum, error = self._source.replay()
        if position.checksum is None:  # The state is another rank's, which had other indices.
            position.checksum = checksum
        if checksum == position.checksum:
            self._num_yielded = position.delivered
            return due
        what = "dataset" if self._is_iterable else "sampler"
        remedy = (
            "Give it a generator of its own: it shares one with other code, which drew in between "
            f"more than {MAX_DRAWS} times."
            if len(position.draws) > MAX_DRAWS
            else "Give it the same options and set_epoch(), have its order depend on no more, and "
            "give each rank the state that it saved."
        )
        raise StateError(
            f"The {what}'s first {position.steps - position.exhausted} batches are not those of "
            f"the saved run. {remedy}"
        ) from error

    def _next_indices(self, worker: int) -> Any:
        started = time.perf_counter()
        index = self._source.step(worker)
        self._count("sampler", time.perf_counter() - started)
        return index

    def _count(self, stage: str, busy_s: float) -> None:
        self._stats[stage].items += 1
        self._stats[stage].busy_s += busy_s

    def _rng_key(self, step: int, index: Any) -> RngKey:
        if self.position.format_2_seed is not None:
            return format_2.rng_key(self.position, step, index, self._auto_collation)
        return (self._seed, self.position.epoch), 1, ("", "", 0, step)

    def _retire_step(self) -> None:
        """Marks the step in hand as done, so that a resume does not make its batch again.

        If it raised, that happens only when the caller asks for the next batch.
        """
        if self._in_hand is not None:
            del self.position.due[self._in_hand]
            self._in_hand = None


class SingleProcessIterator(BaseIterator):
    """Makes each batch on demand on the caller's thread, whose handles the dataset may use."""

    def __init__(self, loader: data.DataLoader[Any], position: BatchPosition, *others: Any) -> None:
        super().__init__(loader, position, *others)
        if self._timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if isinstance(self._dataset, DATAPIPES):
            data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._fetcher.seed_datapipe(position.shared_seed)
        self._due = self._replay() if position.begun else {}
        if not position.starts:
            iter(self._source)
        position.begun = True

    def _next_data(self) -> Any:
        if self.draining:
            raise StopIteration
        self._retire_step()
        if self._is_iterable:
            started = time.perf_counter()
            batch = next(self._source)
        else:
            step = next(iter(self._due), None)
            index = self._next_indices(0) if step is None else self._due.pop(step)
            self._in_hand = step = self.position.steps - 1 if step is None else step
            started = time.perf_counter()
            batch = self._fetcher.fetch(index, self._rng_key(step, index))
        self._count("dataset", time.perf_counter() - started)
        if self._pin_memory:
            batch = pin_memory(batch, self._pin_memory_device)  # type: ignore[no-untyped-call]
        self._retire_step()
        return batch
