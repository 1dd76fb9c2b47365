"""What Lightning, accelerate and transformers do to a loader, and how it makes up for that.

None tells a loader that it reads ahead or divides the data, so the call stack is searched.
"""

import math
import sys
import weakref
from dataclasses import replace
from typing import Any, TypeVar

from asyncpipe.checkpoint.state import Position
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.errors import StateError
from asyncpipe.runtime.loader import Loader

T_co = TypeVar("T_co", covariant=True)

_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def caller(modules: str | tuple[str, ...], *classes: str) -> Any:
    """The nearest object of these classes whose method, in one of these modules, is running."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(modules):
            found = frame.f_locals.get("self")
            if any(kind.__name__ in classes for kind in type(found).__mro__):
                return found
        frame = frame.f_back
    return None


def lightnings_fetcher() -> Any:
    """It reads a batch ahead, unless it knows the length."""
    return caller(_LIGHTNING, "_PrefetchDataFetcher")


def lightnings_fit() -> Any:
    """Its loop of training epochs, if that is what is fetching."""
    loop = caller(_LIGHTNING, "_EvaluationLoop", "_PredictionLoop", "_FitLoop")
    return loop if hasattr(loop, "epoch_loop") else None


def lightnings_evaluation() -> Any:
    """Its loop of a validation, a test or a prediction, if that is what is fetching."""
    loop = caller(_LIGHTNING, "_EvaluationLoop", "_PredictionLoop", "_FitLoop")
    is_fit = loop is None or hasattr(loop, "epoch_loop")
    return None if is_fit or lightnings_fetcher() is None else loop


def refuse_lost_epoch(epoch: int) -> None:
    """Hugging Face's Trainer works out the epoch of a resume from the length, or else takes 0."""
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("transformers.trainer"):
        frame = frame.f_back
    if not frame or frame.f_code.co_name not in ("_run_epoch", "_inner_training_loop"):
        return
    # The fraction counts the steps that were taken, so a whole number is an epoch's end.
    saved = math.ceil(frame.f_locals["self"].state.epoch or 0) - 1
    if epoch < saved:
        raise StateError(
            f"The checkpoint is from epoch {saved}, but transformers.Trainer would go on in epoch "
            f"{epoch}, since it does not know how many steps the earlier epochs had. Train with "
            "asyncpipe.adapters.huggingface.Trainer, whose checkpoints hold the position in the "
            "data, or start from this checkpoint's weights alone."
        )


def accelerates_wrapper() -> Any:
    """It divides an iterable among ranks, and reads a batch ahead."""
    kinds = "DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard"
    return caller("accelerate.data_loader", *kinds)


def accelerate_saves_too_late() -> bool:
    """Its stateful loader takes the state once it has read ahead for all ranks but one."""
    wrapper = caller("accelerate.data_loader", "DataLoaderDispatcher")
    if wrapper is None or not wrapper.use_stateful_dataloader or wrapper.split_batches:
        return False
    return bool(wrapper.state.num_processes > 1)


class TrainersLoader(Loader[T_co]):
    """Follows Lightning's epoch, and leaves the batch that it has read ahead out of the state."""

    _fetcher: "weakref.ref[Any] | None" = None
    _before_fetch: tuple[int, Position] | None = None

    def _enter_epoch(self) -> RankInfo:
        # It restores a loader's state only for a checkpoint from within an epoch.
        loop = caller(_LIGHTNING, "_FitLoop")
        if loop is not None and (epoch := loop.epoch_progress.current.processed) > self._next_epoch:
            Loader.set_epoch(self, epoch)
        rank_info = super()._enter_epoch()
        fetcher = lightnings_fetcher()
        self._fetcher = None if fetcher is None else weakref.ref(fetcher)
        self._before_fetch = None
        return rank_info

    def _about_to_take(self) -> None:
        if self._fetcher is None or (fetcher := self._fetcher()) is None:
            return
        if self._before_fetch is None or self._before_fetch[0] != fetcher.fetched:
            self._before_fetch = fetcher.fetched, replace(self._position)

    def _move_to(self, position: Position, cause: str) -> None:
        super()._move_to(position, cause)
        self._fetcher = None

    @property
    def _received(self) -> Position:
        fetcher = None if self._fetcher is None else self._fetcher()
        if fetcher is not None and fetcher.batches and self._before_fetch is not None:
            return self._before_fetch[1]
        return self._position
