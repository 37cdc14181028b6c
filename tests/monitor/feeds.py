"""Generated click events, and a monitor for them."""

from dataclasses import dataclass

import numpy as np

from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor

START = 1_735_689_600  # 2025-01-01
_LINE = b'{"id":"000000000000","ts":0000000000000,"campaign":"c0000",'
_LINE += b'"score":0.000000000,"label":0}\n'


@dataclass
class Clicks:
    """Columns of events. `time` is in whole milliseconds, and a score in whole billionths."""

    id: np.ndarray
    time: np.ndarray
    campaign: np.ndarray
    billionths: np.ndarray
    label: np.ndarray

    @classmethod
    def generate(cls, size, seconds=3600, start=0, campaigns=5, seed=0, first_id=0, rate=0.2):
        random = np.random.default_rng(seed)
        score = 1 / (1 + (1 / rate - 1) * np.exp(random.normal(0, 1, size)))
        return cls(
            first_id + np.arange(size),
            ((START + start) * 1000 + np.arange(size) * (1000 * seconds / size)).astype(np.int64),
            random.integers(campaigns, size=size),
            (score * 1e9).astype(np.int64),
            (random.random(size) < score).astype(np.int64),
        )

    @property
    def score(self):
        return self.billionths / 1e9

    def __len__(self):
        return len(self.id)

    def __getitem__(self, rows):
        return Clicks(*(column[rows].copy() for column in vars(self).values()))

    def during(self, start, end):
        """The events of a stretch, given in seconds from START."""
        return self[((START + start) * 1000 <= self.time) & (self.time < (START + end) * 1000)]

    def lines(self):
        """JSON Lines. The digits are written by columns, since a soak needs 100 million lines."""
        text = np.tile(np.frombuffer(_LINE, np.uint8), (len(self), 1))
        ends = (b'","ts"', b',"campaign"', b'","score"', b',"label"', b"}")
        for end, width, column in zip(ends, (12, 13, 4, 9, 1), vars(self).values(), strict=True):
            stop = _LINE.index(end)
            while width > 0:
                column, digits = np.divmod(column, 10_000)
                some = min(width, 4)
                spelt = _DIGITS[digits].view(np.uint8).reshape(-1, 4)
                text[:, stop - some : stop] = spelt[:, -some:]
                stop, width = stop - some, width - some
        return text.tobytes()


_DIGITS = np.frombuffer(b"".join(b"%04d" % number for number in range(10_000)), np.uint32)


def monitor_of(folder, webhook=None, **settings):
    settings = {"time": "ts", "by": "campaign"} | settings
    return Monitor(Config(state=folder, webhook=webhook, models=(Model.of(**settings),)))


def model_health(monitor):
    return monitor.health()["models"][0]
