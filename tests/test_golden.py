"""Every public kind of state has a file in format 1, which every later release must go on with."""

from pathlib import Path

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.streams.slice_index import SliceIndex
from tests.same import assert_same

GOLDEN = Path(__file__).parent / "golden"
SAVED, MORE = np.arange(120), np.arange(120, 200)
CLASSES = np.array(["cat", "dog", "fox"])


def scored(n):
    return {"y_true": n * 7 % 11 < 4, "y_score": (n * 37 % 101 + 1) / 103}


def class_scores(n):
    votes = n[:, None] * [3, 5, 7] % 13 + 1
    return votes / votes.sum(1, keepdims=True)


def keys(n):
    return {"key": [("uk" if i % 3 else None, int(i % 2)) for i in n]}


def times(n):
    return {"time": 1_735_689_600 + 10 * n - 95 * (n % 17 == 16)}


def binary():
    return sm.BinaryMetrics(max_bins=16)


def slices():
    return sm.Sliced(binary(), 2, by=["country", "device"], pinned=[("uk", 0)])


def windows():
    return sm.Windowed(slices(), "4m", "2m", lateness="10s", retention="10m")


def update(*parts):
    """A feeder that passes `update_many` the arguments that these functions give."""

    def feed(state, n):
        state.update_many(**{name: column for part in parts for name, column in part(n).items()})

    return feed


def feed_join(join, n):
    join.add_predictions(n, scored(n)["y_score"], observable=n % 19 > 0, **times(n), **keys(n))
    clicked = n[n % 3 == 0] + 6  # the last two come before their predictions
    join.add_labels(clicked, 1, time=times(clicked)["time"] + 30)


def feed_alerts(alerts, n):
    """An alert fires in the saved windows and resolves in the later ones."""
    for hour in n[::10] // 10:
        hits, state = 1200 if 10 <= hour < 13 else 1600 + hour % 3, sm.Sliced(binary())
        state.update_counts([2000 - hits, hits], [2000] * 2, [0.25, 0.75], key="large")
        state.update_counts([10, 20], [40] * 2, [0.25, 0.75], key="small")
        alerts.observe(3600 * int(hour), state)


KINDS = {
    "alerts": (sm.Alerts, feed_alerts),
    "comparison": (
        lambda: sm.Comparison(max_bins=16),
        lambda state, n: state.update_many(*scored(n).values(), scored(n * n)["y_score"]),
    ),
    "confusion": (
        sm.ConfusionMatrix,
        update(lambda n: {"y_true": CLASSES[n % 3], "y_pred": CLASSES[n % 7 % 3]}),
    ),
    "decisions": (
        sm.BinaryDecisions,
        update(lambda n: {"y_true": n % 3 == 0, "y_pred": n % 7 < 3}),
    ),
    "decayed": (lambda: sm.Decayed(binary(), "30s"), update(scored, times)),
    "grouped-auc": (sm.GroupedAUC, update(scored, lambda n: {"group": n % 9})),
    "join": (lambda: sm.LabelJoin(windows(), "3m", "negative"), feed_join),
    "logged": (
        lambda: sm.LoggedDecisions(max_bins=16),
        update(scored, lambda n: {"y_pred": n % 2}),
    ),
    "multiclass": (
        lambda: sm.MulticlassMetrics(CLASSES.tolist(), 16, one_vs_one=True),
        update(lambda n: {"y_true": CLASSES[n % 3], "y_score": class_scores(n)}),
    ),
    "multilabel": (
        lambda: sm.MultilabelMetrics(CLASSES.tolist(), max_bins=16),
        update(lambda n: {"y_true": n[:, None] % [2, 3, 5] == 0, "y_score": class_scores(n)}),
    ),
    "rolling": (lambda: sm.Rolling(slices(), 100), update(scored, keys)),
    "sliced": (slices, update(scored, keys)),
    "sliced-histogram": (lambda: sm.Sliced(sm.ScoreHistogram(16)), update(scored, keys)),
    "windowed": (windows, update(scored, keys, times)),
}


def assert_alike(saved, fresh):
    if isinstance(fresh, sm.Alerts):
        assert (saved.rules, saved.last_window) == (fresh.rules, fresh.last_window)
        assert list(map(str, saved.active)) == list(map(str, fresh.active))
        assert_same(saved._pools.read("small"), fresh._pools.read("small"), exact=False)
    else:
        assert_same(saved, fresh, exact=False)


@pytest.mark.parametrize("name", KINDS)
def test_a_golden_file_opens_whole_and_goes_on(name, monkeypatch):
    new, feed = KINDS[name]
    # In these files the first keys have the slices, so the fresh state must choose so too.
    monkeypatch.setattr(SliceIndex, "choose_losers", lambda self, new, *_: self.choose_latest(new))
    # Nor do they split the overflow by field; the next test has what follows from that.
    monkeypatch.setattr("streammetrics.streams.sliced.field_rollups", lambda _: {})
    saved, fresh = sm.from_bytes((GOLDEN / f"1-{name}.state").read_bytes()), new()
    feed(fresh, SAVED)
    assert_alike(saved, fresh)
    for state in (saved, fresh):
        feed(state, MORE)
    assert_alike(saved, fresh)


def test_a_golden_overflow_marks_each_field_as_incomplete():
    saved, whole = sm.from_bytes((GOLDEN / "1-sliced.state").read_bytes()), slices()
    feed = KINDS["sliced"][1]
    feed(whole, SAVED)
    for state in (saved, whole):
        feed(state, MORE)
    alone, exact = saved.rollup("device"), whole.rollup("device")
    assert alone.incomplete == {0, 1} and not exact.incomplete
    assert alone.count == exact.count and alone[1].count < exact[1].count


def test_every_public_kind_of_state_has_a_golden_file():
    public = {kind for name in sm.__all__ if hasattr(kind := getattr(sm, name), "_restore")}
    kept = {type(sm.from_bytes(path.read_bytes())) for path in GOLDEN.glob("*.state")}
    assert kept == public - {sm.Accumulator}


@pytest.mark.parametrize(
    ("name", "damage"), [("alerts", {"progress": [0, "x", 1, 0]}), ("decayed", {"newest": {1: 0}})]
)
def test_fields_that_make_no_sense_are_refused_at_once(name, damage, monkeypatch):
    state = KINDS[name][0]()
    settings, fields = state.__getstate__()
    monkeypatch.setattr(state, "__getstate__", lambda: (settings, fields | damage))
    with pytest.raises(sm.StateError, match="corrupt"):
        sm.from_bytes(state.to_bytes())
