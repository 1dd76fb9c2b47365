"""Tells transient failures, which are retried, from permanent ones."""

import errno
import math
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from asyncpipe.errors import StorageError

_TRANSIENT_STATUSES = frozenset({408, 425, 429, *range(500, 600)} - {501, 505})
# The codes that AWS's clients retry. S3 stores also send them with status 400, 403 or 409.
_TRANSIENT_CODES = re.compile(
    r"(KMS\.)?(RequestTimeout|SlowDown\w*|Throttling|(Request|EC2)?Throttled|TooManyRequests"
    r"|(Request|Bandwidth)?LimitExceeded|ProvisionedThroughputExceeded|TransactionInProgress"
    r"|PriorRequestNotComplete|OperationAborted|InternalError|ServiceUnavailable)(Exception)?"
)
_LIMIT_FIELD = re.compile(r";\s*(\w+)=(\d+)")
_CODE = re.compile(r"<Code>([\w.]+)</Code>")
_PERMANENT_TYPES = (
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    FileExistsError,
    ValueError,  # A malformed URL, and a certificate that does not verify, among others.
)
_NETWORK_ERRORS = (
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("httpx", "TransportError"),
    ("httpx2", "TransportError"),
)
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.ESPIPE)


class TransientError(OSError):
    """Worth another try, after at least `wait` seconds."""

    uses_a_try = True  # Whether it counts towards `retries`.

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


class StalledError(TransientError):
    """Nothing was seen to arrive in time."""


class PermanentError(OSError):
    """Another try would end the same way."""


class PastEndError(PermanentError):
    """The object ends before the byte that was asked for."""


class ChangedError(PermanentError):
    """The object is no longer the one that was being read."""


def http_error(status: int, detail: str, headers: Mapping[str, str]) -> OSError:
    """The exception for an HTTP status, with its phrase or the store's code as `detail`.

    `headers` must find lower-case names.
    """
    reason = f"HTTP {status} {detail}".rstrip()
    if status in _TRANSIENT_STATUSES or _TRANSIENT_CODES.fullmatch(detail):
        return TransientError(reason, _retry_after(headers))
    if status in (401, 403):
        return PermissionError(f"{reason}. Check the credentials, and that they have not expired.")
    kinds = {404: FileNotFoundError, 410: FileNotFoundError, 416: PastEndError}
    return kinds.get(status, PermanentError)(reason)


def error_code(body: str) -> str:
    """The code in an XML error. The rest is never shown, since it may repeat a key or a token."""
    return found[1] if (found := _CODE.search(body)) else ""


def wait_before_retry(error: BaseException) -> float | None:
    """The minimum wait that the store asks for, or None if the failure is permanent."""
    if isinstance(error, TransientError):
        return error.wait
    if isinstance(error, (PermanentError, *_PERMANENT_TYPES)):
        return None
    if (status := _status(error)) is not None:
        holders = (error, getattr(error, "response", None))
        headers: Any = next(filter(None, (getattr(h, "headers", None) for h in holders)), {})
        return _retry_after(headers) if status in _TRANSIENT_STATUSES else None
    # Look at the cause: fsspec reports any HTTP failure as a missing file, zipfile as a bad zip.
    if isinstance(error, FileNotFoundError) or not _is_network_error(error):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return None if cause is None else wait_before_retry(cause)
    return 0.0


def is_transient(error: BaseException | None) -> bool:
    """Whether a retry could help. For a `StorageError`, pass its `__cause__`."""
    return error is not None and wait_before_retry(error) is not None


def is_object_error(error: BaseException) -> bool:
    """Whether a permanent failure concerns this one object, and not the whole store."""
    if isinstance(error, FileNotFoundError):
        # adlfs and fsspec's HTTP look-ups also raise this when access is denied.
        return _status(error.__cause__ or error.__context__) not in (401, 403)
    if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
        return True
    kinds = (IsADirectoryError, NotADirectoryError, PastEndError, ChangedError)
    return isinstance(error, kinds) or _status(error) in (404, 410, 416)


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, OSError):
        # gcsfs has no type for a 403.
        return error.errno not in _PERMANENT_ERRNOS and not str(error).startswith("Forbidden")
    kinds = (getattr(sys.modules.get(module), name, ()) for module, name in _NETWORK_ERRORS)
    return isinstance(error, (EOFError, *kinds))


def _status(error: Any) -> int | None:
    """The HTTP status in a client's own exception, under the names that clients give it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def replaced(url: str) -> StorageError:
    return StorageError(
        f"{url} was replaced while it was being read. Publish new data under new names."
    )


def _retry_after(headers: Mapping[str, str]) -> float:
    from email.utils import mktime_tz, parsedate_tz  # Too slow to import in every worker.

    value = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(value)
        seconds = float(value) if date is None else mktime_tz(date) - time.time()
        if math.isfinite(seconds):
            return max(0.0, seconds)
    # In `RateLimit: "api";r=0;t=55`, `r` requests are left, and the limit resets in `t` seconds.
    limits = (dict(_LIMIT_FIELD.findall(each)) for each in headers.get("ratelimit", "").split(","))
    return max((float(each.get("t", 0)) for each in limits if each.get("r") == "0"), default=0.0)
