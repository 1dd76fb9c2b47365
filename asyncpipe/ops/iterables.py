"""The source of a user's iterable, sync or async. It resumes by replay, or by its own state."""

import copy
import inspect
import json
import weakref
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sized,
)
from contextlib import AbstractContextManager, aclosing, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.drain import DrainedError, Interruptible
from asyncpipe.engine.fingerprint import fingerprint
from asyncpipe.engine.items import Cursor, Item, Items, locate
from asyncpipe.engine.queue import Queue
from asyncpipe.engine.stage import Count, Stage
from asyncpipe.engine.steps import is_async, is_interruption
from asyncpipe.engine.threads import Threads
from asyncpipe.errors import Error, StateError

T = TypeVar("T")

_LOOK_AHEAD = 64
_END = object()


_SPENT = (
    "The source's iterator was used up by an earlier pass. For more than one pass, give "
    "ap.source() a function that makes a new iterator each time it is called."
)


class _History:
    """What earlier passes did with an iterable. All loaders share it, as they do the iterable."""

    def __init__(self) -> None:
        self.used = False
        self.first_state: Any = None
        self.last_fruitful: Callable[[], Any] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last_fruitful": type(None)}

    def remember(self, iterator: Any) -> None:
        try:
            self.last_fruitful = weakref.ref(iterator)
        except TypeError:  # The built-in iterators take no weak references.
            self.last_fruitful = lambda: iterator


@dataclass(frozen=True, eq=False)
class IterableSource(Stage[T]):
    source: Any  # An iterable, an async iterable, or a function that returns one.
    inline: bool  # Whether a sync iterable runs on the loop, not in a thread of its own.
    history: _History = field(default_factory=_History)
    keeps_to_a_task = True

    @property
    def signature(self) -> str:
        return "source(iterable)"

    @property
    def contents(self) -> object:
        return fingerprint(self.source)

    @property
    def remedy(self) -> str:
        return "which gives one item at a time: have it give keys, and load them in a map()"

    @property
    def is_an_object(self) -> bool:
        """And not a function, which makes a new one for each pass."""
        return isinstance(self.source, (Iterable, AsyncIterable))

    @property
    def looks_ahead(self) -> bool:
        return not self.inline and not isinstance(self.source, AsyncIterable)

    def length(self, count: Count) -> int | None:
        return len(self.source) if isinstance(self.source, Sized) else None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        walk = _Walk(self, ctx, cursor)
        stats = ctx.stats[self.name]
        with self._thread(ctx) as thread:
            try:
                iterable = await self._iterable(thread)
            except Exception as error:
                raise locate(error, self.name, None, None) from error
            if isinstance(iterable, AsyncIterable):
                items = walk.of_async(iterable)
            else:
                items = walk.inline(iterable) if self.inline else walk.in_thread(iterable, thread)
            async with aclosing(items):
                async for item in items:
                    stats.items += 1
                    yield item
                    if ctx.pacer.due():
                        await ctx.pacer.pause()

    def _thread(self, ctx: Context) -> AbstractContextManager[Threads]:
        """A pass's own, as an earlier one's may be stuck, unless the two share a position."""
        if has_state(self.source):
            return nullcontext(ctx.resources.get(f"thread of {self.name}", lambda: Threads(1)))
        return closing(Threads(1))

    async def _iterable(self, thread: Threads) -> Any:
        source = self.source
        if self.is_an_object:
            return source
        on_loop = self.inline or inspect.isasyncgenfunction(source) or is_async(source)
        iterable = source() if on_loop else await thread.run(source)
        if inspect.isawaitable(iterable):
            iterable = await iterable
        if not isinstance(iterable, (Iterable, AsyncIterable)):
            raise TypeError(f"the function must return an iterable, not {type(iterable).__name__}")
        return iterable


class _Walk:
    """One pass over an iterable. The cursor is a count, and the iterable's state as JSON text."""

    def __init__(self, stage: IterableSource[Any], ctx: Context, cursor: Cursor) -> None:
        self._stage = stage
        self._ctx = ctx
        self._delivered: int = cursor[0] if cursor else 0
        self._state: str | None = cursor[1] if cursor else None
        self._count = 0
        self._stateful: Any = None
        if isinstance(stage.source, (Iterator, AsyncIterator)) and not has_state(stage.source):
            if stage.history.used:
                raise Error(_SPENT)
            stage.history.used = True

    async def of_async(self, iterable: AsyncIterable[Any]) -> Items[Any]:
        iterator = None
        try:
            self._restore(iterable)
            iterator = aiter(iterable)
            with Interruptible(self._ctx) as waits:
                while (value := await waits.wait(partial(anext, iterator, _END))) is not _END:
                    if (item := self._item(value, iterator)) is not None:
                        yield item
                    elif self._ctx.pacer.due():
                        await self._ctx.pacer.pause()
        except DrainedError:
            return
        except BaseException as error:
            self._fail(error)
        finally:
            if inspect.isasyncgen(iterator):
                await iterator.aclose()
        self._check_end(iterator)

    async def inline(self, iterable: Iterable[Any]) -> Items[Any]:
        with closing(self._of_sync(iterable)) as items:
            for item in items:
                if item is not None:
                    yield item
                elif self._ctx.pacer.due():
                    await self._ctx.pacer.pause()

    async def in_thread(self, iterable: Iterable[Any], thread: Threads) -> Items[Any]:
        ctx, name = self._ctx, self._stage.name
        queue: Queue[Any] = Queue(_LOOK_AHEAD, ctx.share, ctx.stats[name])
        thread.submit(self._fill, iterable, queue)
        try:
            async with aclosing(queue.items()) as items:
                async for item in items:
                    yield item
        finally:
            queue.abandon("The pass has ended.")

    def _fill(self, iterable: Iterable[Any], queue: Queue[Any]) -> None:
        try:
            with closing(self._of_sync(iterable)) as items:
                for item in items:
                    if item is not None:
                        queue.put(item)
                        queue.block_for_room()
                    if queue.ended:
                        return
        except BaseException as error:
            queue.end(error)
        else:
            queue.end()

    def _of_sync(self, iterable: Iterable[Any]) -> Generator[Item[Any] | None, None, None]:
        iterator = None
        try:
            self._restore(iterable)
            iterator = iter(iterable)
            while not self._ctx.drain.asked and (value := next(iterator, _END)) is not _END:
                yield self._item(value, iterator)
        except BaseException as error:
            self._fail(error)
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
        self._check_end(iterator)

    def _restore(self, iterable: Any) -> None:
        if not has_state(iterable):
            return
        self._stateful = iterable
        history = self._stage.history
        # Look-ahead leaves a source further on than the consumer, so each epoch rewinds it.
        if iterable is self._stage.source:
            if history.first_state is None:
                history.first_state = copy.deepcopy(iterable.state_dict())
            else:
                iterable.load_state_dict(copy.deepcopy(history.first_state))
        if self._state is not None:
            iterable.load_state_dict(json.loads(self._state))
            self._count = self._delivered

    def _item(self, value: Any, iterator: Any) -> Item[Any] | None:
        """None for a value that the saved pass had delivered."""
        number = self._count
        if number == 0:
            self._stage.history.remember(iterator)
        self._count += 1
        if number < self._delivered:
            return None
        state = None if self._stateful is None else self._dump()
        return value, (self._count, state), ("", "", self._stage.input, number, *self._ctx.laps)

    def _dump(self) -> str | None:
        """None, so that a resume replays, for a state that JSON would not give back unchanged."""
        state = self._stateful.state_dict()
        with suppress(TypeError, ValueError):
            if json.loads(text := json.dumps(state)) == state:
                return text
        self._stateful = None
        return None

    def _check_end(self, iterator: Any) -> None:
        if self._ctx.drain.asked:
            return
        if self._count == 0 and iterator is self._stage.history.last_fruitful():
            raise Error(_SPENT)
        if self._count < self._delivered:
            raise StateError(
                f"The state was saved after {self._delivered} items of the source, "
                f"but it now has only {self._count}."
            )

    def _fail(self, error: BaseException) -> NoReturn:
        if is_interruption(error):
            raise error
        raise locate(error, self._stage.name, ("", "", self._stage.input, self._count), None)


def has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
