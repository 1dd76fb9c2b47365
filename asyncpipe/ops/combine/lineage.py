"""Which stages of a combined pipeline's inputs read the same data, or give the same order."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

from asyncpipe.engine.stage import Stage
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.seeded import Seeded


def is_shuffle(stage: Stage[Any]) -> TypeGuard[Seeded[Any]]:
    """A `DistributedSampler` does not count, since it has a seed of its own."""
    return isinstance(stage, Seeded) and stage.traits.shuffles and not stage.traits.divides


class Salts:
    """Chooses each shuffle's `salt`. Among shuffles with the same stage number, those of the same
    sources get the same salt, and so the same order. The first gets 0."""

    def __init__(self, stages: Iterable[Stage[Any]]) -> None:
        self._given: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)
        for stage in stages:
            if is_shuffle(stage):
                self.of(stage)

    def of(self, shuffle: Seeded[Any]) -> int:
        if shuffle.seed is not None:
            return 0
        keys: list[Hashable] = [tuple(s.token for s in shuffle.chain() if not s.inputs)]
        if isinstance(shuffle, Sampled):  # One sampler gives one order, whatever it is used on.
            keys.insert(0, id(shuffle.sampler))
        given = self._given[shuffle.number]
        salt = next((given[key] for key in keys if key in given), len(given))
        for key in keys:
            given.setdefault(key, salt)
        return salt


def order_of(shuffle: Seeded[Any]) -> Hashable:
    """A key that is equal for two shuffles of one pipeline if they give the same order."""
    place = () if shuffle.seed is not None else (shuffle.number, shuffle.salt)
    return shuffle.signature, *place


def orders(last: Stage[Any]) -> dict[Hashable, Seeded[Any]]:
    """The shuffles up to this stage, by their `order_of`."""
    return {order_of(stage): stage for stage in last.chain() if is_shuffle(stage)}
