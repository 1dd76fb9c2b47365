"""A pipeline's output, kept in memory."""

import copy
import sys
from contextlib import aclosing
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.engine.context import Context, input_key
from asyncpipe.engine.items import Origin, T, checksum
from asyncpipe.engine.stage import Remembered, UnaryStage
from asyncpipe.ops.cache.base import STORES, Variant, skipped_above, variant
from asyncpipe.ops.indexed import Index
from asyncpipe.ops.sources.files import Listed

_IMMUTABLE = frozenset({str, bytes, int, float, bool, complex, range, type(None)})


class _KeptItems(NamedTuple):
    variant: Variant
    items: list[tuple[Any, Origin]]
    summary: str
    skipped: int


class _KeptByInput(dict[int, _KeptItems], Remembered):
    """The latest complete pass. All loaders of the pipeline share it, and it pickles as empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeptByInput, ()


class Materialize(Listed[T], UnaryStage[T]):
    kept: _KeptByInput = field(default_factory=_KeptByInput, compare=False)
    traits = STORES
    signature = "materialize"
    resume_cost = "runs all that is above it, in a new process"

    async def index(self, ctx: Context) -> Index[T]:
        wanted = variant(self, ctx)
        kept = self.kept.get(self.input)
        counted = ctx.once(("skips counted", self.name), list[bool])  # Only once in each pass.
        if kept is None or kept.variant != wanted:
            kept = self.kept[self.input] = await self._make(ctx, wanted)
        elif not counted:
            ctx.stats[self.name].skipped += kept.skipped
        counted.append(True)
        items = ctx.memo.listings[self.name] = kept.items
        ctx.memo.check_input(input_key(self.input, self.number, self.divided), kept.summary)

        def fetch(number: int) -> tuple[T, Origin]:
            value, origin = items[number]
            return _private_copy(value), origin  # A later stage may change it in place.

        return Index(len(items), fetch)

    async def _make(self, ctx: Context, wanted: Variant) -> _KeptItems:
        items, crc, before = [], 0, skipped_above(self, ctx)
        async with aclosing(self.upstream.open(ctx.as_epoch_0(), None)) as upstream:
            async for value, _, origin in upstream:
                items.append((_private_copy(value), origin))  # The stage above may reuse it.
                crc = checksum(origin, crc)
        summary = f"{len(items)} kept items ({crc:08x})"
        return _KeptItems(wanted, items, summary, skipped_above(self, ctx) - before)


def _private_copy(value: Any) -> Any:
    """Like `copy.deepcopy`, but faster, and of a tensor's view it copies only the view."""
    return value if type(value) in _IMMUTABLE else _copied(value, {})


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in memo:
        return memo[id(value)]
    result: Any
    if kind is dict:
        result = memo[id(value)] = value.copy()
        _copy_values(result, memo)
    elif kind is list:
        result = memo[id(value)] = value.copy()
        if not _IMMUTABLE.issuperset(map(type, value)):
            result[:] = [_copied(each, memo) for each in value]
    elif kind is tuple:
        result = tuple([_copied(each, memo) for each in value])
    elif kind is np.ndarray and not value.dtype.hasobject:
        result = value.copy(order="K")
    elif issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        result = value.clone()
    else:
        result = _copied_object(value, memo)
    memo[id(value)] = result
    return result


def _copied_object(value: Any, memo: dict[int, Any]) -> Any:
    # Attributes and members are copied first, so that `deepcopy` finds them in the memo.
    shallow = memo[id(value)] = _shallow_copy(value)
    if shallow is not value:
        _copy_values(vars(shallow), memo)
        return shallow
    if isinstance(value, (dict, list, tuple)):
        for member in value.values() if isinstance(value, dict) else value:
            _copied(member, memo)
    del memo[id(value)]
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        return value  # A handle, such as a lock or an open file.


def _shallow_copy(value: Any) -> Any:
    """A shallow copy if its `__dict__` is all its state, and otherwise the object itself."""
    kind: Any = type(value)
    if (
        hasattr(kind, "__deepcopy__")
        or isinstance(value, (dict, list, tuple, set, type))
        or not getattr(value, "__dict__", None)
        or getattr(kind, "__slots__", None)
        or (kind.__reduce_ex__, kind.__reduce__) != (object.__reduce_ex__, object.__reduce__)
        or kind.__getstate__ is not object.__getstate__
    ):
        return value
    try:
        return copy.copy(value)
    except Exception:
        return value


def _copy_values(mapping: dict[Any, Any], memo: dict[int, Any]) -> None:
    for key, member in mapping.items():
        if type(member) not in _IMMUTABLE:
            mapping[key] = _copied(member, memo)
