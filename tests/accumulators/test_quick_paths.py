"""Frequent readings and short batches take paths of their own, which must change no answer."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics as sk

import streammetrics as sm
from streammetrics.core import running_auc
from streammetrics.formulas.ranking import roc_auc_with_bounds
from tests.same import assert_same

HOLDERS = [np.asarray, np.ndarray.tolist, pd.Series, pl.Series, pa.array]


@pytest.mark.parametrize(
    ("settings", "digits"),
    [
        ({}, 17),
        ({}, 1),
        ({"max_bins": 64}, 17),
        ({"max_bins": 200, "score_type": "logit"}, 17),
        ({"max_bins": 100, "negative_sampling_rate": 0.2}, 3),
    ],
)
def test_a_running_auc_is_that_of_a_full_pass_bit_for_bit(settings, digits, monkeypatch):
    starts, started = [], running_auc.build_cache
    monkeypatch.setattr(
        running_auc, "build_cache", lambda state: starts.append(1) or started(state)
    )
    rng, m = np.random.default_rng(0), sm.BinaryMetrics(**settings)
    scores = rng.random(900).round(digits)
    labels = rng.random(900) < scores
    scores = 8 * scores - 4 if "score_type" in settings else scores
    events, kept = list(zip(labels.tolist(), scores.tolist(), strict=True)), np.ones(900, bool)
    for turn, event in enumerate(events):
        m.update(*event)
        if turn % 7 == 6:
            m.revert(*events[turn - 5])
            kept[turn - 5] = False
        if turn % 11 == 0:
            m.f1()
        if turn % 3 and turn > 20:
            assert m.roc_auc() == roc_auc_with_bounds(m.with_state(m._state.copy()).bins())[0]
    assert 0 < len(starts) < 120  # of nearly 600 readings
    exact = sk.roc_auc_score(labels[kept], scores[kept])
    assert m.roc_auc() == pytest.approx(exact, abs=5e-3 if settings else 1e-12)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.update_many([0, 1], [0.9, 0.1]),
        lambda m: m.update_counts(0, 50, 0.9),
        lambda m: m.update(0, 0.9, 30.0),
        lambda m: m.merge(m.with_threshold(0.5)).update(0, 0.9),
        lambda m: m.limit_bins(2),
    ],
)
def test_a_running_auc_notices_every_other_change(change):
    m = sm.BinaryMetrics()
    for turn in range(100):
        m.update(turn % 3 > 0, turn * 37 % 101 / 101)
        before = m.roc_auc()
    change(m)
    assert before != m.roc_auc() == m.copy().roc_auc()


def test_a_multiclass_log_loss_after_every_event():
    rng, m = np.random.default_rng(0), sm.MulticlassMetrics(range(3))
    labels, rows = rng.integers(0, 3, 200), rng.dirichlet(np.ones(3), 200)
    rows[0], weights = np.eye(3)[labels[0] - 1], rng.exponential(size=200)
    for end, event in enumerate(zip(labels, rows, weights, strict=True), 1):
        m.update(*event)
        if end % 10 == 0 and not 20 < end < 120:
            seen = {"sample_weight": weights[:end], "labels": range(3)}
            assert m.log_loss() == pytest.approx(sk.log_loss(labels[:end], rows[:end], **seen))


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("names", [np.array([0, 1]), np.array([-1, 1]), np.array(["no", "yes"])])
def test_short_batches_in_any_container_equal_the_two_halves(hold, names):
    rng = np.random.default_rng(0)
    (actual, predicted), scores = names[rng.integers(0, 2, (2, 60))], rng.random(60)
    pos_label = "yes" if "yes" in names.tolist() else None
    for quick, second in (
        (sm.BinaryMetrics(pos_label=pos_label), scores),
        (sm.BinaryDecisions(pos_label), predicted),
        (sm.ConfusionMatrix(), predicted),
        (sm.MulticlassMetrics(names), np.column_stack((scores, 1 - scores))),
    ):
        halves = quick.empty()
        halves.add(halves.check(actual, second))
        hold_second = hold if second.ndim == 1 else np.asarray
        for rows in np.split(np.arange(60), 3):
            quick.update_many(hold(actual[rows]), hold_second(second[rows]))
        with pytest.raises(sm.StreamMetricsError, match="differ in length"):
            quick.update_many(hold(actual[:3]), hold_second(second[:2]))
        assert_same(quick, halves)


def test_a_long_weighted_batch_of_integers():
    rng, m = np.random.default_rng(0), sm.ConfusionMatrix()
    (actual, predicted), weights = 3 * rng.integers(0, 5, (2, 20_000)), rng.random(20_000)
    m.update_many(actual, predicted, weights)
    expected = sk.confusion_matrix(actual, predicted, sample_weight=weights)
    assert m.labels == [0, 3, 6, 9, 12]
    np.testing.assert_allclose(m.confusion_matrix(), expected, rtol=1e-12)
