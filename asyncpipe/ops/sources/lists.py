"""Notices that a list, an array or a table in memory is not the one that a state was saved over."""

import math
from collections import UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.bridge.mappings import Mappings
from asyncpipe.engine.context import Context
from asyncpipe.errors import StateError
from asyncpipe.ops.sources.digest import digest, digest_part, is_read_whole, plain_parts
from asyncpipe.ops.sources.tables import Rows, is_instance

_VALUES = 1 << 23  # To look at in all, unless that leaves an item less than its least.
_LEAST_ROOM = 32
_CHUNK = 1024
_STEP = 1 << 22  # Values of an array in one call.
_BLOCKS, _BLOCK = 256, 4096  # Of an array that is not read whole.
_LARGE_ARRAY, _BY_BLOCKS = 1 << 30, "a large array"
_TABLE_ROWS, _TABLE_CELLS = 4096, 1 << 15


def can_be_checked(items: Any) -> bool:
    kinds = (list, tuple, range, deque, UserList, np.ndarray, Rows)
    return isinstance(items, kinds) or is_instance(items, "torch", "Tensor")


class ListCheck:
    """All loaders of a source share one, as they share its items.

    A map may change items in place, on each rank its own, while a new process has them unchanged.
    So a state holds two checksums: of the items as they were first seen, and as they were when
    its pass began. A resume accepts either, and ranks compare the first. In the process where the
    map ran, it is enough that the list still holds the objects that were first seen.
    """

    def __init__(self, items: Any) -> None:
        self._items = items
        self._members: list[Any] | None = None
        self._first = self._latest = ""
        self._glance = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ListCheck, (self._items,)

    async def run(self, ctx: Context, number: int, shared: bool) -> None:
        """`shared` says that a function is given the items themselves, and not copies."""
        key = f"{number} (its items, in order)"
        keys, memo = (key, f"own {key}"), ctx.memo
        saved = [memo.expected[each] for each in keys if each in memo.expected]
        first, latest = await self._summaries(ctx, saved)
        # Another kind or length is no concern of this check.
        alike = [each for each in saved if each.split(",")[0] == latest.split(",")[0]]
        if alike and latest not in alike and not (shared and first in alike):
            raise StateError(
                f"Source {number} has other items than the state was saved over, or has them in "
                "another order. Sort what glob, os.listdir or a set gives, and restore what has "
                "changed, or start without the state and call set_epoch(). If the items differ "
                "only in form, pass verify=False to ap.source()."
            )
        for each in keys:
            memo.expected.pop(each, None)
        memo.found[key] = first
        if latest == first:
            memo.found.pop(keys[1], None)
        else:
            memo.found[keys[1]] = latest

    async def _summaries(self, ctx: Context, saved: list[str]) -> tuple[str, str]:
        items = self._items
        if isinstance(items, range):
            return (f"a range of {len(items)} items, {(*items[:2],)}",) * 2
        if isinstance(items, Rows):
            items.refresh()
            return (await _summary(ctx, "a table", items, _of_table(items)),) * 2
        if hasattr(items, "shape") and not getattr(items.dtype, "hasobject", False):
            return await _array_summaries(ctx, items, saved)
        members, same = list(items), False
        with suppress(Exception):  # Only an item that has been replaced is asked if it is equal.
            same = members == self._members
        # Too few to notice every change inside the items, but cheap enough for every epoch.
        some = members[:: len(members) // _CHUNK + 1] if len(members) >= _CHUNK else []
        glance = await ctx.threads.run(digest, some, _LEAST_ROOM)
        if saved or not same or not some or glance != self._glance:
            self._latest = await _summary(ctx, "a list", members, of_list(members))
            self._first = self._first if same else self._latest
            self._members, self._glance = members, glance
        return self._first, self._latest


def of_list(members: list[Any]) -> Iterator[int]:
    """The checksum so far, in steps, so that it can be cancelled."""
    room, crc = max(_LEAST_ROOM, _VALUES // max(_CHUNK, len(members))), 0
    step = max(1, _CHUNK * _LEAST_ROOM * 4 // room) if room > 4 * _LEAST_ROOM else _CHUNK
    for start in range(0, len(members), step):
        yield (crc := digest(members[start : start + step], room, crc))


async def _array_summaries(ctx: Context, array: Any, saved: list[str]) -> tuple[str, str]:
    """Ranks compare blocks of a large one, since only some of them may have mapped it."""
    whole = partial(_summary, ctx, "an array", array, _of_array(array, sampled=False))
    if math.prod(array.shape) * array.dtype.itemsize <= _LARGE_ARRAY:
        return (await whole(),) * 2
    blocks = await _summary(ctx, _BY_BLOCKS, array, _of_array(array, sampled=True))
    had_blocks = [each.startswith(_BY_BLOCKS) for each in saved]  # Only like is compared with like.
    if saved and (all(had_blocks) or not any(had_blocks)):
        return blocks, blocks if all(had_blocks) else await whole()
    return blocks, blocks if _is_mapped(array) else await whole()


def _is_mapped(array: Any) -> bool:
    if isinstance(array, np.memmap):
        return True
    with suppress(RuntimeError):  # A sparse tensor has no address.
        start = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
        return Mappings().around(start, start) is not None
    return False


def _of_array(array: Any, sampled: bool) -> Iterator[int]:
    crc = 0
    for part in plain_parts(array):
        size, whole = math.prod(part.shape), is_read_whole(part) and not sampled
        length = _STEP if whole else _BLOCK
        for start in range(0, size, length if whole else max(_BLOCK, size // _BLOCKS)):
            yield (crc := digest_part(part, slice(start, start + length), crc))


def _of_table(rows: Rows) -> Iterator[int]:
    width = max(1, len(rows[0])) if len(rows) and isinstance(rows[0], dict) else 1
    count = max(_LEAST_ROOM, min(_TABLE_ROWS, _TABLE_CELLS // width))
    positions, crc = range(0, len(rows), len(rows) // count + 1), 0
    for start in range(0, len(positions), _LEAST_ROOM):
        some = [rows[position] for position in positions[start : start + _LEAST_ROOM]]
        yield (crc := digest(some, _LEAST_ROOM * width, crc))


async def _summary(ctx: Context, kind: str, items: Any, steps: Iterator[int]) -> str:
    last = 0
    while (crc := await ctx.threads.run(next, steps, None)) is not None:
        last = crc
    return f"{kind} of {len(items)} items, with the checksum {last:08x}"
