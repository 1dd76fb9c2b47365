"""How far a pass has got. It is plain data, so it outlives the pass and its workers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asyncpipe.adapters.dataloader.variables import Values


class WorkerCursor(NamedTuple):
    """All that another process needs in order to take a worker's place."""

    values: Values  # Of its generators and counters that have moved since `worker_init_fn`.
    # The rest is for an iterable dataset, which is run again from the start of the pass.
    at_start: Values
    count: int = 0  # type: ignore[assignment]
    checksum: int = 0  # Of the latest batch.
    ended: bool = False

    @classmethod
    def before(cls, values: Values) -> WorkerCursor:
        return cls(values, values)


@dataclass
class Position:
    """The source is the sampler, or else an iterable dataset that runs in this process."""

    epoch: int
    delivered: int = 0
    seed: int | None = None  # torch's base seed for the workers.
    shared_seed: int | None = None  # Its seed for a DataPipe.
    workers: list[WorkerCursor] = field(default_factory=list)  # As of their last delivered batches.

    begun: bool = False  # If not, `seed` and `workers` are those of persistent workers.
    starts: int = 0  # Calls of iter() on the source. With workers, torch makes two.
    steps: int = 0  # Calls of next() on it.
    exhausted: bool = False
    checksum: int | None = 0  # Of all that it has given. None if another rank saved this.
    # (call, name, state): a generator as that call found it, wherever a replay could not know it.
    draws: list[tuple[int, str, Any]] = field(default_factory=list)
    at_start: Values = field(default_factory=dict)  # The source's counters and lists.

    due: dict[int, int] = field(default_factory=dict)  # Steps not yet delivered, to their workers.
    turn: int = 0  # The worker that gets the next step.
    format_2_seed: int | None = None  # In an epoch that was first saved in that format.

    def copy(self) -> Position:
        return replace(self, workers=[*self.workers], draws=[*self.draws], due={**self.due})
