"""Which stages of a combined pipeline's inputs read the same data, or give the same order."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

from asyncpipe.engine.stage import Stage
from asyncpipe.engine.traits import Skips
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.seeded import Seeded


def may_skip(stage: Stage[Any]) -> bool:
    return stage.traits.skips is not Skips.NEVER


def is_shuffle(stage: Stage[Any]) -> TypeGuard[Seeded[Any]]:
    """A `DistributedSampler` is none here, since it has a seed of its own."""
    return isinstance(stage, Seeded) and stage.traits.shuffles and not stage.traits.divides


class Salts:
    """Numbers the different sources that are shuffled at each stage number, from 0."""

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
    """The same for two shuffles of one pipeline that move their items alike."""
    place = () if shuffle.seed is not None else (shuffle.number, shuffle.salt)
    return shuffle.signature, *place
