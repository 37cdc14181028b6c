import pickle
import threading
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import streammetrics as sm
from streammetrics.core import codec
from tests.same import assert_same, assert_same_within_budget

OVERFLOW = sm.Sliced.OVERFLOW


def events(size, keys, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.beta(1, 3, size)
    return (rng.random(size) < p).astype(int), p, rng.zipf(1.3, size) % keys


def fed(state, *columns, **options):
    state.update_many(*columns, **options)
    return state


def sliced(key, **settings):
    size = 4
    return fed(sm.Sliced(sm.BinaryMetrics(), **settings), [1] * size, [0.5] * size, key=key)


def counts(state):
    return {key: each.count for key, each in state.items()}


@pytest.mark.parametrize("template", [sm.BinaryMetrics(), sm.ScoreHistogram()], ids=type)
@pytest.mark.parametrize("seed", range(3))
def test_each_slice_equals_its_own_events_under_any_order_batching_and_sharding(template, seed):
    y, p, key = events(2000, 12, seed)
    rng = np.random.default_rng(seed)
    weight = rng.exponential(size=len(y)) if seed else np.ones(len(y))
    shards = [sm.Sliced(template) for _ in range(3)]
    for rows in np.array_split(rng.permutation(len(y)), 9):
        shard = shards[rng.integers(3)]
        if rng.random() < 0.5:
            shard.update_many(y[rows], p[rows], weight[rows], key=key[rows])
        else:
            for row in rows:
                shard.update(y[row], p[row], weight[row], key=key[row])
    whole = sum(sm.from_bytes(shard.to_bytes()) for shard in shards)
    assert counts(whole) == dict(enumerate(np.bincount(key)))
    for name, state in [*whole.items(), (None, whole.total())]:
        rows = slice(None) if name is None else key == name
        expected = roc_auc_score(y[rows], p[rows], sample_weight=weight[rows])
        assert state.roc_auc() == pytest.approx(expected, abs=1e-12)


def test_a_long_batch_on_several_threads_gives_each_slice_the_state_of_its_own_events(monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_THREADS", "2")
    y, p, key = events(1_100_000, 500)
    p[key == 2] = p[key == 2].round(2)
    p[key == 3] = 0.25 + p[key == 3] * 1e-9
    state = fed(sm.Sliced(sm.BinaryMetrics()), y, p, key=key)
    assert state.total().max_bins == 16384
    for name in (1, 2, 3, 4, 40, 499):
        alone = fed(sm.BinaryMetrics(max_bins=2048), y[key == name], p[key == name])
        assert_same_within_budget(state[name], alone)
    text = fed(state.empty(), y, p, key=pa.array(key).cast(pa.string()))
    assert counts(text) == {str(name): count for name, count in counts(state).items()}


def test_bins_fall_with_the_number_of_slices_whatever_the_order():
    y, p, key = events(30_000, 5000)
    whole = fed(sm.Sliced(sm.BinaryMetrics()), y, p, key=key)
    pieces = sm.Sliced(sm.BinaryMetrics())
    for rows in np.array_split(np.argsort(key), 20):
        pieces.update_many(y[rows], p[rows], key=key[rows])
    assert len(whole[1].bins().low) <= whole.part_bins == 256
    assert_same(pieces[1], whole[1])
    low, high = whole[1].roc_auc_bounds()
    assert low < roc_auc_score(y[key == 1], p[key == 1]) < high
    fixed = fed(sm.Sliced(sm.BinaryMetrics(), slice_bins=16384), y, p, key=key)
    assert len(set(fixed[1].roc_auc_bounds())) == 1


def test_states_with_different_max_bins_merge_to_the_smaller():
    y, p, key = events(500, 3)
    fine, coarse = (fed(sm.Sliced(sm.BinaryMetrics(max_bins=n)), y, p, key=key) for n in (999, 8))
    assert_same(fine + coarse, coarse + coarse)


KEYS = ["a", None, "b", "a"]


@pytest.mark.parametrize(
    "key",
    [
        KEYS,
        tuple(KEYS),
        ["a", np.nan, "b", "a"],
        np.array(KEYS),
        pd.Series(KEYS),
        pd.Series(pd.Categorical(KEYS, ["z", "b", "a"])),
        pl.Series(KEYS),
        pl.Series(KEYS, dtype=pl.Categorical),
        pa.chunked_array([KEYS[:1], KEYS[1:]]),
        pd.DataFrame({"only": KEYS}),
    ],
    ids=type,
)
def test_missing_keys_are_a_slice_of_their_own_in_every_container(key):
    assert counts(sliced(key)) == {"a": 2, None: 1, "b": 1}


@pytest.mark.parametrize(
    "key",
    [
        np.array([-1, 7, -1, 7], np.int8),
        np.array([127, 0, 127, 0], np.int8),
        np.array([2**63, 1, 2**63, 1], np.uint64),
        np.array([True, False, True, False]),
        np.array([0.5, 1.5, 0.5, 1.5]),
        [date(2025, 1, 1), date(2025, 1, 2)] * 2,
        [1, "1", 1, "1"],
        pd.Series(np.array(["2025-01-01", "2025-01-02"] * 2, "M8[ns]")),
    ],
    ids=repr,
)
def test_keys_keep_their_values_through_single_events_and_bytes(key):
    state = sliced(key)
    state.update(1, 0.5, key=key[0])
    assert counts(sm.from_bytes(state.to_bytes())) == {key[0]: 3, key[1]: 2}


COLUMNS = {"country": ["uk", "uk", "jp", "uk"], "device": [1, 2, 1, None]}
ROWS = list(zip(*COLUMNS.values(), strict=True))


@pytest.mark.parametrize(
    "key",
    [
        COLUMNS,
        ROWS,
        list(map(list, ROWS)),
        tuple(COLUMNS.values()),
        [np.array(column) for column in COLUMNS.values()],
        pd.DataFrame(COLUMNS)[["device", "country"]],
        pd.Series(ROWS),
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
    ],
    ids=type,
)
def test_several_columns_and_their_rollups(key):
    state = sliced(key, by=list(COLUMNS))
    state.update(0, 0.5, key={"device": np.nan, "country": "uk"})
    assert counts(state) == dict.fromkeys(ROWS, 1) | {("uk", None): 2}
    assert counts(state.rollup("country")) == {"uk": 4, "jp": 1}
    assert counts(state.rollup(1)) == {1: 2, 2: 1, None: 2}
    assert state.rollup("device").count == 5


def test_past_the_cap_keys_overflow_and_the_total_is_right():
    y, p, _ = events(100_000, 2)
    state = fed(sm.Sliced(sm.BinaryMetrics(), 50, pinned=[99_999]), y, p, key=np.arange(len(y)))
    assert counts(state) == dict.fromkeys([*range(50), 99_999], 1) | {OVERFLOW: 99_949}
    assert_same(state.total(), fed(sm.BinaryMetrics(), y, p))
    assert state[OVERFLOW].log_loss() == pytest.approx(log_loss(y[50:-1], p[50:-1]))
    assert not state.incomplete and "(other)" not in state
    assert "99,949 events share the slice (other)" in " ".join(state.report().notes)


@pytest.mark.parametrize("seed", range(5))
def test_a_merged_slice_is_whole_unless_it_is_marked(seed):
    y, p, key = events(90, 10, seed)
    shards = [
        fed(sm.Sliced(sm.BinaryMetrics(), 6, pinned=[9]), y[rows], p[rows], key=key[rows])
        for rows in np.array_split(np.arange(90), 4)
    ]
    whole = pickle.loads(pickle.dumps(sum(shards)))
    found = counts(whole)
    assert sum(found.values()) == 90 and 9 not in whole.incomplete
    for name in found.keys() - whole.incomplete - {OVERFLOW}:
        assert found[name] == np.count_nonzero(key == name)


def test_marks_after_a_merge_and_a_rollup():
    one = sliced(["a", "b", "a", "b"], max_slices=2)
    other = sliced(["a", "c", "a", "b"], max_slices=2)
    assert (one + other).incomplete == {"b"}
    rows = (one + other).report().to_dict()["slices"]
    assert [row["key"] for row in rows if row["incomplete"]] == ["b"]
    assert sliced(ROWS, max_slices=3).rollup(0).incomplete == {"uk", "jp"}


def test_skipped_events_and_aggregated_rows_stay_with_their_keys():
    state = sm.Sliced(sm.BinaryMetrics(missing="skip"))
    state.update_many([1, None, 0], [0.9, 0.5, np.nan], key=["a", "b", "a"])
    state.update(None, 0.5, key="b")
    state.update_counts([1, 2, np.nan], [10, 5, 3], [0.2, 0.7, 0.1], key=["b", "a", "c"])
    state.update_counts(1, 4, 0.6, key=("x", "y"))
    told = {key: (each.count, each.skipped) for key, each in state.items()}
    assert told == {"a": (6, 1), "b": (10, 2), "c": (0, 1), ("x", "y"): (4, 0)}
    assert state["a"].confusion_matrix().tolist() == [[0, 3], [0, 3]]
    assert (state.count, state.skipped) == (20, 4)


def test_a_refusal_changes_nothing():
    state = sliced(["a"] * 4)
    state.update(0, 0.5, key="a")
    before = state.to_bytes()
    refusals = {
        "third label": lambda: state.update(-1, 0.5, key="new"),
        r"y_score\[1\]": lambda: state.update_many([1, 1], [0.5, 1.2], key=["new", "a"]),
        "outside 0 to 1": lambda: state.update(1, 1.2, key="new"),
        "differ in length": lambda: state.update_many([1, 1], [0.5, 0.5], key=["new"]),
        "not a slice key": lambda: state.update(1, 0.5, key={"a"}),
        "rows or columns": lambda: state.update_many([1, 1], [0.5, 0.5], key=[[1, 2], [3, 4]]),
        "needs key=": lambda: state.update(1, 0.5),
        "needs windows": lambda: state.update(1, 0.5, key="a", time=0),
        "max_slices": lambda: state.merge(sm.Sliced(sm.BinaryMetrics(), 5)),
        "threshold": lambda: state.merge(sm.Sliced(sm.BinaryMetrics(0.1))),
        "negative labels": lambda: state.merge(fed(state.empty(), [-1], [0.5], key="new")),
    }
    for cause, refused in refusals.items():
        with pytest.raises((sm.StreamMetricsError, TypeError), match=cause):
            refused()
        assert state.to_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [{"keys": ["a", "a"]}, {"keys": ["a"]}, {"cells": [b"\xff" * 3, np.ones(3, "u4")]}],
)
def test_malformed_bytes_are_refused(damage, monkeypatch):
    state = sliced(["a", "b"] * 2)
    fields = state._dump() | damage
    monkeypatch.setattr(state, "_dump", lambda: fields)
    with pytest.raises(sm.StateError, match="corrupt"):
        sm.from_bytes(codec.encode(state))


def test_snapshots_are_consistent_while_new_slices_arrive():
    state = sm.Sliced(sm.BinaryMetrics())

    def write(first):
        for event in range(20_000):
            state.update(event % 2, 0.5, key=first + event // 200)

    writers = [threading.Thread(target=write, args=(first,)) for first in (0, 50)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        snapshot = state.copy()
        assert sum(counts(snapshot).values()) == snapshot.count
    assert sum(counts(state).values()) == 40_000


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_avoidable_loss_puts_a_broken_slice_above_one_with_many_positives(kind):
    random = np.random.default_rng(0)
    keys = random.choice(["rich", "plain", "broken"], 60_000)
    logits = np.where(keys == "rich", -1.0, -3.5) + random.normal(size=len(keys))
    scores = 1 / (1 + np.exp(-logits))
    labels = (random.random(len(keys)) < scores).astype(int)
    scores[keys == "broken"] = random.permutation(scores[keys == "broken"])
    if kind == "binary":
        state = sm.Sliced(sm.BinaryMetrics())
        state.update_many(labels, scores, key=keys)
    else:
        state = sm.Sliced(sm.MulticlassMetrics([0, 1]))
        state.update_many(labels, np.column_stack((1 - scores, scores)), key=keys)
    rows = pd.DataFrame({"key": keys, "label": labels})
    rates = rows.groupby("key").label.transform("mean")
    rows["loss"], rows["base"] = (-np.log(np.where(labels, p, 1 - p)) for p in (scores, rates))
    shares = rows.groupby("key")[["loss", "base"]].sum() / rows[["loss", "base"]].sum()
    assert dict(state.avoidable_loss()) == pytest.approx((shares.loss - shares.base).to_dict())
    assert (state.avoidable_loss()[0][0], state.excess_loss()[0][0]) == ("broken", "rich")


def test_excess_loss_and_the_frame_match_pandas():
    y, p, key = events(3000, 6)
    p[key == 4] = 1 - p[key == 4]
    state = fed(sm.Sliced(sm.BinaryMetrics(), by="campaign"), y, p, key=key)
    loss = pd.Series(-np.log(np.where(y, p, 1 - p))).groupby(key)
    expected = loss.sum() / loss.sum().sum() - loss.size() / len(y)
    assert state.excess_loss()[0][0] == 4
    assert dict(state.excess_loss()) == pytest.approx(expected.to_dict())
    frame = state.to_frame().set_index("campaign")
    assert frame["excess_loss"].to_dict() == pytest.approx(expected.to_dict())
    assert frame["log_loss"].to_dict() == pytest.approx(loss.mean().to_dict())
    assert state.to_frame("polars")["count"].sum() == len(y)


def test_a_report_row_holds_what_the_slices_own_report_does():
    y, p, key = events(3000, 4)
    state = fed(sm.Sliced(sm.BinaryMetrics(max_bins=64)), y, p, key=key)
    for row in state.report().to_dict()["slices"]:
        own = state[row["key"]].report().to_dict()
        for name in ("count", "skipped", "roc_auc_bounds", *sm.BinaryMetrics.FIGURES):
            assert row[name] == own[name]
        # On some processors, NumPy's `exp` and the C library's differ in the last digit.
        assert row["intervals"] == {
            name: pytest.approx(ends, rel=1e-14) for name, ends in own["intervals"].items()
        }


def test_other_templates_take_their_own_arguments():
    classes = fed(sm.Sliced(sm.ConfusionMatrix()), list("xyz"), list("xyx"), key=[1, 1, 2])
    assert (classes[1].accuracy(), classes[2].accuracy()) == (1.0, 0.0)
    assert classes.excess_loss()[0][0] == 2
    recent = fed(sm.Sliced(sm.Rolling(sm.BinaryMetrics(), 2)), [0, 1, 1], [0.9] * 3, key="a")
    assert sm.from_bytes(recent.to_bytes()).report().tables["slices"].rows[0]["accuracy"] == 1.0
    fading = sm.Sliced(sm.Decayed(sm.BinaryMetrics(), "1h"))
    fading.update(0, 0.9, key="a", time=0)
    fading.update_many([1], [0.9], key=["a"], time=[3600])
    assert fading["a"].current().accuracy() == pytest.approx(2 / 3)


@pytest.mark.parametrize("max_bins", [2, 5, 64])
def test_slices_of_real_scores_get_the_bins_that_they_would_alone(max_bins):
    y, p, key = events(4000, 6)
    scores = np.tan(3 * p - 1) * 10.0 ** (key * 50)
    template = sm.BinaryMetrics(score_type="rank", max_bins=max_bins)
    state = fed(sm.Sliced(template), y[:9], scores[:9], key=key[:9])
    for name, each in fed(state, y[9:], scores[9:], key=key[9:]).items():
        assert_same(each, fed(template.empty(), y[key == name], scores[key == name]))


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_a_numpy_date_is_one_slice_however_it_is_given(unit):
    days = np.array(["2025-01-01"] * 2, f"M8[{unit}]")
    state = sm.Sliced(sm.BinaryMetrics())
    state.update(1, 0.5, key=days[0])
    for key in (days, list(days), pa.array(days), [None, days[0]]):
        state.update_many([0, 1], [0.2, 0.7], key=key)
    assert (state[days[0]].count, len(state)) == (8, 2)


def test_slices_of_grouped_auc_show_it_first():
    state = sm.Sliced(sm.GroupedAUC())
    state.update_many([0, 1], [0.2, 0.7], group=["ann", "ann"], key="a")
    assert list(state.report().tables["slices"].columns)[2] == "grouped_auc"
