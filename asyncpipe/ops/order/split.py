"""One part of a pipeline, for `split` and `route`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.items import Cursor, Items, identity, in_any_input, locate
from asyncpipe.engine.randomness import Permutation, current_call, derive
from asyncpipe.engine.stage import LengthQuery, UnaryStage
from asyncpipe.ops.indexed import Index, View

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class SplitIndexed(View[T]):
    """A stretch of one fixed permutation."""

    start: float
    end: float
    seed: int

    @property
    def signature(self) -> str:
        return f"split({self.start} to {self.end}, seed={self.seed}, indexed)"

    def length(self, count: LengthQuery) -> int | None:
        length = self.upstream.length(count)
        return None if length is None else round(self.end * length) - round(self.start * length)

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        first, permute = round(self.start * index.size), Permutation(derive(self.seed), index.size)
        return index.through(round(self.end * index.size) - first, lambda at: permute(at + first))


@dataclass(frozen=True, eq=False)
class SplitByHash(UnaryStage[T]):
    """The items whose key, or else whose place in their source, hashes into a stretch."""

    start: float
    end: float
    seed: int
    key: Callable[[Any], Any] | None
    keeps_values = True

    @property
    def signature(self) -> str:
        key = "" if self.key is None else f", {arguments.key_text(self.key)}"
        return f"split({self.start} to {self.end}, seed={self.seed}{key})"

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async with ctx.open(self.upstream, cursor) as items:
            async for value, position, origin in items:
                try:
                    # Not the input's number, a lap or a draw: none says which sample this is.
                    place = tuple(n for n in identity(origin)[1:] if n >= 0)
                    text = repr(place) if self.key is None else _spelt(self.key(value))
                except Exception as error:
                    raise locate(error, self.name, origin, value) from error
                hashed = blake2(f"{self.seed} {text}".encode(), size=6).digest()
                if self.start <= int.from_bytes(hashed) / 2**48 < self.end:
                    ctx.stats[self.name].items += 1
                    yield value, position, origin


def _spelt(key: Any) -> str:
    """The same text in every process and release."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (tuple, list)):
        return f"({','.join(map(_spelt, key))})"
    if type(key) not in (str, bytes, int, float, bool):
        raise TypeError(f"a key is text, a number or a tuple of those, not {type(key).__name__}")
    return ascii(key)


@dataclass(frozen=True)
class Route:
    fn: Callable[[Any], Any]
    number: int
    count: int

    def __call__(self, item: Any) -> bool:
        call = current_call.get()
        call[2] = in_any_input(call[2])  # Or the parts would disagree once they are combined.
        chosen = arguments.plain_result("fn", self.fn(item))
        chosen = operator.index(chosen.item() if hasattr(chosen, "item") else chosen)
        if not 0 <= chosen < self.count:
            raise ValueError(f"the function gave {chosen}, not a number from 0 to {self.count - 1}")
        return bool(chosen == self.number)
