"""All that a torch dataset of ours asks of Lightning."""

from dataclasses import replace

from asyncpipe.adapters.evaluation.gate import Gate
from asyncpipe.adapters.lightning.fetches import FetchLog
from asyncpipe.adapters.lightning.fit import calling_fetcher, evaluation_loop, fit_epoch
from asyncpipe.adapters.lightning.steps import Fetch
from asyncpipe.adapters.stack import caller, frames_in
from asyncpipe.checkpoint.state import Position
from asyncpipe.errors import StateError
from asyncpipe.runtime.runner import Runner


class LightningAdapter:
    """One dataset's. Its methods do nothing unless Lightning is the caller."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._epochs = runner.epochs
        self._log: FetchLog[Position] | None = None
        # The position that the pass being read updates, or the one that its end has moved to.
        self._position: Position | None = None
        self._gate: Gate | None = None
        self._fetch: Fetch | None = None

    def before_pass(self) -> None:
        """Follow the trainer's epoch. It loads no state from a checkpoint made between epochs."""
        if fit_epoch() is not None and (unused := self._unused_start()) is not None:
            self._epochs.set_epoch(unused.epoch)
        if (epoch := fit_epoch(in_validation=True) or 0) > self._epochs.next_epoch:
            self._epochs.set_epoch(epoch)

    def watch_pass(self) -> None:
        """Call this once a pass has its position, unless it runs in a DataLoader's worker."""
        self._log, self._position = FetchLog.find(), self._epochs.position

    def before_item(self) -> bool:
        """Whether Lightning fetches this item and the last as one batch."""
        return self._log is not None and self._log.note(lambda: replace(self._epochs.position))

    def batches_ahead(self) -> int:
        """How many of the latest pass's batches were fetched after that of the running step."""
        return int(self._log is not None and self._log.is_unused())

    def after_epoch(self) -> None:
        self._position = self._epochs.position

    def before_worker(self) -> None:
        """A worker's state can't leave out a batch that Lightning holds in another process."""
        is_stateful = caller("torchdata.", "StatefulDataLoader") is not None
        if is_stateful and calling_fetcher() is not None and self._runner.length() is None:
            raise StateError(
                "Lightning reads a batch ahead, which a resume would lose. Loop over the dataset "
                "itself, or pass num_workers=0."
            )

    def position_of_step(self) -> Position | None:
        """The position before the batch that Lightning has read ahead, if it holds one."""
        return None if (log := self._current_log()) is None else log.before_held()

    def position_to_save(self) -> Position | None:
        """An earlier position, if the trainer has not used all that it has fetched."""
        log = self._current_log()
        if log is None or (earlier := log.before_untrained() or self._unused_start()) is None:
            return None
        # The epoch may have ended while a DataLoader filled a short last batch that is unused.
        # If a StatefulDataLoader is taking its state, it must not record that end either.
        for frame in frames_in("torchdata."):
            (frame.f_locals.get("fetcher_state") or {})["fetcher_ended"] = False
        return earlier

    def evaluates(self) -> bool:
        return evaluation_loop() is not None

    def after_batch(self, gate: Gate) -> None:
        """Match the batch that `gate` has just handed on to the step that will use it."""
        if gate is not self._gate:  # Search the stack only once in a pass.
            self._gate, fetcher = gate, calling_fetcher()
        else:
            fetcher = self._fetch and self._fetch.fetcher()
        self._fetch = None if fetcher is None else Fetch.note(fetcher, gate, self._fetch)

    def step_is_padding(self) -> bool | None:
        """Whether the running step's batch is padding, or None if this is not Lightning's loop."""
        return None if self._fetch is None else self._fetch.step_is_padding

    def _current_log(self) -> FetchLog[Position] | None:
        """None once a state or `set_epoch` has moved the dataset."""
        return self._log if self._epochs.position is self._position else None

    def _unused_start(self) -> Position | None:
        """Lightning begins a pass and drops it when it reloads a loader, or cycles several."""
        start = None if (log := self._current_log()) is None else log.before_unused_pass()
        return start if start is not None and start.fresh else None
