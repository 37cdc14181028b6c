"""What all the wrappers do alike, against a plain state that is given the same events."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.core import codec
from tests.same import assert_same

WRAPPERS = {
    "sliced": (sm.Sliced, "key"),
    "windowed": (lambda m: sm.Windowed(m, "1m"), "time"),
    "windowed-sliced": (lambda m: sm.Windowed(sm.Sliced(m), "2m", "1m"), "key time"),
    "sliced-windowed": (lambda m: sm.Sliced(sm.Windowed(m, "1m")), "key time"),
    "rolling": (lambda m: sm.Rolling(m, 5000), ""),
    "rolling-sliced": (lambda m: sm.Rolling(sm.Sliced(m), 5000), "key"),
    "sliced-rolling": (lambda m: sm.Sliced(sm.Rolling(m, 5000)), "key"),
    "decayed": (lambda m: sm.Decayed(m, "10s"), "time"),
    "decayed-sliced": (lambda m: sm.Decayed(sm.Sliced(m), "1m"), "key time"),
    "sliced-decayed": (lambda m: sm.Sliced(sm.Decayed(m, "1m")), "key time"),
}
each_wrapper = pytest.mark.parametrize(("wrap", "names"), WRAPPERS.values(), ids=WRAPPERS)
ROWS = np.arange(600)
Y, P = ROWS * 7 % 11 < 4, (ROWS * 37 % 101 + 1) / 103


def tags(names, rows):
    given = {"key": np.array(list("abc"))[rows % 3], "time": rows * 53 % 240}
    return {name: given[name] for name in names.split()}


def filled(state, names, rows=ROWS):
    state.update_many(Y[rows], P[rows], **tags(names, rows))
    return state


@each_wrapper
def test_counts_are_as_that_many_events(wrap, names):
    rows, positives, trials = ROWS[:40], ROWS[:40] % 3, ROWS[:40] % 3 + ROWS[:40] % 4
    state, expected = wrap(sm.BinaryMetrics()), wrap(sm.BinaryMetrics())
    state.update_counts(positives[1:], trials[1:], P[1:40], **tags(names, rows[1:]))
    state.update_counts(2, 5, P[0], **tags(names, rows[0]))
    positives[0], trials[0] = 2, 5
    for label, repeats in ((1, positives), (0, trials - positives)):
        events = rows.repeat(repeats)
        expected.update_many([label] * len(events), P[events], **tags(names, events))
    for each in (state, expected):
        each.scale(0.5)
    assert_same(sm.from_bytes(state.to_bytes()), expected, exact=False)


def test_a_rolling_window_cuts_a_row_of_counts_at_its_own_rate():
    state = sm.Rolling(sm.BinaryMetrics(missing="skip"), 111)
    state.update_counts([10**14, None, 3], [10**15, 5, 10], [0.1, 0.1, 0.9])
    assert (state.current().confusion_matrix().tolist(), state.skipped) == ([[90, 7], [10, 3]], 1)


@each_wrapper
def test_another_threshold_is_as_if_it_had_been_set_from_the_start(wrap, names):
    state = filled(wrap(sm.BinaryMetrics()), names)
    before, moved = state.to_bytes(), state.with_threshold(0.3)
    expected = filled(wrap(sm.BinaryMetrics(0.3)), names)
    assert_same(filled(moved, names), filled(expected, names), exact=False)
    assert state.to_bytes() == before
    with pytest.raises(sm.StreamMetricsError, match="ConfusionMatrix has no threshold"):
        wrap(sm.ConfusionMatrix()).with_threshold(0.3)


def test_a_slice_that_is_cut_at_the_edge_of_a_bin_says_so():
    moved = filled(sm.Sliced(sm.BinaryMetrics(), slice_bins=4), "key").with_threshold(0.3)
    moved = moved.empty() + sm.from_bytes(moved.to_bytes())
    cut = moved["a"].threshold_used
    assert cut != 0.3 and moved["a"].confusion_matrix()[:, 1].sum() == (P[::3] >= cut).sum()
    assert any("In 3 of the slices" in note for note in moved.report().notes)


@each_wrapper
def test_threads_that_write_and_read_at_once_lose_nothing(wrap, names):
    state = wrap(sm.BinaryMetrics())

    def write(rows):
        for part in rows.reshape(-1, 10):
            filled(state, names, part[1:])
            state.update(Y[part[0]], P[part[0]], **tags(names, part[0]))

    hammer(write, [state.report, lambda: sm.from_bytes(state.to_bytes()).copy()])
    assert_same(state, filled(wrap(sm.BinaryMetrics()), names), exact=False)


def test_threads_that_feed_and_read_a_join_at_once_lose_nothing():
    sink = WRAPPERS["windowed-sliced"][0](sm.BinaryMetrics())
    join = sm.LabelJoin(sink, "1h", "negative")

    def write(rows):
        for row in rows.tolist():
            given = {name: value.item() for name, value in tags("key time", np.int64(row)).items()}
            if Y[row]:
                join.add_label(row, 1, time=given["time"])
            join.add_prediction(row, P[row], **given)

    hammer(write, [join.report, lambda: sm.from_bytes(join.to_bytes())])
    join.advance("1971-01-01")
    assert_same(sink.total(), filled(sm.Sliced(sm.BinaryMetrics()), "key"))


Regression = runpy.run_path(str(Path(__file__).parents[2] / "examples/regression.py"))[
    "RegressionMetrics"
]
CLASSES = np.array(list("xyz"))[np.c_[ROWS % 3, ROWS * ROWS % 5 % 3]]
SHARES = np.c_[P / 2, P / 2, 1 - P]
KINDS = {
    "regression": (Regression, (10 * P, 10 * P[::-1]), {}),
    "histogram": (sm.ScoreHistogram, (Y, P), {}),
    "comparison": (sm.Comparison, (Y, P, P[::-1]), {}),
    "logged": (sm.LoggedDecisions, (Y, P), {"y_pred": P > 0.3}),
    "confusion": (sm.ConfusionMatrix, tuple(CLASSES.T), {}),
    "multiclass": (lambda: sm.MulticlassMetrics(list("xyz")), (CLASSES[:, 0], SHARES), {}),
    "multilabel": (lambda: sm.MultilabelMetrics(list("xyz")), (SHARES > 0.3, SHARES[::-1]), {}),
    "grouped": (sm.GroupedAUC, (Y, P), {"group": ROWS % 7}),
}


@pytest.mark.parametrize("nest", ["windowed-sliced", "sliced-windowed", "rolling", "decayed"])
@pytest.mark.parametrize(("new", "columns", "named"), KINDS.values(), ids=KINDS)
def test_single_events_of_every_kind_are_buffered_and_count_as_a_batch(nest, new, columns, named):
    wrap, names = WRAPPERS[nest]
    state, expected, named = wrap(new()), wrap(new()), named | tags(names, ROWS)
    expected.update_many(*columns, **named)
    for row in ROWS:
        options = {name: column[row].item() for name, column in named.items()}
        state.update(*(column[row].tolist() for column in columns), **options)
    assert len(state._buffer) > 590
    assert_same(state, expected, exact=False)


@each_wrapper
def test_a_class_of_the_users_own_reports_saves_and_merges(wrap, names):
    actual, predicted = KINDS["regression"][1]
    error, given = abs(predicted - actual), tags(names, ROWS)
    if "time" in given:
        given["time"] = given["time"] * 0  # so that nothing decays
    state = wrap(Regression())
    state.update_many(actual, predicted, **given)
    state = sm.from_bytes(state.to_bytes(), [Regression])
    if state.recency != "Rolling":
        state += state
    report = state.report()
    assert report.figures["mae"] == pytest.approx(error.mean())
    if "key" in names:
        table = report.tables["slices"]
        assert list(table.columns) == ["name", "count", "mae", "rmse", "bias", "avoidable_loss"]
        found = {row["key"]: row["mae"] for row in table.rows}
        assert found == pytest.approx({key: error[at::3].mean() for at, key in enumerate("abc")})
    if state.table:
        frame = state.to_frame()
        assert np.average(frame["mae"], weights=frame["count"]) == pytest.approx(error.mean())


@each_wrapper
def test_a_refused_event_raises_at_once_and_costs_no_buffered_one(wrap, names):
    state = wrap(Regression())
    for row in range(5):
        state.update(1.0, 2.0, **tags(names, np.int64(row)))
        with pytest.raises(sm.InputError, match="y_pred is inf"):
            state.update(1.0, np.inf, **tags(names, np.int64(row)))
    assert (state.count, state.figures()["mae"]) == (5, pytest.approx(1))


def test_the_buffer_takes_no_event_past_a_limit(monkeypatch):
    monkeypatch.setattr("streammetrics.streams.windowed.MAX_PANES", 20)
    grouped = sm.Sliced(sm.GroupedAUC(max_events=20))
    windows = sm.Sliced(sm.Windowed(sm.BinaryMetrics(), "1s"))
    for state, name in ((grouped, "group"), (windows, "time")):
        for row in range(20):
            state.update(row % 2, 0.5, key="a", **{name: row})
        with pytest.raises(sm.StreamMetricsError, match=r"max_events|more than 20 windows"):
            state.update(1, 0.5, key="a", **{name: 20})
        assert state["a"].count == 20


@pytest.mark.parametrize("year", [1960, 2025, 2105, 9000])
def test_a_buffered_time_keeps_its_last_microsecond(year):
    state = sm.Windowed(sm.BinaryMetrics(), "1d")
    for time in ("01T00:00", "01T23:59:59.999999", "02T00:00"):
        state.update(1, 0.5, time=f"{year}-01-{time}")
        state.update_many([1], [0.5], time=[f"{year}-01-{time}"])
    assert [window.count for _, window in state.windows()] == [4, 2]


class Clicks(sm.BinaryMetrics):
    pass


def test_a_subclass_keeps_the_compiled_slices_and_loads_from_a_list_of_parts(monkeypatch):
    state, plain = (filled(sm.Sliced(kind()), "key") for kind in (Clicks, sm.BinaryMetrics))
    fields = state.dump()
    assert fields["cells"][0] == plain.dump()["cells"][0]
    parts = [Clicks(), *(state[key] for key in fields["keys"])]
    monkeypatch.setattr(state, "_dump", lambda: fields | {"cells": [p.dump() for p in parts]})
    loaded = sm.from_bytes(codec.encode(state), [Clicks])
    assert type(loaded["a"]) is Clicks and loaded.dump()["cells"][0] == fields["cells"][0]


def hammer(write, reads):
    """Three writers share the rows, while each read is repeated beside them."""
    interval = sys.getswitchinterval()

    def repeat(read):
        for _ in range(8):  # locks are not fair, so endless readers could starve the writers
            read()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3 + len(reads)) as pool:
        readers = [pool.submit(repeat, read) for read in reads]
        try:
            list(pool.map(write, ROWS.reshape(3, -1)))
        finally:
            sys.setswitchinterval(interval)
    assert [reader.result() for reader in readers] == [None] * len(reads)


def test_a_key_that_utf8_cannot_hold_is_saved_and_shown():
    state = sm.Sliced(sm.BinaryMetrics())
    state.update_many([1, 0], [0.8, 0.1], key=["caf\udce9\\", "é"])
    assert sm.from_bytes(state.to_bytes()).keys() == ["caf\udce9\\", "é"]
    assert b"caf\\udce9" in str(state.report()).encode()
    for library in ("pandas", "polars"):
        assert list(state.to_frame(library)["key"]) == ["caf\\udce9\\", "é"]


@pytest.mark.parametrize("size", [3, 3000])
def test_a_batch_of_any_length_takes_none_for_a_missing_label(size):
    labels, scores = [None, *[1] * (size - 1)], [0.5] * size
    strict, lenient = (sm.Sliced(sm.ScoreHistogram(missing=m)) for m in ("error", "skip"))
    for state in strict, lenient:
        state.update(1, 0.5, key="a")  # from now on, short batches are buffered
    with pytest.raises(sm.InputError, match=r"y_true\[0\] is None"):
        strict.update_many(labels, scores, key="a")
    lenient.update_many(labels, scores, key="a")
    assert (strict.count, lenient.count, lenient.skipped) == (1, size, 1)
    assert lenient["a"].unlabelled == 0
