import pickle
import uuid
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streammetrics as sm
from streammetrics.streams.join_ids import siphash
from tests.streams.sqlite_store import SqliteStore

MINUTE = 60
TIMEOUT = 100


class Recorder:
    """A sink that is no accumulator."""

    def __init__(self):
        self.events = []

    def update_many(self, y_true, y_score, sample_weight=None, *, time, key):
        seconds = time.astype("M8[s]").astype(int)
        self.events += zip(*(c.tolist() for c in (y_true, y_score, seconds)), key, strict=True)


def feeds(rng, size):
    """Both feeds in order of time, with ties, repeats, corrections, strays, and skewed clocks."""
    times = np.sort(rng.integers(0, 10 * TIMEOUT, size)).tolist()
    predictions = [
        (f"id{i}", rng.random(), time, "abc"[i % 3], rng.random() > 0.1)
        for i, time in enumerate(times)
    ]
    labels = [(f"stray{i}", 1, int(rng.integers(10 * TIMEOUT))) for i in range(size // 10)]
    for id, _, time, *_ in predictions[:]:
        if rng.random() < 0.1:
            predictions.append((id, 0.5, time + int(rng.integers(TIMEOUT)), "a", True))
        for _ in range(rng.integers(4)):
            delay = rng.choice([0, TIMEOUT, TIMEOUT + 1, rng.integers(-2 * TIMEOUT, 4 * TIMEOUT)])
            labels.append((id, int(rng.integers(2)), time + int(delay)))
    return sorted(predictions, key=lambda row: row[2]), sorted(labels, key=lambda row: row[2])


def brute_force(predictions, labels, on_timeout, end):
    first, counts, outcome, delays = {}, Counter(), {}, {}
    for id, *rest in predictions:
        counts["duplicate_predictions"] += id in first
        first.setdefault(id, rest)
    for id, label, time in labels:
        delay = time - first[id][1] if id in first and first[id][3] else np.inf
        if not -TIMEOUT <= delay <= 2 * TIMEOUT:
            counts["unmatched_labels"] += 1
            continue
        delays.setdefault(id, max(delay, 0))
        if outcome.get(id) == label:
            counts["duplicate_labels"] += 1
        elif delay > TIMEOUT:
            counts["late_labels"] += 1
        else:
            counts["corrected_labels" if id in outcome else "accepted_labels"] += 1
            outcome[id] = label
    events = []
    for id, (score, time, key, observable) in first.items():
        if not observable or time + TIMEOUT > end:
            counts["pending" if observable else "unobservable"] += 1
            continue
        counts["matched" if id in outcome else "timed_out"] += 1
        if id in outcome or on_timeout == "negative":
            events.append((outcome.get(id, 0), score, time, key))
    return events, counts, sorted(delays.values())


def add_predictions(join, rows):
    if len(rows) == 1:
        id, score, time, key, observable = rows[0]
        join.add_prediction(id, score, time=time, key=key, observable=observable)
    else:
        ids, scores, times, keys, observable = map(list, zip(*rows, strict=True))
        join.add_predictions(ids, scores, time=times, key=keys, observable=observable)


def add_labels(join, rows):
    if len(rows) == 1:
        join.add_label(*rows[0][:2], time=rows[0][2])
    else:
        ids, labels, times = map(list, zip(*rows, strict=True))
        join.add_labels(ids, labels, time=times)


def interleaved(rng, predictions, labels, most):
    """Calls that deliver both feeds, with either one far ahead or neither."""
    queues, lead = [list(predictions), list(labels)], rng.choice([0, 0.5, 0.5, 1])
    while any(queues):
        side = int(rng.random() < lead) if all(queues) else int(not queues[0])
        size = rng.choice([1, rng.integers(1, most)])
        rows, queues[side] = queues[side][:size], queues[side][size:]
        yield (add_predictions, add_labels)[side], rows


def assert_as_brute_force(join, predictions, labels, end):
    join.advance(end)
    events, counts, delays = brute_force(predictions, labels, join.settings["on_timeout"], end)
    assert join.sink.events == events
    inner = ("predictions", "labels", "waiting_labels", "remembered")
    assert {name: n for name, n in join.counts.items() if n and name not in inner} == +counts
    assert (join.counts["predictions"], join.counts["labels"]) == (len(predictions), len(labels))
    for q in (0.3, 0.9, 1):
        exact = np.quantile(delays, q, method="inverted_cdf")
        assert exact <= join.delay_quantile(q) <= exact * 1.032 + 2e-6


@pytest.mark.parametrize("seed", range(24))
def test_any_batching_and_interleaving_gives_the_brute_force_join(seed):
    rng = np.random.default_rng(seed)
    predictions, labels = feeds(rng, 150)
    labels = [row for row in labels if row[2] <= 10 * TIMEOUT]
    join = sm.LabelJoin(Recorder(), TIMEOUT, ("negative", "unknown")[seed % 2])
    for add, rows in interleaved(rng, predictions, labels, 40):
        add(join, rows)
        if rng.random() < 0.1:
            join = pickle.loads(pickle.dumps(join))
    assert_as_brute_force(join, predictions, labels, 10 * TIMEOUT)


@pytest.mark.parametrize("seed", range(3))
def test_tables_that_grow_and_shed_rows_lose_nothing(seed):
    rng = np.random.default_rng(seed)
    predictions, labels = feeds(rng, 8000)
    join = sm.LabelJoin(Recorder(), TIMEOUT, "negative")
    for add, rows in interleaved(rng, predictions, labels, 900):
        add(join, rows)
    assert_as_brute_force(join, predictions, labels, 20 * TIMEOUT)


@pytest.mark.parametrize("seed", range(4))
def test_a_database_can_hold_the_rows_across_restarts(seed):
    rng = np.random.default_rng(seed)
    predictions, labels = feeds(rng, 150)
    sink, store = Recorder(), SqliteStore()
    join = sm.LabelJoin(sink, TIMEOUT, "negative", store=store)
    for add, rows in interleaved(rng, predictions, labels, 40):
        add(join, rows)
        checkpoint = join.checkpoint()
        join = sm.LabelJoin(sink, TIMEOUT, "negative", store=store)
        join.resume(checkpoint)
    assert_as_brute_force(join, predictions, labels, 20 * TIMEOUT)


@pytest.mark.parametrize("lateness", [None, 30])
def test_disorder_within_the_lateness_changes_no_outcome(lateness):
    rng = np.random.default_rng(0)
    predictions, labels = feeds(rng, 300)
    predictions = [row for row in predictions if row[1] != 0.5]
    labels = list({(row[0], row[2]): row for row in labels}.values())  # order decides ties
    events, _, _ = brute_force(predictions, labels, "negative", 20 * TIMEOUT)
    jumbled = (
        sorted(feed, key=lambda row: row[2] + rng.uniform(0, lateness or 1e6))
        for feed in (predictions, labels)
    )
    join = sm.LabelJoin(Recorder(), TIMEOUT, "negative", lateness=lateness)
    for add, rows in interleaved(rng, *jumbled, 20):
        add(join, rows)
    join.advance(20 * TIMEOUT)
    assert sorted(join.sink.events) == sorted(events)


def clicks(**options):
    return sm.LabelJoin(sm.BinaryMetrics(), "30m", "negative", **options)


def test_clicks_are_held_as_long_as_non_clicks():
    join = clicks()
    join.add_predictions(["a", "b"], [0.9, 0.1], time=[0, 0])
    join.add_label("a", 1, time=1)
    assert join.sink.count == 0
    join.add_label("other", 1, time=30 * MINUTE + 1)
    assert join.sink.confusion_matrix().tolist() == [[1, 0], [0, 1]]
    assert join.coverage() == 0.5


def test_a_stalled_click_feed_leaves_predictions_pending_and_is_reported():
    join = clicks()
    join.add_label(0, 1, time=5)
    join.add_predictions(range(180), [0.1] * 180, time=np.arange(180) * MINUTE)
    assert (join.sink.count, join.counts["pending"], join.stalled) == (0, 180, True)
    assert "may have stalled" in join.report().notes[0]
    assert join.report().to_dict()["join"]["stalled"] is True
    join.advance(180 * MINUTE)
    assert (join.sink.count, join.stalled) == (151, False)


def test_labels_that_resume_at_a_trickle_are_not_stalled_and_end_waits_within_a_timeout():
    join = clicks()
    join.add_predictions(range(300), [0.1] * 300, time=np.arange(300) * MINUTE)
    join.add_labels([0] * 3600, 1, time=np.arange(3600))
    for minute in range(270, 302):
        assert join.stalled == (minute < 274)
        join.add_label(minute, 1, time=minute * MINUTE)
    assert join.sink.count >= 240


@pytest.mark.parametrize("position", [0, 1, 5])
def test_one_wild_label_ends_no_wait_but_a_feed_that_resumes_does(position):
    join, day = clicks(), 1440 * MINUTE
    join.add_predictions(range(10), [0.5] * 10, time=range(10))
    for id in range(10):
        if id == position:
            join.add_label("wild", 1, time=day)
        join.add_label(id, 1, time=MINUTE + id)
    assert join.counts["pending"] == 10
    join.add_label("x", 1, time=day)
    join.add_labels(["y", "z"], 1, time=day + 1)
    assert join.counts["pending"] == 10
    join.add_labels(list("abcde"), 1, time=day + 2)
    assert (join.counts["matched"], join.counts["unmatched_labels"]) == (10, 9)


def test_a_blocked_payment_is_never_a_negative():
    join = clicks()
    join.add_prediction("blocked", 0.99, time=0, observable=False)
    join.advance(99 * MINUTE)
    assert (join.sink.count, join.counts["unobservable"], join.counts["timed_out"]) == (0, 1, 0)


def test_a_replay_after_a_restart_counts_once():
    join = clicks()
    for _ in range(2):
        join.add_predictions(list("abcde"), [0.5] * 5, time=range(5))
        join.advance(40 * MINUTE)
        join = sm.from_bytes(join.to_bytes())
    assert (join.sink.count, join.counts["duplicate_predictions"]) == (5, 5)


def test_events_beyond_the_lateness_are_counted_and_explained():
    join = clicks()
    join.add_predictions(list("az"), [0.5] * 2, time=[0, 0])
    join.add_predictions(list("bcde"), [0.5] * 4, time=99 * MINUTE)
    join.advance(200 * MINUTE)
    join.add_prediction("a", 0.5, time=0)
    join.add_label("b", 1, time=100 * MINUTE)
    assert join.sink.count == 6
    assert (join.counts["stale_predictions"], join.counts["missed_labels"]) == (1, 1)
    assert sum("longer lateness" in note for note in join.report().notes) == 2


@pytest.mark.parametrize("order", ["newest first", "shuffled"])
def test_predictions_in_any_order_meet_the_labels_that_came_before_them(order):
    join, ids = clicks(), np.arange(600)
    join.add_labels(ids[::3], 1, time=(ids[::3] + 5) * MINUTE)
    ids = ids[::-1] if order == "newest first" else np.random.default_rng(0).permutation(ids)
    for part in ids.reshape(6, -1):
        join.add_predictions(part, np.full(100, 0.9), time=part * MINUTE)
    join.advance(700 * MINUTE)
    assert join.sink.confusion_matrix().tolist() == [[0, 400], [0, 200]]


def test_labels_that_come_newest_first_make_no_false_negatives():
    join, ids = clicks(), np.arange(600)
    join.add_predictions(ids, np.full(600, 0.9), time=ids * MINUTE)
    for part in ids[::-3].reshape(4, -1):
        join.add_labels(part, 1, time=(part + 5) * MINUTE)
    join.advance(700 * MINUTE)
    assert join.sink.confusion_matrix().tolist() == [[0, 400], [0, 200]]


def test_a_full_join_refuses_whole_batches_and_recovers():
    join = clicks(max_pending=3)
    join.add_predictions([1, 2], [0.5] * 2, time=[0, 0])
    before = join.to_bytes()
    with pytest.raises(sm.JoinFullError, match="2 pending predictions, and 2 more"):
        join.add_predictions([3, 4], [0.5] * 2, time=[1, 1])
    with pytest.raises(sm.JoinFullError, match="labels with no prediction"):
        join.add_labels([1, 5, 6, 7, 8], [1] * 5, time=[0] * 5)
    assert join.to_bytes() == before
    join.advance(31 * MINUTE)
    join.add_predictions([3, 4], [0.5] * 2, time=[1, 1])
    assert (join.sink.count, join.counts["forgotten_early"], join.counts["remembered"]) == (4, 4, 0)


@pytest.mark.parametrize("lateness", [0, None])
def test_memory_levels_off(lateness):
    join, sizes = sm.LabelJoin(sm.BinaryMetrics(), 2000, "negative", lateness=lateness), []
    for start in range(0, 60_000, 1000):
        ids = np.arange(start, start + 1000)
        join.add_predictions(ids, np.full(1000, 0.5), time=ids)
        join.add_labels(-ids[::2] - 1, np.ones(500), time=ids[::2])
        if lateness is None:
            join.advance(start + 999, close_windows=False)
            join.advance_predictions(start + 999)
        sizes.append(join.nbytes)
    assert max(sizes[30:]) <= 1.1 * max(sizes[:30])


@pytest.mark.parametrize(
    ("method", "ids", "values", "message"),
    [
        ("add_predictions", ["x", "y"], [0.5, 1.2], r"y_score\[1\] is 1.2"),
        ("add_predictions", ["x", None], [0.5, 0.5], r"id\[1\] is None, a missing value"),
        ("add_predictions", ["x", ""], [0.5, 0.5], r"id\[1\] is None, a missing value"),
        ("add_predictions", [1.0, 2.0**60], [0.5, 0.5], "may have lost digits"),
        ("add_predictions", [1.5, 2], [0.5, 0.5], r"id\[0\] is 1.5, not an id"),
        ("add_predictions", ["x"], [0.5, 0.5], "differ in length"),
        ("add_labels", ["a", "b"], [1, 2], r"y_true\[1\] is 2, a third label"),
        ("add_labels", ["a", "b"], [1, None], r"y_true\[1\] is None"),
    ],
)
def test_bad_events_are_refused_as_they_arrive(method, ids, values, message):
    join = clicks()
    join.add_prediction("a", 0.5, time=0)
    before = join.to_bytes()
    with pytest.raises(sm.StreamMetricsError, match=message):
        getattr(join, method)(ids, values, time=[0, 0])
    assert join.to_bytes() == before


def test_more_classes_than_the_sink_takes_are_refused_as_they_arrive():
    join = sm.LabelJoin(sm.MulticlassMetrics(one_vs_one=True), "1h", "unknown")
    with pytest.raises(sm.InputError, match="limit of 64 classes"):
        join.add_labels(range(65), range(65), time=0)


def test_rows_that_the_sink_refuses_stay_pending():
    join = sm.LabelJoin(Recorder(), TIMEOUT, "negative")
    join.add_prediction("a", 0.5, time=0, key="k")
    join.sink.events = None
    with pytest.raises(TypeError):
        join.advance(TIMEOUT)
    join.sink.events = []
    join.advance(TIMEOUT)
    assert join.sink.events == [(0, 0.5, 0, "k")]


@pytest.mark.parametrize(
    "ids",
    [
        ["7", "8"],
        [7, "8"],
        [b"7", b"8"],
        np.array([7.0, 8.0]),
        np.array([7, 8], np.uint8),
        np.array(["7", "8"]),
        pa.array(["0", "7", "8"])[1:],
        pa.chunked_array([[7], [8]]),
        pd.Series(["7", "8"], dtype="category"),
        pd.Series(["7", "8"], dtype=object),
        pl.Series(["7", "8"]),
        pl.Series(["7", "8"], dtype=pl.Categorical),
    ],
)
def test_an_id_is_its_text_whatever_its_type(ids):
    join = clicks()
    join.add_predictions(ids, [0.5, 0.5], time=[0, 0])
    join.add_labels(["07", "7", "8 "], [1, 1, 1], time=[1, 1, 1])
    assert (join.counts["accepted_labels"], join.counts["unmatched_labels"]) == (1, 2)


def test_uuids_and_huge_integers_are_ids():
    join, ids = clicks(), [uuid.UUID(int=5), uuid.UUID(int=6), 2**70]
    join.add_predictions(ids[:2], [0.5] * 2, time=[0] * 2)
    join.add_prediction(ids[2], 0.5, time=0)
    join.add_labels([str(id) for id in ids], [1] * 3, time=[0] * 3)
    assert join.counts["accepted_labels"] == 3


@pytest.mark.parametrize(
    ("length", "digest"),
    [
        (0, "a3817f04ba25a8e66df67214c7550293"),
        (7, "a1f1ebbed8dbc153c0b84aa61ff08239"),
        (8, "3b62a9ba6258f5610f83e264f31497b4"),
        (15, "5493e99933b0a8117e08ec0f97cfc3d9"),
    ],
)
def test_fingerprints_are_the_published_siphash_vectors(length, digest):
    text, ends = np.arange(16, dtype=np.uint8), np.array([0, length])
    text.flags.writeable = ends.flags.writeable = False
    prints = np.empty((1, 2), np.uint64)
    siphash(text, ends, text.view(np.uint64).copy(), prints)
    assert prints.tobytes().hex() == digest


def test_named_labels_and_weights_reach_the_sink():
    join = sm.LabelJoin(sm.BinaryMetrics(pos_label="fraud"), "90d", "negative", negative_label="ok")
    join.add_prediction(1, 0.9, time=0)
    join.add_predictions([2, 3], np.float32([0.25, 0.75]), [3, 5], time=[0, 0])
    join.add_prediction(4, 0.1, time=0)
    join.add_labels([1, 2], ["fraud", "ok"], time=[9, 9])
    join = sm.from_bytes(join.to_bytes())
    join.advance("1971-01-01")
    assert join.sink.confusion_matrix().tolist() == [[4, 5], [0, 1]]


def test_a_shuffled_call_moves_the_clock_to_its_end_but_not_to_its_wild_times():
    times = np.append(np.arange(0, 5000 * MINUTE, MINUTE), [10**7] * 3)
    clocks = []
    for ids in (np.arange(5000), np.random.default_rng(0).permutation(5003)):
        join = sm.LabelJoin(sm.BinaryMetrics(), "30m", "negative")
        join.add_predictions(ids, np.full(len(ids), 0.1), time=times[ids])
        join.add_labels(ids[ids % 7 < 4], 1, time=times[ids[ids % 7 < 4]] + 5)
        clocks.append((join.clock, join.label_lag, join.sink.count))
    assert clocks[0] == clocks[1]


def test_labels_after_a_second_and_after_20_minutes_land_in_their_predictions_window():
    windows = sm.Windowed(sm.BinaryMetrics(), "5m", lateness=0)
    join = sm.LabelJoin(windows, "30m", "negative")
    join.add_predictions(["a", "b"], [0.9, 0.8], time=[0, 10])
    join.add_label("a", 1, time=1)
    join.add_label("b", 1, time=20 * MINUTE + 10)
    join.advance(40 * MINUTE)
    [(start, window)] = windows.pop_closed()
    assert (start.timestamp(), window.count, window.actual_rate()) == (0, 2, 1)
