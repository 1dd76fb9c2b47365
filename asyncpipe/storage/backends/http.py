"""HTTP. fsspec builds the session from the user's options; requests go to aiohttp itself.

fsspec's own reads drop headers, can't seek in a stream, and report any failure as "not found".
"""

import html
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from string import punctuation
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

import aiohttp
from aiohttp import ClientResponse, ClientSession
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from asyncpipe.engine.context import Context
from asyncpipe.storage import faults
from asyncpipe.storage.backends import base
from asyncpipe.storage.backends.base import SMALL_BYTES, Backend, Body, Info, ListPage, ListQuery
from asyncpipe.storage.backends.hedging import Hedger, is_hedge
from asyncpipe.storage.backends.rate_limits import RateLimits
from asyncpipe.storage.backends.redirects import Redirect, Redirects
from asyncpipe.storage.backends.small_objects import (
    ConnectionPool,
    SmallObjectClient,
    SmallRangeClient,
)
from asyncpipe.storage.faults import PastEndError, PermanentError, TransientError
from asyncpipe.storage.urls import site_of, unsigned

_MAX_SMALL_CLIENTS = 16  # A list of links may name millions.
_FRESH_SECONDS = 60.0  # A redirect this recent is also reused by other reads of its object.
# The statuses with which stores answer an expired signature.
_EXPIRED = re.compile(r"HTTP (400|401|403|410)[^.]*")
_MAX_ERROR_BYTES = 4 << 10
_FOR_THE_FIRST_HOST = ("auth", "cookies", "params")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_SITE = re.compile(r"https?://([^?#\\]*@)?[\w.:\[\]-]+", re.ASCII)
# Targets that aiohttp sends unchanged: a plain path, or any path with a (maybe signed) query.
_AS_IT_IS = re.compile(r"(/[\w~-][\w.~-]*)+|/[!\"$-~]*\?[!\"$-~]+", re.ASCII)
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    backend = Http(ctx, *await open_session(options))
    backend.may_use_small_client = options.keys() <= {"headers"}  # It knows no other option.
    return backend


async def open_session(options: Mapping[str, Any]) -> tuple[ClientSession, dict[str, Any]]:
    """Returns the session, and the options to pass with each request."""
    client = {
        # The default limits a whole request to five minutes, which cuts long streams.
        "timeout": aiohttp.ClientTimeout(),
        "read_bufsize": base.CHUNK_BYTES,
        "requote_redirect_url": False,  # Quoting would break a signed URL.
        "request_class": _Request,
        **options.get("client_kwargs", {}),
    }
    if "connector" not in client:
        client["connector"] = aiohttp.TCPConnector(limit=base.MAX_CONNECTIONS)
    # Headers go with each request: a session would also send them to a redirect's host.
    headers = {**dict(client.pop("headers", None) or {}), **options.get("headers", {})}
    settings = {**options, "client_kwargs": client, "headers": headers}
    fs = HTTPFileSystem(**settings, asynchronous=True, skip_instance_cache=True)
    return await fs.set_session(), fs.kwargs


class _Request(aiohttp.ClientRequest):
    """Quotes only characters that can't be sent raw, such as a space in a redirect's target."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        if not (path := url.raw_path_qs).isascii() or " " in path:
            url = URL(quote(str(url), safe=punctuation, errors="surrogateescape"), encoded=True)
        super().__init__(method, url, **options)


class OpenResponse(NamedTuple):
    response: ClientResponse
    info: Info
    start: int


class Http(Backend):
    immutable = False  # Whether a URL always means the same bytes.
    may_use_small_client = False

    def __init__(self, ctx: Context, session: ClientSession, options: Mapping[str, Any]) -> None:
        self.hedger = Hedger()
        self._threads = ctx.threads
        self._session = session
        self._options = dict(options)
        self._headers = {"Accept-Encoding": "identity", **self._options.pop("headers", {})}
        self._redirects = Redirects()
        self._rate_limits = RateLimits()
        self._without_ranges: set[str] = set()
        self._without_head: set[str] = set()
        self._pool = ConnectionPool()
        # By site, each with the headers that aiohttp sent there.
        self._small_clients: dict[str, tuple[SmallObjectClient, str]] = {}
        self._range_clients: dict[str, tuple[SmallRangeClient, str]] = {}

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        ranged = bool(start) or end is not None
        response, info, first = await self._open(url, start, end, known)
        if ranged and response.status == 200 and response.headers.get("Accept-Ranges") != "bytes":
            self._without_ranges.add(site_of(url))
        if self.may_use_small_client:
            (self._count_range if ranged else self._count_small)(url, response, info)
        splittable = site_of(url) not in self._without_ranges
        return Body(info, first, partial(_read, response.content), response.release, splittable)

    def can_get_small(self, url: str) -> bool:
        client = self._small_clients.get(site := site_of(url))
        return client is not None and client[0].ready and bool(_AS_IT_IS.fullmatch(url, len(site)))

    async def get_small(self, url: str) -> bytes | None:
        client, headers = self._small_clients[site := site_of(url)]
        return await client.get(f"GET {url[len(site) :]} HTTP/1.1\r\n{headers}\r\n".encode())

    def can_get_range(self, url: str, known: Info) -> bool:
        client = self._range_clients.get(site := site_of(url))
        return (
            client is not None
            and client[0].ready
            and known.alias is None  # Its version is an ETag.
            and not (self._redirects.get(url) or len(self._session.cookie_jar))
            and bool(_AS_IT_IS.fullmatch(url, len(site)))
        )

    async def get_range(self, url: str, start: int, end: int, known: Info) -> bytes | None:
        client, headers = self._range_clients[site := site_of(url)]
        span = f"Range: bytes={start}-{end - 1}\r\n"
        request = f"GET {url[len(site) :]} HTTP/1.1\r\n{headers}{span}\r\n".encode()
        return await client.get_range(request, start, end, known)

    async def stat(self, url: str) -> Info:
        # A signed URL is valid only for GET, and some servers don't support HEAD.
        if "?" not in url and site_of(url) not in self._without_head:
            try:
                async with await self._request("HEAD", url, {}) as response:
                    if (info := _describe(response)[0]).size is not None:
                        return info
            except (PermanentError, PermissionError):
                self._without_head.add(site_of(url))
            except FileNotFoundError:
                pass
        return await self._stat_by_get(url)

    async def page(self, query: ListQuery) -> ListPage:
        async with await self._request("GET", query.folder, {}, auto_decompress=True) as response:
            if "Content-Type" in response.headers and response.content_type != "text/html":
                return ListPage()
            text = await response.text(errors="ignore")
        return await self._threads.run(_parse_index, query.folder, text)

    async def aclose(self) -> None:
        self._pool.close()
        await self._session.close()

    async def _stat_by_get(self, url: str) -> Info:
        try:
            body = await self.get(url, 0, 1, None)
        except PastEndError:  # It is empty.
            body = await self.get(url, 0, None, None)
        body.close()
        return body.info

    async def _open(
        self, url: str, start: int, end: int | None, known: Info | None
    ) -> OpenResponse:
        # A read from byte 0 ignores an earlier redirect, since "latest" may now lead elsewhere.
        link = self._redirects.get(url) if start or known else None
        reuse = link is not None and (bool(known) or monotonic() < link.made + _FRESH_SECONDS)
        try:
            return await self._follow(url, start, end, reuse)
        except (PermissionError, PermanentError, FileNotFoundError) as error:
            if (status := _EXPIRED.match(str(error))) and known:
                raise PermissionError(
                    f"{status[0]}. The link or its credentials expired during the read, with no "
                    "request left open to finish on. Sign it for longer, and resume with the new "
                    "link, or download() it first."
                ) from None
            if status and "?" in url and unsigned(url) != url:
                raise type(error)(f"{status[0]}. The link has expired, or is not valid.") from None
            raise

    async def _follow(self, url: str, start: int, end: int | None, reuse: bool) -> OpenResponse:
        """With `reuse`, goes straight to the URL's last target, and renews it if it is refused."""
        old = self._redirects.get(url)
        if not reuse or (old is not None and not old.reusable):
            return await self._get_origin(url, start, end)
        if old is not None and (reply := await self._get_target(old, start, end)):
            return reply
        async with self._redirects.lock(url):
            if self._redirects.get(url) is old:
                if old is None or not (start or end):
                    return await self._get_origin(url, start, end)
                # Without the range, which some servers would sign into the new link.
                (await self._get_origin(url, 0, None)).response.release()
        if (new := self._redirects.get(url)) is not None:
            if reply := await self._get_target(new, start, end):
                return reply
            # If a fresh link is refused, this server's links are good for one request only.
            new.reusable = new.served or not new.is_healthy
        return await self._get_origin(url, start, end)

    async def _get_origin(self, url: str, start: int, end: int | None) -> OpenResponse:
        """Requests the URL itself, and remembers where it redirects."""
        response = await self._request("GET", url, base.range_header(start, end))
        try:
            reply, first = _describe(response)
            info = self._identify(response, reply)
        except BaseException:
            response.close()
            raise
        old, sent = self._redirects.get(url), response.request_info.headers
        is_all = response.status == 200 and (info.size or 0) < base.PART_BYTES
        if not response.history or (is_all and old is None and not self.immutable):
            self._redirects.put(url, None)
        elif old is None or old.reusable:
            headers = {name: text for name, text in self._headers.items() if sent.get(name) == text}
            self._redirects.put(url, Redirect(str(response.url), headers, reply, info))
        return OpenResponse(response, info, first)

    async def _get_target(self, link: Redirect, start: int, end: int | None) -> OpenResponse | None:
        """Requests a remembered target. Returns None if a new one is needed."""
        if not link.is_healthy:
            return None
        try:
            wanted = base.range_header(start, end)
            response = await self._request("GET", link.url, wanted, link=link)
        except PastEndError:
            raise
        except (PermanentError, PermissionError, FileNotFoundError):
            return None
        except BaseException:
            link.failures += not is_hedge.get()
            raise
        with suppress(PermanentError):
            reply, first = _describe(response)
            if reply.matches(link.reply):  # Some answer an expired link with a web page.
                link.failures, link.served = 0, True
                return OpenResponse(response, link.info, first)
        response.close()
        return None

    def _identify(self, response: ClientResponse, reply: Info) -> Info:
        """For a subclass that knows a better version than the final reply's."""
        return reply

    def _count_small(self, url: str, response: ClientResponse, info: Info) -> None:
        """Tells the site's small-object client whether it could have read this reply."""
        site, clients = site_of(url), self._small_clients
        if site not in clients and len(clients) < _MAX_SMALL_CLIENTS and _SITE.fullmatch(site):
            clients[site] = SmallObjectClient(self._threads, self._pool, site), _sent(response)
        if site in clients:
            small = info.size is not None and info.size <= SMALL_BYTES // 2
            plain = not (info.encoding or response.history or len(self._session.cookie_jar))
            # That client can't refuse a hedge, which would use up a site's rate limit.
            limited = self._rate_limits.is_limited(response.url)
            clients[site][0].record(small and plain and not limited)

    def _count_range(self, url: str, response: ClientResponse, info: Info) -> None:
        """The same for a range. What `can_get_range` rules out does not count against the site."""
        if response.history or len(self._session.cookie_jar):
            return
        site, clients = site_of(url), self._range_clients
        if site not in clients and len(clients) < _MAX_SMALL_CLIENTS and _SITE.fullmatch(site):
            if response.url != self._target(url).with_user(None):
                return  # It went to a remembered redirect's target, with headers for that host.
            headers = _sent(response, but="Range")
            clients[site] = SmallRangeClient(self._threads, self._pool, site), headers
        if site in clients and self._redirects.get(url) is None:
            limited = self._rate_limits.is_limited(response.url)
            clients[site][0].record(response.status == 206 and not limited)

    def _target(self, url: str) -> URL:
        # Quoting a presigned URL again would break its signature.
        return URL(url, encoded="?" in url and url.isascii() and " " not in url)

    async def _request(
        self, method: str, url: str, headers: dict[str, str], **options: Any
    ) -> ClientResponse:
        link: Redirect | None = options.pop("link", None)
        # Ranges count the bytes as they are stored, so a Content-Encoding is left to the reader.
        options = {**self._options, "auto_decompress": False, "raise_for_status": False, **options}
        if link is None:
            target, headers = self._target(url), self._headers | headers
        else:
            target, headers = URL(url, encoded=True), link.headers | headers
            options |= dict.fromkeys(_FOR_THE_FIRST_HOST) | {"allow_redirects": False}
        if is_hedge.get() and self._rate_limits.is_limited(target):
            raise TransientError("hedges are not sent to a rate-limited site")
        try:
            response = await self._session.request(method, target, headers=headers, **options)
        except aiohttp.TooManyRedirects:
            raise PermanentError("it redirects in a circle") from None
        except aiohttp.ClientResponseError as error:  # Its repr holds the request's headers.
            raise TransientError(f"the reply was garbled ({error.message})") from None
        self._rate_limits.record(response)
        if response.status in (200, 206):
            return response
        async with response:
            # With these statuses, only the code in S3's body shows that a retry may help.
            has_code = response.status in (400, 403, 409)
            text = await _read_some(response.content) if has_code else ""
        raise self._http_error(response, faults.error_code(text) or response.reason or "")

    def _http_error(self, response: ClientResponse, detail: str) -> OSError:
        error = faults.http_error(response.status, detail, response.headers)
        self._rate_limits.excuse_throttling(response, error)
        return error


def _sent(response: ClientResponse, but: str = "") -> str:
    """The header lines of its first request."""
    sent = (response.history or [response])[0].request_info.headers.items()
    return "".join(f"{name}: {value}\r\n" for name, value in sent if name != but)


async def _read(content: aiohttp.StreamReader) -> bytes:
    """A chunk as it came off the socket: aiohttp's other reads join them, which is a copy."""
    while True:
        chunk, at_border = await content.readchunk()
        if chunk or not at_border:
            return chunk


async def _read_some(content: aiohttp.StreamReader) -> str:
    text = b""
    with suppress(aiohttp.ClientError):
        while len(text) < _MAX_ERROR_BYTES and (more := await content.read(_MAX_ERROR_BYTES)):
            text += more
    return text.decode(errors="replace")


def _describe(response: ClientResponse) -> tuple[Info, int]:
    """The object's `Info`, and the offset at which this reply starts."""
    headers = response.headers
    start, length = 0, headers.get("Content-Length", "")
    if response.status == 206:
        if (match := _CONTENT_RANGE.match(headers.get("Content-Range", ""))) is None:
            raise PermanentError("the server sent a part without saying which")
        start, length = int(match[1]), match[2]
    size = int(length) if length.isdigit() else None
    encoding = headers.get("Content-Encoding", "").lower()
    if etag := headers.get("ETag"):
        return Info(etag, size, encoding=encoding), start
    date = headers.get("Last-Modified", "")
    # The alias leaves out the size, which a chunked reply lacks and a ranged reply has.
    return Info(f"{length}:{date}", size, bool(date), f":{date}", encoding), start


def _parse_index(folder: str, text: str) -> ListPage:
    """The files and folders that an HTML index page links to, below its own folder."""
    page = ListPage()
    bare = urljoin(re.sub(r"^(\w+://)[^/]*@", r"\1", folder), ".")  # Links hold no password.
    links = {urljoin(bare, html.unescape(a or b)) for a, b in _LINK.findall(text)}
    for link in links:
        name = link.removeprefix(bare)
        if name and name != link and "?" not in name and "#" not in name:
            if name.endswith("/"):
                page.folders.append(name.rstrip("/"))
            else:
                page.add_file(name, folder + name, None)
    return page
