"""Unusual containers, far-apart weights, and reading while single events arrive."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import streammetrics as sm

Y, P = [0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]


@pytest.mark.parametrize("kind", [sm.BinaryMetrics, sm.ConfusionMatrix])
def test_a_masked_value_is_missing_in_a_single_event(kind):
    m = kind(missing="skip")
    columns = np.ma.array(Y, mask=[0, 0, 1, 0]), np.ma.array(Y, mask=[1, 0, 0, 0])
    for event in zip(*columns, strict=True):
        m.update(*event)
    assert (m.count, m.skipped, m.accuracy()) == (2, 2, 1.0)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(["a", "a", "b"], dtype=pl.Object),
        pl.Series([2**100, 2**100, 1], dtype=pl.Int128),
        pd.Series(pd.period_range("2026-01", periods=3, freq="M")),
        pd.cut(pd.Series([0.1, 0.2, 0.9]), 2),
        pd.Series([0, 0, 1], dtype="Sparse[int]"),
    ],
)
def test_columns_that_arrow_cannot_carry_keep_their_values(column):
    m = sm.ConfusionMatrix()
    m.update_many(column, list(column))
    assert (m.labels, m.accuracy()) == (sorted(set(column)), 1.0)


class TensorWithGradients:
    def __init__(self, value):
        self.value, self.dtype = value, "float64"

    def __array__(self, *_, **__):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")

    def numpy(self):
        return np.array(self.value)

    detach = cpu = lambda self: self


@pytest.mark.parametrize("negative", [0, -1])
@pytest.mark.parametrize("known", [False, True])
def test_an_error_marks_every_event_with_its_fault_and_no_other(negative, known):
    m = sm.BinaryMetrics()
    if known:
        m.update(negative, 0.5)
    good = np.tile([negative, 1], 600), np.full(1200, 0.5), np.ones(1200)
    for column in range(3):
        batch = [each.copy() for each in good]
        batch[column][[0, 1100]] = -7
        with pytest.raises(sm.InputError) as caught:
            m.update_many(*batch)
        assert np.flatnonzero(caught.value.rows).tolist() == [0, 1100]


class SparseTensor(TensorWithGradients):
    layout = "torch.sparse_coo"

    def numpy(self):
        raise TypeError("can't convert Sparse layout tensor to numpy.")

    def to_dense(self):
        return TensorWithGradients(self.value)


def test_a_sparse_tensor_and_128_bit_labels():
    m = sm.BinaryMetrics()
    m.update_many(pl.Series(Y, dtype=pl.Int128), SparseTensor(P))
    assert m.roc_auc() == 0.75


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.update_many(Y, pl.Series(list("abab"), dtype=pl.Categorical)), "not a number"),
        (lambda m: m.update_many(pa.array([[y] for y in Y]), P), "hashable"),
        (lambda m: m.update_many(Y, [0.5, "0.5", 0.5, 0.5]), "not a number"),
        (lambda m: m.best_threshold(beta=float("nan")), "beta is nan"),
        (lambda m: m.best_threshold(fp_cost=1e308), "fp_cost"),
        (lambda m: m.quantile([0.5, "top"]), "q is 'top'"),
        (lambda m: sm.BinaryMetrics(pos_label=[1]), "pos_label"),
        (lambda m: sm.ConfusionMatrix(range(10**12)), "not 1 to 4,096"),
        (lambda m: sm.MulticlassMetrics().update_many([0], sparse.csr_array((1, 10**12))), "limit"),
    ],
)
def test_what_cannot_be_used_is_named(call, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        call(sm.BinaryMetrics())


def test_a_column_of_ids_is_refused_from_its_first_events():
    class Ids:
        def __len__(self):
            return 10**9

        def __getitem__(self, rows):
            assert rows.stop < 100_000
            return np.arange(rows.stop)

    with pytest.raises(sm.InputError, match=r"y_true\[4096\].*Is it an id"):
        sm.ConfusionMatrix().update_many(Ids(), Ids())


@pytest.mark.parametrize(("kind", "part"), [(sm.LoggedDecisions, "_scores"), (sm.Comparison, "_b")])
def test_saved_parts_that_counted_different_events_are_refused(kind, part):
    m = kind()
    getattr(m, part).update(1, 0.5)
    with pytest.raises(sm.StateError, match="different events"):
        sm.from_bytes(m.to_bytes())


def test_a_list_of_tensors_with_gradients():
    m = sm.BinaryMetrics()
    m.update_many(Y, [TensorWithGradients(p) for p in P])
    assert m.roc_auc() == 0.75


def test_a_pandas_row_gives_its_labels_by_name():
    m = sm.MultilabelMetrics(["a", "b"])
    event = pd.Series({"b": 1, "a": 0}), pd.Series({"b": 0.9, "a": 0.1})
    m.update(*event)
    m.update(pd.Series([0, 1]), pd.Series([0.1, 0.9]))
    assert m.support().tolist() == [0, 2]
    m.revert(*event)
    assert (m.support().tolist(), m.subset_accuracy()) == ([0, 1], 1.0)


@pytest.mark.parametrize("scores", [[0.9] * 4, [0.9, 0.8, 0.7, 0.6]])
def test_reverting_a_heavy_event_keeps_the_light_ones(scores):
    m = sm.BinaryMetrics()
    m.update_many([1] * 4, scores, [1e12, 1, 1, 1])
    m.revert(1, 0.9, 1e12)
    assert m.total_weight == m.bins().mass.sum() == 3
    m.revert(1, scores[1])
    assert m.total_weight == 2


@pytest.mark.parametrize("scale", [1e-160, 1e-250])
def test_tiny_weights_give_the_figures_of_ordinary_ones(scale):
    weights = np.array([1, 0.5, 0.25, 1])
    for kind, predictions in ((sm.BinaryMetrics, P), (sm.ConfusionMatrix, [0, 2, 1, 1])):
        tiny, ordinary = kind(), kind()
        tiny.update_many(Y, predictions, weights * scale)
        ordinary.update_many(Y, predictions, weights)
        assert tiny.figures() == pytest.approx(ordinary.figures(), abs=1e-12)


@pytest.mark.parametrize(
    ("kind", "score"), [(sm.BinaryMetrics, 0.9), (sm.MulticlassMetrics, {0: 0.1, 1: 0.9})]
)
def test_figures_are_of_one_moment_though_an_event_slips_in(kind, score):
    m = kind()
    for label in (0, 1):
        m.update(label, score)

    def interrupted():  # as another thread does: single events take no lock
        accuracy = kind.accuracy(m)
        m.update(0, score)
        return accuracy

    m.accuracy = interrupted
    figures = m.figures(["accuracy", "error_rate"])
    assert figures == pytest.approx({"accuracy": 1 / 3, "error_rate": 2 / 3})


def test_arguments_of_the_wrong_shape():
    m = sm.BinaryMetrics()
    m.update_many(Y, P)
    assert m.figures("roc_auc") == {"roc_auc": 0.75}
    with pytest.raises(sm.StreamMetricsError, match="whole number"):
        m.calibration_curve(2.5)


@pytest.mark.parametrize("skipped", [0.5, None, -1])
@pytest.mark.parametrize("kind", [sm.ConfusionMatrix, sm.MultilabelMetrics])
def test_a_malformed_saved_count_is_refused(kind, skipped):
    m = kind(["a", "b"])
    m._skipped.count = skipped
    with pytest.raises(sm.StateError, match="corrupt"):
        sm.from_bytes(m.to_bytes())


def test_waiting_decisions_can_be_reverted_once_each():
    m = sm.ConfusionMatrix()
    for event in ["ab", "ab", "bb"]:
        m.update(*event)
    m.revert("a", "b")
    m.revert("a", "b")
    with pytest.raises(sm.InputError, match="not one that was counted"):
        m.revert("a", "b")
    assert (m.labels, m.count) == (["b"], 1)


@pytest.mark.parametrize("kind", [sm.BinaryMetrics, sm.ConfusionMatrix])
def test_a_saved_weight_that_no_events_can_have_is_refused(kind):
    m = kind()
    m.update(1, 1, 1e100)
    assert sm.from_bytes(m.to_bytes()).total_weight == 1e100
    m.scale(1e52)
    with pytest.raises(sm.StateError, match="corrupt"):
        sm.from_bytes(m.to_bytes())
