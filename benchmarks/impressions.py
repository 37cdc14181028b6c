"""Generated impressions and their labels as JSON Lines, written by columns to be quick."""

import copy

import numpy as np

from streammetrics.io.generated import click_feed

START = 1_735_689_600
_LABEL = b'{"id":"%s","time":%d,"click":0}\n'


def _digits(numbers, width):
    return (numbers[:, None] // 10 ** np.arange(width)[::-1] % 10 + ord("0")).astype(np.uint8)


def _lines(*parts):
    """Each part is bytes, or a row of bytes for each line."""
    size = len(parts[1])
    columns = [
        np.broadcast_to(np.frombuffer(part, np.uint8), (size, len(part)))
        if isinstance(part, bytes)
        else part
        for part in parts
    ]
    return np.hstack(columns).tobytes()


class Impressions:
    """`count` of them from the number `first` on. Times are in milliseconds."""

    def __init__(self, count, first, per_minute):
        random = np.random.default_rng(first)
        self.click, scores = click_feed(count, seed=first)
        self.billionths = (scores * 1e9).astype(np.int64) + 1
        self.id = np.frombuffer(random.bytes(16 * count).hex().encode(), np.uint8).reshape(-1, 32)
        self.time = START * 1000 + (first + np.arange(count)) * 60_000 // per_minute
        self.campaign = random.integers(20, size=count)

    def take(self, rows):
        taken = copy.copy(self)
        vars(taken).update({name: column[rows] for name, column in vars(self).items()})
        return taken

    def _head(self):
        return b'{"id":"', self.id, b'","time":', _digits(self.time, 13)

    def lines(self, with_label=False):
        campaign = b',"campaign":"c', _digits(self.campaign, 2)
        score = b'","pctr":0.', _digits(self.billionths, 9)
        label = (b',"click":', _digits(self.click, 1)) * with_label
        return _lines(*self._head(), *campaign, *score, *label, b"}\n")

    def labels(self, timeout, is_last=False):
        """In order of time, with any delay under the timeout. The last ones end every wait."""
        times = self.time + np.random.default_rng(0).integers(timeout, size=len(self.time))
        late = self.take(order := times.argsort(kind="stable"))
        late.time = times[order]
        text = _lines(*late._head(), b',"click":', _digits(late.click, 1), b"}\n")
        ends = np.linspace(times.max(), times.max() + timeout, 5000 * is_last)
        return text + b"".join(_LABEL % (b"%d" % n, end) for n, end in enumerate(ends))
