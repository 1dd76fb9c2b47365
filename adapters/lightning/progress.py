"""Corrects Lightning's training loop where a resume would lose or repeat data.

- It counts an epoch as finished if `max_steps`, `max_time` or a callback has cut it short.
- `validate` and `test` make it forget the training loaders, and so save no state of theirs.
- If a loader has no state, it goes on counting from the saved batch while the data starts again.
- `estimated_stepping_batches` makes it start the loaders before it has read the checkpoint.

A callback could do some of this, but adding one would shift the user's `trainer.callbacks[i]`.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakSet

from asyncpipe.adapters.lightning.counts import (
    close_finished_epoch,
    mark_cycled,
    reopen_cut_epoch,
    undo_unfinished_step,
)
from asyncpipe.adapters.lightning.fit import fit_loop, is_setting_up, saved_state
from asyncpipe.engine.log import logger
from asyncpipe.errors import StateError
from asyncpipe.runtime.loader import Loader

_USE_A_STATE = "Give Lightning the dataset itself, or use torchdata's StatefulDataLoader."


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
        fixes.datasets.add(dataset)
    if is_setting_up():
        fixes.before_loaders_start()


class _LoopFixes:
    """Replaces `reset`, `advance`, `on_advance_end` and `state_dict` on one training loop."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.datasets = WeakSet[Loader[Any]]()
        self._placed = WeakSet[Loader[Any]]()  # Those that this fit has moved to its epoch.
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
        """It is called several times, both before and after Lightning loads their states."""
        loop = self._loop
        self._started_early = not loop.is_resuming
        if not loop.is_resuming or loop._combined_loader is None:
            return
        loaders, was_cut = loop._combined_loader.flattened, reopen_cut_epoch(loop)
        is_between_epochs, was_stepping = close_finished_epoch(loop), undo_unfinished_step(loop)
        for each in filter(_is_stateful_dataloader, loaders):
            # Its state would make a new epoch empty, or has a worker past the step's batch.
            is_past = is_between_epochs or (was_stepping and each.num_workers and len(loaders) == 1)
            if is_past and isinstance(each.dataset, Loader):
                saved_state(each, remove=True)
        self._resumed_from = loop._combined_loader_states_to_load or self._resumed_from
        self._resumed_at, self._stopped = _steps(loop), None
        for dataset in list(self.datasets):
            self._place(dataset, is_between_epochs)
        if was_cut:  # Lightning may be past the point at which it loads them.
            loop._load_combined_loader_states()

    def reset(self) -> None:
        """`fit` calls it once, when the checkpoint has been read and the loaders started."""
        loop = self._loop
        if loop.is_resuming and self._started_early:
            if starts_again := loop._combined_loader_states_to_load or self._must_reread():
                loop._data_fetcher.teardown()
            self.before_loaders_start()
            if starts_again:
                loop._load_combined_loader_states()
                iter(loop._data_fetcher)
        self._started_early = False
        type(loop).reset(loop)

    def advance(self) -> None:
        """An epoch begins, or goes on. The user's hooks have had their chance to load a state."""
        loop, batches = self._loop, self._loop.epoch_loop.batch_progress
        is_mid_epoch = loop.epoch_loop.restarting and not batches.is_last_batch
        if loop.is_resuming and is_mid_epoch and (trained := batches.current.processed):
            if not any(self._resumed_from) and self._must_reread():
                _pass_over(loop._data_fetcher, trained)
            elif self._resumed_from and any(map(_lost_its_state, loop._combined_loader.flattened)):
                raise StateError(
                    "The checkpoint is from within an epoch, and has states for some of the "
                    f"training loaders but not for a torch DataLoader. {_USE_A_STATE}"
                )
            mark_cycled(loop, self._resumed_from, trained)
        self._placed.clear()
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

    def _place(self, dataset: Loader[Any], is_between_epochs: bool) -> None:
        """Its epoch may differ from the trainer's, if it was used before or is being cycled."""
        if dataset not in self._placed:
            self._placed.add(dataset)
            if _awaits_state(dataset):
                dataset.set_epoch(self._loop.epoch_progress.current.processed)
            if is_between_epochs and (state := saved_state(dataset)) is not None:
                with suppress(StateError):  # The data may change between epochs.
                    dataset.load_state_dict(state)
        epochs = dataset._runner.epochs
        if is_between_epochs and epochs.is_mid_epoch and not epochs.started:
            dataset.set_epoch(epochs.epoch + 1)

    def _can_reread(self) -> bool:
        """A step that takes `dataloader_iter` may read any number of batches."""
        counts_batches = hasattr(self._loop._data_fetcher, "batches")
        return counts_batches and bool(self.datasets) and all(map(_is_resumable, self.datasets))

    def _must_reread(self) -> bool:
        return self._can_reread() and all(map(_awaits_state, self.datasets))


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
    return _is_resumable(dataset) and not dataset._runner.epochs.was_given_state


def _lost_its_state(loader: object) -> bool:
    return not hasattr(loader, "state_dict") and _awaits_state(getattr(loader, "dataset", None))


def _is_stateful_dataloader(loader: object) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)
