"""torch's `DataLoader`, with more. docs/migration.md lists the differences."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from functools import update_wrapper
from typing import Any, Self, TypeVar, cast

from torch.utils import data

from asyncpipe import arguments
from asyncpipe.adapters.dataloader.discovery import nested_samplers
from asyncpipe.adapters.dataloader.fetching import ASYNC_DATASET
from asyncpipe.adapters.dataloader.loader import Epochs
from asyncpipe.adapters.dataloader.multiprocess import WithWorkers
from asyncpipe.adapters.dataloader.passes import AsyncPass, Pass
from asyncpipe.adapters.dataloader.position import Position
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stats import Stats

T_co = TypeVar("T_co", covariant=True)


class _Epoch:
    """The epoch of the running pass, or else of the next.

    It is no property, so that a subclass written for torch can have a field of this name.
    """

    def __get__(self, loader: DataLoader[Any] | None, _: object) -> int:
        return cast(int, self) if loader is None else loader._epochs.number


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader`, with `async for`, exact resume, recovery from crashes, and stats.

    With the same arguments and the same seed, it gives the same batches as torch's.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                arguments.plain_function(name, getattr(self, name))
        if is_async(getattr(self.dataset, "__getitem__", id)):
            raise TypeError(ASYNC_DATASET)
        self._epochs = Epochs(self, Position(0))

    epoch = _Epoch()

    @property
    def undelivered(self) -> list[Any]:
        """Always empty, since a DataLoader reads no queue."""
        return []

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the sampler too. Its loaded state still applies."""
        self._epochs.set_epoch(arguments.integer("epoch", epoch, minimum=0))
        samplers = (self.sampler, *nested_samplers(self.batch_sampler))
        for sampler in {id(each): each for each in samplers}.values():
            if (tell := getattr(sampler, "set_epoch", None)) is not None:
                tell(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received, and the generators that go with it, as JSON data."""
        return self._epochs.save()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Set the generators back, and make the next pass go on from a saved state.

        Of a list of every rank's states, each rank takes its own.
        """
        self._epochs.load(state_dict)

    def stats(self) -> Stats:
        """The totals since the loader was made, and the bottleneck."""
        running = [each for each in self._epochs.iterators if isinstance(each, WithWorkers)]
        return self._epochs.timing.stats(
            not isinstance(self.dataset, data.IterableDataset),
            sum(each.queued() for each in running),
            self.num_workers * (self.prefetch_factor or 0),
        )

    async def drain(self) -> None:
        """Stop the sampler, so that the loop ends after the batches that are being made.

        If another task has that loop, this waits for it.
        """
        self._epochs.draining = True
        await asyncio.sleep(0)  # A consumer's task may have been made, and not yet have run.
        epoch = self._epochs.current
        while epoch.under_way:
            consumer = getattr(epoch.owner(), "consumer", None)
            if consumer is None or consumer is asyncio.current_task() or consumer.done():
                return
            await asyncio.sleep(0.005)

    def close(self) -> list[Any]:
        """End the workers. The state stays readable."""
        self._epochs.close()
        return self.undelivered

    async def aclose(self) -> list[Any]:
        """`close`, without blocking the loop."""
        return await asyncio.to_thread(self.close)

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        return Pass(self._epochs, self, deferred=self._epochs.waits_for_lightning())

    def __aiter__(self) -> AsyncPass:
        return AsyncPass(self._epochs, self)

    def __bool__(self) -> bool:
        try:
            return len(self) > 0
        except TypeError:
            return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins with this one's next pass, and has workers of its own."""
        epoch = self._epochs.current
        is_pending = epoch.loaded and not epoch.started
        position = epoch.position if is_pending else Position(epoch.position.epoch + epoch.started)
        return vars(self) | {"_iterator": None, "_epochs": position.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epochs = Epochs(self, state["_epochs"])


# Lightning reads the names of the arguments, to make a copy with another sampler.
update_wrapper(DataLoader.__init__, data.DataLoader.__init__, assigned=())
