"""One contender on one row, in this process: `row contender setting root`. It prints JSON."""

import asyncio
import importlib
import json
import os
import sys
import time
from dataclasses import replace
from typing import Any

from rows import CROP, ROWS
from work_clock import Clocked, cpu_seconds

# No contender's clock runs while torch, its own library or a client is being imported.
HTTP = ["aiohttp", "fsspec.implementations.http"]
CLIENTS = {"http": HTTP, "tar": HTTP, "video-http": HTTP, "s3": ["obstore", "s3fs"]}


def main(name: str, contender: str, setting: str, root: str) -> None:
    row = ROWS[name]
    if row.work and (folder := os.environ.get("BENCH_WORK_CLOCK")):
        row = replace(row, work=Clocked(row.work, folder))
    clients = [] if "BENCH_COLD_CLIENT" in os.environ else CLIENTS.get(row.kind, [])
    for module in ["torch.utils.data", *clients]:
        importlib.import_module(module)
    library = importlib.import_module(f"contenders.{contender}")
    if hasattr(library, "convert"):  # To a format of its own.
        root = library.convert(row, root)
    times, count, total, cpu = [], 0, 0, [cpu_seconds()]

    def take(batch: Any) -> None:
        nonlocal count, total
        if row.kind == "recipe":  # Each library draws its own crops, so the labels are summed.
            images, batch = batch
            assert str(images.dtype).endswith("uint8")
            assert sorted(images.shape) == sorted((len(batch), 3, CROP, CROP))
        elif row.kind.startswith("video"):  # And its own clips, so the frames are counted.
            assert str(batch.dtype).endswith("uint8")
            assert sorted(batch.shape[2:]) == [3, CROP, CROP]
            batch = [len(clip) for clip in batch]
        count += len(batch)
        total += sum(batch if type(batch) is list else batch.reshape(len(batch), -1)[:, 0].tolist())
        times.append(time.perf_counter() - started)
        if count == row.count:  # While the loader's processes are still there.
            cpu.append(cpu_seconds())

    async def take_all(batches: Any) -> None:
        async for batch in batches:
            take(batch)

    print("started", flush=True)
    started = time.perf_counter()
    batches = library.batches(row, root, setting)
    if row.kind == "async" and hasattr(batches, "__aiter__"):
        asyncio.run(take_all(batches))
    else:
        for batch in batches:
            take(batch)
    figures = {"count": count, "sum": total, "first": times[0], "last": times[-1]}
    figures["cpu"] = [end - start for start, end in zip(cpu[0], cpu[-1], strict=True)]
    if isinstance(row.work, Clocked):
        figures["work"] = row.work.seconds()
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
