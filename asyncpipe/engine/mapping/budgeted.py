"""The executor of a map in one input of a wide `mix`."""

from contextlib import nullcontext
from typing import Any

from asyncpipe.engine.mapping.executors import Executor
from asyncpipe.engine.mapping.steps import Pending, Task
from asyncpipe.engine.mix_budget import InputBudget
from asyncpipe.engine.sizes import estimate_size

_CHUNK_ITEMS = 256
_MIN_CHUNK = 16  # With fewer items, sending a task to a thread costs more than running it.


class BudgetedExecutor:
    """Limits another executor's look-ahead to its input's part of the mix's budget."""

    def __init__(self, inner: Executor, budget: InputBudget, gated: bool) -> None:
        """With `gated`, each call also takes one of the slots in `MixBudget.calls`."""
        self._inner = inner
        self._budget = budget
        self._gate = budget.mix_budget.calls if gated else nullcontext()
        self._result_bytes = 0

    @property
    def chunk(self) -> int:
        return min(self._inner.chunk, max(_MIN_CHUNK, self._budget.scaled(_CHUNK_ITEMS)))

    @property
    def concurrency(self) -> int:
        return self._budget.scaled(self._inner.concurrency)

    @property
    def look_ahead(self) -> int:
        return self._budget.scaled(self._inner.look_ahead)

    async def run(self, task: Task) -> list[Any]:
        if type(task[0][0]) is Pending:  # That call has been made already.
            return await self._inner.run(task)
        if self._result_bytes > self._budget.memory:  # There is no room to queue even one result.
            await self._budget.wait_for_turn()
        async with self._gate:
            outcomes = await self._inner.run(task)
        self._result_bytes = estimate_size(outcomes[-1])
        return outcomes
