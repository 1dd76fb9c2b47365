"""S3 and its likes, through s3fs."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

from s3fs import S3FileSystem

from asyncpipe.engine.threads import Threads
from asyncpipe.storage.backend import (
    CHUNK_BYTES,
    MAX_CONNECTIONS,
    Backend,
    Body,
    Entry,
    ShorterError,
)
from asyncpipe.storage.filesystem import files_among
from asyncpipe.storage.urls import is_pattern


class S3(Backend):
    def __init__(self, fs: S3FileSystem) -> None:
        self._fs = fs

    @classmethod
    async def connect(cls, threads: Threads, options: Mapping[str, Any]) -> "S3":
        config = {"max_pool_connections": MAX_CONNECTIONS, **options.get("config_kwargs", {})}
        settings = {**options, "config_kwargs": config}
        if "session" not in settings:
            # A session's first client reads megabytes of API models, so a thread makes that one.
            settings["session"] = await threads.run(lambda: asyncio.run(_warm_session(settings)))
        return cls(await _open_filesystem(settings))

    @asynccontextmanager
    async def open(self, url: str, start: int) -> AsyncIterator[Body]:
        bucket, key, version_id = self._fs.split_path(url)
        request = {"Range": f"bytes={start}-"} if start else {}
        if version_id:
            request["VersionId"] = version_id
        # s3fs's public reads give neither a stream nor the ETag, and cost a HEAD request more.
        try:
            response = await self._fs._call_s3("get_object", Bucket=bucket, Key=key, **request)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise ShorterError from error
            raise
        stream = response["Body"]

        async def chunks() -> AsyncGenerator[bytes, None]:
            while chunk := await stream.read(CHUNK_BYTES):
                yield chunk

        try:
            async with aclosing(chunks()) as body:
                yield Body(body, response.get("ETag", ""), start * ("ContentRange" in response))
        finally:
            stream.close()

    async def list(self, pattern: str) -> Iterable[Entry]:
        find = self._fs._glob if is_pattern(pattern.rstrip("/")) else self._fs._find
        found = await find(pattern, detail=True)
        return [(f"s3://{name}", size) for name, size in files_among(found)]

    async def aclose(self) -> None:
        await self._fs._s3creator.__aexit__(None, None, None)


async def _open_filesystem(settings: Mapping[str, Any]) -> S3FileSystem:
    fs = S3FileSystem(**settings, asynchronous=True, skip_instance_cache=True)
    await fs.set_session()
    return fs


async def _warm_session(settings: Mapping[str, Any]) -> Any:
    fs = await _open_filesystem(settings)
    await S3(fs).aclose()
    return fs.session
