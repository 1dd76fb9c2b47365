"""Reference counts for the items that a pipeline takes from an `asyncio.Queue`.

`task_done()` may be called for an item only once all that was made of it has been delivered or
dropped. So its origin is a `Claim`, and each new sample's origin is a claim on those of its inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.items import Origin


class InFlightCount:
    """Counts one source's samples that have not reached the consumer, to enforce its `ahead=`."""

    def __init__(self) -> None:
        self.count = 0
        self.decreased = Signal()


class Claim(tuple[Any, ...]):
    """A sample's origin. It is done once it is released, and so are the claims made from it."""

    counted_in: Sequence[InFlightCount]
    _parents: Sequence["Claim"]
    _on_done: Callable[[], None] | None
    _references: int
    _released: bool

    def __new__(
        cls,
        origin: Origin,
        parents: Sequence["Claim"] = (),
        counted_in: Sequence[InFlightCount] = (),
        on_done: Callable[[], None] | None = None,
    ) -> Self:
        self = super().__new__(cls, origin)
        self.counted_in, self._parents, self._on_done = counted_in, parents, on_done
        self._references, self._released = 1, False
        for parent in parents:
            parent._references += 1
        for counter in counted_in:
            counter.count += 1
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # Workers and caches get the plain origin.

    def uncount(self) -> None:
        """Stop counting it against `ahead=`. A stage that holds it may need more input first."""
        counted_in, self.counted_in = self.counted_in, ()
        for counter in counted_in:
            counter.count -= 1
            counter.decreased.notify()

    def release(self) -> None:
        if not self._released:
            self._released = True
            self.uncount()
            self._drop_reference()

    def _drop_reference(self) -> None:
        self._references -= 1
        if not self._references:
            parents, self._parents = self._parents, ()
            for parent in parents:
                parent._drop_reference()
            if self._on_done is not None:
                self._on_done()


def claims_in(origin: Origin) -> list[Claim]:
    if type(origin) is Claim:
        return [origin]
    if not origin or type(origin[0]) is str:
        return []
    return [claim for sample in origin for claim in claims_in(sample)]


def release(origin: Origin) -> None:
    """This sample or batch has been delivered, or dropped on purpose."""
    if type(origin) is Claim or type(origin[0]) is not str:
        for claim in claims_in(origin):
            claim.release()
