"""What `materialize` and `cache` share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.ops.order.shard import share_made
from asyncpipe.ops.sources.files import FileSource

T = TypeVar("T")

STORES = Traits(Flow.STORE, resume=Resume.REREADS, keeps_values=True)


class Variant(NamedTuple):
    """What the loader decides about the items that are kept."""

    seed: int
    share: str
    format: int | None  # Of the state, where orders, origins or listings may depend on it.


class _Anchor:
    """Lives as long as any copy of its stage, and so can key what is remembered about it."""


@dataclass(frozen=True, eq=False)
class CacheSettings(UnaryStage[T]):
    """What looking up an entry needs of the stage."""

    folder: str
    version: str | int | None
    check_files: bool = True
    anchor: _Anchor = field(default_factory=_Anchor)

    traits = STORES


def require_keepable(last: Stage[Any], call: str, read_whole: bool) -> None:
    for stage in last.chain():
        if stage.traits.shuffles:
            raise ValueError(
                f"{call} would keep the order that '{stage.name}' gives in epoch 0 for every "
                f"epoch. Move '{stage.name}' after it."
            )
    if (endless := last.endless_stage(read_whole)) is not None:
        raise ValueError(f"{call} needs an end, which '{endless.name}' never reaches.")


def variant(keeper: UnaryStage[Any], ctx: Context) -> Variant:
    stages = keeper.chain()
    depends = any(
        s.traits.varies or len(s.inputs) > 1 or isinstance(s, (Probe, FileSource)) for s in stages
    )
    return Variant(ctx.key[0], share_made(keeper, ctx), ctx.format if depends else None)


def skipped_above(keeper: UnaryStage[Any], ctx: Context) -> int:
    stages = keeper.upstream.chain()
    names = {each.name for stage in stages for each in stage.steps}
    return sum(ctx.stats[name]._gaps for name in names)
