"""How full `pack(buffer=)` makes its rows and how fast, beside best fit over the whole dataset.

The peer sorts all sequences by length and puts each in the fullest row that has room for it
(best-fit decreasing). It then builds the same fields as `pack`. The sequences are arrays in memory,
none longer than a row. The contenders take turns, and each job's checksum is checked.
"""

import argparse
import json
import statistics
import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

import asyncpipe as ap

LENGTH = 2048

Sample = dict[str, np.ndarray]

SPREADS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "log-normal, median 400": lambda random, n: random.lognormal(6, 0.9, n),
    "uniform, 1 to 2,048": lambda random, n: random.integers(1, LENGTH + 1, n),
    "uniform, 200 to 400": lambda random, n: random.integers(200, 401, n),
    "log-normal, median 20": lambda random, n: random.lognormal(3, 0.8, n),
    "uniform, 500 to 900": lambda random, n: random.integers(500, 901, n),
    "normal, 800 and 200": lambda random, n: random.normal(800, 200, n),
    "normal, 600 and 100": lambda random, n: random.normal(600, 100, n),
    "normal, 450 and 50": lambda random, n: random.normal(450, 50, n),
}


def dataset(spread: str, count: int) -> list[Sample]:
    random = np.random.default_rng(0)
    lengths = SPREADS[spread](random, count).clip(1, LENGTH).astype(int)
    tokens = random.integers(1, 50_257, lengths.sum(), np.int32)
    return [{"input_ids": ids, "labels": ids} for ids in np.split(tokens, lengths.cumsum()[:-1])]


def best_fit_decreasing(samples: list[Sample]) -> Iterable[Sample]:
    lengths = [len(sample["input_ids"]) for sample in samples]
    rows: list[list[int]] = []
    rooms: list[int] = []  # Each amount of room that some row has, in order.
    with_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    for number in np.argsort(lengths)[::-1].tolist():
        at = bisect_left(rooms, lengths[number])
        if at == len(rooms):
            room = LENGTH
            rows.append(row := [])
        else:
            row = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        row.append(number)
        if room := room - lengths[number]:
            if not with_room[room]:
                insort(rooms, room)
            with_room[room].append(row)
    positions = np.arange(LENGTH)
    for row in rows:
        sizes = [lengths[number] for number in row]
        used = sum(sizes)
        ids, labels, places, segments = np.zeros((4, LENGTH), np.int64)
        np.concatenate([samples[number]["input_ids"] for number in row], out=ids[:used])
        np.concatenate([samples[number]["labels"] for number in row], out=labels[:used])
        labels[used:] = -100
        np.concatenate([positions[:size] for size in sizes], out=places[:used])
        segments[:used] = positions[1 : len(row) + 1].repeat(sizes)
        yield {"input_ids": ids, "labels": labels, "position_ids": places, "segment_ids": segments}


def packed(buffer: int | None, samples: list[Sample]) -> ap.Pipeline[Sample]:
    return ap.source(samples).pack(LENGTH, overflow="raise", pad=0, buffer=buffer)


def largest_state(buffer: int | None, samples: list[Sample]) -> int:
    with packed(buffer, samples).loader() as loader:
        return max(len(json.dumps(loader.state_dict())) for n, _ in enumerate(loader) if not n % 50)


def job(make: Callable[[], Iterable[Sample]], expected: int) -> tuple[float, int]:
    """Its seconds, and its count of rows."""
    started = time.perf_counter()
    sums = [int(row["input_ids"].sum()) for row in make()]
    assert sum(sums) == expected
    return time.perf_counter() - started, len(sums)


def compare(spread: str, args: argparse.Namespace) -> None:
    samples = dataset(spread, args.sequences)
    tokens = sum(len(sample["input_ids"]) for sample in samples)
    expected = sum(int(sample["input_ids"].sum()) for sample in samples)
    buffers = {f"buffer={buffer}": buffer for buffer in (None, *args.buffers)}
    peer = "best-fit decreasing"
    contenders: dict[str, Callable[[], Iterable[Sample]]] = {
        peer: partial(best_fit_decreasing, samples),
        **{name: partial(packed, buffer, samples) for name, buffer in buffers.items()},
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rows = {}
    for number in range(args.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            seconds, rows[name] = job(contenders[name], expected)
            times[name].append(seconds)
    print(f"\n{spread}: fill, sequences a second, ratio to the peer and range, largest state")
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times[peer], own, strict=True)]
        fill, rate = tokens / (rows[name] * LENGTH), len(samples) / statistics.median(own)
        ratio = f"{statistics.median(ratios):.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
        state = f"{largest_state(buffers[name], samples):8,} B" if name in buffers else ""
        print(f"  {name:20}{fill:7.1%}{rate:10,.0f}   {ratio}{state}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buffers", type=int, nargs="+", default=[256, 1000])
    parser.add_argument("--sequences", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for spread in SPREADS:
        compare(spread, args)
