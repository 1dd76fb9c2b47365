"""The positions that users' readers and operators yield, in a form that a state can hold.

A cursor is a nest of tuples and scalars. So a list or a dict is copied into a tagged tuple, which
also keeps the position safe from later changes to it, and comes back as it was yielded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe.engine.items import Cursor, PackedOrigin, sequences_of
from asyncpipe.engine.lineage import UnknownLineage
from asyncpipe.engine.replay import Point
from asyncpipe.engine.tracking import Claim

_SCALARS = frozenset({int, float, str, bool, type(None)})
_NOT_SAVED = UnknownLineage(
    "An operator kept its origin in a cursor, and a state does not hold the samples behind it. "
    "Have the operator read its inputs again on a resume, or wait for its later items."
)


@dataclass(frozen=True, slots=True, repr=False)
class InputCursor:
    """A position in an operator's input. Keep it, yield it, and give it back to `ctx.input`."""

    point: Point

    def __repr__(self) -> str:
        return f"<the cursor after {self.point[1]} inputs>"


def freeze(position: Any) -> Cursor:
    if type(position) in _SCALARS:
        return position
    if type(position) is InputCursor:
        return "input", *position.point
    if isinstance(position, (np.integer, np.floating, np.bool_)):
        return position.item()
    if type(position) is dict:
        return "dict", *map(freeze, position.items())
    if type(position) in (tuple, list):
        return type(position).__name__, *map(freeze, position)
    if type(position) in (Claim, PackedOrigin):
        return "tuple" if sequences_of(position) is None else "packed", *map(freeze, position)
    raise TypeError(
        f"a position can't hold a {type(position).__name__}, since a state is JSON data. Use "
        "numbers, text, and plain tuples, lists and dicts of those"
    )


def same_position(a: Cursor, b: Cursor) -> bool:
    """Compares frozen positions. An input's cursors may be large, so they go by their counts."""
    if type(a) is not tuple or type(b) is not tuple:
        return bool(a == b)
    if a[0] == b[0] == "input":
        return bool(a[2] == b[2])
    return len(a) == len(b) and all(map(same_position, a, b))


def thaw(cursor: Cursor) -> Any:
    if type(cursor) is not tuple:
        return cursor
    if cursor[0] == "input":
        return InputCursor(cursor[1:])
    if cursor[0] == "packed":
        return PackedOrigin(tuple(map(thaw, cursor[1:])), _NOT_SAVED)
    return {"dict": dict, "list": list, "tuple": tuple}[cursor[0]](map(thaw, cursor[1:]))


def tuples_in(cursor: Cursor) -> Iterator[tuple[Any, ...]]:
    """A frozen position's parts, without looking inside the input's cursors."""
    if type(cursor) is tuple:
        yield cursor
        for part in () if cursor[0] == "input" else cursor:
            yield from tuples_in(part)
