"""The executor of a map in one input of a wide `mix`."""

from typing import Any

from asyncpipe.engine.crowd import InputBudget
from asyncpipe.engine.mapping.executors import Executor
from asyncpipe.engine.mapping.steps import Pending, Task
from asyncpipe.engine.sizes import weigh

_CHUNK_ITEMS = 256
_MIN_CHUNK = 16  # With fewer items, the hand-over to a thread costs more than they do.


class BudgetedExecutor:
    """An executor that keeps to its input's part of the look-ahead."""

    def __init__(self, inner: Executor, seat: InputBudget, gated: bool) -> None:
        """`gated` says that its calls count among the crowd's `calls`."""
        self._inner = inner
        self._seat = seat
        self._gated = gated
        self._result_bytes = 0

    @property
    def chunk(self) -> int:
        return min(self._inner.chunk, max(_MIN_CHUNK, self._seat.scaled(_CHUNK_ITEMS)))

    @chunk.setter
    def chunk(self, chunk: int) -> None:
        self._inner.chunk = chunk

    @property
    def concurrency(self) -> int:
        return self._seat.scaled(self._inner.concurrency)

    @property
    def look_ahead(self) -> int:
        return self._seat.scaled(self._inner.look_ahead)

    async def run(self, task: Task) -> list[Any]:
        if type(task[0][0]) is Pending:  # That call has been made already.
            return await self._inner.run(task)
        if self._result_bytes > self._seat.memory:  # Even one result could not wait for its turn.
            await self._seat.turn()
        if self._gated:
            async with self._seat.crowd.calls:
                outcomes = await self._inner.run(task)
        else:
            outcomes = await self._inner.run(task)
        self._result_bytes = weigh(outcomes[-1])
        return outcomes
