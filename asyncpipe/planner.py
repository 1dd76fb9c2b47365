"""Rewrites the user's stages into those that run. It never changes the output or the cursor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

from asyncpipe.engine.stage import Operator, Stage
from asyncpipe.engine.steps import is_async
from asyncpipe.ops.batching import Batch, TimedBatch
from asyncpipe.ops.collate import Collate
from asyncpipe.ops.combine import Mix, Zip
from asyncpipe.ops.indexed import Indexed, View
from asyncpipe.ops.interleave import Interleave
from asyncpipe.ops.iterables import IterableSource
from asyncpipe.ops.mapping import DEBUG, Map
from asyncpipe.ops.pipe import Pipe
from asyncpipe.ops.prefetch import Prefetch
from asyncpipe.ops.queue_source import QueueSource
from asyncpipe.ops.sample import Sampled
from asyncpipe.ops.shard import Shard
from asyncpipe.ops.take import Skip, Take

T = TypeVar("T")

OUTPUT = "output"
_OUTPUT_BATCHES = 4
_OUTPUT_SAMPLES = 64
_OUTPUT_SAMPLE_BYTES = 64 << 20


def plan(stage: Stage[T], debug: bool = False) -> Prefetch[T]:
    """The stages to run, ending in the queue that the consumer reads."""
    if debug:
        return Prefetch(_in_place(_raise_views(stage)), 1, None, name=OUTPUT)
    stage = _fuse(_raise_views(stage))
    return stage if isinstance(stage, Prefetch) else with_output_queue(stage)


def with_output_queue(stage: Stage[T]) -> Prefetch[T]:
    if any(earlier.batches for earlier in stage.chain()):
        return Prefetch(stage, _OUTPUT_BATCHES, None, name=OUTPUT)
    return Prefetch(stage, _OUTPUT_SAMPLES, _OUTPUT_SAMPLE_BYTES, name=OUTPUT)


def why_not_resumable(stage: Stage[Any]) -> str | None:
    for each in stage.chain():
        if isinstance(each, QueueSource):
            return f"Stage '{each.name}' takes from a queue, which can't give its items again."
        above = [earlier for part in each.inputs if each.replays for earlier in part.chain()]
        for earlier in above:
            if isinstance(earlier, TimedBatch) or (
                isinstance(earlier, Map) and not earlier.ordered
            ):
                option = "ordered=False" if isinstance(earlier, Map) else "max_wait"
                return (
                    f"Stage '{each.name}' resumes by rereading its input, but '{earlier.name}' has "
                    f"{option} and would give it differently. Leave that out."
                )
    return None


def keeps_state_in_a_drain(last: Stage[Any]) -> bool:
    """Not if a stage takes the early end for the real one, or counts the short batch it causes."""
    for stage in last.chain():
        counts = isinstance(stage, (Take, Skip, Zip)) and any(s.batches for s in stage.chain())
        if stage.holds_back or counts or (isinstance(stage, Interleave) and stage.width > 1):
            return False
    return True


def with_shard(stage: Stage[T]) -> Stage[T]:
    """Marks where data is to be divided among ranks, unless the user has.

    That is as far up as it can go from above the first batch, or else from the end.
    """
    if any(map(_divides, stage.chain())):
        return stage
    stage = _raise_views(stage)
    if any(earlier.batches for part in stage.inputs for earlier in part.chain()):
        return _on_inputs(stage, with_shard)
    return _on_inputs(stage, _shard_above) if stage.batches else _shard_above(stage)


def _divides(stage: Stage[Any]) -> bool:
    is_distributed = isinstance(stage, Sampled) and hasattr(stage.sampler, "num_replicas")
    return is_distributed or isinstance(stage, Shard)


def _shard_above(stage: Stage[T]) -> Stage[T]:
    ends_early = isinstance(stage, Mix) and stage.stop == "first"
    if not stage.indexed and (ends_early or isinstance(stage, (Take, Skip, Zip, Pipe))):
        problem = f"several ranks need a shard() of your own, above or below '{stage.name}'"
        return Shard(stage, problem, name="shard")
    if isinstance(stage, Indexed) or not stage.inputs:
        return Shard(stage, name="shard")
    return _on_inputs(stage, _shard_above)


def _on_inputs(stage: Stage[T], change: Callable[[Stage[Any]], Stage[Any]]) -> Stage[T]:
    return stage.with_inputs(tuple(map(change, stage.inputs)))


def _in_place(stage: Stage[T]) -> Stage[T]:
    stage = _on_inputs(stage, _in_place)
    if isinstance(stage, Map):
        return replace(stage, executor=DEBUG)
    if isinstance(stage, IterableSource):
        return replace(stage, inline=True)
    return stage.upstream if isinstance(stage, Prefetch) else stage


def _raise_views(stage: Stage[T]) -> Stage[T]:
    """Index operations go above one-to-one stages, which then run only on what is wanted."""
    if not isinstance(stage, Operator):
        return _on_inputs(stage, _raise_views)
    upstream = _raise_views(stage.upstream)
    if isinstance(stage, View) and not isinstance(upstream, Indexed):
        assert isinstance(upstream, Operator)
        return replace(upstream, upstream=_raise_views(replace(stage, upstream=upstream.upstream)))
    return replace(stage, upstream=upstream)


def _fuse(stage: Stage[T]) -> Stage[T]:
    if not isinstance(stage, Operator):
        return _on_inputs(stage, _fuse)
    upstream = _fuse(stage.upstream)
    if isinstance(stage, Collate) and isinstance(upstream, Batch) and not is_async(stage.fn):
        work = upstream.upstream
        if _fusable(work) and work.one_to_one:
            # Batching first sends one task, and brings back one stacked result, for each batch.
            return replace(
                stage,
                upstream=replace(upstream, upstream=work.upstream),
                executor="process",
                concurrency=work.concurrency,
                fused=(*work.fused, work),
                batched=True,
            )
    if _fusable(stage) and _fusable(upstream) and _run_alike(stage, upstream):
        return replace(stage, upstream=upstream.upstream, fused=(*upstream.fused, upstream))
    return replace(stage, upstream=upstream)


def _run_alike(first: Map[Any], second: Map[Any]) -> bool:
    return (first.concurrency, first.on_error) == (second.concurrency, second.on_error)


def _fusable(stage: Stage[T]) -> TypeGuard[Map[T]]:
    """Whether this is a process stage whose task can take in a neighbour's work."""
    return (
        isinstance(stage, Map)
        and stage.executor == "process"
        and stage.ordered
        and not stage.batched
        and stage.simply_called
    )
