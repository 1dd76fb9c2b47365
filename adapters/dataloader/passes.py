"""The iterators that the user's loop holds. The loader learns of a `break` when one is dropped."""

import asyncio
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Self

from asyncpipe.adapters.dataloader.iterators import BaseIterator
from asyncpipe.adapters.dataloader.loader import BatchLoader, PassRecord
from asyncpipe.adapters.dataloader.position import BatchPosition
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.errors import Error

_END = object()


class BatchPass:
    """One epoch. As in torch it begins when it is made, or if `lazy` at the first `next()`."""

    def __init__(self, loader: BatchLoader, dataloader: Any, lazy: bool) -> None:
        self._loader = loader
        self._dataloader = dataloader  # Kept alive for `for batch in DataLoader(...)`.
        self._record = PassRecord(BatchPosition(0))  # A placeholder, until the pass begins.
        self._held: list[BaseIterator] = []  # Empty or one. Another thread may fill or empty it.
        self._delivered_at = perf_counter()
        if not lazy:
            self._record = loader.begin(self)
            self._held.append(loader.opener(self._record)())

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._dataloader._index_sampler)

    def __next__(self) -> Any:
        try:
            asked = perf_counter()
            if self._is_over or (batch := self._deliver(self._prepare(False)(), asked)) is _END:
                raise StopIteration
            return batch
        except (KeyboardInterrupt, SystemExit):
            # It may have struck anywhere, so the next call reopens the pass, as a resume does.
            if self._held:
                self._record.loaded = True
                self._held.pop().abort()
            raise
        finally:
            del self  # Or a traceback would keep the pass, and its workers, alive.

    def __getattr__(self, name: str) -> Any:
        """Some programs read the attributes of torch's iterator."""
        return getattr(next(iter(vars(self).get("_held", ())), None), name)

    def __getstate__(self) -> None:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled")

    def close(self) -> None:
        """End the pass now, as dropping the iterator does."""
        self._detach()
        self._held.clear()

    @property
    def _is_over(self) -> bool:
        return self._record.over and not self._record.ended_by

    def _detach(self) -> None:
        self._record.over = True
        closed = "This pass has been closed."
        self._record = PassRecord(BatchPosition(0), started=True, ended_by=closed)

    def _prepare(self, reads_ahead: bool) -> Callable[[], Any]:
        """Returns the blocking call that fetches the next batch, opening the pass if need be."""
        record, loader = self._record, self._loader
        if record.started and record.ended_by:
            raise Error(record.ended_by)
        # One that was cut off before its first batch, as by set_epoch(), simply begins again.
        if begins := not record.started and (record.ended_by or not self._held):
            self._record = record = loader.begin(self)
        opener = loader.opener(record) if begins or not self._held else None
        loader.before_batch(record, reads_ahead)
        return partial(_fetch, self._held, opener, loader.draining)

    def _deliver(self, batch: Any, asked: float) -> Any:
        if batch is _END:
            self._loader.end(self._record, self._held[0].completed)
            return batch
        now = perf_counter()
        self._loader.after_batch(self._record, now - asked, now - self._delivered_at)
        self._delivered_at = now
        return batch


class AsyncBatchPass(BatchPass):
    """Fetches on a thread. If an `anext` is cancelled, the next one gets its batch."""

    def __init__(self, loader: BatchLoader, dataloader: object) -> None:
        super().__init__(loader, dataloader, lazy=True)
        self.consumer: asyncio.Task[Any] | None = None
        self._fetching: asyncio.Future[Any] | None = None
        self._thread = Threads(1)
        weakref.finalize(self, _release, self._thread, self._held).atexit = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            asked, self.consumer = perf_counter(), asyncio.current_task()
            if self._is_over:
                raise StopAsyncIteration
            if self._fetching is None:
                self._fetching = asyncio.wrap_future(self._thread.submit(self._prepare(True)))
            await asyncio.wait([self._fetching])
            done, self._fetching, self._record.received = self._fetching, None, None
            if (batch := self._deliver(done.result(), asked)) is _END:
                raise StopAsyncIteration
            return batch
        finally:
            del self

    async def aclose(self) -> None:
        """End the pass now, and wait for its workers."""
        self._detach()
        await self._thread.finish(self._held.clear)


def _fetch(
    held: list[BaseIterator], opener: Callable[[], BaseIterator] | None, draining: bool
) -> Any:
    if opener is not None:
        held.clear()
        held.append(opener())
    held[0].draining = draining
    return next(held[0], _END)


def _release(thread: Threads, held: list[BaseIterator]) -> None:
    thread.submit(held.clear)  # Ending the workers takes time, which must not block the loop.
    thread.close()
