"""Do the intervals cover, does the verdict survive peeking, and what does an interval cost?

Coverage: each seeded run draws a fresh sample from a known population, and counts whether the 95%
interval holds the population's figure, which is found by quadrature. Samples are as small as an
interval may be without being marked thin: 50 events of the rarer class on average (200 effective
ones with log-normal weights), and ten successes or failures for proportions.

Peeking: two models err in opposite directions by amounts that give them the same expected log
loss, and `verdict()` is read after each of 1,000 batches.

Speed: from arrays to an AUC with its interval, beside rapidstats' percentile bootstrap. That is
slow, so it runs once, and with only 100 resamples where its default is 1,000.
"""

import time

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import norm

import streammetrics as sm
from streammetrics.io.generated import click_feed

from .harness import Row, race, versus

GRID = np.linspace(-8, 8, 8001)
DENSITY = norm.pdf(GRID) / norm.pdf(GRID).sum()
WEIGHT_SPREAD = 0.8
KEPT_BY_WEIGHTS = np.exp(-(WEIGHT_SPREAD**2))  # effective events to an event


class Population:
    """Calibrated logit-normal scores with a given rate of positives and AUC."""

    def __init__(self, rate, auc):
        self.rate = rate
        self.spread = brentq(lambda spread: self._figures(spread)["roc_auc"] - auc, 0.05, 4)
        self.truth = self._figures(self.spread)

    def _figures(self, spread):
        self.centre = brentq(lambda at: DENSITY @ expit(at + spread * GRID) - self.rate, -20, 20)
        p = expit(self.centre + spread * GRID)
        positives, negatives = DENSITY * p, DENSITY * (1 - p)
        loss = -positives @ np.log(p) - negatives @ np.log1p(-p)
        in_order = positives @ (negatives.cumsum() - negatives / 2)
        return {
            "roc_auc": in_order / (self.rate * (1 - self.rate)),
            "log_loss": loss,
            "brier_score": positives @ (1 - p),
            "normalized_entropy": loss / entropy(self.rate),
            "calibration_ratio": 1.0,
        }

    def draw(self, random, size):
        scores = expit(self.centre + self.spread * random.standard_normal(size))
        return random.random(size) < scores, scores


def entropy(rate):
    return -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)


def _coverage(states, truth):
    hits = dict.fromkeys(truth, 0)
    for runs, state in enumerate(states, 1):  # noqa: B007
        intervals = state.intervals()
        for name, value in truth.items():
            hits[name] += intervals[name][0] <= value <= intervals[name][1]
    return {name: count / runs for name, count in hits.items()}


def mean_coverage(rate, auc, weighted, runs, seed=0):
    population, random = Population(rate, auc), np.random.default_rng(seed)
    size = round((200 / KEPT_BY_WEIGHTS if weighted else 50) / rate)

    def sample():
        state = sm.BinaryMetrics(max_bins=1024)
        weights = random.lognormal(0, WEIGHT_SPREAD, size) if weighted else None
        state.update_many(*population.draw(random, size), weights)
        return state

    return _coverage((sample() for _ in range(runs)), population.truth)


def proportion_coverage(rate, weighted, runs, seed=0):
    """Ten true positives, ten misses and ten false alarms are expected in each sample."""
    random = np.random.default_rng(seed)
    cells = np.array([1 - 1.5 * rate, rate / 2, rate / 2, rate / 2])
    size = round(20 / rate / (KEPT_BY_WEIGHTS if weighted else 1))
    truth = {"accuracy": 1 - rate, "precision": 0.5, "recall": 0.5, "f1": 0.5}

    def sample():
        state, cell = sm.BinaryMetrics(), np.repeat(np.arange(4), random.multinomial(size, cells))
        weights = random.lognormal(0, WEIGHT_SPREAD, size) if weighted else None
        state.update_many(cell // 2, 0.25 + cell % 2 / 2, weights)
        return state

    return _coverage((sample() for _ in range(runs)), truth)


class Rivals:
    """Model A's logits are too high by 0.3. B's are too low, so that A's loss is `gain` less."""

    def __init__(self, rate, gain):
        self.population = Population(rate, 0.75)
        truth = expit(self.population.centre + self.population.spread * GRID)

        def loss(offset):
            p = expit(logit(truth) + offset)
            return -DENSITY @ (truth * np.log(p) + (1 - truth) * np.log1p(-p))

        self.offsets = 0.3, brentq(lambda offset: loss(offset) * (1 - gain) - loss(0.3), -3, -0.01)

    def first_verdict(self, seed, looks, batch):
        """The winner and the number of events at the first look that names one, if any does."""
        random, comparison = np.random.default_rng(seed), sm.Comparison(max_bins=16)
        labels, scores = self.population.draw(random, looks * batch)
        a, b = (expit(logit(scores) + offset).reshape(looks, -1) for offset in self.offsets)
        for columns in zip(labels.reshape(looks, -1), a, b, strict=True):
            comparison.update_many(*columns)
            if winner := comparison.verdict().winner:
                return winner, comparison.count
        return None, np.inf


def _coverage_row(title, results):
    shares = [share for result in results for share in result.values()]
    each = ", ".join(
        f"{name} {min(r[name] for r in results):.1%} to {max(r[name] for r in results):.1%}"
        for name in results[0]
    )
    return Row(title, each, "92% to 98%", min(shares) >= 0.92 and max(shares) <= 0.98)


def coverage_rows():
    for kind, rate in (("balanced", 0.5), ("1% clicks", 0.01)):
        for weighted in (False, True):
            title = f"{kind}{', weighted' if weighted else ''}"
            runs = 600 if weighted and rate < 0.5 else 2000
            results = [mean_coverage(rate, auc, weighted, runs) for auc in (0.6, 0.75, 0.9)]
            yield _coverage_row(f"coverage at AUC 0.6, 0.75 and 0.9: {title}", results)
    results = [proportion_coverage(rate, w, 2000) for rate in (0.5, 0.01) for w in (False, True)]
    yield _coverage_row("coverage of proportions: balanced and 1%, weighted or not", results)


def peeking_rows(runs=100):
    for kind, rate, batch, wide in (("balanced", 0.5, 50, 50), ("1% clicks", 0.01, 300, 500)):
        equal, unequal = Rivals(rate, 0.0), Rivals(rate, 0.01)
        wrong = sum(equal.first_verdict(seed, 1000, batch)[0] is not None for seed in range(runs))
        path = f"wrong verdicts in 1,000 looks, {batch} events apart: {kind}"
        yield Row(path, f"{wrong} of {runs} runs", "at most 5%", wrong <= 0.05 * runs)
        found = [unequal.first_verdict(seed, 200, 20 * wide) for seed in range(40)]
        events = np.sort([count if winner == "a" else np.inf for winner, count in found])
        measured = f"half of runs by {events[19]:,.0f} events, 90% by {events[35]:,.0f}"
        yield Row(f"a 1% better log loss is found: {kind}", measured)


def speed_rows(events=1_000_000):
    import rapidstats

    labels, scores = click_feed(events)

    def ours():
        state = sm.BinaryMetrics()
        state.update_many(labels, scores)
        return state.interval("roc_auc")

    seconds, results = race({"ours": ours})
    start = time.perf_counter()
    bootstrap = rapidstats.Bootstrap(iterations=100, method="percentile", seed=0)
    low, _, high = bootstrap.roc_auc(labels == 1, scores)
    theirs = time.perf_counter() - start
    assert np.allclose(results["ours"], (low, high), atol=0.002), (results, low, high)
    path = "an AUC with its interval, 1M events"
    yield versus(path, events, seconds["ours"], "rapidstats' 100 resamples", theirs, 100)


def run():
    yield from coverage_rows()
    yield from peeking_rows()
    yield from speed_rows()
