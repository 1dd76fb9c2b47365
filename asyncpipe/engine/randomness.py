"""Keyed randomness. Saved states depend on these exact values, so they must never change."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.items import Origin, identity
from asyncpipe.errors import Error

PassKey: TypeAlias = tuple[int, ...]  # The seed, the epoch and any laps.
Positions: TypeAlias = np.ndarray[Any, Any]  # Of uint64, whose arithmetic wraps round.
Word = TypeVar("Word", int, Positions)

_MASK = 2**64 - 1
_SORTED_UP_TO = 4096
_FEISTEL_ROUNDS = 6
_TABULATED_FROM = 4096

# The call of a user's function that is running: [pass key, stage number, origin, generator].
# The generator is None until `rng()` asks for it, since building one is slow.
current_call: ContextVar[list[Any]] = ContextVar("asyncpipe_call")


def rng() -> np.random.Generator:
    """A NumPy generator for the current sample and stage, the same on every executor."""
    call = current_call.get(None)
    if call is None:
        raise Error(
            "ap.rng() works only inside a function that a pipeline is calling on a sample. "
            "To try the function by itself, run list(ap.source([sample]).map(function))."
        )
    if call[2] is None:
        raise Error(
            "ap.rng() is for one sample, and with batch_size= the function is given several. Draw "
            "what it needs in a map() before it."
        )
    if call[3] is None:
        call[3] = np.random.Generator(np.random.PCG64(sample_seed(call[0], call[1], call[2])))
    generator: np.random.Generator = call[3]
    return generator


def derive(*numbers: int) -> int:
    """128 bits that depend on every one of `numbers`."""
    return int.from_bytes(blake2(repr(numbers).encode(), size=16).digest())


def sample_seed(key: PassKey, stage: int, origin: Origin) -> int:
    return derive(*key, stage, *identity(origin))


def hash64(key: int, position: Word) -> Word:
    """SplitMix64's output at `position` of the stream `key`, for one number or an array."""
    x = (position * 0x9E3779B97F4A7C15 + (key & _MASK)) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    mixed: Word = x ^ (x >> 31)
    return mixed


class Permutation:
    """A keyed permutation of `range(size)`, in memory that does not grow with the size."""

    def __init__(self, key: int, size: int) -> None:
        self._size = size
        self._round_keys = [derive(key, number) for number in range(_FEISTEL_ROUNDS)]
        # A Feistel network on a few bits is visibly uneven, so short ranges are sorted by hash.
        self._table: Positions | None = None
        self._round_tables: list[Positions] = []
        if size <= _SORTED_UP_TO:
            hashes = hash64(key, np.arange(size, dtype=np.uint64))
            self._table = np.argsort(hashes).astype(np.uint64)

    def __call__(self, positions: Positions) -> Positions:
        if self._table is not None:
            return self._table[positions]
        return self._walk(self._encrypt, positions)

    def inverse(self, values: Positions) -> Positions:
        if self._table is not None:
            return np.argsort(self._table).astype(np.uint64)[values]
        return self._walk(self._decrypt, values)

    def _walk(self, step: Callable[[Positions], Positions], values: Positions) -> Positions:
        result = step(values)
        outside = np.flatnonzero(result >= self._size)
        while len(outside):  # Cycle walking.
            result[outside] = again = step(result[outside])
            outside = outside[again >= self._size]
        return result

    def _decrypt(self, values: Positions) -> Positions:
        bits = (self._size - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for key in reversed(self._round_keys):
            high, low = low ^ (hash64(key, high) & ((1 << low_bits) - 1)), high
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low

    def _encrypt(self, values: Positions) -> Positions:
        bits = (self._size - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        if not self._round_tables and len(values) >= max(_TABULATED_FROM, 1 << low_bits):
            # A round hashes half of the bits, so for this many values a table is cheaper.
            halves = np.arange(1 << low_bits, dtype=np.uint64)
            masks = [(1 << high_bits) - 1, (1 << low_bits) - 1] * (_FEISTEL_ROUNDS // 2)
            pairs = zip(self._round_keys, masks, strict=True)
            self._round_tables = [hash64(key, halves) & mask for key, mask in pairs]
        for number, key in enumerate(self._round_keys):
            if self._round_tables:
                mixed = self._round_tables[number].take(low.view(np.int64))
            else:
                mixed = hash64(key, low) & ((1 << high_bits) - 1)
            high, low = low, high ^ mixed
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low
