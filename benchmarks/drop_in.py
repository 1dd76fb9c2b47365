"""`ap.DataLoader` beside torch's, with the same arguments. The two take turns in one process."""

import io
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

import asyncpipe as ap

ROUNDS = 5


@dataclass
class Made(data.Dataset[Any]):
    size: int
    make: Callable[[], Any]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.make(), index


class Numbers(data.IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(100_000))


def workloads() -> dict[str, tuple[Any, int]]:
    """Each dataset, and its number of workers."""
    pixels = np.random.default_rng(0).integers(256, size=(47, 63, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((500, 375)).save(photo := io.BytesIO(), "JPEG")
    large, small = torch.zeros(3, 224, 224), torch.zeros(16)

    def decode() -> Any:
        return np.array(Image.open(io.BytesIO(photo.getvalue())).resize((224, 224)))

    return {
        "JPEGs": (Made(1500, decode), 2),
        "ready 600 kB tensors": (Made(3000, lambda: large), 2),
        "ready 64-byte tensors": (Made(50_000, lambda: small), 2),
        "the same, with no workers": (Made(100_000, lambda: small), 0),
        "a stream of numbers, with no workers": (Numbers(), 0),
    }


def main() -> None:
    for name, (dataset, workers) in workloads().items():
        seconds: dict[Any, list[float]] = {data.DataLoader: [], ap.DataLoader: []}
        options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        for _ in range(ROUNDS):
            for kind, times in seconds.items():
                started = time.perf_counter()
                count = sum(1 for _ in kind(dataset, 32, isinstance(dataset, Made), **options))
                times.append((time.perf_counter() - started) / count)
        theirs, ours = map(statistics.median, seconds.values())
        print(f"{name:38} {theirs * 1e3:7.2f} ms {ours * 1e3:7.2f} ms {theirs / ours:5.2f}")


if __name__ == "__main__":
    main()
