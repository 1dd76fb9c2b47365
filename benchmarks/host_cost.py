"""What a host process costs the comparison's rows: `to_torch()` beside `host="here"`, in pairs.

As in the comparison, the clock does not run while this process imports a store's client. A host has
to import it again, and that is counted. With `--cold`, neither has imported it, as in most scripts.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

from compare import HERE, LONGEST_RUN, prepared, run
from rows import ROWS, Row


def measure(row: Row, pairs: int, against: Path | None) -> list[list[Any]]:
    """Each pair is the baseline's figures, and then the host's."""
    other = {"PYTHONPATH": f"{against}{os.pathsep}{HERE}"}
    sides = [("default", other) if against else ("here", {}), ("default", {})]
    found = []
    with prepared(row) as data:
        for number in range(pairs):
            way = -1 if number % 2 else 1
            runs = [run(row, "ours", host, data, LONGEST_RUN, **env) for host, env in sides[::way]]
            found.append(runs[::way])
    return found


if __name__ == "__main__":
    names = [name for name, row in ROWS.items() if row.kind != "async"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--cold", action="store_true", help="count the client's import for both")
    parser.add_argument("--against", type=Path, help="another checkout, to use as the baseline")
    args = parser.parse_args()
    if args.against and not (args.against / "asyncpipe" / "__init__.py").exists():
        parser.error(f"{args.against} is not a checkout of asyncpipe")
    if args.cold:
        os.environ["BENCH_COLD_CLIENT"] = "1"
    print(f"{'':28}{'speed, whole job':24}{'after the first batch':24}first batch, s later")
    for row in map(ROWS.get, args.rows):
        pairs = measure(row, args.pairs, args.against)
        columns = [
            [base["last"] / host["last"] for base, host in pairs],
            [(a["last"] - a["first"]) / (b["last"] - b["first"]) for a, b in pairs],
            [host["first"] - base["first"] for base, host in pairs],
        ]
        cells = (f"{statistics.median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        print(f"{row.title:28}{''.join(f'{cell:24}' for cell in cells)}", flush=True)
