"""A timeout that runs inside the worker, so that time spent in its queue does not count."""

import faulthandler
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

EXIT_STATUS = 1  # What faulthandler exits with.
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class WithDeadline:
    fn: Callable[[Any], Any]
    seconds: float

    def __call__(self, value: Any) -> Any:
        def expire(*_: object) -> None:
            raise TimeoutError(f"the call took over {self.seconds:g} s")

        signal.signal(signal.SIGALRM, expire)
        # The signal can't interrupt native code. For that, print the stack and end the worker.
        faulthandler.dump_traceback_later(self.seconds + _GRACE_SECONDS, exit=True)
        signal.setitimer(signal.ITIMER_REAL, self.seconds)
        try:
            return self.fn(value)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
