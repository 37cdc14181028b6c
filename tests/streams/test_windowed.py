import time as system_time
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.streams import windowed
from tests.same import assert_same, assert_same_within_budget

START, DAY = 1_735_689_600, 86_400
TEMPLATES = pytest.mark.parametrize("template", [sm.BinaryMetrics(), sm.ScoreHistogram()], ids=type)


def events(seed, size=600, jitter=0):
    """Ten minutes, with a gap in them."""
    rng = np.random.default_rng(seed)
    p = rng.random(size)
    times = np.sort(rng.integers(0, 550, size))
    times += 50 * (times > 300) + rng.integers(0, jitter + 1, size)
    return rng, (rng.random(size) < p).astype(int), p, START + times


def feed(state, rng, y, p, **columns):
    """In order, in random batches and single events."""
    for rows in np.split(np.arange(len(y)), np.sort(rng.integers(0, len(y) + 1, 7))):
        if rng.random() < 0.6:
            state.update_many(y[rows], p[rows], **{name: c[rows] for name, c in columns.items()})
            continue
        for row in rows:
            state.update(y[row], p[row], **{name: c[row] for name, c in columns.items()})
    return state


def tick(state, seconds, **options):
    state.update_many(
        [1] * len(seconds), [0.5] * len(seconds), time=np.add(seconds, START), **options
    )
    return state


def counts(windows):
    return {int(start.timestamp()) - START: state.count for start, state in windows}


def rows_by_window(times, size, step):
    rows = defaultdict(list)
    for row, time in enumerate(times):
        for start in range(time // step * step, time - size, -step):
            rows[start].append(row)
    return dict(sorted(rows.items()))


def binary(**settings):
    return sm.Windowed(sm.BinaryMetrics(), **{"size": "1m"} | settings)


@TEMPLATES
@pytest.mark.parametrize(("size", "step"), [(60, 60), (120, 20), (50, 20)])
def test_shuffled_and_sharded_windows_equal_their_own_events(template, size, step):
    rng, y, p, times = events(size)
    shards = [
        feed(sm.Windowed(template, size, step), rng, y[rows], p[rows], time=times[rows])
        for rows in np.array_split(rng.permutation(len(y)), 3)
    ]
    whole = sum(sm.from_bytes(shard.to_bytes()) for shard in shards)
    expected = rows_by_window(times, size, step)
    assert [start.timestamp() for start, _ in whole.windows()] == list(expected)
    for (_, state), rows in zip(whole.windows(), expected.values(), strict=True):
        assert state.count == len(rows)
        if len(set(y[rows])) == 2:
            assert state.roc_auc() == pytest.approx(roc_auc_score(y[rows], p[rows]), abs=1e-12)
    assert whole.late == 0 and whole.pop_closed() == []
    assert whole.total().roc_auc() == pytest.approx(roc_auc_score(y, p), abs=1e-12)


@TEMPLATES
def test_nesting_in_either_order_gives_every_cell(template):
    rng, y, p, times = events(1, jitter=200)
    key = rng.choice(["a", "b", "c"], len(y))
    outer = feed(sm.Windowed(sm.Sliced(template), "5m"), rng, y, p, time=times, key=key)
    inner = feed(sm.Sliced(sm.Windowed(template, "5m")), rng, y, p, time=times, key=key)
    outer, inner = (sm.from_bytes((each + each.empty()).to_bytes()) for each in (outer, inner))
    for start, rows in rows_by_window(times, 300, 300).items():
        for name in "abc":
            own = [row for row in rows if key[row] == name]
            expected = template.empty()
            expected.update_many(y[own], p[own])
            assert_same(outer.between(start, start + 300)[name], expected)
            assert_same(inner[name].between(start, start + 300), expected)
    assert len(outer.to_frame()) == len(inner.to_frame()) == 9


@TEMPLATES
@pytest.mark.parametrize("step", [60, 20])
def test_lateness_equals_a_replay_and_each_window_is_handed_over_once(template, step):
    rng, y, p, _ = events(step)
    is_delayed = (rng.random(len(y)) < 0.25) & (np.arange(len(y)) > 50)
    times = START + np.arange(len(y)) - is_delayed * rng.integers(0, 50, len(y))
    newest = np.maximum.accumulate(times)
    on_time = (times // step + 1) * step + 10 > newest
    state, popped = sm.Windowed(template, 60, step, lateness=10, retention="2m"), []
    for rows in np.array_split(np.arange(len(y)), 4):
        popped += state.pop_closed()
        state = sm.from_bytes(feed(state, rng, y[rows], p[rows], time=times[rows]).to_bytes())
    popped += state.pop_closed()
    assert popped[-1][0].timestamp() == (newest[-1] - 70) // step * step
    state.advance(START + DAY)
    popped += state.pop_closed()
    expected = rows_by_window(times[on_time], 60, step)
    assert [(start.timestamp(), each.count) for start, each in popped] == [
        (start, len(rows)) for start, rows in expected.items()
    ]
    assert state.late == np.count_nonzero(~on_time) > 0
    assert (state.count, state.expired) == (len(y), np.count_nonzero(on_time))
    assert state.pop_closed() == state.windows() == []


def test_asking_after_every_event_hands_a_window_over_as_it_closes():
    state, handed = binary(lateness="10s"), []
    for second in range(200):
        state.update(1, 0.5, time=START + second)
        handed += [(second, each.count) for _, each in state.pop_closed()]
    assert handed == [(70, 60), (130, 60), (190, 60)]
    assert counts(state.windows()) == {0: 60, 60: 60, 120: 60, 180: 20}


@pytest.mark.parametrize("place", [0, 1, 50])
@pytest.mark.parametrize("lateness", ["0s", "1h"])
def test_one_wild_timestamp_is_set_aside_and_closes_nothing(place, lateness):
    seconds = list(range(100))
    seconds.insert(place, DAY)
    state = tick(binary(lateness=lateness, retention="5m"), seconds)
    assert (state.count, state.set_aside, state.late, state.expired) == (101, 1, 0, 0)
    assert counts(state.windows()) == {0: 60, 60: 40}
    assert state.last("1m").count == 40
    assert "ahead of the feed" in " ".join(state.report().notes)


def test_a_feed_that_resumes_after_a_day_goes_on_and_loses_nothing():
    state = tick(binary(lateness="5s"), [*range(100), *range(DAY, DAY + 70)])
    assert counts(state.pop_closed()) == {0: 60, 60: 40, DAY: 60}
    assert (state.set_aside, state.late) == (0, 0)


def test_a_sparse_feed_keeps_every_window_and_still_closes_them():
    state = tick(binary(lateness=0), [day * DAY for day in range(8)])
    assert len(state.windows()) == 8 and len(state.pop_closed()) == 7


def test_endless_wild_timestamps_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(windowed, "MAX_PANES_AHEAD", 5)
    state = tick(binary(lateness=0), [0, *(t for day in range(1, 50) for t in (day * DAY, 1))])
    assert (state.set_aside, len(state._panes)) == (49, 6)


@pytest.mark.parametrize("seed", range(3))
def test_retention_without_lateness_is_free_of_order_shards_and_a_wild_time(seed):
    rng, y, p, times = events(seed)
    times[0] = START + DAY
    settings = {"size": 60, "step": 30, "retention": "3m"}
    orders = np.argsort(times), np.argsort(-times), rng.permutation(len(y))
    whole = feed(binary(**settings), rng, y, p, time=times)
    expected = rows_by_window(times, 60, 30)
    kept = {start - START: len(rows) for start, rows in expected.items() if start >= START + 390}
    assert counts(whole.windows()) == kept
    for order in orders:
        parts = np.array_split(order, 3)
        assert_same(
            sum(feed(binary(**settings), rng, y[r], p[r], time=times[r]) for r in parts), whole
        )


def test_a_sum_of_shards_shows_no_window_that_one_of_them_has_dropped():
    ahead, behind = (binary(lateness=0, retention="2m") for _ in range(2))
    assert len(tick(ahead, range(600)).pop_closed()) == 9
    tick(behind, range(500))
    for whole in (ahead + behind, behind + ahead):
        assert counts(whole.windows()) == {420: 120, 480: 80, 540: 60}
        assert (whole.count, whole.expired) == (1100, 840)
        with pytest.raises(sm.StreamMetricsError, match="retention"):
            whole.between(START, START + 600)


def test_merging_closes_nothing_and_keeps_popped_windows():
    ahead, behind = tick(binary(lateness=0), range(600)), tick(binary(lateness=0), range(30))
    ahead.pop_closed()
    assert behind.merge(ahead).pop_closed() == []
    tick(behind, [31])
    assert counts(behind.windows()) == dict.fromkeys(range(0, 600, 60), 60) | {0: 91}
    assert behind.late == 0


def test_memory_levels_off_with_a_retention_and_no_reader():
    state, sizes = binary(lateness=0, retention="5m"), []
    for hour in range(5):
        sizes.append(tick(state, range(3600 * hour, 3600 * hour + 3600, 10)).nbytes)
    assert sizes[1] == sizes[-1] and len(state.windows()) == 6


@pytest.mark.parametrize("nest", ["windows outside", "slices outside"])
def test_a_following_clock_moves_only_by_advance(nest):
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), "1m", lateness=0)
    if nest == "slices outside":
        state = sm.Sliced(binary(lateness=0))
    state.follow_clock()
    tick(state, [10, 70, 80, 130, 20], key="a").advance(START + 60)
    tick(state, [30], key="new")
    report = state.report().to_dict()
    told = [(row["count"], row["closed"], row["provisional"]) for row in report["windows"]]
    assert told == [(2, True, False), (2, False, True), (1, False, True)]
    assert report["late"] == 1
    assert nest == "windows outside" or state["new"].late == 1


def test_a_batch_makes_no_windows_that_retention_would_drop_at_once(monkeypatch):
    monkeypatch.setattr("streammetrics.streams.windowed.MAX_PANES", 100)
    state = tick(binary(retention="5m"), range(0, 60_000, 30))
    assert ([each.count for _, each in state.windows()], state.expired) == ([2] * 6, 1988)


def test_last_and_between():
    state = tick(binary(), range(150))
    assert [state.last(length).count for length in ("1m", "2m", "1h")] == [30, 90, 150]
    assert state.between("2025-01-01T00:01", "2025-01-01T00:02").count == 60
    assert state.between(0, 60).count == binary().last("1h").count == 0
    state.advance(START + 240)
    assert state.last("2m").count == 30


def test_windows_ignore_the_local_zone_and_equal_times_both_count(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        system_time.tzset()
        state = binary(size="1d")
        state.update(1, 0.5, time=datetime(2025, 1, 1, 3))
        state.update_many([0], [0.5], time=["2025-01-01 03:00"])
        windows = [(start, each.count) for start, each in state.windows()]
    system_time.tzset()
    assert windows == [(datetime(2025, 1, 1, tzinfo=UTC), 2)]


@TEMPLATES
def test_missing_times_and_aggregated_rows_are_accounted_for(template):
    state = sm.Windowed(sm.Sliced(type(template)(missing="skip")), "1m", lateness=0)
    state.update(1, 0.5, key="a", time=None)
    state.update_counts([1] * 4, [10] * 4, [0.5] * 4, key="a", time=[60, 70, None, 0])
    state.update_counts(1, 5, 0.5, key="b", time=75)
    assert (state.count, state.skipped, state.late, state.last("1m").count) == (35, 2, 10, 25)


def test_cells_get_fewer_bins_while_totals_keep_theirs():
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), "1m")
    tick(state, np.arange(6000) // 2, key=np.arange(6000) % 100)
    window = sm.from_bytes(state.to_bytes()).windows()[0][1]
    assert (window.part_bins, window.total().max_bins) == (256, 16384)
    assert state.total().total().max_bins == 16384


def test_refusals_name_their_cause_and_change_nothing():
    state = tick(binary(size="1s"), [0])
    before = state.to_bytes()
    refusals = {
        r"time\[1\].*missing": lambda: state.update_many([1, 1], [0.5, 0.5], time=[5, None]),
        "ISO 8601": lambda: state.update(1, 0.5, time="01/02/2025"),
        "needs time=": lambda: state.update(1, 0.5),
        "needs slices": lambda: state.update(1, 0.5, time=0, key="a"),
        "more than 1,000,000 windows": lambda: tick(state, np.arange(1_000_001)),
        "size": lambda: state.merge(binary()),
        "step at most size": lambda: binary(step="2m"),
        "less than one window": lambda: binary(retention=24),
        "cannot hold another": lambda: sm.Windowed(sm.Sliced(binary())),
    }
    for cause, refused in refusals.items():
        with pytest.raises((sm.StreamMetricsError, TypeError), match=cause):
            refused()
    assert state.to_bytes() == before


@pytest.mark.parametrize("shuffled", [False, True])
def test_thousands_of_cells_at_rest_are_small_and_still_right(shuffled, monkeypatch):
    monkeypatch.setattr("streammetrics.streams.sliced.BYTES_TO_PACK", 0)
    rng, y, p, times = events(5, size=40_000)
    key = rng.zipf(1.2, len(y)) % 2000
    p[rng.random(len(y)) < 0.01] = np.nan
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(missing="skip")), "1m")
    reused = np.empty(1000)
    for rows in np.split(rng.permutation(len(y)) if shuffled else np.arange(len(y)), 40):
        reused[:] = p[rows]
        state.update_many(y[rows], reused, key=key[rows], time=times[rows])
    awake = sum(window.nbytes for _, window in state.windows() if window.keys())
    assert state.nbytes - state.total().nbytes < 0.8 * awake
    for whole in (state, sm.from_bytes(state.to_bytes()), state.empty() + state):
        for start, window in whole.windows():
            own = times // 60 == start.timestamp() // 60
            assert len(window) == len(set(key[own]))
            for name in (1, key[own][-1]):
                expected = sm.BinaryMetrics(max_bins=256, missing="skip")
                expected.update_many(y[own & (key == name)], p[own & (key == name)])
                assert_same_within_budget(window[name], expected)


def test_with_no_lateness_a_wild_time_does_not_become_the_last_hour():
    state = tick(binary(), [DAY, *range(150)])
    assert state.last("1h").count == 150
    assert tick(state, [DAY + 1, DAY + 2]).last("1h").count == 150
    assert tick(state, range(DAY + 3, DAY + 30)).last("1h").count == 30
    assert tick(binary(), [0, 1, 2, DAY]).last("1h").count == 1


def test_slices_outside_hand_over_their_own_windows_once():
    state = tick(sm.Sliced(binary(lateness=0)), [0, 10, 70, 20], key=list("aaab"))
    assert {key: counts(closed) for key, closed in state.pop_closed().items()} == {"a": {0: 2}}
    assert state.pop_closed() == {}


def test_a_wild_time_is_not_the_last_hour_of_a_live_feed_even_for_a_moment():
    state = tick(binary(lateness="10s"), [*range(500), DAY])
    assert state.last("1h").count == 500


def test_windows_of_a_rolling_state_account_for_late_events_and_invent_no_expired_ones():
    state = sm.Windowed(sm.Rolling(sm.BinaryMetrics(), 2), "1m", lateness=0)
    tick(state, [1, 2, 61, 62]).update(1, 0.5, time=START + 3)
    assert (state.late, state.expired) == (1, 0)
