"""Why the consumer waits: over a whole run, and at this moment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.items import describe
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.stats import StageCounters

# Fractions of the elapsed time. docs/diagnosing.md lists the rules that use them.
NEGLIGIBLE_WAIT = 0.1
_HOLDS_THE_LOOP = 0.6
_HOLDS_UP_THE_NEXT = 0.4

_MOST_NAMED = 8
KEEPS_UP = "The bottleneck is the consumer: the loader keeps up, so tune your own step."
THE_LOOP = (
    "The bottleneck is the event loop's work on each item, such as parsing: "
    "parse in a process map(), or make the items fewer and larger."
)


@dataclass(frozen=True)
class Timings:
    """Totals in seconds."""

    elapsed: float  # While a pass was running.
    waited: float  # By the consumer.
    busy: dict[str, float]  # In each stage's function.
    late: dict[str, float]  # Waiting for each stage, apart from when it lacked input itself.

    def since(self, earlier: "Timings") -> "Timings":
        return Timings(
            self.elapsed - earlier.elapsed,
            self.waited - earlier.waited,
            {name: total - earlier.busy.get(name, 0) for name, total in self.busy.items()},
            {name: total - earlier.late.get(name, 0) for name, total in self.late.items()},
        )


def bottleneck(
    plan: Stage[Any], stats: Mapping[str, StageCounters], times: Timings, on_callers_loop: bool
) -> tuple[str | None, str]:
    """The stage's name, if there is one, and a sentence that says what to change."""
    if times.waited < NEGLIGIBLE_WAIT * times.elapsed:
        return None, KEEPS_UP
    stages = [stage for stage in plan.chain() if stage.remedy]
    queued = dict.fromkeys(s for s in stages if s.traits.looks_ahead and stats[s.name].queues)
    serial = [stage for stage in stages if stage not in queued]

    def busy(stage: Stage[Any]) -> float:
        return times.busy.get(stage.name, 0)

    def late(stage: Stage[Any]) -> float:
        # A plain thread map only makes calls, so any wait beyond their time had another cause.
        plain = getattr(stage, "executor", None) == "thread" and getattr(stage, "simply_called", 0)
        return min(times.late.get(stage.name, 0), busy(stage) if plain else math.inf)

    # On the caller's loop, serial stages can run only while the consumer waits.
    available = times.waited if on_callers_loop else times.elapsed
    if sum(map(busy, serial)) > _HOLDS_THE_LOOP * available:
        culprit = named = max(serial, key=busy)
    elif sum(map(late, queued)) > _HOLDS_UP_THE_NEXT * times.elapsed:
        culprit = max(queued, key=late)
        named = max(culprit.steps, key=busy)
    elif untimed := [stage for stage in serial if not stats[stage.name].busy_s]:
        if len(untimed) > 1:
            names = _either(untimed)
            return None, f"The bottleneck is probably {names}: move slow work into a map()."
        (only,) = untimed
        return only.name, f"The bottleneck is probably '{only.name}', {only.remedy}."
    else:
        return None, THE_LOOP
    return named.name, f"The bottleneck is '{named.name}', {culprit.remedy}."


def awaited(plan: Stage[Any], stats: Mapping[str, StageCounters]) -> str:
    """What the consumer is waiting for now."""
    stages = list(plan.chain())
    for stage in stages:
        if (origin := stats[stage.name].inline_call) is not None:
            return f"'{stage.name}' on {describe(origin)}"
    ahead = {each for stage in stages if _is_ahead(stage, stats) for each in stage.chain()}
    stages = [stage for stage in stages if stage not in ahead] or stages
    # Stages that run the user's code but are not timed, such as a generator.
    suspects = [stage for stage in stages if stage.remedy and not stats[stage.name].busy_s]
    for stage in reversed(stages):
        for queue in stats[stage.name].watched():
            if not queue.starved():
                continue
            if (work := queue.under_way()) is not None:
                names = " + ".join(step.name for step in stage.steps)
                others = f", or one of the {work[1] - 1} sent with it" if work[1] > 1 else ""
                return f"'{names}' on {describe(work[0])}{others}"
            # It lacks input, so the cause is above it, unless it is a source.
            above = set(stage.chain()) - ({stage} if stage.inputs else set())
            suspects = [each for each in suspects if each in above] or suspects
    for stage in reversed(suspects):
        if (origin := stats[stage.name].awaited_generator) is not None:
            return f"'{stage.name}' on {describe(origin)}"
    return _either(suspects or stages[:1])


def _either(stages: list[Stage[Any]]) -> str:
    names = [f"'{stage.name}'" for stage in stages[:_MOST_NAMED]]
    more = len(stages) - len(names)
    return " or ".join([*names, f"one of {more} more"] if more else names)


def _is_ahead(stage: Stage[Any], stats: Mapping[str, StageCounters]) -> bool:
    """Whether it has results that nobody is asking for. Then no stage above it is to blame."""
    has_one_queue = stage.traits.maps or stage.traits.one_to_one
    queues = stats[stage.name].watched() if has_one_queue else []
    return any(map(len, queues)) and not any(queue.starved() for queue in queues)
