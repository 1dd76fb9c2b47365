"""`ap.Loader`: what a user sees of a running pipeline."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, Self, TypeVar

from asyncpipe.engine.origins import Origins, labelled, origins_in, origins_in_rows
from asyncpipe.engine.stats import Stats
from asyncpipe.runtime.epochs import StateDicts
from asyncpipe.runtime.iterator import Pass
from asyncpipe.runtime.runner import Runner

T_co = TypeVar("T_co", covariant=True)


class Loader(Generic[T_co]):
    """Each `for` or `async for` over it is one epoch. Made by `Pipeline.loader`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._runner.epochs.epoch

    @property
    def origins(self) -> Origins:
        """The `Origin` of each sample in the item last received, or none before the first.

        `origins.rows[i]` has those of a batch's row `i`. Raises `Error` if they can't be known.
        """
        received = self._runner.received
        origins = origins_in_rows(()) if received is None else origins_in(received)
        return labelled(origins, self._runner.labels)

    @property
    def undelivered(self) -> list[Any]:
        """After closing: items taken from a queue that were not delivered and did not fit back."""
        return self._runner.queues.undelivered

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state that was loaded for that epoch still applies."""
        self._runner.epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item that the loop received, as JSON data."""
        return self._runner.epochs.state_dict()

    def load_state_dict(self, state_dict: StateDicts, *, allow: Iterable[str] = ()) -> None:
        """Make the next pass go on from a saved state, with that state's seed.

        The list of every rank's state can be loaded on any number of ranks.

        `allow` names what may have changed since: `"mix"` for a mix's weights, schedule and named
        inputs, `"batch"` for the batch size, and `"filter"` for any filter, even just its function.
        No sample that was delivered comes again, and none that is still due is lost.
        """
        self._runner.epochs.load_state_dict(state_dict, allow)

    def stats(self) -> Stats:
        """Each stage's totals since the loader was made, and the bottleneck."""
        return self._runner.stats()

    def graph(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The pipeline's `graph`, with where this loader runs it and why."""
        return self._runner.graph(format)

    async def drain(self) -> None:
        """Stop the sources, so that the loop over this loader ends after what they have given.

        A queue first gives what it holds. If another task has that loop, this waits for it.
        """
        await self._runner.drain()

    def close(self) -> list[Any]:
        """End the workers and free all else, and return `undelivered`. The state stays readable."""
        self._runner.close()
        return self.undelivered

    async def aclose(self) -> list[Any]:
        """`close`, without blocking the event loop."""
        await self._runner.aclose()
        return self.undelivered

    def __iter__(self) -> Pass[T_co]:
        return Pass(self._runner)

    def __aiter__(self) -> Pass[T_co]:
        return Pass(self._runner)

    def __len__(self) -> int:
        if (length := self._runner.length()) is None:
            raise TypeError("This pipeline's length is not known until it has been read.")
        return length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._runner.lifetime.keep_connections()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
