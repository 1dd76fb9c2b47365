"""How ranks talk: through keys of their own in the job's rendezvous store.

It needs no process group of its own and touches none of the trainer's. No call blocks in the store,
since the trainer shares the connection: waits are polls.
"""

import asyncio
import json
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from asyncpipe.distributed.disagreement import SAME_DATASET, difference, require_agreement
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context, shared_inputs
from asyncpipe.engine.items import Items
from asyncpipe.errors import RankError

T = TypeVar("T")

FIRST_TIMEOUT = 120.0
LATER_TIMEOUT = 1800.0  # As long as torch's collectives wait: a rank may be saving, or downloading.
FIRST_POLL = 0.0002
OBJECTION = 1 << 32  # Added to a count of ranks by one that raises.
_WAIT_BEFORE_DEFERRING = 3.0
_LONGEST_DEFERRAL = 30.0  # A rank that has no first item to give is waiting meanwhile.
_DEFERRED = "deferred"
_LEFT = "left"
_STALE = "stale"

# Meetings are paired by their order in each process.
_numbers: defaultdict[str, Iterator[int]] = defaultdict(count)


class _StaleError(Exception):
    """A member's line in this meeting is from before the job was restarted."""


class _DeferredError(Exception):
    """A member stopped waiting for this meeting before the last had come."""


@dataclass(frozen=True)
class StoreConnection:
    connect: Callable[[], Any]  # Gives the store.
    prefix: str
    member: int
    size: int

    @property
    def slowest_poll(self) -> float:
        """So that a large world does not ask more than about 10,000 times a second in all."""
        return max(0.005, self.size / 10_000)


@dataclass
class Channel:
    link: StoreConnection
    timeout: float | None
    meetings: int = 0
    first_meeting: int = -1  # Its number, which is the same on all ranks and in no other job.
    every_pass: bool = False
    wants_more: bool = False  # Whether the consumer has asked for this pass's second item.
    compared: set[tuple[str, str]] = field(default_factory=set)  # By `compare_late`.
    asked: Signal = field(default_factory=Signal)

    def meeting(self, card: Mapping[str, Any], deferred: bool) -> "StoreMeeting | None":
        self.wants_more = False
        if self.meetings and not self.every_pass:
            return None
        return StoreMeeting(self, card, deferred)

    def go_on(self) -> None:
        self.wants_more = True
        self.asked.notify()


class StoreMeeting:
    """A round is one key, to which each member appends a line."""

    def __init__(self, channel: Channel, card: Mapping[str, Any], deferred: bool) -> None:
        self.deferred = deferred
        self._channel = channel
        self._link = channel.link
        self._card = card
        self._number = -1 if deferred else next(_numbers[channel.link.prefix])
        self._round = 0  # The next that this member has not spoken in.
        self._thread: Threads | None = None
        self._store: Any = None
        self._arrived = self._ended = self._reporting = False
        self._steps = self._longest = 0

    async def wanted(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_DEFERRAL):
                await self._channel.asked.wait(lambda: self._channel.wants_more)

    async def arrive(self, ctx: Context, may_defer: bool) -> bool:
        channel = self._channel
        if self._number < 0:
            self._number = next(_numbers[self._link.prefix])
        # One thread, so that the store hears things in the order in which they were said.
        self._thread = ctx.resources.get("thread of the ranks", lambda: Threads(1))
        timeout = channel.timeout or (LATER_TIMEOUT if channel.meetings else FIRST_TIMEOUT)
        digest, what = _digest(self._card), f"start this loop. {SAME_DATASET}"
        while not self._arrived:
            await self._call(self._join, digest)
            if may_defer and timeout > _WAIT_BEFORE_DEFERRING:
                await self._defer_unless_all_come(ctx)
            try:
                digests = await self._hear(ctx, timeout, what)
                await self._call(self._say, "here")  # Only a live member can answer this.
                await self._hear(ctx, timeout, what)
                self._arrived = True
            except _StaleError:
                pass
            except _DeferredError:
                if may_defer:
                    self._number, self._round = -1, 0
                    return False
        if set(digests) != {digest}:
            await self._compare(ctx, self._card)
        return True

    async def set_out(self, ctx: Context, empty: bool) -> list[bool]:
        inputs = {f"input {name}": what for name, what in shared_inputs(ctx.memo.found).items()}
        answers = [line.split() for line in await self._ask(ctx, f"{empty:d} {_digest(inputs)}")]
        if len({digest for _, digest in answers}) > 1:
            await self._compare(ctx, inputs)
        if not self._channel.meetings:
            self._channel.first_meeting = self._number
        self._channel.meetings += 1
        self._ended = not self._channel.every_pass  # Then nobody will wait for this rank again.
        return [flag == "1" for flag, _ in answers]

    async def compare_late(self, inputs: list[tuple[str, str]]) -> None:
        assert self._thread is not None
        if new := [each for each in inputs if each not in self._channel.compared]:
            self._channel.compared.update(new)
            with suppress(RuntimeError):  # The rank that hosts the store may have finished.
                await self._thread.run(self._compare_with_first, new)

    def hold_every_pass(self) -> None:
        self._channel.every_pass = True

    async def least(self, ctx: Context, count: int) -> int:
        least = min(map(int, await self._ask(ctx, str(count))))
        self._ended = not least
        return least

    def report(self, ctx: Context, steps: int) -> None:
        # On the thread, since the consumer may hold the loop while another rank waits for this.
        assert self._thread is not None
        self._steps = steps
        if not self._reporting and steps > self._longest:
            self._reporting = True
            self._thread.submit(self._report)

    async def longest(self, ctx: Context) -> Items[int]:
        await self._call(self._end)
        known, ended = 0, 0
        while ended < self._link.size:
            patience = self._patience(ctx, self._channel.timeout or LATER_TIMEOUT)
            while (news := await self._call(self._news))[0] < self._link.size:
                if news[1] > known:
                    break
                if (pause := next(patience, None)) is None:
                    raise self._late(f"{self._link.size - news[0]} of the ranks", "go on.")
                await asyncio.sleep(pause)
            ended, known = news
            yield known, None, ()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.submit(self._leave)

    async def _call(self, fn: Callable[..., T], *args: Any) -> T:
        assert self._thread is not None
        try:
            return await self._thread.run(fn, *args)
        except RuntimeError as error:
            raise RankError(
                f"The ranks can't reach each other, most likely as one has exited: {error}"
            ) from error

    async def _defer_unless_all_come(self, ctx: Context) -> None:
        """If the last comes just then, the order of their lines decides it for everyone."""
        for pause in self._patience(ctx, _WAIT_BEFORE_DEFERRING):
            lines = await self._call(self._lines, 0)
            if len(lines) >= self._link.size or len(dict(lines)) < len(lines):
                return
            await asyncio.sleep(pause)
        await self._call(self._store.append, self._key(0), f"{self._link.member} {_DEFERRED}\n")

    async def _ask(self, ctx: Context, text: str) -> list[str]:
        await self._call(self._say, text)
        answers = await self._hear(ctx, self._channel.timeout or LATER_TIMEOUT, "go on.")
        if self._link.member == 0 and self._round > 3:  # All have read the round before.
            await self._call(self._store.delete_key, self._key(self._round - 2))
        return answers

    async def _hear(self, ctx: Context, seconds: float, what: str) -> list[str]:
        """What each member said in the round in which this one last spoke."""
        members, patience = range(self._link.size), self._patience(ctx, seconds)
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
            if (pause := next(patience, None)) is None:
                missing = sorted(set(members) - {member for member, _ in lines})
                more = f" and {len(missing) - 1} more" * (len(missing) > 1)
                raise self._late(f"rank {missing[0]}{more}", what, seconds)
            await asyncio.sleep(pause)

    async def _compare(self, ctx: Context, own: Mapping[str, Any]) -> None:
        require_agreement(map(json.loads, await self._ask(ctx, json.dumps(own))))

    def _patience(self, ctx: Context, timeout: float) -> Iterator[float]:
        """Pauses, until the consumer has waited for `timeout`. Its own pauses don't count."""
        pause, since = FIRST_POLL, time.monotonic()
        while True:
            if not ctx.starved():
                since = time.monotonic()
            elif time.monotonic() - since > timeout:
                return
            yield pause
            pause = min(1.5 * pause, self._link.slowest_poll)

    def _late(self, who: str, what: str, timeout: float | None = None) -> RankError:
        seconds = timeout or self._channel.timeout or LATER_TIMEOUT
        return RankError(
            f"Rank {self._link.member} waited {seconds:g} s for {who} to {what} If a rank is "
            "only slow, raise rank_timeout=."
        )

    # The rest runs on the thread.

    def _key(self, name: object) -> str:
        return f"{self._link.prefix}/{self._number}/{name}"

    def _say(self, text: str) -> None:
        self._store.append(self._key(self._round), f"{self._link.member} {text}\n")
        self._round += 1

    def _lines(self, round: int) -> list[tuple[int, str]]:
        pairs = (
            line.split(" ", 1) for line in self._store.get(self._key(round)).decode().split("\n")
        )
        return [(int(pair[0]), pair[1]) for pair in pairs if pair[0]]

    def _join(self, digest: str) -> None:
        """Passes over meetings that were given up, or are from before the job was restarted."""
        self._store = self._store or self._link.connect()
        while True:
            if self._round:
                self._number, self._round = next(_numbers[self._link.prefix]), 0
            self._say(digest)
            lines = self._lines(0)
            own = [n for n, (member, _) in enumerate(lines) if member == self._link.member]
            if len(own) == 1 and all(text != _LEFT for _, text in lines[: own[0]]):
                return
            self._say(_STALE)

    def _compare_with_first(self, inputs: list[tuple[str, str]]) -> None:
        for name, what in inputs:
            own = self._link.member, what
            first = json.loads(self._store.compare_set(self._key(name), "", json.dumps(own)))
            if first[1] != what:
                self._store.set(self._key("why"), why := difference(f"input {name}", first, own))
                self._store.add(self._key("ended"), OBJECTION)
                raise RankError(why)

    def _report(self) -> None:
        self._reporting = False
        self._raise_longest()
        time.sleep(self._link.slowest_poll)  # Or quick steps would keep the thread busy.

    def _raise_longest(self) -> None:
        while (steps := self._steps) > self._longest:
            expected = str(self._longest or "")
            self._longest = int(self._store.compare_set(self._key("longest"), expected, str(steps)))
            if self._longest >= steps:
                return

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._raise_longest()
            self._store.add(self._key("ended"), 1)

    def _news(self) -> tuple[int, int]:
        """How many have ended, and then the most steps, which is final if all have."""
        if (ended := self._store.add(self._key("ended"), 0)) >= OBJECTION:
            raise RankError(self._store.get(self._key("why")).decode())
        return ended, int(self._store.compare_set(self._key("longest"), "?", "").strip(b"?") or 0)

    def _leave(self) -> None:
        with suppress(RuntimeError):
            if self._round and not self._arrived:
                self._store.append(self._key(0), f"{self._link.member} {_LEFT}\n")
            if self._round and not self._ended:
                self._say(_LEFT)
                self._end()


def _digest(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
