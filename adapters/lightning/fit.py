"""Finds Lightning's running loops, and what a loader must know of them to resume exactly."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from asyncpipe.adapters.lightning.counts import is_stepping
from asyncpipe.adapters.stack import caller, frames_in

P = TypeVar("P")

_TRAINERS = ("lightning.pytorch.trainer.", "pytorch_lightning.trainer.")
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def calling_fetcher() -> Any:
    """The object that is fetching a batch for one of Lightning's loops, or None."""
    return caller(_LOOPS, "_PrefetchDataFetcher")


def fit_loop() -> Any:
    """The training loop, if it is the caller, and not through a validation."""
    return loop if hasattr(loop := _innermost_loop(), "epoch_loop") else None


def is_setting_up() -> bool:
    """Whether a loop is preparing its loaders, and not yet reading them for its steps."""
    return any(frame.f_code.co_name == "setup_data" for frame in frames_in(_LOOPS))


def evaluation_loop() -> Any:
    """The loop of a validation, a test or a prediction, if that is what is fetching."""
    return None if calling_fetcher() is None or fit_loop() is not None else _innermost_loop()


def fit_epoch(in_validation: bool = False) -> int | None:
    """The trainer's epoch, if the caller is its training loop or, if allowed, a validation."""
    loop = caller(_LOOPS, "_FitLoop") if in_validation else fit_loop()
    return None if loop is None else int(loop.epoch_progress.current.processed)


def saved_state(dataloader: object, remove: bool = False) -> Any:
    """The state that the trainer's checkpoint has for this loader, if any.

    Lightning saves a loader's state in every checkpoint, but loads only those from mid-epoch.
    """
    if (loop := fit_loop()) is None:
        return None
    states = loop._combined_loader_states_to_load = [*loop._combined_loader_states_to_load]
    stateful = [
        each
        for each in loop._combined_loader.flattened
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]
    for number, (each, state) in enumerate(zip(stateful, states, strict=False)):
        if each is dataloader:
            states[number] = None if remove else state
            return state
    return None


class ReadAhead:
    """Lightning's fetcher, which stays one batch ahead of the trainer if it knows no length."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = weakref.ref(fetcher)  # It holds the loader's iterator.
        self._noted: tuple[int, int] | None = None  # A batch's index, and its loader's.
        # The fetcher's own list. If fit() stops mid-epoch, this still shows what was never used.
        self._held: list[tuple[Any, int, int]] = []

    @classmethod
    def find(cls) -> Self | None:
        """The one that is calling, if any."""
        return None if (found := calling_fetcher()) is None else cls(found)

    def is_new_fetch(self) -> bool:
        """Call this before each batch. If true, note the position: that batch may be held back."""
        fetcher = self._fetcher()
        loaders = None if fetcher is None else fetcher.combined_loader._iterator
        if fetcher is None or loaders is None or fetcher.length is not None:
            return False
        before, self._held = self._noted, fetcher.batches
        self._noted = loaders._idx, getattr(loaders, "_iterator_idx", 0)
        return self._noted != before

    @property
    def holds_batch(self) -> bool:
        """Whether the trainer has yet to see that batch. If so, save the noted position."""
        return any(each[1:] == self._noted for each in self._held)


class Untrained(Generic[P]):
    """The positions before the batches that the training loop has fetched last.

    A checkpoint from within a step or a fetch, as after an error, must not count those batches.
    """

    def __init__(self) -> None:
        loop = fit_loop()
        fetcher = None if loop is None else calling_fetcher()
        self._fetcher = weakref.ref(fetcher) if fetcher is not None else lambda: None
        self._progress: Any = None if fetcher is None else loop.epoch_loop.batch_progress
        self._latest: int | None = None  # The index of the latest fetch.
        self._before: dict[int, P] = {}  # By the number of the step that will use the batch.

    def note(self, position: Callable[[], P]) -> None:
        """Call this before each item."""
        fetcher = self._fetcher()
        loaders = None if fetcher is None else fetcher.combined_loader._iterator
        if fetcher is not None and loaders is not None and loaders._idx != self._latest:
            self._latest, begun = loaders._idx, self._progress.total.ready
            is_ahead = fetcher.length is None and loaders._idx > 0
            self._before = {step: each for step, each in self._before.items() if step >= begun}
            self._before[begun + 1 + is_ahead] = position()

    def unused_pass(self) -> P | None:
        """The position before the pass's first noted batch, if no step has begun on any of them."""
        step = min(self._before, default=None)
        return self._before[step] if step and step > self._progress.total.ready else None

    def first(self) -> P | None:
        """The position to save, if Lightning is saving and has such a batch."""
        if not self._before or caller(_TRAINERS, "_CheckpointConnector") is None:
            return None
        if is_stepping(progress := self._progress):
            return self._before.get(progress.total.ready)
        return None if progress.is_last_batch else self._before.get(progress.total.ready + 1)


def _innermost_loop() -> Any:
    return caller(_LOOPS, "_EvaluationLoop", "_PredictionLoop", "_FitLoop")
