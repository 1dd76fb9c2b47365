"""One pass over a user's iterable."""

from __future__ import annotations

import copy
import inspect
import json
import sys
import weakref
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.drain import DrainedError, Interruptible
from asyncpipe.engine.items import Cursor, Item, Items, locate
from asyncpipe.engine.mapping.steps import is_interruption
from asyncpipe.engine.randomness import derive
from asyncpipe.engine.replay import Replay
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.foreign_state import (
    ANCHOR_EVERY,
    Anchor,
    Rewound,
    dump,
    has_state,
    mark,
    passes_trial,
)
from asyncpipe.ops.sources.lists import of_list

T = TypeVar("T")

_LOOK_AHEAD = 64
_LEAST_AHEAD = 16  # In a wide mix, where waking a thread for each item would cost the most.
_END = object()
_BEYOND, _BEYOND_IN_A_DATASET = 8, 128  # How far a state's trial reads past the position.
_VIEWS: list[Any] = [{}.keys(), {}.values(), {}.items()]
_COLLECTIONS = {list, tuple, set, frozenset, *map(type, _VIEWS)}

_SPENT = (
    "The source's iterator was used up by an earlier pass. For more than one pass, give "
    "ap.source() a function that makes a new iterator each time it is called."
)

_OTHER_ITEMS = (
    "The iterable was read again from its start, and gave other items than the saved run did. Sort "
    "or seed what makes its order, or start without the state and call set_epoch(). If the items "
    "differ only in form, as by augmentation, pass verify=False to ap.source()."
)
_TOO_FEW = "The state was saved after {} items of the source, but it now has only {}."


class History:
    """What earlier passes did with an iterable. All loaders share it, as they do the iterable."""

    def __init__(self) -> None:
        self.used = self.compared = False
        self.first_items: dict[int, int] = {}  # The checksum after so many, for ranks to compare.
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
class IterableSettings(Stage[T]):
    """What an `Iteration` needs of its stage."""

    source: Any  # An iterable, an async iterable, or a function that returns one.
    inline: bool  # Whether a sync iterable runs on the loop, not in a thread of its own.
    history: History = field(default_factory=History)
    verify: bool = True
    by_position: str | None = None  # A later stage that needs the same order in every epoch.


class Iteration:
    """The cursor is a count, the iterable's state as JSON text, a checksum of some of the items
    so far, and that state's anchor. Format 2 has only the first two."""

    def __init__(self, stage: IterableSettings[Any], ctx: Context, cursor: Cursor) -> None:
        self._stage = stage
        self._ctx = ctx
        saved: Any = (*(cursor or (0,)), None, None, None)
        self._delivered: int = saved[0]
        self._state: str | None = saved[1]
        self._saved_crc: int | None = saved[2]
        self._anchor: Anchor | None = saved[3]
        self._count = 0
        self._crc = 0 if stage.verify else None
        self._due = 0 if stage.verify else sys.maxsize  # The next item for the checksum.
        self._stateful: Any = None
        checked = self._saved_crc if stage.verify else None
        self._replay = Replay(self._delivered, checked, _OTHER_ITEMS, _TOO_FEW.format)
        if isinstance(stage.source, (Iterator, AsyncIterator)) and not has_state(stage.source):
            if stage.history.used:
                raise Error(_SPENT)
            stage.history.used = True

    async def of_async(self, iterable: AsyncIterable[Any]) -> Items[Any]:
        iterator = None
        try:
            with Interruptible(self._ctx.drain, self._ctx.spawn) as waits:
                iterator = aiter(await waits.wait(partial(self._restored, iterable)))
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
        ahead = max(_LEAST_AHEAD, ctx.scaled(_LOOK_AHEAD))
        queue: Queue[Any] = Queue(ahead, ctx.share, ctx.stats[name], lazy=ahead < _LOOK_AHEAD)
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
            iterator = iter(_result_of(self._restored(iterable)))
            while not self._ctx.drain.asked and (value := next(iterator, _END)) is not _END:
                yield self._item(value, iterator)
        except BaseException as error:
            self._fail(error)
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
        self._check_end(iterator)

    async def _restored(self, iterable: Any) -> Any:
        """What to read: at the saved position, or else at the start for a replay."""
        stage, fresh = self._stage, None
        if hf_streams.dataset_of(iterable) is not None:
            fresh = partial(hf_streams.for_pass, iterable, self._epoch_for(iterable))
            iterable = fresh()
        elif stage.verify and type(iterable) in _COLLECTIONS:
            self._crc = [0, *of_list(list(iterable))][-1]
        if not has_state(iterable) or hf_streams.has_buffer(iterable):
            self._state = self._anchor = None
            return iterable
        self._stateful, history = iterable, stage.history
        # Look-ahead leaves a source further on than the consumer, so each epoch rewinds it.
        if iterable is stage.source:
            if history.first_state is None:
                history.first_state = copy.deepcopy(iterable.state_dict())
            else:
                iterable.load_state_dict(copy.deepcopy(history.first_state))
        if self._state is not None and await self._can_trust(self._state, iterable, fresh):
            iterable.load_state_dict(json.loads(self._state))
            self._count = self._replay.count = self._delivered
            self._crc = self._saved_crc
            self._due = _due_from(self._count) if stage.verify else sys.maxsize
        elif self._delivered and self._state is None:
            self._stateful = None
        return iterable

    def _epoch_for(self, dataset: Any) -> int:
        ctx, epoch = self._ctx, self._ctx.key[1]
        if ctx.format < 3 or not hf_streams.is_shuffled(dataset) or not (epoch or ctx.laps):
            return 0
        if (later := self._stage.by_position) is not None:
            raise ValueError(
                f"the dataset is shuffled anew for each epoch, so '{later}' would choose other "
                "samples than before. Shuffle after that, or use split(key=) or the dataset's own "
                "skip()"
            )
        return derive(epoch, *ctx.laps) % 2**31 if ctx.laps else epoch

    async def _can_trust(self, state: str, iterable: Any, fresh: Callable[[], Any] | None) -> bool:
        if self._anchor is None or not self._stage.verify:
            return True
        position = self._delivered, state, self._anchor
        if fresh is not None:
            return await passes_trial(fresh, *position, _BEYOND_IN_A_DATASET)
        rewound = Rewound(iterable)
        try:  # A live stream may be slow to give more.
            beyond = 1 if isinstance(iterable, AsyncIterable) else _BEYOND
            return await passes_trial(rewound, *position, beyond)
        finally:
            rewound.restore()

    def _item(self, value: Any, iterator: Any) -> Item[Any] | None:
        """None for a value that the saved pass had delivered."""
        number = self._count
        if number == 0:
            self._stage.history.remember(iterator)
        self._count = count = number + 1
        if number == self._due and self._crc is not None:
            self._crc, self._due = mark(value, crc=self._crc), _due_from(count)
        if count <= self._delivered:
            self._replay.advance(self._crc or 0)
            return None
        if self._stateful is not None:
            self._note_state(number, value)
        cursor = count, self._state, self._crc, self._anchor
        return value, cursor, ("", "", self._stage.input, number, *self._ctx.laps)

    def _note_state(self, number: int, value: Any) -> None:
        before, self._state = self._state, dump(self._stateful)
        if self._state is None:
            self._stateful = self._anchor = None
        elif not number % ANCHOR_EVERY and self._stage.verify:
            self._anchor = number, before, mark(value, self._state)

    def _check_end(self, iterator: Any) -> None:
        if self._ctx.drain.asked:
            return
        if self._count == 0 and iterator is self._stage.history.last_fruitful():
            raise Error(_SPENT)
        self._replay.finish()

    def _fail(self, error: BaseException) -> NoReturn:
        if is_interruption(error):
            raise error
        raise locate(error, self._stage.name, ("", "", self._stage.input, self._count), None)


def _due_from(number: int) -> int:
    """The checksum takes the first 16 items, then 8 for each doubling, and then every 1,024th."""
    gap = min(1024, 1 << max(0, number.bit_length() - 4))
    return -(-number // gap) * gap


def _result_of(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """For one that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError
