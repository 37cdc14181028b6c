"""A fresh installation answers a small job without compiling, and as it would have if it had."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from streammetrics.formulas import interpreter

JOBS = """
import numpy as np
import streammetrics as sm

def run_jobs():
    random = np.random.default_rng(0)
    p = random.beta(1, 2, 700)
    y, weights = random.random(700) < np.sqrt(p), random.exponential(size=700).round(1)
    crowded = np.where(random.random(700) < 0.9, 0.999 + p * 1e-6, p)
    jobs = [
        ({}, y, p, None),
        ({"max_bins": 64}, y.astype(np.int8), p.astype(np.float32), None),
        ({"max_bins": 64}, y.tolist(), crowded, weights),
        ({"score_type": "logit", "max_bins": 64}, y, 900 * np.tan(p) - 300, None),
        ({"negative_sampling_rate": 0.1}, np.ones(700), p.round(1), None),
    ]
    for settings, *columns in jobs:
        state = sm.BinaryMetrics(**settings)
        state.update_many(*columns)
        state += sm.from_bytes(state.to_bytes())
        for label, score in zip(y[:20], p):
            state.update(label, score)
            yield state.roc_auc()
        yield from state.figures().values()
    yield from sm.BinaryMetrics().figures().values()
"""
FRESH = """
import json
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    numbers = list(run_jobs())
print(json.dumps([numbers, [each.data["dispatcher"].__name__ for _, each in compiled.buffer]]))
"""


def test_interpreted_kernels_give_the_answers_of_compiled_ones(tmp_path):
    fresh = {"NUMBA_CACHE_DIR": str(tmp_path), "STREAMMETRICS_INTERPRET_SECONDS": "60"}
    command = [sys.executable, "-W", "error", "-c", JOBS + FRESH]
    done = subprocess.run(command, env=os.environ | fresh, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    numbers, compiled = json.loads(done.stdout)
    exec(JOBS, scope := {})
    assert compiled == []
    assert numbers == pytest.approx(list(scope["run_jobs"]()), rel=1e-12, nan_ok=True)


def test_processes_share_one_allowance_and_long_arrays_get_none(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_INTERPRET_SECONDS", "3")
    monkeypatch.setattr(interpreter, "thread_time", iter([0, 2, 0, 2]).__next__)
    short, long = (np.empty(9), np.empty(9)), (np.empty(9), np.empty(120_001))
    for _ in range(2):
        allowance = interpreter.Allowance(tmp_path / "tally")
        assert allowance.covers(short) and not allowance.covers(long)
        assert allowance.run(lambda a, b: a / b, 1.0, 0.0) == np.inf
    assert not allowance.covers(short)
    assert not interpreter.Allowance(tmp_path / "tally").covers(short)


INTERRUPTED = """
import signal
import streammetrics as sm
from streammetrics.formulas import interpreter

def interrupt(*arguments, interpret=interpreter.interpret):
    interpreter.interpret, result = interpret, interpret(*arguments)
    signal.raise_signal(signal.SIGINT)  # the state has changed, and its holder does not know
    return result

signal.signal(signal.SIGINT, signal.default_int_handler)
state = sm.BinaryMetrics()
for n in range(100):
    state.update(n % 2, n / 100)
interpreter.interpret = interrupt
try:
    state.flush()
except KeyboardInterrupt:
    print(sm.from_bytes(state.to_bytes()).count, round(state.roc_auc(), 6))
print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


def test_ctrl_c_on_a_cold_start_waits_for_the_update_to_end(tmp_path):
    fresh = {"NUMBA_CACHE_DIR": str(tmp_path), "STREAMMETRICS_INTERPRET_SECONDS": "60"}
    command = [sys.executable, "-c", INTERRUPTED]
    done = subprocess.run(command, env=os.environ | fresh, capture_output=True, text=True)
    assert done.stdout.split() == ["100", "0.51", "True"], done.stderr
