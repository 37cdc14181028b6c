"""Models that trained on a share of the negatives, and events weighted by their amounts."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import streammetrics as sm


def inflated(p, rate):
    return p / (p + (1 - p) * rate)


def feed(size=40_000):
    """Labels, their true probabilities, and a worse model's, which run low."""
    random = np.random.default_rng(0)
    p = 1 / (1 + np.exp(-random.normal(-4, 1, size).round(1)))
    return random.random(size) < p, p, p * random.choice([0.3, 1.2], size)


@pytest.mark.parametrize("rates", [0.1, (0.1, 0.5), [1, 0.2]])
@pytest.mark.parametrize("score_type", ["probability", "logit"])
def test_a_comparison_corrects_each_model(rates, score_type):
    y, good, bad = feed()
    scale = (lambda p: np.log(p / (1 - p))) if score_type == "logit" else (lambda p: p)
    a, b = map(scale, map(inflated, (good, bad), np.broadcast_to(rates, 2)))
    c = sm.Comparison(score_type=score_type, negative_sampling_rate=rates)
    c.update_many(y[1:], a[1:], b[1:])
    one = c.empty()
    one.update(y[0], a[0], b[0])
    c = sm.from_bytes(c.to_bytes()).merge(one)
    plain = sm.Comparison()
    plain.update_many(y, good, bad)
    assert c.log_loss_difference().value == pytest.approx(log_loss(y, good) - log_loss(y, bad))
    auc = c.roc_auc_difference()
    assert auc.value == pytest.approx(roc_auc_score(y, good) - roc_auc_score(y, bad))
    assert auc.interval == pytest.approx(plain.roc_auc_difference().interval)
    assert str(c.verdict()).startswith("A is better than B")


def test_rates_are_checked_and_must_agree_to_merge():
    for rates in (0, (0.1, 2), (0.1, 0.2, 0.3)):
        with pytest.raises(sm.StreamMetricsError, match="negative_sampling_rate"):
            sm.Comparison(negative_sampling_rate=rates)
    with pytest.raises(sm.MergeError):
        sm.Comparison().merge(sm.Comparison(negative_sampling_rate=(1, 0.1)))
    assert sm.Comparison().merge(sm.Comparison(negative_sampling_rate=(1, 1))).count == 0


def test_gross_miscalibration_comes_first_in_the_verdict():
    y, good, bad = feed()
    c = sm.Comparison()
    c.update_many(y, inflated(good, 0.1), inflated(bad, 0.1))
    verdict = c.report(("new", "old")).details["verdict"]
    assert verdict.startswith("new is grossly miscalibrated")
    assert "negative_sampling_rate" in verdict
    assert "is better than" not in verdict


@pytest.mark.parametrize("fee", [1, 5, 40])
def test_a_flat_fee_against_a_lost_amount(fee):
    random = np.random.default_rng(fee)
    score, amount = random.beta(1, 8, 2000).round(3), random.lognormal(3, 1, 2000)
    fraud = random.random(2000) < score
    m = sm.BinaryMetrics()
    m.update_many(fraud, score, np.where(fraud, amount, 1))

    def cost(threshold):
        blocked = score >= threshold
        return fee * (blocked & ~fraud).sum() + amount[~blocked & fraud].sum()

    least = min(map(cost, [*np.unique(score), np.inf]))
    assert cost(m.best_threshold(fp_cost=fee, fn_cost=1)) == pytest.approx(least)


def test_a_holdout_that_was_itself_sampled_gets_a_note_whose_advice_works():
    y, p, _ = feed()
    kept = y | (np.arange(len(y)) % 10 == 0)
    y, scores = y[kept], inflated(p[kept], 0.1)

    def report(rate, weights=None):
        m = sm.BinaryMetrics(negative_sampling_rate=rate)
        m.update_many(y, scores, weights)
        return m.report()

    assert "down-sampled like the training data" in report(0.1).notes[0]
    assert "a weight of 10." in report(0.1).notes[0]
    for mended in (report(1), report(0.1, np.where(y, 1, 10))):
        assert mended.figures["calibration_ratio"] == pytest.approx(1, abs=0.1)
        assert "down-sampled" not in " ".join(mended.notes)
