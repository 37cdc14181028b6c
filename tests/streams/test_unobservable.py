"""Payments that are blocked from a score of 0.5, so that their outcomes are never seen."""

import json
import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, recall_score

import streammetrics as sm

RANDOM = np.random.default_rng(0)
SCORE = RANDOM.beta(0.5, 2, 20_000)
FRAUD, IDS = RANDOM.random(len(SCORE)) < SCORE, np.arange(len(SCORE))


def joined(observable, weights=None, **settings):
    sink = sm.Windowed(sm.Sliced(sm.BinaryMetrics(**settings)), "1h")
    join = sm.LabelJoin(sink, "1m", "negative")
    join.add_predictions(IDS, SCORE, weights, time=0, observable=observable, key=IDS % 2)
    join.add_labels(IDS[FRAUD & observable], 1, time=1)
    join.advance(7200)
    return join


@pytest.mark.parametrize("threshold", [0.5, 0.3])
def test_what_blocking_hides_is_undefined_everywhere_in_the_report(threshold):
    passed = SCORE < 0.5
    join = joined(passed, threshold=threshold)
    report = join.report()
    assert math.isnan(report.figures["recall"])
    assert report.figures["log_loss"] == pytest.approx(log_loss(FRAUD[passed], SCORE[passed]))
    assert f"{(~passed).sum():,} predictions are unobservable" in report.notes[0]
    assert "No score reaches" not in str(report)
    assert "unobservable" in report.to_html()
    whole = json.loads(json.dumps(report.to_dict()))
    for row in (whole, *whole["slices"], *whole["windows"], *whole["windows"][0]["slices"]):
        assert row["recall"] is row["roc_auc"] is row["false_positive_rate"] is None
    for state in (join, join.provisional()):
        (failure,) = sm.check_rules(["false_positive_rate above 0.5", "log_loss above 1"], state)
        assert "unobservable" in str(failure)


def test_a_weighted_sample_that_was_let_through_brings_the_metrics_back():
    blocked = SCORE >= 0.5
    report = joined(~blocked | (IDS % 5 == 0), np.where(blocked, 5, 1)).report()
    assert report.figures["recall"] == pytest.approx(recall_score(FRAUD, blocked), abs=0.03)


def test_a_few_unobservable_events_hide_nothing():
    report = joined(IDS >= 10).report()
    assert report.figures["recall"] == pytest.approx(recall_score(FRAUD[10:], SCORE[10:] >= 0.5))


@pytest.mark.parametrize("is_blocking", [True, False])
def test_versions_get_no_verdict_on_a_hidden_metric(is_blocking):
    join = sm.LabelJoin(sm.Sliced(sm.BinaryMetrics(), by="v", version="v"), "1m", "negative")
    passed = (SCORE < 0.5) | (not is_blocking)
    join.add_predictions(IDS, SCORE, time=0, observable=passed, key=IDS % 2)
    join.add_labels(IDS[FRAUD & passed], 1, time=1)
    join.advance(7200)
    assert ("verdict" in str(join.report()).lower()) != is_blocking
