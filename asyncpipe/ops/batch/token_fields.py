"""Which fields of a sample `pack` takes: those with a number, or a row of them, for each token."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, TypeAlias

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.engine.context import Memo
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.log import logger
from asyncpipe.ops.batch.padding import IGNORED_LABEL, TOKENS, usual_pad

MADE = ("position_ids", "segment_ids")  # `pack` makes these, unless the samples have them.

Path: TypeAlias = tuple[Any, ...]  # The keys that lead to a field, through nested dicts.
# For each sequence in a sample but the tokens: its path, and its length or None if it is per token.
Layout: TypeAlias = tuple[tuple[Path, int | None], ...]

_VARIES = -1  # In a layout: a field whose length is neither fixed nor that of the tokens.
_USUAL = (np.ndarray, list)  # Testing for these first saves the slow tests for abstract classes.
_NAME_THEM = "Name the fields to pack with fields="


def token_field(fields: tuple[str, ...] | None) -> str:
    if fields is None or TOKENS in fields:
        return TOKENS
    return next((field for field in fields if usual_pad(field) is None), fields[0])


def named_fields(sample: Any, fields: tuple[str, ...]) -> dict[Path, Array]:
    bare = fields == (TOKENS,) and not isinstance(sample, Mapping)
    arrays = {
        (name,): _numbers(_bare(sample) if bare else get_field(sample, name)) for name in fields
    }
    if len(set(lengths := list(map(len, arrays.values())))) > 1:
        raise ValueError(f"the fields {list(fields)} have the lengths {lengths}")
    return arrays


class TokenFields:
    """Finds the per-token fields in the first sample, and requires later samples to have the same,
    so that all rows have the same fields."""

    def __init__(self, layout: Layout | None, stage: str, memo: Memo) -> None:
        self.layout = layout
        self._lengths = dict(layout or ())
        self._settled = layout is not None
        self._stage, self._memo = stage, memo

    def of(self, sample: Any) -> dict[Path, Array]:
        is_dict = isinstance(sample, Mapping)
        tokens = _numbers(get_field(sample, TOKENS) if is_dict else _bare(sample))
        arrays: dict[Path, Array] = {(TOKENS,): tokens}
        count = len(tokens)
        if not count:
            return arrays
        lengths = self._add_others(sample, count, arrays) if is_dict else {}
        for path, length in lengths.items():
            if path not in self._lengths:
                if not (self._settled and path in arrays):
                    self._note(path, None if path in arrays else length)
            elif path not in arrays and self._lengths[path] not in (None, length, _VARIES):
                self._note(path, _VARIES)
        self._settled = True
        for path, usual in self._lengths.items():
            if usual is None and path not in arrays:
                has = f"{lengths[path]} values" if path in lengths else "no numbers"
                raise ValueError(
                    f"{name_of(path)} has {has} for these {count} tokens, but had one for each "
                    f"token in earlier samples. {_NAME_THEM}"
                )
        for path in list(arrays)[1:]:
            if (usual := self._lengths.get(path, 0)) in (count, _VARIES):
                del arrays[path]  # Its length is that of these tokens by chance.
            elif usual is not None:
                raise ValueError(
                    f"{name_of(path)} has a value for each of these {count} tokens, but not in "
                    f"earlier samples. {_NAME_THEM}"
                )
        return arrays

    def _note(self, path: Path, length: int | None) -> None:
        self._lengths[path] = length
        self.layout = tuple(self._lengths.items())

    def _add_others(
        self, sample: Mapping[Any, Any], count: int, arrays: dict[Path, Array]
    ) -> dict[Path, int]:
        """Adds each field of `count` values to `arrays`. Returns the length of every sequence."""
        lengths = {}
        for path, value in _leaves(sample, ()):
            if path == (TOKENS,):
                continue
            usual = usual_pad(path[-1])
            if not _is_sequence(value):
                if value is not None and path[0] in MADE:
                    raise ValueError(f"{name_of(path)} is not per token. {_NAME_THEM}")
                if value is not None and usual == IGNORED_LABEL:
                    self._leave_out(path, "is one value for a whole sequence")
                continue
            lengths[path] = len(value)
            if usual is not None and len(value) != count:
                raise ValueError(
                    f"{name_of(path)} has {len(value)} values for {count} tokens. {_NAME_THEM}"
                )
            if len(value) == count:
                try:
                    arrays[path] = _numbers(value)
                except (TypeError, ValueError) as error:
                    if usual is not None or hasattr(value, "detach"):
                        raise TypeError(f"{name_of(path)}: {error}. {_NAME_THEM}") from None
                    self._leave_out(path, "holds other things than numbers")
        return lengths

    def _leave_out(self, path: Path, reason: str) -> None:
        if self._memo.first_time(f"{self._stage} leaves out {path}"):
            logger.warning(
                "Stage '%s' leaves out %s, which %s. %s, and this is not logged.",
                *(self._stage, name_of(path), reason, _NAME_THEM),
            )


def name_of(path: Path) -> str:
    return repr(".".join(map(str, path)))


def _leaves(sample: Mapping[Any, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for key, value in sample.items():
        if type(value) not in _USUAL and isinstance(value, Mapping):
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _bare(sample: Any) -> Any:
    """Refuses a tuple such as `(tokens, labels)`, which NumPy would take for two wide tokens."""
    if isinstance(sample, tuple) and sample and _is_sequence(sample[0]):
        raise TypeError(
            f"pack() takes a sequence, or a dict with {TOKENS!r}, not a tuple of fields"
        )
    return sample


def _is_sequence(value: Any) -> bool:
    if type(value) in _USUAL:
        return getattr(value, "ndim", 1) > 0
    is_text = isinstance(value, (str, bytes, bytearray))
    return isinstance(value, Sized) and not is_text and getattr(value, "ndim", 1) > 0


def _numbers(value: Any) -> Array:
    array = np.asarray(value)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise TypeError(f"pack() takes sequences of numbers, not {value!r:.60}")
    return array
