"""Follows the items that a pipeline takes from an `asyncio.Queue`, by reference counts.

`task_done()` may be called for an item only once all that was made of it has been delivered or
dropped. So its origin is a `Claim`, and each new sample's origin is a claim on those of its inputs.
Most stages hand origins on, and the claims with them. One that drops items or makes new samples has
a `Tracker`, which is told what goes in and what comes out (see `plan/queue_tracking.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.items import (
    Item,
    Origin,
    PackedOrigin,
    Sequences,
    is_batch,
    sequences_of,
    with_members,
)
from asyncpipe.engine.traits import Flow


class InFlightCount:
    """Counts one source's samples that have not reached the consumer, to enforce its `ahead=`."""

    def __init__(self) -> None:
        self.count = 0
        self.decreased = Signal()


class Claim(tuple[Any, ...]):
    """A sample's origin. It is done once it is released, and so are the claims made from it."""

    sequences: Sequences | None  # As a `PackedOrigin` has them.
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
        self._references, self._released, self.sequences = 1, False, sequences_of(origin)
        for parent in parents:
            parent._references += 1
        for counter in counted_in:
            counter.count += 1
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers and caches get the origin without the claim."""
        plain = tuple(self)
        return (
            (tuple, (plain,)) if self.sequences is None else (PackedOrigin, (plain, self.sequences))
        )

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


class HeldInput:
    """An item that a stage has read, and may yet make outputs of."""

    def __init__(self, item: Item[Any]) -> None:
        self.value, self.origin = item[0], item[2]
        self.claims = claims_in(item[2])
        self.counted_in = [each for claim in self.claims for each in claim.counted_in]
        self.outputs = 0  # How many have been made of it.

    def uncount(self) -> None:
        for claim in self.claims:
            claim.uncount()

    def release(self) -> None:
        for claim in self.claims:
            claim.release()


def made_of(origin: Origin, inputs: list[HeldInput], whole: bool = False) -> Origin:
    """`origin` as a claim on these inputs, which it replaces in the count for `ahead=`.

    There it counts as one sample of each source or, if `whole`, as all the inputs did together.
    """
    counted_in = [each for held in inputs for each in held.counted_in]
    for held in inputs:
        held.outputs += 1
        held.uncount()
    parents = [claim for held in inputs for claim in held.claims]
    return _claiming(origin, parents, counted_in if whole else list(set(counted_in)))


def _claiming(origin: Origin, parents: list[Claim], counted_in: list[InFlightCount]) -> Origin:
    if not is_batch(origin):
        return Claim(origin, parents, counted_in)
    shared = Claim((), parents)  # So that a batch needs one link for each sample and each parent.
    last = len(origin) - 1
    samples = [_claiming(each, [shared], counted_in * (n == last)) for n, each in enumerate(origin)]
    shared.release()
    return with_members(origin, samples)


class Tracker:
    """For a stage that has finished with an item when it asks that input for the next."""

    def __init__(self, outputs_of: Callable[[Any], Any] = lambda value: None) -> None:
        """`outputs_of` gives the list of items that the stage makes of a value, if it can tell."""
        self.held: dict[int, HeldInput] = {}
        self._outputs_of = outputs_of

    def took(self, part: int, item: Item[Any]) -> None:
        """The stage has read an item of its input number `part`."""
        self.held[part] = HeldInput(item)

    def asks_again(self, part: int) -> None:
        if part in self.held:
            self.finish(part)

    def gave(self, item: Item[Any]) -> Origin:
        """The stage has yielded this item. Returns its origin, with claims on its inputs."""
        held, origin = self.held[0], item[2]
        if passed_on := set(map(id, claims_in(origin))):
            held.claims = [claim for claim in held.claims if id(claim) not in passed_on]
            return origin
        origin, outputs = made_of(origin, [held]), self._outputs_of(held.value)
        if isinstance(outputs, (list, tuple)) and held.outputs == len(outputs):
            self.finish(0)  # Now, since the consumer may leave before the stage goes on.
        return origin

    def ended(self) -> None:
        self.finish(*self.held)

    def finish(self, *keys: int) -> None:
        for key in keys:
            self.held.pop(key).release()


class BufferTracker(Tracker):
    """For a stage that holds several items of one input. They are numbered as they come."""

    latest = -1

    def took(self, part: int, item: Item[Any]) -> None:
        self.latest += 1
        self.held[self.latest] = held = HeldInput(item)
        held.uncount()

    def asks_again(self, part: int) -> None:
        pass


class _OpaqueTracker(BufferTracker):
    """For a user's generator, which does not say what it made each output of.

    An output is assumed to use up all inputs read so far. If it is itself an input, or a list of
    inputs, it uses up only those up to the last of them.
    """

    def asks_again(self, part: int) -> None:
        self.finish(*[number for number, held in self.held.items() if held.outputs])

    def gave(self, item: Item[Any]) -> Origin:
        members = [item[0], *item[0]] if type(item[0]) in (list, tuple) else [item[0]]
        shown, last = list(map(id, members)), None
        for number, held in self.held.items():
            if id(held.value) in shown:
                shown.remove(id(held.value))
                last = number
        used = [number for number in self.held if last is None or number <= last]
        origin = made_of(item[2], [self.held[number] for number in used])
        self.finish(*[number for number in used if last is not None or number < self.latest])
        return origin


def tracker_for(flow: Flow) -> Tracker | None:
    if flow in (Flow.REGROUP, Flow.UNKNOWN):
        return _OpaqueTracker()
    return Tracker() if flow in (Flow.FILTER, Flow.SPLIT, Flow.EXPAND, Flow.SLICE) else None
