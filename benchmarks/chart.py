"""Draws the rates of compare.py."""

import statistics
from pathlib import Path
from typing import Any


def draw(rows: dict[str, dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    lines = -(-len(rows) // 2)
    figure, grid = plt.subplots(lines, 2, figsize=(9, 1.8 * lines), layout="constrained")
    for axes in grid.flat:
        axes.set_visible(False)
    for axes, (title, results) in zip(grid.flat, rows.items(), strict=False):
        rates = [each["rates"] for each in results.values()]
        medians = list(map(statistics.median, rates))
        spread = [
            [abs(end(r) - m) for r, m in zip(rates, medians, strict=True)] for end in (min, max)
        ]
        colours = ["#1f6feb" if name == "asyncpipe" else "#afb8c1" for name in results]
        axes.barh(list(results), medians, xerr=spread, color=colours, error_kw={"lw": 0.8})
        axes.set(visible=True, title=title)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("samples a second: median and range")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
