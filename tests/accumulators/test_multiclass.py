from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics

import streammetrics as sm
from tests.same import assert_same


def events(n=300, classes=4, votes=None, seed=0):
    """With few `votes`, scores tie and are often 0, as those of nearest neighbours are."""
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet(np.full(classes, 0.5), n)
    actual = (scores.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    if votes:
        scores = rng.multinomial(votes, scores) / votes
    return actual, scores, rng.exponential(size=n)


def counted(*columns, y_pred=None, **settings):
    m = sm.MulticlassMetrics(**settings)
    m.update_many(*columns, y_pred=y_pred)
    return m


@pytest.mark.parametrize("votes", [None, 4])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_figure_is_scikit_learns(votes, weighted):
    y, p, weights = events(votes=votes)
    w = {"sample_weight": weights if weighted else None}
    m = counted(y, p, *w.values())
    assert m.confusion_matrix() == pytest.approx(metrics.confusion_matrix(y, p.argmax(1), **w))
    assert m.log_loss() == pytest.approx(metrics.log_loss(y, p, **w), rel=1e-12)
    assert m.brier_score() == pytest.approx(metrics.brier_score_loss(y, p, **w), rel=1e-12)
    for k in (1, 2, 3):
        assert m.top_k_accuracy(k) == pytest.approx(metrics.top_k_accuracy_score(y, p, k=k, **w))
    for average in ("macro", "weighted", "micro", None):
        wanted = metrics.roc_auc_score(y, p, multi_class="ovr", average=average, **w)
        assert m.roc_auc(average) == pytest.approx(wanted, rel=1e-12)
        wanted = metrics.average_precision_score(y, p, average=average, **w)
        assert m.average_precision(average) == pytest.approx(wanted, rel=1e-12)
    curve = metrics.roc_curve(y == 2, p[:, 2], drop_intermediate=False, **w)
    assert np.array(m.roc_curve(2, drop_intermediate=False)) == pytest.approx(np.array(curve))


def test_two_classes_have_the_binary_brier_score():
    y, p, _ = events(classes=2)
    assert counted(y, p).brier_score() == pytest.approx(metrics.brier_score_loss(y, p[:, 1]))


def test_the_log_loss_interval_rests_on_the_spread_of_the_losses():
    y, p, _ = events(5000)
    losses = -np.log(p[np.arange(len(y)), y])
    variance = counted(y, p).spreads()["log_loss"].variance
    assert variance == pytest.approx(losses.var() / len(y), rel=0.01)


def test_top_label_calibration():
    y, p, _ = events()
    top, right = p.max(axis=1), p.argmax(axis=1) == y
    gaps = np.bincount((top * 10).astype(int), right - top)
    error = counted(y, p).expected_calibration_error(strategy="uniform")
    assert error == pytest.approx(np.abs(gaps).sum() / len(y))


@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_one_against_one(average):
    y, p, _ = events(votes=10)
    wanted = metrics.roc_auc_score(y, p, multi_class="ovo", average=average)
    assert counted(y, p, one_vs_one=True).one_vs_one_auc(average) == pytest.approx(wanted)
    with pytest.raises(sm.StreamMetricsError, match="one_vs_one=True"):
        counted(y, p).one_vs_one_auc()


def test_bounds_hold_the_exact_auc():
    y, p, _ = events(3000)
    m = counted(y, p, max_bins=32)
    for average in ("macro", "weighted", "micro"):
        low, high = m.roc_auc_bounds(average)
        assert low < metrics.roc_auc_score(y, p, multi_class="ovr", average=average) < high


def test_a_late_class_had_probability_zero():
    y, p, _ = events(classes=6, votes=3)
    m = sm.MulticlassMetrics(one_vs_one=True)
    for label, row in zip(y, p.tolist(), strict=True):
        m.update(label, {c: score for c, score in enumerate(row) if score})
    assert_same(m, counted(y, p, one_vs_one=True))


def test_columns_are_in_the_order_of_labels():
    m = counted(["dog", "cat"], [[1, 0], [0, 1]], labels=["dog", "cat"])
    assert m.log_loss() == pytest.approx(0, abs=1e-12)


def test_an_absent_class_is_named_and_left_out_of_the_auc():
    m = counted(["a", "b"], np.eye(3)[:2], labels=["a", "b", "c"])
    assert (m.roc_auc(), m.average_precision(), m.absent_classes()) == (1, 1, ["c"])
    assert "No event belongs to c" in m.report().notes[0]
    assert counted([0, 1], np.eye(3)[:2]).f1() == 1  # it is neither declared, actual nor predicted


@pytest.mark.parametrize(
    "hold",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda p: p.astype(np.float32),
        lambda p: pd.DataFrame(p, columns=list("zyxw")).iloc[:, ::-1],
        lambda p: pl.DataFrame(p, schema=["p0", "p1", "p2", "p3"]),
        lambda p: pa.table(dict(zip("zyxw", p.T, strict=True))),
        lambda p: pa.array(p.tolist()),
        lambda p: pl.Series(p),
        lambda p: pd.Series(list(p)),
        lambda p: dict(zip("wxyz", p.T[::-1], strict=True)),
        lambda p: [dict(zip("zyxw", row, strict=True)) for row in p],
    ],
)
def test_scores_in_any_container(hold):
    y, p, _ = events(50, votes=8)
    y, labels = np.array(list("zyxw"))[y], list("zyxw")
    assert counted(y, hold(p), labels=labels).to_bytes() == counted(y, p, labels=labels).to_bytes()


def test_logged_decisions_replace_the_top_class():
    y, p, _ = events()
    decisions = np.where(p.max(axis=1) < 0.6, -1, p.argmax(axis=1))  # -1 is "not sure"
    m, single = counted(y, p, y_pred=decisions), sm.MulticlassMetrics()
    for label, row, decision in zip(y, p, decisions, strict=True):
        single.update(label, row, y_pred=decision)
    assert_same(single, m)
    assert np.array_equal(m.confusion_matrix(), metrics.confusion_matrix(y, decisions))
    assert m.roc_auc() == pytest.approx(counted(y, p).roc_auc())


@pytest.mark.parametrize(
    ("label", "row", "message"),
    [
        (0, [0.5, 0.4, 0.0], "sums to 0.9"),
        (0, [0.512345, 0.5, 0.001], "sums to 1.01"),
        (0, [1.2, -0.2, 0.0], "outside 0 to 1"),
        (0, [np.inf, 0.0, 0.0], "outside 0 to 1"),
        (0, [np.nan, 0.5, 0.5], "missing"),
        (0, None, "missing"),
        (0, ["0.5", 0.5, 0.0], "not a number"),
        (None, [1.0, 0.0, 0.0], "missing"),
        (3, [1.0, 0.0, 0.0], "not one of the score columns"),
    ],
)
def test_a_bad_event_changes_nothing(label, row, message):
    m = counted(*events(20, 3)[:2])
    before = m.to_bytes()
    with pytest.raises(sm.InputError, match=rf"\[1\].*{message}"):
        m.update_many([0, label], [[1.0, 0.0, 0.0], row])
    with pytest.raises(sm.InputError, match=message):
        m.update(label, row)
    assert m.to_bytes() == before


def test_columns_that_are_not_the_classes_are_refused():
    with pytest.raises(sm.InputError, match=r"\('p0', 'p1'\).*as labels"):
        counted(["a"], pd.DataFrame({"p0": [1.0], "p1": [0.0]}))
    with pytest.raises(sm.StreamMetricsError, match="2 values an event, but there are 3 labels"):
        counted(["a"], [[1, 0]], labels=["a", "b", "c"])


def test_rounded_rows_are_accepted():
    y, p, _ = events(classes=10)
    assert counted(y, p.round(2)).count == len(y)


def test_missing_values_can_be_skipped():
    y, rows = ["a", None, "b", "c"], [{"a": 1.0}, {"a": 1.0}, None, {}]
    m, single = counted(y, rows, missing="skip"), sm.MulticlassMetrics(missing="skip")
    for event in zip(y, rows, strict=True):
        single.update(*event)
    assert (m.count, m.skipped, m.labels) == (1, 3, ["a"])
    assert_same(single, m)


def test_rows_of_a_checked_batch_go_to_any_state():
    y, p, w = events()
    other = ([9], [{9: 0.75, 2: 0.25}])
    part, rows = counted(*other), np.arange(0, 300, 7)
    part.add(sm.MulticlassMetrics().check(y, p, w).take(rows))
    assert_same(part, counted(y[rows], p[rows], w[rows]) + counted(*other), exact=False)


def test_buffered_events_and_short_batches_outlive_a_merge_that_brings_a_class():
    y, p, _ = events(60, classes=3)
    m, late = counted(y[:10], p[:10]), ([3], [{3: 0.75, 1: 0.25}])
    m.update_many(y[10:20], p[10:20])
    m.update(y[20], p[20])
    m.merge(counted(*late))
    m.update(y[21], p[21])
    m.update_many([3], [[0.0, 0.25, 0.0, 0.75]])
    m.update(3, [0.0, 0.25, 0.0, 0.75])
    rows = np.vstack((np.pad(p[:22], ((0, 0), (0, 1))), [[0.0, 0.25, 0.0, 0.75]] * 3))
    assert_same(m, counted([*y[:22], 3, 3, 3], rows))


@pytest.mark.parametrize("labels", [None, [0, 1]])
def test_the_caller_may_reuse_what_it_passed(labels):
    m = counted([0], [[1.0, 0.0]], labels=labels)
    row, scores, matrix = [0.75, 0.25], {0: 0.75, 1: 0.25}, np.array([[0.75, 0.25]])
    kept = m.as_row(0, scores)
    m.update(0, row)
    m.update(0, scores)
    m.update_many(np.array([0]), matrix)
    row[0] = scores[0] = matrix[0, 0] = 0.0
    m.update(*kept[:2])
    assert m.copy().log_loss() == pytest.approx(-4 * np.log(0.75) / 5)


def test_a_row_means_the_same_to_a_state_that_met_its_classes_in_another_order():
    one, other = (counted(["a"], [dict.fromkeys(order, 0.5)]) for order in ("ab", "ba"))
    label, scores, decision, weight = one.as_row("a", {"a": 0.25, "b": 0.75}, 2, y_pred="a")
    other.update_many([label], [scores], [weight], y_pred=[decision])
    assert (other.accuracy(), other.log_loss()) == (1, pytest.approx(5 * np.log(2) / 3))


def test_rows_of_a_frame_are_matched_by_name():
    frame = pd.DataFrame({"b": [0.25], "a": [0.75]})
    m = counted(["a"], [frame.iloc[0]], labels=["a", "b"])
    m.update("a", frame.iloc[0])
    m.update_many(["a"], [pd.Series({"p0": 0.75, "p1": 0.25})])
    assert m.log_loss() == pytest.approx(-np.log(0.75))


def test_admitted_labels_are_classes_and_go_with_a_copy():
    m = sm.MulticlassMetrics()
    m.admit_labels(["b", 1])
    assert m.copy().label_space == ["b", 1] and list(m.class_histograms()) == [1, "b"]
    assert m.as_row("b", {"b": 1.0}) is not None
    with pytest.raises(sm.InputError, match="also a class"):
        m.admit_labels(["c", "1"])
    assert m.label_space == ["b", 1]


def test_revert_is_all_or_nothing():
    y, p, _ = events(40, votes=16)
    m = counted(y, p, one_vs_one=True)
    for label, row in zip(y[:25], p[:25], strict=True):
        m.revert(label, row)
    nearly = p[-1] + [0, 0, 0, 1e-9] if y[-1] != 3 else p[-1] + [0, 0, 1e-9, 0]
    with pytest.raises(sm.InputError, match="not one that was counted"):
        m.revert(y[-1], nearly)
    assert_same(m, counted(y[25:], p[25:], one_vs_one=True), exact=False)


def test_scale_and_limit_bins():
    y, p, w = events()
    m = counted(y, p, w)
    m.scale(0.25)
    m.limit_bins(8)
    assert_same(m, counted(y, p, w / 4, max_bins=8), exact=False)


def test_a_thousand_classes_share_a_budget_of_bins():
    y, p, _ = events(2500, 1000)
    m = counted(y, p)
    assert m.one_vs_rest(0).max_bins == 1024
    assert m.nbytes < 110e6
    assert m.log_loss() == pytest.approx(metrics.log_loss(y, p, labels=range(1000)))
    low, high = m.one_vs_rest(y[0]).roc_auc_bounds()
    assert low <= metrics.roc_auc_score(y == y[0], p[:, y[0]]) <= high


def test_yardstick_published_values(public_data):
    frame, labels = pd.read_csv(public_data / "yardstick_hpc_cv.csv"), ["VF", "F", "M", "L"]
    m = counted(frame["obs"], frame[labels], y_pred=frame["pred"], one_vs_one=True)
    got = m.figures(["accuracy", "log_loss", "f1", "roc_auc", "one_vs_one_auc"])
    published = [0.7086818575, 0.8021367509, 0.5704512091, 0.8692636277, 0.8288674724]
    assert list(got.values()) == pytest.approx(published, abs=1e-10)


def test_twenty_newsgroups(public_data):
    frame = pl.read_csv(public_data / "20news_predictions.csv", infer_schema_length=None)
    m = counted(frame["label"], frame[:, 2:], y_pred=frame["predicted"], labels=range(20))
    wanted = [0.9233935210, 0.9222013265, 0.7192930130]
    assert [m.accuracy(), m.f1(), m.log_loss()] == pytest.approx(wanted, abs=1e-9)


def test_threads_lose_no_event_while_classes_arrive():
    m = sm.MulticlassMetrics()

    def feed(_):
        for event in range(9000):
            m.update(0, {0: 0.75, 1 + event // 500: 0.25}, 1.0 + event % 2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(feed, range(3)))
    assert (m.count, m.total_weight, m.one_vs_rest(18).count) == (27_000, 40_500, 27_000)


def test_the_classes_of_slices_share_the_budget_of_bins_whenever_they_come():
    rng = np.random.default_rng(0)
    scores, actual = rng.dirichlet(np.ones(5), 20_000), rng.integers(0, 5, 20_000)
    sliced = sm.Sliced(sm.MulticlassMetrics())
    sliced.update_many([0] * 64, [[0.5, 0.5]] * 64, key=np.arange(64))
    assert sliced.part_bins == 2**20 // (64 * 2)
    sliced.update_many(actual, scores, key=np.zeros(20_000, int))
    assert sliced.part_bins == 2**20 // (64 * 8)
    actual, scores = np.r_[0, actual], np.r_[[[0.5, 0.5, 0, 0, 0]], scores]
    exact = metrics.roc_auc_score(actual, scores, multi_class="ovr")
    assert sliced[0].roc_auc() == pytest.approx(exact, abs=2e-5)


def test_a_class_that_comes_after_a_long_batch_had_probability_zero_in_it():
    rng = np.random.default_rng(0)
    scores, actual = rng.dirichlet(np.ones(2), 5000), rng.integers(0, 2, 5000)
    m = sm.MulticlassMetrics()
    m.update_many(actual, scores)
    m.update(2, {0: 0.5, 1: 0.5, 2: 0.0})
    m.update(2, {1: 0.25, 2: 0.75})
    late, is_late, its_scores = m.one_vs_rest(2), np.arange(5002) >= 5000, np.r_[[0] * 5001, 0.75]
    assert late.count == 5002 and not late.is_weighted and late.roc_auc() == 0.75
    assert late.log_loss() == pytest.approx(metrics.log_loss(is_late, its_scores))
