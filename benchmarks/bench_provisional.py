"""Do the 95% intervals of provisional metrics hold the value that comes in the end?

Each run generates 120,000 predictions over three timeouts, 3% of them positive, in three slices.
Traffic doubles over the run and swings threefold on the way. Clicks have exponential delays and a
30-minute timeout; chargebacks have log-normal delays and a 30-day timeout. The join is read once,
at the end of the predictions. The final values come from all the labels, with no join.

Coverage is of the positive rate, the calibration ratio, the AUC, log loss and recall, in every
window that is from 20% to 95% mature. A window is a tenth of the timeout. The "range" is the whole
run, which mixes final and pending windows.

More feeds break the assumption that one delay curve fits all: a slice is four times slower
and its traffic surges, or high scores get their labels sooner. Or, half a timeout before the end,
labels start to take three times as long: all that are due, or those of new predictions alone. An
estimate that the join withholds counts as no miss, and is counted apart.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit

import streammetrics as sm

from .harness import Row

START, MINUTE, DAY = 1_700_006_400, 60, 86_400
METRICS = ("actual_rate", "calibration_ratio", "roc_auc", "log_loss", "recall")
SLICES = np.array(["web", "app", "mail"])
KINDS = {"clicks": 30 * MINUTE, "chargebacks": 30 * DAY}


class Feed(NamedTuple):
    timeout: int
    time: np.ndarray
    score: np.ndarray
    key: np.ndarray
    is_positive: np.ndarray  # within the timeout
    label_time: np.ndarray
    now: float

    def join(self, sink, on_timeout="negative", **columns):
        """A join that has all the predictions, and the labels that have come by now."""
        join = sm.LabelJoin(sink, f"{self.timeout}s", on_timeout)
        columns |= {"key": self.key} if sink.slice_fields else {}
        join.add_predictions(np.arange(len(self.time)), self.score, time=self.time, **columns)
        seen = np.flatnonzero(self.is_positive & (self.label_time <= self.now))
        join.add_labels(seen, 1, time=self.label_time[seen])
        join.advance(self.now)
        return join


def generate(seed, kind="clicks", fault=None, size=120_000, timeouts=3.0):
    random, timeout = np.random.default_rng(seed), KINDS[kind]
    grid = np.linspace(0, timeouts, 1000)
    traffic = 2 ** (grid / timeouts) * (1 + 0.5 * np.sin(5 * grid + seed))
    since = np.interp(np.sort(random.random(size)), traffic.cumsum() / traffic.sum(), grid)
    level, key = random.normal(size=size), random.choice(SLICES, size, p=(0.5, 0.3, 0.2))
    is_click = kind == "clicks"
    delay = random.exponential(0.2, size) if is_click else random.lognormal(-1.2, 0.8, size)
    if fault == "slow slice":
        key[(since > timeouts - 0.5) & (random.random(size) < 0.4)] = "mail"
        delay *= np.where(key == "mail", 2.0, 0.5)
    elif fault == "score":
        delay *= np.exp(-0.6 * (level - 1))
    elif fault == "slowdown":
        delay *= np.where(since > timeouts - 0.5, 3.0, 1.0)
    elif fault == "backlog":  # from then on, labels come at a third of the pace
        delay += 2.0 * np.maximum(since + delay - np.maximum(since, timeouts - 0.5), 0.0)
    score = expit(1.1 * level - 4)
    is_positive = (random.random(size) < score) & (delay <= 1)
    time, label_time = START + since * timeout, START + (since + delay) * timeout
    return Feed(timeout, time, score, key, is_positive, label_time, START + timeouts * timeout)


def new_sink(feed):
    sliced = sm.Sliced(sm.BinaryMetrics(threshold=0.05, max_bins=2048), by="channel")
    return sm.Windowed(sliced, f"{feed.timeout // 10}s")


def compare(feed):
    """For each estimate: where it is, its metric, and whether it holds (None if withheld)."""
    found, final = feed.join(new_sink(feed)).provisional(), new_sink(feed)
    final.update_many(feed.is_positive, feed.score, key=feed.key, time=feed.time)
    pairs = [("range", found, final)]
    for (_, window), (_, truth) in zip(found.windows(), final.windows(), strict=True):
        if not window.is_final:
            pairs.append(("window", window, truth))
            pairs += [(f"slice {key}", each, truth[key]) for key, each in window.slices().items()]
    for place, estimate, truth in pairs:
        if place == "range" or not (estimate.maturity < 0.2 or estimate.maturity > 0.95):
            intervals, values = estimate.intervals(), truth.figures(METRICS)
            for name in METRICS:
                low, high = intervals.get(name, (np.nan, np.nan))
                is_withheld = name in estimate.hidden or np.isnan(low)
                yield place, name, None if is_withheld else low <= values[name] <= high


def tally(seeds, *arguments, **options):
    """The outcomes of `compare` by place and metric, as floats with NaN for what was withheld."""
    outcomes = defaultdict(list)
    for seed in seeds:
        for place, name, is_held in compare(generate(seed, *arguments, **options)):
            outcomes[place, name].append(is_held)
    return {key: np.array(found, float) for key, found in outcomes.items()}


def coverage(outcomes, place, names=METRICS):
    chosen = [x for (at, name), x in outcomes.items() if at.startswith(place) and name in names]
    found = np.concatenate(chosen)
    return 1 - np.mean(found == 0), np.isnan(found).mean()


def describe(path, outcomes, place, is_target=True):
    share, withheld = coverage(outcomes, place)
    each = [coverage(outcomes, place, [name])[0] for name in METRICS]
    measured = f"**{share:.1%}** ({min(each):.1%} to {max(each):.1%} by metric)"
    measured += f", {withheld:.0%} withheld" * bool(withheld >= 0.005)
    if not is_target:
        return Row(path, measured)
    return Row(path, measured, "92% to 98%", bool(0.92 <= share <= 0.98))


def run(runs=80):
    for kind in KINDS:
        outcomes = tally(range(runs), kind)
        for place, title in (("window", "windows"), ("slice", "their slices"), ("range", "range")):
            yield describe(f"{kind}: {title}", outcomes, place)
    few = range(runs, runs + runs // 2)
    outcomes = tally(few, "clicks", "slow slice")
    yield describe("a slow slice: its windows", outcomes, "slice mail")
    yield describe("a slow slice: all slices together", outcomes, "window")
    yield describe("high scores are labelled sooner", tally(few, "clicks", "score"), "window")
    for fault, title in (("backlog", "the label feed slows"), ("slowdown", "new delays triple")):
        for kind, size in itertools.product(KINDS, (120_000, 600_000)):
            outcomes = tally(few[:10], kind, fault, size=size)
            yield describe(f"{title}: {kind}, of {size:,}", outcomes, "window", is_target=False)
