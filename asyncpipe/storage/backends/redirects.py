"""Where redirects led, so that an object's later requests can go straight there."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic
from weakref import WeakValueDictionary

from asyncpipe.storage.backends.base import Info

_MAX_LINKS = 16384  # A wide `mix` may have this many files open.
_MAX_FAILURES = 3


@dataclass
class Redirect:
    url: str
    headers: dict[str, str]  # Without the credentials that were for the redirecting host.
    reply: Info  # What the target's server said of the object.
    info: Info  # The same, with what the redirecting server added.
    made: float = field(default_factory=monotonic)
    failures: int = 0  # In a row.
    served: bool = False  # Whether it has served a request besides the one that found it.
    reusable: bool = True

    @property
    def is_healthy(self) -> bool:
        """If not, ask the first URL again, which may redirect to a better server."""
        return self.failures < _MAX_FAILURES


class Redirects:
    """Maps each URL to its redirect, and forgets the least recently used."""

    def __init__(self) -> None:
        self._links: OrderedDict[str, Redirect] = OrderedDict()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def get(self, url: str) -> Redirect | None:
        if (link := self._links.get(url)) is not None:
            self._links.move_to_end(url)
        return link

    def put(self, url: str, link: Redirect | None) -> None:
        self._links.pop(url, None)
        if link is not None:
            self._links[url] = link
            if len(self._links) > _MAX_LINKS:
                self._links.popitem(last=False)

    def lock(self, url: str) -> asyncio.Lock:
        """Held while asking for a new target, so that concurrent requests share the answer."""
        return self._locks.setdefault(url, asyncio.Lock())
