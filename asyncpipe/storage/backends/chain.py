"""fsspec's chains and wrappers, such as `simplecache::s3://b/a` and `zip://a::b.zip`."""

import io
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem

from asyncpipe.engine.context import Context
from asyncpipe.storage.backends.archives import Archive, Archives
from asyncpipe.storage.backends.base import PART_BYTES, Body, Info
from asyncpipe.storage.backends.filesystem import Filesystem, describe, look_up
from asyncpipe.storage.faults import ChangedError
from asyncpipe.storage.urls import split_chain

T = TypeVar("T")

# A Hub URL behind archives only. A cache is keyed by the URL, and must work offline.
_ON_THE_HUB = re.compile(r"((?:::(?:zip|tar)://[^:]*)*::)(hf://(?!buckets/).*)")


class Chain(Filesystem):
    """Keeps a file open for a whole read, since each reopening would seek through it again."""

    timed = False  # One call may copy a whole object, and a retry must not run alongside it.

    def __init__(self, ctx: Context, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(ctx, scheme, options)
        self._commits, self._commit_lock = ctx.memo.commits, threading.Lock()
        self._archives = Archives(options)

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        def open_member(archive: Archive, path: str) -> _OpenFile:
            info = describe(archive.info(path))
            return _OpenFile(archive.open(path), info, start, archive.has_changed, archive.lock)

        def open_it() -> _OpenFile:
            if _is_member(url):
                return self._with_archive(url, open_member)
            return _open_file(*self._find(url), start)

        file = await self._threads.open(open_it)
        size = PART_BYTES if end is None else min(PART_BYTES, end - start)
        read = partial(self._threads.run, file.read, size)
        return Body(file.info, start, read, partial(self._threads.submit, file.close), False)

    async def get_small(self, url: str) -> bytes | None:
        return bytes(await self._call(url, "cat_file"))

    async def stat(self, url: str) -> Info:
        info = await super().stat(url)
        return info._replace(size=None, encoding="") if info.encoding else info

    async def aclose(self) -> None:
        await self._threads.finish(self._archives.clear)

    async def _call(self, url: str, method: str, **arguments: Any) -> Any:
        if not await self._threads.run(_is_member, url):
            return await super()._call(url, method, **arguments)
        return await self._threads.run(self._with_archive, url, getattr(Archive, method))

    def _find(self, url: str) -> tuple[Any, str]:
        """The filesystem is None for an archive's member: use `_with_archive` for those."""
        if not _is_member(url):
            return super()._find(url)
        link = split_chain(url)[1]
        return None, fsspec.get_filesystem_class(link.partition("://")[0])._strip_protocol(link)

    def _with_archive(self, url: str, use: Callable[[Archive, str], T]) -> T:
        """Calls `use`. If the archive was replaced after it was opened, reopens it and retries."""
        _, link, after = split_chain(url)
        path = self._find(url)[1]
        if on_the_hub := _ON_THE_HUB.fullmatch(after):
            from asyncpipe.storage.backends.hub import at_commit  # Needs the `hub` extra.

            options = self._options.get("hf") or self._options.get("target_options") or {}
            with self._commit_lock:
                after = on_the_hub[1] + at_commit(on_the_hub[2], options, self._commits)
        for _ in range(2):
            archive = self._archives.get(link.partition("://")[0], after, bool(on_the_hub))
            try:
                with archive.lock:
                    result = use(archive, path)
            except Exception:
                if not archive.has_changed():
                    raise
            else:
                if not archive.has_changed():
                    return result
            self._archives.drop(archive)
        raise ChangedError


def _is_member(url: str) -> bool:
    before, link, _ = split_chain(url)
    kind = fsspec.get_filesystem_class(link.partition("://")[0])
    return not before and issubclass(kind, AbstractArchiveFileSystem)


@dataclass(eq=False, repr=False)
class _OpenFile(io.RawIOBase):
    """Reads from `position` on, and raises once `has_changed()` says that the source has."""

    _file: Any
    info: Info
    _position: int
    _has_changed: Callable[[], bool]
    _lock: Any

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            with self._lock:
                if isinstance(self._file, io.BytesIO):  # `memory://` shares it among readers.
                    data = self._file.getvalue()[self._position : self._position + (size or 0)]
                else:
                    if self._file.tell() != self._position:
                        self._file.seek(self._position)
                    data = self._file.read(size)
        finally:
            if self._has_changed():
                raise ChangedError
        self._position += len(data)
        return bytes(data)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _open_file(fs: Any, path: str, start: int) -> _OpenFile:
    info = stored = look_up(fs, path)
    in_blocks = type(fs) is CachingFileSystem  # `blockcache::`, which needs the true size.
    # The client inflates an encoded object, which works only on the whole of it.
    if info.encoding or (in_blocks and info.size is None):
        file = io.BytesIO((fs.fs if in_blocks else fs).cat_file(path))
        info = info._replace(size=None, encoding="")
    else:
        file = fs.open(path, "rb")
    return _OpenFile(
        file, info, start, lambda: not stored.matches(look_up(fs, path)), nullcontext()
    )
