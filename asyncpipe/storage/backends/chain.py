"""fsspec's chains and wrappers, such as `simplecache::s3://b/a` and `zip://a::b.zip`."""

import io
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.storage.backends.archives import Archive, Archives
from asyncpipe.storage.backends.base import PART_BYTES, Body, Info, ListQuery
from asyncpipe.storage.backends.filesystem import BlockingFilesystem, Listed, describe
from asyncpipe.storage.faults import ChangedError
from asyncpipe.storage.urls import split_chain

T = TypeVar("T")

# Not behind a cache, which goes by the URL and is there to work without the store.
_ON_THE_HUB = re.compile(r"((?:::(?:zip|tar)://[^:]*)*::)(hf://(?!buckets/).*)")


class Store(BlockingFilesystem):
    """Read as one open file, since each call would seek through an archive's member again."""

    timed = False  # One call may copy a whole object, and must not be overtaken by a second.

    def __init__(
        self, threads: Threads, options: Mapping[str, Any], commits: dict[str, str]
    ) -> None:
        super().__init__(threads, options)
        self._commits, self._pinning = commits, threading.Lock()
        self._archives = Archives(options)

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        def open_it() -> _OpenFile:
            if _is_member(url):
                return self._with_archive(url, partial(_ArchiveMember, start=start))
            return _ChainFile(*self._find(url), start)

        file = await self._threads.open(open_it)
        size = PART_BYTES if end is None else min(PART_BYTES, end - start)
        read = partial(self._threads.run, file.read, size)
        return Body(file.info, start, read, partial(self._threads.submit, file.close), False)

    async def get_small(self, url: str) -> bytes | None:
        def whole(archive: Archive, path: str) -> bytes:
            with archive.open(path) as member:
                return bytes(member.read())

        if await self._threads.run(_is_member, url):
            return await self._threads.run(self._with_archive, url, whole)
        return bytes(await self._call(url, "cat_file"))

    async def stat(self, url: str) -> Info:
        if await self._threads.run(_is_member, url):
            return await self._threads.run(
                self._with_archive, url, lambda archive, path: describe(archive.fs.info(path))
            )
        info = await super().stat(url)
        return info._replace(size=None, encoding="") if info.encoding else info

    async def aclose(self) -> None:
        await self._threads.finish(self._archives.clear)

    async def _list(self, fs: Any, query: ListQuery, path: str) -> Listed:
        if fs is None:
            return await self._threads.run(self._with_archive, query.folder, Archive.ls), None
        return await super()._list(fs, query, path)

    def _find(self, url: str) -> tuple[Any, str]:
        """An archive's filesystem is had only through `_with_archive`."""
        if not _is_member(url):
            return super()._find(url)
        link = split_chain(url)[1]
        return None, fsspec.get_filesystem_class(link.partition("://")[0])._strip_protocol(link)

    def _with_archive(self, url: str, use: Callable[[Archive, str], T]) -> T:
        """If the archive has been replaced since it was opened, this is done again on the new."""
        _, link, after = split_chain(url)
        path = self._find(url)[1]
        if on_the_hub := _ON_THE_HUB.fullmatch(after):
            from asyncpipe.storage.backends.hub import at_commit  # Its package is an extra.

            options = self._options.get("hf") or self._options.get("target_options") or {}
            with self._pinning:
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


class _OpenFile(io.RawIOBase):
    info: Info
    _at: int
    _file: Any = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _next(self, size: int | None) -> bytes:
        if isinstance(self._file, io.BytesIO):  # `memory://` hands every reader the same one.
            data = self._file.getvalue()[self._at : self._at + (size or 0)]
        else:
            if self._file.tell() != self._at:
                self._file.seek(self._at)
            data = self._file.read(size)
        self._at += len(data)
        return bytes(data)


class _ChainFile(_OpenFile):
    def __init__(self, fs: Any, path: str, start: int) -> None:
        self._fs, self._path, self._at = fs, path, start
        self.info = self._stored = self._look_up()
        in_blocks = type(fs) is CachingFileSystem  # `blockcache::`, which needs the true size.
        # The client inflates an encoded object, which works only on the whole.
        if self.info.encoding or (in_blocks and self.info.size is None):
            self._file = io.BytesIO((fs.fs if in_blocks else fs).cat_file(path))
            self.info = self.info._replace(size=None, encoding="")
        else:
            self._file = fs.open(path, "rb")

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._next(size)
        if self._look_up()[:2] != self._stored[:2]:
            raise ChangedError
        return data

    def _look_up(self) -> Info:
        self._fs.invalidate_cache()
        return describe(self._fs.info(self._path))


class _ArchiveMember(_OpenFile):
    def __init__(self, archive: Archive, path: str, start: int) -> None:
        self._archive, self._at = archive, start
        self.info = describe(archive.fs.info(path))
        self._file = archive.open(path)

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            with self._archive.lock:
                return self._next(size)
        finally:
            if self._archive.has_changed():
                raise ChangedError

    def close(self) -> None:
        with self._archive.lock:
            super().close()
