"""`host=`: where a loader's pipeline runs, and why."""

import sys
from typing import Any

from asyncpipe.engine.context import current_pass
from asyncpipe.engine.local_ranks import dataloader_worker
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.stats import Stats
from asyncpipe.plan import planner
from asyncpipe.runtime.hosting import reasons
from asyncpipe.runtime.hosting.link import HostKind
from asyncpipe.runtime.hosting.process import ProcessHost

PLAIN = object()  # What "auto" means to a plain loader.

_FREE_TO_MOVE = "none of your code and nothing that it reads is tied to this one"
# When to advise a move: the share of a core that the pipeline takes, the share of the time that
# the consumer spends outside the loader, and the seconds after which start-up counts for little.
_COMPETES, _CONSUMER_WORKS, _LONG_ENOUGH = 0.05, 0.25, 2.0


class HostChoice:
    """With "auto", a pipeline that has once had to stay here stays for good."""

    def __init__(self, stage: Stage[Any], host: object, debug: bool) -> None:
        if not isinstance(host, HostKind) and host not in ("auto", "here", "process", PLAIN):
            raise (ValueError if isinstance(host, str) else TypeError)(
                f'host must be "auto", "here", "process" or a RayHost(), not {host!r}.'
            )
        self.kind = host if isinstance(host, HostKind) else ProcessHost()
        self.is_auto = host == "auto"
        self.why_here: str | None = None
        self._stage = stage
        self._is_plain: bool | None = None
        if debug or host == "here":
            self.why_here = "you passed " + ("debug=True" if debug else 'host="here"')
        elif host == PLAIN:
            self.why_here = "a plain loader() stays with its caller"
        elif not self.is_auto and (reason := reasons.why_impossible(stage)):
            raise ValueError(f'It can\'t run {self.kind.where}, since {reason}. Pass host="here".')

    def is_hosted(self) -> bool:
        """Looks at what is quick to check. Call it as each pass starts."""
        if self.is_auto and self.why_here is None:
            if _is_a_helper():
                return False
            last = planner.plan(self._stage)
            self.why_here = (
                reasons.why_impossible(last)
                or reasons.users_code(last)
                or reasons.why_it_would_differ(last)
                or reasons.why_no_gain(last)
            )
        return self.why_here is None

    def confirm(self) -> bool:
        """Looks at the rest, once. Blocks."""
        if self.is_auto and self.why_here is None and self._is_plain is None:
            self.why_here = reasons.why_not_plain(planner.plan(self._stage))
            self._is_plain = self.why_here is None
        return self.why_here is None

    def describe(self) -> str:
        """Completes "It runs ..."."""
        if self.is_hosted() and self.confirm():
            return (
                f"{self.kind.where}, since {_FREE_TO_MOVE if self.is_auto else 'you asked for it'}"
            )
        return f"here, since {self.why_here or 'this process is a worker already'}"

    def advice(self, cpu_share: float, stats: Stats) -> str:
        """A sentence, if the pipeline runs here and takes enough from the consumer to be moved."""
        steps = stats.elapsed_s - stats.waited_s > _CONSUMER_WORKS * stats.elapsed_s
        if cpu_share < _COMPETES or stats.elapsed_s < _LONG_ENOUGH or not steps or _is_a_helper():
            return ""
        if reasons.why_impossible(self._stage) is not None:
            return ""
        return (
            f" The pipeline used {cpu_share:.0%} of a core in this process, where it competes with "
            f'your step for the GIL. It runs here since {self.why_here}: host="process" moves it.'
        )


def _is_a_helper() -> bool:
    """Whether this process is out of the trainer's way, or this loader is part of another."""
    in_worker = dataloader_worker() is not None or "asyncpipe_worker" in sys._xoptions
    return in_worker or current_pass.get(None) is not None
