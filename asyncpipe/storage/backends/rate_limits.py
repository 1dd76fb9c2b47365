"""Sites that allow so many requests in each period, and say so in a `RateLimit` header."""

from dataclasses import dataclass
from time import monotonic

import aiohttp
from yarl import URL

from asyncpipe.storage.faults import TransientError


@dataclass
class _Period:
    served: bool = False  # Since it last ran out.
    renewed_at: float = 0.0
    moving: bool = False  # Whether anything was served in the period before that.


class RateLimits:
    def __init__(self) -> None:
        self._sites: dict[tuple[str | None, int | None], _Period] = {}

    def is_limited(self, url: URL) -> bool:
        return bool(self._sites) and (url.raw_host, url.port) in self._sites

    def add(self, url: URL) -> _Period:
        return self._sites.setdefault((url.raw_host, url.port), _Period())

    def note(self, response: aiohttp.ClientResponse) -> None:
        for reply in (*response.history, response):
            if "RateLimit" in reply.headers or self.is_limited(reply.url):
                self.add(reply.url).served |= reply.status < 400

    def excuse(self, response: aiohttp.ClientResponse, error: OSError) -> None:
        """While each period serves some requests, one that has to wait its turn has not failed."""
        if response.status == 429 and "RateLimit" in response.headers:
            assert isinstance(error, TransientError)
            site = self.add(response.url)
            if monotonic() >= site.renewed_at:
                site.moving, site.served = site.served, False
                site.renewed_at = monotonic() + max(1.0, error.wait)
            error.counts = not site.moving
