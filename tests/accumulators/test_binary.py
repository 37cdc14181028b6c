"""Textbook values, awkward inputs, refusals, reverts and threads."""

import math
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streammetrics as sm
from streammetrics.io.generated import click_feed
from tests.same import assert_same

Y, P = [0, 0, 1, 1], [0.125, 0.5, 0.25, 0.75]


def fed(y=Y, p=P, w=None, **settings):
    m = sm.BinaryMetrics(**settings)
    m.update_many(y, p, w)
    return m


def with_counts(tn, fp, fn, tp):
    m = sm.BinaryMetrics()
    m.update_counts([fn, tp], [tn + fn, fp + tp], [0.0, 1.0])
    return m


def test_textbook_roc():
    m = fed([1, 1, 2, 2], [0.1, 0.4, 0.35, 0.8], pos_label=2)
    assert [column.tolist() for column in m.roc_curve()] == [
        [0, 0, 0.5, 0.5, 1],
        [0, 0.5, 0.5, 1, 1],
        [math.inf, 0.8, 0.4, 0.35, 0.1],
    ]
    assert m.roc_auc() == 0.75


def test_textbook_counts():
    m = with_counts(44, 3, 10, 45)
    assert m.confusion_matrix().tolist() == [[44, 3], [10, 45]]
    assert (m.accuracy(), m.recall()) == (0.8725490196078431, 45 / 55)
    m = with_counts(395, 54, 59, 390)
    assert (m.accuracy(), m.precision(), m.recall(), m.roc_auc()) == pytest.approx(
        (0.8741648106904232, 0.8783783783783784, 0.8685968819599109, 0.8741648106904232), rel=1e-15
    )
    m = with_counts(99, 0, 1, 0)
    assert (m.accuracy(), m.error_rate(), m.recall()) == (0.99, 0.01, 0)
    assert math.isnan(m.precision())
    assert with_counts(50_000, 5_000, 5_000, 50_000).mcc() == pytest.approx(9 / 11)


def test_scores_at_the_extremes():
    assert fed(Y, [0.001, 0.002, 0.003, 0.004]).roc_auc() == 1
    assert fed([0, 1], [98, 99], score_type="logit").roc_auc() == 1
    assert fed(Y, [-1.7e308, -5e-324, 0.0, 1.7e308], score_type="rank").roc_auc() == 1
    assert fed([0, 1], [-0.0, 0.0], score_type="rank").roc_auc() == 0.5
    for dtype in (np.float32, np.float64):
        m = fed([1, 1, 0], np.array([0, -0.0, 1], dtype))
        assert m.log_loss() == pytest.approx(-math.log(np.finfo(float).eps))
        assert len(m.bins().low) == 2


def test_one_class_and_one_score():
    m = fed([1, 1], [0.9, 0.9])
    assert m.log_loss() == pytest.approx(0.10536, abs=1e-5)
    assert math.isnan(m.roc_auc())
    assert m.confusion_matrix().tolist() == [[0, 0], [0, 2]]
    m = fed([1] + [0] * 99, [0.3] * 100)
    assert (m.roc_auc(), m.average_precision()) == (0.5, 0.01)


def test_shards_merge_rather_than_average():
    assert (fed([0, 1], [0.1, 0.2]) + fed([0, 1], [0.8, 0.9])).roc_auc() == 0.75


def test_float32_weights_count_past_their_own_precision():
    n = 2**24 + 1
    y, p = np.arange(n, dtype=np.uint8) & 1, np.full(n, 0.75, np.float32)
    m = fed(y, p, np.ones(n, np.float32))
    assert m.count == m.total_weight == 16_777_217
    assert m.figures() == pytest.approx(fed(y, p).figures(), rel=1e-12, nan_ok=True)


def test_sums_do_not_drift_over_a_billion_events():
    shard, total = fed(*click_feed(10_000), max_bins=16), sm.BinaryMetrics(max_bins=16)
    for _ in range(100_000):
        total.merge(shard)
    assert total.count == 10**9
    assert total.log_loss() == pytest.approx(shard.log_loss(), rel=1e-15)


class Tensor:
    """What `update_many` uses of a PyTorch tensor that records gradients."""

    dtype = "torch.float32"

    def __init__(self, values, attached=True):
        self.values, self.attached = values, attached

    def detach(self):
        return Tensor(self.values, attached=False)

    def cpu(self):
        return self

    def numpy(self):
        assert not self.attached
        return np.array(self.values, np.float32)


@pytest.mark.parametrize(
    "holder",
    [
        tuple,
        iter,
        pd.Series,
        pl.Series,
        pa.array,
        Tensor,
        lambda values: pd.Series(values, index=[9, 8, 7, 6]).convert_dtypes(),
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pd.DataFrame({"column": values}),
        lambda values: pa.chunked_array([values[:1], values[1:]]),
        lambda values: pa.array([values[0], *values])[1:],
        lambda values: np.array(values, np.float16),
        lambda values: np.array(values, ">f8"),
        lambda values: np.array(values, object),
        lambda values: np.repeat(values, 2)[::2],
    ],
)
def test_any_container_gives_the_same_state(holder):
    assert fed(holder(Y), holder(P)).to_bytes() == fed().to_bytes()


@pytest.mark.parametrize("kind", [float, np.float32, np.float64, np.array, pa.scalar])
def test_any_scalar_gives_the_same_state(kind):
    m = sm.BinaryMetrics()
    for label, score in zip(Y, P, strict=True):
        m.update(kind(label), kind(score), kind(1))
    assert_same(m, fed())


@pytest.mark.parametrize("holder", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("no", "yes", "pos_label"),
    [
        (False, True, None),
        (-1, 1, None),
        (1, 0, 0),
        ("ham", "spam", "spam"),
        (2**60, 2**60 + 1, 2**60 + 1),
    ],
)
def test_spellings_of_labels(holder, no, yes, pos_label):
    assert fed(holder([no, no, yes, yes]), pos_label=pos_label).figures() == fed().figures()


def test_no_reference_to_the_callers_arrays_is_kept():
    y, p, one = np.array(Y), np.array(P), np.array(0.5)
    m = fed(y, p)
    m.update(1, one)
    y[:], p[:], one[()] = 0, 0, 0
    assert_same(m, fed([*Y, 1], [*P, 0.5]))


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ((1, 1.2, 1), r"y_score(\[\d+\])? is 1.2, outside 0 to 1.*score_type"),
        ((1, math.inf, 1), "not finite"),
        ((1, math.nan, 1), r'y_score.*missing.*missing to "skip"'),
        ((None, 0.5, 1), "y_true.*missing"),
        ((1, "0.5", 1), "not a number"),
        ((2, 0.5, 1), "is 2, a third label"),
        ((-1, 0.5, 1), "is -1, a third label"),
        (("1", 0.5, 1), "is '1', a third label"),
        ((1, 0.5, -2), "sample_weight.* is -2"),
        ((1, 0.5, math.nan), "sample_weight.* is nan"),
    ],
)
def test_a_bad_event_is_named_and_changes_nothing(event, message):
    m = fed()
    before = m.to_bytes()
    with pytest.raises(sm.InputError, match=message):
        m.update(*event)
    with pytest.raises(sm.InputError, match=message) as refusal:
        m.update_many(
            *([good] * 2000 + [bad] for good, bad in zip((0, 0.5, 1), event, strict=True))
        )
    assert refusal.value.position == 2000
    assert m.to_bytes() == before


def test_a_refused_batch_does_not_fix_the_negative_label():
    m = sm.BinaryMetrics(pos_label="spam")
    with pytest.raises(sm.InputError):
        m.update_many(["hma", "spam"], [0.1, 7])
    m.update_many(["ham", "spam"], [0.1, 0.7])
    assert m.accuracy() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fed(["gave", "did not give"], [0.1, 0.2]), "positive label with pos_label"),
        (lambda: fed([0, 1], [0.5]), "y_true has 2, y_score has 1"),
        (lambda: fed([0, 1], np.eye(2)), r"y_score\[:, 1\]"),
        (lambda: fed(1, 0.5), "call update"),
        (lambda: fed().update([1], [0.5]), "not a number"),
        (lambda: fed(score_type="rank").f1(), "with_threshold"),
        (lambda: fed(score_type="rank").log_loss(), "no loss"),
        (lambda: fed(score_type="odds"), "score_type is 'odds'"),
        (lambda: fed(threshold=50), "threshold is 50"),
        (lambda: fed(max_bins=1), "max_bins is 1"),
        (lambda: fed().update_counts(3, 2, 0.5), "more than its 2 trials"),
        (lambda: fed().update_counts(0.5, 2, 0.5), "not a count"),
        (lambda: fed() + fed(threshold=0.3), "differ in threshold: 0.5 and 0.3"),
        (lambda: fed() + fed([-1], [0.5]), "negative labels, 0 and -1"),
        (lambda: fed().merge(sm.ScoreHistogram()), "cannot merge with a ScoreHistogram"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        call()


@pytest.mark.parametrize("holder", [list, pd.Series, pl.Series, pa.array, pd.array])
@pytest.mark.parametrize(("no", "yes"), [(0, 1), (False, True), ("no", "yes")])
def test_missing_values_are_skipped_and_counted_on_request(holder, no, yes):
    y, p = holder([None, no, no, yes, yes, yes]), holder([0.5, *P, None])
    m = fed(y, p, missing="skip", pos_label=yes)
    m.update(None, 0.5)
    assert (m.count, m.skipped, (m + m).skipped) == (4, 3, 6)
    assert m.figures() == fed().figures()


def test_a_zero_weight_occupies_no_bin():
    m = fed(w=[1, 0, 1, 1])
    assert (m.count, m.total_weight, m.bins().low.tolist()) == (4, 3, [0.125, 0.25, 0.75])


def test_counts_are_the_same_as_that_many_events():
    rng = np.random.default_rng(0)
    trials, p = rng.integers(0, 30, 500), rng.random(500)
    clicks = rng.binomial(trials, p)
    m = sm.BinaryMetrics(max_bins=64)
    m.update_counts(clicks, trials, p)
    y = np.concatenate([np.arange(n) < k for k, n in zip(clicks, trials, strict=True)])
    assert_same(m, fed(y, np.repeat(p, trials), max_bins=64))


def test_unlike_max_bins_merge_to_the_smaller():
    y, p = click_feed(4000, rate=0.2)
    fine, coarse = fed(y[:3000], p[:3000]), fed(y[3000:], p[3000:], max_bins=50)
    assert_same(fine + coarse, fed(y, p, max_bins=50))
    assert_same(coarse + fine, fed(y, p, max_bins=50))


def test_a_threshold_inside_a_bin_says_where_it_moved():
    y, p = click_feed(5000, rate=0.3)
    m = fed(y, p, max_bins=32).with_threshold(0.3)
    assert m.threshold_is_approximate
    assert m.threshold == 0.3 != m.threshold_used == pytest.approx(0.3, abs=0.05)
    exact = fed(y, p, threshold=m.threshold_used)
    assert np.array_equal(m.confusion_matrix(), exact.confusion_matrix())
    carried = sm.from_bytes((m.empty() + m).to_bytes())
    assert f"those of {m.threshold_used!r}" in " ".join(carried.report().notes)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_window_kept_by_reverts_stays_exact(weighted):
    y, p = (column.tolist() for column in click_feed(20_000, rate=0.3))
    w = (
        np.random.default_rng(0).exponential(size=20_000) if weighted else np.ones(20_000)
    ).tolist()
    m = sm.BinaryMetrics(max_bins=128)
    for at in range(len(y)):
        m.update(y[at], p[at], w[at])
        if at >= 100:
            m.revert(y[at - 100], p[at - 100], w[at - 100])
    assert_same(m, fed(y[-100:], p[-100:], w[-100:], max_bins=128), exact=not weighted)
    assert m.nbytes < 20_000


def test_bounds_hold_after_reverts_from_coarse_bins():
    y, p = click_feed(3000, rate=0.3)
    m = fed(y, p, max_bins=32)
    for label, score in zip(y[:2500], p[:2500], strict=True):
        m.revert(label, score)
    low, high = m.roc_auc_bounds()
    assert low <= fed(y[2500:], p[2500:]).roc_auc() <= high


@pytest.mark.parametrize("event", [(1, 0.3), (1, 0.125), (0, 0.125, 2.0)])
def test_an_event_that_was_never_counted_cannot_be_reverted(event):
    m = fed()
    with pytest.raises(sm.InputError, match="not one that was counted"):
        m.revert(*event)
    assert_same(m, fed())


def test_scaling_is_the_same_as_smaller_weights():
    m = fed()
    m.scale(0.25)
    assert_same(m, fed(w=[0.25] * 4))


def test_threads_lose_nothing_and_readers_see_whole_batches():
    m, sizes = sm.BinaryMetrics(max_bins=64), []
    y, p = click_feed(20_000, rate=0.3)
    batched = m.empty()

    def write():
        for label, score in zip(y.tolist(), p.tolist(), strict=True):
            m.update(label, score)
        for start in range(0, len(y), 100):
            batched.update_many(y[start : start + 100], p[start : start + 100])

    writers = [threading.Thread(target=write) for _ in range(3)]
    for writer in writers:
        writer.start()
    while not sizes or any(writer.is_alive() for writer in writers):
        snapshot = m.copy()
        assert snapshot.bins().mass.sum() == snapshot.count
        sizes.append(batched.bins().mass.sum())
    assert not np.any(np.array(sizes) % 100)
    assert_same(m, fed(np.tile(y, 3), np.tile(p, 3), max_bins=64))
    assert_same(batched, m)


def test_notes_warn_of_what_would_mislead():
    def notes(*events, **settings):
        return " ".join(fed(*events, **settings).report().notes)

    clicks = notes(Y, [0.011, 0.012, 0.01371, 0.02])
    assert "No score reaches the threshold of 0.5" in clicks
    assert "F1 is best, 1.0000, at 0.0137." in clicks
    assert "Every score is 0 or 1" in notes(Y, [0, 1, 1, 1])
    assert "only known to lie in" in notes(*click_feed(2000, rate=0.3), max_bins=8)
    assert "no positive events" in notes([0, 0], [0.1, 0.9])


def test_a_small_state_is_small():
    def ten_events():
        m = sm.BinaryMetrics()
        for at in range(10):
            m.update(at % 2, at / 10)
            m.roc_auc()
        return m

    ten_events()
    tracemalloc.start()
    states = [ten_events() for _ in range(20)]
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used / len(states) < 4000


def test_histogram_ranks_the_labelled_and_describes_all():
    h = sm.ScoreHistogram()
    h.update_many(Y, P)
    h.update_many(y_score=[0.9, 0.95, 0.99])
    h.update(y_score=0.7)
    h.revert(y_score=0.7)
    h = sm.from_bytes((h + h.empty()).to_bytes())
    assert (h.count, h.unlabelled, h.roc_auc()) == (7, 3, 0.75)
    assert h.quantile(0.6) == pytest.approx(np.quantile([*P, 0.9, 0.95, 0.99], 0.6))
