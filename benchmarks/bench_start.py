"""A first answer in a fresh installation, where no kernel has been compiled yet.

Each run is a new process with an empty kernel cache, timed from its start to its end, imports
included. Both sides have their bytecode compiled, as an installer leaves it. The live demo is
timed until its page answers.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from functools import partial

from benchmarks.harness import Row, race

EVENTS = """
import numpy as np
random = np.random.default_rng(0)
p = random.random({size})
y = random.random({size}) < p
"""
OURS = "import streammetrics as sm; m = sm.BinaryMetrics(); m.update_many(y, p); auc = m.roc_auc()"
THEIRS = "from sklearn.metrics import roc_auc_score; auc = roc_auc_score(y, p)"


def fresh(folder):
    return os.environ | {"NUMBA_CACHE_DIR": folder, "STREAMMETRICS_INTERPRET_SECONDS": ""}


def first_auc(size, code):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", f"{EVENTS.format(size=size)}{code}; print(auc)"]
        return float(subprocess.check_output(command, env=fresh(folder)))


def time_demo():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "streammetrics", "demo", "--live", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=fresh(folder), **quiet) as demo:
            try:
                while demo.poll() is None:
                    with suppress(OSError):
                        urllib.request.urlopen(f"http://127.0.0.1:{port}/").close()
                        return time.perf_counter() - start
                    time.sleep(0.05)
            finally:
                demo.terminate()
    raise RuntimeError("The demo ended before its page answered.")


def run():
    for size, is_small in ((1_000, True), (20_000, True), (100_000, False)):
        sides = {"ours": partial(first_auc, size, OURS), "theirs": partial(first_auc, size, THEIRS)}
        seconds, aucs = race(sides, rounds=2 if is_small else 1)
        assert abs(aucs["ours"] - aucs["theirs"]) < 1e-6
        ours, theirs = seconds.values()
        measured = f"**{theirs / ours:.2g}x** scikit-learn ({ours:.2f} s to {theirs:.2f} s)"
        target = ("0.33x", ours <= 3 * theirs) if is_small else ()
        yield Row(f"first AUC, {size:,} events", measured, *target)
    seconds = time_demo()
    yield Row("`demo --live`, until its page answers", f"{seconds:.1f} s", "5 s", seconds <= 5)
