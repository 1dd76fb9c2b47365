"""A pipeline in words: its plan, what can't be pickled, and what a resume costs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from asyncpipe.bridge.transport.serialization import dump_request
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.ops.batch.bucket import Bucket
from asyncpipe.ops.batch.pack import Pack
from asyncpipe.ops.cache import CacheStage
from asyncpipe.ops.cache.materialize import Materialize
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.order.shard import Shard
from asyncpipe.ops.order.shuffle import ShuffleBuffer
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.sources.hf_streams import has_buffer
from asyncpipe.ops.sources.iterables import IterableSource, has_state
from asyncpipe.ops.transform.expand import Expand
from asyncpipe.ops.transform.join import Join
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.ops.transform.pipe import Pipe
from asyncpipe.plan import planner, sharding

_COSTS: dict[type, str] = {
    Interleave: "seeks in each open file, and rereads a compressed one up to there",
    Expand: "makes one input again",
    Pack: "makes one input again",
    Pipe: "runs all that is above it again from the epoch's start",
    Materialize: "runs all that is above it, in a new process",
    CacheStage: "rereads the cache up to there, or makes it again if it was not complete",
    Join: "reads its table, in a new process",
    Sampled: "lists the sampler's indices again",
}


def graph(stage: Stage[Any], format: str) -> str:
    plan = _without_checks(planner.plan(sharding.with_shards(stage)))
    return "\n".join(_mermaid(plan) if format == "mermaid" else _text(plan))


def _without_checks(stage: Stage[Any]) -> Stage[Any]:
    stage = stage.on_inputs(_without_checks)
    return stage.upstream if isinstance(stage, Probe) else stage


def _text(stage: Stage[Any]) -> Iterator[str]:
    for part in stage.inputs:
        for number, line in enumerate(_text(part)):
            yield line if len(stage.inputs) == 1 else ("| " if number else "+ ") + line
    yield _label(stage)


def _mermaid(plan: Stage[Any]) -> Iterator[str]:
    numbers = {id(stage): number for number, stage in enumerate(plan.chain())}
    yield "flowchart TD"
    for stage in plan.chain():
        label = _label(stage).replace("#", "#35;").replace('"', "#quot;").replace("<", "#lt;")
        yield f'    s{numbers[id(stage)]}["{label}"]'
        for part in stage.inputs:
            yield f"    s{numbers[id(part)]} --> s{numbers[id(stage)]}"


def _label(stage: Stage[Any]) -> str:
    if isinstance(stage, Shard):
        return f"shard  [{stage.problem}]" if stage.problem else "shard"
    if not isinstance(stage, Map):
        return stage.name
    where = stage.executor if isinstance(stage.executor, str) else type(stage.executor).__name__
    notes = ["async" if is_async(stage.fn) else where]
    notes += [f"concurrency={stage.concurrency}"] if stage.concurrency else []
    notes += ["one task a batch"] if stage.batched else ["fused"] if stage.fused else []
    return f"{' + '.join(each.name for each in (*stage.fused, stage))}  [{', '.join(notes)}]"


@dataclass(frozen=True)
class Check:
    """By stage: what can't be pickled, and what a resume does beyond taking up a position."""

    unpicklable: dict[str, str]
    resume: dict[str, str]
    no_state: str | None  # Why `state_dict()` would raise.

    def __str__(self) -> str:
        lines = [
            f"Stage '{name}' can't be pickled: {why}" for name, why in self.unpicklable.items()
        ]
        lines = lines or ["Every stage can be pickled."]
        costs = [f"On a resume, '{name}' {cost}." for name, cost in self.resume.items()]
        return "\n".join(
            lines + ([self.no_state] if self.no_state else costs or ["A resume is free."])
        )


def check(stage: Stage[Any]) -> Check:
    stages = list(stage.chain())
    culprits = {each.name: _culprit(each) for each in stages}
    costs = {each.name: _cost(each) for each in stages}
    return Check(
        {name: culprit for name, culprit in culprits.items() if culprit},
        {name: cost for name, cost in costs.items() if cost},
        planner.why_not_resumable(stage),
    )


def _cost(stage: Stage[Any]) -> str | None:
    if isinstance(stage, ShuffleBuffer):
        return f"rereads at most about {3 * stage.size:,} inputs"
    if isinstance(stage, Bucket):
        return f"rereads at most {stage.pool:,} inputs"
    if isinstance(stage, IterableSource) and has_buffer(stage.source):
        return "is read again from its start, since its state leaves out its shuffle buffer"
    if isinstance(stage, IterableSource) and not has_state(stage.source):
        return "is read again from its start, unless it has state_dict and load_state_dict"
    if isinstance(stage, Map) and not stage.ordered:
        return "rereads the inputs that were under way"
    return next((cost for kind, cost in _COSTS.items() if isinstance(stage, kind)), None)


def _culprit(stage: Any) -> str | None:
    own = (field.name for field in fields(stage) if field.name not in ("upstream", "parts"))
    parts = ((name, getattr(stage, name)) for name in own)
    return culprit(parts, partial(dump_request, same_host=True))
