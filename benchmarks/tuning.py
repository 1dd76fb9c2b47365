"""`read_bytes` with `concurrency=None`, beside settings by hand, at three latencies."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

from store import serving

import asyncpipe as ap

SETTINGS = {0.001: (16, 64, 256), 0.03: (128, 256, 512), 0.2: (512, 1024)}
COUNT = 20_000
ROUNDS = 7


def rate(url: str, concurrency: int | None) -> float:
    started = time.perf_counter()
    assert sum(1 for _ in ap.source([url] * COUNT).read_bytes(concurrency=concurrency)) == COUNT
    return COUNT / (time.perf_counter() - started)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small").write_bytes(os.urandom(20_000))
        for latency, by_hand in SETTINGS.items():
            rates: dict[int | None, list[float]] = {setting: [] for setting in (None, *by_hand)}
            with serving(Path(folder), latency) as root:
                ap.run(ap.read(f"{root}/small"))  # Imports the client.
                for _, setting in itertools.product(range(ROUNDS), rates):
                    rates[setting].append(rate(f"{root}/small", setting))
            medians = {setting: statistics.median(each) for setting, each in rates.items()}
            best = max(by_hand, key=medians.__getitem__)
            ratios = [a / b for a, b in zip(rates[None], rates[best], strict=True)]
            print(
                f"{latency * 1000:g} ms: {medians[None]:,.0f} objects/s, which is "
                f"{medians[None] / medians[best]:.2f} of concurrency={best} "
                f"({min(ratios):.2f} to {max(ratios):.2f}, round by round)",
                flush=True,
            )
