"""Memory beyond `import torch`, the pause between epochs, and ten times the samples."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise

import psutil
from compare import ON_LOOPBACK, prepared
from rows import ROWS, OfMember
from workloads import BATCH, BUFFER


def load(name: str, root: str, copies: int, epochs: int) -> None:
    import torch.utils.data  # noqa: F401
    from contenders.common import urls
    from contenders.ours import pipeline

    import asyncpipe as ap

    row, times = ROWS[name], []
    pipe = pipeline(row, root)
    if copies > 1:
        samples = ap.files(urls(row, root) * copies).shuffle().read_tar().shuffle(BUFFER)
        pipe = samples.map(OfMember(row.work), executor="process").batch(BATCH).collate()
    started = time.perf_counter()
    with pipe.to_torch() as dataset:
        for _ in range(epochs):
            times.append([time.perf_counter() - started for _ in dataset])
    print(json.dumps(times))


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


def main() -> None:
    _, bare = watched("-c", "import torch, time; time.sleep(1)")
    for name in ("http", "tar"):
        with prepared(ROWS[name]) as (root, _):
            output, peak = watched(__file__, name, root, 1, 2)
        first, second = json.loads(output)
        usual = statistics.mean(b - a for a, b in pairwise(second))
        print(
            f"{ROWS[name].title}: {peak - bare:.0f} MB over import torch; "
            f"{second[0] - first[-1]:.2f} s between epochs, and {usual:.2f} s between batches"
        )
    with prepared(ROWS["small-tar"]) as (root, _):
        for copies in (2, 20):
            output, peak = watched(__file__, "small-tar", root, copies, 1)
            count, seconds = copies * ROWS["small-tar"].count, json.loads(output)[0][-1]
            print(f"{count:,} small JPEGs in shards: {seconds:.1f} s, {peak - bare:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        load(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
