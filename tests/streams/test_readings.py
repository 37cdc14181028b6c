"""Slices that are read together give what each gives alone, and what scikit-learn does."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

import streammetrics as sm
from streammetrics.core import codec


def events(size=3000):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 1.5, size)
    labels = rng.random(size) < 1 / (1 + np.exp(-logits))
    keys = rng.integers(0, 5, size)
    keys[:3], labels[:3] = (5, 6, 6), (True, False, False)  # slices of one class
    return labels, logits, rng.random(size), keys


@pytest.mark.parametrize("score_type", ["probability", "logit", "rank"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_row_has_the_metrics_and_intervals_of_its_own_slice(score_type, is_weighted):
    labels, logits, weights, keys = events()
    scores = 1 / (1 + np.exp(-logits)) if score_type == "probability" else logits
    weights = weights if is_weighted else np.ones(len(keys))
    state = sm.Sliced(sm.BinaryMetrics(score_type=score_type))
    state.update_many(labels, scores, weights if is_weighted else None, key=keys)
    rows = state.report().tables["slices"].rows
    assert len(rows) == 7
    for row in rows:
        alone = state[row["key"]]
        figures, intervals = alone.figures(), alone.intervals()
        assert {name: row[name] for name in figures} == pytest.approx(figures, nan_ok=True)
        assert list(row["intervals"]) == list(intervals)
        for name, ends in intervals.items():
            assert row["intervals"][name] == pytest.approx(ends, nan_ok=True)
            assert row["intervals"][name].thin is ends.thin
        if row["key"] < 5:
            y, p, w = (column[keys == row["key"]] for column in (labels, scores, weights))
            fpr, tpr, _ = metrics.roc_curve(y, p, sample_weight=w)
            assert row["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, p, sample_weight=w))
            assert row["ks"] == pytest.approx(np.abs(tpr - fpr).max())


def test_a_subclass_keeps_its_own_metrics_in_slices_and_windows():
    class Capped(sm.BinaryMetrics):
        def log_loss(self):
            return min(super().log_loss(), 0.25)

    state = sm.Windowed(sm.Sliced(Capped()), "1h")
    state.update_many([0, 1], [0.9, 0.1], key=["a", "b"], time=[1.7e9, 1.7e9])
    [window] = state.report().tables["windows"].rows
    assert [row["log_loss"] for row in (window, *window["slices"])] == [0.25] * 3


def test_weighted_slices_that_were_refined_for_a_crowd_load_again():
    rng = np.random.default_rng(1)
    for _ in range(20):
        state = sm.Sliced(sm.BinaryMetrics(score_type="rank"), slice_bins=64, strict_bins=False)
        for scores in (rng.normal(-1, 1.5, 500), rng.normal(0.3, 1e-9, 500)):
            state.update_many(rng.random(500) < 0.3, scores, rng.random(500), key=[0] * 500)
        assert sm.from_bytes(state.to_bytes())[0].roc_auc() == pytest.approx(state[0].roc_auc())


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update_many([0, 1], [0.9, 0.1], key=[0, 99]),
        lambda state: state.merge(state),
        lambda state: state.scale(0.5),
        lambda state: state.limit_bins(4),
    ],
)
def test_copies_and_reports_stand_still_when_their_source_changes(change):
    labels, logits, _, keys = events()
    state = sm.Sliced(sm.BinaryMetrics(score_type="logit"))
    state.update_many(labels, logits, key=keys)
    expected = sm.from_bytes(state.to_bytes()).report().to_dict()
    report, changed, kept = state.report(), state.copy(), state.copy()
    change(changed)
    change(state)
    assert report.to_dict() == kept.report().to_dict() == expected
    assert changed.report().to_dict() == state.report().to_dict() != expected


def test_sparse_windows_that_the_feed_has_left_are_packed_and_still_take_events():
    rng, size = np.random.default_rng(2), 100_000
    labels, scores, keys = rng.random(size) < 0.1, rng.random(size), rng.integers(0, 100, size)
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), "1m")
    state.update_many(labels, scores, key=keys, time=60 * (30_000_000 + np.arange(size) // 2000))
    panes = [*state.split()[1].values()]
    assert panes[0].nbytes - panes[0].total().nbytes < 20 * 2000
    state.update(True, 0.5, key=7, time=60 * 30_000_000)
    rows = np.flatnonzero(keys[:2000] == 7)
    expected = metrics.roc_auc_score([*labels[rows], True], [*scores[rows], 0.5])
    assert state.windows()[0][1][7].roc_auc() == pytest.approx(expected)


def test_rows_that_wait_in_slices_are_counted_once_by_merges_copies_and_bytes():
    rng, size = np.random.default_rng(3), 6000
    labels, scores, keys = rng.random(size) < 0.3, rng.random(size), rng.integers(0, 40, (2, size))
    weights = np.where(np.arange(size) // 500 % 3, 1.0, rng.random(size))
    state = sm.Sliced(sm.BinaryMetrics(), by=["a", "b"])
    for step, rows in enumerate(np.split(np.arange(size), 12)):
        part = state.empty() if step % 2 else state
        own = None if step % 3 else weights[rows]
        part.update_many(labels[rows], scores[rows], own, key=tuple(keys[:, rows]))
        state = state + part if step % 2 else state
        if step == 7:
            assert len(state.keys()) > 1000  # from here, rows wait beside the bins
    chosen = keys[0] == 5
    expected = metrics.roc_auc_score(labels[chosen], scores[chosen], sample_weight=weights[chosen])
    for whole in (state, sm.from_bytes(state.to_bytes())):
        for found in (whole.rollup("a")[5], whole.where(a=5).total()):
            assert (found.count, found.roc_auc()) == (chosen.sum(), pytest.approx(expected))


@pytest.mark.parametrize("template", [sm.BinaryMetrics(), sm.Sliced(sm.BinaryMetrics())])
def test_copies_of_windows_stand_still_when_their_source_changes(template):
    labels, logits, _, keys = events()
    options = {"time": 1.7e9 + np.arange(len(keys))} | (
        {"key": keys} if template.inputs[2:] else {}
    )
    state = sm.Windowed(template, "1m")
    feed = partial(state.update_many, labels, 1 / (1 + np.exp(-logits)), **options)
    feed()
    for change in (feed, lambda: state.merge(state), lambda: state.scale(2), feed):
        saved, report, kept = state.to_bytes(), state.report(), state.copy()
        change()
        assert kept.to_bytes() == saved != state.to_bytes()
        assert report.to_dict() == sm.from_bytes(saved).report().to_dict()


@pytest.mark.parametrize(
    ("scores", "n_keys", "is_smaller"),
    [(np.float64, 500, True), (np.float32, 500, True), (np.round, 30, False)],
)
def test_sparse_slices_are_saved_as_rows_where_that_is_smaller(scores, n_keys, is_smaller):
    rng, size = np.random.default_rng(4), 3001
    y, p, keys = rng.random(size) < 0.4, scores(rng.random(size)), rng.integers(0, n_keys, size)
    state = sm.Sliced(sm.BinaryMetrics(negative_sampling_rate=0.5))
    state.update_many(y, p, key=keys)
    saved, alone = state.to_bytes(), state[7]  # reading a slice turns the rows into bins
    binned, restored = state.to_bytes(), sm.from_bytes(saved)
    assert len(saved) < 0.6 * len(binned) if is_smaller else saved == binned
    assert restored.to_bytes() == saved
    assert restored[7].roc_auc() == pytest.approx(metrics.roc_auc_score(y[keys == 7], p[keys == 7]))
    assert restored.to_bytes() == binned
    settings, fields = codec.decode_fields(saved, lambda name: getattr(sm, name))
    [one], _ = sm.Sliced(**settings).restore_slices(fields, "7")
    assert one.to_bytes() == alone.to_bytes()
    for name in fields["cells"] if is_smaller else ():
        for damage in (lambda x: x[1:], *[lambda x: x + 2] * (name != "labels")):
            cells = fields["cells"] | {name: damage(fields["cells"][name])}
            with pytest.raises(ValueError, match="slice"):
                sm.Sliced(**settings).restore(fields | {"cells": cells})


@pytest.mark.parametrize(
    "read", [lambda s: s.table_rows(), lambda s: s.report().tables["slices"].rows]
)
def test_intervals_of_other_kinds_are_those_of_when_the_rows_were_taken(read):
    labels, logits, _, keys = events()
    state, alone = sm.Sliced(sm.ConfusionMatrix()), sm.ConfusionMatrix()
    state.update_many(labels, logits > 0, key=keys)
    alone.update_many(labels[keys == 1], logits[keys == 1] > 0)
    [row] = [row for row in read(state) if row["key"] == 1]
    state.update_many(labels, logits < 0, key=keys)
    assert row["intervals"]["accuracy"] == alone.interval("accuracy")
    assert state[1].accuracy() == 0.5
