"""Checks that the ranks' training loops make between two batches, through the rendezvous store."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

from asyncpipe.distributed.channel import (
    LATER_TIMEOUT,
    StoreConnection,
    abort,
    count_ranks,
    store_errors,
)
from asyncpipe.distributed.comparison import difference
from asyncpipe.engine.local_ranks import distributed
from asyncpipe.errors import RankError

# Seconds to wait for the others in a check of epochs. After that it passes, since one rank may
# rightly run a loop that the others don't.
_GRACE = 10.0


class RankConsensus:
    """For one dataset on one rank. The number of its first `meeting` names it on all ranks."""

    def __init__(self, link: StoreConnection, meeting: int, timeout: float | None) -> None:
        self.name = link.prefix, meeting
        self.collectives = -1  # As of the latest `check_step`.
        self._link = link
        self._timeout = timeout
        self._store = link.connect()
        self._votes = 0
        self._latest: tuple[int, int] | None = None
        self._followed: Counter[tuple[int, int] | None] = Counter()

    def check_succession(self, epoch: int, meetings: int, in_step: bool) -> None:
        """Raise unless all ranks have gone from the last checked pass to the same one.

        Ranks that are not `in_step` get here at different times, so only the later ones can raise.
        """
        before, self._latest = self._latest, (epoch, meetings)
        if before != self._latest:  # One rank may repeat a pass by itself.
            self._followed[before] += 1
            name = f"after {before} {self._followed[before]}"
            self._check(name, epoch, meetings, waits=in_step or before is None)

    def check_step(self, collectives: int, epoch: int, meetings: int) -> None:
        """Raise unless all ranks that have made so many collectives are in the same pass."""
        self.collectives = collectives
        self._check(f"at {collectives}", epoch, meetings, waits=True)

    def vote(self, objection: str | None) -> None:
        """Wait for every rank's vote, and raise on all if one objects."""
        self._votes += 1
        seconds = self._timeout or LATER_TIMEOUT
        with store_errors():
            if not self._tally(self._key(f"vote {self._votes}"), objection, seconds):
                raise RankError(
                    f"Rank {self._link.member} waited {seconds:g} s for the others to take their "
                    "next batch. If a rank is only slow, raise rank_timeout=."
                )
            if self._link.member == 0:  # All have read the vote before this one.
                self._store.delete_key(self._key(f"vote {self._votes - 1}"))

    def _check(self, name: str, epoch: int, meetings: int, waits: bool) -> None:
        key, rank = self._key(name), self._link.member
        with suppress(RuntimeError):  # The rank that hosts the store may have finished.
            other, theirs = self._link.first_value(self._store, f"{key}/first", (epoch, meetings))
            objection = None
            if theirs[0] != epoch:
                objection = difference("epoch", (other, theirs[0]), (rank, epoch))
            elif theirs[1] != meetings:
                objection = (
                    f"Rank {other if theirs[1] > meetings else rank} has started more loops than "
                    f"the others, and with an unknown length all must start each together. "
                    "Peek on every rank or on none, or at pipe.loader() instead."
                )
            self._tally(key, objection, min(_GRACE, self._timeout or _GRACE) * waits)

    def _tally(self, key: str, objection: str | None, seconds: float) -> bool:
        """Casts this rank's vote. Returns whether all ranks have voted within `seconds`."""
        if objection is not None:
            abort(self._store, key, objection)
        total = count_ranks(self._store, key, add=1)
        pauses, deadline = self._link.pauses(), time.monotonic() + seconds
        while total < self._link.size and time.monotonic() < deadline:
            time.sleep(next(pauses))
            total = count_ranks(self._store, key)
        return total >= self._link.size

    def _key(self, name: str) -> str:
        return f"{self.name[0]}/{self.name[1]}/loops/{name}"


def count_collectives(group: Any = None) -> int | None:
    """How many collectives this process has entered, on `group` or on all. None if unknown."""
    if (dist := distributed()) is None:
        return 0
    groups = list(dist.distributed_c10d._world.pg_map) if group is None else [group]
    try:
        return sum(
            each._get_backend(device)._get_sequence_number_for_group()
            for each in groups
            if each.size() > 1
            for device in each._device_types
        )
    except (RuntimeError, AttributeError):  # Not every backend counts them.
        return None
