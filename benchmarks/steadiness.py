"""Memory beyond `import torch`, the wait between epochs, and ten times the samples."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil
from compare import ON_LOOPBACK, prepared
from rows import ROWS, OfMember
from workloads import BATCH, BUFFER

ROUNDS = 3
STEP = 1.5  # A trainer's, as a multiple of the time that the loader needs for a batch.


def load(
    name: str, root: str, copies: int = 1, epochs: int = 2, step: float = 0, early: bool = False
) -> None:
    """Prints the wait for each batch of each epoch."""
    import torch.utils.data  # noqa: F401
    from contenders.common import urls
    from contenders.ours import pipeline

    import asyncpipe as ap

    row, waits = ROWS[name], []
    pipe = pipeline(row, root)
    if copies > 1:
        samples = ap.files(urls(row, root) * copies).shuffle().read_tar().shuffle(BUFFER)
        pipe = samples.map(OfMember(row.work), executor="process").batch(BATCH).collate()
    asked = time.perf_counter()
    with pipe.to_torch(head_start=early) as dataset:
        for _ in range(epochs):
            waits.append([])
            for _ in dataset:
                waits[-1].append(time.perf_counter() - asked)
                time.sleep(step)
                asked = time.perf_counter()
    print(json.dumps(waits))


def watched(*arguments: object) -> tuple[str, float]:
    """A fresh process's output, and the peak proportional set size of its tree in MB."""
    command, peak = [sys.executable, *map(str, arguments)], 0
    with psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | ON_LOOPBACK) as process:
        while True:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.25)[0], peak / 1e6


def loaded(bare: float, **options: Any) -> tuple[list[list[float]], float]:
    output, peak = watched(__file__, json.dumps(options))
    return json.loads(output), peak - bare


def two_epochs(bare: float, **options: Any) -> float:
    """Prints medians and ranges, and returns the mean wait within an epoch."""
    rounds = []
    for _ in range(ROUNDS):
        (first, second), memory = loaded(bare, **options)
        others = first[1:] + second[1:]
        rounds.append((first[0], second[0], max(others), statistics.mean(others), memory))
    titles = "first batch", "between epochs", "longest other wait", "mean other wait", "MB"
    for title, each in zip(titles, zip(*rounds, strict=True), strict=True):
        print(f"  {title}: {statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})")
    return statistics.median(each[3] for each in rounds)


def main() -> None:
    _, bare = watched("-c", "import torch, time; time.sleep(1)")
    for name in ("http", "tar"):
        with prepared(ROWS[name]) as (root, _):
            print(f"{ROWS[name].title}, at full speed", flush=True)
            step = STEP * two_epochs(bare, name=name, root=root)
            for early in (False, True):
                print(f"The same, with a step of {step:.2f} s and head_start={early}", flush=True)
                two_epochs(bare, name=name, root=root, step=step, early=early)
    with prepared(ROWS["small-tar"]) as (root, _):
        for copies in (2, 20):
            (waits,), memory = loaded(bare, name="small-tar", root=root, copies=copies, epochs=1)
            count = copies * ROWS["small-tar"].count
            print(f"{count:,} small JPEGs in shards: {sum(waits):.1f} s, {memory:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        load(**json.loads(sys.argv[1]))
    else:
        main()
