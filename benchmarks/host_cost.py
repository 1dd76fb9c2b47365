"""What a host process costs the comparison's rows: `to_torch()` beside `host="here"`, in pairs.

As in the comparison, the clock does not run while this process imports a store's client. A host has
to import it again, and that is counted. With `--cold`, neither has imported it, as in most scripts.

The machine's speed drifts by more than a host costs. So the speeds are given by the clock, and also
for equal work: with each run's length divided by the CPU time of the row's own function.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from compare import HERE, LONGEST_RUN, prepared, run
from rows import ROWS, Row


def clocked_run(row: Row, host: str, data: tuple[str, int], env: dict[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return run(row, "ours", host, data, LONGEST_RUN, BENCH_WORK_CLOCK=folder, **env)


def measure(row: Row, pairs: int, against: Path | None) -> list[list[Any]]:
    """Each pair is the baseline's figures, and then the host's."""
    other = {"PYTHONPATH": f"{against}{os.pathsep}{HERE}"}
    sides = [("default", other) if against else ("here", {}), ("default", {})]
    found = []
    with prepared(row) as data:
        for number in range(pairs):
            way = -1 if number % 2 else 1
            runs = [clocked_run(row, host, data, env) for host, env in sides[::way]]
            found.append(runs[::way])
    return found


def compared(base: Any, host: Any) -> dict[str, float]:
    speed = base["last"] / host["last"]
    later_speed = (base["last"] - base["first"]) / (host["last"] - host["first"])
    drift = host.get("work", 1) / base.get("work", 1)
    return {
        "speed, whole job": speed,
        "the same, equal work": speed * drift,
        "after the first batch": later_speed * drift,
        "first batch, s later": host["first"] - base["first"],
    }


if __name__ == "__main__":
    names = [name for name, row in ROWS.items() if row.work or row.kind == "ready"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--cold", action="store_true", help="count the client's import for both")
    parser.add_argument("--workers", type=int, help="fewer than the cores, to leave one spare")
    parser.add_argument("--against", type=Path, help="another checkout, to use as the baseline")
    args = parser.parse_args()
    if args.against and not (args.against / "asyncpipe" / "__init__.py").exists():
        parser.error(f"{args.against} is not a checkout of asyncpipe")
    if args.cold:
        os.environ["BENCH_COLD_CLIENT"] = "1"
    if args.workers:
        os.environ["BENCH_WORKERS"] = str(args.workers)
    for row in map(ROWS.get, args.rows):
        figures = [compared(*pair) for pair in measure(row, args.pairs, args.against)]
        print(row.title)
        for name in figures[0]:
            values = [each[name] for each in figures]
            spread = f"({min(values):.2f} to {max(values):.2f})"
            print(f"  {name:24}{statistics.median(values):6.3f} {spread}", flush=True)
