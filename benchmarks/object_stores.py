"""Reading from a store: one large object, many small ones, the slow tail, and the cache.

Settings take turns, each in a fresh process. The clock starts after one small read, which imports
the client, and includes setting up the loader's own connections.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from store import serving

LARGE_MB = 1000
SMALL_COUNT = 10_000
SMALL_BYTES = 20_000
TAIL_COUNT = 2000

# Each row is a client, a workload, and Storage's settings.
TABLES = {
    f"One tar of {LARGE_MB:,} MB through read_tar: MB/s": [
        ("http", "large", "ranges=1"),
        ("http", "large", ""),
        ("obstore", "large", ""),
        ("s3fs", "large", ""),
        ("http", "large", "cache"),
    ],
    f"{SMALL_COUNT:,} objects of {SMALL_BYTES // 1000} kB through read_bytes: objects/s": [
        ("http", "small", ""),
        ("obstore", "small", ""),
        ("s3fs", "small", ""),
    ],
    f"{TAIL_COUNT:,} of them, 8 at a time: objects/s": [
        ("http", "tail", "hedge=False"),
        ("http", "tail", ""),
    ],
}


def write(folder: Path) -> None:
    (folder / "small").write_bytes(os.urandom(SMALL_BYTES))
    (folder / "sample").write_bytes(os.urandom(100_000))
    with tarfile.open(folder / "large.tar", "w") as tar:
        for number in range(10 * LARGE_MB):
            tar.add(folder / "sample", f"{number}.bin")


def measure(root: str, client: str, workload: str, setting: str, scratch: str) -> float:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if client == "s3fs":
        sys.modules["obstore"] = None
    import asyncpipe as ap

    options = {} if client == "http" else {"endpoint_url": root, "key": "dummy", "secret": "dummy"}
    base = root if client == "http" else "s3://bucket"
    settings = {
        "ranges=1": {"ranges": 1},
        "hedge=False": {"hedge": False},
        "cache": {"cache": scratch},
    }
    storage = ap.Storage(options, **settings.get(setting, {}))
    ap.run(ap.read(f"{base}/small", storage=storage))
    if workload == "large":
        pipe = ap.source([f"{base}/large.tar"]).read_tar(storage=storage)
        count, amount = 10 * LARGE_MB, LARGE_MB
    else:
        count = amount = TAIL_COUNT if workload == "tail" else SMALL_COUNT
        concurrency = 8 if workload == "tail" else None
        pipe = ap.source([f"{base}/small"] * count)
        pipe = pipe.read_bytes(storage=storage, concurrency=concurrency)
    for _ in range(2 if setting == "cache" else 1):  # The cache's figure is its second epoch's.
        started = time.perf_counter()
        assert sum(1 for _ in pipe) == count
    return amount / (time.perf_counter() - started)


def compare(root: str, title: str, rows: list[tuple[str, str, str]], rounds: int) -> None:
    rates: dict[tuple[str, str, str], list[float]] = {row: [] for row in rows}
    for _ in range(rounds):
        for row, results in rates.items():
            with tempfile.TemporaryDirectory() as scratch:
                command = [sys.executable, __file__, "--one", root, *row, scratch]
                results.append(float(subprocess.check_output(command)))
    print(f"\n{title}, median (range) of {rounds}")
    for (client, _, setting), results in rates.items():
        spread = f"({min(results):,.0f} to {max(results):,.0f})"
        print(f"  {client:8}{setting:12}{statistics.median(results):8,.0f}  {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(measure(*args.one))
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with serving(Path(folder)) as root:
            for title, rows in TABLES.items():
                compare(root, title, rows, args.rounds)
