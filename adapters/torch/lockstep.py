"""Makes a dataset's ranks agree on the data, and end each epoch at the same step."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncpipe.adapters.evaluation.gate import PassReport, Purpose
from asyncpipe.adapters.torch.workers import WorkerCopies
from asyncpipe.checkpoint.state import Position
from asyncpipe.distributed.channel import Channel
from asyncpipe.distributed.consensus import RankConsensus
from asyncpipe.distributed.meeting import Meeting
from asyncpipe.distributed.shares import Shares
from asyncpipe.distributed.uneven import EvenSteps
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.stage import StageNames
from asyncpipe.errors import RankError
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.runtime.runner import Runner

_LONGEST_PEEK = 8  # A pass that is left after at most this many items is taken for a peek.


class Lockstep:
    def __init__(self, runner: Runner, copies: WorkerCopies, timeout: float | None) -> None:
        self.channel: Channel | None = None  # To the other ranks, from the first pass on.
        self.report = PassReport()  # The latest pass's.
        self.unfinished: Position | None = None  # The latest pass's, unless it ran to its end.
        self._runner = runner
        self._epochs = runner.epochs
        self._copies = copies
        self._timeout = timeout
        self._consensus: RankConsensus | None = None

    def is_divided(self) -> bool:
        with suppress(RankError):  # The first item raises it.
            return self._epochs.rank_info() != ALONE
        return False

    def is_kept(self) -> bool:
        """Whether the other ranks are at this one's step. Without a connection they need not be."""
        return self._runner.in_step and bool(self.channel or self._epochs.ranks.connection())

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Any]:
        """Add the stage that meets the other ranks, and pads or drops batches."""
        if self._epochs.rank_info() == ALONE:
            return plan
        assert isinstance(plan.upstream, Shares)
        runner, step = self._runner, self._epochs.position.delivered
        name = StageNames(runner.stage.chain()).unique("uneven")
        # A rank with no data may pad with another's only if those steps are sure to be undone.
        borrows = self.report.purpose == Purpose.TRAINERS_EVALUATION
        even: EvenSteps[Any] = EvenSteps(
            plan.upstream, runner.uneven, step, self._meeting(), borrows, name=name
        )
        runner.added_stages = [name] * (runner.uneven != "allow") + runner.added_stages[-1:]
        return replace(plan, upstream=even)

    def consensus(self, meeting: int) -> RankConsensus | None:
        """For the checks between batches, by the ranks whose first meeting had this number."""
        self._copies.catch_up()
        if (link := self._epochs.ranks.connection()) is None:
            return None
        if self._copies.ran_elsewhere:  # It was the ranks' workers that met, under this name.
            link = replace(link, prefix=f"{link.prefix}/{self._copies.name}")
        if self._consensus is None or self._consensus.name != (link.prefix, meeting):
            self._consensus = RankConsensus(link, meeting, self._timeout)
        return self._consensus

    def _meeting(self) -> Meeting | None:
        epochs, position = self._epochs, self._epochs.position
        if self._copies.made_in_worker:  # The rank's other workers each have such a dataset too.
            return None
        if self.channel is None and (link := epochs.ranks.connection()) is not None:
            self.channel = Channel(link, self._timeout)
        if (channel := self.channel) is None:
            return None
        must_match = {
            "seed": position.seed,
            "plan": epochs.signatures,
            "where the data is divided": epochs.division,
            "world_size": epochs.rank_info().world_size,
            "uneven": self._runner.uneven,
        }
        # Ranks that need not keep in step may have been saved in different epochs.
        same_epoch = self._runner.uneven != "allow" or not epochs.resumed
        if same_epoch:
            must_match |= {"epoch": position.epoch, "step": position.delivered}
        self.report.epoch = position.epoch if same_epoch else -1
        self.report.meetings = channel.meetings if channel.every_pass else 0
        # After one peek this may be another, so its first item must not wait for the other ranks.
        left, self.unfinished = self.unfinished, position
        peeked = left is not None and left.delivered <= _LONGEST_PEEK
        deferred = peeked and position.fresh and self._copies.worker is None
        return Meeting.for_pass(channel, must_match, deferred=deferred)
