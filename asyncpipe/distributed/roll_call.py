"""What the ranks' own loops ask each other between two batches, through the rendezvous store."""

import json
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from asyncpipe.distributed.channel import FIRST_POLL, LATER_TIMEOUT, OBJECTION, StoreConnection
from asyncpipe.distributed.disagreement import difference
from asyncpipe.errors import RankError

# A rank may rightly run a loop that the others don't, so a check of epochs goes on without them.
_GRACE = 10.0


class RollCall:
    """One dataset's, on one rank. `meeting` is the number of the ranks' first over it."""

    def __init__(self, link: StoreConnection, meeting: int, timeout: float | None) -> None:
        self.name = link.prefix, meeting
        self.collectives = -1  # At the latest `check_step`.
        self._link = link
        self._timeout = timeout
        self._store = link.connect()
        self._votes = 0
        self._latest: tuple[int, int] | None = None
        self._followed: Counter[tuple[int, int] | None] = Counter()

    def check_succession(self, epoch: int, meetings: int, in_step: bool) -> None:
        """Raise unless all ranks have gone from the last checked pass to the same one.

        Ranks that are not in step come at different times, so only the later ones can raise.
        """
        before, self._latest = self._latest, (epoch, meetings)
        if before != self._latest:  # Or it is run again, which the others need not do.
            self._followed[before] += 1
            name = f"after {before} {self._followed[before]}"
            self._check(name, epoch, meetings, waits=in_step or before is None)

    def check_step(self, collectives: int, epoch: int, meetings: int) -> None:
        """Raise unless all ranks that have made so many collectives are in the same pass."""
        self.collectives = collectives
        self._check(f"at {collectives}", epoch, meetings, waits=True)

    def vote(self, objection: str | None) -> None:
        """Wait for every rank's, and raise on all if one objects."""
        self._votes += 1
        seconds = self._timeout or LATER_TIMEOUT
        try:
            if not self._tally(self._key(f"vote {self._votes}"), objection, seconds):
                raise RankError(
                    f"Rank {self._link.member} waited {seconds:g} s for the others to take their "
                    "next batch. If a rank is only slow, raise rank_timeout=."
                )
            if self._link.member == 0:  # All have read the vote before this one.
                self._store.delete_key(self._key(f"vote {self._votes - 1}"))
        except RuntimeError as error:
            raise RankError(
                f"The ranks can't reach each other, most likely as one has exited: {error}"
            ) from error

    def _check(self, name: str, epoch: int, meetings: int, waits: bool) -> None:
        key, rank = self._key(name), self._link.member
        with suppress(RuntimeError):  # The rank that hosts the store may have finished.
            own = json.dumps([rank, epoch, meetings])
            other, *theirs = json.loads(self._store.compare_set(f"{key}/first", "", own))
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
        """Whether all ranks have answered in time."""
        if objection is not None:
            self._store.set(f"{key}/why", objection)
        total = self._store.add(key, 1 if objection is None else OBJECTION)
        pause, deadline = FIRST_POLL, time.monotonic() + seconds
        while total < self._link.size:
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, self._link.slowest_poll)
            total = self._store.add(key, 0)
        if total >= OBJECTION:
            raise RankError(self._store.get(f"{key}/why").decode())
        return True

    def _key(self, name: str) -> str:
        return f"{self.name[0]}/{self.name[1]}/loops/{name}"


def collectives(dist: Any, group: Any = None) -> int | None:
    """How many this process has entered, on `group` or else on all. None if it can't be told."""
    if dist is None:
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
