"""Rows that share an id but not a version each get the label."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

import streammetrics as sm
from streammetrics.streams import join_versions

START = 1.7e9


def new_join(by=("model",), timeout="1h", **settings):
    sink = sm.Sliced(sm.BinaryMetrics(), by=by, version="model")
    return sm.LabelJoin(sink, timeout, "negative", **settings)


@pytest.mark.parametrize("seed", range(4))
def test_every_version_gets_the_last_label_in_any_order_of_arrival(seed):
    rng = np.random.default_rng(seed)
    rows = [(id, version) for id in range(60) for version in range(3) if rng.random() < 0.7]
    scores = {row: rng.uniform(0.1, 0.9) for row in rows}
    labels = [(id, int(rng.random() < 0.6), delay) for id in range(0, 70, 2) for delay in (9, 20)]
    feed = [*rows, *rows[:7], *labels]
    join = new_join(("model", "site"), lateness=None)
    for part in np.array_split(rng.permutation(len(feed)), 25):
        events = [feed[i] for i in part]
        if some := [each for each in events if len(each) == 2]:
            keys = [(version, id % 2) for id, version in some]
            join.add_predictions(
                [x[0] for x in some], [*map(scores.get, some)], time=START, key=keys
            )
        if some := [each for each in events if len(each) == 3]:
            ids, values, delays = zip(*some, strict=True)
            join.add_labels(list(ids), list(values), time=START + np.array(delays))
        join = sm.from_bytes(join.to_bytes())
    join.advance(START + 7200)
    final = {id: label for id, label, _ in labels}
    for version, state in join.sink.rollup("model").items():
        own = [row for row in rows if row[1] == version]
        expected = log_loss([final.get(id, 0) for id, _ in own], [*map(scores.get, own)])
        assert (state.count, state.log_loss()) == (len(own), pytest.approx(expected))
    counts, predicted = join.counts, {id for id, _ in rows}
    assert (counts["duplicate_predictions"], counts["labels"]) == (7, len(labels))
    assert counts["matched"] == sum(id in final for id, _ in rows)
    assert counts["accepted_labels"] == len(predicted & final.keys())
    assert counts["unmatched_labels"] == 2 * len(final.keys() - predicted)


def test_single_events_and_versions_that_come_and_go(monkeypatch):
    monkeypatch.setattr(join_versions, "MAX_VERSIONS", 8)
    join = new_join(timeout="12h")
    for hour in range(0, 24 * 12, 1):
        for version in (hour // 24, hour // 24 + 1):
            join.add_prediction(hour, 0.5, time=START + 3600 * hour, key=version)
        join.add_label(hour, 1, time=START + 3600 * hour + 1)
    join.advance(START + 1e7)
    assert (join.counts["matched"], join.counts["timed_out"]) == (2 * 24 * 12, 0)


def test_a_field_with_too_many_values_is_refused_and_changes_nothing():
    join = new_join()
    with pytest.raises(sm.InputError, match="1,000 versions"):
        join.add_predictions(np.arange(1001), np.full(1001, 0.5), time=START, key=np.arange(1001))
    assert join.counts["predictions"] == 0
