"""Sites that allow so many requests in each period, and say so in a `RateLimit` header."""

from dataclasses import dataclass
from time import monotonic

import aiohttp
from yarl import URL

from asyncpipe.storage.faults import TransientError


@dataclass
class _Period:
    served: bool = False  # Whether any request has succeeded since the limit was last hit.
    renewed_at: float = 0.0
    progressing: bool = False  # The same, for the period before.


class RateLimits:
    def __init__(self) -> None:
        self._sites: dict[tuple[str | None, int | None], _Period] = {}

    def is_limited(self, url: URL) -> bool:
        return bool(self._sites) and (url.raw_host, url.port) in self._sites

    def add(self, url: URL) -> _Period:
        return self._sites.setdefault((url.raw_host, url.port), _Period())

    def record(self, response: aiohttp.ClientResponse) -> None:
        for reply in (*response.history, response):
            if "RateLimit" in reply.headers or self.is_limited(reply.url):
                self.add(reply.url).served |= reply.status < 400

    def excuse_throttling(self, response: aiohttp.ClientResponse, error: OSError) -> None:
        """A 429 does not count towards `retries` as long as each period serves some requests."""
        if response.status == 429 and "RateLimit" in response.headers:
            assert isinstance(error, TransientError)
            site = self.add(response.url)
            if monotonic() >= site.renewed_at:
                site.progressing, site.served = site.served, False
                site.renewed_at = monotonic() + max(1.0, error.wait)
            error.uses_a_try = not site.progressing
