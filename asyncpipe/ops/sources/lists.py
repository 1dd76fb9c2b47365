"""Detects on a resume that a list, array, table or dataset differs from when it was saved."""

import math
import os
from collections import UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from operator import is_not
from typing import Any
from zlib import crc32

import numpy as np

from asyncpipe.bridge.transport.mappings import Mappings
from asyncpipe.engine.context import Context
from asyncpipe.errors import StateError
from asyncpipe.ops.sources.digest import digest, digest_part, is_read_whole, plain_parts
from asyncpipe.ops.sources.tables import Rows, is_instance

_VALUES = 1 << 23  # The budget for a whole list, though each item gets at least `_MIN_BUDGET`.
_MIN_BUDGET = 32
_CHUNK = 1024
_STEP = 1 << 22  # How many of an array's values one thread call checksums.
_BLOCKS, _BLOCK = 256, 4096  # The number and size of the blocks sampled from a large array.
_LARGE_ARRAY, _BY_BLOCKS = 1 << 30, "a large array"
_TABLE_ROWS, _TABLE_CELLS = 4096, 1 << 15
_TORCH_DATA = "torch.utils.data"
_MAX_DEPTH = 8


def check_for(items: Any) -> "ListCheck | DatasetCheck":
    kinds = (list, tuple, range, deque, UserList, np.ndarray, Rows)
    in_memory = isinstance(items, kinds) or is_instance(items, "torch", "Tensor")
    return ListCheck(items) if in_memory else DatasetCheck(items)


class ListCheck:
    """Checksums a source's items. All loaders of the source share one, as they share the items.

    A map may modify items in place, differently on each rank, while a new process sees them
    unmodified. So a state holds two checksums: the `first`, of the items as first seen, and the
    `latest`, from the start of the saved pass. A resume accepts either, and ranks compare the
    first. In the process that ran the map, the first stands while the list has the same objects.
    """

    def __init__(self, items: Any) -> None:
        self._items = items
        self._members: list[Any] | None = None
        self._first = self._latest = ""
        self._spot_check = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ListCheck, (self._items,)

    async def run(self, ctx: Context, number: int, shared: bool) -> None:
        """`shared` means that a user's function receives the items themselves, and not copies."""
        key = f"{number} (its items, in order)"
        keys, memo = (key, f"own {key}"), ctx.memo
        saved = [memo.expected[each] for each in keys if each in memo.expected]
        first, latest = await self._summaries(ctx, saved)
        # Compare only summaries of the same kind and length. Other changes are not checked here.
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
        with suppress(Exception):  # `==` on lists calls `__eq__` only for replaced items.
            same = members == self._members
        # A sample can miss changes inside the items, but is cheap enough to check in every epoch.
        some = members[:: len(members) // _CHUNK + 1] if len(members) >= _CHUNK else []
        spot_check = await ctx.threads.run(digest, some, _MIN_BUDGET)
        if saved or not same or not some or spot_check != self._spot_check:
            self._latest = await _summary(ctx, "a list", members, of_list(members))
            self._first = self._first if same else self._latest
            self._members, self._spot_check = members, spot_check
        return self._first, self._latest


def of_list(members: list[Any]) -> Iterator[int]:
    """Yields the running checksum in steps, so that the caller can be cancelled between them."""
    budget, crc = max(_MIN_BUDGET, _VALUES // max(_CHUNK, len(members))), 0
    step = max(1, _CHUNK * _MIN_BUDGET * 4 // budget) if budget > 4 * _MIN_BUDGET else _CHUNK
    for start in range(0, len(members), step):
        yield (crc := digest(members[start : start + step], budget, crc))


async def _array_summaries(ctx: Context, array: Any, saved: list[str]) -> tuple[str, str]:
    """For a large array the first checksum is of sampled blocks, on every rank: some ranks may have
    it memory-mapped, and can't afford to read it whole."""
    whole = partial(_summary, ctx, "an array", array, _of_array(array, sampled=False))
    if math.prod(array.shape) * array.dtype.itemsize <= _LARGE_ARRAY:
        return (await whole(),) * 2
    blocks = await _summary(ctx, _BY_BLOCKS, array, _of_array(array, sampled=True))
    had_blocks = [each.startswith(_BY_BLOCKS) for each in saved]  # Match the saved method.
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
    count = max(_MIN_BUDGET, min(_TABLE_ROWS, _TABLE_CELLS // width))
    positions, crc = range(0, len(rows), len(rows) // count + 1), 0
    for start in range(0, len(positions), _MIN_BUDGET):
        some = [rows[position] for position in positions[start : start + _MIN_BUDGET]]
        yield (crc := digest(some, _MIN_BUDGET * width, crc))


async def _summary(ctx: Context, kind: str, items: Any, steps: Iterator[int]) -> str:
    last = 0
    while (crc := await ctx.threads.run(next, steps, None)) is not None:
        last = crc
    return f"{kind} of {len(items)} items, with the checksum {last:08x}"


class DatasetCheck:
    """Checks the order of a map-style dataset's samples, where that is possible.

    Most attributes can't be compared: they may be caches, counters or paths on one node. So it
    checks only the indices of a torch `Subset`, and the order of a list that has the same names.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._known: dict[str, tuple[list[Any], tuple[int, int] | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetCheck, (self._dataset,)

    async def run(self, ctx: Context, number: int, shared: bool) -> None:
        prefix = f"{number} (its items: "
        found = await ctx.threads.run(lambda: list(self._summaries(self._dataset, "", _MAX_DEPTH)))
        _forget(ctx.memo.found, prefix)
        if ctx.fresh:  # A dataset may put itself in a new order for each epoch.
            _forget(ctx.memo.expected, prefix)
        for what, summary in found:
            ctx.memo.check_input(f"{prefix}{what})", summary)
        _forget(ctx.memo.expected, prefix)

    def _summaries(self, dataset: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
        if is_instance(dataset, _TORCH_DATA, "Subset"):
            crc = crc32(np.asarray(dataset.indices, np.int64).tobytes())
            yield f"{path}.indices", f"a Subset with the indices {crc:08x} (seed random_split)"
        for name, value in list(getattr(dataset, "__dict__", {}).items()):
            if name == "datasets" and is_instance(dataset, _TORCH_DATA, "ConcatDataset"):
                for index, part in enumerate(value):
                    yield from self._summaries(part, f"{path}.datasets[{index}]", depth - 1)
            elif depth and is_instance(value, _TORCH_DATA, "Dataset"):
                yield from self._summaries(value, f"{path}.{name}", depth - 1)
            elif type(value) in (list, tuple) and (sums := self._sums(f"{path}.{name}", value)):
                # The key has the unordered checksum, so a list with other names is not compared.
                what = f"{path}.{name} {sums[0]:x}"
                yield what, f"a dataset with {path}.{name} in the order {sums[1]:08x} (sort it)"

    def _sums(self, path: str, items: Any) -> tuple[int, int] | None:
        """An unordered and an ordered checksum of the names. None if it is not a list of names."""
        if len(items) < 2 or _name_in(items[0]) is None:
            return None
        members = list(items)
        earlier, sums = self._known.get(path, ([], None))
        if len(earlier) != len(members) or any(map(is_not, earlier, members)):
            names = [_name_in(each) or "" for each in members]
            crcs = np.array([crc32(name.encode(errors="replace")) for name in names], np.uint64)
            sums = int(crcs.sum()), crc32(crcs.tobytes())
            self._known[path] = members, sums
        return sums


def _forget(inputs: dict[str, str], prefix: str) -> None:
    for key in [key for key in inputs if key.startswith(prefix)]:
        del inputs[key]


def _name_in(item: Any) -> str | None:
    """A path or an ID, by itself or first in a tuple, as in torchvision's `samples`."""
    if type(item) is tuple and item:
        item = item[0]
    return str(item) if isinstance(item, (str, os.PathLike)) else None
