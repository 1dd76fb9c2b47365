"""Any other fsspec filesystem: on the loop if it is async, and otherwise in threads."""

import asyncio
import importlib
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias, cast

import fsspec

from asyncpipe.engine.concurrency.resources import Connections
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.errors import Error
from asyncpipe.storage.backends.base import (
    PART_BYTES,
    Backend,
    Body,
    Info,
    ListPage,
    ListQuery,
    Remote,
)
from asyncpipe.storage.backends.detached import DetachedTasks
from asyncpipe.storage.backends.hedging import Hedger
from asyncpipe.storage.content_encoding import codings
from asyncpipe.storage.faults import ChangedError, PermanentError, wait_before_retry
from asyncpipe.storage.urls import is_http, split_chain

Listed: TypeAlias = tuple[list[dict[str, Any]], str | None]  # As `ls` gives them, and what is next.

_CLOUDS = {"gcsfs": "gcs", "adlfs": "azure"}  # The modules here for these packages.
_STAMPS = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "created")
# Not in the versions that some saved states hold, so each has the bare size as an alias.
_MORE_STAMPS = ("LastModified", "Last-Modified", "modify", "blob_id", "sha", "CRC")
_CLOSABLE = ("_session", "service_client", "credential")
_CALLS = 32
_THREADS = 4 * _CALLS  # The rest stand in for those that a stalled call never gives back.


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    threads = ctx.resources.get("filesystem threads", lambda: Threads(_THREADS))

    async def store_in(name: str, *more: Any) -> Backend:
        module = await threads.run(importlib.import_module, f"{__package__}.{name}")
        return cast(Backend, module.Store(threads, options, *more))

    # Chains, and wrappers such as `dir`, claim to be async and are not.
    if scheme == "::":
        return await store_in("chain", ctx.memo.commits)
    kind = await threads.run(fsspec.get_filesystem_class, scheme)
    if {"fs", "fo", "target_protocol"} & options.keys():
        return await store_in("chain", ctx.memo.commits)
    if cloud := _CLOUDS.get(kind.__module__.partition(".")[0]):
        return await store_in(cloud, kind)
    return (
        AsyncFilesystem(threads, options, kind)
        if kind.async_impl
        else BlockingFilesystem(threads, options)
    )


class Filesystem(Remote):
    """fsspec can't tie a read to a version, so the version is looked up again after each."""

    hides_progress = True

    def __init__(self, threads: Threads, options: Mapping[str, Any]) -> None:
        self._threads = threads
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
                if wait_before_retry(error) is None and not isinstance(error, ChangedError):
                    await self._check(url, info)  # It may have failed because it is shorter now.
                raise
            position += len(data)
            return data

        return Body(info, start, read, lambda: None)

    def can_get_small(self, url: str) -> bool:
        return True

    async def get_small(self, url: str) -> bytes | None:
        try:
            return await self._read_if_small(url)
        except Exception as error:
            if isinstance(error, (FileNotFoundError, PermissionError, Error)):
                raise
            if wait_before_retry(error) is not None:
                raise
            return None  # Stores refuse any range of an empty object.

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
        # Folder by folder, since fsspec's `find` takes one that it can't reach for an empty one.
        return await self._call(query.folder, "ls", detail=True), None

    async def _read(self, url: str, start: int, end: int, info: Info) -> bytes:
        if info.encoding:
            raise PermanentError(
                f"it is stored with Content-Encoding: {info.encoding}, which its filesystem would "
                "undo part by part. Put `simplecache::` before its URL."
            )
        # By position: some filesystems hand every reader the same file object.
        data = await self._call(url, "cat_file", start=start, end=end)
        await self._check(url, info)
        return bytes(data[start:] if len(data) > end - start else data)  # It may ignore the range.

    async def _read_if_small(self, url: str) -> bytes | None:
        data = await self._call(url, "cat_file", start=0, end=2 * PART_BYTES)
        return None if len(data) == 2 * PART_BYTES else bytes(data)

    async def _check(self, url: str, info: Info) -> None:
        if (await self.stat(url))[:2] != info[:2]:
            raise ChangedError

    async def _locate(self, url: str) -> tuple[Any, str]:
        return await self._threads.run(self._find, url)

    def _find(self, url: str) -> tuple[Any, str]:
        before, link, after = split_chain(url)
        at_root = link.endswith("://")  # fsspec would take the next link's path for this one's.
        fs, path = fsspec.core.url_to_fs(before + link + "_" * at_root + after, **self._options)
        return fs, path[:-1] if at_root else path

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        def call() -> Any:
            fs, path = self._find(url)
            if method != "cat_file":
                fs.invalidate_cache()
            return getattr(fs, method)(path, **arguments)

        return await self._threads.run(call)


class BlockingFilesystem(Filesystem):
    def __init__(self, threads: Threads, options: Mapping[str, Any]) -> None:
        super().__init__(threads, options)
        self.gate = asyncio.Semaphore(_CALLS)


class AsyncFilesystem(Filesystem):
    def __init__(self, threads: Threads, options: Mapping[str, Any], kind: Any) -> None:
        super().__init__(threads, options)
        self.hedger = Hedger()
        self._kind = kind
        self._instances = Connections()
        self._detached = DetachedTasks()

    async def aclose(self) -> None:
        await self._detached.aclose()
        await self._instances.aclose()

    def _settings(self) -> Mapping[str, Any]:
        return self._options

    def _prepare(self, fs: Any) -> None:
        """Called with each new instance."""

    async def _locate(self, url: str) -> tuple[Any, str]:
        key = repr(self._kind._get_kwargs_from_urls(url))  # Such as a host or an account.
        instance: Any = self._instances.opened.get(key)
        if instance is None:
            instance = await self._detached.run(self._instances.get, key, partial(self._open, url))
        return instance.fs, self._kind._strip_protocol(url)

    async def _open(self, url: str) -> "_Instance":
        instance = await self._threads.run(_Instance, url, self._settings())  # Seeks credentials.
        await instance.start()
        self._prepare(instance.fs)
        return instance

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        fs, path = await self._locate(url)
        if method != "cat_file":
            fs.invalidate_cache()
        return await getattr(fs, f"_{method}")(path, **arguments)


class _Instance:
    """fsspec has no common way to close a filesystem."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        # fsspec's instance cache ignores the loop.
        options = {**options, "asynchronous": True, "skip_instance_cache": True}
        self.fs = fsspec.core.url_to_fs(url, **options)[0]
        # adlfs's finalizers would keep it alive, and then fail at exit for want of a loop.
        if hasattr(self.fs, "service_client"):
            for finalizer in _finalizers(self.fs):
                finalizer.detach()

    async def start(self) -> None:
        """At exit, gcsfs would close its sockets from the main thread, and crash a busy loop."""
        if any(kind.__name__ == "GCSFileSystem" for kind in type(self.fs).__mro__):
            await self.fs._set_session()  # Or its first request would add one later.
            for finalizer in _finalizers(self.fs):
                if (held := finalizer.peek()) and held[1] == self.fs.close_session:
                    finalizer.atexit = False

    async def aclose(self) -> None:
        parts = (getattr(self.fs, name, None) for name in _CLOSABLE)
        for close in (
            getattr(self.fs, "_close_resources", None),
            *(getattr(p, "close", None) for p in parts),
        ):
            if close is not None:
                with suppress(Exception):
                    await close()


def _finalizers(of: object) -> "list[weakref.finalize[Any, Any]]":
    callbacks = (reference.__callback__ for reference in weakref.getweakrefs(of))
    return [callback for callback in callbacks if isinstance(callback, weakref.finalize)]


def describe(found: Mapping[str, Any]) -> Info:
    if found.get("type") == "directory":
        raise IsADirectoryError("it is a folder")
    size = found.get("size")
    stamp = next((name for name in _STAMPS + _MORE_STAMPS if found.get(name)), None)
    version = f"{size}:{found[stamp] if stamp else ''}"
    settings = found.get("content_settings") or {}
    if codings(encoding := found.get("contentEncoding") or settings.get("content_encoding") or ""):
        # Not the version under which release 0.1.0 cached such an object, inflated and cut short.
        return Info(f"{version}:{encoding}", size, stamp is not None, version, encoding)
    return Info(version, size, stamp is not None, f"{size}:" if stamp in _MORE_STAMPS else None)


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
            page.files.append((name, (file := _url_of(url, name, path), entry.get("size"))))
            if (info := describe(entry)).has_version:
                page.versions[file] = info.version
    return page


def _url_of(base: str, name: str, path: str) -> str:
    """The URL of what is called `name` below the URL `base`, and `path` by its filesystem."""
    before, link, after = split_chain(base)
    if _names_host(link):
        return before + link + name + after
    return before + (path if "://" in path else f"{link.partition('://')[0]}://{path}") + after


@lru_cache(maxsize=64)
def _names_host(link: str) -> bool:
    """Whether the URL has a host or an account, which a filesystem's own paths leave out."""
    return bool(fsspec.get_filesystem_class(link.partition("://")[0])._get_kwargs_from_urls(link))
