"""JPEGs a second on 1, 2, 4, 8 and 16 cores, beside DataLoader. It prints JSON for each run."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from local_loaders import batches, name_of, write_jpegs
from workloads import BATCH

COUNTS = (1, 2, 4, 8, 16)
WARM_UP, TIMED = 1.5, 4  # Seconds.
FILES_FOR_A_CORE = {"full": 6144, "small": 2 * BATCH}


def cores_in_order() -> list[int]:
    """Those that this process may use, with the second threads of physical cores last."""

    def is_second_thread(core: int) -> bool:
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        with contextlib.suppress(OSError, ValueError):
            return core != int(path.read_text().replace("-", ",").split(",")[0])
        return False

    return sorted(sorted(os.sched_getaffinity(0)), key=is_second_thread)


def one_run(folder: Path, size: str, ours: bool) -> None:
    cores = len(os.sched_getaffinity(0))
    names = sorted(os.listdir(folder))[: FILES_FOR_A_CORE[size] * cores]
    workers, times = None if ours else cores, []
    started = time.perf_counter()
    with contextlib.closing(batches([f"{folder}/{n}" for n in names], BATCH, workers)) as source:
        for _ in source:
            times.append(time.perf_counter())
            if len(times) > 1 and times[-1] - times[0] > WARM_UP + TIMED:
                break
    warm = [each for each in times if each - times[0] >= WARM_UP]
    timed = warm if len(warm) > 2 * cores else times
    rate = BATCH * (len(timed) - 1) / (timed[-1] - timed[0])
    figures = {"rate": rate, "first": times[0] - started}
    print(json.dumps({"cores": cores, "loader": name_of(workers), **figures}), flush=True)


def main(size: str) -> bool:
    cores, succeeded = cores_in_order(), True
    counts = [count for count in COUNTS if count <= len(cores)]
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), FILES_FOR_A_CORE[size] * counts[-1])
        for count in counts:
            # A fresh process inherits this, and so sizes its thread pools by it.
            os.sched_setaffinity(0, cores[:count])
            for loader in ("asyncpipe", "DataLoader"):
                command = [sys.executable, __file__, "--size", size, "--run", loader, folder]
                succeeded &= subprocess.run(command).returncode == 0
    return succeeded


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=FILES_FOR_A_CORE, default="full")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        one_run(Path(args.run[1]), args.size, ours=args.run[0] == "asyncpipe")
    else:
        sys.exit(not main(args.size))
