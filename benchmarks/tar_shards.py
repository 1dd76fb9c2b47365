"""JPEGs in tar shards over HTTP: asyncpipe's defaults beside WebDataset at its best.

Contenders take turns, each in a fresh process. The clock runs from building the pipeline to the
last batch.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from store import serving
from workloads import BATCH, BUFFER, WORKLOADS, Workload

WEBDATASET_WORKERS = (1, 2, 4, 8)


def with_asyncpipe(workload: Workload, root: str) -> Iterable[Any]:
    import asyncpipe as ap

    samples = ap.files(workload.urls(root)).shuffle().read_tar().shuffle(BUFFER)
    return samples.map(workload.decode, executor="process").batch(BATCH).collate().to_torch()


def with_webdataset(workload: Workload, root: str, workers: int) -> Iterable[Any]:
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(workload.urls(root), shardshuffle=100, detshuffle=True)
    # Each worker has a buffer of its own, so this is the same total.
    samples = samples.shuffle(BUFFER // workers).map(workload.decode)
    return DataLoader(samples, batch_size=BATCH, num_workers=workers)


def measure(workload: Workload, root: str, workers: int) -> float:
    """Samples a second. `workers` is 0 for asyncpipe."""
    import torch.utils.data  # noqa: F401 - imports are not part of the measurement

    __import__("webdataset" if workers else "asyncpipe")
    started = time.perf_counter()
    batches = (
        with_webdataset(workload, root, workers) if workers else with_asyncpipe(workload, root)
    )
    labels = []
    for _, batch in batches:
        labels += batch.tolist()
        finished = time.perf_counter()
    assert sorted(labels) == list(range(workload.count))
    return workload.count / (finished - started)


def compare(workload: Workload, root: str, rounds: int) -> None:
    rates: dict[int, list[float]] = {workers: [] for workers in (0, *WEBDATASET_WORKERS)}
    for _ in range(rounds):
        for workers, results in rates.items():
            options = ["--one", workload.name, root, str(workers)]
            command = [sys.executable, "-W", "ignore", __file__, *options]
            results.append(float(subprocess.check_output(command)))
    width, height = workload.stored
    print(f"\n{workload.count:,} JPEGs of {width}x{height}: samples/s, median (range) of {rounds}")
    for workers, results in rates.items():
        name = f"WebDataset, {workers} workers" if workers else "asyncpipe"
        middle = statistics.median(results)
        print(f"  {name:24}{middle:8,.0f}  ({min(results):,.0f} to {max(results):,.0f})")
    ours, *theirs = map(statistics.median, rates.values())
    print(f"  asyncpipe / best WebDataset: {ours / max(theirs):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(measure(WORKLOADS[args.one[0]], args.one[1], int(args.one[2])))
        sys.exit()
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            WORKLOADS[name].write(Path(folder))
            with serving(Path(folder)) as root:
                compare(WORKLOADS[name], root, args.rounds)
