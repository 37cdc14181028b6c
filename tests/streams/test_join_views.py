"""A join stands in for its sink wherever a state is only read."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm

RNG = np.random.default_rng(0)
SCORES = RNG.integers(1, 100, 400) / 100
LABELS = RNG.random(400) < SCORES


@pytest.fixture(scope="module")
def join():
    sink = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by="shop"), "100s")
    join, ids = sm.LabelJoin(sink, "10s", "negative"), np.arange(400)
    join.add_predictions(ids, SCORES, time=ids, key=ids % 2)
    join.add_labels(ids[LABELS], 1, time=ids[LABELS])
    join.advance(410)
    return join


def test_views_are_the_sinks(join):
    assert join.overall().roc_auc() == pytest.approx(roc_auc_score(LABELS, SCORES))
    assert join.slices()[1].roc_auc() == pytest.approx(roc_auc_score(LABELS[1::2], SCORES[1::2]))
    assert (join.slice_fields, join.leaf().inputs) == (("shop",), sm.BinaryMetrics().inputs)
    assert (join.recent("100s").count, join.closing_windows()) == (100, join.sink)
    counts = join.event_counts()
    assert (counts["counted"], counts["join"]["matched"]) == (400, LABELS.sum())


@pytest.mark.parametrize("name", ["compare", "score_drift", "estimate"])
def test_two_joins_compare_as_their_sinks_do(join, name):
    read = getattr(sm, name)
    assert str(read(join, join)) == str(read(join.sink, join.sink))
