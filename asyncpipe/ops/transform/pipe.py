"""A user's own async generator as a stage. It resumes by running again from its start."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from inspect import isasyncgen, iscoroutine
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, checksum, locate
from asyncpipe.engine.mapping.steps import is_interruption
from asyncpipe.engine.randomness import current_call
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.errors import StateError

T = TypeVar("T")

_END = object()


@dataclass(frozen=True, eq=False)
class Pipe(UnaryStage[T]):
    """The cursor is the items given, the inputs read by then, and their checksum."""

    fn: Callable[[Any], Any]
    keeps_to_a_task = True
    regroups = holds_back = varies = True  # It may call `ap.rng()`.

    @property
    def signature(self) -> str:
        return "pipe"

    @property
    def remedy(self) -> str:
        return "which gives one item at a time: move its slow work into a map()"

    @property
    def replays(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        given, *saved = cursor or (0, 0, 0)
        feed = _Feed(self.name, *saved)
        # Its items are numbered on each rank, so the rank tells them apart.
        rank = (-ctx.rank_info.rank,) if ctx.rank_info.rank and self.divided else ()
        call = [ctx.key, self.number, ("", "", 0, 0, *rank), None]
        count, outputs = 0, None
        async with ctx.open(self.upstream, None) as items, aclosing(feed.values(items)) as values:
            try:
                while True:
                    token = current_call.set(call)
                    try:
                        outputs = outputs or _outputs(self.fn(values))
                        value: Any = await anext(outputs, _END)
                    except BaseException as error:
                        if is_interruption(error) or error is feed.error:
                            raise
                        raise locate(error, self.name, feed.last, None) from error
                    finally:
                        current_call.reset(token)
                    if feed.error is not None:  # The function caught it, and would end in silence.
                        raise feed.error
                    if value is _END:
                        break
                    if (count := count + 1) > given:
                        ctx.stats[self.name].items += 1
                        origin = ("", "", self.input, count - 1, *ctx.laps, *rank)
                        yield value, (count, feed.count, feed.crc), origin
                    if ctx.pacer.due():
                        await ctx.pacer.pause()
            finally:
                if isasyncgen(outputs):
                    await outputs.aclose()
        if count < given and not ctx.drain.asked:
            raise StateError(
                f"The state is after {given} items of '{self.name}', which now gives {count}."
            )


def _outputs(result: Any) -> Any:
    if not isinstance(result, AsyncIterable):
        if iscoroutine(result):
            result.close()
        raise TypeError("pipe() takes an async generator: `async def fn(items):` with `yield`")
    return aiter(result)


class _Feed:
    def __init__(self, stage: str, saved_count: int, saved_crc: int) -> None:
        self.count = self.crc = 0
        self.last: Origin | None = None
        self.error: Exception | None = None
        self._stage = stage
        self._saved = saved_count, saved_crc

    async def values(self, items: Items[Any]) -> AsyncGenerator[Any, None]:
        try:
            async for value, _, self.last in items:
                assert self.last is not None
                self.count, self.crc = self.count + 1, checksum(self.last, self.crc)
                if self.count == self._saved[0] and self.crc != self._saved[1]:
                    raise StateError(
                        f"Stage '{self._stage}' reread its input to resume, and got other samples "
                        "than the saved run did."
                    )
                yield value
        except Exception as error:
            self.error = error
            raise
