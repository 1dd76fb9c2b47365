"""The meeting at which all ranks start a pass together, and later agree on its length.

It goes in rounds. A round is one key in the store, to which each rank appends a line.
"""

import asyncio
import json
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from asyncpipe.distributed.channel import LATER_TIMEOUT, Channel, abort, count_ranks, store_errors
from asyncpipe.distributed.comparison import SAME_DATASET, difference, require_agreement
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context, shared_inputs
from asyncpipe.engine.items import Items, T
from asyncpipe.errors import RankError

_FIRST_TIMEOUT = 120.0
_WAIT_BEFORE_DEFERRING = 3.0
_LONGEST_DEFERRAL = 30.0  # Bounded, since a rank with no first item is waiting meanwhile.
_DEFERRED, _LEFT, _STALE = "deferred", "left", "stale"  # Lines that break off a round.

# Each process numbers its meetings in order, and equal numbers meet.
_numbers: defaultdict[str, Iterator[int]] = defaultdict(count)


class _StaleError(Exception):
    """A member's line in this meeting is from before the job was restarted."""


class _DeferredError(Exception):
    """A member stopped waiting for this meeting before the last had come."""


class Meeting:
    """One rank's side of it, for one pass. All ranks make the same calls, except for `report`.

    A `deferred` meeting is held after the first item has been delivered. That lets one rank peek at
    the dataset alone, without waiting for ranks that are waiting for it in a collective.
    """

    def __init__(self, channel: Channel, settings: Mapping[str, Any], deferred: bool) -> None:
        self.deferred = deferred
        self.channel, channel.wants_more = channel, False
        self._link = channel.link
        self._timeout = channel.timeout or LATER_TIMEOUT
        self._settings = settings  # All ranks must have the same.
        self._number = -1 if deferred else next(_numbers[channel.link.prefix])
        self._round = 0  # The next one to which this rank will append.
        self._thread: Threads | None = None  # Set on arrival.
        self._store: Any = None
        self._arrived = self._ended = self._reporting = False
        self._steps = self._longest = 0

    async def wanted(self) -> None:
        """Waits, for a limited time, until the consumer asks for its second item."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_DEFERRAL):
                await self.channel.asked.wait(lambda: self.channel.wants_more)

    async def arrive(self, ctx: Context, may_defer: bool) -> bool:
        """Waits for the others, and checks that they run the same plan from the same position.

        False means that all ranks have deferred the meeting, and must call this again.
        """
        channel = self.channel
        if self._number < 0:
            self._number = next(_numbers[self._link.prefix])
        # One thread, so that this rank's writes reach the store in order.
        self._thread = ctx.resources.get("thread of the ranks", lambda: Threads(1))
        timeout = channel.timeout or (LATER_TIMEOUT if channel.meetings else _FIRST_TIMEOUT)
        digest, what = _digest(self._settings), f"start this loop. {SAME_DATASET}"
        while not self._arrived:
            await self._call(self._join, digest)
            if may_defer and timeout > _WAIT_BEFORE_DEFERRING:
                await self._defer_unless_all_come(ctx)
            try:
                digests = await self._gather(ctx, timeout, what)
                await self._call(self._append, "here")  # A dead run's line never gets this far.
                await self._gather(ctx, timeout, what)
                self._arrived = True
            except _StaleError:
                pass
            except _DeferredError:
                if may_defer:
                    self._number, self._round = -1, 0
                    return False
        if set(digests) != {digest}:
            await self._compare(ctx, self._settings)
        return True

    async def set_out(self, ctx: Context, empty: bool) -> list[bool]:
        """Checks that all ranks have found the same inputs. Returns which have no items."""
        inputs = {f"input {name}": what for name, what in shared_inputs(ctx.memo.found).items()}
        lines = await self._exchange(ctx, f"{empty:d} {_digest(inputs)}")
        answers = [line.split() for line in lines]
        if len({digest for _, digest in answers}) > 1:
            await self._compare(ctx, inputs)
        if not self.channel.meetings:
            self.channel.first_meeting = self._number
        self.channel.meetings += 1
        self._ended = not self.channel.every_pass  # Then nobody will wait for this rank again.
        return [flag == "1" for flag, _ in answers]

    async def compare_late(self, inputs: list[tuple[str, str]]) -> None:
        """Raises if another rank has found these inputs to differ. It waits for no rank."""
        if new := [each for each in inputs if each not in self.channel.compared]:
            self.channel.compared.update(new)
            await self._call(self._compare_with_first, new)

    async def least(self, ctx: Context, count: int) -> int:
        """The smallest of all ranks' counts."""
        least = min(map(int, await self._exchange(ctx, str(count))))
        self._ended = not least
        return least

    def report(self, ctx: Context, steps: int) -> None:
        """Publishes this rank's step count so far, without waiting."""
        # On the thread, since the consumer may block the loop while another rank waits for this.
        assert self._thread is not None
        self._steps = steps
        if not self._reporting and steps > self._longest:
            self._reporting = True
            self._thread.submit(self._report)

    async def longest(self, ctx: Context) -> Items[int]:
        """Says that this rank has ended, and yields the highest step count until all have."""
        await self._call(self._end)
        known, ended = 0, 0
        while ended < self._link.size:
            polls = self._polls(ctx, self._timeout)
            while (progress := await self._call(self._progress))[0] < self._link.size:
                if progress[1] > known:
                    break
                if (pause := next(polls, None)) is None:
                    raise self._timeout_error(
                        f"{self._link.size - progress[0]} of the ranks", "go on.", self._timeout
                    )
                await asyncio.sleep(pause)
            ended, known = progress
            yield known, None, ()

    def close(self) -> None:
        """Tells any rank that is waiting for this one that it will not come."""
        if self._thread is not None:
            self._thread.submit(self._leave)

    async def _call(self, fn: Callable[..., T], *args: Any) -> T:
        assert self._thread is not None
        with store_errors():
            return await self._thread.run(fn, *args)

    async def _defer_unless_all_come(self, ctx: Context) -> None:
        """If the last rank arrives at that moment, the order of the lines decides for all."""
        for pause in self._polls(ctx, _WAIT_BEFORE_DEFERRING):
            lines = await self._call(self._lines, 0)
            if len(lines) >= self._link.size or len(dict(lines)) < len(lines):
                return
            await asyncio.sleep(pause)
        await self._call(self._store.append, self._key(0), f"{self._link.member} {_DEFERRED}\n")

    async def _exchange(self, ctx: Context, text: str) -> list[str]:
        await self._call(self._append, text)
        answers = await self._gather(ctx, self._timeout, "go on.")
        if self._link.member == 0 and self._round > 3:  # All have read the round before.
            await self._call(self._store.delete_key, self._key(self._round - 2))
        return answers

    async def _gather(self, ctx: Context, seconds: float, what: str) -> list[str]:
        """Waits for every rank's line in the round to which this one last appended."""
        members, polls = range(self._link.size), self._polls(ctx, seconds)
        while True:
            lines = (await self._call(self._lines, self._round - 1))[: len(members)]
            if any(text == _DEFERRED for _, text in lines):
                raise _DeferredError
            if gone := [member for member, text in lines if text == _LEFT]:
                raise RankError(
                    f"Rank {gone[0]} left this loop, by an error or a break, while rank "
                    f"{self._link.member} went on. Look for its error, or break on all alike."
                )
            if len(dict(lines)) < len(lines) or any(text == _STALE for _, text in lines):
                raise _StaleError
            if len(lines) == len(members):
                return [text for _, text in sorted(lines)]
            if (pause := next(polls, None)) is None:
                missing = sorted(set(members) - {member for member, _ in lines})
                more = f" and {len(missing) - 1} more" * (len(missing) > 1)
                raise self._timeout_error(f"rank {missing[0]}{more}", what, seconds)
            await asyncio.sleep(pause)

    async def _compare(self, ctx: Context, own: Mapping[str, Any]) -> None:
        require_agreement(map(json.loads, await self._exchange(ctx, json.dumps(own))))

    def _polls(self, ctx: Context, timeout: float) -> Iterator[float]:
        """The sleeps between polls, until the consumer has waited `timeout` for an item."""
        since = time.monotonic()
        for pause in self._link.pauses():
            if not ctx.starved():
                since = time.monotonic()
            elif time.monotonic() - since > timeout:
                return
            yield pause

    def _timeout_error(self, who: str, what: str, seconds: float) -> RankError:
        return RankError(
            f"Rank {self._link.member} waited {seconds:g} s for {who} to {what} If a rank is "
            "only slow, raise rank_timeout=."
        )

    # The rest runs on the thread.

    def _key(self, name: object) -> str:
        return f"{self._link.prefix}/{self._number}/{name}"

    def _append(self, text: str) -> None:
        self._store.append(self._key(self._round), f"{self._link.member} {text}\n")
        self._round += 1

    def _lines(self, round: int) -> list[tuple[int, str]]:
        lines = self._store.get(self._key(round)).decode().split("\n")[:-1]
        return [(int(member), text) for member, text in (line.split(" ", 1) for line in lines)]

    def _join(self, digest: str) -> None:
        """Skips meetings that were abandoned, or are from before the job was restarted."""
        self._store = self._store or self._link.connect()
        while True:
            if self._round:
                self._number, self._round = next(_numbers[self._link.prefix]), 0
            self._append(digest)
            lines = self._lines(0)
            own = [n for n, (member, _) in enumerate(lines) if member == self._link.member]
            if len(own) == 1 and all(text != _LEFT for _, text in lines[: own[0]]):
                return
            self._append(_STALE)

    def _compare_with_first(self, inputs: list[tuple[str, str]]) -> None:
        with suppress(RuntimeError):  # The rank that hosts the store may have finished.
            for name, what in inputs:
                if (first := self._link.first_value(self._store, self._key(name), what))[1] != what:
                    why = difference(f"input {name}", first, (self._link.member, what))
                    abort(self._store, self._key("ended"), why)

    def _report(self) -> None:
        self._reporting = False
        self._publish_steps()
        time.sleep(self._link.slowest_poll)  # Or quick steps would keep the thread busy.

    def _publish_steps(self) -> None:
        steps = self._steps
        while steps > self._longest:
            expected = str(self._longest or "")
            self._longest = int(self._store.compare_set(self._key("longest"), expected, str(steps)))

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._publish_steps()
            self._store.add(self._key("ended"), 1)

    def _progress(self) -> tuple[int, int]:
        """How many ranks have ended, and the highest step count, which is final if all have."""
        ended = count_ranks(self._store, self._key("ended"))
        # `get` would block on a missing key. This `compare_set` never matches, so it only reads.
        return ended, int(self._store.compare_set(self._key("longest"), "?", "").strip(b"?") or 0)

    def _leave(self) -> None:
        with suppress(RuntimeError):
            if self._round and not self._arrived:
                self._store.append(self._key(0), f"{self._link.member} {_LEFT}\n")
            if self._round and not self._ended:
                self._append(_LEFT)
                self._end()


def _digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
