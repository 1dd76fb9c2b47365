"""Parts the copies of a random generator that a job holds, which would all draw the same numbers.

A copy is left alone until a call has drawn from it. That call may be building a table that all
workers must agree on, and then it has the numbers that the user's seed gives.
"""

import pickle
from collections import Counter
from collections.abc import Hashable
from typing import Any

from asyncpipe.bridge.transport.generators import library_of
from asyncpipe.bridge.transport.serialization import load_with_generators
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey, derive, sample_seed

_MOST = 64  # A job with more has one for each item, and their copies don't repeat each other.
_EVERY = 64  # After so many calls it looks only once in so many, since a look takes 10 to 30 µs.


class _Held:
    """A job's or a variable's generators that are not reseeded yet, with their first states."""

    def __init__(self, generators: list[Any]) -> None:
        self.waiting = [(each, _state_of(each)) for each in generators]
        self._calls: Counter[int] = Counter()  # By stage, since many may share the worker.
        self._salt: int | None = None

    def before_call(self, key: PassKey, stage: int, origin: Origin) -> None:
        self._calls[stage] = calls = self._calls[stage] + 1
        if self._salt is None:  # No other worker, epoch or rank begins with this sample.
            self._salt = sample_seed(key, stage, origin)
        elif calls <= _EVERY or not calls % _EVERY:
            for pair in self.used():
                # One salt for all, so that generators with one seed stay in step.
                _seed(pair[0], derive(self._salt, pair[1]))
                self.waiting.remove(pair)

    def used(self) -> list[tuple[Any, int]]:
        return [(each, first) for each, first in self.waiting if _state_of(each) != first]


_held: dict[Hashable, _Held] = {}
restarted: set[Hashable] = set()  # Owners whose new copy repeats what the old one has drawn.


def load_watched(owner: Hashable, body: bytes) -> Any:
    value, generators = load_with_generators(body)
    watch(owner, generators)
    return value


def watch(owner: Hashable, generators: list[Any]) -> None:
    """They have just been loaded, in place of any that this owner had."""
    old = _held.pop(owner, None)
    if 0 < len(generators) <= _MOST:
        new = _held[owner] = _Held(generators)
        if old and {first for _, first in old.used()} & {first for _, first in new.waiting}:
            restarted.add(owner)


def before_call(key: PassKey, stage: int, origin: Origin) -> None:
    for held in _held.values():
        if held.waiting:
            held.before_call(key, stage, origin)


def _state_of(generator: Any) -> int:
    library = library_of(type(generator))
    if library == "torch":
        state = generator.get_state().numpy().tobytes()
    else:
        state = generator.getstate() if library == "random" else _bits_of(generator).state
    return int.from_bytes(blake2(pickle.dumps(state, 5), size=16).digest())


def _seed(generator: Any, seed: int) -> None:
    library = library_of(type(generator))
    if library == "random":
        generator.seed(seed)
    elif library == "torch":
        generator.manual_seed(seed % 2**63)
    else:
        bits = _bits_of(generator)
        bits.state = type(bits)(seed).state


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator
