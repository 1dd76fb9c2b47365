"""What a loader must know of a running `trainer.fit()` to resume exactly.

Lightning tells a loader neither its epoch nor that it reads ahead, so these search the call stack.
This module does not import Lightning.
"""

import weakref
from typing import Any, Self

from asyncpipe.adapters.trainers import lightnings_fetcher, lightnings_fit


def fit_epoch() -> int | None:
    """The trainer's epoch, if its training loop is the caller. None in a validation."""
    loop = lightnings_fit()
    return None if loop is None else int(loop.epoch_progress.current.processed)


def take_saved_state(dataloader: object) -> Any:
    """Removes and returns the state that the trainer's checkpoint has for this loader, if any.

    Lightning saves a loader's state in every checkpoint, but loads only those from mid-epoch.
    """
    if (loop := lightnings_fit()) is None:
        return None
    states = loop._combined_loader_states_to_load = [*loop._combined_loader_states_to_load]
    stateful = [
        each
        for each in loop._combined_loader.flattened
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]
    taken = None
    for number, (each, state) in enumerate(zip(stateful, states, strict=False)):
        if each is dataloader and state is not None:
            taken, states[number] = state, None
    return taken


class ReadAhead:
    """Lightning's fetcher, which stays one batch ahead of the trainer if it knows no length."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = weakref.ref(fetcher)  # It holds the loader's iterator.
        self._fetched = -1

    @classmethod
    def find(cls) -> Self | None:
        """The one that is calling, if any."""
        fetcher = lightnings_fetcher()
        return None if fetcher is None else cls(fetcher)

    def is_new_fetch(self) -> bool:
        """Call this before each batch. If true, note the position: that batch may be held back."""
        fetcher = self._fetcher()
        if fetcher is None or fetcher.length is not None or fetcher.fetched == self._fetched:
            return False
        self._fetched = fetcher.fetched
        return True

    @property
    def holds_batch(self) -> bool:
        """Whether the trainer has yet to see the latest batch. If so, save the noted position."""
        fetcher = self._fetcher()
        return fetcher is not None and bool(fetcher.batches)
