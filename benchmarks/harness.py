"""Side-by-side timing, and the table that every benchmark prints."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Row:
    """One measured figure. `met` is None where the figure has no target."""

    path: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self):
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return f"| {self.path} | {self.measured} | {self.target} | {verdict} |"


def race(contenders: dict[str, Callable], rounds=5, is_warm=False):
    """Each contender's best time in seconds, and its result.

    They take turns, so that a busy spell on the machine hits them all. The first round warms up
    caches and compilers, and does not count. It is left out if all `is_warm` already.
    """
    seconds, results = dict.fromkeys(contenders, float("inf")), {}
    for lap in range(is_warm, rounds + 1):
        for name, run in contenders.items():
            gc.collect()
            bytearray(100_000)  # makes malloc tidy up after the last contender now, off the clock
            start = time.perf_counter()
            results[name] = run()
            elapsed = time.perf_counter() - start
            if lap:
                seconds[name] = min(seconds[name], elapsed)
    return seconds, results


def rate(events, seconds):
    per_second = events / seconds
    if per_second >= 1e8:
        return f"{per_second / 1e6:,.0f}M/s"
    return f"{per_second / 1e6:.3g}M/s" if per_second >= 1e5 else f"{per_second:,.0f}/s"


def versus(path, events, ours, peer, theirs, target=None):
    """A row for our time against a peer's; `target` is the ratio to reach."""
    ratio = theirs / ours
    shown = f"{int(10 * ratio) / 10:,}" if ratio >= 1 else f"{ratio:.2g}"  # no miss rounds up
    measured = f"**{shown}x** {peer} ({rate(events, ours)} to {rate(events, theirs)})"
    if target is None:
        return Row(path, measured)
    return Row(path, measured, f"{target:g}x", ratio >= target)
