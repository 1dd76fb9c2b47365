"""Checks documents' tokens, chooses their dtype, and writes Megatron's pair in bounded memory."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.formats.tokens.megatron import DTYPES, HEADER, MAGIC

CODES = {dtype.name: code for code, dtype in DTYPES.items() if dtype.kind != "f"}
AUTOMATIC = tuple(map(np.dtype, ("<u2", "<i4", "<i8")))

_LONGEST_SEQUENCE = 2**31 - 1
_AT_ONCE = 1 << 18
_LIMITS = {DTYPES[code]: (np.iinfo(name).min, np.iinfo(name).max) for name, code in CODES.items()}


def as_tokens(value: Any) -> Array:
    """One dimension of integers."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, (str, bytes, bytearray)):
        raise TypeError(f"write_tokens() takes token ids, not {value!r:.40}. Tokenize it first")
    if isinstance(value, Sequence):
        kinds = set(map(type, value))
        if not kinds <= {int}:  # Some may be NumPy's or torch's, of any dimensions.
            value = [each.tolist() if hasattr(each, "tolist") else each for each in value]
            kinds = set(map(type, value))
        if any(issubclass(kind, Sequence) for kind in kinds - {str, bytes}):
            raise _nested()
        if bool in kinds:  # Among integers, NumPy would make them 0 and 1.
            raise TypeError("tokens are integers, not bool")
        if all(issubclass(kind, int) for kind in kinds):
            try:
                return np.array(value, np.int64)
            except OverflowError:
                raise ValueError(f"the token {max(value, key=abs)} does not fit in int64") from None
    tokens = np.asarray(value)
    if tokens.ndim > 1:
        raise _nested()
    if not tokens.ndim:
        raise TypeError(
            "write_tokens() takes a list, an array or a tensor of token ids for each document, or "
            f"a field= that holds one, not {value!r:.60}"
        )
    if tokens.dtype.kind not in "iu" and len(tokens):
        raise TypeError(f"tokens are integers, not {tokens.dtype.name}: {value!r:.60}")
    return tokens


def _nested() -> TypeError:
    return TypeError(
        "write_tokens() takes one document at a time, and this holds several sequences. Put "
        "unbatch() before it, or name the tokens with field="
    )


def narrowest(tokens: Array, choices: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """The first that holds them all."""
    low, high = (int(tokens.min()), int(tokens.max())) if len(tokens) else (0, 0)
    for dtype in choices:
        if _LIMITS[dtype][0] <= low and high <= _LIMITS[dtype][1]:
            return dtype
    token = high if high > _LIMITS[dtype][1] else low
    way_out = ". Give a wider dtype=, or none" * (dtype.itemsize < 8)
    raise ValueError(f"the token {token} does not fit in {dtype.name}{way_out}")


def write_as(dtype: np.dtype[Any], tokens: Array, file: IO[bytes]) -> None:
    for start in range(0, len(tokens), _AT_ONCE):
        file.write(tokens[start : start + _AT_ONCE].astype(dtype).data)


def chunks_of(file: IO[bytes], dtype: np.dtype[Any]) -> Iterator[Array]:
    file.seek(0)
    while data := file.read(_AT_ONCE * dtype.itemsize):
        yield np.frombuffer(data, dtype)


class IndexBuilder:
    """A document is one sequence, even if it is empty, or several if an int32 can't count it."""

    def __init__(self) -> None:
        self._lengths = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 - `close` closes it

    def add(self, length: int) -> None:
        self._lengths.write(struct.pack("<q", length))

    def close(self) -> None:
        self._lengths.close()

    def write(self, dtype: np.dtype[Any], file: IO[bytes]) -> None:
        documents = self._lengths.tell() // 8
        sequences = sum(len(lengths) for lengths, _ in self._sequences())
        file.write(HEADER.pack(MAGIC, 1, CODES[dtype.name], sequences, documents + 1))
        for lengths, _ in self._sequences():
            write_as(np.dtype("<i4"), lengths, file)
        int64, before = np.dtype("<i8"), 0
        for lengths, _ in self._sequences():
            write_as(int64, (before + np.cumsum(lengths) - lengths) * dtype.itemsize, file)
            before += int(lengths.sum())
        file.write(bytes(8))
        before = 0
        for lengths, ends in self._sequences():
            write_as(int64, before + ends, file)
            before += len(lengths)

    def _sequences(self) -> Iterator[tuple[Array, Array]]:
        """For some documents at a time: their sequences' lengths, and where each one's end."""
        for documents in chunks_of(self._lengths, np.dtype("<i8")):
            full = np.maximum(0, documents - 1) // _LONGEST_SEQUENCE
            ends = np.cumsum(full + 1)
            lengths = np.full(ends[-1], _LONGEST_SEQUENCE)
            lengths[ends - 1] = documents - full * _LONGEST_SEQUENCE
            yield lengths, ends
