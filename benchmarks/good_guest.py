"""What a running pipeline costs its host: lateness on the caller's loop, and memory in a stall."""

import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch  # noqa: F401 - a trainer has it already, and importing it would hold the GIL
from store import serving
from workloads import BATCH, BUFFER, WORKLOADS, Workload

import asyncpipe as ap

TICK_SECONDS = 0.002
EPOCHS = 2
MB = 1 << 20


async def lateness(workload: Workload, root: str) -> None:
    """The timer runs from before the loader is made, so start-up counts too."""
    late: list[float] = []

    async def tick() -> None:
        while True:
            due = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            late.append(1000 * (time.perf_counter() - due))

    samples = ap.files(workload.urls(root)).shuffle().read_tar().shuffle(BUFFER)
    pipe = samples.map(workload.decode, executor="process").batch(BATCH).collate()
    timer = asyncio.create_task(tick())
    count, started = 0, time.perf_counter()
    async with pipe.loader() as loader:
        for _ in range(EPOCHS):
            async for _, labels in loader:
                count += len(labels)
    rate = count / (time.perf_counter() - started)
    timer.cancel()
    median, p99, worst = np.percentile(late, [50, 99, 100])
    print(
        f"  {workload.name} JPEGs at {rate:,.0f} samples/s: "
        f"median {median:.1f}, 99th percentile {p99:.1f}, worst {worst:.0f}"
    )


def memory_of_tree() -> int:
    me = psutil.Process()
    usages = [process.memory_full_info() for process in (me, *me.children(recursive=True))]
    return sum(getattr(usage, "pss", usage.uss) for usage in usages)


async def stall(budget: int) -> None:
    pipe = ap.source(itertools.count).map(
        lambda n: np.full(4 * MB, 1, np.uint8), executor="process"
    )
    before = memory_of_tree()
    async with pipe.prefetch(10_000).loader(memory=budget) as loader:
        async for _ in loader:
            await asyncio.sleep(5)
            print(f"  memory={budget // MB} MB: grew by {(memory_of_tree() - before) // MB} MB")
            break


if __name__ == "__main__":
    print("A consumer that stalls on endless 4 MB items (the workers themselves included):")
    for budget in (64, 256, 1024):
        asyncio.run(stall(budget * MB))
    print("Milliseconds by which a 2 ms timer on the caller's loop is late:")
    for workload in WORKLOADS.values():
        with tempfile.TemporaryDirectory() as folder:
            workload.write(Path(folder))
            with serving(Path(folder)) as root:
                asyncio.run(lateness(workload, root))
