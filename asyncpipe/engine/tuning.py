"""Finds how many async calls to run at once, by trying more for as long as that is faster."""

from time import monotonic, thread_time

from asyncpipe.engine import machine

FIRST_LIMIT = 64
FIRST_LIMIT_OF_READS = 256
_MOST = 1024
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 4.0
_WORTH_IT = 0.25  # The part of what more calls could gain that they must.
_FULL_LOAD = 0.9
_SHORTEST_ROUND = 0.05
_FIRST_REST = 1.0
_LONGEST_REST = 30.0


class Tuner:
    """It judges in rounds, of at least one call for each place, and lasts from pass to pass."""

    def __init__(self, first: int) -> None:
        self._most = max(1, min(_MOST, machine.open_files() // 4))
        self.limit = min(first, self._most)
        self._before: tuple[int, float] | None = None  # The last limit and rate, during a trial.
        self._chances = 0
        self._rest, self._resting_until = _FIRST_REST, 0.0
        self.begin_round()

    def begin_round(self) -> None:
        self._since, self._cpu_since = monotonic(), thread_time()
        self._calls = self._held_back = 0
        self._busy = 0.0

    def note(self, seconds: float, held_back: bool) -> None:
        """A call took so long, while nearly all places were taken or not."""
        self._calls += 1
        self._busy += seconds
        self._held_back += held_back
        if self._calls >= self.limit and (now := monotonic()) - self._since >= _SHORTEST_ROUND:
            if 2 * self._held_back >= self._calls and now >= self._resting_until:
                self._judge(self.limit * self._calls / max(self._busy, 1e-9), now)  # Little's law.
            self.begin_round()

    def back_off(self, for_good: bool) -> None:
        self.limit, self._before = min(FIRST_LIMIT, self._most), None
        self._most = self.limit if for_good else self._most
        self._resting_until = monotonic() + _FIRST_REST

    def _judge(self, rate: float, now: float) -> None:
        limit, earlier = self._before or (self.limit, 0.0)
        if rate >= earlier * (1 + _WORTH_IT * (self.limit / limit - 1)):
            # Only as far as the loop has time to spare: beyond that, calls would queue for it.
            load = (thread_time() - self._cpu_since) / (now - self._since)
            growth = min(_MOST_GROWTH, _FULL_LOAD / max(load, 1e-9), self._most / self.limit)
            self._before = (self.limit, rate) if growth >= _LEAST_GROWTH else None
            if self._before:
                self.limit = round(self.limit * growth)
            elif load > _FULL_LOAD and self.limit > FIRST_LIMIT:
                self.limit = max(FIRST_LIMIT, round(self.limit / _LEAST_GROWTH))
            self._chances = 2  # A trial's first rounds pay for opening connections.
        elif self._chances:
            self._chances -= 1
        else:
            self.limit, self._before = limit, None
            self._resting_until, self._rest = now + self._rest, min(2 * self._rest, _LONGEST_REST)
