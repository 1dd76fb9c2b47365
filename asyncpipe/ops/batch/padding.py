"""What each field is padded with, in `collate` and `pack`."""

import math
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

IGNORED_LABEL = -100  # The default `ignore_index` of torch's losses.
TOKENS = "input_ids"
ATTENTION = "attention_mask"
# Another name may be of labels that are shifted already, or that no model shifts, as `ner_labels`.
SHIFTED_BY_MODELS = ("labels", "label", "label_ids")

# A name's last word decides, so that `label_mask` is a mask and `masked_lm_labels` are labels.
_LABELS = re.compile(r"(.*[\W_])?labels?(_ids)?", re.IGNORECASE)
_MASKS_AND_PLACES = re.compile(
    r"(.*[\W_])?(masks?|(attention_mask|(token_type|segment|position)_ids)(_.*)?)", re.IGNORECASE
)
_IMAGE_MASKS = re.compile(r"((seg\w*|semantic|instance|gt|target)_)?masks?", re.IGNORECASE)


class Fill(NamedTuple):
    value: Any
    named: bool = False  # Whether the user gave the value for this field in particular.
    usual: bool = False  # Whether the value is the convention for a field of this name.
    unused: Any = 0  # The user's pad, where the convention overrode it for a sample's only field.
    doubtful: bool = False  # Whether this may be a segmentation mask, in which 0 is a class.
    is_token: bool = False  # Whether the value is the id of another field's pad token.


@lru_cache(256)
def usual_pad(field: Any) -> int | None:
    """The conventional pad for labels, masks and positions, where a pad token would be wrong."""
    if isinstance(field, str) and _LABELS.fullmatch(field):
        return IGNORED_LABEL
    return 0 if isinstance(field, str) and _MASKS_AND_PLACES.fullmatch(field) else None


def fill_for(fill: Fill | None, field: Any, alone: bool = False) -> Fill | None:
    """A field's pad, given its parent's. One that a dict of pads omits gets `{}`: no padding."""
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
    if by_field:
        return Fill({})
    is_token = fill.is_token and TOKENS not in str(field)
    return Fill(fill.value, usual=fill.usual, unused=unused, is_token=is_token)


def fill_within(fill: Fill | None, sample: Mapping[Any, Any]) -> Fill | None:
    """Beside tokens, a positive integer is their pad, and would be a wrong weight or reward."""
    if fill is None or not isinstance(fill.value, (int, np.integer)) or fill.value <= 0:
        return fill
    return fill._replace(is_token=fill.is_token or any(TOKENS in str(key) for key in sample))


def checked_fill(fill: Fill, dtype: Any, what: str, needed: bool) -> Any:
    """The pad's value, checked to fit a NumPy or torch `dtype`. `needed` says if there are gaps."""
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    is_label = fill.usual and fill.value == IGNORED_LABEL
    if name == "bool" and not (fill.named or is_label):
        if fill.unused in (0, 1):
            return False
        fill = Fill(fill.unused)
    value = 0 if fill.is_token and "float" in name else fill.value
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
