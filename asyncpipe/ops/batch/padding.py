"""What each field is padded with, in `collate` and `pack`."""

import math
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

IGNORED_LABEL = -100  # What torch's losses leave out.
ATTENTION = "attention_mask"

# By a name's last word, so that `label_mask` is a mask and `masked_lm_labels` are labels.
_LABELS = re.compile(r"(.*[\W_])?labels?(_ids)?", re.IGNORECASE)
_MASKS_AND_PLACES = re.compile(
    r"(.*[\W_])?(masks?|(attention_mask|(token_type|segment|position)_ids)(_.*)?)", re.IGNORECASE
)
_IMAGE_MASKS = re.compile(r"((seg\w*|semantic|instance|gt|target)_)?masks?", re.IGNORECASE)


class Fill(NamedTuple):
    value: Any
    named: bool = False  # Whether the user gave it for this very field.
    usual: bool = False  # Whether the field's name gave it.
    unused: Any = 0  # The user's one number, if no other field could be meant by it.
    doubtful: bool = False  # Whether 0 would be a class, were this the mask of an image.


@lru_cache(256)
def usual_pad(field: Any) -> int | None:
    """For a field in which a token's pad would mean something else."""
    if isinstance(field, str) and _LABELS.fullmatch(field):
        return IGNORED_LABEL
    return 0 if isinstance(field, str) and _MASKS_AND_PLACES.fullmatch(field) else None


def fill_for(fill: Fill | None, field: Any, alone: bool = False) -> Fill | None:
    """What one field gets of its parent's. A dict of pads leaves an empty one for the rest."""
    if fill is None:
        return None
    by_field = isinstance(fill.value, Mapping)
    if by_field and field in fill.value:
        return Fill(fill.value[field], named=True)
    unused = fill.value if alone and fill.named and not by_field and field != ATTENTION else 0
    if (usual := usual_pad(field)) is not None:
        overruled = not fill.usual and (by_field or fill.value != 0)
        doubtful = overruled and _IMAGE_MASKS.fullmatch(field) is not None
        return Fill(usual, usual=True, unused=unused, doubtful=doubtful)
    return Fill({}) if by_field else Fill(fill.value, usual=fill.usual, unused=unused)


def checked_fill(fill: Fill, dtype: Any, what: str, needed: bool) -> Any:
    """The value for a field of a NumPy or torch `dtype`. It is `needed` if there are gaps."""
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    is_label = fill.usual and fill.value == IGNORED_LABEL
    if name == "bool" and not (fill.named or is_label):
        if fill.unused in (0, 1):
            return False
        fill = Fill(fill.unused)
    value = fill.value
    if _holds(dtype, name, value) and not (needed and _rounds(dtype, value)):
        return value
    if not needed and (fill.usual or name == "bool"):
        return 0
    kind = "holds booleans" if name == "bool" else f"is {name}"
    pad = f"{value}, the pad for labels" if fill.usual else f"pad={value}"
    raise ValueError(
        f"{what} {kind}, which can't hold {pad}. Convert it to another type, or give pad= a dict "
        "of values by field"
    )


def _holds(dtype: Any, name: str, value: Any) -> bool:
    if name == "bool":
        return value in (0, 1)
    library = np if isinstance(dtype, np.dtype) else sys.modules["torch"]
    if name.startswith(("int", "uint")):
        limits = library.iinfo(dtype)
        return math.isfinite(value) and not value % 1 and limits.min <= int(value) <= limits.max
    return not math.isfinite(value) or abs(float(value)) <= float(library.finfo(dtype).max)


def _rounds(dtype: Any, value: Any) -> bool:
    """Whether an integer would turn into another, as a token's id does in `float16`."""
    if not isinstance(value, (int, np.integer)):
        return False
    make = np.array if isinstance(dtype, np.dtype) else sys.modules["torch"].tensor
    return bool(make(int(value), dtype=dtype).item() != int(value))
