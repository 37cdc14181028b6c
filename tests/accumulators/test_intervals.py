import math
import pickle

import numpy as np
import pytest
from scipy.stats import binomtest, norm

import streammetrics as sm
from benchmarks.bench_intervals import mean_coverage, proportion_coverage
from streammetrics.io.generated import click_feed
from tests.delong import delong_variance


def state_of(labels, scores, weights=None, **settings):
    state = sm.BinaryMetrics(**settings)
    state.update_many(labels, scores, weights)
    return state


@pytest.mark.parametrize("digits", [1, 17])
def test_delong_is_the_textbook_interval_while_the_histogram_is_exact(digits):
    labels, scores = click_feed(400, rate=0.3)
    scores = scores.round(digits)
    state = state_of(labels, scores)
    reach = norm.ppf(0.95) * math.sqrt(delong_variance(labels, scores))
    wanted = state.roc_auc() - reach, state.roc_auc() + reach
    assert state.interval("roc_auc", 0.9, "delong") == pytest.approx(wanted, rel=1e-12)


def test_a_coarse_histogram_gives_nearly_the_same_intervals():
    labels, scores = click_feed(50_000)
    exact = state_of(labels, scores, max_bins=50_000).spreads()
    for name, spread in state_of(labels, scores, max_bins=256).spreads().items():
        assert spread.variance == pytest.approx(exact[name].variance, rel=0.02, nan_ok=True), name


@pytest.mark.parametrize("found", [0, 3, 25, 40])
def test_proportions_have_wilsons_interval(found):
    state = state_of([1] * 40, [0.9] * found + [0.1] * (40 - found))
    wanted = binomtest(found, 40).proportion_ci(0.95, "wilson")
    assert state.interval("recall") == pytest.approx(tuple(wanted))
    assert state.interval("recall").thin == (found != 25)


@pytest.mark.parametrize("score_type", ["probability", "logit"])
def test_weighted_variances_agree_with_the_jackknife(score_type):
    labels, scores = click_feed(400, seed=2, rate=0.4)
    scores = scores if score_type == "probability" else np.log(scores / (1 - scores))
    weights = np.random.default_rng(0).uniform(0.2, 3, 400)
    state = state_of(labels, scores, weights, score_type=score_type)
    spreads, left_out = state.spreads(), []
    for event in zip(labels.tolist(), scores.tolist(), weights.tolist(), strict=True):
        twin = state.copy()
        twin.revert(*event)
        left_out.append(list(twin.figures(spreads).values()))
    for (name, spread), variance in zip(spreads.items(), 399 * np.var(left_out, 0), strict=True):
        assert spread.value == pytest.approx(getattr(state, name)())
        assert spread.variance == pytest.approx(variance, rel=0.05), name


@pytest.mark.parametrize(("rate", "weighted"), [(0.5, False), (0.5, True), (0.01, False)])
def test_intervals_cover(rate, weighted):
    covered = mean_coverage(rate, 0.9, weighted, 600) | proportion_coverage(rate, weighted, 600)
    assert all(0.92 <= share <= 0.98 for share in covered.values()), covered


@pytest.mark.parametrize("weight", [1e-60, 7.0, 1e90])
def test_the_unit_of_the_weights_does_not_matter(weight):
    labels, scores = click_feed(300, rate=0.4)
    plain = state_of(labels, scores).intervals()
    for name, interval in state_of(labels, scores, np.full(300, weight)).intervals().items():
        assert interval == pytest.approx(plain[name]), name
        assert interval.thin == plain[name].thin


def test_a_few_heavy_weights_make_an_interval_wide_and_thin():
    labels, scores = click_feed(2000, rate=0.4)
    weights = np.where(np.arange(2000) < 20, 1000.0, 1.0)
    plain, heavy = (state_of(labels, scores, w).interval("roc_auc") for w in (None, weights))
    assert np.ptp(heavy) > 5 * np.ptp(plain)
    assert heavy.thin and not plain.thin
    assert pickle.loads(pickle.dumps(heavy)).thin


def test_a_perfect_auc_on_few_events_is_not_certain():
    low, high = state_of([0, 0, 1, 1], [0.1, 0.2, 0.8, 0.9]).interval("roc_auc")
    assert low < 0.5 and high == 1


def test_an_undefined_figure_has_an_undefined_interval():
    assert np.isnan(list(sm.BinaryMetrics().intervals().values())).all()
    assert np.isnan(state_of([1, 1], [0.2, 0.9]).interval("roc_auc")).all()


def test_the_report_shows_intervals_and_marks_the_thin_ones():
    report = state_of(*click_feed(2000)).report()
    data = report.to_dict()
    assert data["intervals"]["roc_auc"] == list(report.state.interval("roc_auc"))
    assert "roc_auc" in data["thin"] and "accuracy" not in data["thin"]
    assert next(line for line in str(report).splitlines() if "ROC AUC" in line).endswith("*")
    assert "too few events" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mcc",), "no interval for 'mcc'.*roc_auc"),
        (("roc_auc", 95), "confidence is 95"),
        (("recall", 0.95, "delong"), "method is 'delong'"),
    ],
)
def test_a_bad_request_is_explained(arguments, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        sm.BinaryMetrics().interval(*arguments)


@pytest.mark.parametrize("weighted", [False, True])
def test_class_figures_have_the_intervals_of_the_same_binary_problem(weighted):
    labels, scores = click_feed(500, rate=0.4)
    weights = np.random.default_rng(0).exponential(size=500) if weighted else None
    wanted = state_of(labels, scores, weights).intervals()
    hard, soft, tags = sm.ConfusionMatrix(), sm.MulticlassMetrics(), sm.MultilabelMetrics(["tag"])
    hard.update_many(labels, (scores >= 0.5).astype(int), weights)
    soft.update_many(labels, np.column_stack((1 - scores, scores)), weights)
    tags.update_many(labels[:, None], scores[:, None], weights)
    assert hard.report().intervals["accuracy"] == pytest.approx(wanted["accuracy"], rel=1e-3)
    assert soft.interval("error_rate") == pytest.approx(wanted["error_rate"], rel=1e-3)
    assert soft.interval("log_loss") == pytest.approx(wanted["log_loss"])
    assert tags.interval("subset_accuracy") == pytest.approx(wanted["accuracy"], rel=1e-3)


def test_a_rolling_state_has_the_intervals_of_its_latest_events():
    labels, scores = click_feed(900, rate=0.4)
    rolling = sm.Rolling(sm.BinaryMetrics(), size=300)
    rolling.update_many(labels, scores)
    wanted = state_of(labels[-300:], scores[-300:]).interval("roc_auc")
    assert rolling.interval("roc_auc") == pytest.approx(wanted)
