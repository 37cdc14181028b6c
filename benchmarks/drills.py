"""Generated ad traffic, and the things that happen to it in the drills."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit
from scipy.stats import norm

import streammetrics as sm

MINUTE, HOUR, DAY = 60, 3600, 86_400
START = 1_735_516_800  # a Monday, at midnight
LEVELS = np.linspace(-2.5, 3.5, 24)
SHARES = norm.pdf(LEVELS) / norm.pdf(LEVELS).sum()
LUCK, STAY = 0.3, 5  # repeat users add this share to the variance, and stay for so many windows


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
    """`windows` yields each start and its counts. A page is due from `onset` until the last."""

    traffic: Traffic
    by: tuple[str, ...]
    windows: Iterator
    onset: float | None = None
    cause: list = field(default_factory=list)
    settings: dict = field(default_factory=dict)

    def count(self, template, counts, **timed):
        """An empty sliced state like `template`, with one window's counts added."""
        state, is_seen = template.empty(), counts[1].ravel() > 0
        keys = np.repeat(np.array(self.traffic.keys), len(LEVELS), axis=0)[is_seen]
        key = dict(zip(self.by, keys.T, strict=True))
        state.update_counts(*(each.ravel()[is_seen] for each in counts), key=key, **timed)
        return state

    def states(self):
        template = sm.Sliced(sm.BinaryMetrics(), by=self.by)
        return ((START + time, self.count(template, counts)) for time, counts in self.windows)


def name_slices(prefix, count):
    return [(f"{prefix}{number}",) for number in range(count)]


def play(traffic, length, shares_at=lambda time: None):
    for time in range(0, int(length), traffic.window):
        yield time, traffic.draw(time, shares_at(time))


def sudden_fault(seed, window=MINUTE):
    """One value, or a pair, with 5% to 50% of the traffic falls to chance."""
    by = ("country", "device", "placement")
    keys = list(itertools.product(["de", "fr", "uk", "us"], ["pc", "phone", "tablet"], "ab"))
    traffic, onset = Traffic(seed, keys, window), 25 * window
    fields = sorted(traffic.random.choice(3, 1 + seed % 2, replace=False))
    sample = keys[traffic.random.integers(len(keys))]
    hit = [i for i, key in enumerate(keys) if all(key[each] == sample[each] for each in fields)]
    traffic.set_share(hit, traffic.random.uniform(0.05, 0.5 if len(fields) == 1 else 0.2))

    def change(time):
        traffic.skill[hit] = time < onset

    cause = [{by[each]: sample[each] for each in fields}]
    return Drill(traffic, by, play(traffic, onset + 20 * window, change), onset, cause)


def slide(seed, window=HOUR):
    """After two to four days, every slice slides to chance. It ends when 0.05 is lost."""
    traffic = Traffic(seed, name_slices("c", 6), window)
    onset, length = traffic.random.uniform(2, 4) * DAY, traffic.random.uniform(3, 14) * DAY

    def change(time):  # as of the window's middle
        traffic.skill[:] = 1 - max(time + window / 2 - onset, 0) / length

    end = onset + length * 0.05 / 0.25 - window
    return Drill(traffic, ("campaign",), play(traffic, end, change), onset)


def _add_canary(seed, window, skill, length):
    traffic, onset = Traffic(seed, name_slices("v", 2), window), 20 * window
    traffic.centres[1], traffic.slopes[1] = traffic.centres[0], traffic.slopes[0]
    traffic.skill[1] = skill
    windows = play(
        traffic, length * window, lambda time: np.array([0.95, 0.05] if time >= onset else [1, 0])
    )
    return Drill(traffic, ("model",), windows, onset, [{"model": "v1"}])


def canary_at_chance(seed, window=MINUTE):
    return _add_canary(seed, window, 0.0, 140)


def weaker_version(seed, window=MINUTE):
    """A 5% canary's AUC is 0.03 lower, and the monitor is told which field is the version."""
    drill = _add_canary(seed, window, 1 - 0.03 / 0.25, 320)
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

    return Drill(traffic, ("model",), play(traffic, 55 * window, move))


def harder_slice(seed, window=MINUTE):
    """A slice with an AUC of 0.60 to 0.67 arrives, and takes 5% to 30% of the traffic."""
    traffic = Traffic(seed, name_slices("c", 5), window)
    traffic.slopes[0] = traffic.random.uniform(0.37, 0.62)
    traffic.set_share([0], traffic.random.uniform(0.05, 0.3))
    before = traffic.shares * (np.arange(5) > 0)
    windows = play(traffic, 55 * window, lambda time: before if time < 20 * window else None)
    return Drill(traffic, ("campaign",), windows)


def mix_shift(seed, window=MINUTE):
    """A hard slice with a high rate goes from 10% of the traffic to more than half."""
    traffic = Traffic(seed, name_slices("c", 5), window)
    traffic.slopes[0], traffic.centres[0] = 0.5, traffic.centres.mean() + 0.7
    traffic.set_share([0], 0.1)
    before = traffic.shares.copy()
    traffic.set_share([0], traffic.random.uniform(0.5, 0.7))
    windows = play(traffic, 55 * window, lambda time: before if time < 25 * window else None)
    return Drill(traffic, ("campaign",), windows)


def healthy(seed, window=HOUR, days=14):
    """Of twelve campaigns, four always run. Others start and end, and half spend a daily budget."""
    traffic = Traffic(seed, name_slices("c", 12), window)
    random, is_lasting = traffic.random, np.arange(12) < 4
    traffic.slopes = random.uniform(0.6, 1.3, 12)
    starts = np.where(is_lasting, 0, random.uniform(-3, 11, 12) * DAY)
    ends = np.where(is_lasting, np.inf, starts + random.uniform(3, 10, 12) * DAY)
    spent_at = random.uniform(12, 22, 12) + random.normal(0.0, 1.5, (days, 12))  # hours
    spent_at[:, is_lasting | (np.arange(12) % 2 == 0)] = 24

    def run(time):
        left = np.minimum(spent_at[time // DAY] * HOUR - time % DAY, ends - time)
        return traffic.shares * np.clip(left / window, 0, 1) * (time >= starts)

    return Drill(traffic, ("campaign",), play(traffic, days * DAY, run))


def _stop(seed, window, is_total):
    traffic, onset = Traffic(seed, name_slices("c", 5), window), 15 * window
    traffic.set_share([0], 0.6)
    after = traffic.shares * (np.arange(5) > 0) * (not is_total)
    windows = play(traffic, onset + 4 * window, lambda time: None if time < onset else after)
    return Drill(traffic, ("campaign",), windows, onset, [] if is_total else [{"campaign": "c0"}])


def all_stops(seed, window=MINUTE):
    return _stop(seed, window, is_total=True)


def slice_stops(seed, window=MINUTE):
    return _stop(seed, window, is_total=False)
