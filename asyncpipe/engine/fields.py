"""Reads and replaces the fields of a sample: its keys, positions or attributes."""

import copy
from collections.abc import Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, TypeAlias

Field: TypeAlias = str | int

# `collate(cu_seqlens=True)` adds these. They describe a whole batch, so `unbatch` leaves them out.
CU_SEQLENS, MAX_SEQLEN = "cu_seqlens", "max_seqlen"


def get_field(sample: Any, field: Field) -> Any:
    if isinstance(sample, Mapping):
        if field not in sample:
            raise KeyError(f"the sample has no field {field!r}, only {list(sample)}")
        return sample[field]
    return sample[field] if isinstance(field, int) else getattr(sample, field)


def with_field(sample: Any, field: Field, value: Any) -> Any:
    """A copy, since the sample may be the source's own and needed again next epoch."""
    if isinstance(sample, tuple):
        names = getattr(sample, "_fields", ())
        values = list(sample)
        values[field if isinstance(field, int) else names.index(field)] = value
        return type(sample)(*values) if names else tuple(values)
    if isinstance(sample, Mapping) and not isinstance(sample, MutableMapping):
        return {**sample, field: value}
    result = copy.copy(sample)
    if isinstance(field, int) or isinstance(result, MutableMapping):
        result[field] = value
    else:
        object.__setattr__(result, field, value)  # Frozen dataclasses too.
    return result


def namespace(owner: Any) -> Mapping[str, Any]:
    """Its `__dict__`, read without running its code, so that a lazy module stays unloaded."""
    kind = type if issubclass(type(owner), type) else object
    try:
        held = kind.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return held if issubclass(type(held), (dict, MappingProxyType)) else {}
