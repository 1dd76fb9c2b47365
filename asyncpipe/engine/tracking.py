"""Follows the items of an `asyncio.Queue` through a stage that drops some, or makes new samples.

A queue's item is done only once all that was made of it has been delivered. Most stages hand
origins on, and the claims with them, so they need nothing from here. Any other has a `Tracker`,
which is told what goes in and what comes out (see `plan/queue_tracking.py`).
"""

from collections.abc import Callable
from typing import Any

from asyncpipe.engine.claims import Claim, InFlightCount, claims_in
from asyncpipe.engine.items import Item, Origin, is_batch
from asyncpipe.engine.traits import Flow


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
    return tuple(samples)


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
