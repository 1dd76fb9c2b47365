"""What many ranks cost: planning, taking a state, resuming, and agreeing on the end."""

import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing
from workloads import BATCH, Workload

import asyncpipe as ap

ROUNDS = 5
STEPS = 1000
STEP_SECONDS = 0.005


def planning() -> None:
    files = ap.files("s3://bucket/train-{00000..99999}.tar").shuffle()
    seconds, urls = [], []
    for rank in range(0, 1024, 64):
        started = time.perf_counter()
        with files.loader(rank=rank, world_size=1024) as loader:
            urls += [file.url for file in loader]
        seconds.append(time.perf_counter() - started)
    assert len(set(urls)) == len(urls)
    print(f"One of 1,024 ranks finds its share of 100,000 shards: at most {max(seconds):.2f} s")


def states(folder: Path) -> None:
    workload = Workload("shards", 80_000, (16, 16), (16, 16))
    workload.write(folder)
    samples = ap.files(workload.urls(str(folder))).shuffle().read_tar().shuffle(1000)
    pipe = samples.map(workload.decode).batch(BATCH).collate(to="numpy")
    by_rank, costs = [], []
    for rank in range(2):
        with pipe.loader(rank=rank, world_size=2) as loader:
            by_rank.append([])
            for _ in loader:
                started = time.perf_counter()
                by_rank[-1].append(loader.state_dict())
                costs.append(time.perf_counter() - started)
    largest = max(len(json.dumps(state)) for state in itertools.chain(*by_rank))
    print(f"state_dict(): {statistics.median(costs) * 1e6:.0f} µs, at most {largest:,} bytes")
    steps = list(zip(*by_rank, strict=False))
    for world_size, share in itertools.product((2, 3), (0.1, 0.5, 0.9)):
        seconds = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            with pipe.loader(rank=0, world_size=world_size) as loader:
                loader.load_state_dict(steps[int(share * len(steps))])
                next(iter(loader))
                seconds.append(time.perf_counter() - started)
        print(f"2 ranks to {world_size}, at {share:.0%}: {statistics.median(seconds):.2f} s")


def agreement(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    port = Path(folder, "port")
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port.with_suffix(".part").write_text(str(store.port))
        port.with_suffix(".part").rename(port)
    else:
        while not port.exists():
            time.sleep(0.01)
        store = dist.TCPStore("127.0.0.1", int(port.read_text()))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    pipe = ap.source(range(2 * 8 * STEPS)).filter(lambda n: True).batch(8)
    seconds: dict[str, list[float]] = {"allow": [], "pad": [], "drop": []}
    for uneven in list(seconds) * ROUNDS:
        with pipe.to_torch(uneven=uneven) as dataset:
            started = time.perf_counter()
            for _ in dataset:
                time.sleep(STEP_SECONDS)
                dist.all_reduce(torch.zeros(1))
            seconds[uneven].append((time.perf_counter() - started) / STEPS)
    for uneven, each in seconds.items() if rank == 0 else ():
        step, base = statistics.median(each), statistics.median(seconds["allow"])
        print(f"uneven={uneven!r}: {step * 1000:.2f} ms a step, {step / base:.2f} times 'allow'")
    dist.destroy_process_group()


if __name__ == "__main__":
    planning()
    with tempfile.TemporaryDirectory() as folder:
        states(Path(folder))
        torch.multiprocessing.spawn(agreement, (folder,), nprocs=2)
