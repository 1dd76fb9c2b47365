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
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.storage.backends.base import (
    CHUNK_BYTES,
    MAX_CONNECTIONS,
    PART_BYTES,
    Backend,
    Body,
    Info,
    ListPage,
    ListQuery,
    Remote,
)
from asyncpipe.storage.backends.hedging import Hedger, is_hedge
from asyncpipe.storage.backends.rate_limits import RateLimits
from asyncpipe.storage.backends.redirects import Redirect, Redirects
from asyncpipe.storage.backends.small_objects import SMALL_BYTES, ConnectionPool, SmallObjectClient
from asyncpipe.storage.faults import (
    PastEndError,
    PermanentError,
    TransientError,
    error_code,
    http_error,
)
from asyncpipe.storage.urls import unsigned

_MAX_SMALL_CLIENTS = 16  # A list of links may name millions.
_FRESH_SECONDS = 60.0  # For so long, a redirect also serves other reads of its object.
# What the stores answer to a signature that is out of date.
_EXPIRED = re.compile(r"HTTP (400|401|403|410)[^.]*")
_MAX_ERROR_BYTES = 4 << 10
_FOR_THE_FIRST_HOST = ("auth", "cookies", "params")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_SITE = re.compile(r"https?://([^?#\\]*@)?[\w.:\[\]-]+", re.ASCII)
# What aiohttp sends just as it is: a plain path, or any with a query, which may be signed.
_AS_IT_IS = re.compile(r"(/[\w~-][\w.~-]*)+|/[!\"$-~]*\?[!\"$-~]+", re.ASCII)
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    return Http(ctx.threads, *await open_session(options), options.keys() <= {"headers"})


async def open_session(options: Mapping[str, Any]) -> tuple[aiohttp.ClientSession, dict[str, Any]]:
    """And the options for each request."""
    client = {
        # The default limits a whole request to five minutes, which cuts long streams.
        "timeout": aiohttp.ClientTimeout(),
        "read_bufsize": CHUNK_BYTES,
        "requote_redirect_url": False,  # It may be a signed one.
        "request_class": _Request,
        **options.get("client_kwargs", {}),
    }
    if "connector" not in client:
        client["connector"] = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
    # A session would add its own headers to a request for a link, on whichever host that is.
    headers = {**dict(client.pop("headers", None) or {}), **options.get("headers", {})}
    settings = {**options, "client_kwargs": client, "headers": headers}
    fs = HTTPFileSystem(**settings, asynchronous=True, skip_instance_cache=True)
    return await fs.set_session(), fs.kwargs


class _Request(aiohttp.ClientRequest):
    """Quotes only what may not be sent as it is, such as a space in a redirect's target."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        if not (path := url.raw_path_qs).isascii() or " " in path:
            url = URL(quote(str(url), safe=punctuation, errors="surrogateescape"), encoded=True)
        super().__init__(method, url, **options)


class OpenResponse(NamedTuple):
    response: aiohttp.ClientResponse
    info: Info
    start: int


class Http(Remote):
    immutable = False  # Whether a URL always means the same bytes.

    def __init__(
        self,
        threads: Threads,
        session: aiohttp.ClientSession,
        options: Mapping[str, Any],
        may_use_small_client: bool,
    ) -> None:
        self.hedger = Hedger()
        self._threads = threads
        self._session = session
        self._options = dict(options)
        self._headers = {"Accept-Encoding": "identity", **self._options.pop("headers", {})}
        self._links = Redirects()
        self._rate_limits = RateLimits()
        self._without_ranges: set[str] = set()
        self._without_head: set[str] = set()
        self._may_use_small_client = may_use_small_client
        self._pool = ConnectionPool()
        self._small_clients: dict[
            str, tuple[SmallObjectClient, str]
        ] = {}  # With the headers that aiohttp sent.

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        ranged = bool(start) or end is not None
        response, info, first = await self._open(url, start, end, known)
        if ranged and response.status == 200 and response.headers.get("Accept-Ranges") != "bytes":
            self._without_ranges.add(_host(url))
        if self._may_use_small_client and not ranged:
            self._note_reply(url, response, info)
        splittable = _host(url) not in self._without_ranges
        return Body(info, first, partial(_read, response.content), response.release, splittable)

    def can_get_small(self, url: str) -> bool:
        site, target = _split(url)
        client = self._small_clients.get(site)
        return client is not None and client[0].ready and _AS_IT_IS.fullmatch(target) is not None

    async def get_small(self, url: str) -> bytes | None:
        site, target = _split(url)
        client, headers = self._small_clients[site]
        return await client.get(f"GET {target} HTTP/1.1\r\n{headers}\r\n".encode())

    async def stat(self, url: str) -> Info:
        # A signature is for one method only, and some servers know no HEAD.
        if "?" not in url and _host(url) not in self._without_head:
            try:
                async with await self._request("HEAD", url, {}) as response:
                    if (info := _describe(response)[0]).size is not None:
                        return info
            except (PermanentError, PermissionError):
                self._without_head.add(_host(url))
            except FileNotFoundError:
                pass
        return await self._stat_by_get(url)

    async def page(self, query: ListQuery) -> ListPage:
        async with await self._request("GET", query.folder, {}, auto_decompress=True) as response:
            if "Content-Type" in response.headers and response.content_type != "text/html":
                return ListPage()
            text = await response.text(errors="ignore")
        return await self._threads.run(_links, query.folder, text)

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
        # A read from the start asks again, since a name such as "latest" may have moved on.
        link = self._links.get(url) if start or known else None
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
        """From where the URL last led, for as long as that link is good."""
        old = self._links.get(url)
        if not reuse or (old is not None and not old.reusable):
            return await self._ask(url, start, end)
        if old is not None and (reply := await self._reuse(old, start, end)):
            return reply
        async with self._links.lock(url):
            if self._links.get(url) is old:
                if old is None or not (start or end):
                    return await self._ask(url, start, end)
                # Without the range, which some servers would sign into the new link.
                (await self._ask(url, 0, None)).response.release()
        if (new := self._links.get(url)) is not None:
            if reply := await self._reuse(new, start, end):
                return reply
            new.reusable = new.served or not new.is_healthy  # Else it was for one request only.
        return await self._ask(url, start, end)

    async def _ask(self, url: str, start: int, end: int | None) -> OpenResponse:
        """The URL itself. Notes where it leads."""
        response = await self._request("GET", url, _range(start, end))
        try:
            reply, first = _describe(response)
            info = self._identify(response, reply)
        except BaseException:
            response.close()
            raise
        old, sent = self._links.get(url), response.request_info.headers
        is_all = response.status == 200 and (info.size or 0) < PART_BYTES
        if not response.history or (is_all and old is None and not self.immutable):
            self._links.put(url, None)
        elif old is None or old.reusable:
            headers = {name: text for name, text in self._headers.items() if sent.get(name) == text}
            self._links.put(url, Redirect(str(response.url), headers, reply, info))
        return OpenResponse(response, info, first)

    async def _reuse(self, link: Redirect, start: int, end: int | None) -> OpenResponse | None:
        """None if it takes a new link."""
        if not link.is_healthy:
            return None
        try:
            response = await self._request("GET", link.url, _range(start, end), link=link)
        except PastEndError:
            raise
        except (PermanentError, PermissionError, FileNotFoundError):
            return None
        except BaseException:
            link.failures += not is_hedge.get()
            raise
        with suppress(PermanentError):
            reply, first = _describe(response)
            if reply[:2] == link.reply[:2]:  # Some answer an expired link with a page.
                link.failures, link.served = 0, True
                return OpenResponse(response, link.info, first)
        response.close()
        return None

    def _identify(self, response: aiohttp.ClientResponse, reply: Info) -> Info:
        return reply

    def _note_reply(self, url: str, response: aiohttp.ClientResponse, info: Info) -> None:
        site = _split(url)[0]
        if (
            site not in self._small_clients
            and len(self._small_clients) < _MAX_SMALL_CLIENTS
            and _SITE.fullmatch(site)
        ):
            sent = (response.history or [response])[0].request_info.headers.items()
            headers = "".join(f"{name}: {value}\r\n" for name, value in sent)
            self._small_clients[site] = SmallObjectClient(self._threads, self._pool, site), headers
        if site in self._small_clients:
            small = info.size is not None and info.size <= SMALL_BYTES // 2
            plain = not (info.encoding or response.history or len(self._session.cookie_jar))
            # The light client's hedges would spend a site's allowance.
            self._small_clients[site][0].note(
                small and plain and not self._rate_limits.is_limited(response.url)
            )

    def _target(self, url: str) -> URL:
        # Quoting a presigned URL again would break its signature.
        return URL(url, encoded="?" in url and url.isascii() and " " not in url)

    async def _request(
        self, method: str, url: str, headers: dict[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        link: Redirect | None = options.pop("link", None)
        # Ranges count the bytes as they are stored, so a Content-Encoding is left to the reader.
        options = {**self._options, "auto_decompress": False, "raise_for_status": False, **options}
        if link is None:
            target, headers = self._target(url), self._headers | headers
        else:
            target, headers = URL(url, encoded=True), link.headers | headers
            options |= dict.fromkeys(_FOR_THE_FIRST_HOST) | {"allow_redirects": False}
        if is_hedge.get() and self._rate_limits.is_limited(target):
            raise TransientError("a hedge is not worth any of the site's allowance")
        try:
            response = await self._session.request(method, target, headers=headers, **options)
        except aiohttp.TooManyRedirects:
            raise PermanentError("it redirects in a circle") from None
        except aiohttp.ClientResponseError as error:  # Its repr holds the request's headers.
            raise TransientError(f"the reply was garbled ({error.message})") from None
        self._rate_limits.note(response)
        if response.status in (200, 206):
            return response
        async with response:
            # S3 tells only in the body that one of these will pass.
            has_code = response.status in (400, 403, 409)
            text = await _read_some(response.content) if has_code else ""
        raise self._http_error(response, error_code(text) or response.reason or "")

    def _http_error(self, response: aiohttp.ClientResponse, detail: str) -> OSError:
        error = http_error(response.status, detail, response.headers)
        self._rate_limits.excuse(response, error)
        return error


def _range(start: int, end: int | None) -> dict[str, str]:
    ranged = bool(start) or end is not None
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if ranged else {}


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


def _describe(response: aiohttp.ClientResponse) -> tuple[Info, int]:
    """The object, and where in it this reply starts."""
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
    # A chunked reply has no size, where a range of the same object has.
    return Info(f"{length}:{date}", size, bool(date), f":{date}", encoding), start


def _links(folder: str, text: str) -> ListPage:
    """What an index page links to below its own folder."""
    page = ListPage()
    scheme, _, rest = folder.partition("://")
    bare = f"{scheme}://{_host(folder).rpartition('@')[2]}/{rest.partition('/')[2]}"
    bare = urljoin(bare, ".")
    links = {urljoin(bare, html.unescape(a or b)) for a, b in _LINK.findall(text)}
    for link in links:
        name = link.removeprefix(bare)
        if name and name != link and "?" not in name and "#" not in name:
            if name.endswith("/"):
                page.folders.append(name.rstrip("/"))
            else:
                page.files.append((name, (folder + name, None)))
    return page


def _split(url: str) -> tuple[str, str]:
    """All before the path, and the rest."""
    site = "/".join(url.split("/", 3)[:3])
    return site, url[len(site) :]


def _host(url: str) -> str:
    return url.split("/", 3)[2]
