"""asyncpipe with its defaults, beside each peer at its best setting.

Contenders take turns, each in a fresh process. The first round sweeps each peer's settings, and
counts its best. The clock runs from building the pipeline to the last batch.
"""

import argparse
import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from chart import draw
from contenders import NAMES, OPTIONAL, PEERS
from limit import limit_of
from rows import ROWS, Row
from store import serving

HERE = Path(__file__).parent
ON_LOOPBACK = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "NO_PROXY": "127.0.0.1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPATH": str(HERE),
}
LONGEST_RUN = 600


@contextlib.contextmanager
def prepared(row: Row) -> Iterator[tuple[str, int]]:
    """Where the row's data is, and its checksum."""
    with tempfile.TemporaryDirectory() as folder:
        checksum = row.write(Path(folder))
        remote = row.kind in ("http", "s3", "tar", "video-http")
        with serving(Path(folder)) if remote else contextlib.nullcontext(folder) as root:
            yield root, checksum


def run(
    row: Row, contender: str, setting: str, data: tuple[str, int], limit: float, **variables: str
) -> Any:
    """Its figures, or None if it took over `limit` seconds."""
    root, checksum = data
    command = [sys.executable, "-W", "ignore", HERE / "one_run.py", row.name, contender, setting]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        # Any hub or S3 request that a peer makes by itself goes to the store too.
        store = root if "://" in root else "http://127.0.0.1:9"
        own = {"HF_HOME": scratch, "HF_ENDPOINT": f"{store}/hub", "AWS_ENDPOINT_URL": store}
        own |= {"RAY_TMPDIR": scratch, "BENCH_SCRATCH": scratch}
        env = os.environ | ON_LOOPBACK | own | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
        with psutil.Popen([*command, root], env=env, **pipes) as process:
            try:
                line = b"?"
                while line and not line.startswith(b'{"count"'):
                    patience = limit + 0.5 if line == b"started\n" else LONGEST_RUN
                    if not select.select([process.stdout], [], [], patience)[0]:
                        return None
                    line = process.stdout.readline()
            finally:
                for each in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
        log.seek(0)
        assert line, f"{contender} {setting} failed:\n{log.read()}"
    result = json.loads(line)
    assert (result["count"], result["sum"]) == (row.count, checksum), (contender, result)
    return result


@cache
def is_available(contender: str) -> bool:
    if contender not in OPTIONAL:
        return True
    command = [sys.executable, "-c", f"import contenders.{contender}"]
    if failed := subprocess.run(
        command, env=os.environ | ON_LOOPBACK, capture_output=True
    ).returncode:
        print(f"{NAMES[contender]} is left out: it needs {OPTIONAL[contender]}.")
    return not failed


def compare(row: Row, rounds: int, only: list[str] | None) -> dict[str, Any]:
    sweeps = {"ours": ["default"], **PEERS[row.name]}
    found: dict[str, dict[str, Any]] = {}
    with prepared(row) as data:
        for contender in filter(
            is_available, (name for name in sweeps if not only or name in only)
        ):
            best = None
            for setting in sweeps[contender]:
                result = run(row, contender, setting, data, best["last"] if best else LONGEST_RUN)
                if result and (best is None or result["last"] < best["last"]):
                    best, found[contender] = result, {"setting": setting, "runs": [result]}
        limits = [limit_of(row)] if row.work else []
        for _ in range(min(rounds, row.most_rounds) - 1):
            for contender, entry in found.items():
                entry["runs"].append(run(row, contender, entry["setting"], data, LONGEST_RUN))
            limits += [limit_of(row)] if row.work else []
    results = {
        NAMES[contender]: {
            "setting": entry["setting"],
            "rates": [round(row.count / each["last"], 1) for each in entry["runs"]],
            "first": round(statistics.median(each["first"] for each in entry["runs"]), 2),
        }
        for contender, entry in found.items()
    }
    return {"limit": statistics.median(limits) if limits else None, "results": results}


def ratio(results: dict[str, Any]) -> float:
    ours, *theirs = (statistics.median(each["rates"]) for each in results.values())
    return ours / max(theirs, default=ours)


def report(row: Row, limit: float | None, results: dict[str, Any]) -> None:
    print(f"\n{row.title}: samples/s, median (range), seconds to the first batch, our ratio")
    ours = statistics.median(next(iter(results.values()))["rates"])
    for name, each in results.items():
        rates = each["rates"]
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
        figures = f"{statistics.median(rates):9,.0f} {spread:22}{each['first']:6.2f}"
        print(f"  {name:24}{each['setting']:18}{figures}{ours / statistics.median(rates):7.2f}")
    if limit is not None:
        print(f"  {'the work alone':42}{limit:9,.0f}")
    aim = f", where {row.required} is the aim" if row.required else ""
    print(f"  ratio to the best peer: {ratio(results):.2f}{aim}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--only", nargs="+", choices=NAMES)
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    args = parser.parse_args()
    figures = {}
    for name in args.rows:
        figures[name] = compare(ROWS[name], args.rounds, args.only)
        report(ROWS[name], **figures[name])
    if args.chart:
        draw({ROWS[name].title: each["results"] for name, each in figures.items()}, args.chart)
