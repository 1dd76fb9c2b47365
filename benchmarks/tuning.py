"""`read_bytes` with `concurrency=None`, beside settings by hand, at three latencies.

A machine's speed drifts, so settings are compared within each round, and take turns to go first.
"""

import math
import os
import statistics
import tempfile
import time
from pathlib import Path

from store import serving

import asyncpipe as ap

SETTINGS = {0.001: (16, 32, 64), 0.03: (128, 256, 512), 0.2: (1024, 2048, 4096)}
COUNT = 20_000
ROUNDS = 16


def rate(url: str, concurrency: int | None) -> float:
    started = time.perf_counter()
    assert sum(1 for _ in ap.source([url] * COUNT).read_bytes(concurrency=concurrency)) == COUNT
    return COUNT / (time.perf_counter() - started)


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The geometric mean, and its standard error."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    mean = math.exp(statistics.mean(logs))
    return f"{mean:.2f} ± {mean * statistics.stdev(logs) / math.sqrt(len(logs)):.2f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small").write_bytes(os.urandom(20_000))
        for latency, by_hand in SETTINGS.items():
            settings = [None, *by_hand]
            rates: dict[int | None, list[float]] = {setting: [] for setting in settings}
            with serving(Path(folder), latency) as root:
                ap.run(ap.read(f"{root}/small"))  # Imports the client.
                for _ in range(ROUNDS):
                    for setting in settings:
                        rates[setting].append(rate(f"{root}/small", setting))
                    settings.append(settings.pop(0))
            tuned = rates.pop(None)
            print(f"{latency * 1000:g} ms: {statistics.geometric_mean(tuned):,.0f} objects/s")
            for setting, each in rates.items():
                print(f"  {ratio(tuned, each)} of concurrency={setting}", flush=True)
