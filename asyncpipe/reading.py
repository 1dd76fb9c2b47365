"""`ap.read`: bytes from any store, for a user's own async function."""

import os

from asyncpipe import arguments
from asyncpipe.engine.context import current_pass
from asyncpipe.engine.mapping.concurrent_map import running_stats
from asyncpipe.errors import Error, StorageError
from asyncpipe.runtime.background_loop import running_loop
from asyncpipe.sources import source
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File, Storage, as_file, check_storage
from asyncpipe.storage.urls import redact


async def read(
    url: str | os.PathLike[str] | File,
    start: int | None = None,
    end: int | None = None,
    *,
    storage: Storage | None = None,
) -> bytes:
    """An object's bytes, or its slice `[start:end]`.

    In a function that a pipeline is running, it uses that loader's connections. Anywhere else it
    opens and closes its own.
    """
    check_storage(storage)
    file = as_file(url, storage)
    start = None if start is None else arguments.integer("start", start)
    end = None if end is None else arguments.integer("end", end)
    ctx = current_pass.get(None)
    if ctx is None or ctx.loop is not running_loop():
        return await _read_alone(file, start, end)
    stream = Stream(ctx, running_stats(), file)
    if start is None and end is None:
        return await stream.read_all()
    if min(start or 0, end or 0) < 0:
        await stream.first_bytes(1)
        if stream.decoded:
            return (await stream.read(0, None))[start:end]
        if (size := stream.size) is None:
            raise StorageError(
                f"The store gives no size for {redact(file.url)}, so positions can't count from "
                "its end. Read it whole."
            )
        start, end, _ = slice(start, end).indices(size)
    if end is not None and end <= (start or 0):
        return b""
    return await stream.read(start or 0, end)


async def _read_alone(file: File, start: int | None, end: int | None) -> bytes:
    async def read_it(_: None) -> bytes:
        return await read(file, start, end)

    try:
        return (await source([None]).map(read_it).to_list())[0]
    except Error as error:
        # They are of a pipeline that the user never made.
        error.stage = error.origin = error.item = None
        raise
