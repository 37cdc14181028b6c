import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics

import streammetrics as sm
from tests.same import assert_same

LABELS = ["news", "art", "sport"]
RNG = np.random.default_rng(0)
SCORES, WEIGHTS = RNG.random((200, 3)), RNG.exponential(size=200)
TRUTHS, FLAGS = RNG.random((200, 3)) < SCORES, SCORES >= 0.5


def counted(*columns, **settings):
    m = sm.MultilabelMetrics(LABELS, **settings)
    m.update_many(*columns)
    return m


def as_sets(rows):
    return [{label for label, has in zip(LABELS, row, strict=True) if has} for row in rows]


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_every_figure_is_scikit_learns(weights):
    m, w = counted(TRUTHS, SCORES, weights), {"sample_weight": weights}
    assert m.hamming_loss() == pytest.approx(metrics.hamming_loss(TRUTHS, FLAGS, **w))
    assert m.subset_accuracy() == pytest.approx(metrics.accuracy_score(TRUTHS, FLAGS, **w))
    for average in ("micro", "macro", "weighted", "samples", None):
        for name in ("precision", "recall", "f1", "jaccard"):
            oracle = getattr(metrics, f"{name}_score")
            wanted = oracle(TRUTHS, FLAGS, average=average, zero_division=0, **w)
            assert getattr(m, name)(average) == pytest.approx(wanted)
    for average in ("micro", "macro", "weighted", None):
        for name in ("roc_auc", "average_precision"):
            wanted = getattr(metrics, f"{name}_score")(TRUTHS, SCORES, average=average, **w)
            assert getattr(m, name)(average) == pytest.approx(wanted)


def test_losses_and_the_classification_report():
    m = counted(TRUTHS, SCORES)
    assert m.log_loss() == pytest.approx(metrics.log_loss(TRUTHS.ravel(), SCORES.ravel()))
    assert m.brier_score() == pytest.approx(np.mean((TRUTHS - SCORES) ** 2))
    wanted = metrics.classification_report(TRUTHS, FLAGS, target_names=LABELS, zero_division=0)
    assert m.classification_report() == wanted


@pytest.mark.parametrize(
    "hold",
    [
        as_sets,
        lambda rows: [sorted(labels) for labels in as_sets(rows)],
        lambda rows: pd.Series([dict.fromkeys(labels, True) for labels in as_sets(rows)]),
        lambda rows: pd.DataFrame(rows, columns=LABELS).iloc[:, ::-1],
        sparse.csr_matrix,
    ],
)
def test_labels_and_hard_predictions_in_any_form(hold):
    assert counted(hold(TRUTHS), hold(FLAGS)).to_bytes() == counted(TRUTHS, FLAGS).to_bytes()


def test_logits_are_cut_at_zero():
    assert counted(TRUTHS, SCORES - 0.5, score_type="logit").f1() == counted(TRUTHS, SCORES).f1()


@pytest.mark.parametrize(
    ("truth", "scores", "message"),
    [
        ({"food"}, {"art"}, "'food', not a label"),
        ([0, 2, 1], [0, 0, 0], "not 0 or 1"),
        ([0, 1, 1], [0, 0, 1.2], "outside 0 to 1"),
        (None, [0, 0, 1], "missing"),
    ],
)
def test_a_bad_event_changes_nothing(truth, scores, message):
    m = sm.MultilabelMetrics(LABELS)
    with pytest.raises(sm.InputError, match=rf"\[1\].*{message}"):
        m.update_many([[0, 0, 1], truth], [[0, 0, 1], scores])
    with pytest.raises(sm.InputError, match=message):
        m.update(truth, scores)
    assert m.count == m.one_vs_rest("news").count == 0


def test_rows_of_a_frame_go_by_name_or_else_by_position():
    m = sm.MultilabelMetrics(LABELS)
    truths, scores = pd.DataFrame(TRUTHS, columns=LABELS), pd.DataFrame(SCORES, columns=[*"xyz"])
    m.update(truths.iloc[0, ::-1], scores.iloc[0])
    m.update_many([truths.iloc[1, ::-1]], [scores.iloc[1]])
    assert_same(m, counted(TRUTHS[:2], SCORES[:2]))


def test_a_refused_revert_changes_nothing():
    m = counted(TRUTHS, SCORES)
    with pytest.raises(sm.InputError, match="not one that was counted"):
        m.revert(TRUTHS[0], SCORES[0] + [0, 0, 1e-9])
    assert_same(m, counted(TRUTHS, SCORES))
    assert m.label_space == []


def test_skip_revert_and_scale():
    m = counted(TRUTHS, SCORES, WEIGHTS, missing="skip")
    m.update({"art"}, [0.1, np.nan, 0.3])
    assert (m.count, m.skipped) == (200, 1)
    m.revert({"art"}, [0.1, np.nan, 0.3])
    m.revert(TRUTHS[0], SCORES[0], WEIGHTS[0])
    m.scale(2)
    assert_same(m, counted(TRUTHS[1:], SCORES[1:], 2 * WEIGHTS[1:], missing="skip"), exact=False)
