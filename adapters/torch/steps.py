"""Which of a dataset's latest items the loop has in hand, when a library stands between the two.

A `DataLoader` makes one batch of several items, and trainers fetch batches before their steps.
"""

import weakref
from collections import deque
from typing import Any

from asyncpipe.adapters.accelerate import AccelerateAdapter
from asyncpipe.adapters.lightning.dataset import LightningAdapter
from asyncpipe.adapters.lightning.fit import calling_fetcher
from asyncpipe.adapters.stack import DATALOADERS, frames_in
from asyncpipe.adapters.torch.workers import WorkerCopies
from asyncpipe.engine.items import Origin
from asyncpipe.engine.origins import Origins, origins_in, origins_in_rows
from asyncpipe.errors import Error

_IN_A_WORKER = (
    "The item's origins are not known here, since a DataLoader's worker runs the pipeline. Loop "
    "over the dataset itself, or pass num_workers=0."
)
_WRAPPED = (
    "The batch's origins are not known here, since the DataLoader's dataset is another one around "
    "this. Give it this one, or read origins inside that dataset and pass them on with each item."
)
_BATCHES_KEPT = 4  # The step's, one that is fetched ahead, and any that are dropped unseen.


class StepOrigins:
    """One dataset's. It keeps the origins of the latest batches that were fetched."""

    def __init__(
        self,
        dataset: object,
        copies: WorkerCopies,
        lightning: LightningAdapter,
        accelerate: AccelerateAdapter,
    ) -> None:
        self._dataset = weakref.ref(dataset)
        self._copies = copies
        self._lightning = lightning
        self._accelerate = accelerate
        self._batches: deque[list[Origin]] = deque(maxlen=_BATCHES_KEPT)
        self._room = 0  # How many more items go into the latest batch.
        self._batch_size: int | None = None  # If a DataLoader batches the items.
        self._drops_last = self._wrapped = self._ended = self._dropped_last = False

    def begin_pass(self) -> None:
        """Call this while Lightning's adapter still describes the previous pass."""
        if self._ahead_in_lightning() and self._batches:
            self._batches.pop()
        self._batches = deque(self._batches, _BATCHES_KEPT + self._accelerate.accumulated)
        self._room, self._batch_size = 0, None
        self._drops_last = self._wrapped = self._ended = self._dropped_last = False
        if (fetch := _dataloaders_fetch()) is not None:
            fetcher = fetch["self"]
            self._wrapped = fetcher.dataset is not self._dataset()
            if fetcher.auto_collation and not self._wrapped:
                self._batch_size = len(fetch["possibly_batched_index"])
                self._drops_last = fetcher.drop_last

    def add(self, origin: Origin, same_fetch: bool) -> None:
        """`same_fetch` says that the trainer asked once for both this item and the last."""
        if self._room or (same_fetch and self._batches):
            self._batches[-1].append(origin)
            self._room -= self._room > 0
        else:
            self._batches.append([origin])
            self._room = (self._batch_size or 1) - 1

    def end_pass(self) -> None:
        self._dropped_last = self._room > 0 and self._drops_last
        if self._dropped_last:
            self.drop(len(self._batches[-1]))
        self._room, self._ended = 0, True

    def drop(self, count: int) -> None:
        """The last `count` items of the latest batch will not reach the loop."""
        if self._batches and count:
            del self._batches[-1][-count:]
            if not self._batches[-1]:
                self._batches.pop()

    def origins(self) -> Origins:
        self._copies.catch_up()
        if self._copies.items_went_elsewhere:
            raise Error(_IN_A_WORKER)
        # Within a fetch, what asks is a collate_fn or a dataset around this one.
        ahead, fetching = 0, _dataloaders_fetch() is not None or calling_fetcher() is not None
        if not fetching:
            self._accelerate.check_origins()
            if self._wrapped:
                raise Error(_WRAPPED)
            ahead = self._ahead_in_lightning() + self._accelerate.batches_ahead(self._ended)
        if ahead >= len(self._batches):
            return origins_in_rows(())
        batch = self._batches[-1 - ahead]
        if self._batch_size is None and (fetching or len(batch) == 1):
            return origins_in(batch[-1])
        return origins_in_rows(batch)

    def _ahead_in_lightning(self) -> int:
        """Its last fetch is no longer here if that found only a short batch, which was dropped."""
        return 0 if self._dropped_last else self._lightning.batches_ahead()


def _dataloaders_fetch() -> Any:
    """The variables of the call in which a DataLoader fills a batch from an iterable, if any."""
    for frame in frames_in(DATALOADERS):
        if frame.f_code.co_qualname == "_IterableDatasetFetcher.fetch":
            return frame.f_locals
    return None
