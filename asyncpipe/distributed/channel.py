"""How ranks talk: through keys of our own in the job's rendezvous store.

This needs no process group of its own and touches none of the trainer's. The trainer shares the
connection, so no call may block in the store: every wait is a poll.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.errors import RankError

LATER_TIMEOUT = 1800.0  # As long as torch's collectives wait: a rank may be saving, or downloading.
_ABORTED = 1 << 32  # Added to a counter of ranks, to make all that read it raise.


@dataclass(frozen=True)
class StoreConnection:
    connect: Callable[[], Any]  # Returns the store.
    prefix: str
    member: int  # This process's rank in the group. With `rank=`, the loader's may differ.
    size: int

    @property
    def slowest_poll(self) -> float:
        """So that a large world does not poll more than about 10,000 times a second in all."""
        return max(0.005, self.size / 10_000)

    def pauses(self) -> Iterator[float]:
        """The seconds to sleep between polls, without end."""
        pause = 0.0002
        while True:
            yield pause
            pause = min(1.5 * pause, self.slowest_poll)

    def first_value(self, store: Any, key: str, value: Any) -> Any:
        """Writes `value` unless another rank was first. Returns the first rank and its value."""
        return json.loads(store.compare_set(key, "", json.dumps([self.member, value])))


@dataclass
class Channel:
    """What one dataset keeps between its meetings with the other ranks."""

    link: StoreConnection
    timeout: float | None
    meetings: int = 0
    first_meeting: int = -1  # Its number, which is the same on all ranks and in no other job.
    every_pass: bool = False  # Whether later passes meet too, and not only the first.
    wants_more: bool = False  # Whether the consumer has asked for this pass's second item.
    compared: set[tuple[str, str]] = field(default_factory=set)  # By `Meeting.compare_late`.
    asked: Signal = field(default_factory=Signal)

    def go_on(self) -> None:
        self.wants_more = True
        self.asked.notify()


def count_ranks(store: Any, key: str, add: int = 0) -> int:
    """Adds to a counter and returns it. Raises if any rank has called `abort` on it."""
    if (total := store.add(key, add)) >= _ABORTED:
        raise RankError(store.get(f"{key}/why").decode())
    return int(total)


def abort(store: Any, key: str, why: str) -> None:
    """Raises here, and on every rank that reads this counter afterwards."""
    store.set(f"{key}/why", why)
    store.add(key, _ABORTED)
    raise RankError(why)


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"The ranks can't reach each other, most likely as one has exited: {error}"
        ) from error
