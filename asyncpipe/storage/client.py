"""The way in to storage: picks the backend, and gives every failure one shape."""

import hashlib
import importlib
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

from asyncpipe.engine.context import Context
from asyncpipe.errors import Error, StateError, StorageError
from asyncpipe.storage.backend import Backend, Entry, ShorterError
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.urls import is_http, is_local, redact


async def read(ctx: Context, file: File) -> bytes:
    with _reported("read", file.url):
        return await (await _backend(ctx, file.url, file.storage)).read(file.url)


async def find(ctx: Context, pattern: str, storage: Storage) -> Iterable[Entry]:
    with _reported("list", pattern):
        return await (await _backend(ctx, pattern, storage)).list(pattern)


class Stream:
    """One object's bytes. Given a `version`, it refuses any other; otherwise it learns it."""

    def __init__(self, ctx: Context, file: File, version: str | None) -> None:
        self._ctx = ctx
        self._file = file
        self.version = version

    async def chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        with _reported("read", self._file.url):
            backend = await _backend(self._ctx, self._file.url, self._file.storage)
            try:
                async with backend.open(self._file.url, start) as body:
                    version = hashlib.blake2b(body.version.encode(), digest_size=8).hexdigest()
                    if self.version not in (None, version):
                        raise self._changed()
                    self.version = version
                    unwanted = start - body.start
                    async for chunk in body.chunks:
                        if len(chunk) > unwanted:
                            yield chunk[unwanted:]
                        unwanted = max(0, unwanted - len(chunk))
            except ShorterError:
                raise self._changed() from None

    def _changed(self) -> StateError:
        return StateError(
            f"{redact(self._file.url)} has changed since the state was saved, so its saved "
            "position means nothing. Restore the file (a copy must keep its modification "
            "time), or start without the state and call set_epoch()."
        )


@contextmanager
def _reported(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".removeprefix("OSError: ").removesuffix(": ")
        failure = StorageError(f"Could not {action} {redact(url)}: {redact(reason)}")
        # A client's own error may quote the whole URL, and tracebacks print their causes.
        raise failure from (error if redact(url) == url and redact(reason) == reason else None)


async def _backend(ctx: Context, url: str, storage: Storage) -> Backend:
    if is_local(url):
        kind = "local"
    elif is_http(url):
        kind = "http"
    else:
        kind = "s3" if url.startswith(("s3://", "s3a://")) else "filesystem"
    return await ctx.connections.get((kind, storage), partial(_connect, ctx, kind, storage))


async def _connect(ctx: Context, kind: str, storage: Storage) -> Backend:
    try:
        # Clients take up to a second to import: not on the loop, and not in every worker.
        module = await ctx.threads.run(importlib.import_module, f"asyncpipe.storage.{kind}")
    except ModuleNotFoundError as error:
        raise StorageError(f"These URLs need a package: pip install {error.name}") from error
    if kind == "local":
        backend = module.Local(ctx.threads)
    elif kind == "http":
        backend = await module.Http.connect(storage.options)
    elif kind == "s3":
        backend = await module.S3.connect(ctx.threads, storage.options)
    else:
        backend = module.Filesystem(ctx.threads, storage.options)
    return cast(Backend, backend)
