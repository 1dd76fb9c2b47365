"""Rewrites the user's stages into those that run. It never changes the output or the cursor."""

from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

from asyncpipe.engine.stage import Operator, Stage
from asyncpipe.engine.steps import is_async
from asyncpipe.ops.batching import Batch
from asyncpipe.ops.collate import Collate
from asyncpipe.ops.indexed import Indexed, View
from asyncpipe.ops.mapping import Map
from asyncpipe.ops.prefetch import Prefetch

T = TypeVar("T")

OUTPUT = "output"
_OUTPUT_BATCHES = 4
_OUTPUT_SAMPLES = 64
_OUTPUT_SAMPLE_BYTES = 64 << 20


def plan(stage: Stage[T]) -> Prefetch[T]:
    """The stages to run, ending in the queue that the consumer reads."""
    stage = _fuse(_raise_views(stage))
    return stage if isinstance(stage, Prefetch) else with_output_queue(stage)


def with_output_queue(stage: Stage[T]) -> Prefetch[T]:
    if any(isinstance(earlier, Batch) for earlier in stage.chain()):
        return Prefetch(stage, _OUTPUT_BATCHES, None, name=OUTPUT)
    return Prefetch(stage, _OUTPUT_SAMPLES, _OUTPUT_SAMPLE_BYTES, name=OUTPUT)


def why_not_resumable(stage: Stage[Any]) -> str | None:
    unordered = None
    for each in stage.chain():
        if unordered is not None and each.replays:
            return (
                f"Stage '{each.name}' resumes by rereading its input, but '{unordered.name}' has "
                "ordered=False and would give it in another order. Use ordered=True."
            )
        if isinstance(each, Map) and not each.ordered:
            unordered = each
    return None


def _raise_views(stage: Stage[T]) -> Stage[T]:
    """Index operations go above one-to-one stages, which then run only on what is wanted."""
    if not isinstance(stage, Operator):
        return stage
    upstream = _raise_views(stage.upstream)
    if isinstance(stage, View) and not isinstance(upstream, Indexed):
        assert isinstance(upstream, Operator)
        return replace(upstream, upstream=_raise_views(replace(stage, upstream=upstream.upstream)))
    return replace(stage, upstream=upstream)


def _fuse(stage: Stage[T]) -> Stage[T]:
    if not isinstance(stage, Operator):
        return stage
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
    )
