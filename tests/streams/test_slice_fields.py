"""Each field alone, combinations of fields, and keys that come and go, against brute force."""

import csv
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.core import codec
from streammetrics.render.export import to_csv

OVERFLOW = sm.Sliced.OVERFLOW
FIELDS = ["country", "device", "campaign"]
TEMPLATES = [sm.BinaryMetrics(), sm.ScoreHistogram()]


def traffic(seed, campaigns, size=1500):
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 50, size) / 50
    keys = [rng.zipf(1.5, size) % 9, rng.integers(3, size=size), rng.zipf(1.2, size) % campaigns]
    return (rng.random(size) < p).astype(int), p, np.column_stack(keys)


def scattered(empty, y, p, key, seed):
    """The events in batches and alone, over shards that are saved, loaded and merged."""
    rng = np.random.default_rng(seed)
    shards = [empty.empty() for _ in range(rng.integers(1, 5))]
    for rows in np.split(np.arange(len(y)), np.sort(rng.integers(len(y), size=12))):
        shard = shards[place := rng.integers(len(shards))]
        if len(rows) < 30:
            for row in rows:
                shard.update(y[row], p[row], key=key[row].tolist())
        else:
            shard.update_many(y[rows], p[rows], key=key[rows])
        shards[place] = sm.from_bytes(shard.to_bytes())
    while len(shards) > 1:
        shards.append(shards.pop(rng.integers(len(shards))) + shards.pop(0))
    return sm.from_bytes(shards[0].to_bytes())


def counts(state):
    return {key: each.count for key, each in state.items()}


def assert_honest(state, truth):
    """No slice has too many events, and one that has too few is marked."""
    found = counts(state)
    assert sum(found.values()) == state.count == truth.total()
    for key in found.keys() - {OVERFLOW}:
        assert found[key] == truth[key] or (found[key] < truth[key] and key in state.incomplete)


@pytest.mark.parametrize("template", TEMPLATES, ids=type)
@pytest.mark.parametrize("seed", range(4))
def test_a_field_alone_is_exact_though_the_cross_overflows(template, seed):
    y, p, key = traffic(seed, campaigns=12)
    state = scattered(sm.Sliced(template, 12, by=FIELDS, pinned=[(8, 2, 11)]), y, p, key, seed)
    assert OVERFLOW in state
    for field, column in zip(FIELDS, key.T, strict=True):
        rolled = state.rollup(field)
        assert counts(rolled) == Counter(column.tolist()) and not rolled.incomplete
        for value in column[:4].tolist():
            rows, chosen = column == value, state.where({field: value})
            assert counts(chosen.rollup(field)) == {value: rows.sum()} and not chosen.is_partial
            for found in (rolled[value], chosen):
                assert found.overall().roc_auc() == pytest.approx(roc_auc_score(y[rows], p[rows]))


@pytest.mark.parametrize("max_slices", [0, 5, 40, 10_000])
@pytest.mark.parametrize("seed", range(3))
def test_every_combination_is_whole_or_says_that_it_may_not_be(seed, max_slices):
    y, p, key = traffic(seed, campaigns=200)
    state = scattered(sm.Sliced(sm.BinaryMetrics(), max_slices, by=FIELDS), y, p, key, seed)
    assert_honest(state, Counter(map(tuple, key.tolist())))
    for places in (list(each) for n in (1, 2, 3) for each in combinations([2, 0, 1], n)):
        fields, rows = [FIELDS[at] for at in places], list(map(tuple, key[:, places].tolist()))
        truth = Counter(rows)
        assert_honest(state.rollup(*fields), truth if len(places) > 1 else Counter(key[:, *places]))
        for values in rows[:6]:
            chosen = state.where(dict(zip(fields, values, strict=True)))
            assert chosen.count <= truth[values]
            assert chosen.count == truth[values] or chosen.is_partial
            assert chosen.is_partial <= (OVERFLOW in state)
            assert sm.from_bytes(chosen.to_bytes()).is_partial == chosen.is_partial
            if not chosen.is_partial:
                own = key[(key[:, places] == values).all(axis=1)]
                assert_honest(chosen.rollup("campaign"), Counter(own[:, 2]))
    assert chosen.is_partial == ("may lack events" in " ".join(chosen.report().notes))


@pytest.mark.parametrize("order", ["shuffled", "rising", "falling"])
@pytest.mark.parametrize("seed", range(5))
def test_no_key_misses_more_than_its_share_of_the_events(seed, order):
    y, p, key = traffic(seed, campaigns=400, size=4000)
    key = key[:, 2]
    if order != "shuffled":
        key = np.sort(key) if order == "rising" else -np.sort(-key)
    state = scattered(sm.Sliced(sm.BinaryMetrics(), 40, pinned=[33]), y, p, key, seed)
    found, truth = counts(state), Counter(key.tolist())
    assert_honest(state, truth)
    assert max(count - found.get(name, 0) for name, count in truth.items()) <= len(y) / (40 - 4 + 1)
    assert found[33] == truth[33] and len(state) == 42


@pytest.mark.parametrize("by", [["campaign"], ["campaign", "device"]])
def test_a_new_campaign_is_listed_whole_however_many_came_before(by):
    rng, state = np.random.default_rng(0), sm.Sliced(sm.BinaryMetrics(), 100, by=by)
    for day in range(60):
        campaign = np.append(rng.integers(20 * day, 20 * day + 40, 2000), [-1] * 300 * (day >= 55))
        key = {"campaign": campaign.astype(int), "device": rng.integers(3, size=len(campaign))}
        state.update_many(np.ones(len(campaign)), np.full(len(campaign), 0.5), key=key)
    assert state.rollup("campaign")[-1].count == state.where(campaign=-1).count == 1500


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("by", [["campaign"], ["campaign", "country"]])
def test_a_campaign_that_trickles_in_need_not_outgrow_the_old_ones_first(by, is_merged):
    rng, state = np.random.default_rng(0), sm.Sliced(sm.BinaryMetrics(), 100, by=by)

    def add(campaign, trials):
        key = {"campaign": campaign, "country": rng.zipf(1.5, len(campaign)) % 30}
        target = state.empty() if is_merged else state
        target.update_counts(0 * campaign, trials, np.full(len(campaign), 0.5), key=key)
        if is_merged:
            state.merge(target)

    add(np.arange(100), rng.integers(3000, 5000, 100))
    for step in range(100):  # beside three small campaigns, and strays that come once
        add(np.array([-1, -2, -3, -4, 1000 + step]), [50, 5, 5, 5, 1])
    for step in range(100):
        add(np.array([2000 + step]), [500])
    assert 5000 / state.count < 0.011 and state.rollup("campaign")[-1].count >= 4950


@pytest.mark.parametrize("by", [["campaign"], ["campaign", "device"]])
@pytest.mark.parametrize("seed", range(3))
def test_only_keys_that_lost_events_are_marked(seed, by):
    y, p, key = traffic(seed, campaigns=30)
    key = key[np.argsort(key[:, 2] + np.arange(len(y)) % 9)][:, 2:0:-1][:, : len(by)]
    state = scattered(sm.Sliced(sm.BinaryMetrics(), 22, by=by), y, p, key, seed)
    assert OVERFLOW in state
    truth = Counter(tuple(row) if len(by) > 1 else row[0] for row in key.tolist())
    found = counts(state)
    assert state.incomplete == {x for x in found.keys() - {OVERFLOW} if found[x] < truth[x]}
    assert state.rollup(*by).incomplete == state.incomplete


def test_a_report_has_each_field_alone_in_every_format():
    y, p, key = traffic(2, campaigns=200)
    state = scattered(sm.Sliced(sm.BinaryMetrics(), 12, by=FIELDS), y, p, key, 2)
    report, truth = state.report(), Counter(key[:, 1].tolist())
    assert {row["key"]: row["count"] for row in report.to_dict()["slices_by_device"]} == truth
    rows = csv.DictReader(to_csv(report).splitlines())
    listed = [row for row in rows if row["part"] == "slices_by_device"]
    assert {int(row["key"]): int(row["count"]) for row in listed} == truth
    marked = next(row["name"] for row in report.tables["slices"].rows if row["incomplete"])
    for shown in (str(report), report.to_html()):
        assert all(f"Slices by {field}" in shown for field in FIELDS) and f"{marked} *" in shown


def test_skipped_events_and_aggregated_rows_count_towards_a_place():
    state = sm.Sliced(sm.BinaryMetrics(missing="skip"), 2)
    state.update_many([1] * 4, [0.5] * 4, key=list("aabb"))
    state.update_many([1] * 300, [np.nan] * 300, key="broken")
    state.update_counts([5], [100], [0.5], key=["summed"])
    state.update_many([1] * 4, [0.5] * 4, key="late")
    assert state.keys() == ["summed", "broken", OVERFLOW]


def test_an_overflow_that_was_saved_without_its_fields_marks_them(monkeypatch):
    y, p, key = traffic(0, campaigns=12)
    old = sm.Sliced(sm.BinaryMetrics(), 12)
    old.update_many(y, p, key=key)
    settings = old.settings | {"by": tuple(FIELDS)}
    monkeypatch.setattr(sm.Sliced, "settings", property(lambda _: settings))
    data = codec.encode(old)
    monkeypatch.undo()
    state, truth = sm.from_bytes(data), Counter(key[:, 1])
    assert_honest(state.rollup("device"), truth)
    assert state.where(device=1).is_partial
    state.update_many(y, p, key=key)
    assert_honest(sm.from_bytes(state.to_bytes()).rollup("device"), truth + truth)


def test_fields_stay_exact_inside_and_around_windows():
    y, p, key = traffic(1, campaigns=12)
    plain = sm.BinaryMetrics()
    outside = sm.Windowed(sm.Sliced(plain, 12, by=FIELDS), size=100)
    inside = sm.Sliced(sm.Windowed(plain, size=100), 12, by=FIELDS)
    for state in (outside, inside):
        for rows in np.array_split(np.arange(len(y)), 5):
            state.update_many(y[rows], p[rows], key=key[rows], time=1.7e9 + rows)
        assert counts(state.recent("1h").rollup("device")) == Counter(key[:, 1])
        assert state.where(device=2).count == np.sum(key[:, 1] == 2)


def test_slices_that_cannot_merge_keep_their_places():
    state = sm.Sliced(sm.Rolling(sm.BinaryMetrics(), 10), 1, by=["a", "b"])
    state.update_many([1], [0.5], key=[(1, 1)])
    state.flush()
    state.update_many([1] * 3, [0.5] * 3, key=[(2, 2)] * 3)
    assert counts(state) == {(1, 1): 1, OVERFLOW: 3}


def test_where_reads_values_as_they_are_shown_and_lists_the_fields_that_exist():
    state = sm.Sliced(sm.BinaryMetrics(), by=["site", "app"])
    state.update_many([1] * 3, [0.5] * 3, key=[(7, "a"), ("7", "a"), (None, "b")])
    assert [state.where(site=v).count for v in ("7", 7, None, "(missing)", 8)] == [2, 1, 1, 1, 0]
    with pytest.raises(sm.StreamMetricsError, match=r"'sight' is not a slice field.*site, app"):
        state.where(sight=7)
