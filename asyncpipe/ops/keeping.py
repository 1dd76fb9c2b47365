"""What `materialize` and `cache` share."""

from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Operator
from asyncpipe.ops.shard import share_made


def variant(keeper: Operator[Any], ctx: Context) -> str:
    """What the loader decides about the items that are kept."""
    reorders = any(stage.varies for stage in keeper.chain())
    return f"seed {ctx.key[0]}, {share_made(keeper, ctx)}, format {ctx.format if reorders else 0}"


def skipped_above(keeper: Operator[Any], ctx: Context) -> int:
    stages = keeper.upstream.chain()
    names = {each.name for stage in stages for each in (stage, *getattr(stage, "fused", ()))}
    return sum(ctx.stats[name].skipped for name in names)
