"""Shuffled windows of a local token file as int64 tensors, beside DataLoader over a memory map.

The peers are the usual dataset, which slices the map for each window, and one whose `__getitems__`
gathers a batch in one call. Each runs with no workers and with two. A job is several epochs over a
file in the page cache, timed from building the loader to its close. The contenders take turns, and
each job's checksum is checked. The last column is the CPU time that a batch takes from the thread
of the loop, its checksum included.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import asyncpipe as ap

LENGTH = 2048

Batches = Iterable[torch.Tensor]


def write(path: Path, windows: int) -> int:
    """Returns an epoch's checksum."""
    tokens = np.random.default_rng(0).integers(50_257, size=(windows, LENGTH), dtype=np.uint16)
    tokens.tofile(path)
    return checksum(tokens)


def checksum(rows: np.ndarray) -> int:
    """It is the same in any order of the windows, as long as their ends stay together."""
    return int((rows[:, 0] ^ rows[:, -1]).sum())


class Sliced(Dataset[torch.Tensor]):
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def rows(self) -> np.ndarray:
        """A plain array, since each slice of an `np.memmap` runs Python code."""
        return np.asarray(np.memmap(self.path, np.uint16, "r")).reshape(-1, LENGTH)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.rows[index].astype(np.int64))


class Gathered(Sliced):
    def __getitems__(self, indices: list[int]) -> torch.Tensor:
        return torch.from_numpy(self.rows[indices].astype(np.int64))


def as_it_is(batch: torch.Tensor) -> torch.Tensor:
    return batch


def with_torch(kind: type[Sliced], workers: int, path: Path, size: int, epochs: int) -> Batches:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    collate = as_it_is if kind is Gathered else None
    loader = DataLoader(kind(path), size, shuffle=True, collate_fn=collate, **options)
    for _ in range(epochs):
        yield from loader


def with_asyncpipe(host: str, path: Path, size: int, epochs: int) -> Batches:
    pipe = ap.tokens(path, length=LENGTH, dtype="uint16").shuffle().batch(size).collate()
    with pipe.to_torch(host=host) as dataset:
        for _ in range(epochs):
            yield from dataset


def seconds(batches: Batches, expected: int) -> tuple[float, float]:
    """On the clock, and of this thread's CPU."""
    started, used, total = time.perf_counter(), time.thread_time(), 0
    for batch in batches:
        assert (batch.dtype, batch.shape[1]) == (torch.int64, LENGTH)
        total += checksum(batch.numpy())
    assert total == expected
    return time.perf_counter() - started, time.thread_time() - used


def compare(path: Path, size: int, args: argparse.Namespace, expected: int) -> None:
    peers = {
        f"{method}, {workers} workers": partial(with_torch, kind, workers)
        for method, kind in (("__getitem__", Sliced), ("__getitems__", Gathered))
        for workers in args.workers
    }
    ours = {f'host="{host}"': partial(with_asyncpipe, host) for host in args.hosts}
    contenders: dict[str, Callable[..., Batches]] = peers | ours
    times: dict[str, list[float]] = {name: [] for name in contenders}
    cpu: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(args.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            job, used = seconds(contenders[name](path, size, args.epochs), expected)
            times[name].append(job)
            cpu[name].append(used * 1e6 * size / (args.windows * args.epochs))
    best = min((times[name] for name in peers), key=statistics.median)
    print(f"\nBatches of {size}: windows a second, seconds a job, ratio to the best peer and range")
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(best, own, strict=True)]
        job, ratio = statistics.median(own), statistics.median(ratios)
        rate, spread = args.windows * args.epochs / job, f"{min(ratios):.2f} to {max(ratios):.2f}"
        loop = f"{statistics.median(cpu[name]):7.0f} µs"
        print(f"  {name:25}{rate:10,.0f}{job:7.1f}{ratio:7.2f}  {spread}{loop}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32, 256])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--hosts", nargs="+", default=["auto"])
    parser.add_argument("--windows", type=int, default=125_000, help="of 4 kB each")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        expected = args.epochs * write(path := Path(folder, "train.bin"), args.windows)
        for size in args.batch_sizes:
            compare(path, size, args, expected)
