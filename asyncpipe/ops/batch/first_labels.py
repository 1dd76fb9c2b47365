"""Masks labels that a model would otherwise predict from another sequence, or from padding."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.fields import get_field, with_field
from asyncpipe.ops.batch.padding import (
    IGNORED_LABEL,
    SHIFTED_BY_MODELS,
    Fill,
    checked_fill,
    usual_pad,
)

_TARGETS = re.compile(r"(.*[\W_])?targets?(_ids)?", re.IGNORECASE)
_NAME_LABELS = (
    "Name the fields of labels that the model shifts, as in mask_first_labels=['labels'], or pass "
    "mask_first_labels=False"
)


def label_fields(row: Mapping[Any, Any], length: int) -> list[str]:
    names = list(_named_as_labels(row, length))
    if not names:
        raise ValueError(
            "the rows have no 'labels' for each token, so a model that is given input_ids as "
            "labels would predict across sequences. Add them before pack() or batch(). Or else: "
            f"{_NAME_LABELS}"
        )
    if others := [name for name in names if name not in SHIFTED_BY_MODELS]:
        raise ValueError(f"{others[0]!r} may hold labels that are not shifted. {_NAME_LABELS}")
    return names


def _named_as_labels(row: Mapping[Any, Any], length: int) -> Iterator[str]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _named_as_labels(value, length))
        elif usual_pad(name) == IGNORED_LABEL and np.shape(value)[:1] == (length,):
            yield name


def path_to(row: Any, name: str) -> tuple[str, ...]:
    """Dots in `name` lead into nested dicts."""
    if name in row or "." not in name:
        return (name,)
    outer, inner = name.split(".", 1)
    return outer, *path_to(get_field(row, outer), inner)


def named_pad(path: tuple[str, ...], own_pad: Any, packs_pads: Sequence[Any]) -> Any:
    """What `collate`'s dict of pads has for this field, or else that of `pack`. None if neither."""
    if (own := _pad_at(path, own_pad)) is not None:
        return own
    usual, named = usual_pad(path[-1]), [_pad_at(path, pad) for pad in packs_pads]
    if len({usual if value is None else value for value in named}) > 1:
        raise ValueError(
            f"the pack() stages pad {'.'.join(path)!r} with different values, so none can mask "
            "its first labels. Give them the same pad="
        )
    return next((value for value in named if value is not None), None)


def _pad_at(path: tuple[str, ...], pad: Any) -> Any:
    for key in path:
        pad = pad.get(key) if isinstance(pad, Mapping) else None
    return pad


def masked(row: Any, path: tuple[str, ...], pad: Any, starts: Array, padding: Array) -> Any:
    """A copy, since the row may be kept for later epochs."""
    *parents, key = path
    owners = [row]
    for parent in parents:
        owners.append(get_field(owners[-1], parent))
    value, name = get_field(owners[-1], key), ".".join(path)
    labels = value.clone() if hasattr(value, "clone") else np.array(value)
    if labels.shape[:1] != starts.shape:
        raise ValueError(f"{name!r} has shape {tuple(labels.shape)} for {len(starts)} tokens")
    if not len(starts):
        return row
    fill = _usual_fill(key, name, labels.dtype) if pad is None else Fill(pad, named=True)
    ignore = checked_fill(fill, labels.dtype, repr(name), True)
    if padding[-1] and labels.ndim == 1 and 0 > (found := labels[-1].item()) != ignore:
        raise ValueError(
            f"{name!r} is padded with {found}, but its first labels would become {ignore}. Say "
            f"which value the loss ignores, as in collate(pad={{{key!r}: {found}}})"
        )
    labels[starts | padding] = ignore
    for owner, field in zip(reversed(owners), reversed(path), strict=True):
        labels = with_field(owner, field, labels)
    return labels


def _usual_fill(key: str, name: str, dtype: Any) -> Fill:
    usual = IGNORED_LABEL if _TARGETS.fullmatch(key) else usual_pad(key)
    if usual is None and "int" in str(dtype):
        raise ValueError(
            f"{name!r} may hold labels, which take -100, or weights, which take 0. Say which value "
            f"the loss ignores in a dict of pads, as in pad={{{key!r}: -100}}"
        )
    return Fill(usual or 0, usual=True)
