"""Per-stage counters, kept for the life of a loader."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from types import MappingProxyType
from typing import Any, Protocol

from asyncpipe.engine.items import Origin
from asyncpipe.errors import escaped


class Watched(Protocol):
    """Where a stage's results wait for the next stage."""

    def __len__(self) -> int: ...

    def fullness(self) -> float:
        """How near it is to its bounds, from 0 to 1."""

    def starved(self) -> bool:
        """Whether the next stage is waiting for it now."""

    def under_way(self) -> tuple[Origin, int] | None:
        """The oldest sample that it is working on, and the size of the task that has it."""


@dataclass
class StageStats:
    """One stage's totals. `busy_s` adds up concurrent calls; `wait_s` is waiting for its output.

    Of those `skipped`, `skipped_files` were each a whole file or all the rest of one.
    """

    items: int = 0
    skipped: int = 0
    skipped_files: int = 0
    retries: int = 0
    busy_s: float = 0.0
    wait_s: float = 0.0
    queued: int = 0
    fill: float = 0.0
    rate: float = 0.0
    _non_samples = 0  # Of `skipped`: files such as a shard's README. It is no field, so not shown.


@dataclass
class InputStats:
    """What one input of a `mix` has given in this epoch, before a resume too.

    `size` is by the mix's `size=`, and `laps` counts those that it has begun.
    """

    items: int = 0
    size: float = 0
    laps: int = 0


class StageCounters(StageStats):
    """What a running stage updates. Users never see these, but get a `snapshot` of them."""

    def __init__(self) -> None:
        super().__init__()
        self.queues: list[weakref.ref[Watched]] = []
        self.excused_wait_s = 0.0  # Of `wait_s`: when it had no input, or the loop had other work.
        # For the warning of a long wait: the sample that its function or generator is working on.
        self.inline_call: Origin | None = None
        self.awaited_generator: Origin | None = None
        self.trace: Callable[[int, float, float], None] | None = None  # Takes lane, start and end.
        # Of a mix: a function that says what its inputs have given, by epoch and share.
        self.inputs: dict[tuple[int, int], Callable[[], dict[str, InputStats]]] = {}

    def show_inputs(
        self, epoch: int, rank: int, given: Callable[[], dict[str, InputStats]]
    ) -> None:
        """The epoch before is kept, since it is still running if this one has a head start."""
        kept = {key: each for key, each in self.inputs.items() if 0 <= epoch - key[0] <= 1}
        self.inputs = kept | {(epoch, rank): given}

    def inputs_in(self, epoch: int) -> dict[str, InputStats]:
        totals: dict[str, InputStats] = {}
        for given in (each() for key, each in self.inputs.items() if key[0] == epoch):
            for name, new in given.items():
                old = totals.get(name, InputStats())
                laps = max(old.laps, new.laps)
                totals[name] = InputStats(old.items + new.items, old.size + new.size, laps)
        return totals

    @property
    def lost_samples(self) -> int:
        """The skips that may have cost a sample."""
        return self.skipped - self._non_samples

    def skip_non_sample(self) -> None:
        self.skipped += 1
        self._non_samples += 1

    def include(self, nested: Iterable[StageStats]) -> None:
        """Add the skips and retries of a loader that this stage has run."""
        for stage in nested:
            self.skipped += stage.skipped
            self.skipped_files += stage.skipped_files
            self._non_samples += stage._non_samples
            self.retries += stage.retries

    def watch(self, queue: Watched) -> None:
        self.queues = [*(ref for ref in self.queues if ref() is not None), weakref.ref(queue)]

    def watched(self) -> list[Watched]:
        return [queue for ref in self.queues if (queue := ref()) is not None]

    def snapshot(self, elapsed_s: float) -> StageStats:
        row, queues = StageStats(**asdict(self)), self.watched()
        row.queued = sum(map(len, queues))
        row.fill = min(1.0, sum(queue.fullness() for queue in queues) / max(1, len(queues)))
        row.rate = self.items / elapsed_s if elapsed_s else 0.0
        row._non_samples = self._non_samples
        return row


_COLUMNS = {
    "items": ",",
    "skipped": ",",
    "skipped_files": ",",
    "retries": ",",
    "busy_s": ".2f",
    "wait_s": ".2f",
    "queued": ",",
    "fill": ".0%",
    "rate": ",.1f",
}


class Stats(dict[str, StageStats]):
    """Each stage's name to its `StageStats`. Prints as a table, and then its `advice`."""

    elapsed_s = 0.0  # While a pass was running.
    waited_s = 0.0  # The part of that in which the consumer waited.
    bottleneck: str | None = None  # A stage's name. None if it is the consumer, or no single stage.
    advice = ""
    inputs: Mapping[str, dict[str, InputStats]] = MappingProxyType({})  # By the mix, then by name.

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        inputs = {
            mix: {name: asdict(each) for name, each in given.items()}
            for mix, given in self.inputs.items()
        }
        return {
            "elapsed_s": self.elapsed_s,
            "waited_s": self.waited_s,
            "bottleneck": self.bottleneck,
            "advice": self.advice,
            "stages": {name: asdict(stage) for name, stage in self.items()},
            **({"inputs": inputs} if inputs else {}),
        }

    def __str__(self) -> str:
        rows = [["stage", *_COLUMNS]]
        for name, stage in self.items():
            rows.append([name, *(format(getattr(stage, c), spec) for c, spec in _COLUMNS.items())])
        lines = _table(rows)
        for mix, given in self.inputs.items():
            rows = [
                [escaped(n), f"{i.items:,}", f"{i.size:,.0f}", f"{i.laps:,}"]
                for n, i in given.items()
            ]
            lines += _table([[f"input of {mix}", "items", "size", "laps"], *rows])
        waited = f"The consumer waited {self.waited_s:.2f} s of {self.elapsed_s:.2f} s."
        return "\n".join([*lines, waited, self.advice]).rstrip()


def _table(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
