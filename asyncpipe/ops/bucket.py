"""Batches of like length."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.replay import Replay, window
from asyncpipe.engine.stage import Count, Operator

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Bucket(Operator[list[T]]):
    """Sorts `pool` items at a time. The cursor is their window, and the batches given of them."""

    key: Callable[[Any], Any]
    size: int | None
    max_tokens: float | None
    pool: int
    batches = regroups = varies = holds_back = True

    @property
    def signature(self) -> str:
        limits = f"size={self.size}, max_tokens={self.max_tokens}, buffer={self.pool}"
        return f"bucket({arguments.key_text(self.key)}, {limits})"

    @property
    def replays(self) -> bool:
        return True

    def length(self, count: Count) -> int | None:
        length = None if self.max_tokens else self.upstream.length(count)
        return None if length is None or self.size is None else -(-length // self.size)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        saved, given = cursor or (None, 0)
        seed = derive(*ctx.key, self.number)
        async with aclosing(Replay(self, ctx, saved).items(lambda _: True)) as items:
            while pool := await self._gather(items):
                first, last = pool[0][1][1][0], pool[-1][1][1][1]
                batches = self._cut(pool, seed + first[1])
                del pool
                for number in range(given, len(batches)):
                    values, _, origins = zip(*batches[number], strict=True)
                    batches[number] = []
                    more = number + 1 < len(batches)
                    position = (
                        (window(first, last), number + 1) if more else (window(last, last), 0)
                    )
                    ctx.stats[self.name].items += 1
                    yield list(values), position, origins
                given = 0

    async def _gather(self, items: Items[Any]) -> list[tuple[float, Item[Any]]]:
        pool = []
        async for item in items:
            try:
                pool.append((arguments.length(self.key(item[0])), item))
            except Exception as error:
                raise locate(error, self.name, item[2], item[0]) from error
            if len(pool) == self.pool:
                break
        return pool

    def _cut(self, pool: list[tuple[float, Item[Any]]], seed: int) -> list[list[Item[Any]]]:
        batches: list[list[Item[Any]]] = []
        for length, item in sorted(pool, key=lambda pair: pair[0]):
            count = len(batches[-1]) + 1 if batches else 0
            too_long = self.max_tokens is not None and count * length > self.max_tokens
            if not batches or too_long or count > (self.size or count):
                batches.append([])
            batches[-1].append(item)
        order = sorted(range(len(batches)), key=lambda number: hash64(seed, number))
        return [batches[number] for number in order]
