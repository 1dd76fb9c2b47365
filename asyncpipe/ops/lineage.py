"""Which stages of a combined pipeline's inputs read the same data, or give the same order."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

from asyncpipe.engine.stage import Stage
from asyncpipe.ops.join import Join
from asyncpipe.ops.mapping import Map
from asyncpipe.ops.sample import Sampled
from asyncpipe.ops.seeded import Seeded
from asyncpipe.ops.split import Route, SplitByHash, SplitIndexed
from asyncpipe.ops.take import Skip, Take


def may_skip(stage: Stage[Any]) -> bool:
    if isinstance(stage, Join):
        return stage.missing == "skip"
    return bool(getattr(stage, "on_error", "raise") != "raise")


def is_shuffle(stage: Stage[Any]) -> TypeGuard[Seeded[Any]]:
    """A `DistributedSampler` is none here, since it has a seed of its own."""
    return stage.shuffles and isinstance(stage, Seeded) and not stage.divides


def shuffled_data(shuffle: Stage[Any]) -> Hashable:
    """The same for two shuffles of one source, or of one part of it, and for one sampler."""
    if isinstance(shuffle, Sampled):
        return id(shuffle.sampler)
    return tuple(
        stage.signature if stage.inputs else stage.token
        for stage in shuffle.chain()
        if not stage.inputs or _takes_a_part(stage)
    )


def _takes_a_part(stage: Stage[Any]) -> bool:
    is_route = isinstance(stage, Map) and isinstance(stage.fn, Route)
    return is_route or isinstance(stage, (Take, Skip, SplitIndexed, SplitByHash))


class Salts:
    """Numbers the different data that is shuffled at each stage number, from 0."""

    def __init__(self, stages: Iterable[Stage[Any]]) -> None:
        self._given: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)
        for stage in stages:
            if is_shuffle(stage):
                self.of(stage)

    def of(self, shuffle: Seeded[Any]) -> int:
        if shuffle.seed is not None:
            return 0
        given = self._given[shuffle.number]
        return given.setdefault(shuffled_data(shuffle), len(given))


def order_of(shuffle: Seeded[Any]) -> Hashable:
    """The same for two shuffles of one pipeline that move their items alike."""
    place = () if shuffle.seed is not None else (shuffle.number, shuffle.salt)
    return shuffle.signature, *place
