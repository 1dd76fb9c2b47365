"""SPDL has no shuffle buffer, so it reads tar shards without one."""

import asyncio
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import aiohttp
import obstore
import spdl.io
from obstore.store import S3Store
from spdl.pipeline import PipelineBuilder
from workloads import BATCH

from contenders.common import read, shuffled, stacked, urls


def of_path(work, path):
    return work(read(path))


async def members(tar):
    for name, data in spdl.io.iter_tarfile(tar):
        if name.endswith(".jpg"):
            yield bytes(data)


def batches(row, root, setting):
    where, count, *requests = setting.split()
    count, work, sessions = int(count), row.work, []

    async def get(url):
        if not sessions:
            session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
            sessions.append((session, asyncio.get_running_loop()))
        async with sessions[0][0].get(url) as reply:
            return await reply.read()

    async def get_object(key):
        # The cheapest of obstore's reads, which asyncpipe uses too.
        return bytes(await obstore.get_range_async(store, key, start=0, end=1 << 20))

    builder = PipelineBuilder()
    if row.kind == "local":
        builder, work = builder.add_source(shuffled(urls(row, root))), partial(of_path, work)
    elif row.kind == "s3":
        store = S3Store("bucket", endpoint=root, client_options={"allow_http": True})
        builder = builder.add_source(shuffled(row.names()))
        builder = builder.pipe(get_object, concurrency=int(requests[0]))
    else:
        builder = builder.add_source(shuffled(urls(row, root)))
        builder = builder.pipe(get, concurrency=int(requests[0]))
        builder = builder.pipe(members) if row.kind == "tar" else builder
    with ProcessPoolExecutor(count) as pool:
        options = {"concurrency": 2 * count, "executor": pool}
        options = options if where == "processes" else {"concurrency": count}
        builder = builder.aggregate(BATCH).pipe(partial(stacked, work), **options)
        pipeline = builder.add_sink(4).build(num_threads=count + 1)
        with pipeline.auto_stop():
            yield from pipeline
