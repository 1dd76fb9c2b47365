"""Collates rows so that a model keeps their sequences apart, in its attention and in its loss."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array, Stack
from asyncpipe.engine.fields import CU_SEQLENS, MAX_SEQLEN, get_field
from asyncpipe.ops.batch.aligned import AlignedCollator
from asyncpipe.ops.batch.collator import is_paddable, require_alike, sample_name
from asyncpipe.ops.batch.first_labels import (
    first_tokens,
    label_fields,
    mask_value,
    masked,
    named_pad,
    path_to,
)
from asyncpipe.ops.batch.padding import ATTENTION, Fill


@dataclass(frozen=True)
class VarlenCollator(AlignedCollator):
    cu_seqlens: bool = True
    labels: tuple[str, ...] | None = None  # The fields to mask. None finds them by their names.
    packs_pads: tuple[Any, ...] = ()  # The `pad` of each `pack` that the rows may come from.
    # For the batch in hand: the value that masks each field, by path. It pads that field too.
    ignored: dict[str, Fill] = field(default_factory=dict, compare=False, repr=False)

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            return super().__call__(batch)  # It says what is wrong.
        starts, padding, is_packed = self._boundaries(batch)
        if is_packed:
            batch = _without_mask(batch, padding)
        ignored = {}
        for name in label_fields(batch, starts) if self.labels is None else self.labels:
            path = path_to(batch[0], name)
            fill = mask_value(batch, path, named_pad(path, self.pad, self.packs_pads))
            places = first_tokens(batch, path) if starts is None else (starts, padding)
            rows = zip(batch, *places, strict=True)
            batch = [masked(row, path, fill, *own) for row, *own in rows]
            ignored["sample" + "".join(f"[{key!r}]" for key in path)] = fill
        collated = AlignedCollator.__call__(replace(self, ignored=ignored), batch)
        if self.cu_seqlens:
            # Padding is a sequence too: kernels leave uncovered tokens' outputs uninitialized.
            edges = np.append(np.flatnonzero(starts), starts.size)
            stack = Stack(edges, np.dtype(np.int32), "" if self.to == "torch" else None)
            collated[CU_SEQLENS] = stack if self.deferred else stack.build()
            collated[MAX_SEQLEN] = int(np.diff(edges).max())
        return collated

    def _collate(self, batch: Sequence[Any], path: str, pad: Fill | None) -> Any:
        # As `default_collate` transposes lists, the tokens would no longer match masked labels.
        if type(batch[0]) is list and is_paddable(batch, Fill(0)) and not is_paddable(batch, pad):
            batch = [row if row is None else np.asarray(row) for row in batch]
        return super()._collate(batch, path, pad)

    def _padded(self, batch: Sequence[Any], path: str, fill: Fill) -> Any:
        return super()._padded(batch, path, self.ignored.get(path, fill))

    def _boundaries(self, batch: Sequence[Any]) -> tuple[Any, Any, bool]:
        """Where each row's sequences start and its padding is, and whether the rows are packed.
        The first two are None for samples that have no field to say so."""
        first = batch[0]
        if not self.cu_seqlens and not isinstance(first, Mapping):
            raise TypeError(f"mask_first_labels takes dicts, not a {type(first).__name__}")
        if self.cu_seqlens or "segment_ids" in first:
            segments = _segments(batch)
            starts = np.ones(segments.shape, bool)
            np.not_equal(segments[:, 1:], segments[:, :-1], out=starts[:, 1:])
            _require_boundaries(batch, segments, starts)
            return starts, segments <= 0, True
        if np.ndim(first.get("position_ids", 0)) == 1:
            rows = [np.asarray(get_field(row, "position_ids"), np.int64) for row in batch]
            restarts = [np.diff(row, prepend=row[:1]) != 1 for row in rows]
            padding = [np.logical_and.accumulate(row[::-1] == 0)[::-1] for row in rows]
            # Rows that `collate` pads may be single sequences, which need their mask.
            return restarts, padding, self.pad is None or any(row[1:].any() for row in restarts)
        if self.packs_pads:
            raise ValueError(
                "the rows of pack() have lost their segment_ids and position_ids, which show where "
                "their sequences begin. Keep one of them, and drop it after collate()"
            )
        return None, None, False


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
    Rows whose first token the user has cut off, to shift them, may count from 2 or be all padding.
    """
    real = segments > 0
    rows, places = np.nonzero(starts & real)
    counted = np.arange(len(rows)) - np.searchsorted(rows, rows) + 1 + (segments[rows, 0] == 2)
    wrong = np.zeros(len(batch), bool)
    wrong[rows[segments[rows, places] != counted]] = True
    positions = [np.asarray(row.get("position_ids", ())) for row in batch]
    if all(row.shape == segments.shape[1:] for row in positions):
        steps = np.diff(np.stack(positions, dtype=np.int64, casting="unsafe"))
        within = np.where(real[:, 1:], steps <= 0, steps != 0)
        wrong |= np.where(starts[:, 1:], steps == 1, within).any(axis=1)
    else:
        wrong |= ~real.any(axis=1)
    if wrong.any():
        where = sample_name(int(wrong.argmax()), len(batch))
        raise ValueError(
            f"the segment_ids and position_ids of the batch's {where} don't show where its "
            "sequences begin. If the samples bring their own, rename them before pack(), or leave "
            "them out of its fields="
        )


def _without_mask(batch: Sequence[Any], padding: Sequence[Array]) -> Sequence[Any]:
    """Given a mask of padding, transformers ignores `position_ids` and attends across sequences.

    A mask with an axis for queries too can keep them apart, so it stays.
    """
    if np.ndim(batch[0].get(ATTENTION, 0)) != 1:
        return batch
    for number, (row, unused) in enumerate(zip(batch, padding, strict=True)):
        mask = np.asarray(get_field(row, ATTENTION))
        if mask.shape != unused.shape or not ((mask == 1) | unused).all():
            raise ValueError(
                f"the attention_mask of the batch's {sample_name(number, len(batch))} says more "
                "than where the row's padding is, and a model that gets it would attend across "
                "sequences. Tokenize without padding, or drop or rename the field before pack()"
            )
    rows = [copy.copy(row) if isinstance(row, MutableMapping) else dict(row) for row in batch]
    for row in rows:
        del row[ATTENTION]
    return rows
