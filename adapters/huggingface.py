"""Hugging Face's `Trainer`, taking its batches straight from a torch dataset of ours."""

from collections.abc import Iterator
from typing import Any

from asyncpipe.adapters.torch.dataset import TorchDataset
from asyncpipe.engine.extras import need
from asyncpipe.errors import StateError

transformers = need("transformers", "asyncpipe.adapters.huggingface")

_KEY = "asyncpipe"


class Trainer(transformers.Trainer):  # type: ignore[name-defined,misc]
    """Its `train_dataset` is `pipe.batch(n).collate().to_torch()`.

    Each rank reads only its share. Checkpoints hold all ranks' states, so a resume rereads nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.train_dataset, TorchDataset):
            self.args.ignore_data_skip = True
            self.add_callback(_LoadDataState(self.train_dataset))

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, TorchDataset):
            return super().get_train_dataloader()
        return _TrainBatches(self.train_dataset)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.train_dataset, TorchDataset):
            # In the trainer's own state file, so that a checkpoint never lacks them.
            states = self.train_dataset.gather_state_dicts()
            self.state.stateful_callbacks[_KEY] = {"states": states}
        super()._save_checkpoint(*args, **kwargs)


class _TrainBatches:
    """Hides `set_epoch`, since on a resume the trainer miscounts epochs of unknown length."""

    def __init__(self, batches: TorchDataset[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        empty = True
        for batch in self._batches:
            empty = False
            yield batch
        if empty:  # Resumed after an epoch's last batch. An empty pass would end the training.
            yield from self._batches


class _LoadDataState(transformers.TrainerCallback):  # type: ignore[name-defined,misc]
    def __init__(self, batches: TorchDataset[Any]) -> None:
        self._batches = batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if _KEY in state.stateful_callbacks:
            self._batches.load_state_dict(state.stateful_callbacks[_KEY]["states"])
        elif state.global_step:
            raise StateError(
                "This checkpoint holds no position in the data. Resume it with "
                "transformers.Trainer, or start from its weights alone."
            )
