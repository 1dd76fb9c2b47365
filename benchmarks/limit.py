"""The rate of a row's function alone, on every core at once, which no loader can beat."""

import contextlib
import os
import subprocess
import sys
import time

from contenders import N
from rows import ROWS, Row

SECONDS = 3
# As in asyncpipe's workers, where it is worth up to a third.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "134217728"}


def limit_of(row: Row) -> float:
    command, env = [sys.executable, __file__, row.name], os.environ | KEEP_FREED_MEMORY
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for _ in range(N)
        ]
        for process in running:
            process.stdout.readline()
        for process in running:
            process.stdin.close()
        return sum(float(process.stdout.read()) for process in running)


if __name__ == "__main__":
    row = ROWS[sys.argv[1]]
    inputs, count = row.inputs(), 0
    print("ready", flush=True)
    sys.stdin.read()  # So that all start together.
    started = time.perf_counter()
    while time.perf_counter() < started + SECONDS:
        for each in inputs:
            row.work(each)
        count += len(inputs)
    print(count / (time.perf_counter() - started))
