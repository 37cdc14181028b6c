"""The histogram's accuracy, its bounds, its size, and its agreement with its definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

import streammetrics as sm
from benchmarks.shapes import SHAPES


def exact_auc(y, scores):
    positives = y.sum()
    return (rankdata(scores)[y].sum() - positives * (positives + 1) / 2) / positives / (~y).sum()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_auc_is_close_on_every_shape_of_scores(shape):
    y, scores = shape.draw(np.random.default_rng(0), 1_000_000)
    m = sm.BinaryMetrics(score_type=shape.score_type)
    m.update_many(y, scores)
    exact, (low, high) = exact_auc(y, scores), m.roc_auc_bounds()
    assert m.roc_auc() == pytest.approx(exact, abs=shape.tolerance)
    assert low <= exact <= high


def test_the_auc_is_exact_up_to_max_bins_distinct_scores():
    rng = np.random.default_rng(0)
    scores = np.tile(0.25 + np.arange(16384) * np.spacing(0.25), 5)
    y = rng.random(len(scores)) < np.linspace(0, 1, len(scores))
    m = sm.BinaryMetrics()
    m.update_many(y, scores)
    assert m.roc_auc_bounds() == (m.roc_auc(),) * 2
    assert m.roc_auc() == pytest.approx(exact_auc(y, scores), rel=1e-13)


@given(
    events=st.lists(st.tuples(st.booleans(), st.floats(allow_nan=False, allow_infinity=False))),
    max_bins=st.integers(2, 12),
)
def test_bins_of_any_real_scores_follow_the_definition(events, max_bins):
    y, scores = map(np.array, zip((False, 0.0), (True, 1.0), *events, strict=True))
    m = sm.BinaryMetrics(score_type="rank", max_bins=max_bins)
    m.update_many(y, scores)
    bits = (scores + 0.0).view(np.int64)
    keys = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    shift = next(shift for shift in range(64) if len(set(keys >> shift)) <= max_bins)
    members = [keys >> shift == bin for bin in sorted(set(keys >> shift))]
    bins = m.bins()
    assert bins.low.tolist() == [scores[held].min() for held in members]
    assert bins.high.tolist() == [scores[held].max() for held in members]
    assert bins.positives.tolist() == [y[held].sum() for held in members]
    low, high = m.roc_auc_bounds()
    assert low - 1e-15 <= exact_auc(y, scores) <= high + 1e-15
    assert low <= m.roc_auc() <= high


@pytest.mark.parametrize("order", [np.asarray, np.sort, np.float32])
@pytest.mark.parametrize("name", ["clicks, 1%", "logits", "a crowd with a thin, wide tail"])
def test_long_batches_on_several_threads_equal_short_ones(name, order, monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_THREADS", "3")
    y, scores = SHAPES[name].draw(np.random.default_rng(1), 1_600_000)
    scores = order(scores)
    long, short = (sm.BinaryMetrics(score_type=SHAPES[name].score_type) for _ in range(2))
    long.update_many(y, scores)
    for start in range(0, len(y), 50_000):
        short.update_many(y[start : start + 50_000], scores[start : start + 50_000])
    assert np.array_equal(long.bins(), short.bins())
    assert long.log_loss() == pytest.approx(short.log_loss(), rel=1e-13)


def test_weightless_events_do_not_coarsen_a_long_read_only_batch():
    y, scores = SHAPES["balanced"].draw(np.random.default_rng(3), 600_000)
    weights = np.where(np.arange(len(y)) % 100, 0.0, 2.0)
    scores.flags.writeable = weights.flags.writeable = False
    m = sm.BinaryMetrics()
    m.update_many(y, scores, weights)
    assert m.bins().low.tolist() == sorted(scores[::100])


@pytest.mark.parametrize("events_per_score", [4, 10**3, 10**5])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_full_state_keeps_to_its_size(events_per_score, weighted):
    rng = np.random.default_rng(0)
    scores = 2 ** rng.uniform(-18, -2, 400_000)  # 16 binades: every one of the bins is occupied
    m = sm.BinaryMetrics()
    if weighted:
        m.update_many(rng.random(400_000) < 0.5, scores, rng.random(400_000) * events_per_score)
    else:
        m.update_counts(
            *np.full((2, 400_000), [[events_per_score // 2], [events_per_score]]), scores
        )
    assert len(m.bins().low) == 16384
    assert m.nbytes < 3_000_000
    assert len(m.to_bytes()) < (1_000_000 if weighted else 500_000)


@pytest.mark.parametrize("label_type", [np.int64, bool])
def test_a_fault_at_the_end_of_a_long_batch_changes_nothing(label_type):
    y, scores = SHAPES["balanced"].draw(np.random.default_rng(2), 1_200_000)
    y, scores[-1] = y.astype(label_type), np.nan
    strict, lenient = sm.BinaryMetrics(), sm.BinaryMetrics(missing="skip")
    with pytest.raises(sm.InputError, match=r"y_score\[1199999\]"):
        strict.update_many(y, scores)
    assert strict.to_bytes() == sm.BinaryMetrics().to_bytes()
    lenient.update_many(y, scores)
    strict.update_many(y[:-1], scores[:-1])
    assert (lenient.skipped, lenient.count) == (1, 1_199_999)
    assert np.array_equal(lenient.bins(), strict.bins())


@pytest.mark.parametrize("size", [1, 24, 25, 700, 12_000])
def test_scores_of_every_size_and_spacing_are_sorted_and_saved_whole(size):
    rng = np.random.default_rng(size)
    spread = rng.normal(size=size) * 10.0 ** rng.integers(-300, 300, size)
    crowded = 1.0 + rng.integers(1 << rng.integers(1, 50, size)) * 2.0**-52
    scores = np.where(rng.random(size) < 0.5, spread, crowded)
    m = sm.BinaryMetrics(score_type="rank")
    for some in np.array_split(scores, 2):
        m.update_many(some > 1.0, some)
        m.bins()
    assert sm.from_bytes(m.to_bytes()).bins().low.tolist() == np.unique(scores).tolist()
