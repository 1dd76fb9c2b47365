"""Pads sequences on the left, or to a multiple. Fields of a fixed size stay as they are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.ops.batch.collator import Collator
from asyncpipe.ops.batch.padding import ATTENTION, IGNORED_LABEL, TOKENS, Fill, usual_pad


class _Column(NamedTuple):
    """One padded field of a batch."""

    path: str
    fill: Fill
    values: Sequence[Any]
    shapes: list[tuple[int, ...]]

    def is_called(self, name: str) -> bool:
        return self.path.endswith((f"[{name!r}]", f".{name}"))

    @property
    def is_labels(self) -> bool:
        return usual_pad(re.sub(r"\W+$", "", self.path)) == IGNORED_LABEL

    def sizes(self, axis: int = 0) -> list[int]:
        return [shape[axis] if axis < len(shape) else 0 for shape in self.shapes]

    def varies(self, axis: int = 0) -> bool:
        return len(set(self.sizes(axis))) > 1

    @property
    def axes(self) -> int:
        return max(map(len, self.shapes))

    @property
    def is_square_mask(self) -> bool:
        return self.axes == 2 and self.is_called(ATTENTION) and self.sizes() == self.sizes(1)

    @property
    def is_by_class(self) -> bool:
        """Whether it has labels like `[0.0, 1.0, 0.0]`, whose losses ignore no value."""
        if not (self.fill.usual and self.fill.value == IGNORED_LABEL and self.axes == 1):
            return False
        numbers = (n for v in self.values for n in (v.tolist() if hasattr(v, "tolist") else v))
        return all(isinstance(n, (float, np.floating)) and 0 <= n <= 1 for n in numbers)


@dataclass(frozen=True)
class _Survey(Collator):
    """Finds the fields that would be padded, and copies none."""

    columns: list[_Column] = field(default_factory=list)

    def _padded(self, batch: Sequence[Any], path: str, fill: Fill) -> Any:
        self.columns.append(_Column(path, fill, batch, list(map(_shape_of, batch))))

    def _stack(self, batch: Sequence[Any], path: str) -> Any:
        return None


@dataclass(frozen=True)
class AlignedCollator(Collator):
    left: bool = False
    multiple: int = 1
    checks_labels: bool = True  # False once the user has said whether the model shifts them.
    # For the batch in hand: how many of the first axes to align, by path.
    aligned: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    def __call__(self, batch: Any) -> Any:
        if not self.left and self.multiple == 1:
            return super().__call__(batch)
        survey = _Survey(self.to, pad=self.pad)
        survey(batch)
        aligned = {each.path: self._axes_to_align(each, survey.columns) for each in survey.columns}
        if self.left and self.checks_labels:
            self._refuse_labels_after_padding([c for c in survey.columns if aligned[c.path]])
        return Collator.__call__(replace(self, aligned=aligned), batch)

    def _layout(self, rows: list[Any], path: str, fill: Fill) -> tuple[tuple[int, ...], int]:
        shape, _ = super()._layout(rows, path, fill)
        axes = self.aligned.get(path, 0)
        return (*map(self._rounded, shape[:axes]), *shape[axes:]), axes * self.left

    def _rounded(self, size: int) -> int:
        return size + -size % self.multiple

    def _axes_to_align(self, column: _Column, columns: list[_Column]) -> int:
        if column.axes > 2 and self.multiple > 1 and not column.fill.named:
            raise ValueError(
                f"{column.path} may be an image, and pad_to_multiple_of would add to its first "
                "axis. Give pad= a dict that names the fields to pad"
            )
        axes = 2 if column.is_square_mask else 1
        if column.varies():
            return axes
        # One batch can't show that a size is fixed, so the field is compared with known sequences.
        known = [each for each in columns if each.fill.named or each.is_called(TOKENS)]
        is_known = any(each is column for each in known)
        if column.axes == 2 and not column.is_square_mask:
            self._require_sequence_first(column, known, is_known)
        if is_known:
            return axes
        if column.is_by_class:
            return 0
        if known:
            return axes * any(each.sizes() == column.sizes() for each in known)
        size, others = column.sizes()[0], (each for each in columns if not each.is_by_class)
        if size % self.multiple and any(each.sizes() != column.sizes() for each in others):
            raise ValueError(
                f"{column.path} may have the fixed size {size}, and pad_to_multiple_of would add "
                "to it. Give pad= a dict that names the fields to pad"
            )
        return axes

    def _require_sequence_first(
        self, column: _Column, known: list[_Column], is_known: bool
    ) -> None:
        """For a field of two axes, the first of which has the same size in all samples."""
        lengths = [each.sizes() for each in known if each.axes == 1]
        if column.sizes() in lengths:
            return
        if lengths and not is_known:
            is_second = column.sizes(1) in lengths and (
                column.varies(1) or column.sizes()[0] == 1 or column.fill.usual
            )
        else:
            is_anonymous = not known or column.path == "sample"
            is_one_row = column.sizes()[0] == 1 and (is_anonymous or column.is_called(TOKENS))
            is_second = column.varies(1) or is_one_row
        if is_second:
            raise ValueError(
                f"{column.path} has shape {column.shapes[0]}, and its sequence seems to run along "
                "the second axis, but pad_side and pad_to_multiple_of apply to the first. Take [0] "
                'of a (1, n) tensor, leave out a tokenizer\'s return_tensors="pt", or transpose it'
            )

    def _refuse_labels_after_padding(self, columns: list[_Column]) -> None:
        for labels in (each for each in columns if each.is_labels):
            sizes = labels.sizes()
            if labels.axes > 1 or not any(c is not labels and c.sizes() == sizes for c in columns):
                continue
            width, ignored = self._rounded(max(sizes)), (IGNORED_LABEL, labels.fill.value)
            if any(0 < len(row) < width and row[0] not in ignored for row in labels.values):
                raise ValueError(
                    f"{labels.path} would have its first label straight after padding, from which "
                    "a causal model would learn to predict it. If the model shifts the labels, "
                    "pass mask_first_labels=True, or a list of their fields. If not, as in token "
                    "classification, pass False"
                )


def _shape_of(value: Any) -> tuple[int, ...]:
    """Of nested lists, by their first members. Converting them would cost as much as collating."""
    if isinstance(value, (list, tuple)):
        return (len(value), *_shape_of(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))
