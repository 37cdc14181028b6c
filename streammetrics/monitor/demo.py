"""`demo --live`: a monitor on a generated click feed, with a canary and a fault that comes back."""

from __future__ import annotations

import itertools
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..io.generated import click_feed
from ..streams.times import as_datetime, instant
from .api import server
from .config import Config, Model
from .dashboard.scope import Choice
from .dashboard.view import view
from .engine import Monitor
from .errors import Unavailable

# Times are in seconds. A change alert needs blocks of 200 clicks, which sets the volume and rate.
HISTORY = 10 * 60
CANARY_STARTS, CANARY_SHARE = 2 * 60, 0.2
FAULT_STARTS, FAULT_LASTS, FAULT_RECURS = 7 * 60, 10 * 60, 30 * 60
WINDOW, TIMEOUT, MEAN_DELAY = 15, 180, 20
IMPRESSIONS = 240  # each second
CLICK_RATE, THRESHOLD = 0.2, 0.3
BROKEN = {"campaign": "spring-sale", "device": "mobile"}
# Each value's share of the impressions, and its effect on the click rate.
FIELDS = {
    "campaign": {
        "spring-sale": (0.35, 1.1),
        "brand-search": (0.3, 1.05),
        "retargeting": (0.2, 0.95),
        "newsletter": (0.15, 0.8),
    },
    "device": {"mobile": (0.6, 1.0), "desktop": (0.4, 1.1)},
    "country": {"us": (0.5, 1.0), "uk": (0.3, 0.95), "de": (0.2, 0.9)},
}
_AT_ONCE = 120  # seconds in one request. A timeout or more would look like a stall in the clicks.


class Impression(msgspec.Struct, gc=False):
    id: int
    time: float
    pctr: float
    version: str
    campaign: str
    device: str
    country: str


class Click(msgspec.Struct, gc=False):
    id: int
    time: float


class ClickFeed:
    """Impressions from the time `start`, and their clicks later. It is seeded."""

    def __init__(self, start: int) -> None:
        self.start = self.now = start
        self._random = np.random.default_rng(0)
        self._ids = itertools.count()
        self._clicks: list[Click] = []  # those still to come

    def take(self, seconds: int) -> tuple[list[Impression], list[Click]]:
        """The impressions and the clicks of the next so many seconds."""
        random = self._random
        size = random.poisson(IMPRESSIONS * seconds)
        times = np.sort(self.now + seconds * random.random(size)).round(3)
        values, rate = self._draw_slices(size)
        is_canary = (times >= self.start + CANARY_STARTS) & (random.random(size) < CANARY_SHARE)
        odds = click_feed(size, int(random.integers(2**32)), CLICK_RATE)[1]
        # The older version tells impressions apart less well, but is calibrated too.
        pctr = _scale(np.where(is_canary, odds, 0.85 * odds + 0.15 * CLICK_RATE), rate)
        is_clicked = random.random(size) < pctr
        age = times - self.start - FAULT_STARTS
        is_faulty = (age >= 0) & (age % FAULT_RECURS < FAULT_LASTS)
        for field, value in BROKEN.items():
            is_faulty &= values[field] == value
        # As after a bad feature join: most scores are another impression's.
        pctr = np.where(is_faulty & (random.random(size) < 0.7), random.permutation(pctr), pctr)
        ids = np.fromiter(self._ids, np.int64, size)
        columns = ids, times, pctr.round(5), np.where(is_canary, "v42", "v41"), *values.values()
        arrivals = (times + random.exponential(MEAN_DELAY, size).clip(max=TIMEOUT - 1)).round(3)
        self._clicks += map(Click, ids[is_clicked].tolist(), arrivals[is_clicked].tolist())
        self._clicks.sort(key=lambda click: click.time)
        self.now += seconds
        due = [click for click in self._clicks if click.time < self.now]
        del self._clicks[: len(due)]
        return [*map(Impression, *(column.tolist() for column in columns))], due

    def _draw_slices(self, size: int) -> tuple[dict[str, Any], Any]:
        """Each field's values, and their joint effect on the odds of a click."""
        values, effect = {}, np.ones(size)
        for field, options in FIELDS.items():
            shares, effects = np.array([*options.values()]).T
            drawn = self._random.choice(len(options), size, p=shares)
            values[field], effect = np.array([*options], object)[drawn], effect * effects[drawn]
        return values, effect


def _scale(probability: Any, odds_ratio: Any) -> Any:
    return odds_ratio * probability / (1 + (odds_ratio - 1) * probability)


def run(port: int, threshold: float | None = None) -> None:
    """Serve until stopped. The history is in a temporary folder, which goes with it."""
    model = Model.of(
        name="ctr",
        description="A generated click feed, not real traffic",
        score="pctr",
        threshold=THRESHOLD if threshold is None else threshold,
        by=[*FIELDS],
        version="version",
        time="time",
        window=WINDOW,
        lateness=1,
        idle="10m",  # or a wait for the compiler would pass for an outage
        slice_bins=2048,
        join={"timeout": TIMEOUT, "on_timeout": "negative", "id": "id", "positives_only": True},
        retention={"windows": "1h", "hours": "2d"},
    )
    if hasattr(signal, "SIGHUP"):  # a closed terminal must not leave the folder behind
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="streammetrics-demo-") as folder:
        server.run(Config(state=Path(folder), port=port, models=(model,)), _feeding, _banner)


def _catch_up(monitor: Monitor, feed: ClickFeed, stopping: threading.Event) -> None:
    """Send all that is due. That is much after a laptop's sleep, and Ctrl-C must not wait."""
    encode = msgspec.json.Encoder().encode_lines
    while (seconds := min(int(time.time()) - feed.now, _AT_ONCE)) > 0 and not stopping.is_set():
        if monitor.preparing:
            monitor.preparing = _word_progress(feed)
        impressions, clicks = feed.take(seconds)
        bodies = {"predictions": encode(impressions), "labels": encode(clicks)}
        with suppress(Unavailable):  # the dashboard says why
            for stored in [monitor.submit(body, feed=name) for name, body in bodies.items()]:
                stored.result()


def _prepare(monitor: Monitor, feed: ClickFeed, stopping: threading.Event) -> None:
    """Make the history, let the rules judge it, and compile what the page needs."""
    while not stopping.wait(0.1):
        _catch_up(monitor, feed, stopping)
        health = monitor.health()
        judged = instant(health["models"][0]["closed_until"] or 0)
        if health["problems"] or judged >= instant(feed.now - TIMEOUT - 2 * WINDOW):
            view(monitor, health, Choice("ctr", start=as_datetime(instant(feed.now - 2 * WINDOW))))
            return _catch_up(monitor, feed, stopping)


def _word_progress(feed: ClickFeed) -> str:
    done = min(feed.now - feed.start, HISTORY) // 60
    return (
        f"The demo is generating its history: {done} of {HISTORY // 60} minutes. A first run also "
        "compiles its kernels, which can take a minute or two. This page will fill in by itself."
    )


@contextmanager
def _feeding(monitor: Monitor) -> Iterator[None]:
    now = int(time.time())
    feed, stopping = ClickFeed(now - now % WINDOW - HISTORY), threading.Event()

    def keep_up() -> None:
        try:
            _prepare(monitor, feed, stopping)
        finally:
            monitor.preparing = None
        while not stopping.wait(1 - time.time() % 1):
            _catch_up(monitor, feed, stopping)

    monitor.preparing = _word_progress(feed)
    thread = threading.Thread(target=keep_up, name="demo feed", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _banner(monitor: Monitor, url: str) -> str:
    return (
        f"\n  Open {url}/\n\n"
        f"The data is generated: {IMPRESSIONS} ad impressions a second, whose clicks come later.\n"
        f"The page fills in once {HISTORY // 60} minutes of history are made. A first run also "
        "compiles its kernels.\n"
        f"In that history a canary starts, and {' on '.join(BROKEN.values())} goes wrong: see "
        "what the default alert rules make of it.\n"
        "Ctrl-C stops the demo and deletes its history. For your own feed: streammetrics serve"
    )
