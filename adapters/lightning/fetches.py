"""Remembers where a loader was before the batches that Lightning has fetched and not yet used.

Lightning stays one batch ahead if it knows no length. And a checkpoint may be saved within a step,
as after an error. A state must count neither batch.
"""

import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from asyncpipe.adapters.lightning.counts import is_within_step
from asyncpipe.adapters.lightning.fit import calling_fetcher, fit_loop, is_saving

P = TypeVar("P")  # A position.


class FetchLog(Generic[P]):
    """One pass's."""

    def __init__(self, fetcher: Any, training: Any) -> None:
        self._fetcher = weakref.ref(fetcher)  # It holds the loader's iterator.
        self._progress: Any = None if training is None else training.epoch_loop.batch_progress
        self._latest: tuple[int, int] | None = None  # A batch's index, and its loader's.
        self._before_latest: P | None = None
        self._fetched = -1  # The fetcher's count as the latest fetch began.
        self._before_step: dict[int, P] = {}  # In training, by the step that will use the batch.
        # The fetcher's own list. If fit() stops mid-epoch, this still shows what was never used.
        self._held: list[tuple[Any, int, int]] = []

    @classmethod
    def find(cls) -> Self | None:
        """None unless Lightning is the caller."""
        return None if (fetcher := calling_fetcher()) is None else cls(fetcher, fit_loop())

    def note(self, position: Callable[[], P]) -> bool:
        """Call this before each item. Returns whether it goes into one batch with the last."""
        fetcher = self._fetcher()
        if fetcher is None or (loaders := fetcher.combined_loader._iterator) is None:
            return False
        if (fetch := (loaders._idx, getattr(loaders, "_iterator_idx", 0))) == self._latest:
            return True
        self._latest, self._before_latest, self._held = fetch, position(), fetcher.batches
        self._fetched = fetcher.fetched
        if self._progress is not None:
            begun, is_ahead = self._progress.total.ready, fetcher.length is None and fetch[0] > 0
            self._before_step = {n: each for n, each in self._before_step.items() if n >= begun}
            self._before_step[begun + 1 + is_ahead] = self._before_latest
        return False

    def is_unused(self) -> bool:
        """Whether no step has the latest batch: it is held, or another loader ended beside it."""
        fetcher = self._fetcher()
        failed = fetcher is not None and fetcher.done and fetcher.fetched == self._fetched
        return failed or self.before_held() is not None

    def before_held(self) -> P | None:
        """The position before the batch that Lightning has read ahead, if it holds one."""
        return self._before_latest if any(each[1:] == self._latest for each in self._held) else None

    def before_untrained(self) -> P | None:
        """Like `before_held`, but a checkpoint also leaves out a failed step or fetch."""
        progress = self._progress
        if progress is None or not is_saving():
            return self.before_held()
        if is_within_step(progress):
            return self._before_step.get(progress.total.ready)
        return None if progress.is_last_batch else self._before_step.get(progress.total.ready + 1)

    def before_unused_pass(self) -> P | None:
        """The position before the earliest batch, if no training step has begun on any of them."""
        step = min(self._before_step, default=None)
        return self._before_step[step] if step and step > self._progress.total.ready else None
