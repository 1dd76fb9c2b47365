"""What a loop over a DataLoader holds. Dropping it is how the loader learns of a `break`."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Protocol, Self

from asyncpipe.adapters.dataloader.iterators import BaseIterator
from asyncpipe.adapters.dataloader.position import Position
from asyncpipe.adapters.dataloader.timing import Timing
from asyncpipe.adapters.dataloader.variables import Values
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.errors import Error

_END = object()


@dataclass(eq=False)
class Epoch:
    """What the loader keeps of a pass, or of the one that is to come."""

    position: Position
    loaded: bool = False  # Whether it came from a state.
    refusal: tuple[str, Any] | None = None  # Why that state's epoch can't go on, and the state.
    started: bool = False  # Whether a batch has been asked for.
    over: bool = False
    ended_by: str | None = None
    owner: Callable[[], Pass | None] = lambda: None
    outer: Epoch | None = None  # The loop that was under way when this one began.
    # As things were before the latest batch, while the trainer is yet to receive that.
    received: tuple[Position, Values] | None = None

    @property
    def under_way(self) -> bool:
        return self.started and not self.over and self.owner() is not None


class Epochs(Protocol):
    """The loader's side."""

    timing: Timing
    draining: bool

    def begin(self) -> Epoch: ...
    def opener(self, epoch: Epoch) -> Callable[[], BaseIterator]: ...
    def enter(self, epoch: Epoch, reads_ahead: bool) -> None: ...
    def end(self, epoch: Epoch, whole: bool) -> None: ...


class Pass:
    """One epoch's iterator. As in torch, it begins when it is made, unless it is `deferred`."""

    def __init__(self, epochs: Epochs, loader: Any, deferred: bool) -> None:
        self._epochs, self._loader = epochs, loader
        self._epoch: Epoch | None = None
        self._held: list[BaseIterator] = []  # None or one. Another thread may fill or empty it.
        self._latest = perf_counter()
        if not deferred:
            self._held.append(self._begin()())

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader._index_sampler)

    def __next__(self) -> Any:
        try:
            asked = perf_counter()
            if self._is_over or (batch := self._deliver(self._enter(False)(), asked)) is _END:
                raise StopIteration
            return batch
        except (KeyboardInterrupt, SystemExit):
            # It may have come anywhere, so the pass goes on from its position, as a resume does.
            if self._held and self._epoch is not None:
                self._epoch.loaded = True
                self._held.pop().abort()
            raise
        finally:
            del self  # Or a traceback would keep it, and its workers.

    def __getattr__(self, name: str) -> Any:
        """Some programs reach into torch's iterator."""
        return getattr(next(iter(vars(self).get("_held", ())), None), name)

    def __getstate__(self) -> None:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled")

    def close(self) -> None:
        """End the pass now, as dropping the iterator does."""
        self._leave()
        self._held.clear()

    @property
    def _is_over(self) -> bool:
        return self._epoch is not None and self._epoch.over and not self._epoch.ended_by

    def _leave(self) -> None:
        if self._epoch is not None:
            self._epoch.over = True
        self._epoch = Epoch(Position(0), started=True, ended_by="This pass has been closed.")

    def _begin(self) -> Callable[[], BaseIterator]:
        self._epoch = self._epochs.begin()
        self._epoch.owner = weakref.ref(self)
        return self._epochs.opener(self._epoch)

    def _enter(self, reads_ahead: bool) -> Callable[[], Any]:
        """Gives the call that fetches the next batch."""
        epoch, open_iterator = self._epoch, None
        if epoch is not None and epoch.started and epoch.ended_by:
            raise Error(epoch.ended_by)
        if epoch is not None and epoch.started:
            open_iterator = None if self._held else self._epochs.opener(epoch)
        elif epoch is None or epoch.ended_by or not self._held:
            open_iterator = self._begin()
        assert self._epoch is not None
        self._epochs.enter(self._epoch, reads_ahead)
        return partial(_fetch, self._held, open_iterator, self._epochs.draining)

    def _deliver(self, batch: Any, asked: float) -> Any:
        assert self._epoch is not None
        if batch is _END:
            self._epochs.end(self._epoch, self._held[0].is_whole)
            return batch
        now = perf_counter()
        self._epoch.position.delivered += 1
        self._epochs.timing.delivered(now - asked, now - self._latest)
        self._latest = now
        return batch


class AsyncPass(Pass):
    """The work is done on a thread. If `anext` is cancelled, the next one gets that batch."""

    def __init__(self, epochs: Epochs, loader: Any) -> None:
        super().__init__(epochs, loader, deferred=True)
        self.consumer: asyncio.Task[Any] | None = None
        self._coming: asyncio.Future[Any] | None = None
        self._thread = Threads(1)
        weakref.finalize(self, _let_go, self._thread, self._held).atexit = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            asked, self.consumer = perf_counter(), asyncio.current_task()
            if self._is_over:
                raise StopAsyncIteration
            if self._coming is None:
                self._coming = asyncio.wrap_future(self._thread.submit(self._enter(True)))
            await asyncio.wait([self._coming])
            done, self._coming = self._coming, None
            assert self._epoch is not None
            self._epoch.received = None
            if (batch := self._deliver(done.result(), asked)) is _END:
                raise StopAsyncIteration
            return batch
        finally:
            del self

    async def aclose(self) -> None:
        """End the pass now, and wait for its workers."""
        self._leave()
        await self._thread.finish(self._held.clear)


def _fetch(
    held: list[BaseIterator], open_iterator: Callable[[], BaseIterator] | None, draining: bool
) -> Any:
    if open_iterator is not None:
        held.clear()
        held.append(open_iterator())
    held[0].draining = draining
    return next(held[0], _END)


def _let_go(thread: Threads, held: list[BaseIterator]) -> None:
    thread.submit(held.clear)  # Ending workers takes time, which the loop must not wait for.
    thread.close()
