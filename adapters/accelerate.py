"""Refuses what would lose data in a DataLoader that accelerate has prepared.

Such a DataLoader divides an iterable among ranks by itself, and reads a batch ahead. So does the
stock `transformers.Trainer`, which uses one. Their only hook on a dataset is `set_epoch`, which
does not say who is calling, so this searches the call stack. It imports neither library.
"""

import math
from typing import Any

from torch.utils.data import get_worker_info

from asyncpipe.adapters.stack import caller, frames_in
from asyncpipe.engine.dealing import ALONE
from asyncpipe.errors import RankError, StateError
from asyncpipe.runtime.runner import Runner

_MODULE = "accelerate.data_loader"
_READ_AHEAD = (
    "accelerate's DataLoader reads ahead, so a resume from its state would lose batches. Loop over "
    "the dataset itself, or take no state and resume with skip_first_batches()."
)


class AccelerateAdapter:
    """One dataset's. Its methods do nothing unless accelerate is the caller."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._reads_ahead = False  # Whether accelerate began the latest pass, in this process.

    def check(self) -> None:
        """Raise if accelerate's division of the data, or its saved state, would lose samples."""
        if _wrapper() is None:
            return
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
        wrapper = caller(_MODULE, "DataLoaderDispatcher")
        is_stateful = wrapper is not None and wrapper.use_stateful_dataloader
        if is_stateful and not wrapper.split_batches and wrapper.state.num_processes > 1:
            raise StateError(_READ_AHEAD)

    def before_pass(self) -> None:
        self.check()
        self._reads_ahead = get_worker_info() is None and _wrapper() is not None

    def before_state_dict(self) -> None:
        # accelerate's own stateful loader may ask, since it does so before it reads ahead.
        if self._reads_ahead and self._runner.epochs.running and _wrapper() is None:
            raise StateError(_READ_AHEAD)

    def before_set_epoch(self, epoch: int) -> None:
        """The stock Trainer computes a resume's epoch from the length. Without one it takes 0."""
        self.check()  # Already here, since only rank 0 may go on to loop.
        frame = next(frames_in("transformers.trainer"), None)
        if frame is None or frame.f_code.co_name not in ("_run_epoch", "_inner_training_loop"):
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
