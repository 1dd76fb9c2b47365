"""The stages that `head_start=True` adds, so that two epochs can run at once.

Both epochs use the same threads and workers. A gate before each stage that has those holds back the
next epoch until all of the current one has passed, so that it never delays the current one.
"""

from dataclasses import replace
from typing import Any

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.engine.traits import Resume, Runs
from asyncpipe.ops.transform.mapping import Map


class EpochGates:
    """Which gates one epoch has passed completely, with a link to the epoch before it."""

    def __init__(self, before: "EpochGates | None" = None) -> None:
        self.finished: set[str] = set()
        self._before = before
        self._changed: Signal = Signal() if before is None else before._changed

    def finish(self, gate: str) -> None:
        self.finished.add(gate)
        self._changed.notify()

    def open_all(self) -> None:
        """Open all gates: the epoch before is over, even if it was left part way."""
        self._before = None
        self._changed.notify()

    def is_behind(self, gate: str) -> bool:
        return (before := self._before) is not None and gate not in before.finished

    async def wait_for_turn(self, gate: str) -> None:
        await self._changed.wait(lambda: not self.is_behind(gate))


class EpochGate(Probe[T]):
    """Lets items pass once all those of the epoch before have passed."""

    gates: EpochGates

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            if self.gates.is_behind(self.name):
                await self.gates.wait_for_turn(self.name)
            yield item
        self.gates.finish(self.name)


class AlreadyRunning(Probe[T]):
    """Reads the queue that an early run of its upstream is filling.

    If it is opened a second time, to pad a short rank, it runs its upstream afresh.
    """

    unread: list[Queue[T]]

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return self.unread.pop().items() if self.unread else ctx.input(cursor)


def with_gates(stage: Stage[T], gates: EpochGates) -> Stage[T]:
    """Adds a gate above the last stages that two epochs can run at once, and above each map there.

    The stages further up don't overlap: the next epoch starts only once the first gate is passed.
    """

    def gate(upstream: Stage[Any]) -> Stage[Any]:
        if isinstance(upstream, EpochGate):
            return upstream
        return EpochGate(upstream, gates, name=f"end of {upstream.name}")

    if not (isinstance(stage, UnaryStage) and _can_be_shared(stage)):
        return gate(stage)
    upstream = with_gates(stage.upstream, gates)
    return replace(stage, upstream=gate(upstream) if stage.traits.maps else upstream)


def _can_be_shared(stage: UnaryStage[Any]) -> bool:
    """Whether two epochs can run it at once without breaking a limit that the user has set.

    They share threads and workers, but each would get its own `concurrency` of async calls.
    """
    if isinstance(stage, Map):
        on_loop = stage.executor == "inline" and bool(stage.traits.looks_ahead or stage.concurrency)
        return stage.simply_called and not on_loop
    traits = stage.traits
    passes_on = traits.keeps_values and (traits.one_to_one or traits.resume is Resume.BUFFERS)
    return traits.runs is Runs.NOTHING and (passes_on or traits.batches)
