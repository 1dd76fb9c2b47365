"""Where indexes are kept, and how processes that share the place avoid building one twice."""

import asyncio
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import IO, TypeAlias

from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import warn
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import StorageError
from asyncpipe.formats.record_index import FORMAT, RecordIndex
from asyncpipe.ops.cache.key import short_hash
from asyncpipe.storage.client import Stream
from asyncpipe.storage.drafts import (
    Draft,
    LockedDraft,
    drafts_beside,
    remove_if_empty,
    sweep_beside,
)
from asyncpipe.storage.file import DEFAULT_STORAGE, File, Storage
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import is_http, is_local, redact, site_of, split_chain, unsigned
from asyncpipe.storage.versions import look_up
from asyncpipe.storage.writing.publishing import Upload, remove

Contents: TypeAlias = Callable[[IO[bytes]], object]  # Writes an index to a file. It blocks.

_SUBFOLDER = f"asyncpipe-index-{FORMAT}"
_RENEW_SECONDS, _ABANDONED_SECONDS = 3.0, 15.0


@dataclass(frozen=True)
class IndexOptions:
    dir: str | None = None
    storage: Storage | None = None
    progress: bool | None = None


class Scratch(Resource):
    """A nameless file, for indexes that must not or can't outlast their loader."""

    def __init__(self) -> None:
        self.indexes: dict[str, RecordIndex] = {}  # Those that later passes may use.
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, contents: Contents) -> RecordIndex:
        with self._lock:
            self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            end = file.seek(0, os.SEEK_END)
            base = file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
            contents(file)
            file.flush()
            index = RecordIndex.open(file.fileno(), base)
        assert index is not None
        return index

    def close(self) -> None:
        """A thread may still be reading, so the file is closed when it is collected."""

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


class IndexFolder:
    """An index can be mapped only from a disk, so one on a store has a copy in the user's cache."""

    def __init__(self, ctx: Context, options: IndexOptions, data: File | None) -> None:
        self._ctx = ctx
        self._stats = StageCounters()
        self._dir = dir = options.dir
        self._is_remote = dir is not None and not is_local(dir)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        own = os.path.join(home, "asyncpipe") if dir is None or self._is_remote else dir
        self._local = os.path.join(os.path.abspath(own), _SUBFOLDER)
        self._storage = options.storage or _storage_like(data, dir or "")
        self._claims_seen: dict[str, tuple[bytes, float]] = {}
        self.scratch = ctx.resources.get("scratch indexes", Scratch)

    def at_hand(self, name: str) -> RecordIndex | None:
        """If no request is needed to find it. Blocks."""
        kept = self.scratch.indexes.get(name)
        return kept or (None if self._is_remote else RecordIndex.open(self._path(name)))

    async def find(self, name: str) -> RecordIndex | None:
        threads = self._ctx.threads
        if (index := await threads.run(self.at_hand, name)) or not self._is_remote:
            return index
        if await look_up(self._ctx, self._stats, self._remote(name)) is None:
            return None
        if index := await threads.run(RecordIndex.open, self._path(name)):
            return index
        with await threads.open(tempfile.TemporaryFile) as copy:
            async with aclosing(self._stream(name).chunks(0, None, True)) as chunks:
                async for chunk in chunks:
                    await threads.run(copy.write, chunk)
            await threads.run(copy.flush)
            if await threads.run(RecordIndex.open, copy.fileno()) is None:
                return None

            def contents(file: IO[bytes]) -> None:
                copy.seek(0)
                shutil.copyfileobj(copy, file)

            return await threads.run(self._keep_here, name, contents)

    async def keep(self, name: str, contents: Contents) -> RecordIndex:
        if self._is_remote:
            await self._upload(name, contents)
        return await self._ctx.threads.run(self._keep_here, name, contents)

    def discard(self, name: str) -> None:
        """For one that has proved wrong. Blocks."""
        self.scratch.indexes.pop(name, None)
        with suppress(OSError):
            os.unlink(self._path(name))
        if self._is_remote:
            with suppress(Exception):
                remove(self._remote(name).url, self._storage)

    def sweep(self) -> None:
        """Deletes what killed builds have left. Blocks."""
        sweep_beside(self._path("any"))

    @asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[bool]:
        """False if another process is building it. Should two build it, only their time is lost."""
        lock = LockedDraft(self._ctx.threads, self._path(name) + ".lock")
        try:
            try:
                await lock.try_to_enter()
                is_mine = lock.is_held
            except OSError:  # `keep` will deal with a folder that can't be written.
                is_mine = True
            if not (is_mine and self._is_remote):
                yield is_mine
            elif await self._is_claimed(claim := f"{name}.claim"):
                yield False
            else:
                async with self._renewing(claim):
                    yield True
        finally:
            await lock.__aexit__()

    async def _is_claimed(self, claim: str) -> bool:
        """Clocks can't be compared, so a claim counts for as long as its content keeps changing."""
        if await look_up(self._ctx, self._stats, self._remote(claim)) is None:
            return False
        try:
            content = await self._stream(claim).read(0, None)
        except StorageError:  # It has just been renewed or removed.
            content = b""
        if self._claims_seen.get(claim, (None,))[0] != content:
            self._claims_seen[claim] = content, monotonic()
        return monotonic() - self._claims_seen[claim][1] < _ABANDONED_SECONDS

    @asynccontextmanager
    async def _renewing(self, claim: str) -> AsyncIterator[None]:
        async def write() -> None:
            await self._upload(claim, lambda file: file.write(os.urandom(8).hex().encode()))

        async def renew() -> None:
            with suppress(StorageError):
                while True:
                    await asyncio.sleep(_RENEW_SECONDS)
                    await write()

        def withdraw() -> None:
            with suppress(Exception):
                remove(self._remote(claim).url, self._storage)

        await write()
        stop = self._ctx.spawn(renew)
        try:
            yield
        finally:
            stop()
            await self._ctx.threads.finish(withdraw)

    async def _upload(self, name: str, contents: Contents) -> None:
        url = self._remote(name).url

        def upload() -> None:
            with closing(Upload(url, self._storage)) as new:
                contents(new.file)
                new.publish(url)

        tries = Tries(self._ctx, self._stats, self._storage, url, "keep an index in")
        while True:
            try:
                return await self._ctx.threads.run(upload)
            except Exception as error:
                await tries.back_off(error)

    def _keep_here(self, name: str, contents: Contents) -> RecordIndex:
        path = self._path(name)
        try:
            with closing(Draft(drafts_beside(path))) as draft:
                with open(draft.descriptor, "wb", closefd=False) as file:
                    contents(file)
                os.fsync(draft.descriptor)
                os.replace(draft.path, path)
            remove_if_empty(drafts_beside(path))
            if (index := RecordIndex.open(path)) is None:
                raise OSError("it is gone as soon as it is written")
            return index
        except OSError as error:
            problem = (
                f"An index can't be kept in {redact(self._local)} ({error.strerror or error})."
            )
            if self._dir is not None and not self._is_remote:
                raise StorageError(f"{problem} Give index() another dir.") from error
            if self._ctx.memo.first_time(f"unwritable {self._local}"):
                warn(f"{problem} Each loader makes its own, unless XDG_CACHE_HOME names a place.")
        index = self.scratch.indexes[name] = self.scratch.add(contents)
        return index

    def _path(self, name: str) -> str:
        return os.path.join(self._local, name)

    def _remote(self, name: str) -> File:
        before, link, after = split_chain(self._dir or "")
        return File(f"{before}{link.rstrip('/')}/{_SUBFOLDER}/{name}{after}", None, self._storage)

    def _stream(self, name: str) -> Stream:
        stream = Stream(self._ctx, self._stats, self._remote(name))
        stream.cached = False
        return stream


def index_name(file: File, version: str, recipe: object) -> str:
    """Another version of the file, or other options of its reader, get another name."""
    return short_hash((unsigned(file.url), version, file.storage.max_record_bytes, recipe), 16)


def _storage_like(data: File | None, dir: str) -> Storage:
    """The data's own settings, if the folder is on the same store. No other may see its keys."""
    if data is None or is_local(data.url):
        return DEFAULT_STORAGE
    store_of = site_of if is_http(dir) else lambda url: url.partition("://")[0]
    return data.storage if store_of(data.url) == store_of(dir) else DEFAULT_STORAGE
