"""Finds how many async calls to run at once, by trying more for as long as that is faster."""

import math
from time import monotonic

from asyncpipe.engine import machine

FIRST_LIMIT = 64
_LIMIT_WHILE_SILENT = 256
_MOST = 1024
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 4.0
_WORTH_IT = 0.25  # The part of what more calls could gain that they must.
_IDLE, _IN_USE = 0.25, 0.6  # Parts of the places that are taken, on average.
_FULL_LOAD = 0.95
_FULL_ROUNDS = 4  # In a row, before the limit is lowered.
_HEADROOM = 1.5  # A loop that has more replies in each turn spends less on each.
_KEPT = 2.0  # Times the places that its rate would need if no call queued for the loop.
_SHORTEST_ROUND = 0.05
_FIRST_REST = 1.0
_LONGEST_REST = 30.0


class Tuner:
    """It judges in rounds, of at least one call for each place, and lasts from pass to pass."""

    def __init__(self) -> None:
        self._most = self._ceiling = max(1, min(_MOST, machine.open_files() // 4))
        self._fails_anyway = False
        self.limit = min(FIRST_LIMIT, self._most)
        self._before: tuple[int, float] | None = None  # The last limit and rate, during a trial.
        self._chances = self._full_rounds = 0
        self._rest, self._resting_until = _FIRST_REST, 0.0
        self.begin_pass()

    def begin_pass(self) -> None:
        self._since: float | None = None  # From the first reply: opening a client is no round.
        self._quickest = math.inf

    def note(self, seconds: float) -> None:
        """A call took so long."""
        if seconds < self._quickest:
            self._quickest = seconds
        if self._since is None:
            self._begin_round()
            return
        self._calls += 1
        self._busy += seconds
        if self._calls >= self.limit and (now := monotonic()) - self._since >= _SHORTEST_ROUND:
            load = (machine.thread_demand() - self._demand_before) / (now - self._since)
            self._full_rounds = self._full_rounds + 1 if load > _FULL_LOAD else 0
            used = self._busy / (self.limit * (now - self._since))
            if self._full_rounds or used < _IDLE:  # Calls queue for the loop, or few are wanted.
                self._before = None
                if used < _IDLE:  # The next busy round may be only a burst.
                    self._resting_until = max(self._resting_until, now + _FIRST_REST)
                if used < _IDLE or self._full_rounds >= _FULL_ROUNDS:
                    needed = self._quickest * self._calls / (now - self._since)
                    least = min(self.limit, max(FIRST_LIMIT, round(_KEPT * needed)))
                    self.limit = max(least, round(self.limit / _LEAST_GROWTH))
            elif used >= _IN_USE and now >= self._resting_until:
                rate = self.limit * self._calls / max(self._busy, 1e-9)  # Little's law.
                self._judge(rate, load, now)
            self._begin_round()

    @property
    def answered(self) -> bool:
        return self._since is not None

    def widen(self) -> None:
        """No call has been answered for a while, so there is nothing yet to judge by."""
        self.limit = max(self.limit, min(_LIMIT_WHILE_SILENT, self._most))

    def note_failure(self, crowded: bool) -> None:
        """A call failed, `crowded` if more were running than at first.

        That ends the tuning, unless calls fail among few too, which points to the data.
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

    def _judge(self, rate: float, load: float, now: float) -> None:
        limit, earlier = self._before or (self.limit, 0.0)
        if rate >= earlier * (1 + _WORTH_IT * (self.limit / limit - 1)):
            # Only as far as the loop has time to spare: beyond that, calls would queue for it.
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
