"""Keeping docs/benchmarks.md current: a section for each benchmark, and charts of the ratios."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
TABLE_HEAD = "| path | measured | target | |\n|---|---|---|---|"
RATIO_ROW = re.compile(
    r"^\| (.*?) \| \*\*(?:over )?([\d.,]+)x\*\* (.*?) \(.*\| (.*?) \| (.*?) \|$", re.M
)
# The rows that the page opens with, by how they start.
HEADLINES = (
    "`update`, one event",
    "10 million events, all cores",
    "1,000 slices, dictionary keys",
    "`report`, 30 million rows of CSV",
    "By two fields, 3,750 slices",
    "By country and minute",
    "first AUC, 1,000 events",
    "monitor, from a file",
    "monitor, from Kafka",
    "monitor, with a label join",
    "HTTP, batches of 1,000, 16 connections",
    "HTTP, single events, 1 connection",
)


class Bar(NamedTuple):
    label: str
    ratio: float
    target: str
    verdict: str


def save(name, method, rows):
    """Rewrite the benchmark's section, or add it at the end. Its method is its docstring."""
    intro, *sections = re.split(r"^## ", PAGE.read_text("utf-8"), flags=re.M)
    bodies = dict(section.split("\n", 1) for section in sections)
    bodies[name] = "\n".join(("", method.strip(), "", TABLE_HEAD, *map(str, rows)))
    text = "\n".join(f"## {title}\n{body.rstrip()}\n" for title, body in bodies.items())
    PAGE.write_text(
        re.sub(r"(^\|.*\n)+", lambda _: summarize(text), intro, flags=re.M) + text, "utf-8"
    )
    bars = [
        Bar(f"{path.replace('`', '')}, to {peer}", float(ratio.replace(",", "")), goal, verdict)
        for path, ratio, peer, goal, verdict in RATIO_ROW.findall(text)
        if not peer.startswith(("our ", "the "))  # those rows have no peer
    ]
    draw([bar for bar in bars if bar.target], "targets")
    draw(sorted((bar for bar in bars if not bar.target), key=lambda bar: -bar.ratio), "others")


def summarize(text):
    """A table of the plainest row for each of HEADLINES, with a link to its section."""
    lines = ["| path | measured | method |", "|---|---|---|"]
    for start in HEADLINES:
        if rows := [*re.finditer(rf"^\| ({re.escape(start)}.*?) \| .*? \|", text, re.M)]:
            row = min(rows, key=lambda row: len(row[1]))
            section = re.findall(r"^## (.*)", text[: row.start()], re.M)[-1]
            lines.append(f"{row[0]} [{section}](#{section}) |")
    return "\n".join(lines) + "\n"


def draw(bars, name):
    figure = Figure((11, 0.7 + 0.2 * len(bars)), layout="constrained")
    ax = figure.subplots()
    for place, bar in enumerate(bars):
        colour = "#c0392b" if bar.ratio < 1 else "#e08a1e" if "missed" in bar.verdict else "#2a6fbb"
        ax.barh(place, bar.ratio - 1, 0.7, 1, color=colour)
        ax.plot(target := float(bar.target.rstrip("x") or 1), place, "k|", markersize=10)
        ax.text(1.06 * max(bar.ratio, target), place, f"{bar.ratio:,g}", va="center", size=8)
    ax.set_yticks(range(len(bars)), [bar.label for bar in bars], size=8)
    ax.set(xscale="log", ylim=(len(bars), -1), xlabel="times the peer's speed")
    ax.xaxis.set_major_formatter("{x:,g}x")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.parent / f"images/speed-{name}.png", dpi=110)
