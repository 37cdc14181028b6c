import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import ks_2samp
from sklearn.metrics import precision_score, recall_score, roc_auc_score

import streammetrics as sm
from streammetrics.io.generated import click_feed


def unlabelled(scores, **settings):
    state = sm.ScoreHistogram(**settings)
    state.update_many(y_score=scores)
    return state


@pytest.mark.parametrize(("max_bins", "error"), [(16384, 1e-9), (256, 0.05)])
def test_drift_equals_the_figures_of_the_raw_scores(max_bins, error):
    before, now = click_feed(5000)[1], click_feed(4000, 1, rate=0.015)[1]
    drift = sm.score_drift(*(unlabelled(scores, max_bins=max_bins) for scores in (before, now)))
    edges = np.quantile(before, np.arange(1, 10) / 10, method="inverted_cdf")
    p, q = (np.bincount(edges.searchsorted(scores)) / len(scores) for scores in (before, now))
    assert drift.psi == pytest.approx(np.sum((p - q) * np.log(p / q)), rel=error)
    assert drift.jensen_shannon == pytest.approx(jensenshannon(p, q, base=2), rel=error)
    assert drift.ks == pytest.approx(ks_2samp(before, now).statistic, rel=error)
    assert drift.quantiles[0.5] == pytest.approx((np.median(before), np.median(now)), rel=error)
    assert (drift.reference_count, drift.count) == (5000, 4000) and drift.p_value < 1e-9


def test_the_p_value_is_that_of_the_ks_test():
    before, now = click_feed(3000)[1], click_feed(3000, 1)[1]
    drift = sm.score_drift(unlabelled(before), unlabelled(now))
    assert drift.p_value == pytest.approx(ks_2samp(before, now).pvalue, abs=0.01)


@pytest.mark.parametrize("moved", [0.1, 0.9])
def test_a_constant_score_can_drift_either_way(moved):
    reference = unlabelled([0.5] * 100)
    assert sm.score_drift(reference, reference).psi == 0
    drift = sm.score_drift(reference, unlabelled([moved] * 100))
    assert 5 < drift.psi < np.inf and drift.ks == drift.jensen_shannon == 1


def test_no_scores_give_no_figures():
    reference = sm.BinaryMetrics()
    reference.update_many([0, 1], [0.2, 0.7])
    assert sm.score_drift(reference, sm.ScoreHistogram()).to_dict()["psi"] is None
    assert sm.estimate(reference, sm.ScoreHistogram()).to_dict()["estimated_roc_auc"] is None


def test_estimates_follow_a_shift_towards_hard_cases_despite_miscalibration():
    labels, truth = click_feed(200_000, rate=0.4)
    scores, reference = truth**2, sm.BinaryMetrics(threshold=0.2)
    reference.update_many(labels[:50_000], scores[:50_000])
    hard = (np.arange(200_000) >= 50_000) & (abs(truth - 0.45) < 0.2)
    labels, scores = labels[hard], scores[hard]
    found = sm.estimate(reference, unlabelled(scores))
    assert found.estimated_roc_auc < reference.roc_auc() - 0.08
    assert found.estimated_roc_auc == pytest.approx(roc_auc_score(labels, scores), abs=0.01)
    flagged = scores >= 0.2
    assert found.estimated_precision == pytest.approx(precision_score(labels, flagged), abs=0.01)
    assert found.estimated_recall == pytest.approx(recall_score(labels, flagged), abs=0.01)
    assert "estimates, not measurements" in str(found)


def test_estimates_on_census_rows(public_data):
    rows = pd.read_csv(public_data / "nannyml_employment.csv")
    early, late, reference = rows[:60_000], rows[60_000:], sm.BinaryMetrics()
    reference.update_many(early.employed, early.predicted_probability)
    found = sm.estimate(reference, unlabelled(late.predicted_probability))
    measured = roc_auc_score(late.employed, late.predicted_probability)
    assert found.estimated_roc_auc == pytest.approx(measured, abs=0.01)


def test_unfit_states_are_refused():
    with pytest.raises(sm.StreamMetricsError, match="needs labelled events of both classes"):
        sm.estimate(unlabelled([0.1, 0.2]), unlabelled([0.3]))
    with pytest.raises(sm.StreamMetricsError, match="differ in score_type"):
        sm.score_drift(unlabelled([0.1]), unlabelled([0.1], score_type="logit"))
    with pytest.raises(sm.StreamMetricsError, match="Comparison has no single distribution"):
        sm.score_drift(sm.Comparison(), sm.Comparison())


def test_a_reference_that_has_all_but_decayed_still_compares():
    reference = unlabelled([0.1, 0.2])
    reference.scale(1e-200)
    assert sm.score_drift(reference, unlabelled([0.8, 0.9])).ks == 1


def test_logged_decisions_are_judged_by_their_scores():
    rng = np.random.default_rng(0)
    logged, plain = [], []
    for scores in (rng.beta(2, 5, 2000), rng.beta(3, 5, 2000)):
        labels = rng.random(2000) < scores
        logged.append(sm.Sliced(sm.LoggedDecisions(max_bins=16)))
        logged[-1].update_many(labels, scores, y_pred=~labels, key=labels)
        plain.append(sm.BinaryMetrics(max_bins=16))
        plain[-1].update_many(labels, scores)
    assert sm.score_drift(*logged) == sm.score_drift(*plain)
    assert sm.estimate(*logged) == sm.estimate(*plain)
    assert sm.compare(*logged)["roc_auc"] == sm.compare(*plain)["roc_auc"]
