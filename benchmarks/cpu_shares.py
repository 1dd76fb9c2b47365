"""Where the cores' time goes in the comparison's rows, from building a pipeline to its end."""

import argparse
import statistics
import tempfile

import psutil
from compare import LONGEST_RUN, prepared, run
from contenders import N
from rows import ROWS, Row

COLUMNS = "function", "workers' rest", "host", "trainer", "store", "idle"


def shares(row: Row, data: tuple[str, int]) -> list[float]:
    def store_seconds() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    before = store_seconds()
    with tempfile.TemporaryDirectory() as folder:
        result = run(row, "ours", "default", data, LONGEST_RUN, BENCH_WORK_CLOCK=folder)
    trainer, host, workers = result["cpu"]
    work, whole = result.get("work", 0), N * result["last"]
    used = [work, workers - work, host, trainer, store_seconds() - before]
    return [seconds / whole for seconds in (*used, whole - sum(used))]


if __name__ == "__main__":
    names = [name for name, row in ROWS.items() if row.kind != "async"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    print(f"{'':30}" + "".join(f"{name:>15}" for name in COLUMNS))
    for row in map(ROWS.get, args.rows):
        with prepared(row) as data:
            rounds = [shares(row, data) for _ in range(args.rounds)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{row.title:30}" + "".join(f"{share:15.1%}" for share in medians), flush=True)
