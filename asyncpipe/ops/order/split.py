"""One part of a pipeline, for `split` and `route`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.items import Cursor, Items, T, identity, in_any_input, locate
from asyncpipe.engine.randomness import Permutation, current_call, derive
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.indexed import Index, View
from asyncpipe.ops.transform.mapping import Map

_DEPENDS_ON_RANKS = (
    "the parts of '{}' would change with the number of ranks. Split before batching, or give key="
)


class SplitIndexed(View[T]):
    """The part from `start` to `end`, as fractions, of a permutation that is fixed by `seed`."""

    start: float
    end: float
    seed: int

    traits = Traits(Flow.SPLIT, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"split({self.start} to {self.end}, seed={self.seed}, indexed)"

    def length(self, query: LengthQuery) -> int | None:
        length = self.upstream.length(query)
        return None if length is None else round(self.end * length) - round(self.start * length)

    def why_not_divisible(self, rank_info: RankInfo) -> str | None:
        return _DEPENDS_ON_RANKS.format(self.name) if self.divided else None

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        first, permute = round(self.start * index.size), Permutation(derive(self.seed), index.size)
        size = round(self.end * index.size) - first
        part = index.through(size, lambda at: permute(at + first))
        return replace(part, runs=lambda n: index.in_runs(n).stretch(first, size, permute.inverse))


class SplitByHash(UnaryStage[T]):
    """The items whose key, or else whose place in the source, hashes into `start` to `end`."""

    start: float
    end: float
    seed: int
    key: Callable[[Any], Any] | None

    @property
    def traits(self) -> Traits:
        return Traits(Flow.SPLIT, keeps_values=True, by_value=self.key is not None)

    @property
    def signature(self) -> str:
        key = "" if self.key is None else f", {arguments.key_text(self.key)}"
        return f"split({self.start} to {self.end}, seed={self.seed}{key})"

    def why_not_divisible(self, rank_info: RankInfo) -> str | None:
        if self.key is None and any(s.traits.regroups and s.divided for s in self.chain()):
            return _DEPENDS_ON_RANKS.format(self.name)
        return None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for value, position, origin in ctx.input(cursor):
            try:
                # Leave out the source's number, laps and draws: a sample's part must not change.
                place = tuple(n for n in identity(origin)[1:] if n >= 0)
                text = repr(place) if self.key is None else _stable_text(self.key(value))
            except Exception as error:
                raise locate(error, self.name, origin, value) from error
            hashed = blake2(f"{self.seed} {text}".encode(), size=6).digest()
            if self.start <= int.from_bytes(hashed) / 2**48 < self.end:
                yield value, position, origin


def split(
    last: Stage[T], shares: Sequence[float], key: Callable[[Any], Any] | None, seed: int
) -> list[Stage[T]]:
    """A stage for each share."""
    if key is None and any(stage.traits.regroups and _varies(stage) for stage in last.chain()):
        raise ValueError(
            "These items are made anew each epoch, so they can't keep to a part. Split before "
            "shuffling, or give key=."
        )
    ends = [round(end, 9) for end in accumulate(shares)]
    stretches = pairwise([0.0, *ends[:-1], 1.0])
    if key is None and last.indexed and not _varies(last):
        return [SplitIndexed(last, start, end, seed) for start, end in stretches]
    return [SplitByHash(last, start, end, seed, key) for start, end in stretches]


def _varies(last: Stage[Any]) -> bool:
    return any(stage.traits.varies or stage.traits.divides for stage in last.chain())


def _stable_text(key: Any) -> str:
    """A key as text that is the same in every process and release, which `repr` is not."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (tuple, list)):
        return f"({','.join(map(_stable_text, key))})"
    if type(key) not in (str, bytes, int, float, bool):
        raise TypeError(f"a key is text, a number or a tuple of those, not {type(key).__name__}")
    return ascii(key)


@dataclass(frozen=True)
class Route:
    """The filter for output `number` of `route`'s `count`."""

    fn: Callable[[Any], Any]
    number: int
    count: int

    def __call__(self, item: Any) -> bool:
        call = current_call.get()
        # Combining the parts renumbers their sources, and `ap.rng()` must still agree among them.
        call[2] = in_any_input(call[2])
        chosen = arguments.plain_result("fn", self.fn(item))
        chosen = operator.index(chosen.item() if hasattr(chosen, "item") else chosen)
        if not 0 <= chosen < self.count:
            raise ValueError(f"the function gave {chosen}, not a number from 0 to {self.count - 1}")
        return bool(chosen == self.number)


class RouteStage(Map[T]):
    @property
    def traits(self) -> Traits:
        return replace(super().traits, flow=Flow.SPLIT)
