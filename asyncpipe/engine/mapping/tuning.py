"""Finds how many async calls to run at once.

It raises the limit when the slots are busy, the event loop is not saturated, and the previous
increase improved throughput. It lowers it when the slots are idle or the loop stays saturated.
"""

import math
from time import monotonic

from asyncpipe.engine import machine

FIRST_LIMIT = 64
_LIMIT_WHILE_SILENT = 256
_MOST = 1024
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 4.0
_WORTH_IT = 0.25  # An increase is kept if it gains this fraction of a proportional speed-up.
_IDLE, _IN_USE = 0.25, 0.6  # Average fractions of the slots that are busy.
_FULL_LOAD = 0.95  # The loop is saturated if its thread wants a core for this much of the time.
_FULL_ROUNDS = 4  # Saturated rounds in a row before the limit is lowered.
_HEADROOM = 1.5  # Growth may overshoot the loop's capacity, since a busier loop is more efficient.
_KEPT = 2.0  # Never go below this multiple of the slots that the throughput needs.
_SHORTEST_ROUND = 0.05
_FIRST_REST, _LONGEST_REST = 1.0, 30.0  # Seconds between a failed increase and the next.


class Tuner:
    """Measures in rounds of at least one call for each slot. It is kept from pass to pass."""

    def __init__(self) -> None:
        self._most = self._ceiling = max(1, min(_MOST, machine.open_files() // 4))
        self._fails_anyway = False
        self.limit = min(FIRST_LIMIT, self._most)
        self._before: tuple[int, float] | None = None  # The last limit and rate, during a trial.
        self._chances = self._full_rounds = 0
        self._rest, self._resting_until = _FIRST_REST, 0.0
        self.begin_pass()

    def begin_pass(self) -> None:
        self._since: float | None = None  # The round's start. Set-up before a reply is ignored.
        self._quickest = math.inf

    def note(self, seconds: float) -> bool:
        """Records that a call took so long. True if that ends a round, which may move the limit."""
        if seconds < self._quickest:
            self._quickest = seconds
        if self._since is None:
            self._begin_round()
            return False
        self._calls += 1
        self._busy += seconds
        if self._calls >= self.limit and (now := monotonic()) - self._since >= _SHORTEST_ROUND:
            self._end_round(now, now - self._since)
            self._begin_round()
            return True
        return False

    @property
    def answered(self) -> bool:
        return self._since is not None

    def widen(self) -> None:
        """Raises the limit without measuring, since no call has returned for a while."""
        self.limit = max(self.limit, min(_LIMIT_WHILE_SILENT, self._most))

    def note_failure(self, crowded: bool) -> None:
        """A call failed. `crowded` says that over FIRST_LIMIT calls were running.

        That may be an overloaded service, so tuning stops. If calls also fail when few are running,
        the data is the likelier cause, and tuning goes on.
        """
        self._fails_anyway = self._fails_anyway or not crowded
        first = min(FIRST_LIMIT, self._ceiling)
        self._most = self._ceiling if self._fails_anyway else first
        if crowded:
            self.limit, self._before = first, None
            self._resting_until = monotonic() + _FIRST_REST

    def _begin_round(self) -> None:
        self._since, self._demand_before = monotonic(), machine.thread_demand()
        self._calls = 0
        self._busy = 0.0

    def _end_round(self, now: float, seconds: float) -> None:
        load = (machine.thread_demand() - self._demand_before) / seconds
        self._full_rounds = self._full_rounds + 1 if load > _FULL_LOAD else 0
        used = self._busy / (self.limit * seconds)
        if self._full_rounds or used < _IDLE:
            self._before = None
            if used < _IDLE:  # The next busy round may be only a burst.
                self._resting_until = max(self._resting_until, now + _FIRST_REST)
            if used < _IDLE or self._full_rounds >= _FULL_ROUNDS:
                needed = self._quickest * self._calls / seconds
                least = min(self.limit, max(FIRST_LIMIT, round(_KEPT * needed)))
                self.limit = max(least, round(self.limit / _LEAST_GROWTH))
        elif used >= _IN_USE and now >= self._resting_until:
            rate = self.limit * self._calls / max(self._busy, 1e-9)  # Little's law.
            self._try_increase(rate, load, now)

    def _try_increase(self, rate: float, load: float, now: float) -> None:
        limit, earlier = self._before or (self.limit, 0.0)
        if rate >= earlier * (1 + _WORTH_IT * (self.limit / limit - 1)):
            # Only as far as the loop has spare time. Beyond that, calls would just wait for it.
            growth = min(_MOST_GROWTH, _HEADROOM / max(load, 1e-9), self._most / self.limit)
            self._before = (self.limit, rate) if growth >= _LEAST_GROWTH else None
            if self._before:
                self.limit = round(self.limit * growth)
            self._chances = 2  # A trial's first rounds pay for opening connections.
        elif self._chances:
            self._chances -= 1
        else:
            self.limit, self._before = limit, None
            self._resting_until, self._rest = now + self._rest, min(2 * self._rest, _LONGEST_REST)
