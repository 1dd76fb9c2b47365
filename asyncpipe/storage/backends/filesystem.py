"""Any other fsspec filesystem: on the loop if it is async, and otherwise in threads."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import fsspec

from asyncpipe.engine.concurrency.resources import Connections
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.errors import Error
from asyncpipe.storage.backends.base import PART_BYTES, Backend, Body, Info, ListPage, ListQuery
from asyncpipe.storage.backends.content_encoding import codings, decode
from asyncpipe.storage.backends.detached import DetachedTasks
from asyncpipe.storage.backends.hedging import Hedger
from asyncpipe.storage.faults import ChangedError, PermanentError, is_transient
from asyncpipe.storage.urls import is_http, split_chain

Listed: TypeAlias = tuple[list[dict[str, Any]], str | None]  # `ls` entries, and a page token.

# The keys under which filesystems report a version. Saved states depend on this order.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "created"),
    *("LastModified", "Last-Modified", "modify", "blob_id", "sha", "CRC"),
)
_CALLS = 32
_THREADS = 4 * _CALLS  # The extra ones replace threads that are stuck in a timed-out call.

_CLOSABLE = ("_session", "service_client", "credential")


class FetchedRange(NamedTuple):
    data: bytes
    start: int  # 0 if the store ignored the range.
    encoding: str = ""
    confirmed: bool = False  # Whether the reply shows that it has the version that was asked for.


class Filesystem(Backend):
    """Calls a filesystem in threads.

    fsspec can't ask for one version of an object, so the version is looked up after each read.
    """

    hides_progress = True

    def __init__(self, ctx: Context, scheme: str, options: Mapping[str, Any]) -> None:
        self.call_limit = asyncio.Semaphore(_CALLS)
        self._threads = ctx.resources.get("filesystem threads", lambda: Threads(_THREADS))
        self._options = options

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        info = known or await self.stat(url)
        stop = min((n for n in (end, info.size) if n is not None), default=None)
        position = start

        async def read() -> bytes:
            nonlocal position
            until = position + PART_BYTES if stop is None else min(stop, position + PART_BYTES)
            if position >= until:
                return b""
            try:
                data = await self._read(url, position, until, info)
            except Exception as error:
                if not is_transient(error) and not isinstance(error, ChangedError):
                    await self._check(url, info)  # The object may have shrunk.
                raise
            position += len(data)
            return data

        return Body(info, start, read, lambda: None)

    async def get_small(self, url: str) -> bytes | None:
        try:
            part = await self._fetch(url, 0, 2 * PART_BYTES, None)
        except (FileNotFoundError, PermissionError, Error):
            raise
        except Exception as error:
            if is_transient(error):
                raise
            return None  # It may be empty, and stores refuse any range of an empty object.
        if len(part.data) == 2 * PART_BYTES:
            return None
        if codings(part.encoding):
            return await self._threads.run(decode, part.data, part.encoding, url)
        return part.data

    async def stat(self, url: str) -> Info:
        return describe(await self._call(url, "info"))

    async def page(self, query: ListQuery) -> ListPage:
        fs, path = await self._locate(query.folder)
        folder = path.rstrip("/") + "/" if path else ""
        entries, token = await self._list(fs, query, folder)
        return await self._threads.run(_to_page, query.folder, folder, entries, token)

    async def as_listed(self, url: str) -> str:
        return _url_of(url, "", (await self._locate(url))[1])

    async def _list(self, fs: Any, query: ListQuery, path: str) -> Listed:
        # Not fsspec's `find`, which treats a folder that it can't reach as empty.
        return await self._call(query.folder, "ls", detail=True), None

    async def _read(self, url: str, start: int, end: int, info: Info) -> bytes:
        part = await self._fetch(url, start, end, info)
        if not part.confirmed:
            await self._check(url, info)
        if codings(info.encoding) and not part.encoding:
            raise PermanentError(
                f"it is stored with Content-Encoding: {info.encoding}, which something on the way "
                "undid. Let the Accept-Encoding header through any proxy."
            )
        return part.data[start - part.start :]

    async def _fetch(self, url: str, start: int, end: int, info: Info | None) -> FetchedRange:
        """One request for a range of the stored bytes."""
        if info is not None and info.encoding:
            raise PermanentError(
                f"it is stored with Content-Encoding: {info.encoding}, which its filesystem would "
                "undo part by part. Put `simplecache::` before its URL."
            )
        # Not through `open`: some filesystems hand every reader the same file object.
        data = bytes(await self._call(url, "cat_file", start=start, end=end))
        return FetchedRange(data, 0 if len(data) > end - start else start)

    async def _check(self, url: str, info: Info) -> None:
        if not info.matches(await self.stat(url)):
            raise ChangedError

    async def _locate(self, url: str) -> tuple[Any, str]:
        return await self._threads.run(self._find, url)

    def _find(self, url: str) -> tuple[Any, str]:
        before, link, after = split_chain(url)
        at_root = link.endswith("://")  # fsspec would fill an empty path with the next link's.
        fs, path = fsspec.core.url_to_fs(before + link + "_" * at_root + after, **self._options)
        return fs, path[:-1] if at_root else path

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        def call() -> Any:
            fs, path = self._find(url)
            if method != "cat_file":
                fs.invalidate_cache()
            return getattr(fs, method)(path, **arguments)

        return await self._threads.run(call)


class AsyncFilesystem(Filesystem):
    """Calls an async filesystem on the loop, with one instance for each host or account."""

    def __init__(self, ctx: Context, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(ctx, scheme, options)
        self.call_limit, self.hedger = None, Hedger()
        self._kind = fsspec.get_filesystem_class(scheme)
        self._instances = Connections()
        self._detached = DetachedTasks()

    async def aclose(self) -> None:
        await self._detached.aclose()
        await self._instances.aclose()

    async def _locate(self, url: str) -> tuple[Any, str]:
        key = repr(self._kind._get_kwargs_from_urls(url))
        instance: Any = self._instances.opened.get(key)
        if instance is None:
            instance = await self._detached.run(self._instances.get, key, partial(self._open, url))
        return instance.fs, self._kind._strip_protocol(url)

    async def _open(self, url: str) -> Any:
        return await self._threads.run(_OwnedFilesystem, self._kind, url, self._options)

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        fs, path = await self._locate(url)
        if method != "cat_file":
            fs.invalidate_cache()
        return await getattr(fs, f"_{method}")(path, **arguments)


class _OwnedFilesystem:
    """An instance of `kind` for `url`, which we close ourselves, on the loop on which it runs.
    Making one blocks, since it may look for credentials."""

    def __init__(self, kind: Any, url: str, options: Mapping[str, Any]) -> None:
        # fsspec's instance cache ignores the loop.
        options = {**options, "asynchronous": True, "skip_instance_cache": True}
        bases = {base.__name__: base for base in kind.__mro__}
        if adlfs := bases.get("AzureBlobFileSystem"):
            of_scheme = options.pop(url.partition("://")[0], {})
            options = kind._get_kwargs_from_urls(url) | of_scheme | options
            self.fs = _without_finalizers(kind, adlfs)(**options)
        else:
            self.fs = fsspec.core.url_to_fs(url, **options)[0]
        if "GCSFileSystem" in bases:
            # At exit this runs on the main thread, where closing sockets can crash a busy loop.
            self.fs.close_session = lambda *_: None

    async def aclose(self) -> None:
        """fsspec has no common way to close a filesystem."""
        closers = [getattr(getattr(self.fs, name, None), "close", None) for name in _CLOSABLE]
        for close in filter(None, [getattr(self.fs, "_close_resources", None), *closers]):
            with suppress(Exception):
                await close()


class _ConnectedError(Exception):
    pass


@cache
def _without_finalizers(kind: Any, adlfs: Any) -> Any:
    """A subclass that leaves adlfs's `__init__` once it has connected, before it adds finalizers.

    They would keep each instance alive for ever, and then fail at exit for want of a loop.
    """

    class Connected(adlfs):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            with suppress(_ConnectedError):
                super().__init__(*args, **options)
            self.max_concurrency = options.get("max_concurrency") or 1  # The step that was skipped.

        def do_connect(self) -> None:
            super().do_connect()
            if not hasattr(self, "max_concurrency"):
                raise _ConnectedError

    # It goes below a user's subclass, so that their own `__init__` still runs to its end.
    return type(kind.__name__, (Connected,) if kind is adlfs else (kind, Connected), {})


def describe(found: Mapping[str, Any]) -> Info:
    """Reads what fsspec's `info` returns."""
    if found.get("type") == "directory":
        raise IsADirectoryError("it is a folder")
    size, tag = found.get("size"), next(filter(None, map(found.get, _VERSION_KEYS)), "")
    info = Info(f"{size}:{tag}", size, bool(tag), generation=found.get("generation"))
    settings = found.get("content_settings") or {}
    if codings(encoding := found.get("contentEncoding") or settings.get("content_encoding") or ""):
        # Release 0.1.0 cached such objects cut short, so they get a version that it never used.
        version = f"{info.version}:{encoding}"
        return info._replace(version=version, alias=info.version, encoding=encoding)
    return info


def look_up(fs: Any, path: str) -> Info:
    """Asks the store, and not the filesystem's cache of listings. Blocks."""
    fs.invalidate_cache()
    return describe(fs.info(path))


def ls_entry(bucket: str, name: str, size: int | None) -> dict[str, Any]:
    """An entry in the form that fsspec's `ls` gives."""
    kind = "directory" if size is None else "file"
    return {"name": f"{bucket}/{name}", "size": size, "type": kind}


def _to_page(
    url: str, folder: str, entries: Iterable[Mapping[str, Any]], token: str | None
) -> ListPage:
    page = ListPage(next=token)
    for entry in entries:
        path, inside = entry["name"], folder.lstrip("/")
        if not path.lstrip("/").startswith(inside):
            if path.strip("/") == inside.rstrip("/"):  # The folder itself, or a file of its name.
                continue
            raise PermanentError(f"the filesystem listed {path!r}, which is not in that folder")
        name = path.lstrip("/")[len(inside) :]
        if "?" in name and is_http(path):  # An index page's links that sort it.
            continue
        if entry["type"] == "directory":
            page.folders.append(name.rstrip("/"))
        else:
            info = describe(entry)
            version = info.version if info.has_version else None
            page.add_file(name, _url_of(url, name, path), info.size, version)
    return page


def _url_of(base: str, name: str, path: str) -> str:
    """The URL of the file `name` below the URL `base`. `path` is its filesystem's name for it."""
    before, link, after = split_chain(base)
    if _names_host(link):
        return before + link + name + after
    return before + (path if "://" in path else f"{link.partition('://')[0]}://{path}") + after


@lru_cache(maxsize=64)
def _names_host(link: str) -> bool:
    """Whether the URL has a host or an account, which a filesystem's own paths leave out."""
    return bool(fsspec.get_filesystem_class(link.partition("://")[0])._get_kwargs_from_urls(link))
