"""HTTP. fsspec builds the session from the user's options; requests go to aiohttp itself.

fsspec's own reads drop headers, can't seek in a stream, and report any failure as "not found".
"""

import html
import re
from collections.abc import Mapping
from functools import partial
from string import punctuation
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from asyncpipe.engine.context import Context
from asyncpipe.engine.threads import Threads
from asyncpipe.storage.backend import (
    CHUNK_BYTES,
    MAX_CONNECTIONS,
    Backend,
    Body,
    Info,
    Page,
    Query,
    Remote,
)
from asyncpipe.storage.backends.light import SMALL_BYTES, Kept, LightClient
from asyncpipe.storage.faults import LastingError, PassingError, PastEndError, refusal
from asyncpipe.storage.hedge import Hedger

_MAX_LIGHT_SITES = 16  # A list of links may name millions.
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_SITE = re.compile(r"https?://([^?#\\]*@)?[\w.:\[\]-]+", re.ASCII)
# What aiohttp sends just as it is: a plain path, or any with a query, which may be signed.
_AS_IT_IS = re.compile(r"(/[\w~-][\w.~-]*)+|/[!\"$-~]*\?[!\"$-~]+", re.ASCII)
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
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
    settings = {**options, "client_kwargs": client}
    fs = HTTPFileSystem(**settings, asynchronous=True, skip_instance_cache=True)
    return Http(ctx.threads, await fs.set_session(), fs.kwargs, options.keys() <= {"headers"})


class _Request(aiohttp.ClientRequest):
    """Quotes only what may not be sent as it is, such as a space in a redirect's target."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        if not (path := url.raw_path_qs).isascii() or " " in path:
            url = URL(quote(str(url), safe=punctuation, errors="surrogateescape"), encoded=True)
        super().__init__(method, url, **options)


class Http(Remote):
    def __init__(
        self,
        threads: Threads,
        session: aiohttp.ClientSession,
        options: Mapping[str, Any],
        may_go_light: bool,
    ) -> None:
        self.hedger = Hedger()
        self._threads = threads
        self._session = session
        self._options = dict(options)
        self._headers = {"Accept-Encoding": "identity", **self._options.pop("headers", {})}
        self._without_ranges: set[str] = set()
        self._without_head: set[str] = set()
        self._may_go_light = may_go_light
        self._kept = Kept()
        self._light: dict[str, tuple[LightClient, str]] = {}  # With the headers that aiohttp sent.

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        ranged = bool(start) or end is not None
        headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if ranged else {}
        response = await self._request("GET", url, headers)
        try:
            info, first = _describe(response)
        except BaseException:
            response.close()
            raise
        if ranged and response.status == 200 and response.headers.get("Accept-Ranges") != "bytes":
            self._without_ranges.add(_host(url))
        if self._may_go_light and not ranged:
            self._note_reply(url, response, info)
        splittable = _host(url) not in self._without_ranges
        return Body(info, first, partial(_read, response.content), response.release, splittable)

    def has_shortcut(self, url: str) -> bool:
        site, target = _split(url)
        light = self._light.get(site)
        return light is not None and light[0].ready and _AS_IT_IS.fullmatch(target) is not None

    async def get_small(self, url: str) -> bytes | None:
        site, target = _split(url)
        client, headers = self._light[site]
        return await client.get(f"GET {target} HTTP/1.1\r\n{headers}\r\n".encode())

    async def stat(self, url: str) -> Info:
        # A signature is for one method only, and some servers know no HEAD.
        if "?" not in url and _host(url) not in self._without_head:
            try:
                async with await self._request("HEAD", url, {}) as response:
                    if (info := _describe(response)[0]).size is not None:
                        return info
            except (LastingError, PermissionError):
                self._without_head.add(_host(url))
            except FileNotFoundError:
                pass
        try:
            body = await self.get(url, 0, 1, None)
        except PastEndError:  # It is empty.
            body = await self.get(url, 0, None, None)
        body.close()
        return body.info

    async def page(self, query: Query) -> Page:
        async with await self._request("GET", query.folder, {}, decode=True) as response:
            if "Content-Type" in response.headers and response.content_type != "text/html":
                return Page()
            text = await response.text(errors="ignore")
        return await self._threads.run(_links, query.folder, text)

    async def aclose(self) -> None:
        self._kept.close()
        await self._session.close()

    def _note_reply(self, url: str, response: aiohttp.ClientResponse, info: Info) -> None:
        site = _split(url)[0]
        if (
            site not in self._light
            and len(self._light) < _MAX_LIGHT_SITES
            and _SITE.fullmatch(site)
        ):
            sent = (response.history or [response])[0].request_info.headers.items()
            headers = "".join(f"{name}: {value}\r\n" for name, value in sent)
            self._light[site] = LightClient(self._threads, self._kept, site), headers
        if site in self._light:
            small = info.size is not None and info.size <= SMALL_BYTES // 2
            plain = not (info.encoding or response.history or len(self._session.cookie_jar))
            self._light[site][0].note(small and plain)

    async def _request(
        self, method: str, url: str, headers: dict[str, str], decode: bool = False
    ) -> aiohttp.ClientResponse:
        # Quoting a presigned URL again would break its signature.
        target = URL(url, encoded="?" in url and url.isascii() and " " not in url)
        # Ranges count the bytes as they are stored, so a Content-Encoding is left to the reader.
        options = {**self._options, "auto_decompress": decode, "raise_for_status": False}
        try:
            response = await self._session.request(
                method, target, headers=self._headers | headers, **options
            )
        except aiohttp.TooManyRedirects:
            raise LastingError("it redirects in a circle") from None
        except aiohttp.ClientResponseError as error:  # Its repr holds the request's headers.
            raise PassingError(f"the reply was garbled ({error.message})") from None
        if response.status not in (200, 206):
            response.release()
            raise refusal(response.status, response.reason or "", response.headers)
        return response


async def _read(content: aiohttp.StreamReader) -> bytes:
    """A chunk as it came off the socket: aiohttp's other reads join them, which is a copy."""
    while True:
        chunk, at_border = await content.readchunk()
        if chunk or not at_border:
            return chunk


def _describe(response: aiohttp.ClientResponse) -> tuple[Info, int]:
    """The object, and where in it this reply starts."""
    headers = response.headers
    start, length = 0, headers.get("Content-Length", "")
    if response.status == 206:
        if (match := _CONTENT_RANGE.match(headers.get("Content-Range", ""))) is None:
            raise LastingError("the server sent a part without saying which")
        start, length = int(match[1]), match[2]
    size = int(length) if length.isdigit() else None
    encoding = headers.get("Content-Encoding", "").lower()
    if etag := headers.get("ETag"):
        return Info(etag, size, encoding=encoding), start
    date = headers.get("Last-Modified", "")
    # A chunked reply has no size, where a range of the same object has.
    return Info(f"{length}:{date}", size, bool(date), f":{date}", encoding), start


def _links(folder: str, text: str) -> Page:
    """What an index page links to below its own folder."""
    page = Page()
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
