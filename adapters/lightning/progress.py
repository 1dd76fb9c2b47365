"""Corrects Lightning's count of epochs and batches where a resume would lose or repeat data.

- It counts an epoch as finished if `max_steps`, `max_time` or a callback has cut it short.
- After a finished epoch it may go on from that epoch's last batch number, and so end the next one
  at once. It does if `max_steps` is set.
- `validate` and `test` make it forget the training loaders, and so save no state of theirs.
- If a loader has no state, it goes on counting from the saved batch while the data starts again.
- `estimated_stepping_batches` makes it start the loaders before it has read the checkpoint.

A callback could do some of this, but adding one would shift the user's `trainer.callbacks[i]`.
"""

import logging
from typing import Any
from weakref import WeakKeyDictionary

from asyncpipe.adapters.lightning.fit import fit_loop, is_setting_up, take_saved_state
from asyncpipe.errors import StateError
from asyncpipe.runtime.loader import Loader

_USE_A_STATE = "Give Lightning the dataset itself, or use torchdata's StatefulDataLoader."

logger = logging.getLogger("asyncpipe")


def join_fit(dataset: Loader[Any] | None = None) -> None:
    """Call this wherever Lightning may first use a loader. For other callers it does nothing.

    A dataset passes itself, since it may be inside a loader that saves no state.
    """
    if (loop := fit_loop()) is None:
        return
    fixes = getattr(loop.reset, "__self__", None)
    if not isinstance(fixes, _LoopFixes):
        fixes = _LoopFixes(loop)
    if dataset is not None:
        fixes.datasets.setdefault(dataset, dataset._runner.epochs.next_epoch)
    if is_setting_up():
        fixes.before_loaders_start()


class _LoopFixes:
    """Replaces `reset`, `advance`, `on_advance_end` and `state_dict` on one training loop."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.datasets = WeakKeyDictionary[Loader[Any], int]()  # Each one's epoch before the fit.
        self._started_early = False  # Whether the loaders were started with no checkpoint read.
        self._resumed_from: list[Any] = []  # The loaders' states in that checkpoint.
        self._resumed_at: tuple[int, int] | None = None
        self._stopped: _StoppedEpoch | None = None
        loop.reset, loop.state_dict = self.reset, self.state_dict
        loop.advance, loop.on_advance_end = self.advance, self.on_advance_end

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer may be pickled for the processes that it spawns, which start anew."""
        return type(self), (self._loop,)

    def before_loaders_start(self) -> None:
        loop = self._loop
        self._started_early = not loop.is_resuming
        if loop.is_resuming:
            self._resumed_from = loop._combined_loader_states_to_load or self._resumed_from
            _close_finished_epoch(loop)
            self._resumed_at, self._stopped = _steps(loop), None

    def reset(self) -> None:
        """`fit` calls it once, when the checkpoint has been read and the loaders started."""
        loop = self._loop
        if loop.is_resuming and self._started_early:
            self.before_loaders_start()
            if self._resumed_from or self._must_reread():
                self._start_loaders_again()
        self._started_early = False
        type(loop).reset(loop)

    def advance(self) -> None:
        """An epoch begins, or goes on. The user's hooks have had their chance to load a state."""
        loop, batches = self._loop, self._loop.epoch_loop.batch_progress
        is_mid_epoch = loop.epoch_loop.restarting and not batches.is_last_batch
        if loop.is_resuming and is_mid_epoch and (trained := batches.current.processed):
            if not self._resumed_from and self._must_reread():
                _pass_over(loop._data_fetcher, trained)
            elif self._resumed_from and any(map(_lost_its_state, loop._combined_loader.flattened)):
                raise StateError(
                    "The checkpoint is from within an epoch, and has states for some of the "
                    f"training loaders but not for a torch DataLoader. {_USE_A_STATE}"
                )
        type(loop).advance(loop)

    def on_advance_end(self) -> None:
        """An epoch has stopped."""
        loop, fetcher = self._loop, self._loop._data_fetcher
        # This is also set by `limit_train_batches`, and by a hook that skips the epoch's rest.
        was_last = loop.epoch_loop.batch_progress.is_last_batch
        saves = [hasattr(each, "state_dict") for each in loop._combined_loader.flattened]
        resumable = all(saves) or (not any(saves) and self._can_reread())
        self._stopped = _StoppedEpoch(loop, is_cut=resumable and not (was_last or fetcher.done))
        type(loop).on_advance_end(loop)
        # After a checkpoint from an epoch's last validation, a resume only ends that epoch. The
        # batch that it has read ahead is the next one's first, and Lightning is about to drop it.
        if self._resumed_at == _steps(loop) and was_last and getattr(fetcher, "batches", None):
            loop._combined_loader._load_state_dicts(self._resumed_from)
        self._resumed_from = []

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = type(self._loop).state_dict(self._loop)
        if self._stopped is not None and self._stopped.steps == _steps(self._loop):
            self._stopped.add_to(saved)
        return saved

    def _can_reread(self) -> bool:
        """A step that takes `dataloader_iter` may read any number of batches."""
        counts_batches = hasattr(self._loop._data_fetcher, "batches")
        return counts_batches and bool(self.datasets) and all(map(_is_resumable, self.datasets))

    def _must_reread(self) -> bool:
        return self._can_reread() and all(map(_awaits_state, self.datasets))

    def _start_loaders_again(self) -> None:
        loop = self._loop
        loop._data_fetcher.teardown()
        for dataset, epoch in self.datasets.items():  # The early pass does not count as an epoch.
            dataset.set_epoch(epoch)
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)


class _StoppedEpoch:
    """What a later checkpoint needs of an epoch. The running trainer's counts are left alone."""

    def __init__(self, loop: Any, is_cut: bool) -> None:
        self.steps = _steps(loop)
        self._loaders = loop._combined_loader  # The trainer drops them at `test` or `validate`.
        self._unfinished = loop.epoch_progress.state_dict() if is_cut else None
        self._workers_states = {  # These are lost when `fit` ends the workers.
            number: each.state_dict()
            for number, each in enumerate(self._loaders.flattened)
            if is_cut and _is_stateful_dataloader(each) and each.num_workers
        }

    def add_to(self, saved: dict[str, Any]) -> None:
        try:
            states = saved["state_dict"].get("combined_loader") or self._loaders._state_dicts()
        except StateError:  # The pipeline can't be resumed, but the weights must still be saved.
            return
        states = [self._workers_states.get(number, state) for number, state in enumerate(states)]
        saved["state_dict"]["combined_loader"] = states
        saved["epoch_progress"] = self._unfinished or saved["epoch_progress"]


def _steps(loop: Any) -> tuple[int, int]:
    return loop.epoch_progress.total.ready, loop.total_batch_idx


def _close_finished_epoch(loop: Any) -> None:
    """If the checkpoint is from an epoch's end, set the counts as they are between two epochs."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if batches.current.completed < batches.current.processed:  # Saved at the end of a step.
        if not batches.is_last_batch:
            return
        batches.increment_completed()
        epochs.increment_processed()
        loop.epoch_loop._batches_that_stepped += 1
    elif epochs.current.processed < epochs.current.started:
        return
    for counts in (epochs.total, epochs.current):
        counts.ready = counts.started = counts.completed = counts.processed
    loop.epoch_loop.restarting = False
    for each in loop._combined_loader.flattened if loop._combined_loader is not None else ():
        # Its state would make the new epoch an empty one. Our dataset follows the count above.
        if _is_stateful_dataloader(each) and isinstance(each.dataset, Loader):
            take_saved_state(each)


def _pass_over(fetcher: Any, batches: int) -> None:
    logger.warning(
        "The checkpoint has no state for the training loader, so the epoch's first %d batches are "
        "made again and passed over, which is slow. %s",
        *(batches, _USE_A_STATE),
    )
    passed = sum(next(fetcher, None) is not None for _ in range(batches))
    fetcher.fetched -= passed  # Lightning adds them itself.


def _is_resumable(dataset: Loader[Any]) -> bool:
    return dataset._runner.epochs.why_not_resumable is None


def _awaits_state(dataset: object) -> bool:
    """Whether it is ours and could resume, but neither Lightning nor the user has loaded one."""
    if not isinstance(dataset, Loader):
        return False
    return _is_resumable(dataset) and not dataset._runner.epochs.resumed


def _lost_its_state(loader: object) -> bool:
    return not hasattr(loader, "state_dict") and _awaits_state(getattr(loader, "dataset", None))


def _is_stateful_dataloader(loader: object) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)
