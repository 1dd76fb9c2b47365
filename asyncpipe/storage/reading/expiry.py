"""When a signed link expires, as far as its query tells."""

import math
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import parse_qsl

from asyncpipe.storage.urls import is_http

_SIGNING = re.compile(r"sig|token|expir|policy|auth|hmac|hdnts")
_MARGIN_SECONDS = 60.0  # The server's clock may be ahead, and our loop may be late.


def safe_seconds(url: str) -> float:
    """Seconds until the link may expire: 0 if it is signed with no date, and inf if unsigned."""
    if "?" not in url or not is_http(url):
        return math.inf
    query = {name.lower(): value for name, value in parse_qsl(url.partition("?")[2])}
    if not any(map(_SIGNING.search, query)):
        return math.inf
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, _end(query) - time.time() - _MARGIN_SECONDS)
    return 0.0


def _end(query: dict[str, str]) -> float:
    for store in ("x-amz", "x-goog"):
        if f"{store}-expires" in query:
            return _timestamp(query[f"{store}-date"]) + int(query[f"{store}-expires"])
    if "sig" in query:  # Azure, where a delegated key may end before its link.
        return min(_timestamp(query["se"]), _timestamp(query.get("ske", query["se"])))
    return datetime.fromtimestamp(int(query["expires"]), UTC).timestamp()


def _timestamp(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
