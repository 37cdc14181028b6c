"""Single calls are buffered. Nothing that a user can read may show it."""

import gc
import threading

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.streams import join_buffer
from tests.same import assert_same

TIMEOUT = 100


def consumer_calls(rng, size):
    """With jitter, ids that are used again, and labels that are early, late, stray or corrected."""
    calls, ids = [], rng.choice([size // 8, size // 2, 10**9])
    jitter, lag = rng.choice([0, 0, 5]), rng.choice([0, 0, 30, -30, -120])
    for time in np.sort(rng.integers(0, 8 * TIMEOUT, size)).tolist():
        id, key = f"id{rng.integers(ids)}", "abc"[rng.integers(3)]
        arrival = time + rng.uniform(0, jitter + 1e-9) + (rng.random() < 0.03) * rng.integers(90)
        calls.append((arrival, "add_prediction", (id, rng.random()), {"time": time, "key": key}))
        for _ in range(rng.integers(3)):
            at = time + int(rng.choice([0, TIMEOUT, TIMEOUT + 1, rng.integers(-150, 250)]))
            arrival = at + lag + rng.uniform(0, jitter)
            calls.append((arrival, "add_label", (id, int(rng.integers(2))), {"time": at}))
        if rng.random() < 0.1:
            options = {"close_windows": rng.random() < 0.5}
            calls.append((time + lag + 1, "advance", (time,), options))
    return [call[1:] for call in sorted(calls, key=lambda call: call[0])]


def windows_of_slices():
    return sm.Windowed(sm.Sliced(sm.BinaryMetrics()), 20, lateness=0)


@pytest.mark.parametrize("seed", range(12))
def test_buffered_calls_give_what_unbuffered_calls_give(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    options = {"lateness": (0, 5, None)[seed % 3], "grace": (0, None, 10, 0)[seed % 4]}
    on_timeout = ("negative", "unknown")[seed % 5 == 0]
    buffered, plain = (
        sm.LabelJoin(windows_of_slices(), TIMEOUT, on_timeout, **options) for _ in range(2)
    )
    plain.resume(buffered.checkpoint())  # the same secret
    monkeypatch.setattr(plain._buffer, "open", lambda *limits: None)
    held = 0
    for name, arguments, keywords in consumer_calls(rng, 200):
        for join in (buffered, plain):
            getattr(join, name)(*arguments, **keywords)
        held = max(held, len(buffered._buffer.values) // join_buffer.WIDTH)
        if seed % 2:
            closed = ([(at, w.count) for at, w in j.sink.pop_closed()] for j in (buffered, plain))
            assert next(closed) == next(closed)
        if rng.random() < 0.01:
            assert buffered.sink.count == plain.sink.count
        if rng.random() < 0.01:
            assert buffered.counts == plain.counts
    assert held > 3
    assert_same(buffered.sink, plain.sink)
    assert buffered.checkpoint() == plain.checkpoint()


def feed(join, start, stop, **key):
    for id in range(start, stop):
        join.add_prediction(id, 0.1 + id % 7 / 10, time=id, **key)
        if id % 3 == 0:
            join.add_label(id, 1, time=id)
        join.advance(id)


SINKS = {
    "plain": sm.BinaryMetrics,
    "slices": lambda: sm.Sliced(sm.BinaryMetrics(), by=["site", "device"]),
    "windows": lambda: sm.Windowed(sm.BinaryMetrics(), 10),
    "slices of windows": lambda: sm.Sliced(sm.Windowed(sm.BinaryMetrics(), 10), by=["a", "b"]),
    "decayed": lambda: sm.Decayed(sm.BinaryMetrics(), 50),
    "rolling": lambda: sm.Rolling(sm.BinaryMetrics(), 500),
}
READINGS = (
    lambda sink: sink.count,
    lambda sink: sink.total_weight,
    lambda sink: sink.figures(["roc_auc"])["roc_auc"],
    lambda sink: sink.overall().log_loss(),
    lambda sink: sink.overall().bins()[0].sum(),
    lambda sink: sink.interval("accuracy")[0],
    lambda sink: sink.copy().count,
    lambda sink: len(sink.label_space),
    lambda sink: sm.from_bytes(sink.to_bytes()).count,
    lambda sink: sink.report().state.count,
    lambda sink: sum(each.count for each in sink.slices().values()),
    lambda sink: sink.has_windows and str(sink.pop_closed()),
)


@pytest.mark.parametrize("name", SINKS)
def test_a_sink_that_is_read_directly_has_every_event_whose_wait_has_ended(name):
    sink, direct = SINKS[name](), SINKS[name]()
    join, eager = (sm.LabelJoin(each, TIMEOUT, "negative") for each in (sink, direct))
    key = {"key": ("uk", 1)} if sink.slice_fields else {}
    for start, read in zip(range(0, 10**6, 20), [READINGS[0]] * 6 + [*READINGS], strict=False):
        for each in (join, eager):
            feed(each, start, start + 20, **key)
        assert eager.counts["pending"] == min(start + 20, TIMEOUT)
        assert not start or join._buffer.values
        assert read(sink) == pytest.approx(read(direct))


def test_a_join_that_is_dropped_loses_no_event_whose_wait_has_ended():
    sink = sm.BinaryMetrics()
    feed(sm.LabelJoin(sink, TIMEOUT, "negative"), 0, 140)
    gc.collect()
    assert sink.count == 40


def test_the_call_at_fault_raises_and_the_buffered_ones_stand():
    join = sm.LabelJoin(sm.BinaryMetrics(), TIMEOUT, "negative")
    feed(join, 0, 30)
    for fault, call in {
        "y_score": lambda: join.add_prediction("a", 1.5, time=30.0),
        "id": lambda: join.add_prediction("", 0.5, time=30.0),
        "time": lambda: join.add_prediction("a", 0.5, time=float("nan")),
        "key": lambda: join.add_prediction("a", 0.5, time=30.0, key="uk"),
        "y_true": lambda: join.add_label(1, 2, time=30),
        "id is": lambda: join.add_label(None, 1, time=30),
    }.items():
        with pytest.raises((sm.StreamMetricsError, TypeError), match=fault):
            call()
    assert (join.counts["predictions"], join.counts["labels"]) == (30, 10)


def test_one_thread_may_read_the_sink_while_others_feed_the_join():
    sink = sm.Windowed(sm.BinaryMetrics(), 1000)
    join = sm.LabelJoin(sink, 10_000, "negative", lateness=None)

    def predict():
        for id in range(20_000):
            join.add_prediction(id, 0.5, time=id)

    def label():
        for id in range(0, 20_000, 10):
            join.add_label(id, 1, time=id)

    threads = [threading.Thread(target=work, daemon=True) for work in (predict, label)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert sink.count == 0
        threads[0].join(0.001)
    join.advance(30_000)
    assert (sink.count, join.counts["matched"]) == (20_000, 2000)


def test_a_sink_that_refuses_at_a_flush_loses_no_buffered_call(monkeypatch):
    join = sm.LabelJoin(sm.BinaryMetrics(), TIMEOUT, "negative", grace=0)
    feed(join, 0, 110)
    assert join.sink.count == 10
    for time in range(110, 140):  # ids that come again cut the buffer into runs
        join.add_prediction(time if time % 5 else time - 102, 0.5, time=time)
        join.advance(time)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(join._adapter, "send", lambda *events: 1 / 0)
        join.sink.flush()
    join.advance(1000)
    assert join.sink.count + join.counts["duplicate_predictions"] == 140


@pytest.mark.parametrize("lateness", [0, 86_400])
@pytest.mark.parametrize("jumping", ["add_prediction", "add_label"])
def test_a_jump_that_is_undone_within_a_buffer_loses_nothing(jumping, lateness):
    join = sm.LabelJoin(sm.BinaryMetrics(), "30d", "negative", lateness=lateness)
    for id in range(400):
        join.add_prediction(id, 0.5, time=id)
        join.add_label(id, id % 2, time=id)
        for stray in range(1000, 1060) if id == 200 else ():
            getattr(join, jumping)(stray, 0, time=5 * 86_400 + stray)
    join.advance(100 * 86_400)
    assert join.sink.class_counts() == (200 + 60 * (jumping == "add_prediction"), 200)
