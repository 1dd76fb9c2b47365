"""An iterable's own `state_dict`, and the trial that it must pass before a resume relies on it.

Such a state may leave out a buffer, a random generator or the place within a file. So a cursor
also holds an *anchor*: the state from a few items earlier, and a checksum of what came next. The
trial reads on from the anchor, through the saved position and a little beyond. That must repeat
what was recorded, and end with the same items as the saved state gives.
"""

import copy
import inspect
import json
from collections.abc import AsyncIterable, Callable, Sized
from contextlib import suppress
from typing import Any, TypeAlias

from asyncpipe.ops.sources.digest import digest

ANCHOR_EVERY = 16
_ROOM = 256
_LARGE = 1000
_END = object()

# An item's number, the state before it (None at the start), and `mark` of it.
Anchor: TypeAlias = tuple[int, str | None, int]


def has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def dump(iterable: Any) -> str | None:
    """None for a state that JSON would not give back unchanged."""
    state = iterable.state_dict()
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(state)) == state:
            return text
    return None


def mark(value: Any, state: str | None = None, crc: int = 0) -> int:
    """A checksum of one item, and of the state after it."""
    crc = digest([value], _ROOM, crc)
    return crc if state is None else digest([state], len(state), crc)


class Rewound:
    """Gives an iterable as it is now, again and again: a copy, or else itself."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._start = copy.deepcopy(iterable.state_dict())
        attributes = getattr(iterable, "__dict__", {}).values()
        shared = {id(each): each for each in attributes if _is_large(each)}
        try:
            self._other = copy.deepcopy(iterable, shared)
        except Exception:
            self._other = iterable

    def __call__(self) -> Any:
        self._other.load_state_dict(copy.deepcopy(self._start))
        return self._other

    def restore(self) -> None:
        """Even a copy may have moved it, through something that they share."""
        self._iterable.load_state_dict(copy.deepcopy(self._start))


async def passes_trial(
    fresh: Callable[[], Any], count: int, state: str, anchor: Anchor, beyond: int
) -> bool:
    """Whether `state` is the whole position after `count` items. Only an async iterable waits."""
    number, earlier, expected = anchor
    run_up = count - number
    try:
        read = await _read(fresh(), earlier, run_up + beyond)
        if len(read) < run_up or read[0][0] != expected or read[run_up - 1][1] != state:
            return False
        return read[run_up:] == await _read(fresh(), state, beyond)
    except Exception:  # The replay meets it again, if it is the data's fault.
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
            state = dump(iterable)
            read.append((mark(value, state), state))
    finally:
        if inspect.isasyncgen(iterator):
            await iterator.aclose()
        elif inspect.isgenerator(iterator):
            iterator.close()
    return read


def _is_large(value: Any) -> bool:
    """Then it is taken for the data, which a copy can share."""
    with suppress(Exception):
        return isinstance(value, Sized) and len(value) > _LARGE
    return False
