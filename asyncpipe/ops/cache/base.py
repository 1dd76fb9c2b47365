"""What `materialize` and `cache` share."""

from dataclasses import field
from typing import Any, NamedTuple

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.ops.order.shard import share_made
from asyncpipe.ops.sources.files import FileSource

STORES = Traits(Flow.STORE, resume=Resume.REREADS, keeps_values=True)


class Variant(NamedTuple):
    """The loader's settings that affect the stored items. Other settings need another copy."""

    seed: int
    share: str  # This rank's part of the data, if it is divided above the stage.
    format: int | None  # The state format, if orders, origins or listings may depend on it.


class _FingerprintOwner:
    """Shared by all copies of a stage. What fingerprints remember of it is freed with this."""


class CacheSettings(UnaryStage[T]):
    """The fields of `CacheStage`, apart so that the modules it imports can refer to them."""

    folder: str = field(compare=False)
    version: str | int | None
    check_files: bool = field(default=True, compare=False)
    owner: _FingerprintOwner = field(default_factory=_FingerprintOwner, compare=False)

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


def variant(stage: UnaryStage[Any], ctx: Context) -> Variant:
    depends = any(
        each.traits.varies or len(each.inputs) > 1 or isinstance(each, (Probe, FileSource))
        for each in stage.chain()
    )
    return Variant(ctx.key[0], share_made(stage, ctx), ctx.format if depends else None)


def skipped_above(stage: UnaryStage[Any], ctx: Context) -> int:
    names = {step.name for above in stage.upstream.chain() for step in above.steps}
    return sum(ctx.stats[name].lost_samples for name in names)
