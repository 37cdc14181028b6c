"""A child of a fork can use what its parent's threads were updating."""

import subprocess
import sys

PROGRAM = """
import faulthandler, os, signal, threading, itertools
import numpy as np
import streammetrics as sm

faulthandler.dump_traceback_later(200, exit=True)
SIZE, m, tick = 2000, sm.BinaryMetrics, itertools.count()
y, p = np.arange(SIZE) % 2, np.linspace(0.1, 0.9, SIZE)
long_y, long_p = np.tile(y, 600), np.tile(p, 600)  # counted by several threads
window = m()
window.update_many(y, p)
join = sm.LabelJoin(sm.Windowed(m(), "1h"), "1s", "negative")
alerts = sm.Alerts()

def feed_join(join):
    time = next(tick)
    join.add_predictions(np.arange(SIZE) + SIZE * time, p, time=time)
    join.advance(time + 2)

CASES = [
    (m(), lambda s: s.update_many(long_y, long_p)),
    (sm.Comparison(), lambda s: s.update_many(y, p, p)),
    (sm.MulticlassMetrics(), lambda s: s.update_many(y, np.c_[p, 1 - p])),
    (sm.Windowed(sm.Sliced(m()), "1h"), lambda s: s.update_many(y, p, key=y, time=next(tick))),
    (sm.Rolling(m(), 2 * SIZE), lambda s: s.update_many(y, p)),
    (sm.Decayed(m(), "1d"), lambda s: s.update_many(y, p, time=next(tick))),
    (join, feed_join),
    (alerts, lambda s: s.observe(next(tick), window)),
]
stop = threading.Event()

def keep_updating(state, update):
    while not stop.is_set():
        update(state)

def check(state, update):
    update(state)
    twin = sm.from_bytes(state.to_bytes())  # refuses parts that disagree
    if state is not alerts:
        assert twin.overall().count % SIZE == 0

for cases in (CASES[:4], CASES[4:]):
    stop.clear()
    for case in cases:
        check(*case)
    threads = [threading.Thread(target=keep_updating, args=case, daemon=True) for case in cases]
    for thread in threads:
        thread.start()
    for _ in range(3):
        if not (child := os.fork()):
            signal.alarm(30)
            for case in cases:
                check(*case)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()
"""


def test_a_child_sees_whole_batches_and_can_go_on(monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_THREADS", "2")
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "locked" not in done.stderr
