"""Do the default alert rules stay quiet on a steady feed, and speak up when a slice goes wrong?

The feed is generated: 100 slices, hourly windows, 1% positives, an AUC of 0.75. The largest slice
averages 500 positives a window and the smallest about one. Volume swings fourfold over each day.
Half of the events come from repeat users, who are shown four at one score within a window, and
whose clicks have a correlation of 0.2. Scores take 24 values, so that a window can be drawn as
counts; it goes into a real `Sliced` state, and that into `Alerts` with its defaults.

A second feed has the same slices, and is drawn event by event with scores that never tie between
users. Its repeat users come back for six windows on average, so the windows are correlated too.

The three-sigma rule watches each slice's AUC and calibration ratio, and fires when a window first
lies three standard deviations from the mean of the first 20.

A fault starts in the largest slice after 20 windows, at a time of day when its next three average
500 positives. It is caught if the rule for that figure names that slice within those three.
"""

import copy
import warnings

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import betabinom, norm

import streammetrics as sm

from .harness import Row

RATE, REFERENCE_WINDOWS, HOUR = 0.01, 20, 3600
SHOWN, CORRELATION = 4, 0.2
LEVELS = np.linspace(-2.5, 3.5, 24)
SHARES = norm.pdf(LEVELS) / norm.pdf(LEVELS).sum()
FAULTS = {"roc_auc": "AUC from 0.75 to 0.70", "calibration_ratio": "scores 25% too high"}


def auc_of(positives, negatives):
    in_order = np.sum(positives * (negatives.cumsum(-1) - negatives / 2), -1)
    return in_order / (positives.sum(-1) * negatives.sum(-1))


def click_rates(auc):
    """The chance of a click at each level, such that the levels rank with this AUC."""

    def rates(slope):
        centre = brentq(lambda at: SHARES @ expit(at + slope * LEVELS) - RATE, -20, 0)
        return expit(centre + slope * LEVELS)

    return rates(brentq(lambda b: auc_of(SHARES * rates(b), SHARES * (1 - rates(b))) - auc, 0, 3))


def visits(rates):
    """Visits to an event, of each kind: one event with 0 or 1 clicks, or four with 0 to 4."""
    precision = 1 / CORRELATION - 1
    clicks = np.arange(SHOWN + 1)[:, None]
    repeats = betabinom.pmf(clicks, SHOWN, rates * precision, (1 - rates) * precision) / SHOWN
    return np.vstack((1 - rates, rates, repeats)) * SHARES / 2


SCORES = click_rates(0.75)
SOUND, BLUNTED = visits(SCORES), visits(click_rates(0.70))
CLICKS = np.array([0, 1, *range(SHOWN + 1)])
EVENTS = np.array([1, 1, *[SHOWN] * (SHOWN + 1)])


def daily_cycle(hour):
    return 1 + 0.6 * np.sin(2 * np.pi * (hour - REFERENCE_WINDOWS - 1) / 24)


class Feed:
    def __init__(self, seed, slices=100):
        self.random = np.random.default_rng(seed)
        self.sizes = 500 / RATE / np.arange(1, slices + 1) ** 1.3
        self.keys = np.repeat(np.arange(slices), len(LEVELS))

    def counts(self, hour, fault=None):
        """Positives, events and scores: a row for each slice, a column for each level."""
        sizes = self.sizes * daily_cycle(hour)
        expected, scores = sizes[:, None, None] * SOUND, np.tile(SCORES, (len(sizes), 1))
        if fault == "roc_auc":
            expected[0] = sizes[0] * BLUNTED
        elif fault == "calibration_ratio":
            scores[0] *= 1.25
        drawn = self.random.poisson(expected)
        return CLICKS @ drawn, EVENTS @ drawn, scores

    def state(self, counts):
        state = sm.Sliced(sm.BinaryMetrics())
        state.update_counts(*(column.ravel() for column in counts), key=self.keys)
        return state

    def window(self, hour, fault=None):
        return hour * HOUR, self.state(self.counts(hour, fault))


class ReturningUsers:
    """The second feed. A user keeps one score, and one chance of a click that the model misses."""

    def __init__(self, seed, slices=100, stay=6):
        self.random, self.stay = np.random.default_rng(seed), stay
        self.sizes = Feed(seed, slices).sizes
        self.keys = np.repeat(np.arange(slices), np.ceil(self.sizes / 2 / SHOWN).astype(int))
        self.scores, self.rates = self.new_users(len(self.keys))

    def new_users(self, size):
        scores, precision = expit(self.random.normal(-5.04, 0.97, size)), 1 / CORRELATION - 1
        return scores, self.random.beta(scores * precision, (1 - scores) * precision)

    def window(self, hour):
        random, busy = self.random, daily_cycle(hour)
        gone = random.random(len(self.keys)) < 1 / self.stay
        self.scores[gone], self.rates[gone] = self.new_users(gone.sum())
        users = np.repeat(np.arange(len(self.keys)), random.poisson(SHOWN * busy, len(self.keys)))
        others = np.repeat(np.arange(len(self.sizes)), random.poisson(self.sizes * busy / 2))
        state = sm.Sliced(sm.BinaryMetrics())
        for keys, scores, rates in (
            (self.keys[users], self.scores[users], self.rates[users]),
            (others, *self.new_users(len(others))),
        ):
            state.update_many(random.random(len(keys)) < rates, scores, key=keys)
        return hour * HOUR, state


def returning(seed, windows):
    """How many alerts the default rules raise on the second feed."""
    feed, alerts = ReturningUsers(seed), sm.Alerts()
    raised = (alert for hour in range(windows) for alert in alerts.observe(*feed.window(hour)))
    return sum(alert.status == "firing" for alert in raised)


def steady(seed, windows, slices=100):
    """The alerts that the default rules raise, and how many a three-sigma rule does."""
    feed, alerts, raised, figures = Feed(seed, slices), sm.Alerts(), [], []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # slices of one class
        for hour in range(windows):
            positives, events, scores = counts = feed.counts(hour)
            raised += alerts.observe(hour * HOUR, feed.state(counts))
            ratios = np.sum(events * scores, -1) / positives.sum(-1)
            figures.append((auc_of(positives, events - positives), ratios))
        before, after = np.split(np.nan_to_num(figures, nan=np.nan, posinf=np.nan), [20])
        is_out = abs(after - np.nanmean(before, 0)) > 3 * np.nanstd(before, 0, ddof=1)
    onsets = is_out[0].sum() + np.sum(is_out[1:] & ~is_out[:-1])
    return [alert for alert in raised if alert.status == "firing"], int(onsets)


def caught(seed, slices=100):
    """For each fault, whether it is caught within three windows."""
    feed, trained, found = Feed(seed, slices), sm.Alerts(), {}
    for hour in range(REFERENCE_WINDOWS):
        trained.observe(*feed.window(hour))
    for fault in FAULTS:
        alerts, hours = copy.deepcopy(trained), range(REFERENCE_WINDOWS, REFERENCE_WINDOWS + 3)
        raised = (alert for hour in hours for alert in alerts.observe(*feed.window(hour, fault)))
        found[fault] = any((a.status, a.figure, a.key) == ("firing", fault, 0) for a in raised)
    return found


def run(seeds=20, faults=100, slow_seeds=4):
    runs = [caught(seed) for seed in range(1000, 1000 + faults)]
    for fault, title in FAULTS.items():
        hits = sum(found[fault] for found in runs)
        path = f"{title}: caught and named within three windows"
        yield Row(path, f"{hits} of {faults} runs", "95%", hits >= 0.95 * faults)
    runs = [steady(seed, 1000) for seed in range(seeds)]
    ours, theirs = np.mean([(len(raised), onsets) for raised, onsets in runs], 0)
    measured = f"**{ours:.2f}** a run (a three-sigma rule: {theirs:,.0f})"
    yield Row(
        "false alerts in 100 slices by 1,000 steady windows", measured, "at most 1", ours <= 1
    )
    ours = np.mean([returning(seed, 1000) for seed in range(slow_seeds)])
    measured = f"**{ours:.2f}** a run, over {slow_seeds} seeds"
    yield Row("the same, with users who come back", measured, "at most 1", ours <= 1)
