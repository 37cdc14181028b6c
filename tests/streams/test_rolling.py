import pickle

import numpy as np
import pandas as pd
import pytest

import streammetrics as sm
from tests.same import assert_same


def binary(rng, n):
    return {"y_true": rng.integers(0, 2, n), "y_score": rng.random(n)}


def gappy(rng, n):
    return binary(rng, n) | {"y_score": np.where(rng.random(n) < 0.2, np.nan, rng.random(n))}


def weighted(rng, n):
    return binary(rng, n) | {"sample_weight": rng.exponential(size=n)}


def decisions(rng, n):
    return {"y_true": rng.choice(list("abc"), n), "y_pred": rng.choice(list("abc"), n)}


def classes(rng, n):
    return {"y_true": rng.choice(list("abc"), n), "y_score": rng.dirichlet([1, 1, 1], n)}


def tags(rng, n):
    return {"y_true": rng.integers(0, 2, (n, 3)), "y_score": rng.random((n, 3))}


def grouped(rng, n):
    return binary(rng, n) | {"group": rng.integers(0, 5, n)}


CASES = {
    "binary": (lambda: sm.BinaryMetrics(max_bins=16), binary),
    "skipping": (lambda: sm.BinaryMetrics(missing="skip"), gappy),
    "weighted": (sm.BinaryMetrics, weighted),
    "decisions": (lambda: sm.ConfusionMatrix(list("abc")), decisions),
    "classes": (lambda: sm.MulticlassMetrics(list("abc")), classes),
    "tags": (lambda: sm.MultilabelMetrics(list("abc")), tags),
    "grouped": (sm.GroupedAUC, grouped),
}


@pytest.mark.parametrize("size", [1, 37])
@pytest.mark.parametrize(("new", "draw"), CASES.values(), ids=CASES)
def test_the_window_is_always_exactly_the_last_events(new, draw, size):
    rng = np.random.default_rng(size)
    events, rolling, seen = draw(rng, 400), sm.Rolling(new(), size), 0
    while seen < 400:
        stop = min(seen + rng.choice([0, 1, 3, 20, 60]), 400)
        if rng.random() < 0.5:
            rolling.update_many(**{name: column[seen:stop] for name, column in events.items()})
        else:
            for row in range(seen, stop):
                event = {name: column[row] for name, column in events.items()}
                rolling.update(*[event.pop(name) for name in list(event)[: row % 3]], **event)
        seen = stop
        if rng.random() < 0.3:
            saved = sm.from_bytes(rolling.to_bytes()), pickle.loads(pickle.dumps(rolling))
            rolling = (*saved, rolling.copy())[rng.integers(3)]
        if seen and rng.random() < 0.4:
            expected = new()
            expected.update_many(**{name: c[:seen][-size:] for name, c in events.items()})
            assert (rolling.count, rolling.skipped) == (expected.count, expected.skipped)
            assert_same(rolling.current(), expected, exact=False)


def test_a_huge_weight_leaves_no_trace():
    rolling = sm.Rolling(sm.BinaryMetrics(), 2)
    for weight in (1e18, 1, 1, 1):
        rolling.update(1, 0.5, weight)
    assert rolling.current().total_weight == 2


def test_one_batch_longer_than_the_window_leaves_its_end():
    rolling, scores = sm.Rolling(sm.BinaryMetrics(), 100), np.arange(150) / 150
    rolling.update_many(np.ones(150), scores)
    wanted = scores[50:].copy()
    scores[:] = 0  # the caller reuses its array
    assert rolling.current().bins().low.tolist() == pytest.approx(wanted)
    assert "last 100 events" in rolling.report().title


def test_a_long_run_of_single_events_stays_small_and_right():
    rolling = sm.Rolling(sm.GroupedAUC(), 10)
    for i in range(5000):
        rolling.update(i % 2, i % 2 * (i >= 4990), group=i // 2)
    assert rolling.figures()["grouped_auc"] == 1
    assert max(len(rolling._buffer), rolling.leaf().count) < 1100


def test_rows_dicts_frames_and_sets_are_copied_and_saved():
    rolling, row = sm.Rolling(sm.MulticlassMetrics(["a", "b"]), 5), {"b": 0.9, "a": 0.1}
    rolling.update("b", row)
    row.update(a=0.9, b=0.1)
    rolling.update("a", [0.8, 0.2])
    rolling.update_many(["a"], [row])
    row.clear()
    rolling.update_many(["b"], pd.DataFrame({"b": [0.7], "a": [0.3]}))
    rolling.update_many(["a"], pd.DataFrame({"p0": [0.7], "p1": [0.3]}))
    assert sm.from_bytes(rolling.to_bytes()).current().confusion_matrix().tolist() == [
        [3, 0],
        [0, 2],
    ]
    tagged = sm.Rolling(sm.MultilabelMetrics(["a", "b"]), 5)
    tagged.update({"a"}, {"a": 0.9, "b": 0.2})
    assert sm.from_bytes(tagged.to_bytes()).figures() == pytest.approx(
        tagged.figures(), nan_ok=True
    )


def test_a_refused_event_takes_no_place():
    rolling = sm.Rolling(sm.BinaryMetrics(), 2)
    rolling.update_many([0, 1], [0.1, 0.9])
    with pytest.raises(sm.InputError, match="outside 0 to 1"):
        rolling.update(1, 1.2)
    with pytest.raises(sm.InputError, match="a third label"):
        rolling.update_many([1, -1], [0.5, 0.5])
    assert rolling.current().roc_auc() == 1


def test_what_has_no_meaning_is_refused():
    rolling = sm.Rolling(sm.BinaryMetrics())
    with pytest.raises(sm.MergeError, match="do not merge"):
        rolling + rolling
    with pytest.raises(sm.StreamMetricsError, match="Rolling inside a Decayed has no meaning"):
        sm.Decayed(rolling)
    with pytest.raises(sm.StreamMetricsError, match="size is 0"):
        sm.Rolling(sm.BinaryMetrics(), 0)
