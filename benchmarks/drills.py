"""Generated ad traffic, and the things that happen to it in the drills."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

import streammetrics as sm

from .bench_alerts import LEVELS, SHARES, auc_of

MINUTE, HOUR, DAY = 60, 3600, 86_400
START = 1_735_516_800  # a Monday, at midnight
CLOSING = 3  # windows that are played after a drill's end, so that its last one closes
LUCK, STAY = 0.8, 5  # repeat users add this share to the variance, and stay for so many windows


class Traffic:
    """Slices that differ in size, rate and difficulty. A model scores them at 24 levels.

    `skill` is the share of its lead over chance that the model has kept in each slice.
    """

    def __init__(self, seed, keys, window):
        self.random = random = np.random.default_rng(seed)
        self.keys, self.window, size = keys, window, len(keys)
        self.shares = random.dirichlet(np.full(size, 3.0))
        self.centres = random.uniform(-4.8, -3.3) + random.normal(0.0, 0.3, size)
        self.slopes, self.skill = random.uniform(0.9, 1.1, size), np.ones(size)
        positives = np.exp(random.uniform(np.log(1000), np.log(4000)))  # in an average window
        self.events = positives / (self.shares @ (self.score() @ SHARES))
        self.swing, self.weekend = random.uniform(0.3, 0.6), random.uniform(0.7, 0.9)
        self.evening = random.uniform(0.05, 0.3)  # how far the scores swing, in standard deviations
        self.luck = random.normal(size=(size, len(LEVELS)))

    def score(self):
        return expit(self.centres[:, None] + self.slopes[:, None] * LEVELS)

    def measure_lead(self):
        """How far the AUC of a typical slice is above chance."""
        rates = self.score()
        return self.shares @ auc_of(SHARES * rates, SHARES * (1 - rates)) - 0.5

    def set_share(self, chosen, share):
        """Give the chosen slices this share of the traffic."""
        is_chosen = np.isin(np.arange(len(self.keys)), chosen)
        for group, total in ((is_chosen, share), (~is_chosen, 1.0 - share)):
            self.shares[group] *= total / self.shares[group].sum()

    def draw(self, time, shares=None):
        """Positives, events and scores: a row for each slice, a column for each level."""
        random, phase = self.random, 2 * np.pi * time / DAY
        is_weekend = time // DAY % 7 >= 5
        busy = (1 - self.swing * np.cos(phase)) * (self.weekend if is_weekend else 1.0)
        sizes = self.events * busy * (self.shares if shares is None else shares)
        # Keener users come in the evening, as the model knows. It misses a rise at weekends.
        levels = SHARES * np.exp(-self.evening * np.sin(phase) * LEVELS)
        levels /= levels.sum()
        events, scores = random.poisson(sizes[:, None] * levels), self.score()
        mean = (scores @ levels)[:, None]
        rates = (mean + self.skill[:, None] * (scores - mean)) * (1.03 if is_weekend else 1.0)
        kept = 1 - 1 / STAY
        self.luck = kept * self.luck + np.sqrt(1 - kept**2) * random.normal(size=self.luck.shape)
        variance = np.log1p(LUCK / np.maximum(events * rates, 1.0))
        rates = rates * np.exp(np.sqrt(variance) * self.luck - variance / 2)
        return random.binomial(events, np.minimum(rates, 1.0)), events, scores


@dataclass
class Drill:
    """A page is due from `onset` to `end`, in seconds from START, with any `cause` given.

    `change` is called before each window, and may return the slices' shares in it.
    """

    traffic: Traffic
    by: tuple[str, ...]
    change: Callable
    end: float
    onset: float | None = None
    cause: list | None = None
    settings: dict = field(default_factory=dict)

    def play(self):
        window = self.traffic.window
        for time in range(0, int(self.end) + CLOSING * window, window):
            yield time, self.traffic.draw(time, self.change(time))

    def count(self, state, counts, **timed):
        is_seen = counts[1].ravel() > 0
        keys = np.repeat(np.array(self.traffic.keys), len(LEVELS), axis=0)[is_seen]
        key = dict(zip(self.by, keys.T, strict=True))
        state.update_counts(*(each.ravel()[is_seen] for each in counts), key=key, **timed)

    def raise_alerts(self, alerts):
        """What fires, without a monitor."""
        raised = []
        for time, counts in self.play():
            state = sm.Sliced(sm.BinaryMetrics(), by=self.by, **self.settings)
            self.count(state, counts)
            raised += alerts.observe(START + time, state) if time < self.end else []
        return [alert for alert in raised if alert.status == "firing"]


def name_slices(prefix, count):
    return [(f"{prefix}{number}",) for number in range(count)]


def sudden_fault(seed, window=MINUTE):
    """One value, or a pair, with 5% to 50% of the traffic falls to chance."""
    by = ("country", "device", "placement")
    keys = list(itertools.product(["de", "fr", "uk", "us"], ["pc", "phone", "tablet"], "ab"))
    traffic, onset = Traffic(seed, keys, window), 20 * window
    fields = sorted(traffic.random.choice(3, 1 + seed % 2, replace=False))
    sample = keys[traffic.random.integers(len(keys))]
    hit = [i for i, key in enumerate(keys) if all(key[each] == sample[each] for each in fields)]
    traffic.set_share(hit, traffic.random.uniform(0.05, 0.5 if len(fields) == 1 else 0.2))

    def change(time):
        traffic.skill[hit] = time < onset

    cause = [{by[each]: sample[each] for each in fields}]
    return Drill(traffic, by, change, onset + 12 * window, onset, cause)


def slide(seed, window=HOUR):
    """After two to four days, every slice slides to chance. It ends when 0.05 is lost."""
    traffic = Traffic(seed, name_slices("c", 6), window)
    onset, length = traffic.random.uniform(2, 4) * DAY, traffic.random.uniform(3, 14) * DAY

    def change(time):  # as of the window's middle
        traffic.skill[:] = 1 - max(time + window / 2 - onset, 0) / length

    end = onset + length * 0.05 / traffic.measure_lead() - window
    return Drill(traffic, ("campaign",), change, end, onset)


def _add_canary(seed, window, loss, length):
    traffic, onset = Traffic(seed, name_slices("v", 2), window), 20 * window
    traffic.centres[1], traffic.slopes[1] = traffic.centres[0], traffic.slopes[0]
    traffic.skill[1] = max(1 - loss / traffic.measure_lead(), 0)

    def split(time):
        return np.array([0.95, 0.05] if time >= onset else [1, 0])

    return Drill(traffic, ("model",), split, onset + length * window, onset, [{"model": "v1"}])


def canary_at_chance(seed, window=MINUTE):
    return _add_canary(seed, window, 0.5, 60)


def weaker_version(seed, window=MINUTE):
    """A 5% canary's AUC is 0.03 lower, and the monitor is told which field is the version."""
    drill = _add_canary(seed, window, 0.03, 720)
    drill.settings = {"version": "model"}
    return drill


def equal_version(seed, window=MINUTE):
    """The same canary, but as good as the old version."""
    drill = _add_canary(seed, window, 0.0, 720)
    drill.settings = {"version": "model"}
    return drill


def rollout(seed, window=MINUTE):
    """A version as good as the old, with other scores, takes over at once or within 20 windows."""
    traffic = Traffic(seed, name_slices("v", 2), window)
    traffic.centres[1] = traffic.centres[0] + traffic.random.normal(0.0, 0.3)
    traffic.slopes[1], length = traffic.slopes[0], traffic.random.choice([1, 5, 20]) * window

    def move(time):
        share = np.clip((time - 20 * window) / length, 0, 1)
        return np.array([1 - share, share])

    return Drill(traffic, ("model",), move, 55 * window)


def harder_slice(seed, window=MINUTE):
    """A slice with an AUC of 0.60 to 0.67 arrives, and takes 5% to 30% of the traffic."""
    traffic = Traffic(seed, name_slices("c", 5), window)
    traffic.slopes[0] = traffic.random.uniform(0.37, 0.62)
    traffic.set_share([0], traffic.random.uniform(0.05, 0.3))
    before = traffic.shares * (np.arange(5) > 0)
    return Drill(traffic, ("campaign",), lambda t: before if t < 20 * window else None, 55 * window)


def mix_shift(seed, window=MINUTE):
    """A hard slice with a high rate goes from 10% of the traffic to more than half."""
    traffic = Traffic(seed, name_slices("c", 5), window)
    traffic.slopes[0], traffic.centres[0] = 0.5, traffic.centres.mean() + 0.7
    traffic.set_share([0], 0.1)
    before = traffic.shares.copy()
    traffic.set_share([0], traffic.random.uniform(0.5, 0.7))
    return Drill(traffic, ("campaign",), lambda t: before if t < 25 * window else None, 55 * window)


def healthy(seed, window=HOUR, days=14):
    """Of twelve campaigns, four always run. Others start and end, and half spend a daily budget."""
    traffic = Traffic(seed, name_slices("c", 12), window)
    random, is_lasting = traffic.random, np.arange(12) < 4
    traffic.slopes = random.uniform(0.6, 1.3, 12)
    starts = np.where(is_lasting, 0, random.uniform(-3, 11, 12) * DAY)
    ends = np.where(is_lasting, np.inf, starts + random.uniform(3, 10, 12) * DAY)
    spent_at = random.uniform(12, 22, 12) + random.normal(0.0, 1.5, (days + 1, 12))  # hours
    spent_at[:, is_lasting | (np.arange(12) % 2 == 0)] = 24

    def run(time):
        left = np.minimum(spent_at[time // DAY] * HOUR - time % DAY, ends - time)
        return traffic.shares * np.clip(left / window, 0, 1) * (time >= starts)

    return Drill(traffic, ("campaign",), run, days * DAY)


def _stop(seed, window, is_total):
    traffic, onset = Traffic(seed, name_slices("c", 5), window), 15 * window
    traffic.set_share([0], 0.6)
    after = traffic.shares * (np.arange(5) > 0) * (not is_total)
    end, cause = onset + 3 * window, [] if is_total else [{"campaign": "c0"}]
    return Drill(
        traffic, ("campaign",), lambda t: after if onset <= t < end else None, end, onset, cause
    )


def all_stops(seed, window=MINUTE):
    return _stop(seed, window, is_total=True)


def slice_stops(seed, window=MINUTE):
    return _stop(seed, window, is_total=False)
