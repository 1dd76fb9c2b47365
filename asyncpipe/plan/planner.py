"""Rewrites the user's stages into those that run. It never changes the output or the cursor."""

from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

from asyncpipe.decoders._fields import Decode
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import OUTPUT, Stage, UnaryStage
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.combine.pairing import with_pairing
from asyncpipe.ops.combine.zip import Zip
from asyncpipe.ops.indexed import Indexed, View
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.order.take import Skip, Take
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.readers.read_bytes import ReadBytes
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.stamp import with_stamps
from asyncpipe.ops.transform.decode import DecodeCheck
from asyncpipe.ops.transform.mapping import DEBUG, Map

T = TypeVar("T")

_OUTPUT_BATCHES = 4
_OUTPUT_SAMPLES = 64
_OUTPUT_SAMPLE_BYTES = 64 << 20


def plan(stage: Stage[T], debug: bool = False) -> Prefetch[T]:
    """The stages to run, ending in the queue that the consumer reads."""
    stage = _check_decoders(_raise_views(with_stamps(with_pairing(stage))))
    if debug:
        return Prefetch(_in_place(stage), 1, None, name=OUTPUT)
    stage = _fuse(stage)
    return stage if isinstance(stage, Prefetch) else _with_output_queue(stage)


def _with_output_queue(stage: Stage[T]) -> Prefetch[T]:
    if any(earlier.batches for earlier in stage.chain()):
        return Prefetch(stage, _OUTPUT_BATCHES, None, name=OUTPUT)
    return Prefetch(stage, _OUTPUT_SAMPLES, _OUTPUT_SAMPLE_BYTES, name=OUTPUT)


def why_not_resumable(stage: Stage[Any]) -> str | None:
    for each in stage.chain():
        if isinstance(each, QueueSource):
            return f"Stage '{each.name}' takes from a queue, which can't give its items again."
        above = [earlier for part in each.inputs if each.replays for earlier in part.chain()]
        for earlier in above:
            if earlier.timed:
                option = "ordered=False" if isinstance(earlier, Map) else "max_wait"
                return (
                    f"Stage '{each.name}' resumes by rereading its input, but '{earlier.name}' has "
                    f"{option} and would give it differently. Leave that out."
                )
    return None


def keeps_state_in_a_drain(last: Stage[Any], counts_steps: bool) -> bool:
    """Not if a stage takes the early end for the real one, or counts the short batch it causes."""
    if counts_steps and any(stage.batches for stage in last.chain()):
        return False
    for stage in last.chain():
        counts = isinstance(stage, (Take, Skip, Zip)) and any(s.batches for s in stage.chain())
        if stage.holds_back or counts or (isinstance(stage, Interleave) and stage.width > 1):
            return False
    return True


def _in_place(stage: Stage[T]) -> Stage[T]:
    stage = stage.on_inputs(_in_place)
    if isinstance(stage, Map):
        return replace(stage, executor=DEBUG)
    if isinstance(stage, IterableSource):
        return replace(stage, inline=True)
    return stage.upstream if isinstance(stage, Prefetch) else stage


def _raise_views(stage: Stage[T]) -> Stage[T]:
    """Index operations go above one-to-one stages, which then run only on what is wanted."""
    if not isinstance(stage, UnaryStage):
        return stage.on_inputs(_raise_views)
    upstream = _raise_views(stage.upstream)
    if isinstance(stage, View) and not isinstance(upstream, Indexed):
        assert isinstance(upstream, UnaryStage)
        return replace(upstream, upstream=_raise_views(replace(stage, upstream=upstream.upstream)))
    return replace(stage, upstream=upstream)


def _check_decoders(stage: Stage[T]) -> Stage[T]:
    stage = stage.on_inputs(_check_decoders)
    if not (isinstance(stage, Map) and isinstance(stage.fn, Decode) and stage.fn.wanted):
        return stage
    check: Stage[Any] = DecodeCheck.below(stage.upstream, stage.fn, stage.name)
    if isinstance(reader := stage.upstream, ReadBytes) and _reads_nearby(reader):
        # The files have the names that their bytes will have, and the two stages can still fuse.
        check = replace(reader, upstream=check.with_inputs(reader.inputs))
    return replace(stage, upstream=check)


def _fuse(stage: Stage[T]) -> Stage[T]:
    if not isinstance(stage, UnaryStage):
        return stage.on_inputs(_fuse)
    upstream = _fuse(stage.upstream)
    if isinstance(stage, Collate) and isinstance(upstream, Batch) and not is_async(stage.fn):
        work = upstream.upstream
        if stage.fuses and _hands_on(work) and work.one_to_one:
            # Batching first sends one task, and brings back one stacked result, for each batch.
            return replace(
                stage,
                upstream=replace(upstream, upstream=work.upstream),
                executor="process",
                concurrency=work.concurrency,
                fused=(*work.fused, work),
                batched=True,
            )
    if _fusable(stage) and isinstance(upstream, ReadBytes) and _reads_nearby(upstream):
        in_worker = replace(upstream, executor="process", concurrency=stage.concurrency)
        upstream = in_worker if _run_alike(stage, in_worker) else upstream
    if _fusable(stage) and _hands_on(upstream) and _run_alike(stage, upstream):
        return replace(stage, upstream=upstream.upstream, fused=(*upstream.fused, upstream))
    return replace(stage, upstream=upstream)


def _reads_nearby(reader: ReadBytes) -> bool:
    if isinstance(reader.upstream, DecodeCheck):
        reader = replace(reader, upstream=reader.upstream.upstream)
    return reader.suits_a_worker


def _run_alike(first: Map[Any], second: Map[Any]) -> bool:
    return (first.concurrency, first.on_error) == (second.concurrency, second.on_error)


def _hands_on(stage: Stage[T]) -> TypeGuard[Map[T]]:
    """Whether a later step can take its results in the worker. A batch is stacked as it leaves."""
    return _fusable(stage) and not isinstance(stage, Collate)


def _fusable(stage: Stage[T]) -> TypeGuard[Map[T]]:
    """Whether this is a process stage whose task can take in a neighbour's work."""
    return (
        isinstance(stage, Map)
        and stage.executor == "process"
        and stage.ordered
        and not stage.batched
        and stage.simply_called
    )
