"""The noise that alerts learn, against feeds whose noise is known."""

import numpy as np
import pytest

import streammetrics as sm

SCORES = np.linspace(0.1, 0.9, 20)


def learn(luck, kept, skills):
    """Each class's count at each score has AR(1) luck, with `luck` times its Poisson variance."""
    random, alerts = np.random.default_rng(0), sm.Alerts("roc_auc falls 0.4")
    drift = random.normal(size=(2, len(SCORES)))
    for hour, skill in enumerate(skills):
        drift = kept * drift + np.sqrt(1 - kept**2) * random.normal(size=drift.shape)
        means = 2000 * (0.5 + np.outer([skill, -skill], SCORES - 0.5))
        counts, state = random.poisson(means + np.sqrt(luck * means) * drift), sm.BinaryMetrics()
        state.update_counts(counts[0], counts.sum(axis=0), SCORES)
        assert not alerts.observe(3600 * hour, state)
    return alerts


@pytest.mark.parametrize(("luck", "kept"), [(0.0, 0.0), (9.0, 0.0), (1.0, 0.8)])
def test_the_overdispersion_of_a_comparison_is_that_of_the_feed(luck, kept):
    alerts = learn(luck, kept, np.ones(200))
    for windows, before in [(1, 1), (1, 40), (3, 40), (8, 8)]:
        weights = np.r_[np.full(before, -1 / before), np.full(windows, 1 / windows)]
        lags = abs(np.subtract.outer(*[np.arange(len(weights))] * 2))
        expected = 1 + luck * weights @ kept**lags @ weights / (weights @ weights)
        found = alerts.estimate_overdispersion("roc_auc", windows, before)
        assert found == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("skills", [np.linspace(1.0, 0.8, 100), np.repeat([1.0, 0.5], [4, 8])])
def test_neither_a_slide_nor_a_step_that_does_not_fire_passes_for_noise(skills):
    assert learn(0.0, 0.0, skills).estimate_overdispersion("roc_auc", 1, 40) < 1.6
