"""The way in to storage: picks the backend, and gives every failure one shape."""

import asyncio
import hashlib
import importlib
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import cast

from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import Error, StateError, StorageError
from asyncpipe.storage.backend import Backend, Entry, ShorterError
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.urls import is_http, is_local, redact

_RECONNECT_DELAYS = (0.0, 0.2, 1.0)


async def read(ctx: Context, file: File) -> bytes:
    with _reported("read", file.url):
        return await (await _backend(ctx, file.url, file.storage)).read(file.url)


async def find(ctx: Context, pattern: str, storage: Storage) -> Iterable[Entry]:
    with _reported("list", pattern):
        return await (await _backend(ctx, pattern, storage)).list(pattern)


class Stream:
    """One object's bytes. Given a `version`, it refuses any other; otherwise it learns it."""

    def __init__(self, ctx: Context, file: File, version: str, stats: StageStats) -> None:
        self._ctx = ctx
        self._file = file
        self._stats = stats
        self._opened = False
        self.version = version

    async def chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        """Reconnects where a body broke off: servers drop those that a slow consumer idles."""
        fruitless = 0
        with _reported("read", self._file.url):
            while True:
                try:
                    async with aclosing(self._one_request(start)) as chunks:
                        async for chunk in chunks:
                            start, fruitless = start + len(chunk), 0
                            yield chunk
                    return
                except Error:
                    raise
                except Exception:
                    if not self._opened or fruitless == len(_RECONNECT_DELAYS):
                        raise
                await asyncio.sleep(_RECONNECT_DELAYS[fruitless])
                fruitless += 1
                self._stats.retries += 1

    async def _one_request(self, start: int) -> AsyncGenerator[bytes, None]:
        backend = await _backend(self._ctx, self._file.url, self._file.storage)
        try:
            async with backend.open(self._file.url, start) as body:
                version = hashlib.blake2b(body.version.encode(), digest_size=8).hexdigest()
                if self.version not in ("", version):
                    raise self._changed()
                self.version, self._opened = version, True
                unwanted = start - body.start
                async for chunk in body.chunks:
                    if len(chunk) > unwanted:
                        yield chunk[unwanted:]
                    unwanted = max(0, unwanted - len(chunk))
        except ShorterError:
            raise self._changed() from None

    def _changed(self) -> Error:
        url = redact(self._file.url)
        if self._opened:
            return StorageError(f"{url} was replaced while it was being read.")
        return StateError(
            f"{url} has changed since the state was saved, so its saved position means nothing. "
            "Restore the file (a copy must keep its modification time), or start without the "
            "state and call set_epoch()."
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
