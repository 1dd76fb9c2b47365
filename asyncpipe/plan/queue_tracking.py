"""Follows a queue's items through the stages that make other samples of them, or drop some.

Most stages hand origins on, and with them the claims. A map releases those that it drops. Each of
the others runs between taps, which tell its `_Holder` what goes in and what comes out.
"""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.claims import Claim, UnderWay, claims_in
from asyncpipe.engine.context import Context
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import Cursor, Item, Items, Origin, identity, is_batch
from asyncpipe.engine.skips import Marked
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.order.split import SplitByHash
from asyncpipe.ops.order.take import Skip
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.transform.expand import Expand, Family
from asyncpipe.ops.transform.join import Join
from asyncpipe.ops.transform.pipe import Pipe
from asyncpipe.ops.write import Write

T = TypeVar("T")

_MOST_UNWRITTEN = 1024  # More than a writer has read ahead of a shard that it publishes.


class _Held:
    """One input of a stage."""

    def __init__(self, item: Item[Any]) -> None:
        self.value, self.origin = item[0], item[2]
        self.claims = claims_in(item[2])
        self.counted_in = [each for claim in self.claims for each in claim.counted_in]
        self.given = 0  # How many outputs have been made of it.

    def uncount(self) -> None:
        for claim in self.claims:
            claim.uncount()

    def release(self) -> None:
        for claim in self.claims:
            claim.release()


def _made_of(origin: Origin, inputs: list[_Held], whole: bool = False) -> Origin:
    """With a claim on these inputs. It counts as one sample, or as all of theirs if `whole`."""
    counted_in = [each for held in inputs for each in held.counted_in]
    for held in inputs:
        held.given += 1
        held.uncount()
    parents = [claim for held in inputs for claim in held.claims]
    return _claiming(origin, parents, counted_in if whole else list(set(counted_in)))


def _claiming(origin: Origin, parents: list[Claim], counted_in: list[UnderWay]) -> Origin:
    if not is_batch(origin):
        return Claim(origin, parents, counted_in)
    shared = Claim((), parents)
    last = len(origin) - 1
    samples = [_claiming(each, [shared], counted_in * (n == last)) for n, each in enumerate(origin)]
    shared.release()
    return tuple(samples)


class _Holder:
    """For a stage that has finished with one input when it asks for the next."""

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        self.held: dict[int, _Held] = {}

    def take(self, part: int, item: Item[Any]) -> None:
        self.held[part] = _Held(item)

    def asks_again(self, part: int) -> None:
        if part in self.held:
            self.finish(part)

    def give(self, item: Item[Any]) -> Origin:
        held, origin = self.held[0], item[2]
        if passed_on := set(map(id, claims_in(origin))):
            held.claims = [claim for claim in held.claims if id(claim) not in passed_on]
            return origin
        origin = _made_of(origin, [held])
        made = held.value.children if isinstance(held.value, Family) else held.value
        if isinstance(made, (list, tuple)) and held.given == len(made) and self._counts(held):
            self.finish(0)  # Now, since the loop may be left before the stage goes on.
        return origin

    def end(self) -> None:
        self.finish(*self.held)

    def finish(self, *keys: int) -> None:
        for key in keys:
            self.held.pop(key).release()

    def _counts(self, held: _Held) -> bool:
        """Whether each member of the input's list is one output."""
        if isinstance(held.value, Family):
            return held.value.failure is None
        return isinstance(self.stage, Expand) and not getattr(self.stage, "collated", False)


class _Pairing(_Holder):
    def give(self, item: Item[Any]) -> Origin:
        origin = _made_of(item[2], list(self.held.values()), whole=True)
        self.finish(*self.held)
        return origin

    def end(self) -> None:
        """What has found no partner goes back."""


class _Gathering(_Holder):
    """For a stage that holds several inputs, which are numbered as they come."""

    latest = -1

    def take(self, part: int, item: Item[Any]) -> None:
        self.latest += 1
        self.held[self.latest] = held = _Held(item)
        held.uncount()

    def asks_again(self, part: int) -> None:
        pass


class _Piping(_Gathering):
    """An output is taken to use up all that was read before it, unless it shows where it ends."""

    def asks_again(self, part: int) -> None:
        self.finish(*[number for number, held in self.held.items() if held.given])

    def give(self, item: Item[Any]) -> Origin:
        members = [item[0], *item[0]] if type(item[0]) in (list, tuple) else [item[0]]
        shown, last = list(map(id, members)), None
        for number, held in self.held.items():
            if id(held.value) in shown:
                shown.remove(id(held.value))
                last = number
        used = [number for number in self.held if last is None or number <= last]
        origin = _made_of(item[2], [self.held[number] for number in used])
        self.finish(*[number for number in used if last is not None or number < self.latest])
        return origin


class _Packing(_Gathering):
    def asks_again(self, part: int) -> None:
        if self.latest in self.held and not self._tokens():
            self.finish(self.latest)

    def give(self, item: Item[Any]) -> Origin:
        taken = item[1][1]  # Of the latest input.
        origin = _made_of(item[2], list(self.held.values()))
        unfinished = self.latest in self.held and taken < self._tokens()
        self.finish(*[n for n in self.held if n < self.latest or not unfinished])
        return origin

    def end(self) -> None:
        """Without `pad`, what fills no row goes back."""
        if self.stage.pad is not None:
            super().end()

    def _tokens(self) -> int:
        stage, value = self.stage, self.held[self.latest].value
        field = (stage.fields or ("input_ids",))[0]
        bare = field == "input_ids" and not isinstance(value, Mapping)
        tokens: Sized = value if bare else get_field(value, field)
        if len(tokens) <= stage.row_length or stage.overflow == "split":
            return len(tokens)
        return int(stage.row_length) if stage.overflow == "truncate" else 0


class _Reading(_Gathering):
    def give(self, item: Item[Any]) -> Origin:
        file = item[2][2:-1]
        origin = _made_of(item[2], [h for h in self.held.values() if identity(h.origin) == file])
        window, _, slots = item[1].cursor if isinstance(item[1], Marked) else item[1]
        unfinished = {slot[0] for slot in slots if slot}
        self.finish(*[n for n in self.held if n < window[1] and n not in unfinished])
        return origin


class _Writing(_Gathering):
    def give(self, item: Item[Any]) -> Origin:
        self.finish(*[number for number in self.held if number < self.latest - _MOST_UNWRITTEN])
        return item[2]


_HOLDERS: dict[Any, type[_Holder]] = {
    (Expand, Join, Skip, SplitByHash): _Holder,
    Zip: _Pairing,
    Pipe: _Piping,
    Pack: _Packing,
    Interleave: _Reading,
    Write: _Writing,
}


@dataclass(frozen=True, eq=False)
class _Tap(Probe[T]):
    """Stands in for its upstream, whose name and numbers the next stage may use."""


@dataclass(frozen=True, eq=False)
class _In(_Tap[T]):
    holder: _Holder
    part: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                self.holder.take(self.part, item)
                yield item
                self.holder.asks_again(self.part)


@dataclass(frozen=True, eq=False)
class _Out(_Tap[T]):
    kind: type[_Holder]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        holder = self.kind(self.upstream)
        inputs = tuple(
            _In(part, holder, n, **_labels(part)) if _takes_from_a_queue(part) else part
            for n, part in enumerate(self.upstream.inputs)
        )
        async with ctx.open(self.upstream.with_inputs(inputs), cursor) as items:
            async for item in items:
                yield item[0], item[1], holder.give(item)
        holder.end()


def tracked(stage: Stage[T]) -> Stage[T]:
    if not _takes_from_a_queue(stage):
        return stage
    stage = stage.on_inputs(tracked)
    kind = next((kind for types, kind in _HOLDERS.items() if isinstance(stage, types)), None)
    return stage if kind is None else _Out(stage, kind, **_labels(stage))


def _labels(stage: Stage[Any]) -> dict[str, Any]:
    return {"name": stage.name, "number": stage.number, "input": stage.input}


def _takes_from_a_queue(last: Stage[Any]) -> bool:
    return any(isinstance(stage, QueueSource) for stage in last.chain())
