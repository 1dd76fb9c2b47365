"""Refuses what would lose data in a DataLoader that accelerate has prepared.

Such a DataLoader divides an iterable among ranks by itself, and reads a batch ahead. So does the
stock `transformers.Trainer`, which uses one. Their only hook on a dataset is `set_epoch`, which
does not say who is calling, so this searches the call stack. It imports neither library.
"""

import math
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from asyncpipe.adapters.stack import caller, frames_in
from asyncpipe.engine.dealing import ALONE
from asyncpipe.errors import Error, RankError, StateError
from asyncpipe.runtime.runner import Runner

_MODULE = "accelerate.data_loader"
_TRAINER, _EPOCH_LOOPS = "transformers.trainer", ("_run_epoch", "_inner_training_loop")
_REDIVIDED = (
    "The batch's origins are not known, since accelerate divides the batches among the ranks. Loop "
    "over the dataset without prepare(), or use asyncpipe.adapters.huggingface.Trainer."
)
_UNKNOWN_STEP = (
    "The batch's origins are not known, since this version of transformers.Trainer does not show "
    "which of its accumulated batches it is at. Set gradient_accumulation_steps=1."
)
_READ_AHEAD = (
    "accelerate's DataLoader reads ahead, so a resume from its state would lose batches. Loop over "
    "the dataset itself, or take no state and resume with skip_first_batches()."
)


class AccelerateAdapter:
    """One dataset's. Its methods do nothing unless accelerate is the caller."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._reads_ahead = False  # Whether accelerate began the latest pass, in this process.
        self._loader: weakref.ref[Any] | None = None  # Its DataLoader that did so.
        self._redivides = False
        self.accumulated = 1  # How many batches a transformers.Trainer fetches for each update.

    def check(self) -> None:
        """Raise if accelerate's division of the data, or its saved state, would lose samples."""
        if _wrapper() is None:
            return
        dispatcher = caller(_MODULE, "DataLoaderDispatcher")
        ranks = 1 if dispatcher is None else dispatcher.state.num_processes
        self._redivides = ranks > 1 or caller(_MODULE, "IterableDatasetShard") is not None
        if self._runner.epochs.rank_info() != ALONE:
            raise RankError(
                "accelerate divides an IterableDataset among ranks by itself, so most of the data "
                "would be lost. Pass shard=False to to_torch(). Or have each rank read only its "
                "share: loop over the dataset without prepare(), or use "
                "asyncpipe.adapters.huggingface.Trainer."
            )
        timed = next((stage for stage in self._runner.stage.chain() if stage.traits.timed), None)
        if timed is not None and caller(_MODULE, "IterableDatasetShard") is not None:
            raise RankError(
                f"Each rank keeps a part of the order that it sees, but that of '{timed.name}' "
                "depends on timing. Leave out ordered=False and max_wait=."
            )
        # A stateful dispatcher takes the state only after reading ahead for all ranks but one.
        if ranks > 1 and dispatcher.use_stateful_dataloader and not dispatcher.split_batches:
            raise StateError(_READ_AHEAD)

    def before_pass(self) -> None:
        self._redivides = False
        self.check()
        self._reads_ahead = get_worker_info() is None and _wrapper() is not None
        self._loader = weakref.ref(_wrapper()) if self._reads_ahead else None
        frame = next(frames_in(_TRAINER), None)
        self.accumulated = 1
        if frame is not None and frame.f_code.co_name == "get_batch_samples":
            self.accumulated = frame.f_locals["self"].args.gradient_accumulation_steps

    def check_origins(self) -> None:
        if self._redivides:
            raise Error(_REDIVIDED)

    def batches_ahead(self, pass_ended: bool) -> int:
        """How many batches accelerate and the Trainer have fetched after that of the step."""
        ahead = 0
        if self._loader is not None:
            loader = self._loader()
            ahead = not (pass_ended if loader is None else loader.end_of_dataloader)
        for frame in frames_in(_TRAINER) if self.accumulated > 1 else ():
            if frame.f_code.co_name in _EPOCH_LOOPS and "batch_samples" in frame.f_locals:
                if (step := frame.f_locals.get("i")) is None:
                    raise Error(_UNKNOWN_STEP)
                return ahead + max(0, len(frame.f_locals["batch_samples"]) - 1 - int(step))
        return ahead

    def before_state_dict(self) -> None:
        # accelerate's own stateful loader may ask, since it does so before it reads ahead.
        if self._reads_ahead and self._runner.epochs.running and _wrapper() is None:
            raise StateError(_READ_AHEAD)

    def before_set_epoch(self, epoch: int) -> None:
        """The stock Trainer computes a resume's epoch from the length. Without one it takes 0."""
        self.check()  # Already here, since only rank 0 may go on to loop.
        frame = next(frames_in(_TRAINER), None)
        if frame is None or frame.f_code.co_name not in _EPOCH_LOOPS:
            return
        # `state.epoch` is a fraction that counts finished steps, so 2.0 is the end of epoch 1.
        saved = math.ceil(frame.f_locals["self"].state.epoch or 0) - 1
        if epoch < saved:
            raise StateError(
                f"The checkpoint is from epoch {saved}, but transformers.Trainer would go on in "
                f"epoch {epoch}, since it does not know how many steps the earlier epochs had. "
                "Train with asyncpipe.adapters.huggingface.Trainer, whose checkpoints hold the "
                "position in the data, or start from this checkpoint's weights alone."
            )


def _wrapper() -> Any:
    return caller(_MODULE, "DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")
