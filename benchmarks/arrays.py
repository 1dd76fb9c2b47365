"""Shuffled batches of an array's rows, beside NumPy's own indexing with a permutation.

Each round is one epoch of each in turn. Ours includes the array's checksum, and a loader's start.
"""

import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

import asyncpipe as ap

ROUNDS = 7
SHAPES = [(2_000_000, 32, 256), (1_000_000, 128, 1024), (200_000, 784, 256), (4000, 37_632, 64)]


def indexed(features: Any, labels: Any, size: int) -> Iterator[Any]:
    order = np.random.default_rng().permutation(len(labels))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield torch.from_numpy(features[rows]), torch.from_numpy(labels[rows])


def ours(features: Any, labels: Any, size: int) -> Iterator[Any]:
    pairs = ap.zip(ap.source(features), ap.source(labels))
    with pairs.shuffle().batch(size).collate().to_torch() as dataset:
        yield from dataset


def seconds(batches: Iterable[Any], count: int) -> float:
    started, seen = time.perf_counter(), [labels for _, labels in batches]
    elapsed = time.perf_counter() - started
    assert torch.cat(seen).sort().values.equal(torch.arange(count))
    return elapsed


if __name__ == "__main__":
    print("rows, float32 columns, batch: rows a second, and the ratio to NumPy (range)")
    for count, width, size in SHAPES:
        labels, rows = np.arange(count), np.random.default_rng(0).random((count, width), np.float32)
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, rows)
            for name, features in ("in memory", rows), ("mapped", np.load(file.name, "r")):
                rounds = [
                    [seconds(each(features, labels, size), count) for each in (ours, indexed)]
                    for _ in range(ROUNDS)
                ]
                rate = count / statistics.median(own for own, _ in rounds)
                ratios = sorted(theirs / own for own, theirs in rounds)
                spread = f"{ratios[ROUNDS // 2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                print(f"{count:>9,} {width:>6,} {size:>5}  {name:10}{rate:12,.0f}  {spread}")
