"""A stand-in for the monitor's store, for tests of sources."""

import json
import time

from streammetrics.io.events import EventParser
from tests.servers import wait_until

JSON = EventParser([])


def numbered(start, stop):
    return [b'{"n": %d}' % n for n in range(start, stop)]


class Reader:
    """Keeps a source's events and positions, and restarts it from them."""

    def __init__(self, make_source):
        self._make_source = make_source
        self.positions, self.events, self.gaps = {}, [], []
        self.timestamps = []
        self.source = make_source()
        self.positions |= self.source.open({}, JSON)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.source.close()

    @property
    def lost(self):
        return sum(gap.lost for gap in self.gaps)

    def restart(self):
        self.source.close()
        self.source = self._make_source()
        self.positions |= self.source.open(json.loads(json.dumps(self.positions)), JSON)

    def poll(self, timeout=0.01):
        for piece in self.source.poll(timeout):
            is_buffer = isinstance(piece.events, bytes)
            self.events += filter(None, piece.events.split(b"\n")) if is_buffer else piece.events
            self.positions[piece.partition] = piece.position
            self.gaps += piece.gaps
            self.timestamps += piece.timestamps
        return self.source.status()

    def until(self, condition):
        """Poll until `condition` holds of the status."""
        wait_until(lambda: condition(self.poll()))
        return self.source.status()

    def during(self, seconds):
        """Every status over that time."""
        deadline, seen = time.monotonic() + seconds, []
        while time.monotonic() < deadline:
            seen.append(self.poll())
        return seen

    def catch_up(self, count=0):
        """Poll until at least `count` events have come, and nothing remains."""
        return self.until(
            lambda status: (
                len(self.events) >= count and status.caught_up and all(status.caught_up.values())
            )
        )
