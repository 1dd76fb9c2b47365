"""What a loader costs the training step, beside DataLoader (with WebDataset, for shards).

The step is many small torch calls, as when Python launches a GPU's kernels, so each call has to win
the GIL back. It is timed together with the `next()` before it. The step has one core, and the
loader's processes have the others. It is long enough that the slowest loader is idle half the time.

A shared machine's speed changes from one second to the next. So a step's length is taken as its
time on the clock over the CPU time of its own calls, which is 1 if nothing ever holds it up. That
leaves out any slowing of the calls themselves, as through a shared cache. The last ratio includes
it, with much more noise: it is to the clock time of bare steps, which are run in between.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from compare import ON_LOOPBACK, prepared
from rows import ROWS, Row
from workloads import BATCH

# Small, so that steps are short and what a batch costs the trainer shows.
BATCHES = {"local": 8, "http": 8, "tar": 8, "s3": 32, "small-tar": 32, "jsonl": 64, "ready": 16}
CONTENDERS = {"auto": "asyncpipe", "here": 'host="here"', "peer": "DataLoader"}
SHORTEST_STEP = 0.02
BLOCKS, STEPS_IN_A_BLOCK = 5, 36
WARM_UP = 10


def batches_of(row: Row, root: str, contender: str, cores: int) -> Any:
    if contender != "peer":
        pipe = importlib.import_module("contenders.ours").pipeline(row, root)
        return pipe.to_torch(host=contender)
    # A worker makes one request at a time. The S3 objects are read over plain HTTP, as is lightest.
    workers = {"http": 12 * cores, "s3": 32 * cores}.get(row.kind, min(8, cores))
    peer = "webdataset_" if row.kind == "tar" else "dataloader"
    return importlib.import_module(f"contenders.{peer}").batches(row, root, str(workers))


def on_its_own_cores(row: Row, root: str, contender: str) -> Iterator[Any]:
    cores = os.sched_getaffinity(0)
    own, *others = sorted(cores)
    os.sched_setaffinity(0, others)  # The loader's processes inherit this.
    batches = iter(batches_of(row, root, contender, len(others)))
    for _ in range(WARM_UP):
        next(batches)
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, [own] if thread == threading.get_native_id() else cores)
    return batches


def measure(name: str, root: str, contender: str, step_seconds: float) -> dict[str, float]:
    """With a step of 0 it only finds how long the loader takes for a batch."""
    import torch

    torch.set_num_threads(1)
    x = torch.ones(16)

    def step(calls: int) -> float:
        before = time.thread_time()
        for _ in range(calls):
            x.add(1)
        return time.thread_time() - before

    calls = round(step_seconds / min(step(5000) for _ in range(20)) * 5000)
    batches, count = on_its_own_cores(ROWS[name], root, contender), BLOCKS * STEPS_IN_A_BLOCK
    if not calls:
        started = time.perf_counter()
        for _ in range(count):
            next(batches)
        return {"period": (time.perf_counter() - started) / count}
    time.sleep(1)  # The loader fills its queues.
    loaded: list[tuple[float, float]] = []
    bare: list[tuple[float, float]] = []
    cpu = 0.0
    for _ in range(BLOCKS):
        for times in (loaded, bare):
            before = time.process_time()
            for _ in range(STEPS_IN_A_BLOCK // (1 if times is loaded else 3)):
                started = time.perf_counter()
                batch = next(batches) if times is loaded else None
                before += (own := step(calls))
                times.append((time.perf_counter() - started, own))
            del batch
            if times is loaded:
                time.sleep(0.2)  # It finishes the work that those steps have caused.
                cpu += time.process_time() - before
    stretch = [clock / own for clock, own in loaded]
    return {
        "mean": statistics.mean(stretch),
        "p95": statistics.quantiles(stretch, n=20)[-1],
        "to bare": statistics.mean(t for t, _ in loaded) / statistics.mean(t for t, _ in bare),
        "cpu": 1e6 * cpu / (count * BATCH),
    }


def run(*arguments: Any) -> dict[str, float]:
    env = os.environ | ON_LOOPBACK | {"BENCH_BATCH": str(BATCHES[arguments[0]])}
    command = [sys.executable, "-W", "ignore", __file__, "--one", json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def compare(name: str, rounds: int, contenders: list[str]) -> None:
    with prepared(ROWS[name]) as (root, _):
        slowest = max(run(name, root, each, 0)["period"] for each in ("auto", "peer"))
        seconds = max(SHORTEST_STEP, 2 * slowest)
        runs = [
            {each: run(name, root, each, seconds) for each in contenders} for _ in range(rounds)
        ]
    print(f"\n{ROWS[name].title}: batches of {BATCHES[name]}, steps of {1000 * seconds:.0f} ms")
    heads = "mean", "p95", "mean to peer", "p95 to peer", "clock to bare"
    print(f"  {'':13}{''.join(f'{head:24}' for head in heads)}CPU, µs a sample")
    for each in contenders:
        columns = [[one[each][key] for one in runs] for key in ("mean", "p95")]
        columns += [[one[each][key] / one["peer"][key] for one in runs] for key in ("mean", "p95")]
        columns += [[one[each]["to bare"] for one in runs]]
        cells = (f"{statistics.median(c):.3f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        cpu = statistics.median(one[each]["cpu"] for one in runs)
        print(f"  {CONTENDERS[each]:13}{''.join(f'{c:24}' for c in cells)}{cpu:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=BATCHES, default=BATCHES)
    parser.add_argument("--without-here", action="store_true", help='leave out host="here"')
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(*args.one)))
    elif not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        print("The step time is not measured: it needs Linux, and two cores.")
    else:
        for row_name in args.rows:
            names = [each for each in CONTENDERS if each != "here" or not args.without_here]
            compare(row_name, args.rounds, names)
