"""What `materialize` and `cache` share."""

from typing import Any, NamedTuple

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Probe, UnaryStage
from asyncpipe.ops.order.shard import share_made
from asyncpipe.ops.sources.files import FileSource


class Variant(NamedTuple):
    """What the loader decides about the items that are kept."""

    seed: int
    share: str
    format: int | None  # Of the state, where orders, origins or listings may depend on it.


def variant(keeper: UnaryStage[Any], ctx: Context) -> Variant:
    stages = keeper.chain()
    depends = any(
        s.varies or len(s.inputs) > 1 or isinstance(s, (Probe, FileSource)) for s in stages
    )
    return Variant(ctx.key[0], share_made(keeper, ctx), ctx.format if depends else None)


def skipped_above(keeper: UnaryStage[Any], ctx: Context) -> int:
    stages = keeper.upstream.chain()
    names = {each.name for stage in stages for each in (stage, *getattr(stage, "fused", ()))}
    return sum(ctx.stats[name]._gaps for name in names)
