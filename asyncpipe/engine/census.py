"""Counts a stage's URLs by host, to tell a store from one of many hosts in a list of links."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

_HOST = re.compile(r"(?:\S*::)?([a-z][a-z0-9+.-]*://)(?:[^/?#\s]*@)?([^/?#\s]*)")
_MANY_HOSTS = 6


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
    """Counts the hosts in a sample of the sources' lists, so all ranks and resumes agree."""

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
        for field in fields if isinstance(item, (Mapping, tuple, list)) else (item,):
            url = getattr(field, "url", field)
            if isinstance(url, str) and (host := host_of(url)):
                self._objects[host] += count
                self.urls[host].append(url)
