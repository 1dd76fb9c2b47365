"""A time limit on a call in a worker, where the clock can start when the call does."""

import faulthandler
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

EXIT_STATUS = 1  # faulthandler's.
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class WithDeadline:
    fn: Callable[[Any], Any]
    seconds: float

    def __call__(self, value: Any) -> Any:
        def expire(*_: object) -> None:
            raise TimeoutError(f"the call took over {self.seconds:g} s")

        signal.signal(signal.SIGALRM, expire)
        # Native code never sees the signal. Then this shows where it is stuck, and ends the worker.
        faulthandler.dump_traceback_later(self.seconds + _GRACE_SECONDS, exit=True)
        signal.setitimer(signal.ITIMER_REAL, self.seconds)
        try:
            return self.fn(value)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
