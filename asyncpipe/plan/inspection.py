"""A pipeline in words: its plan, what can't be pickled, and what a resume costs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from asyncpipe import arguments
from asyncpipe.bridge.transport.serialization import dump_request
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.stage import Stage, without_probes
from asyncpipe.plan import planner, sharding


def graph(stage: Stage[Any], format: str, host: str) -> str:
    """`host` is a note for the last stage, which says where the pipeline runs."""
    arguments.one_of("format", format, ("text", "mermaid"))
    plan = _without_checks(planner.plan(sharding.with_shards(stage)))
    if format == "mermaid":
        return "\n".join(_mermaid(plan, f"  [{host}]"))
    return "\n".join(_text(plan)) + f"  [{host}]"


def _without_checks(stage: Stage[Any]) -> Stage[Any]:
    return without_probes(stage).on_inputs(_without_checks)


def _text(stage: Stage[Any]) -> Iterator[str]:
    for part in stage.inputs:
        for number, line in enumerate(_text(part)):
            yield line if len(stage.inputs) == 1 else ("| " if number else "+ ") + line
    yield stage.graph_line


def _mermaid(plan: Stage[Any], note: str) -> Iterator[str]:
    numbers = {id(stage): number for number, stage in enumerate(plan.chain())}
    yield "flowchart TD"
    for stage in plan.chain():
        label = stage.graph_line + note * (stage is plan)
        label = label.replace("#", "#35;").replace('"', "#quot;").replace("<", "#lt;")
        yield f'    s{numbers[id(stage)]}["{label}"]'
        for part in stage.inputs:
            yield f"    s{numbers[id(part)]} --> s{numbers[id(stage)]}"


@dataclass(frozen=True)
class Check:
    """By stage: what can't be pickled, and what a resume does beyond taking up a position."""

    unpicklable: dict[str, str]
    resume: dict[str, str]
    no_state: str | None  # Why `state_dict()` would raise.

    def __str__(self) -> str:
        unpicklable = self.unpicklable.items()
        lines = [f"Stage '{name}' can't be pickled: {why}" for name, why in unpicklable]
        costs = [f"On a resume, '{name}' {cost}." for name, cost in self.resume.items()]
        costs = [self.no_state] if self.no_state else costs or ["A resume is free."]
        return "\n".join((lines or ["Every stage can be pickled."]) + costs)


def check(stage: Stage[Any]) -> Check:
    stages = list(stage.chain())
    culprits = {each.name: _culprit(each) for each in stages}
    costs = {each.name: each.resume_cost for each in stages}
    return Check(
        {name: culprit for name, culprit in culprits.items() if culprit},
        {name: cost for name, cost in costs.items() if cost},
        planner.why_not_resumable(stage),
    )


def _culprit(stage: Any) -> str | None:
    own = (field.name for field in fields(stage) if field.name not in ("upstream", "parts"))
    parts = ((name, getattr(stage, name)) for name in own)
    return culprit(parts, partial(dump_request, same_host=True))
