"""Notices a `zip` whose inputs are shuffled in a way that is seldom or never meant."""

import warnings
from collections.abc import Sized
from itertools import combinations, product
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import locate
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.errors import UsageError
from asyncpipe.ops.indexed import Indexed, size_of
from asyncpipe.ops.seeded import shuffles_in
from asyncpipe.ops.sources.iterables import IterableSource


async def check_orders(stage: Stage[Any], ctx: Context) -> None:
    """Raises if two shuffles have one seed but can't share an order. Warns if inputs that may be
    of one length are shuffled independently, and not both with a seed."""
    for first, second in combinations(map(shuffles_in, stage.inputs), 2):
        for order in first.keys() & second.keys():
            one, other = first[order], second[order]
            if one.seed is not None:
                sizes = [await _size(each, ctx, exact=True) for each in (one, other)]
                if None not in sizes and sizes[0] != sizes[1]:
                    raise _not_alike(stage, one, other, f"they shuffle {sizes} items")
        only_first = [shuffle for order, shuffle in first.items() if order not in second]
        only_second = [shuffle for order, shuffle in second.items() if order not in first]
        for one, other in product(only_first, only_second):
            if one.seed is not None and one.seed == other.seed:
                raise _not_alike(stage, one, other, "their buffers differ")
            if None in (one.seed, other.seed) and stage.name not in ctx.memo.warned:
                known = {await _size(one, ctx), await _size(other, ctx)} - {None}
                if len(known) < 2 and ctx.memo.first_time(stage.name):
                    _warn(stage, one, other)


async def _size(stage: Stage[Any], ctx: Context, exact: bool = False) -> int | None:
    """How many items it gives, if that is known. Unless `exact`, filters and skips don't count."""
    while isinstance(stage, UnaryStage) and not isinstance(stage, Indexed):
        traits = stage.traits
        keeps_count = traits.one_to_one or traits.shuffles
        if not keeps_count and (exact or not (traits.keeps_values or traits.maps)):
            return None
        stage = stage.upstream
    if isinstance(stage, Indexed):
        return await size_of(stage, ctx)
    source = stage.source if isinstance(stage, IterableSource) else None
    return await ctx.threads.run(len, source) if isinstance(source, Sized) else None


def _not_alike(stage: Stage[Any], one: Stage[Any], other: Stage[Any], why: str) -> Exception:
    message = (
        f"'{one.name}' and '{other.name}' have one seed, but can't share an order since {why}. To "
        "keep pairs together, shuffle after zip(). For independent orders, give different seeds."
    )
    return locate(UsageError(message), stage.name)


def _warn(stage: Stage[Any], one: Stage[Any], other: Stage[Any]) -> None:
    warnings.warn(
        f"The inputs of '{stage.name}' are shuffled independently, by '{one.name}' and "
        f"'{other.name}', so it pairs their items at random. To keep pairs together, shuffle after "
        "zip(), or give both the same seed: shuffle(seed=0). If random pairs are meant, give them "
        "different seeds, or pass paired=False to zip().",
        stacklevel=1,
    )
