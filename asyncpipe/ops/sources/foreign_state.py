"""An iterable's own `state_dict`, and the test that it must pass before a resume relies on it.

Such a state may leave out a buffer, a random generator or the offset in a file. So a cursor also
holds an `EarlierState`, from a few items before. The test loads that and reads on, a little past
the saved position. It must reach the saved state, and then give the same items as that state does.
"""

import copy
import inspect
import json
from collections.abc import AsyncIterable, Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from asyncpipe.ops.sources.digest import digest

EARLIER_STATE_EVERY = 16
_DIGEST_BUDGET = 256
_LARGE = 1000
_END = object()

# An item's number, the state before it (None at the start), and `item_checksum` of it.
EarlierState: TypeAlias = tuple[int, str | None, int]


def has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def dump_state(iterable: Any) -> str | None:
    """None for a state that JSON would not give back unchanged."""
    state = iterable.state_dict()
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(state)) == state:
            return text
    return None


def item_checksum(value: Any, state: str | None = None, crc: int = 0) -> int:
    """A checksum of one item, and of the state after it."""
    crc = digest([value], _DIGEST_BUDGET, crc)
    return crc if state is None else digest([state], len(state), crc)


@contextmanager
def rewinding(iterable: Any) -> Iterator[Callable[[], Any]]:
    """Gives a function for the iterable at its present position: a copy if possible, or itself."""
    start = copy.deepcopy(iterable.state_dict())
    attributes = getattr(iterable, "__dict__", {}).values()
    other = iterable
    with suppress(Exception):
        other = copy.deepcopy(iterable, {id(each): each for each in attributes if _is_large(each)})

    def rewound(target: Any = other) -> Any:
        target.load_state_dict(copy.deepcopy(start))
        return target

    try:
        yield rewound
    finally:
        rewound(iterable)  # Even reading a copy may move it, through an object that they share.


async def is_complete_state(
    fresh: Callable[[], Any], count: int, state: str, earlier: EarlierState, beyond: int
) -> bool:
    """Whether `state` captures the position after `count` items. Suspends only if it is async."""
    number, start, expected = earlier
    distance = count - number
    try:
        read = await _read(fresh(), start, distance + beyond)
        if len(read) < distance or read[0][0] != expected or read[distance - 1][1] != state:
            return False
        return read[distance:] == await _read(fresh(), state, beyond)
    except Exception:  # If the data is at fault, the replay from the start will raise it.
        return False


async def _read(iterable: Any, state: str | None, count: int) -> list[tuple[int, str | None]]:
    if state is not None:
        iterable.load_state_dict(json.loads(state))
    waits = isinstance(iterable, AsyncIterable)
    iterator: Any = aiter(iterable) if waits else iter(iterable)
    read = []
    try:
        for _ in range(count):
            if (value := await anext(iterator, _END) if waits else next(iterator, _END)) is _END:
                break
            state = dump_state(iterable)
            read.append((item_checksum(value, state), state))
    finally:
        if inspect.isasyncgen(iterator):
            await iterator.aclose()
        elif inspect.isgenerator(iterator):
            iterator.close()
    return read


def _is_large(value: Any) -> bool:
    """A large attribute is assumed to be the data, which a copy can share."""
    with suppress(Exception):
        return isinstance(value, Sized) and len(value) > _LARGE
    return False
