"""Each reader on a caller's loop, beside a blocking loop over the library that it builds on.

A 2 ms timer runs on the same loop, and shows whether parsing holds it up.
"""

import asyncio
import csv
import json
import statistics
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import asyncpipe as ap

COUNT = 100_000
ROUNDS = 3


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    words = [random.bytes(3).hex() for _ in range(5000)]
    picks = random.integers(len(words), size=(COUNT, 140)).tolist()
    rows = [{"id": n, "text": ", ".join(words[w] for w in row)} for n, row in enumerate(picks)]
    for name in ("a.jsonl", "a.jsonl.zst"):
        ap.run(ap.source(rows).write_jsonl(folder / name))
    ap.run(ap.source([{"json": row} for row in rows]).write_tar(folder / "a.tar"))
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=10_000)
    with open(folder / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for row in rows:
            archive.writestr(f"{row['id']}.txt", row["text"])


def blocking(path: Path) -> Iterator[Any]:
    if path.suffix == ".parquet":
        for batch in pq.ParquetFile(path).iter_batches():
            yield from batch.to_pylist()
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.infolist())
    elif path.suffix == ".tar":
        with tarfile.open(path, "r|") as tar:
            yield from (tar.extractfile(member).read() for member in tar)
    else:
        with (zstandard.open if path.suffix == ".zst" else open)(path, "rt", newline="") as file:
            yield from csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)


async def on_the_loop(pipe: ap.Pipeline[Any], late: list[float]) -> int:
    async def tick() -> None:
        while True:
            due = time.perf_counter() + 0.002
            await asyncio.sleep(0.002)
            late.append(time.perf_counter() - due)

    timer, count = asyncio.create_task(tick()), 0
    async for _ in pipe:
        count += 1
    timer.cancel()
    return count


def compare(path: Path, reader: str) -> None:
    ours, theirs, late = [], [], []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        assert asyncio.run(on_the_loop(getattr(ap.files(path), reader)(), late)) == COUNT
        middle = time.perf_counter()
        assert sum(1 for _ in blocking(path)) == COUNT
        ours.append(COUNT / (middle - started))
        theirs.append(COUNT / (time.perf_counter() - middle))
    rate, plain = statistics.median(ours), statistics.median(theirs)
    p99, worst = 1000 * np.percentile(late, [99, 100])
    print(f"  {path.name:13}{rate:9,.0f}{rate / plain:8.2f}{p99:9.1f}{worst:9.1f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        print(
            f"\n{COUNT:,} records of 1 kB: a second, ratio to blocking, timer p99 and worst in ms"
        )
        compare(folder / "a.jsonl", "read_jsonl")
        compare(folder / "a.jsonl.zst", "read_jsonl")
        compare(folder / "a.csv", "read_csv")
        compare(folder / "a.parquet", "read_parquet")
        compare(folder / "a.tar", "read_tar")
        compare(folder / "a.zip", "read_archive")
