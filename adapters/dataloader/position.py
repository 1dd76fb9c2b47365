"""How far a pass has got. It is plain data, and a state stores these fields by name or in order."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from asyncpipe.adapters.dataloader.variables import Values


class WorkerCursor(NamedTuple):
    """All that a new process needs in order to take a worker's place."""

    values: Values  # Its generators and counters that have changed since `worker_init_fn`.
    # The rest is for an iterable dataset, which is replayed from the start of the pass.
    at_start: Values
    count: int = 0  # type: ignore[assignment]
    checksum: int = 0  # Of the latest batch.
    ended: bool = False

    @classmethod
    def starting_with(cls, values: Values) -> "WorkerCursor":
        return cls(values, values)


@dataclass
class BatchPosition:
    """Here the "source" is the sampler, or an iterable dataset if there are no workers."""

    epoch: int
    delivered: int = 0
    seed: int | None = None  # torch's base seed for the workers.
    shared_seed: int | None = None  # torch's seed for a DataPipe.
    workers: list[WorkerCursor] = field(default_factory=list)  # As of their last delivered batches.

    begun: bool = False  # If not, `seed` and `workers` are carried over by persistent workers.
    starts: int = 0  # Calls of iter() on the source. With workers, torch makes two.
    steps: int = 0  # Calls of next() on it.
    exhausted: bool = False
    checksum: int | None = 0  # Of all that it has yielded. None if another rank saved this.
    # (call number, generator's name, state): what a replay must set before it makes that call.
    draws: list[tuple[int, str, Any]] = field(default_factory=list)
    at_start: Values = field(default_factory=dict)  # The source's counters and lists at step 0.

    due: dict[int, int] = field(default_factory=dict)  # The worker of each undelivered step.
    turn: int = 0  # The worker that gets the next step.
    format_2_seed: int | None = None  # Set in an epoch that was first saved in state format 2.

    def copy(self) -> Self:
        return replace(self, workers=[*self.workers], draws=[*self.draws], due={**self.due})
