"""A ResNet-50's step time and the GPU's idle time, on each loader. It prints JSON for each run.

Local JPEGs show the whole pipeline, and ready float32 arrays only the way to the GPU. For those,
DataLoader's 16 workers need some 3 GB of /dev/shm.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from local_loaders import Samples, batches, name_of, write_jpegs
from rows import Ready


class Size(NamedTuple):
    batch: int
    warm_up: int
    steps: int
    rounds: int  # At most.
    stride: int  # The model sees every so-manyth pixel.


SIZES = {
    "cuda": Size(batch=128, warm_up=16, steps=64, rounds=3, stride=1),
    "cpu": Size(batch=8, warm_up=1, steps=4, rounds=2, stride=2),
    "small": Size(batch=2, warm_up=1, steps=2, rounds=1, stride=7),
}
SPARE_BATCHES = 64  # So that a loader is still at work during the last step.


class HostEvent:
    """A CUDA event's part, for a step on the CPU."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


class Training:
    def __init__(self, device: str, size: Size) -> None:
        self.device, self.size = device, size
        self.model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.labels = torch.arange(size.batch, device=device)

    def step(self, images: torch.Tensor) -> None:
        if images.dtype == torch.uint8:
            images = images.permute(0, 3, 1, 2) / 255
        images = images[..., :: self.size.stride, :: self.size.stride]
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            scores = self.model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, self.labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def measure(self, source: Iterator[torch.Tensor]) -> dict[str, float]:
        """A step lasts from the end of the one before. Until its first kernel, the GPU is idle."""
        starts, ends = [], []
        for images in itertools.islice(source, self.size.warm_up + self.size.steps):
            starts.append(self.mark())
            self.step(images)
            ends.append(self.mark())
            ends[-2:][0].synchronize()  # As a trainer that logs the last step's loss.
        ends[-1].synchronize()
        timed = range(self.size.warm_up, self.size.warm_up + self.size.steps)
        steps = [ends[n - 1].elapsed_time(ends[n]) for n in timed]
        waits = [ends[n - 1].elapsed_time(starts[n]) for n in timed]
        return {
            "step": statistics.mean(steps),
            "slowest": max(steps),
            "idle": 100 * sum(waits) / sum(steps),
            "rate": 1000 * self.size.batch / statistics.mean(steps),
        }

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self.device == "cuda" else HostEvent()
        event.record()
        return event


def one_round(training: Training, workloads: dict[str, Samples]) -> bool:
    """False if a loader has failed. The others are still measured."""
    size, device, succeeded = training.size, training.device, True
    cores = len(os.sched_getaffinity(0))
    sweep = sorted({max(1, min(cores, 16) // part) for part in (4, 2, 1)})
    resident = torch.randint(256, (size.batch, 224, 224, 3), dtype=torch.uint8, device=device)
    figures = training.measure(itertools.repeat(resident))
    print(json.dumps({"data": "One batch", "loader": "none", **figures}), flush=True)
    for (data, samples), workers in itertools.product(workloads.items(), [None, *sweep]):
        try:
            with contextlib.closing(batches(samples, size.batch, workers, device)) as source:
                figures = training.measure(source)
        except Exception:
            traceback.print_exc()
            succeeded = False
        else:
            print(json.dumps({"data": data, "loader": name_of(workers), **figures}), flush=True)
    return succeeded


def main(device: str, small: bool, deadline: float) -> bool:
    size = SIZES["small" if small else device]
    torch.backends.cudnn.benchmark = True
    training = Training(device, size)
    for _ in range(size.warm_up):  # cuDNN chooses its kernels.
        training.step(torch.rand(size.batch, 3, 224, 224, device=device))
    count = size.batch * (size.warm_up + size.steps + SPARE_BATCHES)
    with tempfile.TemporaryDirectory() as folder:
        workloads = {"JPEGs": write_jpegs(Path(folder), count), "Ready arrays": Ready(count)}
        for _ in range(size.rounds):
            started = time.time()
            if not one_round(training, workloads):
                return False
            if time.time() + 1.3 * (time.time() - started) > deadline:
                break
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true")
    parser.add_argument(
        "--deadline", type=float, default=float("inf"), help="a Unix time that rounds must fit in"
    )
    raise SystemExit(not main(**vars(parser.parse_args())))
