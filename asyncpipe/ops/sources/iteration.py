"""One pass over a user's iterable."""

import copy
import inspect
import json
import sys
import weakref
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import field
from functools import partial
from typing import Any, NoReturn

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.drain import DrainedError, Interruptible
from asyncpipe.engine.items import Cursor, Item, Items, PackedOrigin, T, locate
from asyncpipe.engine.mapping.steps import is_interruption
from asyncpipe.engine.randomness import derive
from asyncpipe.engine.replay import Replay
from asyncpipe.engine.stage import Remembered, Stage
from asyncpipe.errors import Error
from asyncpipe.ops.sources import foreign_state, hf_streams
from asyncpipe.ops.sources.foreign_state import EarlierState, dump_state, has_state, item_checksum
from asyncpipe.ops.sources.lists import of_list
from asyncpipe.ops.sources.nested import lineage_reader

_LOOK_AHEAD = 64
_MIN_LOOK_AHEAD = 16  # In a wide mix, so that the thread is not woken for every item.
_END = object()
_TESTED_ITEMS, _TESTED_HF_ITEMS = 8, 128  # How far the test of a state reads past its position.
_VIEWS: list[Any] = [{}.keys(), {}.values(), {}.items()]
_COLLECTIONS = {list, tuple, set, frozenset, *map(type, _VIEWS)}

_USED_UP = (
    "The source's iterator was used up by an earlier pass. For more than one pass, give "
    "ap.source() a function that makes a new iterator each time it is called."
)

_OTHER_ITEMS = (
    "The iterable was read again from its start, and gave other items than the saved run did. Sort "
    "or seed what makes its order, or start without the state and call set_epoch(). If the items "
    "differ only in form, as by augmentation, pass verify=False to ap.source()."
)
_TOO_FEW = "The state was saved after {} items of the source, but it now has only {}."


class IterableHistory(Remembered):
    """What earlier passes did with an iterable. All loaders share it, as they do the iterable."""

    def __init__(self) -> None:
        self.used = False  # Whether a pass has begun on a one-shot iterator.
        self.first_items: dict[int, int] = {}  # Checksums by item count, for ranks to compare.
        self.first_state: Any = None
        # The latest iterator that gave an item. If it comes again and is empty, it is used up.
        self.last_iterator: Callable[[], Any] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last_iterator": type(None)}

    def remember(self, iterator: Any) -> None:
        try:
            self.last_iterator = weakref.ref(iterator)
        except TypeError:  # The built-in iterators take no weak references.
            self.last_iterator = lambda: iterator


class IterableSettings(Stage[T]):
    """The fields of `IterableSource`, apart so that `Iteration` can refer to them."""

    source: Any  # An iterable, an async iterable, or a function that returns one.
    inline: bool = field(compare=False)  # Whether a sync iterable runs on the loop.
    history: IterableHistory = field(default_factory=IterableHistory, compare=False)
    verify: bool = field(default=True, compare=False)
    # The name of a later stage that picks samples by position, so the order must never change.
    by_position: str | None = field(default=None, compare=False)

    @property
    def is_one_shot(self) -> bool:
        """Whether it is an iterator that can't be rewound."""
        is_iterator = isinstance(self.source, Iterator) or hasattr(self.source, "__anext__")
        return is_iterator and not has_state(self.source)


class Iteration:
    """The cursor is a count, the iterable's state as JSON text, a checksum of some of the items
    so far, and an `EarlierState` to test that state with. Format 2 has only the first two."""

    def __init__(self, stage: IterableSettings[Any], ctx: Context, cursor: Cursor) -> None:
        self._stage = stage
        self._ctx = ctx
        saved: Any = (*(cursor or (0,)), None, None, None)
        self._delivered: int = saved[0]
        self._state: str | None = saved[1]
        self._saved_crc: int | None = saved[2]
        self._earlier: EarlierState | None = saved[3]
        self._count = 0
        self._crc = 0 if stage.verify else None
        self._next_checked = 0 if stage.verify else sys.maxsize  # An item's number.
        self._stateful: Any = None  # The iterable, as long as it gives states that can be saved.
        checked = self._saved_crc if stage.verify else None
        self._replay = Replay(self._delivered, checked, _OTHER_ITEMS, _TOO_FEW.format)
        if stage.is_one_shot:
            if stage.history.used:
                raise Error(_USED_UP)
            stage.history.used = True

    async def items(self, make_iterable: Callable[[Threads], Awaitable[Any]]) -> Items[Any]:
        """The sync cases are written out here, since each generator costs time for every item."""
        ctx = self._ctx
        with self._thread() as thread:
            iterable = await make_iterable(thread)
            if isinstance(iterable, AsyncIterable):
                async for each in ctx.closing(self._async_items(iterable)):
                    yield each
            elif self._stage.inline:
                with closing(self._sync_items(iterable)) as items:
                    for item in items:
                        if item is not None:
                            yield item
                        elif ctx.pacer.due():
                            await ctx.pacer.pause()
            else:
                ahead = max(_MIN_LOOK_AHEAD, ctx.scaled(_LOOK_AHEAD))
                stats = ctx.stats[self._stage.name]
                queue: Queue[Any] = Queue(ahead, ctx.stage_memory, stats, lazy=ahead < _LOOK_AHEAD)
                thread.submit(self._fill, iterable, queue)
                try:
                    async for each in ctx.closing(queue.items()):
                        yield each
                finally:
                    queue.abandon("The pass has ended.")

    def _thread(self) -> AbstractContextManager[Threads]:
        """A new thread for each pass, since the last one may be stuck in the iterable."""
        if has_state(self._stage.source):  # Two passes must never move its position at once.
            key = f"thread of {self._stage.name}"
            return nullcontext(self._ctx.resources.get(key, lambda: Threads(1)))
        return closing(Threads(1))

    async def _async_items(self, iterable: AsyncIterable[Any]) -> Items[Any]:
        iterator = None
        try:
            with Interruptible(self._ctx.drain, self._ctx.spawn) as waits:
                iterator = aiter(await waits.wait(partial(self._restored, iterable)))
                get_next = partial(anext, iterator, _END)
                lineage = lineage_reader(iterable, iterator, self._stage.input)
                while (value := await waits.wait(get_next)) is not _END:
                    if (item := self._item(value, iterator)) is not None:
                        yield (*item[:2], PackedOrigin(item[2], lineage())) if lineage else item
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

    def _fill(self, iterable: Iterable[Any], queue: Queue[Any]) -> None:
        try:
            with closing(self._sync_items(iterable)) as items:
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

    def _sync_items(self, iterable: Iterable[Any]) -> Generator[Item[Any] | None, None, None]:
        iterator, drain = None, self._ctx.drain
        try:
            iterator = iter(_result_of(self._restored(iterable)))
            while not drain.asked and (value := next(iterator, _END)) is not _END:
                yield self._item(value, iterator)
        except BaseException as error:
            self._fail(error)
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
        self._check_end(iterator)

    async def _restored(self, iterable: Any) -> Any:
        """The iterable at the saved position if its state allows, or else at its start."""
        stage, fresh = self._stage, None
        if hf_streams.dataset_of(iterable) is not None:
            fresh = partial(hf_streams.for_pass, iterable, self._epoch_for(iterable))
            iterable = fresh()
        elif stage.verify and type(iterable) in _COLLECTIONS:
            self._crc = [0, *of_list(list(iterable))][-1]
        if not has_state(iterable) or hf_streams.has_buffer(iterable):
            self._state = self._earlier = None
            return iterable
        self._stateful, history = iterable, stage.history
        # The last pass read further than it delivered, so each pass rewinds the source.
        if iterable is stage.source:
            if history.first_state is None:
                history.first_state = copy.deepcopy(iterable.state_dict())
            else:
                iterable.load_state_dict(copy.deepcopy(history.first_state))
        if self._state is not None and await self._can_trust(self._state, iterable, fresh):
            iterable.load_state_dict(json.loads(self._state))
            self._count = self._replay.count = self._delivered
            self._crc = self._saved_crc
            self._next_checked = _next_checked_from(self._count) if stage.verify else sys.maxsize
        elif self._delivered and self._state is None:
            self._stateful = None
        return iterable

    def _epoch_for(self, dataset: Any) -> int:
        ctx, epoch = self._ctx, self._ctx.key[1]
        if ctx.in_format_2_epoch or not hf_streams.is_shuffled(dataset) or not (epoch or ctx.laps):
            return 0
        if (later := self._stage.by_position) is not None:
            raise ValueError(
                f"the dataset is shuffled anew for each epoch, so '{later}' would choose other "
                "samples than before. Shuffle after that, or use split(key=) or the dataset's own "
                "skip()"
            )
        return derive(epoch, *ctx.laps) % 2**31 if ctx.laps else epoch

    async def _can_trust(self, state: str, iterable: Any, fresh: Callable[[], Any] | None) -> bool:
        if self._earlier is None or not self._stage.verify:
            return True
        position = self._delivered, state, self._earlier
        if fresh is not None:
            return await foreign_state.is_complete_state(fresh, *position, _TESTED_HF_ITEMS)
        # A live stream may be slow to give more.
        beyond = 1 if isinstance(iterable, AsyncIterable) else _TESTED_ITEMS
        with foreign_state.rewinding(iterable) as rewound:
            return await foreign_state.is_complete_state(rewound, *position, beyond)

    def _item(self, value: Any, iterator: Any) -> Item[Any] | None:
        """None for a value that the saved pass had delivered."""
        number = self._count
        if number == 0:
            self._stage.history.remember(iterator)
        self._count = count = number + 1
        if number == self._next_checked and self._crc is not None:
            self._crc = item_checksum(value, crc=self._crc)
            self._next_checked = _next_checked_from(count)
        if count <= self._delivered:
            self._replay.advance(self._crc or 0)
            return None
        if self._stateful is not None:
            self._note_state(number, value)
        cursor = count, self._state, self._crc, self._earlier
        origin, laps = ("", "", self._stage.input, number), self._ctx.laps
        return value, cursor, origin + laps if laps else origin

    def _note_state(self, number: int, value: Any) -> None:
        before, self._state = self._state, dump_state(self._stateful)
        if self._state is None:
            self._stateful = self._earlier = None
        elif not number % foreign_state.EARLIER_STATE_EVERY and self._stage.verify:
            self._earlier = number, before, item_checksum(value, self._state)

    def _check_end(self, iterator: Any) -> None:
        if self._ctx.drain.asked:
            return
        if self._count == 0 and iterator is self._stage.history.last_iterator():
            raise Error(_USED_UP)
        self._replay.finish()

    def _fail(self, error: BaseException) -> NoReturn:
        if is_interruption(error):
            raise error
        raise locate(error, self._stage.name, ("", "", self._stage.input, self._count))


def _next_checked_from(number: int) -> int:
    """The checksum takes the first 16 items, then 8 for each doubling, and then every 1,024th."""
    gap = min(1024, 1 << max(0, number.bit_length() - 4))
    return -(-number // gap) * gap


def _result_of(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine that never suspends, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError
