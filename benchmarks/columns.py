"""Shuffled batches of a table's columns as tensors, beside a plain pyarrow loop that makes them.

The peer reads each row group on Arrow's threads, permutes it, and slices the tensors of its
columns. asyncpipe has a buffer of as many rows, which it fills from four row groups. A job is
several epochs, timed from building the loader to its close, so a host's start is counted. The
contenders take turns, and each job's checksum is checked.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import asyncpipe as ap

COLUMNS = 40
ROWS = 2_000_000
FILES = 2

Batches = Iterable[dict[str, torch.Tensor]]


def write(folder: Path, args: argparse.Namespace) -> int:
    """Returns an epoch's checksum."""
    random, total = np.random.default_rng(0), 0
    for number in range(FILES):
        values = random.standard_normal((COLUMNS, ROWS // FILES), np.float32)
        table = pa.table({f"x{n}": column for n, column in enumerate(values)})
        options = {"row_group_size": args.group_rows, "use_dictionary": not args.plain}
        pq.write_table(table, folder / f"{number}.parquet", **options)
        total += checksum(values[0], values[-1])
    return total


def checksum(first: np.ndarray, last: np.ndarray) -> int:
    """It is the same in any order of the rows, as long as their columns stay together."""
    return int((first.view(np.uint32) ^ last.view(np.uint32)).sum(dtype=np.uint64))


def with_pyarrow(folder: Path, batch_size: int, args: argparse.Namespace) -> Batches:
    random = np.random.default_rng(0)
    for _ in range(args.epochs):
        for path in sorted(folder.iterdir()):
            file = pq.ParquetFile(path, memory_map=True)
            for group in random.permutation(file.num_row_groups):
                table = file.read_row_group(group)
                order = random.permutation(len(table))
                columns = (torch.from_numpy(each.to_numpy().take(order)) for each in table.columns)
                for parts in zip(*(column.split(batch_size) for column in columns), strict=True):
                    yield dict(zip(table.column_names, parts, strict=True))


def with_asyncpipe(
    folder: Path, batch_size: int, args: argparse.Namespace, host: str
) -> Iterator[dict[str, torch.Tensor]]:
    pipe = ap.files(folder).read_parquet(batch_size=batch_size, shuffle=args.group_rows)
    with pipe.to_torch(host=host) as dataset:
        for _ in range(args.epochs):
            yield from dataset


def seconds(batches: Batches, expected: int) -> float:
    started, total, last = time.perf_counter(), 0, f"x{COLUMNS - 1}"
    for batch in batches:
        assert len(batch) == COLUMNS
        assert batch[last].dtype == torch.float32
        total += checksum(batch["x0"].numpy(), batch[last].numpy())
    assert total == expected
    return time.perf_counter() - started


def compare(folder: Path, batch_size: int, args: argparse.Namespace, expected: int) -> None:
    contenders: dict[str, Callable[..., Batches]] = {
        "pyarrow": with_pyarrow,
        "to_torch()": partial(with_asyncpipe, host="auto"),
        'host="here"': partial(with_asyncpipe, host="here"),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(args.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(contenders[name](folder, batch_size, args), expected))
    print(f"\nBatches of {batch_size:,}: rows a second, seconds a job, ratio to pyarrow and range")
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times["pyarrow"], own, strict=True)]
        job, ratio = statistics.median(own), statistics.median(ratios)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:13}{ROWS * args.epochs / job:12,.0f}{job:7.1f}{ratio:7.2f}  {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--group-rows", type=int, default=100_000, help="and the buffer's")
    parser.add_argument("--plain", action="store_true", help="write no dictionaries")
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        expected = args.epochs * write(Path(name), args)
        for size in args.batch_sizes:
            compare(Path(name), size, args, expected)
