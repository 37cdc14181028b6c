"""A slice or a window is right by default, whatever the shape and the order of its scores."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import streammetrics as sm
from benchmarks.shapes import CROWDS, SHAPES
from streammetrics.alerts.metrics import read_spreads
from streammetrics.cli import main
from streammetrics.io.sending.link import messages, sender_template
from tests.monitor.feeds import START, Clicks, monitor_of

EVENTS = 60_000


def draw(name, events=EVENTS):
    return CROWDS[name].draw(np.random.default_rng(0), events)


def assert_right(state, y, scores, weights=None, tolerance=1e-4):
    exact, (low, high) = roc_auc_score(y, scores, sample_weight=weights), state.roc_auc_bounds()
    assert low - 1e-12 <= exact <= high + 1e-12
    assert state.roc_auc() == pytest.approx(exact, abs=tolerance)
    precision = average_precision_score(y, scores, sample_weight=weights)
    assert state.average_precision() == pytest.approx(precision, abs=2e-3)


def many_slices(score_type="probability"):
    sliced = sm.Sliced(sm.BinaryMetrics(score_type=score_type))
    sliced.update_many(np.zeros(3000), np.full(3000, 0.5), key=np.arange(1, 3001))
    assert sliced.part_bins == 256
    return sliced


def feed(sliced, y, scores, weights=None, batches=1):
    for rows in np.array_split(np.arange(len(y)), batches):
        some = None if weights is None else weights[rows]
        sliced.update_many(y[rows], scores[rows], some, key=np.zeros(len(rows), int))
    return sliced


@pytest.mark.parametrize("name", CROWDS)
@pytest.mark.parametrize("way", ["at once", "weighted", "in batches", "sorted"])
def test_a_crowded_slice_among_thousands(name, way):
    y, scores = draw(name)
    if way == "sorted":
        y, scores = y[scores.argsort()], np.sort(scores)
    weights = np.random.default_rng(1).exponential(size=EVENTS) if way == "weighted" else None
    sliced = many_slices(CROWDS[name].score_type)
    feed(sliced, y, scores, weights, 20 if way == "in batches" else 1)
    assert_right(sm.from_bytes(sliced.to_bytes())[0], y, scores, weights)


def test_ordinary_scores_keep_to_the_budget():
    y, scores = SHAPES["clicks, 1%"].draw(np.random.default_rng(0), EVENTS)
    state = feed(many_slices(), y, scores, batches=20)[0]
    assert len(state.bins().low) <= 256
    assert state.spreads()["roc_auc"].bounds is None
    assert_right(state, y, scores)


@pytest.mark.parametrize("name", ["near 0.999", "in the middle"])
@pytest.mark.parametrize("way", ["fed", "merged", "merged into"])
def test_a_crowd_after_ordinary_scores_is_not_blurred(name, way):
    first, then = SHAPES["balanced"].draw(np.random.default_rng(1), EVENTS), draw(name)
    sliced = feed(many_slices(), *first)
    if way == "fed":
        feed(sliced, *then, batches=20)
    else:
        other = feed(many_slices(), *then)
        sliced = sliced.merge(other) if way == "merged" else other.merge(sliced)
    y, scores = np.concatenate((first, then), axis=1)
    state = sm.from_bytes(sliced.to_bytes())[0]
    assert_right(state, y, scores, tolerance=5e-4)
    bins = state.bins()
    assert (bins.high[:-1] < bins.low[1:]).all()
    assert (bins.positives.sum(), bins.mass.sum()) == (y.sum(), len(y))
    for label, score in zip(y[:200].tolist(), scores[:200].tolist(), strict=True):
        state.revert(label, score)
    assert_right(state, y[200:], scores[200:], tolerance=5e-4)


@pytest.mark.parametrize("inner", [lambda t: t, lambda t: sm.Sliced(t)], ids=["plain", "sliced"])
def test_a_crowded_window_among_thousands(inner):
    y, scores = draw("near 0.999")
    windows = sm.Windowed(inner(sm.BinaryMetrics()), "1m", retention="30d")
    keys = {"key": np.zeros(EVENTS, int)} if len(windows.inputs) > 3 else {}
    windows.update_many(y, scores, time=1.7e9 + np.linspace(0, 600, EVENTS), **keys)
    recent = windows.last("1h")
    assert windows.part_bins == 256
    assert_right(recent[0] if keys else recent, y, scores)


def test_each_class_of_a_slice_may_exceed_the_budget():
    y, scores = draw("near 0.999")
    sliced = sm.Sliced(sm.MulticlassMetrics([0, 1]), slice_bins=256, strict_bins=False)
    sliced.update_many(y.astype(int), np.c_[1 - scores, scores], key=np.zeros(EVENTS, int))
    assert sliced[0].roc_auc() == pytest.approx(roc_auc_score(y, scores), abs=1e-4)


def test_slice_bins_is_a_hard_limit_and_intervals_allow_for_it():
    y, scores = draw("near 0.999")
    state = feed(sm.Sliced(sm.BinaryMetrics(), slice_bins=256), y, scores)[0]
    exact, (low, high) = roc_auc_score(y, scores), state.interval("roc_auc")
    assert len(state.bins().low) <= 256
    assert abs(state.roc_auc() - exact) > 0.02
    assert low < exact < high
    assert abs(state.roc_auc() - exact) < 2 * read_spreads(state)["roc_auc"].variance ** 0.5


def test_report_by_thousands_of_slices(tmp_path, capsys):
    y, scores = draw("near 0.999")
    key = np.maximum(np.arange(EVENTS) - (EVENTS - 3000), 0)
    pq.write_table(pa.table({"label": y, "score": scores, "shop": key}), tmp_path / "a.parquet")
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path / "a.parquet"), "--by", "shop", "--format", "json"])
    largest = json.loads(capsys.readouterr().out)["slices"][0]
    exact = roc_auc_score(y[key == 0], scores[key == 0])
    assert largest["roc_auc"] == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("is_sent", [False, True], ids=["posted", "sent"])
def test_the_monitors_windows_and_roll_ups(tmp_path, is_sent):
    clicks = Clicks.generate(EVENTS, seconds=4000, campaigns=1)
    y, scores = draw("near 0.999")
    clicks.label, clicks.billionths = y.astype(np.int64), (scores * 1e9).astype(np.int64)
    with monitor_of(tmp_path, window="10m") as monitor:
        for number, rows in enumerate(np.array_split(np.arange(EVENTS), 12)):
            some = clicks[rows]
            if not is_sent:
                monitor.submit(some.lines()).result()
                continue
            state = sender_template(None, "campaign", "10m")
            state.update_many(some.label, some.score, key=["c0000"] * 5000, time=some.time / 1000)
            for part, saved in enumerate(messages(state)):
                monitor.submit_state(None, "sender", 10 * number + part + 1, saved).result()
    with monitor_of(tmp_path, window="10m") as monitor:
        for seconds in (600, 3600):
            some = clicks.during(0, seconds)
            for name in (None, "c0000"):
                state = monitor.state(start=START, end=START + seconds, slice=name)
                assert_right(state.overall(), some.label, some.score)
        assert_right(monitor.state(slice="c0000"), clicks.label, clicks.score)
