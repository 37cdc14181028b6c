"""With labels that take up to 30 minutes or 30 days, how soon is a fault paged, and only a fault?

Predictions and their positive labels are posted in order of time to a real monitor with the default
rules, faster than real time. A page is an incident, and its wait runs from the fault's first
prediction to the newest that had been posted. A tick is a minute, or six hours in windows of one
hour. Each has about 10,000 predictions in four slices, a tenth of them positive, with a daily cycle
in their number. The faults begin after 20 ticks, before any wait has ended. The allowed lateness is
the default, and a wait is rounded up to a tick.

Delays are log-normal, with a median of a twelfth of the timeout. Where they slow down, they double.
"""

import logging
import tempfile
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.monitor.feeds import START, Clicks

from .harness import Row

FIRST_SEED, ONSET = 8000, 20
TIMEOUTS = {  # each in seconds, with its tick and its window
    "10m": (600, 60, "1m"),  # for the tests
    "30m": (1800, 60, "1m"),
    "30d": (30 * 86_400, 6 * 3600, "1h"),
}


@dataclass
class Feed:
    """From the tick `onset` until `end`, the named fault is in one `slice`, or in all.

    `delays` may differ by "slice" or by "score", or be "slowing" from the onset.
    """

    timeout: str
    seed: int
    fault: str | None = None
    delays: str | None = None
    slice: int | None = None
    onset: int = ONSET
    end: float = np.inf
    size: int = 10_000

    def draw(self, tick):
        """A tick's predictions, and the labels that they will get."""
        random = np.random.default_rng([self.seed, tick])
        timeout, length, _ = TIMEOUTS[self.timeout]
        size = random.poisson(self.size * (1 + 0.2 * np.sin(2 * np.pi * tick * length / 86_400)))
        shown = Clicks.generate(size, length, tick * length, 4, first_id=tick * 10**6)
        shown.campaign = random.integers(4, size=size)
        merit = random.normal(size=size)
        score = rate = expit(-2.7 + 1.2 * merit)
        is_now = self.onset <= tick < self.end
        is_hit = is_now & ((shown.campaign == self.slice) | (self.slice is None))
        delay = timeout / 12 * np.exp(random.normal(size=size))
        if self.fault == "AUC falls by 0.1":
            score = np.where(is_hit & (random.random(size) < 0.36), random.permutation(rate), rate)
        elif self.fault == "scores are 30% too high":
            score = np.where(is_hit, np.minimum(1.3 * rate, 0.999), rate)
        elif self.fault == "positives fall by 30%":
            rate = np.where(is_hit, 0.7 * rate, rate)
        elif self.fault == "positives rise by 30%":
            rate = np.where(is_hit, 1.3 * rate, rate)
        elif self.fault == "late positives vanish":
            rate = np.where(is_hit & (delay > timeout / 8), 0.0, rate)
        if self.delays == "slice":
            delay *= 2.0 ** (shown.campaign - 2)
        elif self.delays == "score":
            delay *= np.exp(-0.6 * (merit - 1))
        elif self.delays == "slowing" and is_now:
            delay *= 2
        shown.billionths = (score * 1e9).astype(np.int64)
        shown.label = (random.random(size) < rate).astype(np.int64)
        # The slowest are put just within the timeout, so that the final metrics stay as they are.
        delay = np.where(delay < timeout, delay, timeout * random.uniform(0.5, 1.0, size))
        labels = shown[shown.label == 1]
        labels.time += (1000 * delay[shown.label == 1]).astype(np.int64)
        return shown, labels

    def open(self, folder, **settings):
        join = {"timeout": self.timeout, "on_timeout": "negative"}
        window = TIMEOUTS[self.timeout][2]
        # Nothing here is live, so a pause of the host must not pass for a feed's silence.
        settings = {"idle": "1h"} | settings
        if self.timeout == "10m":
            settings["lateness"] = "10s"  # which spares the tests a tick
        model = Model.of(time="ts", by="campaign", window=window, join=join, **settings)
        return Monitor(Config(state=folder, models=(model,)))

    def post(self, monitor, ticks):
        """Yields after each tick. Labels that are due later are kept for the next call."""
        for tick in ticks:
            shown, labels = self.draw(tick)
            waiting = vars(self).get("waiting", labels[:0])
            waiting = Clicks(*map(np.append, vars(waiting).values(), vars(labels).values()))
            is_due = waiting.time < 1000 * (START + (tick + 1) * TIMEOUTS[self.timeout][1])
            due, self.waiting = waiting[is_due], waiting[~is_due]
            posted = monitor.submit(shown.lines(), feed="predictions")
            if len(due):
                monitor.submit(due[np.argsort(due.time)].lines(), feed="labels").result()
            posted.result()
            yield tick

    def page(self, ticks):
        """Every incident, with its `wait` as a share of the timeout."""
        (timeout, length, _), waits = TIMEOUTS[self.timeout], {}
        with tempfile.TemporaryDirectory() as folder, self.open(folder) as monitor:
            for tick in self.post(monitor, range(ticks)):
                for incident in monitor.incidents():
                    waits.setdefault(incident["id"], (tick + 1 - self.onset) * length / timeout)
            return [each | {"wait": waits[each["id"]]} for each in monitor.incidents()][::-1]


FAULTS = (
    "AUC falls by 0.1",
    "scores are 30% too high",
    "positives fall by 30%",
    "positives rise by 30%",
)


def run(seeds=2):
    logging.getLogger("streammetrics").setLevel(logging.ERROR)  # it logs every alert
    chosen = range(FIRST_SEED, FIRST_SEED + seeds)
    for timeout in ("30m", "30d"):
        whole = TIMEOUTS[timeout][0] // TIMEOUTS[timeout][1]
        for fault in FAULTS:
            runs = [Feed(timeout, seed, fault).page(ONSET + whole // 4) for seed in chosen]
            waits = [
                pages[0]["wait"] if [page["kind"] for page in pages] == ["model"] else np.inf
                for pages in runs
            ]
            measured = f"after {min(waits):.0%} to {max(waits):.0%} of the timeout"
            is_met = min(waits) > 0 and max(waits) <= 0.2
            yield Row(f"{timeout}, {fault}: one page", measured, "20%", is_met)
        for delays in (None, "slice", "score", "slowing"):
            feeds = (Feed(timeout, seed, delays=delays, size=4000) for seed in chosen)
            pages = [page for feed in feeds for page in feed.page(ONSET + min(whole, 30) + 5)]
            blamed = sum(page["kind"] != "monitor" for page in pages)
            measured = f"{blamed} for the model, and {len(pages) - blamed} for the labels"
            title = f"{timeout}, healthy, delays {delays or 'alike'}: pages in {seeds} runs"
            yield Row(title, measured, "0 for the model", not blamed)
