"""Masks labels that a model would otherwise predict from another sequence, or from padding."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.fields import get_field, with_field
from asyncpipe.ops.batch.padding import (
    ATTENTION,
    IGNORED_LABEL,
    SHIFTED_BY_MODELS,
    TOKENS,
    Fill,
    checked_fill,
    usual_pad,
)

_TARGETS = re.compile(r"(.*[\W_])?targets?(_ids)?", re.IGNORECASE)
_NAME_LABELS = (
    "Name the fields of labels that the model shifts, as in mask_first_labels=['labels'], or pass "
    "mask_first_labels=False"
)


def label_fields(batch: Sequence[Any], starts: Sequence[Array] | None) -> list[str]:
    if starts is None:
        tokens = next((name for name in (TOKENS, *SHIFTED_BY_MODELS) if name in batch[0]), None)
        if tokens is None:
            raise ValueError(f"the samples have no {TOKENS!r} or 'labels'. {_NAME_LABELS}")
        starts = [get_field(row, tokens) for row in batch]
    lengths = list(map(len, starts))
    names = list(_named_as_labels(batch[lengths.index(max(lengths))], max(lengths)))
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


def first_tokens(batch: Sequence[Any], path: tuple[str, ...]) -> tuple[list[Array], list[Array]]:
    """Where these labels start in samples of one sequence each, and their padding, which is none.

    Each side of a preference pair has its own tokens, as `chosen_input_ids` for `chosen_labels`.
    """
    *parents, key = path
    starts = []
    for row in batch:
        owner = reduce(get_field, parents, row)
        tokens = max((name for name in owner if _goes_with(name, key)), key=len, default=TOKENS)
        holder = owner if tokens in owner else row
        length = len(holder[tokens] if tokens in holder else get_field(owner, key))
        # A tokenizer may have padded it on the left already.
        attended = np.asarray(holder.get(tokens.replace(TOKENS, ATTENTION), ()))
        first = np.argmax(attended != 0) if attended.ndim == 1 and attended.size else 0
        starts.append(np.arange(length) == first)
    return starts, [np.zeros_like(each) for each in starts]


def _goes_with(tokens: Any, labels: str) -> bool:
    prefix, found, suffix = str(tokens).partition(TOKENS)
    return bool(found) and labels.startswith(prefix) and labels.endswith(suffix)


def mask_value(batch: Sequence[Any], path: tuple[str, ...], named: Any) -> Fill:
    if named is not None:
        return Fill(named, named=True)
    key = path[-1]
    usual = IGNORED_LABEL if _TARGETS.fullmatch(key) else usual_pad(key)
    values = (reduce(get_field, path, row) for row in batch)
    arrays = (value if hasattr(value, "dtype") else np.asarray(value) for value in values)
    if usual is None and any("int" in str(each.dtype) for each in arrays):
        raise ValueError(
            f"{'.'.join(path)!r} may hold labels, which take -100, or weights, which take 0. Say "
            f"which value the loss ignores in a dict of pads, as in pad={{{key!r}: -100}}"
        )
    return Fill(usual or 0, usual=True)


def masked(row: Any, path: tuple[str, ...], fill: Fill, starts: Array, padding: Array) -> Any:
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
