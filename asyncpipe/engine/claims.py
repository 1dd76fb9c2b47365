"""Origins that keep a queue's items from being done until what was made of them is delivered."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.items import Origin


class UnderWay:
    """How many samples from one source are on their way to the consumer."""

    def __init__(self) -> None:
        self.count = 0
        self.fell = Signal()


class Claim(tuple[Any, ...]):
    """A sample's origin. It is done once it is released, and so are the claims made from it."""

    counted_in: Sequence[UnderWay]
    _parents: Sequence["Claim"]
    _on_done: Callable[[], None] | None
    _holds: int
    _released: bool

    def __new__(
        cls,
        origin: Origin,
        parents: Sequence["Claim"] = (),
        counted_in: Sequence[UnderWay] = (),
        on_done: Callable[[], None] | None = None,
    ) -> Self:
        self = super().__new__(cls, origin)
        self.counted_in, self._parents, self._on_done = counted_in, parents, on_done
        self._holds, self._released = 1, False
        for parent in parents:
            parent._holds += 1
        for under_way in counted_in:
            under_way.count += 1
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # Workers and caches get the plain origin.

    def uncount(self) -> Sequence[UnderWay]:
        """For a sample that a stage keeps until it has more, and that must not keep those out."""
        counted_in, self.counted_in = self.counted_in, ()
        for under_way in counted_in:
            under_way.count -= 1
            under_way.fell.notify()
        return counted_in

    def release(self) -> None:
        if not self._released:
            self._released = True
            self.uncount()
            self._let_go()

    def _let_go(self) -> None:
        self._holds -= 1
        if not self._holds:
            parents, self._parents = self._parents, ()
            for parent in parents:
                parent._let_go()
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
