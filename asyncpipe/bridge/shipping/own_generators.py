"""Keeps the copies of a random generator that a job holds from drawing the same numbers.

Only a generator that is drawn from for sample after sample is touched. One that is used once or
twice may be building a table, which every copy must draw alike.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from asyncpipe.bridge.transport.generators import copy_state, digest_of_state, reseed
from asyncpipe.bridge.transport.serialization import load_with_generators
from asyncpipe.engine.items import Origin, T
from asyncpipe.engine.randomness import PassKey, derive, sample_seed

_SAMPLES = 3  # That a generator must have been used for.
# To read a state takes 10 to 30 µs. So about this many are read for each sample, at most, and idle
# generators are read once in so many looks.
_MOST, _EVERY = 16, 64


@dataclass(eq=False)
class _Copy:
    generator: Any
    first: int  # The digest of its state when it was loaded.
    latest: int
    samples: int = 0


class _Held:
    """The generators of one job or variable."""

    def __init__(self, generators: list[Any]) -> None:
        self.copies = [_Copy(each, *[digest_of_state(each)] * 2) for each in generators]
        self.salt: int | None = None
        self._stride = 1 + (len(generators) - 1) // _MOST
        self._idle = 0

    def look(self, samples: int) -> None:
        """Call it between samples, with the number made since the last call."""
        self._idle += 1
        looks, early = divmod(self._idle, self._stride)
        if not early and (looks <= _EVERY or not looks % _EVERY):
            self._count(samples)

    def _count(self, samples: int) -> None:
        for copy in self.copies:
            if copy.samples < _SAMPLES and (now := digest_of_state(copy.generator)) != copy.latest:
                copy.latest, copy.samples, self._idle = now, copy.samples + samples, 0
                if copy.samples >= _SAMPLES and _with_others and self.salt is not None:
                    # One salt for all, so that generators with one seed stay in step.
                    reseed(copy.generator, derive(self.salt, copy.first))

    def take_over(self, old: "_Held") -> bool:
        """Goes on from where the old copies were. False if one that was used starts again."""
        old._count(1)
        unmatched, goes_on = defaultdict[int, deque[_Copy]](deque), True
        for copy in old.copies:
            unmatched[copy.first].append(copy)
        for copy in self.copies:
            if unmatched[copy.first]:
                before = unmatched[copy.first].popleft()
                if before.samples >= _SAMPLES:
                    copy_state(before.generator, copy.generator)
                    copy.samples = before.samples
                else:
                    goes_on &= not before.samples
        return goes_on


_held: dict[Hashable, _Held] = {}
_sample: tuple[PassKey, Origin] | None = None  # The latest. None unless this is a worker.
_with_others = False  # Whether its stage has other workers.
has_restarted = False  # Whether a new copy repeats what the one before it has drawn.


def load_watched(owner: Hashable, body: bytes) -> Any:
    value, generators = load_with_generators(body)
    watch(owner, generators)
    return value


def watch(owner: Hashable, generators: list[Any]) -> None:
    """They have just been loaded, in place of any that this owner had."""
    global has_restarted
    old = _held.pop(owner, None)
    if generators:
        new = _held[owner] = _Held(generators)
        has_restarted |= old is not None and not new.take_over(old)


def before_task(with_others: bool) -> None:
    global _with_others
    _with_others = with_others


def before_call(key: PassKey, stage: int, origin: Origin) -> None:
    global _sample
    if _held and _sample != (key, origin):  # Fused stages make several calls for one sample.
        _sample = key, origin
        for held in _held.values():
            if held.salt is None:  # No other worker, epoch or rank begins with this sample.
                held.salt = sample_seed(key, stage, origin)
            held.look(1)


def counted(samples: Iterable[T]) -> Iterable[T]:
    """For one call that gives many samples, as `flat_map`'s does."""
    if _sample is None:
        return samples
    if isinstance(samples, list | tuple):
        _look(len(samples))
        return samples
    return _looking(samples)


def _looking(samples: Iterable[T]) -> Iterator[T]:
    for each in samples:
        _look(1)
        yield each


def _look(samples: int) -> None:
    for held in _held.values():
        held.look(samples)
