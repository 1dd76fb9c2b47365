"""Learns the versions and sizes of files that are to be read by ranges, and refuses the others."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from asyncpipe.engine import machine
from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import Error, FormatError
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.backends.local import info_of
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import is_local

_REQUESTS = 128
_STATS_PER_CALL = 256
_COPY_IT = "Make a local copy with download(), and read that."


class NotSeekableError(FormatError):
    """The file is valid but has no random access, so no `on_error` skips this."""


def stream_for(ctx: Context, stats: StageCounters, file: File, info: Info) -> Stream:
    """A stream that is held to the version which `current_infos` has found."""
    stream = Stream(ctx, stats, file)
    stream.check(info)
    stream.decoded = False
    return stream


async def current_infos(
    ctx: Context,
    stats: StageCounters,
    files: Sequence[File],
    is_fatal: Callable[[Error], bool] = lambda error: False,
) -> list[Info | Error]:
    """Each file's `Info`, which has a size, or else why it can't be read by ranges.

    The list may end at a fatal error, since retrying each of many objects would take hours.
    """
    found: dict[int, Info | Error] = {}
    count = len(files)
    local = [number for number, file in enumerate(files) if is_local(file.url)]

    def look_at(numbers: list[int]) -> None:
        for number in numbers:
            with suppress(OSError):  # Then it is opened, for the usual retries and errors.
                status = os.stat(files[number].url)
                if stat.S_ISREG(status.st_mode):
                    found[number] = info_of(status)._replace(size=status.st_size)
                elif not stat.S_ISDIR(status.st_mode):
                    found[number] = NotSeekableError(
                        "It is a pipe, which can't seek. Save it first."
                    )

    async def ask(number: int) -> None:
        nonlocal count
        try:
            if number < count:
                found[number] = await _probe(Stream(ctx, stats, files[number]))
        except Error as error:
            found[number] = error
            count = min(count, number + 1) if is_fatal(error) else count

    calls = (local[at : at + _STATS_PER_CALL] for at in range(0, len(local), _STATS_PER_CALL))
    await for_each(ctx, calls, lambda numbers: ctx.threads.run(look_at, numbers), 4)
    left = [number for number in range(len(files)) if number not in found]
    await for_each(ctx, left, ask, min(_REQUESTS, machine.open_files() // 4))
    return [found[number] for number in range(count)]


async def _probe(stream: Stream) -> Info:
    """By a GET like those that will follow, since a HEAD may disagree with them."""
    stream.cached = False
    await stream.read(1, 2)
    if stream.decoded:
        raise NotSeekableError(
            f"It is stored with a Content-Encoding, so it can't seek. {_COPY_IT}"
        )
    if not stream.seeks or stream.info is None or stream.size is None:
        raise NotSeekableError(f"Its server does not serve ranges, so it can't seek. {_COPY_IT}")
    return stream.info._replace(size=stream.size)
