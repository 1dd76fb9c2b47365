"""Takes a sample that is skipped out of its batch, so that the fields stay in step."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from asyncpipe.adapters.dali.graph import Name
from asyncpipe.engine.fields import get_field, with_field
from asyncpipe.engine.items import Origin, origins_within, parts_of
from asyncpipe.engine.tracking import HeldInput, made_of


class UnskippableError(Exception):
    """Why the sample has to stay."""


def without_row(batch: Any, fed: Sequence[Name], row: int, count: int) -> Any:
    """A copy. The fields that DALI is `fed` are known to have a member for each sample."""
    if count == 1:
        raise UnskippableError("it is the last of its batch, and a rank can't leave out a step")
    kept = [*range(row), *range(row + 1, count)]

    def by_field(value: Any, known: Sequence[Name] = ()) -> Any:
        for name in _names(value):
            is_known = name in known or (isinstance(name, int) and name - len(value) in known)
            value = with_field(value, name, cut(get_field(value, name), name, is_known))
        return value

    def cut(value: Any, name: Name, is_known: bool) -> Any:
        if isinstance(value, (np.ndarray, torch.Tensor)) and value.shape[:1] == (count,):
            return value[kept]
        if type(value) in (list, tuple) and len(value) == count:
            # `collate` makes a list of columns of each sample's list, which may look like rows.
            if is_known or not all(_has_rows(member, count) for member in value):
                return type(value)(value[number] for number in kept)
        elif _names(value):
            return by_field(value)
        raise UnskippableError(f"it is not clear which part of the field {name!r} is that sample's")

    if None not in fed and not _names(batch):
        raise UnskippableError(f"the fields of a {type(batch).__name__} are not known")
    return cut(batch, None, True) if None in fed else by_field(batch, fed)


def origin_without_row(origin: Origin, row: int, count: int) -> Origin:
    if parts_of(origin) is None:  # The batch was one item of the source.
        return origin
    rest = tuple(each for n, each in enumerate(origins_within(origin, count)) if n != row)
    if (held := HeldInput((None, None, origin))).claims:  # A queue waits for the whole batch.
        rest = made_of(rest, [held], whole=True)
        held.release()
    return rest


def _names(value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return list(value)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_fields", range(len(value)))
    return [each.name for each in fields(value)] if is_dataclass(value) else ()


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.shape[:1] == (count,)
    if isinstance(value, Mapping):
        return all(_has_rows(member, count) for member in value.values())
    return isinstance(value, (list, tuple)) and len(value) == count
