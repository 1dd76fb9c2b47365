"""URLs as text: their kind, brace ranges and expiry, and how to show them without secrets."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{},]*(?:,[^{},]*)+))\}")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
# In `abfs://container@account`, what looks like a user is part of the object's name.
_CONTAINER = re.compile(r"\b(?:abfss?|az|wasbs?)://[\w$-]+@$")
_HTTP_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")
_SECRET_QUERY = re.compile(r"\?[^\s'\"]*(?:signature|\bsig|token)=[^\s'\"]*", re.IGNORECASE)
_SIGNING_PARAMETER = re.compile(
    r"(?<=[?&])(x-amz-[^=&]*|x-goog-[^=&]*|awsaccesskeyid|googleaccessid|signature|expires|policy"
    r"|key-pair-id|(access_)?token|sig|s[eprtv]|spr|sk[a-z]+)=[^&]*&?",
    re.IGNORECASE,
)

_HINT_OF_SIGNING = re.compile(r"sig|token|expir|policy|auth|hmac|hdnts")
_MARGIN_SECONDS = 60.0  # The server's clock may be ahead, and our loop may be late.


def is_local(url: str) -> bool:
    return "://" not in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def site_of(url: str) -> str:
    """Everything before the path, as in `https://user@host:8080`."""
    return "/".join(url.split("/", 3)[:3])


def normalise(url: str | os.PathLike[str]) -> str:
    """Local paths become absolute, so that a later change of directory does not matter."""
    text = os.fspath(url).removeprefix("file://")
    if not is_local(text):
        return text
    return os.path.abspath(os.path.expanduser(text)) + ("/" if text.endswith("/") else "")


def common_folder(patterns: tuple[str, ...]) -> str | None:
    """The deepest path that contains everything these patterns can match, if all are local."""
    if not all(map(is_local, patterns)):
        return None
    start = os.path.commonprefix([min(patterns), max(patterns)])  # noqa: RUF071
    fixed = re.split(r"[*?[{]", start)[0]
    return fixed if patterns == (fixed,) else os.path.dirname(fixed)


def split_chain(url: str) -> tuple[str, str, str]:
    """Splits an fsspec chain such as `zip://*.tar::s3://b/a.zip` around the link with the path."""
    if is_local(url) or is_http(url) or "::" not in url:
        return "", url, ""
    links = url.split("::")
    at = next(n for n, link in enumerate(links) if "://" in link)
    return (
        "".join(f"{x}::" for x in links[:at]),
        links[at],
        "".join(f"::{x}" for x in links[at + 1 :]),
    )


def name_of(url: str) -> str:
    link = split_chain(url)[1]
    name = link.partition("?")[0] if is_http(link) or "?versionId=" in link else link
    name = name.rpartition("/")[2]
    return unquote(name) if is_http(link) else name


def is_pattern(url: str) -> bool:
    """Whether its text shows `url` to be a folder or a glob. In HTTP, only `*` is a wildcard."""
    url = split_chain(url)[1].partition("?versionId=")[0]
    if is_http(url):
        return "?" not in url and ("*" in url or url.endswith("/"))
    return url.endswith("/") or "*" in url or "?" in url or "[" in url


def expand_braces(pattern: str) -> Iterator[str]:
    """Expands `{08..10}` and `{a,b}` lazily. Any other brace is part of a file's name."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, choices = match.groups()
    if choices is not None:
        parts: Iterator[str] = iter(choices.split(","))
    else:
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if padded else 0
        step = 1 if int(first) <= int(last) else -1
        parts = (str(n).zfill(width) for n in range(int(first), int(last) + step, step))
    tails = list(expand_braces(pattern[match.end() :]))
    for part in parts:
        for tail in tails:
            yield pattern[: match.start()] + part + tail


def redact(text: str) -> str:
    """A URL, or a message that quotes some, without passwords and query strings."""
    if "@" in text:
        text = _USER_INFO.sub(_keep_container, text)
    return _SECRET_QUERY.sub("", _HTTP_QUERY.sub(r"\1", text)) if "?" in text else text


def unsigned(url: str) -> str:
    """The URL without the parts that change when it is signed again. Hash it, and never show it."""
    if "@" in url:
        url = _USER_INFO.sub(_keep_container, url)
    return _SIGNING_PARAMETER.sub("", url).rstrip("?&") if "?" in url else url


def without_user(url: str) -> str:
    """Drops all of `name@`, an Azure container included, as release 0.1.0 did in its hashes."""
    return _USER_INFO.sub("", url) if "@" in url else url


def _keep_container(user: re.Match[str]) -> str:
    return user[0] if _CONTAINER.search(user.string, max(0, user.start() - 8), user.end()) else ""


def safe_seconds(url: str) -> float:
    """Seconds until the link may expire: 0 if it is signed with no date, and inf if unsigned."""
    if "?" not in url or not is_http(url):
        return math.inf
    query = {name.lower(): value for name, value in parse_qsl(url.partition("?")[2])}
    if not any(map(_HINT_OF_SIGNING.search, query)):
        return math.inf
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, _expiry(query) - time.time() - _MARGIN_SECONDS)
    return 0.0


def _expiry(query: dict[str, str]) -> float:
    for store in ("x-amz", "x-goog"):
        if f"{store}-expires" in query:
            return _timestamp(query[f"{store}-date"]) + int(query[f"{store}-expires"])
    if "sig" in query:  # Azure, where a delegated key may end before its link.
        return min(_timestamp(query["se"]), _timestamp(query.get("ske", query["se"])))
    return datetime.fromtimestamp(int(query["expires"]), UTC).timestamp()


def _timestamp(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
