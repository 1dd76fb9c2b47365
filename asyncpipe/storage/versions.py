"""Asks a store for an object's version, on behalf of a copy that can stand in for it."""

import copy
from collections import Counter

from asyncpipe.engine.context import Context
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Backend, Info
from asyncpipe.storage.faults import wait_before_retry
from asyncpipe.storage.file import File, Storage
from asyncpipe.storage.retry import Tries

_RETRIES = 3
_FAILURES_OF_A_SITE = 8


def with_few_retries(storage: Storage) -> Storage:
    """With a copy at hand, the default half minute of retries is too long to wait."""
    if storage.retries != Storage.retries:
        return storage
    storage = copy.copy(storage)
    storage.retries = _RETRIES
    return storage


async def look_up(ctx: Context, stats: StageStats, file: File) -> Info | None:
    """None if there is no such object. A `StorageError` if the store won't say."""
    site = "/".join(file.url.split("/", 3)[:3])
    in_a_row = ctx.once("failures by site", Counter[str])
    down = ctx.once("sites that are down", dict[str, str])
    if site in down:  # Waiting for each of a million objects would take days.
        raise StorageError(down[site])
    passing = False

    async def request(backend: Backend) -> Info | None:
        nonlocal passing
        passing = True  # Also if this is given up for a stall.
        try:
            return await backend.stat(file.url)
        except Exception as error:
            passing = wait_before_retry(error) is not None
            if isinstance(error, FileNotFoundError) and not passing:
                return None
            raise

    try:
        info = await Tries(ctx, stats, with_few_retries(file.storage), file.url).until_done(
            request, True
        )
    except StorageError as error:
        in_a_row[site] += passing
        if in_a_row[site] >= _FAILURES_OF_A_SITE:
            down[site] = error.args[0]
        raise
    del in_a_row[site]
    return info
