"""One epoch of local samples from asyncpipe or a DataLoader, for the parts of the GPU check."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from contenders.common import Objects
from rows import Ready, decode_large
from workloads import WORKLOADS

import asyncpipe as ap

Samples = list[str] | Ready  # The paths of JPEGs, or arrays.


def write_jpegs(folder: Path, count: int) -> list[str]:
    """Most are links to the first few, so they take no time to write."""
    jpegs = WORKLOADS["large"].jpegs()
    paths = [f"{folder}/{number:06}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        if number < len(jpegs):
            Path(path).write_bytes(jpegs[number])
        else:
            os.link(paths[number % len(jpegs)], path)
    return paths


def name_of(workers: int | None) -> str:
    return "asyncpipe" if workers is None else f"DataLoader, num_workers={workers}"


def batches(
    samples: Samples, size: int, workers: int | None, device: str | None = None
) -> Iterator[torch.Tensor]:
    """From a DataLoader with so many workers, or for None from asyncpipe with its defaults."""
    ready = isinstance(samples, Ready)
    if workers is None:
        pipe = (ap.source if ready else ap.files)(samples).shuffle()
        if not ready:
            pipe = pipe.read_bytes().map(decode_large, executor="process")
        with pipe.batch(size).collate().to_torch(device=device) as dataset:
            yield from dataset
    else:
        dataset = samples if ready else Objects(samples, decode_large)
        options = {"shuffle": True, "num_workers": workers, "pin_memory": device == "cuda"}
        for batch in torch.utils.data.DataLoader(dataset, size, timeout=30, **options):
            yield batch.to(device, non_blocking=True)
