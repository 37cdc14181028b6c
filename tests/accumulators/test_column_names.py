"""A frame's score columns are matched to classes by name, whatever holds the state."""

import pandas as pd
import pytest

import streammetrics as sm

SCORES = [[0.9, 0.1], [0.2, 0.8]]  # the first event is of the first column's class
NAMED = [
    (["cat", "dog"], ["prob_dog", "prob_cat"]),
    (["cat", "dog"], ["P(dog)", "P(cat)"]),
    (["cat", "dog"], ["dog_score", "cat_score"]),
    (["p0", "p1"], ["p1", "p0"]),
    ([0, 1], ["1", "0"]),
    ([0, 1], ["p1", "p0"]),
    ([False, True], ["proba_True", "proba_False"]),
]
WRAPPERS = [lambda m: m, lambda m: sm.Rolling(m, 5)]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize(("classes", "columns"), NAMED)
def test_columns_are_matched_by_name(classes, columns, is_declared, wrap):
    m = wrap(sm.MulticlassMetrics(classes if is_declared else None))
    for label, row in zip(classes[::-1], SCORES, strict=True):
        m.update_many([label], pd.DataFrame([row], columns=columns))
    assert (m.figures()["accuracy"], m.overall().labels) == (1, classes)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_labels_and_scores_of_several_labels_are_matched_by_name(wrap):
    m = wrap(sm.MultilabelMetrics(["cat", "dog"]))
    truth = pd.DataFrame([[0, 1], [1, 0]], columns=["is_cat", "is_dog"])
    m.update_many(truth, pd.DataFrame(SCORES, columns=["model_Dog", "model_Cat"]))
    assert m.figures()["subset_accuracy"] == 1


@pytest.mark.parametrize("kind", [sm.MulticlassMetrics, sm.MultilabelMetrics])
@pytest.mark.parametrize(
    "columns", [["prob_dog", "prob_cow"], ["prob_dog", "other"], ["dog", "prob_cat"]]
)
def test_names_that_fit_in_part_are_refused(kind, columns):
    m, labels = kind(["cat", "dog"]), ["dog", "cat"]
    truth = labels if kind is sm.MulticlassMetrics else [{label} for label in labels]
    with pytest.raises(sm.StreamMetricsError, match="labels"):
        m.update_many(truth, pd.DataFrame(SCORES, columns=columns))
    assert m.count == 0
