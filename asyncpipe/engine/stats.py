"""Per-stage counters, kept for the life of a loader."""

import weakref
from collections.abc import Sized
from dataclasses import dataclass, replace


@dataclass
class StageStats:
    """One stage's totals. `busy_s` adds up concurrent calls; `wait_s` is waiting for its output."""

    items: int = 0
    skipped: int = 0
    retries: int = 0
    busy_s: float = 0.0
    wait_s: float = 0.0
    queued: int = 0

    def __post_init__(self) -> None:
        self._queues: list[weakref.ref[Sized]] = []

    def watch(self, queue: Sized) -> None:
        self._queues = [*(ref for ref in self._queues if ref() is not None), weakref.ref(queue)]

    def snapshot(self) -> "StageStats":
        return replace(self, queued=sum(len(ref() or ()) for ref in self._queues))


class Stats(dict[str, StageStats]):
    """Each stage's name to its `StageStats`. Prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["stage", *self]))
        columns = ("items", "skipped", "retries", "busy_s", "wait_s", "queued")
        lines = ["stage".ljust(width) + "".join(f"{column:>11}" for column in columns)]
        for name, stage in self.items():
            values = (getattr(stage, column) for column in columns)
            cells = (f"{v:>11.2f}" if isinstance(v, float) else f"{v:>11,}" for v in values)
            lines.append(name.ljust(width) + "".join(cells))
        return "\n".join(lines)
