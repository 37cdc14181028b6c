"""Future timestamps of every kind, in everything that follows event time."""

import itertools

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.streams.times import SECOND
from streammetrics.streams.watermark import NEVER, Watermark

START, HOUR, DAY, YEAR = 1_735_689_600, 3600, 86_400, 31_536_000
SCATTERED = -1  # each outlier is ahead by its own distance, up to a year


def feed(rate, size, share, ahead, seed=0):
    """Poisson arrivals in seconds, of which a share is stamped ahead; and which those are."""
    rng = np.random.default_rng(seed)
    times = START + rng.exponential(1 / rate, size).cumsum()
    is_bad = np.zeros(size, bool)
    is_bad[rng.choice(size, max(round(share * size), 2), replace=False)] = True
    distance = rng.uniform(HOUR, YEAR, size) if ahead == SCATTERED else ahead
    return times + is_bad * distance, is_bad


def send(state, times, is_bad=None, parts=1):
    """The good events are predicted perfectly, and the bad ones wrongly."""
    labels = np.arange(len(times)) % 2
    scores = np.where(labels == (0 if is_bad is None else is_bad), 0.1, 0.9)
    for rows in np.array_split(np.arange(len(times)), parts):
        state.update_many(labels[rows], scores[rows], time=times[rows])
    return state


def live(**settings):
    return sm.Windowed(sm.BinaryMetrics(), "1m", **{"lateness": "10s"} | settings)


def microseconds(times):
    return (times * SECOND).astype(np.int64)


@pytest.mark.parametrize("rate", [1, 30, 1000])
@pytest.mark.parametrize("share", [0, 0.005, 0.04])
def test_future_stamps_make_almost_nothing_late(rate, share):
    for seed, ahead in enumerate([20, 100, 135, HOUR, YEAR, SCATTERED]):
        times, is_bad = feed(rate, max(200 * rate, 5000), share, ahead, seed)
        watermark = Watermark(60 * SECOND, 10 * SECOND, 130 * SECOND)
        assert watermark.observe(microseconds(times)).mean() < 0.003
        assert abs(watermark.now / SECOND - times[~is_bad].max()) < 10 / rate


@pytest.mark.parametrize("seed", range(6))
def test_batching_and_restarts_change_nothing(seed):
    rng = np.random.default_rng(seed)
    times, _ = feed(2, 2000, 0.03, rng.choice([90, DAY]), seed)
    times[500:600] += YEAR
    times[1500:] += DAY
    times = microseconds(times - rng.uniform(0, 20, len(times)))
    lengths = 60 * SECOND, 5 * SECOND, 125 * SECOND
    whole, dumped, late = Watermark(*lengths), [NEVER], []
    for part in np.split(times, [1, 2, *np.sort(rng.integers(2, len(times), 300))]):
        watermark = Watermark(*lengths, dumped)
        late += watermark.observe(part).tolist()
        dumped = watermark.dump()
    assert (late, dumped) == (whole.observe(times).tolist(), whole.dump())
    assert abs(whole.now - np.median(times[-20:])) < 20 * SECOND


@pytest.mark.parametrize("rate", [0.002, 0.1, 1, 100])
@pytest.mark.parametrize("place", [0, 1, 1000])
def test_three_stamps_a_year_ahead_make_nothing_late(rate, place):
    times = START + np.arange(1500) / rate
    times[place : place + 3] += YEAR
    state, handed = live(retention="1h"), 0
    for part in np.split(times, [1, 2, 3, 4, 1001, 1002, 1003]):
        handed += sum(window.count for _, window in send(state, part).pop_closed())
    assert (state.late, state.set_aside) == (0, 3)
    state.advance(times[-1] + 70)
    assert handed + sum(window.count for _, window in state.pop_closed()) == 1497


@pytest.mark.parametrize("parts", [3, 200])
def test_a_long_jump_is_undone_and_no_window_is_handed_over_twice(parts):
    times = START + np.arange(3000.0)
    times[1000:1100] += YEAR
    state, alerts, starts = live(retention="5m"), sm.Alerts(), []
    watched = state.empty()
    for part in (*np.array_split(times[:1100], parts), *np.array_split(times[1100:], parts)):
        starts += [start.timestamp() - START for start, _ in send(state, part).pop_closed()]
        state = sm.from_bytes(state.to_bytes())
        alerts.watch(send(watched, part))
    assert state.late <= 100 and len(set(starts)) == len(starts)
    assert starts[-29:] == list(range(1200, 2940, 60))
    assert alerts.last_window.timestamp() == START + 2880


def test_a_backfill_from_before_a_real_gap_is_late_and_reopens_nothing():
    state = send(live(), START + np.r_[:2000, DAY : DAY + 200].astype(float))
    closed = state.closed_until
    send(state, START - DAY + np.arange(1000.0))
    assert (state.late, state.closed_until) == (1000, closed)


@pytest.mark.parametrize(("before", "after"), list(itertools.product([0.01, 1, 100], repeat=2)))
@pytest.mark.parametrize("gap", [0, 3 * DAY])
def test_a_gap_or_a_change_of_pace_is_followed(before, after, gap):
    first = START + np.arange(3000) / before
    times = np.r_[first, first[-1] + gap + np.arange(1, 1000) / after]
    watermark = Watermark(60 * SECOND, 10 * SECOND, 130 * SECOND)
    assert not watermark.observe(microseconds(times)).any()
    assert watermark.now == microseconds(times)[-1]


@pytest.mark.parametrize(
    ("rate", "share", "ahead", "parts"),
    [
        (1000, 0, HOUR, 1),
        (1000, 0, 600, 110),
        (10, 0, HOUR, 7),
        (100, 0.03, 400, 30),
        (10, 0.005, HOUR, 50),
        (10, 0.04, YEAR, 11),
        (30, 0.02, SCATTERED, 5),
    ],
)
def test_future_stamps_do_not_outweigh_a_decayed_feed(rate, share, ahead, parts):
    times, is_bad = feed(rate, 110_000, share, ahead)
    now = times[~is_bad].max()
    weights = np.where(times <= now, 0.5 ** (np.maximum(now - times, 0) / 60), 0)
    expected = 1 - weights[is_bad].sum() / weights.sum()
    order = np.random.default_rng(0).permutation(len(times))
    whole = send(sm.Decayed(sm.BinaryMetrics(), "1m"), times, is_bad, parts)
    shards = (send(whole.empty(), times[r], is_bad[r], parts) for r in np.array_split(order, 2))
    for state in (whole, sum(sm.from_bytes(shard.to_bytes()) for shard in shards)):
        # Those in the watermark's own pane, up to two half-lives ahead, cannot be left out.
        assert state.current().accuracy() == pytest.approx(expected, abs=3.5 * share + 1e-4)
        assert state.current().roc_auc() > 0.9999 - 4.5 * share


@pytest.mark.parametrize("every", [5, 60, 600])
def test_a_feed_that_falls_to_a_trickle_is_followed_after_a_few_events(every):
    busy, trickle = START + np.arange(60_000) / 10, START + 6000 + every * np.arange(1, 200.0)
    decayed = send(sm.Decayed(sm.BinaryMetrics(), "1m"), busy)
    windowed = send(live(lateness=None), busy)
    for end in (10, 30, 199):
        times = np.r_[busy, trickle[:end]]
        for state in (decayed, windowed):
            send(state, times[state.count :])
        weight = (0.5 ** ((times[-1] - times) / 60)).sum()
        for state in (decayed, sm.from_bytes(decayed.to_bytes()), decayed.empty() + decayed):
            assert (state.set_aside, state.current().total_weight) == (0, pytest.approx(weight))
        for state in (windowed, sm.from_bytes(windowed.to_bytes())):
            assert state.last("1m").count == np.count_nonzero(times >= times[-1] // 60 * 60)


@pytest.mark.parametrize("ahead", [600, YEAR, SCATTERED])
def test_future_stamps_expire_no_window_and_are_not_the_last_ones(ahead):
    times, is_bad = feed(10, 30_000, 0.02, ahead)
    end = times[~is_bad].max() // 60 * 60 + 60
    for parts in (1, 9):
        state = send(live(lateness=None, retention="5m"), times, parts=parts)
        recent = np.count_nonzero((end - 240 <= times) & (times < end))
        assert state.between(end - 240, end).count == recent
        assert state.last("4m").count > 0.6 * recent


@pytest.mark.parametrize(
    ("rate", "share", "ahead", "burst", "batch"),
    [
        (0.1, 0, YEAR, 3, 1),
        (10, 0.005, 130, 0, 50),
        (10, 0.04, 500, 0, 3000),
        (10, 0.04, SCATTERED, 0, 20),
        (200, 0, 3 * DAY, 2000, 500),
    ],
)
def test_future_labels_time_out_no_prediction(rate, share, ahead, burst, batch):
    size = round(1500 * rate)
    times, is_bad = feed(rate, size, share, ahead)
    shown, ids = START - 590 + np.arange(size) / rate, np.arange(size)
    times = np.where(is_bad, times, shown + 590)
    times[size // 2 : size // 2 + burst] += ahead
    join = sm.LabelJoin(sm.BinaryMetrics(), "10m", "negative")
    join.add_predictions(ids, np.full(size, 0.5), time=shown)
    for rows in np.array_split(ids, size // batch):
        join.add_labels(rows, 1, time=times[rows])
    assert join.counts["missed_labels"] == 0
    assert join.counts["timed_out"] <= np.count_nonzero(times > shown + 600)
    assert abs(join.clock.timestamp() - (shown[-1] + 590)) < 30 / rate


@pytest.mark.parametrize("dumped", [[], [0] * 4, [0] * 9 + [-1], [2**62] + [0] * 9, ["0"] * 10])
def test_a_malformed_watermark_is_refused(dumped):
    with pytest.raises(ValueError, match=r"malformed|calendar|int"):
        Watermark(1, 0, 0, dumped)
