"""`ap.DataLoader`: presents a `BatchLoader` as torch's class. See docs/migration.md."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import update_wrapper
from typing import Any, Self, TypeVar, cast

from torch.utils import data

from asyncpipe import arguments
from asyncpipe.adapters.dataloader.loader import BatchLoader
from asyncpipe.adapters.dataloader.passes import AsyncBatchPass, BatchPass
from asyncpipe.adapters.lightning.fit import fit_epoch, saved_state
from asyncpipe.adapters.lightning.progress import join_fit
from asyncpipe.engine.stats import Stats
from asyncpipe.errors import StateError

T_co = TypeVar("T_co", covariant=True)


class _OverridableProperty:
    """Gives way to an attribute of the same name, which a subclass written for torch may set."""

    def __init__(self, get: Callable[[Any], int]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, instance: object, _: object) -> int:
        return cast(int, self) if instance is None else self._get(instance)


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader`, with `async for`, exact resume, recovery from crashes, and stats.

    With the same arguments and the same seed, it gives the same batches as torch's.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._batch_loader = BatchLoader(self)

    @_OverridableProperty
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._batch_loader.epoch

    @property
    def undelivered(self) -> list[Any]:
        """Always empty, since a DataLoader reads no queue."""
        return []

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the sampler too. A state loaded for it still holds."""
        self._batch_loader.set_epoch(arguments.integer("epoch", epoch, minimum=0))

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received, and the generators that go with it, as JSON data."""
        return self._batch_loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Restore the generators, and make the next pass go on from a saved state.

        Given a list of every rank's states, each rank takes its own.
        """
        join_fit()
        self._batch_loader.load_state_dict(state_dict)

    def stats(self) -> Stats:
        """The totals since the loader was made, and the bottleneck."""
        return self._batch_loader.stats()

    async def drain(self) -> None:
        """Stop the sampler, so that the loop ends after the batches that are being made.

        If another task runs that loop, this waits for it.
        """
        await self._batch_loader.drain()

    def close(self) -> list[Any]:
        """End the workers. The state stays readable."""
        self._batch_loader.close()
        return self.undelivered

    async def aclose(self) -> list[Any]:
        """`close`, without blocking the loop."""
        return await asyncio.to_thread(self.close)

    def __iter__(self) -> Any:
        return self._get_iterator()

    def __aiter__(self) -> AsyncBatchPass:
        return AsyncBatchPass(self._batch_loader, self)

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
        return vars(self) | {"_batch_loader": self._batch_loader.next_position()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._batch_loader = BatchLoader(self, state["_batch_loader"])

    def _get_iterator(self) -> Any:
        join_fit()
        if (state := saved_state(self, remove=True)) is not None:
            with suppress(StateError):  # It was saved between epochs, so the data may differ now.
                self._batch_loader.load_state_dict(state)
        # A trainer that resumes makes the iterator before it has moved on to the right epoch.
        lazy = self._batch_loader.resume_pending and fit_epoch() is not None
        return BatchPass(self._batch_loader, self, lazy)

    @property
    def _iterator(self) -> Any:
        """torch's name for the persistent workers. Programs shut it down, or set it to None."""
        return self._batch_loader.persistent

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        if "_batch_loader" in vars(self):  # torch's `__init__` sets it before there is one.
            self._batch_loader.persistent = iterator

    @_iterator.deleter
    def _iterator(self) -> None:
        self._batch_loader.persistent = None


# Lightning reads the names of the arguments, to make a copy with another sampler.
update_wrapper(DataLoader.__init__, data.DataLoader.__init__, assigned=())
