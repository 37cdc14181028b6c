import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm


@pytest.mark.parametrize("seed", range(4))
def test_users_spread_over_batches_and_shards_get_scikit_learns_auc(seed):
    rng = np.random.default_rng(seed)
    users, labels = rng.zipf(1.5, 400) % 30, rng.integers(0, 2, 400)
    scores = rng.normal(labels).round(1)
    weights = np.where(np.arange(400) < 100 * seed, rng.exponential(size=400), 1.0)
    shards = [sm.GroupedAUC() for _ in range(3)]
    for turn, rows in enumerate(np.array_split(rng.permutation(400), 40)):
        given = None if (weights[rows] == 1).all() else weights[rows]
        if turn % 2:
            shards[turn % 3].update_many(labels[rows], scores[rows], given, group=users[rows])
        else:
            for row in rows:
                shards[turn % 3].update(labels[row], scores[row], weights[row], group=users[row])
        shards[turn % 3].grouped_auc()
    state = sum(sm.from_bytes(shard.to_bytes()) for shard in shards)

    ranked = {u: users == u for u in set(users.tolist()) if len(set(labels[users == u])) == 2}
    aucs = [roc_auc_score(labels[r], scores[r], sample_weight=weights[r]) for r in ranked.values()]
    assert [state.by_group()[user] for user in ranked] == pytest.approx(aucs, rel=1e-12)
    for weight_by, shares in {
        "impressions": [weights[rows].sum() for rows in ranked.values()],
        "positives": [weights[rows] @ labels[rows] for rows in ranked.values()],
        "equal": None,
    }.items():
        assert state.grouped_auc(weight_by) == pytest.approx(np.average(aucs, weights=shares))
    assert state.grouped_share() == sum(rows.sum() for rows in ranked.values()) / 400


def test_groups_with_one_class_are_left_out_and_named():
    state = sm.GroupedAUC(pos_label="click")
    state.update_many(["click", "none"], [0.1, 0.9], group=["a", "b"])
    assert math.isnan(state.grouped_auc())
    state.update("none", 0.05, group="a")
    assert state.grouped_auc() == 1
    assert "1 of 2 groups have only one class" in state.report().notes[0]


def test_a_missing_group_is_refused_or_skipped():
    strict, lenient = sm.GroupedAUC(), sm.GroupedAUC(missing="skip")
    with pytest.raises(sm.InputError, match=r"group\[1\] is None"):
        strict.update_many([0, 1], [0.1, 0.2], group=["a", None])
    with pytest.raises(sm.InputError, match="group is None"):
        strict.update(0, 0.1, group=None)
    lenient.update_many([0, 1, 1], [0.1, 0.2, None], group=["a", None, "a"])
    lenient.update(0, 0.1, group=None)
    assert (strict.count, lenient.count, lenient.skipped) == (0, 1, 3)


def test_an_event_costs_13_bytes():
    state, sizes = sm.GroupedAUC(), []
    for _ in range(2):
        state.update_many(np.arange(1000) % 2, np.zeros(1000), group=np.arange(1000) % 7)
        sizes.append(state.nbytes)
    assert sizes[1] - sizes[0] == 13_000


def test_events_past_the_limit_are_refused_whole():
    state = sm.GroupedAUC(max_events=3)
    state.update_many([0, 1, 1], [0.1, 0.2, 0.3], group=list("aab"))
    before = state.to_bytes()
    for refused in (
        lambda: state.update(1, 0.5, group="a"),
        lambda: state.update_many([1], [0.5], group=["a"]),
        lambda: state.merge(state),
    ):
        with pytest.raises(sm.StreamMetricsError, match=r"max_events \(3\)"):
            refused()
    assert sm.from_bytes(before).to_bytes() == state.to_bytes() == before


def test_a_rolling_one_that_is_read_often_never_reaches_the_limit():
    state = sm.Rolling(sm.GroupedAUC(max_events=4200), 10)
    for event in range(5000):
        state.update(event % 2, 0.5, group="a")
        assert event % 500 or state.current().count == min(event + 1, 10)


def test_long_ids_stay_apart_in_the_buffer():
    state, ids = sm.GroupedAUC(), [-1, 2**63 + 1, 2**63 + 2]
    for group in ids:
        state.update(1, 0.5, group=group)
    assert list(state.by_group()) == ids


def test_buffered_events_count_towards_the_limit():
    state = sm.GroupedAUC(max_events=3)
    for _ in range(3):
        state.update(1, 0.5, group="a")
    with pytest.raises(sm.StreamMetricsError, match=r"max_events \(3\)"):
        state.update(1, 0.5, group="a")
    assert (state.count, state.room) == (3, 0)
