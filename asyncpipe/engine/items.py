"""What stages yield: `(value, cursor, origin)`, all plain tuples because they are made per sample.

A cursor is a scalar or a nest of tuples, opaque to all but the stage that made it. Opening that
stage with it gives what follows the item; `None` is the start.

A sample's origin is `(url, input, index, *records)`. The URL, which may be empty, only labels it.
A batch's origin is the tuple of its samples' origins.
"""

from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from asyncpipe import errors

T = TypeVar("T")

Cursor: TypeAlias = Any
Origin: TypeAlias = tuple[Any, ...]
Item: TypeAlias = tuple[T, Cursor, Origin]
Items: TypeAlias = AsyncGenerator[tuple[T, Cursor, Origin], None]


def identity(origin: Origin) -> tuple[int, ...]:
    """The numbers that identify a sample or batch, wherever its data is stored."""
    if type(origin[0]) is str:
        return origin[1:]
    return (*identity(origin[0]), -len(origin))


def describe(origin: Origin) -> errors.Origin:
    if type(origin[0]) is not str:
        samples = tuple(map(describe, origin))
        return replace(samples[0], samples=samples)
    url, input_number, index, *records = origin
    return errors.Origin(input_number, index, records[0] if records else None, url or None)


def locate(error: BaseException, stage: str, origin: Origin | None, item: Any) -> errors.Error:
    """`error` as the user should meet it: one of ours, naming the stage and the sample."""
    if isinstance(error, errors.Error) and type(error) is not errors.Error and not error.stage:
        located = error
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(item, dict) and "__key__" in item:
            message += f" (the sample's key is {item['__key__']!r})"
        located = errors.StageError(message)
        located.item = item
        located.__cause__ = error
    located.stage = stage
    located.origin = None if origin is None else describe(origin)
    return located
