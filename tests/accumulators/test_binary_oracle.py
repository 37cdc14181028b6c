"""Every binary figure against scikit-learn, SciPy, NumPy or brute force."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

import streammetrics as sm


def close(value):
    return pytest.approx(value, rel=1e-12, abs=1e-15)


@pytest.fixture(params=[(weighted, digits) for weighted in (0, 1) for digits in (1, 17)], ids=str)
def case(request):
    weighted, digits = request.param
    rng = np.random.default_rng(digits)
    p = rng.beta(1, 2, 3000).round(digits)
    y = (rng.random(3000) < p).astype(int)
    w = rng.exponential(size=3000) * (rng.random(3000) > 0.1) if weighted else None
    m = sm.BinaryMetrics(threshold=0.4)
    m.update_many(y, p, w)
    return m, y, p, w


@pytest.mark.parametrize("threshold", [0.4, 0.2, 0.73])
def test_threshold_figures(case, threshold):
    m, y, p, w = case
    m, flagged = m.with_threshold(threshold), p >= threshold

    def oracle(function, **options):
        return function(y, flagged, sample_weight=w, **options)

    recall, specificity = oracle(metrics.recall_score), oracle(metrics.recall_score, pos_label=0)
    expected = {
        "accuracy": oracle(metrics.accuracy_score),
        "error_rate": oracle(metrics.zero_one_loss),
        "precision": oracle(metrics.precision_score),
        "recall": recall,
        "specificity": specificity,
        "false_positive_rate": 1 - specificity,
        "f1": oracle(metrics.f1_score),
        "balanced_accuracy": oracle(metrics.balanced_accuracy_score),
        "mcc": oracle(metrics.matthews_corrcoef),
        "kappa": oracle(metrics.cohen_kappa_score),
        "jaccard": oracle(metrics.jaccard_score),
        "geometric_mean": np.sqrt(recall * specificity),
    }
    assert m.figures(expected) == close(expected)
    assert m.fbeta(2) == close(oracle(metrics.fbeta_score, beta=2))
    assert m.confusion_matrix() == close(oracle(metrics.confusion_matrix))
    assert not m.threshold_is_approximate


def test_probability_figures(case):
    m, y, p, w = case
    actual, predicted = np.average(y, weights=w), np.average(p, weights=w)
    loss = metrics.log_loss(y, p, sample_weight=w)
    expected = {
        "log_loss": loss,
        "brier_score": metrics.brier_score_loss(y, p, sample_weight=w),
        "normalized_entropy": loss / metrics.log_loss(y, np.full(len(y), actual), sample_weight=w),
        "actual_rate": actual,
        "predicted_rate": predicted,
        "calibration_ratio": predicted / actual,
    }
    assert m.figures(expected) == close(expected)


@pytest.mark.parametrize("strategy", ["quantile", "uniform"])
def test_calibration(case, strategy):
    m, y, p, w = case
    edges = np.linspace(0, 1, 8)[1:-1]
    if w is None:
        expected = calibration_curve(y, p, n_bins=7, strategy=strategy)
        assert np.array(m.calibration_curve(7, strategy)) == close(np.array(expected))
    if strategy == "quantile":
        edges = np.quantile(p, edges, weights=w, method="linear" if w is None else "inverted_cdf")
    w = np.ones(len(y)) if w is None else w
    gaps = np.bincount(np.searchsorted(edges, p), w * (y - p))
    assert m.expected_calibration_error(7, strategy) == close(np.abs(gaps).sum() / w.sum())


def test_ranking_figures(case):
    m, y, p, w = case
    assert m.roc_auc() == close(metrics.roc_auc_score(y, p, sample_weight=w))
    assert m.roc_auc_bounds() == (m.roc_auc(), m.roc_auc())
    assert m.average_precision() == close(metrics.average_precision_score(y, p, sample_weight=w))
    fpr, tpr, _ = full = metrics.roc_curve(y, p, sample_weight=w, drop_intermediate=False)
    assert np.array(m.roc_curve(drop_intermediate=False)) == close(np.array(full))
    assert m.ks() == close(np.abs(tpr - fpr).max())
    curve = metrics.precision_recall_curve(y, p, sample_weight=w)
    for ours, theirs in zip(m.precision_recall_curve(), curve, strict=True):
        assert ours == close(theirs)
    shares = [0.001, 0.25, 0.5, 0.9, 1]
    method = "linear" if w is None else "inverted_cdf"
    assert m.quantile(shares) == close(np.quantile(p, shares, weights=w, method=method))
    if w is None:
        assert np.array(m.roc_curve()) == close(np.array(metrics.roc_curve(y, p)))
        assert m.ks() == close(stats.ks_2samp(p[y == 1], p[y == 0]).statistic)


def test_gain_and_lift(case):
    m, y, p, w = case
    w = np.ones(len(y)) if w is None else w
    top = p >= np.sort(p)[-300]
    share, gain = w[top].sum() / w.sum(), (w * y)[top].sum() / (w * y).sum()
    assert (m.gain(share), m.lift(share)) == close((gain, gain / share))
    flagged, lifts, _ = m.lift_curve()
    assert lifts[np.abs(flagged - share).argmin()] == close(gain / share)


def test_chosen_thresholds_are_the_best_by_brute_force(case):
    m, y, p, w = case
    w = np.ones(len(y)) if w is None else w
    flagged = p >= np.unique(p[w > 0])[:, None]
    tp, fp, positives = flagged @ (w * y), flagged @ (w * (1 - y)), w @ y
    recall, fpr = tp / positives, fp / (w.sum() - positives)
    assert m.with_threshold(m.best_threshold()).f1() == close(max(2 * tp / (tp + fp + positives)))
    cheapest = m.with_threshold(m.best_threshold(fp_cost=1, fn_cost=5)).confusion_matrix()
    assert cheapest[0, 1] + 5 * cheapest[1, 0] == close(min(fp + 5 * (positives - tp)))
    precision = max((tp / (tp + fp))[recall >= 0.8])
    assert m.precision_at_recall(0.8) == close(precision)
    assert m.with_threshold(m.threshold_at_recall(0.8)).precision() == close(precision)
    assert m.recall_at_fpr(0.1) == close(max(recall[fpr <= 0.1]))
    assert m.with_threshold(m.threshold_at_fpr(0.1)).recall() == close(m.recall_at_fpr(0.1))


@pytest.mark.parametrize("spread", [1e-3, 2, 30, 1000])
def test_logits(spread):
    rng = np.random.default_rng(0)
    z, w = rng.normal(0, spread, 2000), rng.random(2000)
    y = rng.random(2000) < special.expit(z / spread)
    m = sm.BinaryMetrics(score_type="logit")
    m.update_many(y, z, w)
    assert m.log_loss() == close(np.average(np.logaddexp(0, np.where(y, -z, z)), weights=w))
    assert m.brier_score() == close(metrics.brier_score_loss(y, special.expit(z), sample_weight=w))
    assert m.roc_auc() == close(metrics.roc_auc_score(y, z, sample_weight=w))
    assert m.recall() == close(metrics.recall_score(y, z >= 0, sample_weight=w))


@pytest.mark.parametrize("score", [1e-300, 1e-17, 1e-9, 0.3, 0.5, 0.71, 1 - 1e-9, 1.0])
@pytest.mark.parametrize("weight", [1.0, 2.0])
def test_the_loss_of_one_event_keeps_its_digits(score, weight):
    for label in (0, 1):
        m = sm.BinaryMetrics()
        m.update(label, score, weight)
        expected = metrics.log_loss([label], [score], labels=[0, 1])
        assert m.log_loss() == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.parametrize("score_type", ["probability", "logit"])
def test_downsampling_is_corrected(score_type):
    rng = np.random.default_rng(1)
    p = rng.beta(1, 50, 5000)
    y = rng.random(5000) < p
    inflated = p / (p + 0.1 * (1 - p))  # the rate among events that a 10% sample of negatives keeps
    assert sm.correct_downsampling(inflated, 0.1) == close(p)
    m = sm.BinaryMetrics(score_type=score_type, negative_sampling_rate=0.1)
    m.update_many(y, special.logit(inflated) if score_type == "logit" else inflated)
    assert (m.log_loss(), m.predicted_rate()) == close((metrics.log_loss(y, p), p.mean()))


@pytest.mark.parametrize(
    ("file", "label", "score", "published"),
    [
        ("nannyml_employment", "employed", "predicted_probability", {"log_loss": 0.3814284742}),
        ("fivethirtyeight_nba_games", "prob1_outcome", "prob1", {"roc_auc": 0.7113027089}),
        ("churn_predictions", "y_true", "proba", {"roc_auc": 0.8363522633}),
        (
            "yardstick_two_class",
            "truth",
            "Class1",
            {
                "roc_auc": 0.9393138574,
                "log_loss": 0.3283096499,
                "average_precision": 0.9465570240,
                "mcc": 0.6768475603,
                "kappa": 0.6748763727,
            },
        ),
    ],
)
def test_public_files(public_data, file, label, score, published):
    frame = pd.read_csv(public_data / f"{file}.csv")
    m = sm.BinaryMetrics(pos_label="Class1" if label == "truth" else None)
    m.update_many(frame[label], frame[score])
    assert m.figures(published) == pytest.approx(published, abs=1e-10)
    exact = metrics.roc_auc_score(frame[label].isin([1, "Class1"]), frame[score])
    assert m.roc_auc() == pytest.approx(exact, abs=1e-6)
