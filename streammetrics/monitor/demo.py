"""`demo --live`: a monitor on a generated click feed, in which one campaign keeps going wrong."""

from __future__ import annotations

import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..io.generated import click_feed
from .api import server
from .config import Config, Model
from .engine import Monitor
from .errors import Unavailable

# Times are in seconds. A change alert needs blocks of 200 clicks, which sets the volume and rate.
HISTORY = 15 * 60
FAULT_STARTS, FAULT_LASTS = 11 * 60, 7 * 60  # and it comes back after each further HISTORY
WINDOW, TIMEOUT, MEAN_DELAY = 10, 10, 2
IMPRESSIONS = 400  # each second
THRESHOLD = 0.2
BROKEN = "spring-sale"
# Each campaign's share of the impressions, and its click rate.
CAMPAIGNS = {
    "brand-search": (0.27, 0.16),
    "retargeting": (0.19, 0.155),
    BROKEN: (0.12, 0.18),
    "new-arrivals": (0.12, 0.14),
    "gift-guide": (0.1, 0.15),
    "app-installs": (0.08, 0.12),
    "newsletter": (0.07, 0.16),
    "clearance": (0.05, 0.13),
}
_AT_ONCE = 60  # seconds of history in one request

Event = dict[str, Any]


class ClickFeed:
    """Impressions from the time `start`, and their clicks a little later. It is seeded."""

    def __init__(self, start: int) -> None:
        self.start = self.now = start
        self._random = np.random.default_rng(0)
        self._clicks: defaultdict[int, list[Event]] = defaultdict(list)  # by when they are due
        self._shown = 0

    def take(self, seconds: int) -> tuple[list[Event], list[Event]]:
        """The impressions and the clicks of the next so many seconds."""
        impressions = [each for name in CAMPAIGNS for each in self._campaign(name, seconds)]
        impressions.sort(key=lambda impression: impression["time"])
        due = range(self.now, self.now + seconds)
        self.now += seconds
        return impressions, [click for second in due for click in self._clicks.pop(second, ())]

    def _campaign(self, name: str, seconds: int) -> list[Event]:
        random, (share, rate) = self._random, CAMPAIGNS[name]
        size = random.poisson(IMPRESSIONS * share * seconds)
        clicked, pctr = click_feed(size, int(random.integers(2**32)), rate)
        times = self.now + seconds * random.random(size)
        if name == BROKEN:
            age = times - self.start - FAULT_STARTS
            is_faulty = (age >= 0) & (age % HISTORY < FAULT_LASTS)
            # As after a bad feature join: many scores are another impression's, and too high.
            mixed = np.where(random.random(size) < 0.5, random.permutation(pctr), pctr)
            pctr = np.where(is_faulty, 1.4 * mixed / (1 + 0.4 * mixed), pctr)
        ids = self._shown + np.arange(size)
        self._shown += size
        arrivals = times + np.minimum(random.exponential(MEAN_DELAY, size), TIMEOUT - 1)
        for id, at in zip(ids[clicked > 0].tolist(), arrivals[clicked > 0].tolist(), strict=True):
            self._clicks[int(at)].append({"id": id, "time": at})
        columns = ids.tolist(), times.tolist(), pctr.round(5).tolist()
        return [
            {"id": id, "time": at, "pctr": score, "campaign": name}
            for id, at, score in zip(*columns, strict=True)
        ]


def run(port: int, threshold: float | None = None) -> None:
    """Serve until stopped. The history is in a temporary folder, which goes with it."""
    model = Model.of(
        name="ctr",
        description="A generated click feed, not real traffic",
        score="pctr",
        threshold=THRESHOLD if threshold is None else threshold,
        by="campaign",
        time="time",
        window=WINDOW,
        lateness=1,
        slice_bins=2048,
        join={"timeout": TIMEOUT, "on_timeout": "negative", "id": "id", "positives_only": True},
        retention={"windows": "2h", "hours": "2d"},
    )
    if hasattr(signal, "SIGHUP"):  # a closed terminal must not leave the folder behind
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="streammetrics-demo-") as folder:
        server.run(Config(state=Path(folder), port=port, models=(model,)), _feeding, _banner)


def _send(monitor: Monitor, feed: ClickFeed, until: int, step: int) -> None:
    encode = msgspec.json.Encoder().encode_lines
    stored: list[Any] = []
    while feed.now < until:
        bodies = [encode(events) for events in feed.take(min(until - feed.now, step))]
        for each in stored:  # the next part was made while these were being stored
            each.result()
        parts = zip(bodies, ("predictions", "labels"), strict=True)
        stored = [monitor.submit(body, feed=name) for body, name in parts]
    for each in stored:
        each.result()


@contextmanager
def _feeding(monitor: Monitor) -> Iterator[None]:
    note = f"Generating {HISTORY // 60} minutes of history. A first run also compiles its kernels."
    print(note, file=sys.stderr, flush=True)
    now = int(time.time())
    feed, stopping = ClickFeed(now - now % WINDOW - HISTORY), threading.Event()
    _send(monitor, feed, feed.start + HISTORY, _AT_ONCE)

    def keep_up() -> None:
        while not stopping.wait(1 - time.time() % 1):
            with suppress(Unavailable):  # the dashboard says why
                # After a laptop's sleep there is much to make up, and Ctrl-C must not wait for it.
                # Steps of a timeout or more would look like a stall in the clicks.
                _send(monitor, feed, min(int(time.time()), feed.now + _AT_ONCE), TIMEOUT // 2)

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
        f"The campaign {BROKEN} went wrong {(HISTORY - FAULT_STARTS) // 60} minutes ago, and the "
        "default alert rules have found it.\n"
        "Ctrl-C stops the demo and deletes its history. For your own feed: streammetrics serve"
    )
