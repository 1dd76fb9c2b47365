"""Rewrites the user's stages into those that run. It never changes the output or the cursor."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.engine.stage import OUTPUT, Stage
from asyncpipe.engine.traits import Flow, Order, Resume
from asyncpipe.ops.combine.pairing import with_pairing
from asyncpipe.ops.indexed import with_views_raised
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.readers.crop_check import check_crops
from asyncpipe.ops.readers.decode import with_decode_check
from asyncpipe.ops.stamp import with_stamps

_OUTPUT_BATCHES = 4
_OUTPUT_SAMPLES = 64
_OUTPUT_SAMPLE_BYTES = 64 << 20


def plan(stage: Stage[T], debug: bool = False) -> Prefetch[T]:
    """The stages to run, ending in the queue that the consumer reads."""
    check_crops(stage)
    stage = with_views_raised(with_stamps(_from_the_top(stage, with_pairing)))
    stage = _from_the_top(stage, with_decode_check)
    if debug:
        return Prefetch(_from_the_top(stage, methodcaller("for_debugging")), 1, None, name=OUTPUT)
    stage = _from_the_top(stage, methodcaller("with_fusion")).as_last()
    if isinstance(stage, Prefetch):
        return stage
    if stage.has_batches:
        return Prefetch(stage, _OUTPUT_BATCHES, None, name=OUTPUT)
    return Prefetch(stage, _OUTPUT_SAMPLES, _OUTPUT_SAMPLE_BYTES, name=OUTPUT)


async def check_sources(last: Stage[Any], dealt: bool, ctx: Context) -> None:
    """All before the first item: ranks compare them early, and a cache may never open its own."""
    for stage in last.chain():
        await stage.prepare(ctx, last, dealt)


def why_not_resumable(last: Stage[Any]) -> str | None:
    for stage in last.chain():
        if stage.traits.resume is Resume.NEVER:
            return f"Stage '{stage.name}' takes from a queue, which can't give its items again."
        reread = stage.inputs if stage.traits.rereads else ()
        for above in (each for part in reread for each in part.chain()):
            if above.traits.timed:
                option = "max_wait" if above.traits.batches else "ordered=False"
                return (
                    f"Stage '{stage.name}' resumes by rereading its input, but '{above.name}' has "
                    f"{option} and would give it differently. Leave that out."
                )
    return None


def keeps_state_in_a_drain(last: Stage[Any], counts_steps: bool) -> bool:
    """Whether a state is still exact once a drain has ended the sources early.

    It isn't if a stage takes that for the real end, or counts the short batch that it causes.
    """
    if counts_steps and last.has_batches:
        return False
    for stage in last.chain():
        traits = stage.traits
        counts = traits.flow in (Flow.SLICE, Flow.ZIP) and not stage.indexed and stage.has_batches
        blends = traits.order is Order.VARIES and not stage.indexed  # It goes on with what is left.
        if traits.resume is Resume.BUFFERS or counts or blends:
            return False
    return True


def _from_the_top(stage: Stage[T], change: Callable[[Stage[Any]], Stage[Any]]) -> Stage[T]:
    return change(stage.on_inputs(lambda above: _from_the_top(above, change)))
