"""What stages yield: `(value, cursor, origin)`, all plain tuples because they are made per sample.

A cursor is a scalar or a nest of tuples, opaque to all but the stage that made it. Opening that
stage with it gives what follows the item; `None` is the start.

A sample's origin is `(url, version, input, index, *records)`. The numbers identify it. The URL and
version, which may be empty, say what it was read from. A batch's is the tuple of its samples'.
"""

import zlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from asyncpipe import errors

T = TypeVar("T")

Cursor: TypeAlias = Any
Origin: TypeAlias = tuple[Any, ...]
Item: TypeAlias = tuple[T, Cursor, Origin]
Items: TypeAlias = AsyncGenerator[tuple[T, Cursor, Origin], None]


def is_batch(origin: Origin) -> bool:
    return type(origin[0]) is not str


def identity(origin: Origin) -> tuple[int, ...]:
    """The numbers that identify a sample or batch, wherever its data is stored."""
    return (*identity(origin[0]), -len(origin)) if is_batch(origin) else origin[2:]


def checksum(origin: Origin, crc: int) -> int:
    """`crc`, extended by these samples and the versions of their files."""
    if not is_batch(origin):
        return zlib.crc32(repr(origin[1:]).encode(), crc)
    for sample in origin:
        crc = checksum(sample, crc)
    return crc


def describe(origin: Origin) -> errors.Origin:
    if is_batch(origin):
        samples = tuple(map(describe, origin))
        return replace(samples[0], samples=samples)
    url, _, input_number, index, *records = origin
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
