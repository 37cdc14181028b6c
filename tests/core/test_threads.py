"""Work that is spread over the cores."""

import subprocess
import sys
import threading

import pytest

from streammetrics.core.threads import in_parallel

LATE = """
import atexit, threading
import numpy as np
import streammetrics as sm

def count():
    state = sm.BinaryMetrics()
    state.update_many(np.arange(2_000_000) % 2, np.linspace(0, 1, 2_000_000))
    print(state.count)

atexit.register(count)
threading.Thread(target=lambda: (threading.main_thread().join(), count())).start()
"""


def test_a_long_batch_is_counted_after_the_main_thread_has_ended_and_at_exit(monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_THREADS", "2")
    done = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    assert done.stdout.split() == ["2000000"] * 2, done.stderr


def test_the_caller_does_the_work_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_parallel(abs, [-1, -2, -3]) == [1, 2, 3]


def test_another_threads_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda part: 1 / part, [1, 0])
