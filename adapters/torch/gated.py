"""Puts a `Gate` on a pass, or on the iterator of a torch `DataLoader` that stands after it."""

import weakref
from collections.abc import Callable
from multiprocessing import RawValue
from typing import TYPE_CHECKING, Any, TypeVar

from asyncpipe.adapters.evaluation.gate import WAYS_OUT, Gate, Report
from asyncpipe.adapters.trainers import caller
from asyncpipe.errors import RankError
from asyncpipe.runtime.iterator import Pass

if TYPE_CHECKING:
    from asyncpipe.adapters.torch.lockstep import DividedLoader

T_co = TypeVar("T_co", covariant=True)

DATALOADERS = ("torch.utils.data.", "torchdata.", "asyncpipe.adapters.dataloader.")


class DividedPass(Pass[T_co]):
    """One rank's pass. It has a gate of its own unless `report` leads to a DataLoader's."""

    def __init__(self, dataset: "DividedLoader[T_co]", report: Report | None) -> None:
        super().__init__(dataset)
        self._dataset = dataset
        self._gated = report is None
        self._gate: Gate | None = None
        self._report = Report() if report is None else report
        self._given = 0

    def __next__(self) -> T_co:
        try:
            while True:
                self._before()
                item = super().__next__()
                if self._admit():
                    return item
        except (StopIteration, RankError):
            self._end()
            raise
        finally:
            del self

    async def __anext__(self) -> T_co:
        try:
            while True:
                self._before()
                item = await super().__anext__()
                if self._admit():
                    return item
        except (StopAsyncIteration, RankError):
            self._end()
            raise
        finally:
            del self

    def _before(self) -> None:
        dataset = self._dataset
        if self._run is None:
            self._report.real, self._report.trimmed = -1, False
            if self._gated and dataset._worker is None:
                self._gate = dataset._new_gate(self._report, 1)
            elif self._gated:
                self._report.purpose = dataset._workers_evaluate
            dataset._report = self._report
        if self._gate is not None and not self._over:
            self._gate.before_batch()
        if self._given == 1 and dataset._channel is not None:
            dataset._channel.go_on()

    def _admit(self) -> bool:
        report = self._report
        if report.real < 0 and getattr(self._position.cursor, "padded", 0):
            report.real = self._given
            self._begin_padding()
        if self._given < 2:  # A deferred meeting comes between the first item and the second.
            channel = self._dataset._channel
            report.meeting = -1 if channel is None else channel.first_meeting
        self._given += 1
        return self._gate is None or self._dataset._admit(self._gate)

    def _begin_padding(self) -> None:
        if self._gate is not None or not self._report.purpose:
            return
        if self._gated:
            raise RankError(
                "This evaluation would count padding as samples, since the DataLoader's dataset is "
                f"another one around this. Give it this one, or pass num_workers=0. Or: {WAYS_OUT}"
            )
        fetcher = caller(DATALOADERS, "_IterableDatasetFetcher")
        if fetcher is not None and fetcher.auto_collation:
            _trim_next_batch(fetcher, self._report, weakref.ref(self))

    def _end(self) -> None:
        if self._gate is not None:
            self._gate.end()
        if self._run is not None and not self._over:
            self._over = True
            self._leave()


def _trim_next_batch(fetcher: Any, report: Report, source: Callable[[], Any]) -> None:
    """The DataLoader is filling a batch that may hold the last samples and the first padding."""
    collate = fetcher.collate_fn
    owner: Any = weakref.proxy(fetcher)

    def trimmed(items: list[Any]) -> Any:
        owner.collate_fn, report.trimmed = collate, True
        return collate(items[: report.real - source()._given] or items)

    fetcher.collate_fn = trimmed


class GatedIterator:
    """Stands in for two methods of a DataLoader's iterator, in the process that loops over it.

    It holds the iterator weakly, since dropping that is what ends its workers.
    """

    def __init__(self, dataset: "DividedLoader[Any]", iterator: Any) -> None:
        self.report: Report = RawValue(Report)
        self._dataset = dataset
        self._iterator = weakref.ref(iterator)
        sampler = iterator._index_sampler
        self._batch_size = sampler.batch_size if iterator._auto_collation else 1
        self._gate = dataset._new_gate(self.report, self._batch_size)
        iterator._next_data, iterator._reset = self, self._reset

    @classmethod
    def of(cls, dataset: "DividedLoader[Any]", iterator: Any) -> "GatedIterator":
        known = iterator._next_data
        return known if isinstance(known, cls) else cls(dataset, iterator)

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        while True:
            self._gate.before_batch()
            try:
                batch = type(iterator)._next_data(iterator)
            except StopIteration:
                self._gate.end()
                raise
            if self._dataset._admit(self._gate):
                return batch
            iterator._num_yielded += 1  # StatefulDataLoader matches its snapshots by this.

    def _reset(self, *args: Any, **options: Any) -> None:
        """Persistent workers begin a pass here."""
        iterator: Any = self._iterator()
        self._gate = self._dataset._new_gate(self.report, self._batch_size)
        type(iterator)._reset(iterator, *args, **options)


def starting_iterator() -> Any:
    """The DataLoader's iterator that is being made, if one is."""
    return caller(DATALOADERS, "_BaseDataLoaderIter")
