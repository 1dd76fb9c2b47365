"""Any other fsspec filesystem: on the loop if it is async, and otherwise in threads."""

import asyncio
import io
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import fsspec

from asyncpipe.engine.context import Context
from asyncpipe.engine.resources import Connections
from asyncpipe.engine.threads import Threads
from asyncpipe.storage.backend import PART_BYTES, Backend, Body, Info, Page, Query, Remote
from asyncpipe.storage.backends import cloud_pages
from asyncpipe.storage.faults import ChangedError, LastingError, wait_before_retry
from asyncpipe.storage.hedge import Hedger
from asyncpipe.storage.urls import is_http, split_chain

_STAMPS = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "created")
# Not in the versions that some saved states hold, so each has the bare size as an alias.
_MORE_STAMPS = ("LastModified", "Last-Modified", "modify", "blob_id", "sha", "CRC")
_CLOSABLE = ("_session", "service_client", "credential")
_CALLS = 32
_THREADS = 4 * _CALLS  # The rest stand in for those that a stalled call never gives back.

# Those of the running call. Azure's client leaves one open if it is cancelled while reading it.
_azure_replies: ContextVar[list[Any]] = ContextVar("asyncpipe_azure_replies")


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    threads = ctx.resources.get("filesystem threads", lambda: Threads(_THREADS))
    # Chains, and wrappers such as `dir`, claim to be async and are not.
    if scheme == "::":
        return Chain(threads, options)
    kind = await threads.run(fsspec.get_filesystem_class, scheme)
    wraps = {"fs", "fo", "target_protocol"} & options.keys()
    if wraps:
        return Chain(threads, options)
    return Native(threads, options, kind) if kind.async_impl else Blocking(threads, options)


class Filesystem(Remote):
    """fsspec can't tie a read to a version, so the version is looked up again after each."""

    opaque = True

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
                # By position: some filesystems hand every reader the same file object.
                data = await self._call(url, "cat_file", start=position, end=until)
            except Exception as error:
                if wait_before_retry(error) is None:
                    await self._check(url, info)  # It may have failed because it is shorter now.
                raise
            await self._check(url, info)
            if len(data) > until - position:  # The range was ignored.
                data = data[position:]
            position += len(data)
            return bytes(data)

        return Body(info, start, read, lambda: None)

    def has_shortcut(self, url: str) -> bool:
        return True

    async def get_small(self, url: str) -> bytes | None:
        try:
            data = await self._call(url, "cat_file", start=0, end=2 * PART_BYTES)
        except Exception as error:
            if isinstance(error, (FileNotFoundError, PermissionError)):
                raise
            if wait_before_retry(error) is not None:
                raise
            return None  # Stores refuse any range of an empty object.
        return None if len(data) == 2 * PART_BYTES else bytes(data)

    async def stat(self, url: str) -> Info:
        return _describe(await self._call(url, "info"))

    async def page(self, query: Query) -> Page:
        fs, path = await self._locate(query.folder)
        folder = path.rstrip("/") + "/" if path else ""
        entries, token = await self._list(fs, query, folder)
        return await self._threads.run(_to_page, query.folder, folder, entries, token)

    async def as_listed(self, url: str) -> str:
        return _url_of(url, "", (await self._locate(url))[1])

    async def _list(self, fs: Any, query: Query, path: str) -> cloud_pages.Listed:
        # Folder by folder, since fsspec's `find` takes one that it can't reach for an empty one.
        return await self._call(query.folder, "ls", detail=True), None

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


class Blocking(Filesystem):
    def __init__(self, threads: Threads, options: Mapping[str, Any]) -> None:
        super().__init__(threads, options)
        self.gate = asyncio.Semaphore(_CALLS)


class Chain(Blocking):
    """Read as one open file, since each call would open an archive again, and seek through it."""

    timed = False  # One call may copy a whole object, and must not be overtaken by a second.

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        file = await self._threads.open(lambda: _ChainFile(*self._find(url), start))
        read = partial(
            self._threads.run,
            file.read,
            PART_BYTES if end is None else min(PART_BYTES, end - start),
        )
        return Body(file.info, start, read, partial(self._threads.submit, file.close), False)

    async def get_small(self, url: str) -> bytes | None:
        return bytes(await self._call(url, "cat_file"))


class _ChainFile(io.RawIOBase):
    _file: Any = None

    def __init__(self, fs: Any, path: str, start: int) -> None:
        self._fs, self._path, self._at = fs, path, start
        self.info = self._look_up()
        self._file = fs.open(path, "rb")

    def read(self, size: int | None = -1, /) -> bytes:
        if isinstance(self._file, io.BytesIO):  # `memory://` hands every reader the same one.
            data = self._file.getvalue()[self._at : self._at + (size or 0)]
        else:
            if self._file.tell() != self._at:
                self._file.seek(self._at)
            data = self._file.read(size)
        if self._look_up()[:2] != self.info[:2]:
            raise ChangedError
        self._at += len(data)
        return bytes(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _look_up(self) -> Info:
        self._fs.invalidate_cache()
        return _describe(self._fs.info(self._path))


class Native(Filesystem):
    def __init__(self, threads: Threads, options: Mapping[str, Any], kind: Any) -> None:
        super().__init__(threads, options)
        self.hedger = Hedger()
        self._kind = kind
        self._instances = Connections()

    async def aclose(self) -> None:
        await self._instances.aclose()

    async def _list(self, fs: Any, query: Query, path: str) -> cloud_pages.Listed:
        paged = cloud_pages.BY_PACKAGE.get(self._kind.__module__.partition(".")[0])
        return await (paged or super()._list)(fs, query, path)

    async def _locate(self, url: str) -> tuple[Any, str]:
        in_url = self._kind._get_kwargs_from_urls(url)  # Such as a host or an account.
        instance = await self._instances.get(repr(in_url), partial(self._open, url))
        return instance.fs, self._kind._strip_protocol(url)

    async def _open(self, url: str) -> "_Instance":
        instance = await self._threads.run(_Instance, url, self._options)  # May seek credentials.
        await instance.start()
        return instance

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        fs, path = await self._locate(url)
        if method != "cat_file":
            fs.invalidate_cache()
        replies: list[Any] = []
        token = _azure_replies.set(replies)
        try:
            return await getattr(fs, f"_{method}")(path, **arguments)
        except asyncio.CancelledError:
            for reply in replies:
                reply.close()
            raise
        finally:
            _azure_replies.reset(token)
            replies.clear()  # A pooled connection keeps the context that it was opened in.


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
            # These are the only options that adlfs passes on to a download.
            getattr(self.fs, "_timeout_kwargs", {})["raw_response_hook"] = _note_azure_reply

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


def _note_azure_reply(reply: Any) -> None:
    response = reply.http_response
    inner = getattr(response, "internal_response", getattr(response, "_internal_response", None))
    if inner is not None:
        _azure_replies.get([]).append(inner)


def _describe(found: Mapping[str, Any]) -> Info:
    if found.get("type") == "directory":
        raise IsADirectoryError("it is a folder")
    size = found.get("size")
    stamp = next((name for name in _STAMPS + _MORE_STAMPS if found.get(name)), None)
    alias = f"{size}:" if stamp in _MORE_STAMPS else None
    return Info(f"{size}:{found[stamp] if stamp else ''}", size, stamp is not None, alias)


def _to_page(
    url: str, folder: str, entries: Iterable[Mapping[str, Any]], token: str | None
) -> Page:
    page = Page(next=token)
    for entry in entries:
        path, inside = entry["name"], folder.lstrip("/")
        if not path.lstrip("/").startswith(inside):
            if path.strip("/") == inside.rstrip("/"):  # The folder itself, or a file of its name.
                continue
            raise LastingError(f"the filesystem listed {path!r}, which is not in that folder")
        name = path.lstrip("/")[len(inside) :]
        if "?" in name and is_http(path):  # An index page's links that sort it.
            continue
        if entry["type"] == "directory":
            page.folders.append(name.rstrip("/"))
        else:
            page.files.append((name, (file := _url_of(url, name, path), entry.get("size"))))
            if (info := _describe(entry)).stamped:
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
