"""Gates that hold an epoch with a head start back, until the one before it has passed them."""

import os
import weakref
from functools import partial
from typing import Any

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage


class EpochGates:
    """Which gates one epoch has passed completely, with a link to the epoch before it."""

    def __init__(self, before: "EpochGates | None" = None) -> None:
        self.finished: set[str] = set()
        self._name = os.urandom(8)
        self._before = before
        self._ended = False
        self.changed: Signal = Signal() if before is None else before.changed

    def __reduce__(self) -> tuple[Any, ...]:
        return _gates_in_host, (self._name, self._before and self._before._name)

    def end(self) -> None:
        """In a host: this epoch is over, even if it was left part way."""
        self._ended = True
        self.changed.notify()

    def finish(self, gate: str) -> None:
        self.finished.add(gate)
        self.changed.notify()

    def open_all(self) -> None:
        """Open all gates: the epoch before is over, even if it was left part way."""
        self._before = None
        self.changed.notify()

    def is_open(self, gate: str) -> bool:
        return (before := self._before) is None or before._ended or gate in before.finished


_in_host: "weakref.WeakValueDictionary[bytes, EpochGates]" = weakref.WeakValueDictionary()


def _gates_in_host(name: bytes, before: bytes | None) -> EpochGates:
    if earlier := before and _in_host.get(before):
        earlier.open_all()  # Or each epoch would keep all those before it.
    gates = _in_host[name] = EpochGates(earlier or None)
    return gates


class EpochGate(Probe[T]):
    """Lets items pass once all those of the epoch before have passed."""

    gates: EpochGates

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            if not self.gates.is_open(self.name):
                await self.gates.changed.wait(partial(self.gates.is_open, self.name))
            yield item
        self.gates.finish(self.name)


def gates_in(last: Stage[Any]) -> list[EpochGates]:
    return list({stage.gates: None for stage in last.chain() if isinstance(stage, EpochGate)})
