"""Tells a store that is down, which no `on_error` may skip, from objects that can't be read.

The storage layer reports each object that a skipping stage asks for. When one fails, it probes the
store with a few other objects, and records the result on the error. The stage checks that error
before it delivers any later item, so a saved state never lies past samples lost to an outage.
"""

from __future__ import annotations

import asyncio
import errno
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncpipe.errors import Error, MissingPackageError, StorageError, UsageError

_HOST = re.compile(r"(?:\S*::)?([a-z][a-z0-9+.-]*://)(?:[^/?#\s]*@)?([^/?#\s]*)")
_MANY_HOSTS = 6
_MAX_HOSTS = 1024  # A list of links may name millions.
_PROBE_URLS = 3
_MIN_EVIDENCE = 3  # Fewer objects, or failures, say little about their host.
_IN_A_ROW = 10  # The failures that make an outage of a store which still serves some objects.
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)


def host_of(url: str) -> str | None:
    """The scheme with the host or bucket, and no password. None for a path."""
    match = _HOST.match(url)
    return match and match[1] + match[2]


class HostShare(NamedTuple):
    """One host has `objects` out of `total`, and the total is spread over `hosts` hosts."""

    objects: int
    total: int
    hosts: int

    def is_large(self, shards: bool) -> bool:
        return self.objects >= (10 if shards else 100)

    def is_a_store(self, host: str, shards: bool) -> bool:
        """`shards` says that each object holds many samples. docs/errors.md has the table."""
        if self.hosts == 1:
            return True
        if self.is_large(shards):
            return not is_web(host) or 8 * self.objects >= self.total
        if self.objects < 3 and not shards:
            return False
        if self.objects == 1 and self.hosts > 2 and is_web(host):
            return False
        if self.hosts < _MANY_HOSTS:
            return not is_web(host) or 5 * self.objects > self.total
        return 2 * self.objects > self.total


def is_web(host: str) -> bool:
    return host.startswith("http")


class HostCensus:
    """Counts a stage's URLs by host, to tell a store from one of many hosts in a list of links.

    It samples the sources' lists, so all ranks and resumes agree.
    """

    def __init__(self) -> None:
        self.urls: defaultdict[str, list[str]] = defaultdict(list)  # A sample, by host.
        self._objects: Counter[str] = Counter()
        self._total = 0

    def share_of(self, host: str) -> HostShare | None:
        if host not in self._objects:
            return None
        return HostShare(self._objects[host], self._total, len(self._objects))

    def add(self, item: Any, count: int) -> None:
        """Adds a sampled item that represents `count` items."""
        fields = item.values() if isinstance(item, Mapping) else item
        self._total += count
        for value in fields if isinstance(item, (Mapping, tuple, list)) else (item,):
            url = getattr(value, "url", value)
            if isinstance(url, str) and (host := host_of(url)):
                self._objects[host] += count
                self.urls[host].append(url)


class StoreFault(NamedTuple):
    """Attached to a `StorageError` whose cause may be the whole store, and not one object."""

    host: str
    seen: HostShare | None = None  # The counts at the time of the request, if the stage made it.
    down: bool | None = None  # Whether the store's other objects failed too, if any were tried.


@dataclass(slots=True)
class _HostHistory:
    asked: int = 0  # How many objects have been requested.
    served: tuple[str, ...] = ()  # The last two URLs that succeeded.
    latest_url: str = ""  # The last one requested.
    probes: int = 0
    down: bool | None = None  # The result of the latest probe.
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)
    in_a_row: int = 0
    failed_at: int = -1  # What `asked` was for its latest failure.
    latest: tuple[StoreFault, StorageError, bool] | None = None  # That one, and if it was a shard.


class OutageWatch:
    """The hosts that one run of a stage reads from."""

    def __init__(self, take_census: Callable[[], Awaitable[HostCensus]]) -> None:
        self._take_census = take_census
        self._hosts: dict[str, _HostHistory] = {}
        self._asked = 0
        self._census: HostCensus | None = None
        self._counting = asyncio.Lock()
        self._raised: weakref.ref[Error] | None = None

    def visit(self, url: str) -> WatchedRead | None:
        self._asked += 1
        if (name := host_of(url)) is None or (host := self._host(name)) is None:
            return None
        host.asked, host.latest_url = host.asked + 1, url
        return WatchedRead(self, name, url, self._seen_share(host))

    async def raise_if_outage(self, error: Error, shard: bool, follows_a_failure: bool) -> None:
        """Raises the error, if it shows an outage. A `shard` holds many samples."""
        if self._raised is not None and self._raised() is error:  # From a nested pipeline.
            raise error
        fault = next(filter(None, (getattr(each, "_fault", None) for each in _causes(error))), None)
        if fault is None or (host := self._host(fault.host)) is None:
            return
        if fault.seen is None:
            # From `ap.read` in a worker, whose successes aren't reported. Count one, if the
            # previous sample succeeded, so that this failure does not extend a run.
            step = 1 if follows_a_failure else 2
            host.asked, self._asked = host.asked + step, self._asked + step
        seen = fault.seen or self._seen_share(host)
        host.in_a_row = host.in_a_row + 1 if seen.objects == host.failed_at + 1 else 1
        host.failed_at, host.latest = seen.objects, (fault, _light_copy(error), shard)
        listed = await self._census_share(fault.host)
        share = listed or self._seen_share(host)
        if not share.is_a_store(fault.host, shard):
            return
        if fault.down:
            raise self._outage(error, f"Other objects on {fault.host} fail too")
        # The first links of a stream may not be typical of the rest.
        reliable = listed is not None or not is_web(fault.host)
        if shard and (reliable or (fault.seen and share.objects >= _MIN_EVIDENCE)):
            raise self._outage(error, f"The fault lies with {fault.host} and not with the file")
        if host.in_a_row >= _IN_A_ROW and (reliable or share.is_large(shard)):
            raise self._outage(error, f"That makes {host.in_a_row} in a row on {fault.host}")

    async def finish(self, from_start: bool, ends_in_failure: bool) -> None:
        """Raises if a store's last objects have failed, though too few to have raised yet."""
        for name, host in self._hosts.items():
            if host.latest is None or host.failed_at != host.asked:
                continue
            fault, error, shard = host.latest
            several = host.in_a_row >= _MIN_EVIDENCE
            if fault.seen is None:
                suspect = several and ends_in_failure
            else:
                suspect = several or shard or fault.down is None
            listed = await self._census_share(name)
            # The last few links of a stream say nothing of the hosts before them.
            reliable = listed is not None or not is_web(name) or (from_start and fault.seen)
            if suspect and reliable and (listed or self._seen_share(host)).is_a_store(name, shard):
                raise self._outage(error, f"Nothing more came from {name}")

    def _host(self, name: str) -> _HostHistory | None:
        if name not in self._hosts and len(self._hosts) < _MAX_HOSTS:
            self._hosts[name] = _HostHistory()
        return self._hosts.get(name)

    def _seen_share(self, host: _HostHistory) -> HostShare:
        return HostShare(host.asked, self._asked, len(self._hosts))

    async def _census_share(self, host: str) -> HostShare | None:
        async with self._counting:
            self._census = self._census or await self._take_census()
        return self._census.share_of(host)

    def _outage(self, error: Error, evidence: str) -> Error:
        error.args = (
            f"{Exception.__str__(error)}\n{evidence}, which looks like an outage or refused "
            "credentials. on_error= skips only bad data. Resume once the store serves again, or "
            "give it longer with Storage(retries=). To skip regardless, pass max_skips=None to "
            "the loader.",
        )
        for each in _causes(error):  # Drop the counts, which mean nothing to another loader.
            if isinstance(each, StorageError) and each._fault is not None:
                each._fault = StoreFault(each._fault.host)
        self._raised = weakref.ref(error)
        return error


class WatchedRead(NamedTuple):
    """One object that a stage has asked for."""

    watch: OutageWatch
    host: str
    url: str
    seen: HostShare

    def served(self) -> None:
        host = self.watch._hosts[self.host]
        if self.url not in host.served:
            host.served = (self.url, *host.served[:1])

    async def fault(self, answers: Callable[[str], Awaitable[bool]]) -> StoreFault:
        """Called after its last retry. If its host is a store, probes whether that is down."""
        host = self.watch._hosts[self.host]
        earlier = host.probes
        share = await self.watch._census_share(self.host) or self.seen
        if not share.is_a_store(self.host, shards=True):
            return StoreFault(self.host, self.seen)
        async with host.probing:
            if host.probes == earlier:  # Otherwise a probe has run since this failure: use that.
                host.probes += 1
                host.down = await self._all_fail(host, answers)
            return StoreFault(self.host, self.seen, host.down)

    async def _all_fail(
        self, host: _HostHistory, answers: Callable[[str], Awaitable[bool]]
    ) -> bool | None:
        assert self.watch._census is not None
        # Listed URLs are probed only if this one is listed: a function may sign or replace them.
        listed = self.watch._census.urls.get(self.host, [])
        spread = (listed[0], listed[-1], listed[len(listed) // 2]) if self.url in listed else ()
        known = dict.fromkeys((*host.served, *spread, host.latest_url))
        others = [url for url in known if url != self.url]
        probed = others[:_PROBE_URLS] or host.served
        for url in probed:
            if await answers(url):
                return False
        # A web host that never answered proves nothing: a stream may begin with dead links.
        return True if probed and (host.served or listed or not is_web(self.host)) else None


def is_systemic(error: Error) -> bool:
    """Whether every sample would fail, as for lack of a package, descriptors or disk space."""
    if isinstance(error, (MissingPackageError, UsageError)):
        return True
    causes = list(_causes(error))
    if any(isinstance(e, StorageError) and isinstance(e.__cause__, ImportError) for e in causes):
        return True
    return any(isinstance(each, OSError) and each.errno in _EXHAUSTED for each in causes)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """A user's function may wrap our error in its own, or in a task group's."""
    left, seen = [error], set()
    while left:
        if id(each := left.pop()) not in seen:
            seen.add(id(each))
            yield each
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            left += () if each.__cause__ is None else (each.__cause__,)


def _light_copy(error: Error) -> StorageError:
    """A copy that does not keep the item and the traceback alive."""
    copy = StorageError(Exception.__str__(error))
    copy.stage, copy.origin = error.stage, error.origin
    return copy
