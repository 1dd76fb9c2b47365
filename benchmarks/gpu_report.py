"""Turns the output of the GPU check's parts into one page of Markdown."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PASSED, SKIPPED = "passed", "skipped"
NO_DALI = "not run: DALI is not installed"
LOG_LINES = 300
_TEST = re.compile(r"^(\S+\.py)::.* (PASSED|FAILED|ERROR|SKIPPED)\b", re.MULTILINE)


@dataclass
class Outcome:
    status: str = "not run"
    seconds: float = 0
    output: str = ""

    @property
    def records(self) -> list[dict[str, Any]]:
        """The whole lines of JSON, of which a part that was cut short has some."""
        return [json.loads(line) for line in re.findall(r'^\{".*\}$', self.output, re.MULTILINE)]


def page(notes: list[str], outcomes: dict[str, Outcome]) -> str:
    summary = ([name, each.status, f"{each.seconds:.0f}"] for name, each in outcomes.items())
    blocks = ["# GPU check", *notes, table(["Part", "Result", "Seconds"], summary)]
    sections = {"machine": machine, "tests": tests, "training": training, "scaling": scaling}
    sections |= {"dali-tests": tests, "dali-speed": dali_speed}
    for name, outcome in outcomes.items():
        if outcome.records or _TEST.search(outcome.output):
            title = name.capitalize().replace("Dali-", "DALI's ")
            blocks += [f"## {title}", *sections[name](outcome)]
    for name, outcome in outcomes.items():
        if outcome.status != PASSED and outcome.output:
            lines = [line for line in outcome.output.splitlines() if " PASSED" not in line]
            blocks += [f"## Log of {name}", "\n".join(["````text", *lines[-LOG_LINES:], "````"])]
    return "\n\n".join(blocks) + "\n"


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine(outcome: Outcome) -> list[str]:
    return [table(["Fact", "Value"], outcome.records[0].items())]


def tests(outcome: Outcome) -> list[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for file, result in _TEST.findall(outcome.output):
        counts[file][result] += 1
    results = ["PASSED", "FAILED", "ERROR", "SKIPPED"]
    rows = ([file, *(each[result] for result in results)] for file, each in counts.items())
    return [table(["File", *map(str.capitalize, results)], rows)]


def training(outcome: Outcome) -> list[str]:
    rounds = defaultdict(list)
    for record in outcome.records:
        rounds[record["data"], record["loader"]].append(record)

    def cell(runs: list[dict[str, Any]], figure: str) -> str:
        values = sorted(run[figure] for run in runs)
        spread = f" ({values[0]:,.1f} to {values[-1]:,.1f})" if values[1:] else ""
        return f"{statistics.median(values):,.1f}{spread}"

    columns = {"step": "Step, ms", "slowest": "Slowest, ms", "idle": "Idle, %", "rate": "Images/s"}
    rows = ([*key, len(runs), *(cell(runs, c) for c in columns)] for key, runs in rounds.items())
    return [
        "A ResNet-50: the median of the rounds, and their range. Idle is the time between steps. "
        "A loader that slows the step itself shows against the first row, which loads nothing.",
        table(["Data", "Loader", "Rounds", *columns.values()], rows),
    ]


def scaling(outcome: Outcome) -> list[str]:
    rows, on_one_core = [], {}
    for run in outcome.records:
        library = run["loader"].partition(",")[0]
        if run["cores"] == 1:
            on_one_core[library] = run["rate"]
        gain = f"{run['rate'] / on_one_core[library]:.1f}" if library in on_one_core else ""
        rows.append(
            [run["cores"], run["loader"], f"{run['rate']:,.0f}", gain, f"{run['first']:.1f}"]
        )
    return [
        "Local JPEGs, decoded and resized, with no model and no GPU. Each row is one run.",
        table(["Cores", "Loader", "Images/s", "Times one core", "First batch, s"], rows),
    ]


def dali_speed(outcome: Outcome) -> list[str]:
    rows = (
        [run["cores"], run["decoder"], f"{run['rate']:,.0f}", f"{run['first']:.1f}"]
        for run in outcome.records
    )
    return [
        "Local JPEGs, cropped at random and flipped, as far as the device. There is no model, so "
        "DALI has the GPU to itself. Each row is one run.",
        table(["Cores", "Decoder", "Images/s", "First batch, s"], rows),
    ]
