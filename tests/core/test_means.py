"""`Means`, against NumPy."""

import math

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.core.batch import Batch


def means_of(weights=None, parts=1, **values):
    """Counted in parts, each in a state of its own, and then added up."""
    total = sm.Means(*values)
    for rows in np.array_split(np.arange(len(next(iter(values.values())))), parts):
        part = sm.Means(*values)
        batch = Batch((rows,), None if weights is None else np.asarray(weights, float)[rows])
        part.add(batch, **{name: np.asarray(column)[rows] for name, column in values.items()})
        total.add_state(part)
    return total


def variance_of_mean(values, weights):
    shares = weights / weights.sum()
    return np.sum((shares * (values - shares @ values)) ** 2) / (1 - shares @ shares)


@pytest.mark.parametrize("parts", [1, 7, 600])
@pytest.mark.parametrize("offset", [0.0, 2.0**40])
def test_weighted_means_and_variances_at_any_offset(parts, offset):
    rng = np.random.default_rng(0)
    values = rng.integers(-4096, 4096, 500) / 1024  # the offset adds to these exactly
    weights = rng.lognormal(size=500) * (rng.random(500) > 0.1)
    means = means_of(weights, parts, x=values + offset)
    expected = np.average(values, weights=weights)
    assert means["x"] - offset == pytest.approx(expected, abs=1e-14 + 20 * math.ulp(offset))
    variance = variance_of_mean(values, weights)
    assert means.spread("x").variance == pytest.approx(variance, rel=1e-3 if offset else 1e-12)
    assert (means.count, means.total_weight) == (500, pytest.approx(weights.sum()))


def test_without_weights_the_variance_is_the_textbooks():
    values = np.random.default_rng(0).normal(size=60)
    assert means_of(x=values).spread("x").variance == pytest.approx(values.var(ddof=1) / 60)


@pytest.mark.parametrize("factor", [0.0, 0.25, 1e6])
def test_scaling_equals_other_weights(factor):
    early, late = np.random.default_rng(0).normal([[0], [5]], size=(2, 100))
    means = means_of(x=early)
    means.scale(factor)
    means.add_state(means_of(x=late))
    values, weights = np.concatenate((early, late)), np.repeat([factor, 1.0], 100)
    assert means["x"] == pytest.approx(np.average(values, weights=weights))
    assert means.spread("x").variance == pytest.approx(variance_of_mean(values, weights))


@pytest.mark.parametrize("weighted", [False, True])
def test_intervals_cover(weighted):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        weights = rng.exponential(size=400) if weighted else None
        low, high = means_of(weights, x=rng.exponential(size=400)).spread("x").interval(1.96)
        covered += low <= 1.0 <= high
    assert 925 <= covered <= 970


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1.7e308])
@pytest.mark.parametrize("parts", [1, 4])
def test_an_undefined_value_is_left_out_of_its_own_mean_and_named(bad, parts):
    means = means_of(None, parts, ratio=[bad, 1.0, 2.0, 6.0], gap=[7.0, 1.0, 2.0, 6.0])
    restored = sm.Means("ratio", "gap")
    restored.restore(means.dump())
    assert (restored["ratio"], restored["gap"], restored.total_weight) == pytest.approx((3, 4, 4))
    assert restored.spread("ratio").variance == pytest.approx(7 / 3)
    assert restored.caveats() == [
        "The mean of 'ratio' leaves out 1 of 4 events, for which it is NaN or infinite."
    ]


def test_a_variance_that_overflows_is_unknown_and_the_mean_stays_right():
    spread = means_of(None, 2, x=[4e200, 0.0, 0.0, 0.0]).spread("x")
    assert spread.value == pytest.approx(1e200) and math.isnan(spread.variance)


@pytest.mark.parametrize(
    "values", [{"x": [1.0]}, {"x": 1.0}, {"x": [1.0, 2.0], "y": [1.0, 2.0]}, {}]
)
def test_values_that_do_not_match_the_batch_are_refused(values):
    with pytest.raises(TypeError, match="one value for each event"):
        sm.Means("x").add(Batch((np.zeros(2),)), **values)
