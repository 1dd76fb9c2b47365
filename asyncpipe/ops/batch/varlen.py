"""Collates packed rows for variable-length attention, which takes the batch as one flat row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array, Stack
from asyncpipe.engine.fields import CU_SEQLENS, MAX_SEQLEN, get_field, with_field
from asyncpipe.ops.batch.collator import Collator, require_alike, sample_name
from asyncpipe.ops.batch.padding import IGNORED_LABEL, Fill, checked_fill, usual_pad

# Another name may be of labels that are shifted already, or that no model shifts, as `ner_labels`.
_SHIFTED_BY_MODELS = ("labels", "label", "label_ids")
_NAME_LABELS = (
    "Name the fields of labels that the model shifts, as in mask_first_labels=['labels'], or pass "
    "mask_first_labels=False"
)


@dataclass(frozen=True)
class VarlenCollator(Collator):
    labels: tuple[str, ...] | None = None  # The fields to mask. None finds them by their names.

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            return super().__call__(batch)  # It says what is wrong.
        segments = _segments(batch)
        starts = np.ones(segments.shape, bool)
        np.not_equal(segments[:, 1:], segments[:, :-1], out=starts[:, 1:])
        _require_boundaries(batch, segments, starts)
        ignored = starts | (segments <= 0)
        for name in (
            _label_fields(batch[0], segments.shape[1]) if self.labels is None else self.labels
        ):
            batch = [_masked(row, name, at) for row, at in zip(batch, ignored, strict=True)]
        # Padding counts as a sequence: kernels leave the outputs of uncovered tokens uninitialized.
        edges = np.append(np.flatnonzero(starts), starts.size)
        stack = Stack(edges, np.dtype(np.int32), "" if self.to == "torch" else None)
        collated = super().__call__(batch)
        collated[CU_SEQLENS] = stack if self.deferred else stack.build()
        collated[MAX_SEQLEN] = int(np.diff(edges).max())
        return collated


def _segments(batch: Sequence[Any]) -> Array:
    for row in batch:
        if not isinstance(row, Mapping) or "segment_ids" not in row:
            raise TypeError(
                "cu_seqlens is made from the segment_ids of rows; put pack() before batch()"
            )
        for name in (CU_SEQLENS, MAX_SEQLEN):
            if name in row:
                raise ValueError(f"the rows have a field {name!r} already")
    rows = [np.asarray(row["segment_ids"]) for row in batch]
    require_alike(rows, "sample['segment_ids']", "shape", lambda row: row.shape)
    if rows[0].ndim != 1 or not rows[0].size:
        raise ValueError(
            f"segment_ids must have one number for each token, not shape {rows[0].shape}"
        )
    return np.stack(rows)


def _require_boundaries(batch: Sequence[Any], segments: Array, starts: Array) -> None:
    """Refuses `segment_ids` that came with the samples, and so may hide where one of them ends.

    Those of `pack` count a row's sequences from 1, and change just where the positions start anew.
    """
    real = segments > 0
    rows, places = np.nonzero(starts & real)
    counted = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1
    wrong = np.count_nonzero(real, axis=1) == 0
    wrong[rows[segments[rows, places] != counted]] = True
    positions = [np.asarray(row.get("position_ids", ())) for row in batch]
    if all(row.shape == segments.shape[1:] for row in positions):
        steps = np.diff(np.stack(positions, dtype=np.int64, casting="unsafe"))
        within = np.where(real[:, 1:], steps <= 0, steps != 0)
        wrong |= np.where(starts[:, 1:], steps == 1, within).any(axis=1)
    if wrong.any():
        where = sample_name(int(wrong.argmax()), len(batch))
        raise ValueError(
            f"the segment_ids and position_ids of the batch's {where} don't show where its "
            "sequences begin, which cu_seqlens needs. If the samples bring their own, rename them "
            "before pack(), or leave them out of its fields="
        )


def _label_fields(row: Mapping[Any, Any], length: int) -> list[str]:
    names = list(_named_as_labels(row, length))
    if not names:
        raise ValueError(
            "the rows have no 'labels', so a model that is given input_ids as labels would predict "
            f"across sequences. Add them before pack(). Or else: {_NAME_LABELS}"
        )
    if others := [name for name in names if name not in _SHIFTED_BY_MODELS]:
        raise ValueError(f"{others[0]!r} may hold labels that are not shifted. {_NAME_LABELS}")
    return names


def _named_as_labels(row: Mapping[Any, Any], length: int) -> Iterator[str]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _named_as_labels(value, length))
        elif usual_pad(name) == IGNORED_LABEL and np.shape(value)[:1] == (length,):
            yield name


def _masked(row: Any, name: str, ignored: Array) -> Any:
    """A copy, since the row may be kept for later epochs. Dots in `name` lead into nested dicts."""
    if name not in row and "." in name:
        outer, inner = name.split(".", 1)
        return with_field(row, outer, _masked(get_field(row, outer), inner, ignored))
    value = get_field(row, name)
    labels = value.clone() if hasattr(value, "clone") else np.array(value)
    if labels.shape[:1] != ignored.shape:
        raise ValueError(f"{name!r} has shape {tuple(labels.shape)} for {len(ignored)} tokens")
    labels[ignored] = checked_fill(Fill(IGNORED_LABEL, usual=True), labels.dtype, repr(name), True)
    return with_field(row, name, labels)
