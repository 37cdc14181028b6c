"""Keeping docs/benchmarks.md current: a section for each benchmark, and a chart of the ratios."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
CHART = PAGE.parent / "images/benchmarks.png"
TABLE_HEAD = "| path | measured | target | |\n|---|---|---|---|"
RATIO_ROW = re.compile(
    r"^\| (.*?) \| \*\*(?:over )?([\d.,]+)x\*\* (.*?) \(.*\| (.*?) \| (.*?) \|$", re.M
)
COLOURS = {"met": "#2a6fbb", "**missed**": "#e08a1e"}


def save(name, method, rows):
    """Rewrite the benchmark's section, or add it at the end. Its method is its docstring."""
    intro, *sections = re.split(r"^## ", PAGE.read_text("utf-8"), flags=re.M)
    bodies = dict(section.split("\n", 1) for section in sections)
    bodies[name] = "\n".join(("", method.strip(), "", TABLE_HEAD, *map(str, rows)))
    text = "\n".join(f"## {title}\n{body.rstrip()}\n" for title, body in bodies.items())
    PAGE.write_text(intro + text, "utf-8")
    draw(bodies)


def draw(bodies):
    bars = [
        (f"{name}: {path.replace('`', '')} ({peer})", float(ratio.replace(",", "")), goal, verdict)
        for name, body in bodies.items()
        for path, ratio, peer, goal, verdict in RATIO_ROW.findall(body)
        if re.fullmatch(r"[\d.]+x", goal) or (not goal and ratio.startswith("0"))
    ]
    figure = Figure((11, 1.2 + 0.21 * len(bars)), layout="constrained")
    ax = figure.subplots()
    for place, (_, ratio, goal, verdict) in enumerate(bars):
        ax.barh(place, ratio - 1, 0.7, 1, color="#c0392b" if ratio < 1 else COLOURS[verdict])
        ax.plot(target := float(goal.rstrip("x") or 1), place, "k|", markersize=10)
        ax.text(1.06 * max(ratio, target), place, f"{ratio:,g}", va="center", size=8)
    ax.set_yticks(range(len(bars)), [bar[0] for bar in bars], size=8)
    ax.set(xscale="log", ylim=(len(bars), -1), xlabel="times the peer's speed")
    ax.xaxis.set_major_formatter("{x:,g}x")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle("A tick marks the target. Orange misses it, and at red the peer wins.", size=11)
    figure.savefig(CHART, dpi=110)
