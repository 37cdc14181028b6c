"""A monitor to be killed. Importing this loads its kernels, so a fork of it starts at once.

It commits sooner than usual, and cuts reads into smaller parts, so that a short life has many
commits to die in.
"""

import itertools
import os
import tempfile

from streammetrics.monitor import inbox, reads
from streammetrics.monitor.api.server import run
from tests.monitor.feeds import Clicks, monitor_of

inbox.LINGER, reads.MAX_TURN_WINDOWS, reads.MAX_JOIN_EVENTS = 0.02, 4, 64

with tempfile.TemporaryDirectory() as folder:
    join = {"timeout": "1m", "on_timeout": "negative"}
    with monitor_of(folder, join=join) as monitor:
        for feed in ("predictions", "labels"):
            monitor.submit(Clicks.generate(5000, 900).lines(), feed=feed).result()
        monitor.report()


def serve(configs, log):
    """It starts with the first configuration, and each SIGHUP takes it to the next."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    turns = itertools.cycle(configs)
    run(next(turns), read_config=turns.__next__)
