"""What a host process costs the comparison's rows: `to_torch()` beside `host="here"`, in pairs.

As in the comparison, the clock does not run while this process imports a store's client. A host has
to import it again, and that is counted.
"""

import argparse
import statistics

from compare import LONGEST_RUN, prepared, run
from rows import ROWS

if __name__ == "__main__":
    names = [name for name, row in ROWS.items() if row.kind != "async"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    print(f"{'':28}{'speed, whole job':24}{'after the first batch':24}first batch, s later")
    for row in map(ROWS.get, args.rows):
        pairs = []
        with prepared(row) as data:
            for number in range(args.pairs):
                order = ["here", "default"][:: -1 if number % 2 else 1]
                runs = {each: run(row, "ours", each, data, LONGEST_RUN) for each in order}
                pairs.append((runs["here"], runs["default"]))
        columns = [
            [here["last"] / host["last"] for here, host in pairs],
            [(a["last"] - a["first"]) / (b["last"] - b["first"]) for a, b in pairs],
            [host["first"] - here["first"] for here, host in pairs],
        ]
        cells = (f"{statistics.median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        print(f"{row.title:28}{''.join(f'{cell:24}' for cell in cells)}", flush=True)
