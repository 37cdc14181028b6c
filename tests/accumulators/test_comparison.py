import math

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import norm, sem
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from benchmarks.bench_intervals import Rivals
from streammetrics.io.generated import click_feed
from tests.delong import delong_variance


def two_models(size, noise=0.5, rate=0.3):
    labels, a = click_feed(size, rate=rate)
    return labels, a, expit(logit(a) + np.random.default_rng(1).normal(0, noise, size))


def compared(*columns, **settings):
    comparison = sm.Comparison(**settings)
    comparison.update_many(*columns)
    return comparison


@pytest.mark.parametrize("digits", [1, 17])
def test_the_auc_difference_is_delongs_paired_test_on_small_data(digits):
    labels, a, b = (column.round(digits) for column in two_models(500))
    difference = compared(labels, a, b).roc_auc_difference()
    gap = roc_auc_score(labels, a) - roc_auc_score(labels, b)
    error = math.sqrt(delong_variance(labels, a, b))
    assert difference.value == pytest.approx(gap, rel=1e-10)
    assert difference.interval == pytest.approx(norm.interval(0.95, gap, error), rel=1e-10)
    assert difference.p_value == pytest.approx(2 * norm.sf(abs(gap) / error), rel=1e-9)


@pytest.mark.parametrize("noise", [1.0, 0.01])
def test_a_coarse_joint_histogram_keeps_the_variance_even_of_near_twins(noise):
    events = two_models(70_000, noise)
    comparison = compared(*events, max_bins=256)
    assert len(comparison.to_bytes()) < 40_000
    variance = comparison.spreads()["roc_auc_difference"].variance
    assert variance == pytest.approx(delong_variance(*events), rel=0.05)


def test_no_auc_verdict_falls_inside_the_histograms_bounds():
    events = two_models(70_000, 0.2)
    assert compared(*events).roc_auc_difference().is_clear
    coarse = compared(*events, max_bins=16)
    blurred = coarse.roc_auc_difference()
    assert coarse.interval("roc_auc_difference") == blurred.interval
    assert not blurred.is_clear and blurred.p_value == 1


@pytest.mark.parametrize("score_type", ["probability", "logit"])
def test_loss_and_accuracy_differences_are_paired_means(score_type):
    labels, a, b = two_models(900)
    scores = (a, b) if score_type == "probability" else (logit(a), logit(b))
    comparison = compared(labels, *scores, score_type=score_type)
    losses = np.log(np.where(labels, b, 1 - b) / np.where(labels, a, 1 - a))
    hits = ((a >= 0.5) == labels) * 1.0 - ((b >= 0.5) == labels)
    assert comparison.log_loss_difference().interval == pytest.approx(
        norm.interval(0.95, losses.mean(), sem(losses))
    )
    assert comparison.accuracy_difference(0.8).interval == pytest.approx(
        norm.interval(0.8, hits.mean(), sem(hits))
    )


def test_weights_and_their_scaling():
    labels, a, b = two_models(900)
    weights = np.random.default_rng(0).exponential(size=900)
    comparison = compared(labels, a, b, weights)
    wanted = [roc_auc_score(labels, scores, sample_weight=weights) for scores in (a, b)]
    assert comparison.roc_auc_difference().value == pytest.approx(wanted[0] - wanted[1])
    before = comparison.intervals(), comparison.verdict().interval
    assert np.ptp(before[1]) > 1.2 * np.ptp(compared(labels, a, b).verdict().interval)
    comparison.scale(1e-3)
    assert comparison.verdict().interval == pytest.approx(before[1])
    for name, interval in comparison.intervals().items():
        assert interval == pytest.approx(before[0][name])


@pytest.mark.parametrize(("rate", "batch"), [(0.5, 100), (0.01, 500)])
def test_peeking_at_equal_models_seldom_names_a_winner(rate, batch):
    rivals = Rivals(rate, gain=0.0)
    assert sum(rivals.first_verdict(seed, 150, batch)[0] is not None for seed in range(20)) <= 1


def test_a_one_percent_gain_is_found():
    rivals = Rivals(0.5, gain=0.01)
    assert {rivals.first_verdict(seed, 50, 2000)[0] for seed in range(10)} == {"a"}


def test_an_overconfident_model_does_not_win_before_its_rare_disaster():
    labels = np.repeat([1, 0, 0], [100, 100, 100])
    a, b = np.repeat([0.5, 1e-12], [200, 100]), np.repeat([0.5, 0.01], [200, 100])
    comparison = compared(labels, a, b)
    assert comparison.log_loss_difference().is_clear
    assert comparison.verdict().winner is None


def test_the_report_says_who_won_by_name():
    labels, good, noisy = two_models(5000, 1.0)
    report = compared(labels, noisy, good).report(names=("old", "new"))
    data = report.to_dict()
    assert data["winner"] == "b" and data["roc_auc_difference"] < 0
    assert data["verdict"].startswith("new is better than old: on 5,000 events")
    assert "new ranks better" in data["verdict"] and "new is better" in str(report)
    assert "the same log loss" in str(compared(labels, good, good).verdict())


def test_ranks_are_compared_by_auc_alone():
    labels, a, b = two_models(500)
    comparison = compared(labels, 1e6 * a - 7, logit(b), score_type="rank")
    wanted = compared(labels, a, b).roc_auc_difference().interval
    assert comparison.report().intervals == {"roc_auc_difference": pytest.approx(wanted)}
    with pytest.raises(sm.StreamMetricsError, match="Ranks have no loss"):
        comparison.verdict()


@pytest.mark.parametrize(("bad", "problem"), [(1.5, "outside 0 to 1"), (None, "missing")])
def test_a_bad_second_score_is_named_and_changes_nothing(bad, problem):
    comparison = sm.Comparison()
    with pytest.raises(sm.InputError, match=f"score_b is .*{problem}"):
        comparison.update(1, 0.5, bad)
    with pytest.raises(sm.InputError, match=rf"score_b\[1\] is .*{problem}"):
        comparison.update_many([0, 1], [0.5, 0.5], [0.5, bad])
    assert comparison.a.count == comparison.b.count == 0


def test_an_event_that_lacks_one_score_is_skipped_for_both():
    comparison = compared([0, 1, 1], [0.1, 0.7, 0.9], [0.2, None, 0.8], missing="skip")
    comparison.update(0, 0.3, None)
    assert (comparison.a.count, comparison.b.count, comparison.skipped) == (2, 2, 2)


def test_compare_gives_newcombes_published_interval():
    a, b = sm.BinaryMetrics(), sm.BinaryMetrics()
    a.update_counts(56, 70, 0.9)
    b.update_counts(48, 80, 0.9)
    differences = sm.compare(a, b)
    assert differences["precision"].interval == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert differences["precision"].is_clear and not differences["roc_auc"].is_clear
    assert "precision" in repr(differences)


def test_compare_seldom_tells_apart_two_samples_of_one_model():
    states = [sm.BinaryMetrics() for _ in range(400)]
    for seed, state in enumerate(states):
        state.update_many(*click_feed(400, seed, rate=0.3))
    pairs = [sm.compare(a, b) for a, b in zip(states[::2], states[1::2], strict=True)]
    for name in ("roc_auc", "log_loss", "accuracy"):
        assert 3 <= sum(pair[name].p_value < 0.05 for pair in pairs) <= 18, name


@pytest.mark.parametrize(("size", "batch"), [(6000, 32), (6000, 700), (1_100_000, 100_000)])
def test_neither_batches_nor_threads_change_the_joint_histogram(size, batch):
    labels, a, b = two_models(size)
    whole, parts = sm.Comparison(max_bins=500), sm.Comparison(max_bins=500)
    whole.update_many(labels, a, b)
    for start in reversed(range(0, size, batch)):
        columns = [column[start : start + batch].copy() for column in (labels, a, b)]
        parts.update_many(*columns)
        columns[1][:] = 0.5  # the caller may use its arrays again
    (cells, moments, shift), theirs = whole.dump()["joint"], parts.dump()["joint"]
    assert 125 < len(cells) <= 500 and moments[:, 0].sum() == size
    assert np.array_equal(cells, theirs[0]) and shift == theirs[2]
    np.testing.assert_allclose(moments, theirs[1], rtol=1e-6, atol=1e-18)
    np.testing.assert_allclose(whole.dump()["sums"], parts.dump()["sums"], rtol=1e-9)
