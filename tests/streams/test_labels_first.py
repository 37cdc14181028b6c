import copy

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.streams.join_report import FOREVER
from streammetrics.streams.labels_first import LabelsFirstJoin
from tests.same import assert_same
from tests.streams.test_join import TIMEOUT, add_labels, add_predictions, feeds


def new_sink():
    return sm.Windowed(sm.Sliced(sm.BinaryMetrics()), TIMEOUT, lateness=0)


@pytest.mark.parametrize("on_timeout", ["negative", "unknown"])
def test_labels_first_gives_what_holding_every_prediction_gives(on_timeout):
    rng = np.random.default_rng(0)
    predictions, labels = feeds(rng, 3000)
    predictions = [predictions[row] for row in rng.permutation(len(predictions))]
    held = sm.LabelJoin(new_sink(), TIMEOUT, on_timeout, lateness=None, grace=FOREVER)
    add_predictions(held, predictions)
    join = LabelsFirstJoin(new_sink(), TIMEOUT, on_timeout)
    for each in (held, join):
        add_labels(each, labels[::3])
        each.advance(9 * TIMEOUT, close_windows=False)
    for start in range(0, len(predictions), 200):
        add_predictions(join, predictions[start : start + 200])
        join = copy.deepcopy(join) if start == 1000 else join
    for each in (held, join):
        each.advance(9 * TIMEOUT)
    assert join.counts == held.counts
    assert join.counts["pending"]
    assert join.counts["duplicate_predictions"]
    assert join.delays()[0].tolist() == held.delays()[0].tolist()
    assert_same(join.sink, held.sink)


def test_unlabelled_predictions_take_no_rows_but_their_ids_are_limited():
    join = LabelsFirstJoin(sm.BinaryMetrics(), TIMEOUT, "negative", max_pending=100_000)
    join.advance(10 * TIMEOUT, close_windows=False)
    empty = join.nbytes
    join.add_predictions(np.arange(100_000), np.full(100_000, 0.5), time=0)
    assert (join.sink.count, join.nbytes) == (100_000, empty)
    with pytest.raises(sm.JoinFullError):
        join.add_prediction("one more", 0.5, time=0)
