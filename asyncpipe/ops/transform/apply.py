"""The stage that runs a user's `Operator`, and makes its resumes exact or else loud."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import Between, skips_in
from asyncpipe.engine.items import Cursor, Item, Items, Origin, child, is_batch, locate
from asyncpipe.engine.replay import Replay, other_samples
from asyncpipe.engine.stage import LengthQuery, Operator, Stage, UnaryStage
from asyncpipe.engine.tracking import BufferTracker, Tracker, made_of
from asyncpipe.engine.traits import CAUTIOUS, Flow, Order, Runs, Traits
from asyncpipe.errors import Error, UsageError
from asyncpipe.ops.transform.user_generator import UserGenerator
from asyncpipe.ops.user_cursors import InputCursor, freeze, same_position, thaw, tuples_in

_PER_ITEM = (Flow.ONE_TO_ONE, Flow.FILTER)
DECLARABLE = (*_PER_ITEM, Flow.EXPAND, Flow.REORDER, Flow.BATCH, Flow.UNKNOWN)
_NO_GENERATOR = "run() must be an async generator: `async def run(self, ctx, cursor):` with `yield`"
_SAME_CURSOR = (
    "it yielded one cursor with two items in a row, so a resume could not tell them apart. For "
    "several outputs of one input, yield (the cursor before that input, the number given so far)"
)


class Apply(UnaryStage[Any]):
    operator: Operator[Any]
    flow: Flow  # As it was declared. Of all other traits, the cautious value is assumed.
    settings: str  # The operator's signature when it was applied, before any run could change it.

    remedy = "which gives one item at a time: move its slow work into a map()"

    @classmethod
    def of(cls, upstream: Stage[Any], operator: Operator[Any]) -> "Apply":
        if isinstance(operator, type) and issubclass(operator, Operator):
            raise TypeError(f"apply() takes an instance: apply({operator.__name__}(...)).")
        if not isinstance(operator, Operator):
            raise TypeError(
                f"apply() takes an ap.extend.Operator, not {type(operator).__name__}. For a "
                "function of one item, use map()."
            )
        if not isinstance(traits := operator.traits, Traits) or traits.flow not in DECLARABLE:
            flows = ", ".join(flow.name for flow in DECLARABLE)
            raise TypeError(
                f"An operator's traits are ap.extend.Traits(flow), where flow is one of "
                f"ap.extend.Flow's {flows}. {type(operator).__name__} has {traits!r}."
            )
        return cls(upstream, operator, traits.flow, str(operator.signature))

    @property
    def signature(self) -> str:
        return f"apply({self.settings}, {self.flow.name.lower()})"

    @property
    def traits(self) -> Traits:
        if self.flow in _PER_ITEM:
            return Traits(self.flow, runs=Runs.GENERATOR, by_value=self.flow is Flow.FILTER)
        order = Order.FIXED if self.flow is Flow.EXPAND else Order.VARIES
        return replace(CAUTIOUS, flow=self.flow, order=order)

    @property
    def resume_cost(self) -> str | None:
        return None if self.flow in _PER_ITEM else "rereads its input from the cursor that it gave"

    def length(self, query: LengthQuery) -> int | None:
        return super().length(query) if self.flow is Flow.ONE_TO_ONE else None

    def why_input_is_fixed(self, world_size: int) -> str | None:
        return None if self.flow in _PER_ITEM else "does not say which of its inputs it holds"

    def tracker(self) -> Tracker | None:
        if self.flow is Flow.REORDER:
            return _ReorderTracker()
        return _CursorTracker() if self.flow in (Flow.BATCH, Flow.UNKNOWN) else super().tracker()

    def run(self, ctx: Context, cursor: Cursor) -> Items[Any]:
        user = UserGenerator(self, ctx, ("", "", 0, 0, *ctx.laps))
        return (self._per_item if self.flow in _PER_ITEM else self._general)(ctx, cursor, user)

    async def _per_item(self, ctx: Context, cursor: Cursor, user: UserGenerator) -> Items[Any]:
        """Such an operator has no position of its own, so its cursor is its input's."""
        unanswered: list[tuple[Cursor, Origin]] = []
        ended = False

        async def inputs(_: Cursor) -> Items[Any]:
            nonlocal ended
            with user.reading_input():
                async for item in ctx.input(cursor):
                    user.has_read(item[2])
                    unanswered[:] = [item[1:]]
                    yield item
                    if unanswered and self.flow is Flow.ONE_TO_ONE:
                        raise self._misdeclared("gave no output for an input", user)
            ended = True

        async with self._outputs(ctx, cursor, user, inputs) as outputs:
            async for item in outputs:
                value, position, origin = self._unpacked(item, user)
                if not unanswered or unanswered[0] != (position, origin):
                    raise self._misdeclared(
                        "gave more than one output for an input, or changed its cursor or origin",
                        user,
                    )
                yield value, *unanswered.pop()
        if not ended:
            raise self._misdeclared("stopped before its input did", user)

    async def _general(self, ctx: Context, cursor: Cursor, user: UserGenerator) -> Items[Any]:
        """The cursor is the operator's own, the number of its outputs, the count and checksum of
        the inputs that it had read by then, and the skips among those that a resume rereads."""
        own, given, count, crc, skipped = cursor or (None, 0, 0, 0, ())
        ctx.skip_again.update(skips_in(skipped))
        latest: Cursor = None
        previous: Cursor = None  # The cursor of this run's last output.

        async def inputs(start: Cursor) -> Items[Any]:
            nonlocal given, count, crc, latest
            if start is not None and type(start) is not InputCursor:
                raise UsageError(
                    f"ctx.input() takes None or a cursor that it gave, not {start!r:.60}."
                )
            replay = Replay(count, crc, other_samples(self.name))
            after, replay.count, replay.crc = start.point if start else (None, 0, 0)
            with user.reading_input():
                async for value, latest, origin in ctx.input(after):
                    origin = origin if isinstance(origin, tuple) else tuple(origin)
                    replay.add(origin)
                    if replay.count > count:
                        count, crc = replay.count, replay.crc
                        # Counted for each input, its outputs are the same on any number of ranks.
                        given = 0 if self.flow is Flow.EXPAND else given
                    user.has_read(origin)
                    yield value, InputCursor((latest, replay.count, replay.crc)), origin
                if not ctx.drain.asked:
                    replay.finish()

        async with self._outputs(ctx, thaw(own), user, inputs) as outputs:
            async for item in outputs:
                value, position, origin = self._unpacked(item, user)
                own = self._frozen(position, user)
                if same_position(own, previous):
                    raise self._misuse(_SAME_CURSOR, user)
                previous = own
                if not _is_origin(origin):
                    problem = f"an origin is an input's, or a tuple of those, not {origin!r:.60}"
                    raise self._misuse(problem, user)
                # New samples need origins of their own, or they would share their random numbers.
                origin = (
                    child(origin, given) if self.flow in (Flow.EXPAND, Flow.UNKNOWN) else origin
                )
                given += 1
                yield value, (own, given, count, crc, Between(own, latest)), origin

    def _outputs(
        self,
        ctx: Context,
        cursor: Cursor,
        user: UserGenerator,
        inputs: Callable[[Cursor], Items[Any]],
    ) -> AbstractAsyncContextManager[AsyncGenerator[Any, None]]:
        """Closed before its input is, since it may be reading that in a task of its own."""
        start = partial(self.operator.run, ctx.with_input(inputs), cursor)
        return aclosing(user.outputs(start, _NO_GENERATOR))

    def _unpacked(self, item: Any, user: UserGenerator) -> Item[Any]:
        if type(item) is not tuple or len(item) != 3:
            raise self._misuse(f"run() yields (value, cursor, origin), not {item!r:.60}", user)
        return item

    def _frozen(self, position: Any, user: UserGenerator) -> Cursor:
        if position is None:
            raise self._misuse("it yielded the cursor None, which would start it again", user)
        try:
            return freeze(position)
        except TypeError as error:
            raise self._misuse(str(error), user) from None

    def _misdeclared(self, what: str, user: UserGenerator) -> Error:
        problem = f"it declares Flow.{self.flow.name}, but {what}. Correct it, or declare no traits"
        return self._misuse(problem, user)

    def _misuse(self, problem: str, user: UserGenerator) -> Error:
        return locate(UsageError(f"{problem}."), self.name, user.latest, None)


class _ReorderTracker(BufferTracker):
    """An output uses up only the input whose origin it has. Earlier ones may come out later."""

    def gave(self, item: Item[Any]) -> Origin:
        used = [number for number, held in self.held.items() if held.origin is item[2]][:1]
        origin = made_of(item[2], [self.held[number] for number in used])
        self.finish(*used)
        return origin


class _CursorTracker(BufferTracker):
    """An input is used up once the operator's cursor shows that a resume would not need it."""

    def gave(self, item: Item[Any]) -> Origin:
        cursor, parts = item[1][0], list(tuples_in(item[1][0]))
        reread_from = min((part[2] for part in parts if part[0] == "input"), default=0)
        # State beside the input's cursor may hold the latest input, unless this output is of it.
        if parts[:1] != [cursor] or cursor[0] != "input":
            samples = item[2] if is_batch(item[2]) else (item[2][:-1],)
            if (latest := self.held.get(self.latest)) and latest.origin not in samples:
                reread_from = min(reread_from, self.latest)
        origin = made_of(item[2], list(self.held.values()))
        passed = [number for number in self.held if number < reread_from]
        self.finish(*[number for number in passed if freeze(self.held[number].origin) not in parts])
        return origin


def _is_origin(origin: Any) -> bool:
    if not isinstance(origin, tuple) or not origin:
        return False
    if type(origin[0]) is str:
        return len(origin) > 3 and type(origin[1]) is str and type(origin[2]) is int
    return all(map(_is_origin, origin))
