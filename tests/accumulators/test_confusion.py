import enum
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics

import streammetrics as sm
from tests.same import assert_same

NAMES = np.array(["owl", "cat", "a long class name", "dog", "eel"])


def events(n=400, seed=0):
    """The last class is never predicted, and the first is never actual."""
    rng = np.random.default_rng(seed)
    actual = rng.integers(1, 5, n)
    predicted = np.where((rng.random(n) < 0.6) & (actual < 4), actual, rng.integers(0, 4, n))
    return actual, predicted, rng.exponential(size=n)


def counted(*columns, **settings):
    m = sm.ConfusionMatrix(**settings)
    m.update_many(*columns)
    return m


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("labels", [None, [*NAMES, "unseen"]])
def test_every_figure_is_scikit_learns(weighted, labels):
    actual, predicted, weights = events()
    y, p, w = NAMES[actual], NAMES[predicted], weights if weighted else None
    m = counted(y, p, w, labels=labels)
    given = {"sample_weight": w, "labels": labels}
    for normalize in (None, "true", "pred", "all"):
        wanted = metrics.confusion_matrix(y, p, normalize=normalize, **given)
        assert m.confusion_matrix(normalize) == pytest.approx(wanted)
    wanted = metrics.multilabel_confusion_matrix(y, p, **given)
    assert m.multilabel_confusion_matrix() == pytest.approx(wanted)
    for average in ("micro", "macro", "weighted", None):
        options = given | {"average": average, "zero_division": 0}
        for name in ("precision", "recall", "f1", "jaccard"):
            wanted = getattr(metrics, f"{name}_score")(y, p, **options)
            assert np.nan_to_num(getattr(m, name)(average)) == pytest.approx(wanted)
        wanted = metrics.fbeta_score(y, p, beta=2, **options)
        assert np.nan_to_num(m.fbeta(2, average)) == pytest.approx(wanted)
    for figure, oracle in (
        (m.accuracy, metrics.accuracy_score),
        (m.error_rate, metrics.zero_one_loss),
        (m.balanced_accuracy, metrics.balanced_accuracy_score),
        (m.mcc, metrics.matthews_corrcoef),
        (m.kappa, metrics.cohen_kappa_score),
    ):
        assert figure() == pytest.approx(oracle(y, p, sample_weight=w))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_classification_report_is_scikit_learns(weighted):
    y, p, weights = events()
    w = np.ceil(weights * 4) / 4 if weighted else None
    m = counted(y, p, w)
    for options in ({}, {"target_names": NAMES, "digits": 4}):
        given = options | {"sample_weight": w, "zero_division": 0}
        assert m.classification_report(**options) == metrics.classification_report(y, p, **given)
        wanted = metrics.classification_report(y, p, output_dict=True, **given)
        got = m.classification_report(output_dict=True, **options)
        assert list(got) == list(wanted)
        assert all(got[name] == pytest.approx(wanted[name]) for name in wanted)
    assert "dog" in m.classification_report(target_names={3: "dog"})
    with pytest.raises(sm.StreamMetricsError, match="5 different names"):
        m.classification_report(target_names=["one"])


def test_the_binary_average_is_that_of_the_positive_label():
    m = counted(["gave", "gave", "did not give"], ["gave", "did not give", "did not give"])
    assert m.recall("binary", pos_label="gave") == 0.5
    with pytest.raises(sm.StreamMetricsError, match=r"pos_label is 1.*'gave'"):
        m.recall("binary")
    assert np.isnan(counted([0], [0]).recall("binary"))


def test_absent_and_missed_classes():
    assert counted([0, 0, 1, 1], [0, 2, 1, 1]).balanced_accuracy() == 0.75
    m = counted([0, 1, 2], [0, 1, 1])
    assert m.f1(None)[2] == 0
    assert np.isnan(m.precision(None)[2])
    assert m.f1() == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert m.multilabel_confusion_matrix()[0, 0, 0] == 2  # one of them is a confusion of 2 with 1
    assert "Never predicted" in m.report().notes[0]


def test_shards_merge_by_label():
    total = counted(["b", "a"], ["b", "b"]) + counted(["c", "a", "b"], ["a", "a", "b"])
    assert total.labels == ["a", "b", "c"]
    assert total.confusion_matrix().tolist() == [[1, 1, 0], [0, 2, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "hold", [np.asarray, np.ndarray.tolist, pd.Series, pd.Categorical, pl.Series, pa.array]
)
@pytest.mark.parametrize("names", [NAMES, np.arange(5), np.array([-1, 0, 7, 10**12, 3])])
def test_long_batches_of_any_container(hold, names):
    actual, predicted, _ = events(5000)
    y, p = names[actual], names[predicted]
    m = counted(hold(y), hold(p))
    assert m.labels == sorted(names.tolist())
    assert np.array_equal(m.confusion_matrix(), metrics.confusion_matrix(y, p))


def test_a_rare_large_integer_is_not_lost_on_threads():
    y = np.zeros(1_100_000, np.int64)
    assert counted(y, y).confusion_matrix().tolist() == [[1_100_000]]
    y[-7] = 1000
    assert counted(y, y).confusion_matrix().tolist() == [[1_099_999, 0], [0, 1]]


def test_a_large_full_matrix_reads_merges_and_reverts():
    y, p = np.random.default_rng(0).integers(0, 100, (2, 20_000))
    m = counted(y[:10], p[:10])
    m.update_many(y[10:], p[10:])
    assert np.array_equal(m.confusion_matrix(), metrics.confusion_matrix(y, p))
    assert (m.count, m.mcc()) == (20_000, pytest.approx(metrics.matthews_corrcoef(y, p)))
    m.revert(y[-1], p[-1])
    assert_same(sm.from_bytes(m.to_bytes()), counted(y[:-1], p[:-1]))


def test_any_hashable_is_a_label():
    colour = enum.Enum("Colour", "RED BLUE")
    labels = [("a", 1), colour.RED, frozenset("x"), "z", 2]
    one, other = counted(labels, labels), sm.ConfusionMatrix()
    for label in reversed(labels):
        other.update(label, label)
    assert one.labels == other.labels
    assert (one + other).confusion_matrix().tolist() == (2 * np.eye(5)).tolist()


def test_missing_values_are_refused_or_skipped():
    y, p = [1.0, np.nan, 2.0, 9.0], [1, 1, 2, None]
    with pytest.raises(sm.InputError, match=r"y_true\[1\].*missing"):
        counted(y, p)
    m = counted(y, p, missing="skip", labels=[1, 2])
    m.update(None, 1)
    assert (m.count, sm.from_bytes(m.to_bytes()).skipped) == (2, 3)
    assert repr(counted(y, p, missing="skip").labels) == "[1, 2]"


def test_labels_that_cannot_be_classes_are_refused_whole():
    m = counted([1], [1])
    with pytest.raises(sm.InputError, match=r"y_true\[4096\].*limit of 4,096 classes"):
        m.update_many(np.arange(50_000), np.ones(50_000, int))
    with pytest.raises(sm.InputError, match=r"y_pred\[1\] is '1', but 1 is also a class"):
        m.update_many([2, 1], ["x", "1"])
    with pytest.raises(sm.MergeError, match="also a class"):
        m.merge(counted(["1"], ["1"]))
    with pytest.raises(sm.InputError, match="update_many"):
        m.update([1, 2], [1, 2])
    assert (m.labels, m.count) == ([1], 1)
    with pytest.raises(sm.InputError, match=r"y_pred\[2000\] is 2, not one of the classes"):
        counted(np.zeros(2001, int), np.arange(2001) // 2000 * 2, labels=[0, 1])


def test_unused_categories_are_not_classes():
    column = pd.Series(pd.Categorical([5, 7], categories=range(10_000)))
    assert counted(column, column).labels == [5, 7]


def test_rows_of_a_checked_batch_go_to_any_state():
    y, p, w = events()
    y, p = NAMES[y], NAMES[p]
    part, rows = counted(["eel"], ["zebra"]), np.flatnonzero(y == "cat")
    part.add(sm.ConfusionMatrix().check(y, p, w).take(rows))
    wanted = counted(y[rows], p[rows], w[rows]) + counted(["eel"], ["zebra"])
    assert_same(part, wanted, exact=False)


def test_revert_forgets_an_event_and_its_class():
    m = counted(["a", "a", "z"], ["a", "a", "a"], [1e18, 1, 3])
    m.revert("a", "a", 1e18)
    m.revert("z", "a", 3)
    assert (m.labels, m.confusion_matrix().tolist(), m.count) == (["a"], [[1.0]], 1)
    for event in (("z", "a"), ("a", "new"), ("a", "a", 2.0)):
        with pytest.raises(sm.InputError, match="not one that was counted"):
            m.revert(*event)


def test_scale_keeps_squared_weights():
    m = counted([0, 0], [0, 0], [1, 2])
    m.scale(0.5)
    assert (m.count, m.total_weight, m.confusion_matrix(squared=True).item()) == (2, 1.5, 1.25)


def test_single_events_in_more_cells_than_are_cached():
    y, p = np.random.default_rng(0).integers(0, 200, (2, 30_000))
    m = sm.ConfusionMatrix()
    for event in zip(y.tolist(), p.tolist(), strict=True):
        m.update(*event)
    assert np.array_equal(m.confusion_matrix(), metrics.confusion_matrix(y, p))


def test_threads_lose_no_event():
    m = sm.ConfusionMatrix()

    def feed():
        for event in range(20_000):
            m.update(event // 1000, event % 3)

    threads = [threading.Thread(target=feed) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        m.accuracy()
        thread.join()
    assert m.count == 60_000


@pytest.mark.parametrize("size", [2000, 200_000, 1_100_000])
@pytest.mark.parametrize("first", [0, 5000])  # labels that are their own codes, and others
def test_long_weighted_batches_match_scikit_learn(size, first):
    rng = np.random.default_rng(0)
    actual, predicted = rng.integers(first, first + 6, (2, size))
    weights = rng.exponential(size=size).astype(np.float32)
    weights[actual == first] = 0.0
    m = sm.ConfusionMatrix()
    m.update_many(actual, predicted, weights)
    assert m.count == size and m.is_weighted
    for power in (1, 2):
        wanted = metrics.confusion_matrix(
            actual, predicted, sample_weight=weights.astype(float) ** power
        )
        np.testing.assert_allclose(m.confusion_matrix(squared=power == 2), wanted, rtol=1e-11)

    before = m.to_bytes()
    for wrong in (-1.0, np.nan, np.inf):
        weights[-3] = wrong
        with pytest.raises(sm.InputError) as caught:
            m.update_many(actual + 1, predicted, weights)
        assert (caught.value.field, caught.value.position) == ("sample_weight", size - 3)
    assert m.to_bytes() == before
