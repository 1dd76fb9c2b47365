"""Returns the items that a loader took from a user's `asyncio.Queue` and did not deliver.

They go back into the queue when a pass ends. Those that don't fit are kept for the next pass, and
end up in `loader.undelivered` when the loader is closed.
"""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from asyncpipe.engine.context import current_pass
from asyncpipe.engine.log import logger
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Flow
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.sources.queue_source import (
    QueueSource,
    TakenItems,
    put_back,
    queues_in,
    task_done,
)
from asyncpipe.plan.queue_tracking import tracked
from asyncpipe.runtime.background_loop import running_loop


class SourceQueues:
    """Does nothing if the pipeline reads no queue. It closes when `owner` is collected."""

    def __init__(self, last: Stage[Any], owner: object) -> None:
        queues = [stage.queue for stage in queues_in(last)]
        self._kept: dict[asyncio.Queue[Any], deque[Any]] = {queue: deque() for queue in queues}
        splits = (stage.traits.flow is Flow.SPLIT for stage in last.chain())
        if len(self._kept) < len(queues) and any(splits):
            raise ValueError(
                "This pipeline reads one queue in several places, and each would get other items. "
                "Read it once, and do the work of the branches in one map()."
            )
        self._taken: list[TakenItems] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self.undelivered: list[Any] = []
        # Whether to put items back even beyond the queue's `maxsize`. That is for a loader whose
        # `undelivered` nobody can read, such as one that a stage has made.
        self.overfill = current_pass.get(None) is not None
        self.in_use = bool(queues)
        if queues:
            weakref.finalize(owner, self.close, overfill=True)

    def for_pass(self, plan: Prefetch[Any], blocking: bool) -> Prefetch[Any]:
        """The plan with its queues' items tracked, and each `ahead=` converted to samples."""
        if not self.in_use:
            return plan
        self._loop, self._pid = None if blocking else asyncio.get_running_loop(), os.getpid()
        taken_items = {queue: TakenItems(queue, kept) for queue, kept in self._kept.items()}
        self._taken = list(taken_items.values())

        def bound(stage: Stage[Any], below: tuple[Stage[Any], ...]) -> Stage[Any]:
            if not isinstance(stage, QueueSource):
                return stage.on_inputs(lambda part: bound(part, (*below, stage)))
            most = stage.ahead and _samples_for(stage.ahead, below)
            return replace(stage, taken_items=taken_items[stage.queue], most_under_way=most)

        return replace(plan, upstream=tracked(bound(plan.upstream, ())))

    def end_pass(self) -> None:
        taken_items, self._taken = self._taken, []
        if taken_items:
            self._on_loop(partial(self._take_back, taken_items))

    def close(self, overfill: bool = False) -> None:
        # On a loop in another thread, `undelivered` would be filled too late.
        self.overfill |= overfill or self._loop_is_elsewhere()
        self.end_pass()
        self._on_loop(self._hand_over)

    def _take_back(self, taken_items: list[TakenItems]) -> None:
        for each in taken_items:
            each.return_all()
            put_back(each.queue, each.kept, self.overfill)

    def _hand_over(self) -> None:
        before = len(self.undelivered)
        for queue, kept in self._kept.items():
            put_back(queue, kept, self.overfill)
            while kept:
                self.undelivered.append(kept.popleft())
                task_done(queue)
        if count := len(self.undelivered) - before:
            logger.warning(
                "%d items were taken from a queue and not delivered, and it has no room for them. "
                "They are in loader.undelivered.",
                count,
            )

    def _on_loop(self, call: Callable[[], None]) -> None:
        """An `asyncio.Queue` is not thread-safe, and a fork must leave its parent's alone."""
        if self._pid != os.getpid():
            return
        if self._loop is not None and self._loop_is_elsewhere():
            self._loop.call_soon_threadsafe(call)
        else:
            call()

    def _loop_is_elsewhere(self) -> bool:
        loop = self._loop
        return loop is not None and loop.is_running() and loop is not running_loop()


def _samples_for(steps: int, stages: tuple[Stage[Any], ...]) -> int | None:
    """How many samples it takes to make so many steps. `stages` run from the consumer upwards."""
    count: int | None = steps
    for stage in stages:
        count = count and stage.inputs_for(count)
    return count
