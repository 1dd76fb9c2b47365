"""What `index()` costs: a full shuffle beside a stream, a rank's bytes, and building and opening.

The store is the usual one of store.py. A job is timed from building the loader to its close. The
contenders take turns, and each job's labels are checked.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from store import counts_of, serving
from workloads import BATCH, BUFFER, WORKLOADS

import asyncpipe as ap

PHOTOS = replace(WORKLOADS["large"], count=8192)
ROWS, ROW_FILES = 400_000, 8
RANKS = 8
OPEN = """
import re, sys, time
import asyncpipe as ap
started = time.perf_counter()
with ap.files(sys.argv[1]).read_lines().index(sys.argv[2]).shuffle().loader() as loader:
    size, items = len(loader), iter(loader)
    next(items)
    seconds = time.perf_counter() - started
    for _ in range(100_000):
        next(items)
print(size, seconds, int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1]) >> 10)
"""


def timed(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def build(url: str, pipe: ap.Pipeline[Any], stored: int) -> None:
    before, seconds = counts_of(url), timed(lambda: len(pipe.loader()))
    requests, sent = (now - then for now, then in zip(counts_of(url), before, strict=True))
    print(
        f"  built in {seconds:.1f} s, by {requests:,} requests for {sent / stored:.0%} of the bytes"
    )


def compare(url: str, jobs: dict[str, Callable[[], int]], rounds: int) -> None:
    """Each job returns its count of samples."""
    rates: dict[str, list[float]] = {name: [] for name in jobs}
    requests = {}
    for number in range(rounds):
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            before, started = counts_of(url)[0], time.perf_counter()
            count = jobs[name]()
            rates[name].append(count / (time.perf_counter() - started))
            requests[name] = (counts_of(url)[0] - before) / count
    print("  samples a second, requests for 1,000, ratio to the first and its range")
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(own, next(iter(rates.values())), strict=True)]
        row = f"{statistics.median(own):10,.0f}{1000 * requests[name]:9.1f}"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:16}{row}{statistics.median(ratios):7.2f}  {spread}")


def train_on(samples: ap.Pipeline[Any]) -> int:
    pipe = samples.map(PHOTOS.decode, executor="process").batch(BATCH).collate()
    with pipe.to_torch() as dataset:
        labels = [label for _, batch in dataset for label in batch.tolist()]
    assert sorted(labels) == list(range(PHOTOS.count))
    return len(labels)


def photos(folder: Path, args: argparse.Namespace) -> None:
    import torch  # noqa: F401 - so that no job pays for it

    PHOTOS.write(data := folder / "data")
    stored = sum(path.stat().st_size for path in data.iterdir())
    with serving(data) as url:
        s3 = ap.Storage({"endpoint_url": url, "key": "dummy", "secret": "dummy"})
        for name, files in [
            ("HTTP", ap.files(PHOTOS.urls(url))),
            ("S3", ap.files(PHOTOS.urls("s3://bucket"), storage=s3)),
        ]:
            print(f"\n{PHOTOS.count:,} photos in shards, from {name}")
            build(url, indexed := files.read_tar().index(folder / "index"), stored)
            streamed = files.shuffle().read_tar().shuffle(BUFFER)
            jobs = {"stream": streamed, "full shuffle": indexed.shuffle()}
            compare(url, {key: partial(train_on, pipe) for key, pipe in jobs.items()}, args.rounds)
            before = counts_of(url)[1]
            count = sum(1 for _ in indexed.shuffle().loader(rank=3, world_size=RANKS))
            share = (counts_of(url)[1] - before) * RANKS / stored
            print(f"  one of {RANKS} ranks got {count:,} photos, for {share:.2f} of its share")


def count_rows(pipe: ap.Pipeline[Any]) -> int:
    with pipe.batch(256).loader() as loader:
        ids = [row["id"] for batch in loader for row in batch]
    assert len(set(ids)) == len(ids)
    return len(ids)


def rows(folder: Path, args: argparse.Namespace) -> None:
    for shard in range(ROW_FILES):
        lines = (json.dumps({"id": n, "text": "word " * 60}) for n in range(shard, ROWS, ROW_FILES))
        (folder / f"data/{shard}.jsonl").write_text("\n".join(lines))
    stored = sum(path.stat().st_size for path in (folder / "data").iterdir())
    with serving(folder / "data") as url:
        for name, root in [("HTTP", url), ("disk", folder / "data")]:
            print(f"\n{ROWS:,} short JSONL rows, from {name}")
            files = ap.files([f"{root}/{shard}.jsonl" for shard in range(ROW_FILES)])
            build(url, indexed := files.read_jsonl().index(folder / "index"), stored)
            jobs = {
                "stream": files.shuffle().read_jsonl().shuffle(BUFFER),
                "full shuffle": indexed.shuffle().take(ROWS // 10 if root is url else ROWS),
                "by blocks": indexed.shuffle(block="auto"),
            }
            compare(
                url, {key: partial(count_rows, pipe) for key, pipe in jobs.items()}, args.rounds
            )


def opening(folder: Path, args: argparse.Namespace) -> None:
    print(f"\nA kept index of {args.files:,} files: seconds to len() and the first shuffled record")
    for records in (10**6, args.records):
        (data := folder / f"data/{records}").mkdir()
        for number in range(args.files):
            (data / f"{number}.txt").write_bytes(b"a\n" * (records // args.files))
        index = folder / f"index/{records}"
        built = timed(partial(len, ap.files(data).read_lines().index(index).loader()))
        size = sum(path.stat().st_size for path in index.rglob("*"))
        command = [sys.executable, "-c", OPEN, data, index]
        runs = [subprocess.check_output(command).split() for _ in range(args.rounds)]
        assert {int(run[0]) for run in runs} == {records}
        seconds = [float(run[1]) for run in runs]
        middle, peak = statistics.median(seconds), max(int(run[2]) for run in runs)
        print(
            f"  {records:11,} records: {middle:.2f} s (at most {max(seconds):.2f})"
            f", {peak} MB at the peak of 100,000 reads, "
            f"{size / records:.1f} bytes a record, built in {built:.0f} s"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (photos, rows, opening)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--records", type=int, default=10**8, help="in the index that is opened")
    parser.add_argument("--files", type=int, default=1000, help="and its number of files")
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for part in args.only:
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "data").mkdir()
            parts[part](Path(name), args)
