"""The base of the iterators that make an epoch's batches, and the one that uses no workers.

They extend torch's own base class, so they call the sampler and draw their seeds exactly when
torch's do. That is what makes one seed give the same batches.
"""

import time
from dataclasses import replace
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader as torch_loader
from torch.utils.data._utils.pin_memory import pin_memory

from asyncpipe.adapters.dataloader import format_2
from asyncpipe.adapters.dataloader.fetching import BatchFetcher, RngKey
from asyncpipe.adapters.dataloader.options import Options
from asyncpipe.adapters.dataloader.position import BatchPosition
from asyncpipe.adapters.dataloader.recording import MAX_DRAWS, ChecksummedSampler, RecordedSource
from asyncpipe.adapters.dataloader.timing import Timing
from asyncpipe.adapters.dataloader.variables import (
    Variables,
    assign,
    generators_in,
    preserved,
    values_of,
)
from asyncpipe.errors import StateError

CLOSED = "The loader is closed. Make a new DataLoader."
DATAPIPES = (data.IterDataPipe, data.MapDataPipe)


class BaseIterator(torch_loader._BaseDataLoaderIter):
    _next_data: Any
    _dataset: Any

    def __init__(
        self, options: Options, position: BatchPosition, variables: Variables, timing: Timing
    ) -> None:
        self._variables, self._generators = variables, generators_in(variables)
        self._timing, self._is_iterable = timing, options.is_iterable
        self._fetcher = BatchFetcher(
            options.dataset,
            options.collate_fn,
            options.batched,
            options.batch_size,
            options.drop_last,
            options.is_iterable,
        )
        self._start_recording(options, position)
        if position.seed is None:
            super().__init__(replace(options, index_sampler=self._recorded_sampler))  # type: ignore[arg-type]
            position.seed, position.shared_seed = int(self._base_seed), self._shared_seed
        else:  # The saved run has drawn the seeds, so the draws that torch makes here are undone.
            with preserved(self._generators):
                super().__init__(replace(options, index_sampler=()))  # type: ignore[arg-type]
        self._index_sampler = options.index_sampler
        self._seed = position.seed

    @property
    def completed(self) -> bool:
        """Whether it stopped at the end of the epoch, and not for a drain or a failed source."""
        return not (self.draining or self._source.failures)

    def queued(self) -> int:
        """How many batches are ready and waiting."""
        return 0

    def close(self) -> None:
        """End any workers."""

    def abort(self) -> None:
        """`close`, without waiting for their batches."""

    def _start_recording(self, options: Options, position: BatchPosition) -> None:
        self.position, self.draining = position, False
        self._in_hand: int | None = None  # The step that is being delivered, or that has raised.
        source: Any = self._fetcher
        watched = self._generators
        if not self._is_iterable:
            sampler = options.index_sampler
            if not options.has_custom_sampler:
                watched = {n: v for n, v in watched.items() if n not in ("random", "numpy")}
            if position.format_2_seed is not None:
                sampler = format_2.SeededSampler(sampler, options.generator, position)
            source = ChecksummedSampler(sampler, options.batched)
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
        self._timing.count("sampler", time.perf_counter() - started)
        return index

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

    def __init__(self, options: Options, position: BatchPosition, *others: Any) -> None:
        super().__init__(options, position, *others)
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
        self._timing.count("dataset", time.perf_counter() - started)
        if self._pin_memory:
            batch = pin_memory(batch, self._pin_memory_device)  # type: ignore[no-untyped-call]
        self._retire_step()
        return batch
