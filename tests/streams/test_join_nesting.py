"""The join, `Rolling`, `Decayed` and `GroupedAUC` with slices, windows and each other."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from river import linear_model, optim
from sklearn.metrics import log_loss, roc_auc_score

import streammetrics as sm
from tests.same import assert_same

MINUTE = 60


def events(n=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.integers(0, 2, n),
            "p": rng.random(n),
            "time": np.sort(rng.integers(0, 60 * MINUTE, n)),
            "country": rng.choice(["uk", "jp"], n),
            "device": rng.integers(0, 2, n),
            "user": rng.integers(0, 9, n),
        }
    )


def by_both(template):
    return sm.Sliced(template, by=["country", "device"])


SINKS = {
    "windows of slices": lambda: sm.Windowed(by_both(sm.BinaryMetrics()), "5m"),
    "slices of windows": lambda: by_both(sm.Windowed(sm.BinaryMetrics(), "5m")),
    "decayed slices": lambda: sm.Decayed(by_both(sm.BinaryMetrics()), "5m"),
    "rolling slices": lambda: sm.Rolling(by_both(sm.BinaryMetrics()), 100),
    "slices of rolling": lambda: by_both(sm.Rolling(sm.BinaryMetrics(), 100)),
    "slices of users": lambda: by_both(sm.GroupedAUC()),
}


@pytest.mark.parametrize("name", SINKS)
def test_a_joined_feed_gives_what_labelled_events_give(name):
    frame, join, direct = events(), sm.LabelJoin(SINKS[name](), "10m", "negative"), SINKS[name]()
    group = {"group": frame.user} if "users" in name else {}
    for _, rows in frame.groupby(frame.index // 50):
        head, rest, clicks = rows.iloc[0], rows.iloc[1:], rows[rows.y == 1]
        join.add_prediction(
            head.name,
            head.p,
            time=head.time,
            key={"device": head.device, "country": head.country},
            **dict.fromkeys(group, head.user),
        )
        join.add_labels(clicks.index, 1, time=clicks.time + 90)
        join.add_predictions(
            rest.index, rest.p, time=rest.time, key=rest, **dict.fromkeys(group, rest.user)
        )
        join = sm.from_bytes(join.to_bytes())
    join.advance(99 * MINUTE)
    time = {"time": frame.time} if "windows" in name or "decayed" in name else {}
    direct.update_many(frame.y, frame.p, key=frame, **time, **group)
    if "windows" in name:
        direct.follow_clock()
        direct.advance(89 * MINUTE)
    assert_same(join.sink, direct, exact=False)


@pytest.mark.parametrize("slices_outside", [False, True])
def test_each_slice_fades_or_rolls_as_it_would_alone(slices_outside):
    frame = events()
    nest = (
        (lambda wrap: sm.Sliced(wrap(sm.BinaryMetrics())))
        if slices_outside
        else (lambda wrap: wrap(sm.Sliced(sm.BinaryMetrics())))
    )
    decayed, rolling = nest(lambda t: sm.Decayed(t, "2m")), nest(lambda t: sm.Rolling(t, 50))
    early = frame[:580]
    decayed.update_many(early.y, early.p, key=early.country, time=early.time)
    rolling.update_many(early.y, early.p, key=early.country)
    for row in frame[580:].itertuples():
        decayed.update(row.y, row.p, key=row.country, time=row.time)
        rolling.update(row.y, row.p, key=row.country)
    decayed, rolling = (
        state["uk"].current() if slices_outside else state.current()["uk"]
        for state in map(sm.from_bytes, (decayed.to_bytes(), rolling.to_bytes()))
    )
    uk = frame[frame.country == "uk"]
    last = uk[-50:] if slices_outside else uk.loc[550:]
    faded = 2.0 ** (uk.time / (2 * MINUTE))
    assert decayed.log_loss() == pytest.approx(log_loss(uk.y, uk.p, sample_weight=faded))
    assert rolling.roc_auc() == pytest.approx(roc_auc_score(last.y, last.p))


def test_nests_with_no_meaning_say_so():
    windowed = sm.Windowed(sm.BinaryMetrics())
    for wrap in (sm.Rolling, sm.Decayed):
        with pytest.raises(sm.StreamMetricsError, match=r"Windowed inside a \w+ has no meaning"):
            wrap(sm.Sliced(windowed))
    with pytest.raises(sm.StreamMetricsError, match="no meaning"):
        sm.Windowed(sm.Decayed(sm.BinaryMetrics()))
    rolled = sm.Windowed(sm.Rolling(sm.BinaryMetrics()), "1m")
    rolled.update_many([0, 1], [0.5, 0.5], time=[0, MINUTE])
    with pytest.raises(sm.MergeError, match="do not merge"):
        rolled.last("2m")


def test_slow_and_quick_labels_land_in_their_window_which_closes_on_the_joins_clock():
    windows = sm.Windowed(sm.BinaryMetrics(), "5m", lateness=0)
    join = sm.LabelJoin(windows, "30m", "negative")
    join.add_predictions(["a", "b"], [0.5, 0.5], time=[0, 4 * MINUTE])
    join.add_label("a", 1, time=1)
    join.add_label("b", 1, time=24 * MINUTE)
    join.advance(31 * MINUTE)
    assert windows.pop_closed() == []
    assert [(row["count"], row["provisional"]) for row in join.report().to_dict()["windows"]] == [
        (1, True)
    ]
    join.advance(35 * MINUTE)
    ((start, state),) = windows.pop_closed()
    assert (start, state.count, state.actual_rate()) == (datetime(1970, 1, 1, tzinfo=UTC), 2, 1)
    assert not join.report().to_dict()["windows"][0]["provisional"]


def test_windows_wait_for_a_prediction_feed_that_lags():
    frame, windows = events(), sm.Windowed(sm.BinaryMetrics(), "5m", lateness=0)
    join, closed = sm.LabelJoin(windows, "10m", "unknown"), []
    join.add_labels(frame.index, frame.y, time=frame.time + 30)
    join.advance(99 * MINUTE, close_windows=False)
    for _, rows in frame.groupby(frame.index // 7):
        join.add_predictions(rows.index, rows.p, time=rows.time)
        closed += [state.count for _, state in windows.pop_closed()]
    assert closed == frame.groupby(frame.time // (5 * MINUTE)).size().tolist()[:-1]
    assert windows.late == 0


@pytest.mark.parametrize(
    ("sink", "predictions"),
    [
        (sm.ConfusionMatrix(["cat", "dog"]), ["dog", "dog"]),
        (sm.MulticlassMetrics(["cat", "dog"]), [[0.2, 0.8], [0.4, 0.6]]),
        (
            sm.MulticlassMetrics(["cat", "dog"]),
            pd.DataFrame({"dog": [0.8, 0.6], "cat": [0.2, 0.4]}),
        ),
        (sm.MulticlassMetrics(), [{"dog": 0.8, "cat": 0.2}, {"dog": 1.0}]),
        (sm.MulticlassMetrics(), pd.DataFrame({"dog": [0.8, 0.6], "cat": [0.2, 0.4]})),
    ],
)
def test_a_join_feeds_class_metrics(sink, predictions):
    join = sm.LabelJoin(sink, "1m", "unknown")
    join.add_predictions([1, 2], predictions, time=0)
    join.add_labels([1, 2], ["cat", "dog"], time=5)
    join = sm.from_bytes(join.to_bytes())
    join.advance(MINUTE)
    assert join.sink.confusion_matrix().tolist() == [[0, 1], [0, 1]]


def test_a_river_model_on_a_real_click_log_by_day_and_campaign(public_data):
    log = pd.read_csv(public_data / "obd_bts.csv")
    log["time"] = pd.to_datetime(log.timestamp, format="ISO8601")
    model = linear_model.LogisticRegression(optim.SGD(0.02), intercept_init=-5)
    daily, scores = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by="campaign"), "1d"), []
    for row in log.itertuples():
        features = {f"{row.campaign} {row.item_id}": 1, row.position: 1, row.user_feature_0: 1}
        scores.append(model.predict_proba_one(features)[True])
        daily.update(row.click, scores[-1], key=row.campaign, time=row.timestamp)
        model.learn_one(features, row.click)
    log["score"] = scores

    join = sm.LabelJoin(daily.empty(), "30m", "negative")
    clicks = log[log.click == 1]
    join.add_predictions(log.index, log.score, time=log.time, key=log.campaign)
    join.add_labels(clicks.index, 1, time=clicks.time)
    join.advance(log.time.max() + pd.Timedelta("30m"))
    assert (join.counts["matched"], join.counts["timed_out"]) == (115, 19_885)

    expected = log.groupby([log.time.dt.floor("D"), "campaign"])
    for state in (daily, join.sink):
        cells = {
            (day, key): cell for day, slices in state.windows() for key, cell in slices.items()
        }
        assert len(state.to_frame()) == len(cells) == expected.ngroups == 14
        for (day, campaign), rows in expected:
            cell = cells[day.to_pydatetime(), campaign]
            assert cell.count == len(rows)
            assert cell.log_loss() == pytest.approx(log_loss(rows.click, rows.score), rel=1e-12)
            assert cell.roc_auc() == pytest.approx(roc_auc_score(rows.click, rows.score), rel=1e-12)
    assert "women" in str(join.report())


def test_single_events_show_in_the_sink_exactly_when_batches_of_one_would():
    frame = events(200)
    single, batched = (
        sm.LabelJoin(sm.Windowed(sm.Sliced(sm.BinaryMetrics()), "1m", lateness=0), "5m", "negative")
        for _ in range(2)
    )
    for row in frame.itertuples():
        single.add_prediction(row.Index, row.p, time=row.time, key=row.country)
        batched.add_predictions([row.Index], [row.p], time=[row.time], key=[row.country])
        if row.Index % 9 == 0:  # the label feed is behind, and then ahead
            for join in (single, batched):
                join.add_label(row.Index - 1, 1, time=1.3 * row.time - 5 * MINUTE)
        assert single.sink.count == batched.sink.count
        assert single.sink.closed_until == batched.sink.closed_until
    assert single.counts == batched.counts
    assert_same(single.sink, batched.sink)


@pytest.mark.parametrize("retention", [None, "1h"])
def test_a_join_closes_windows_that_have_no_lateness_and_makes_no_event_late(retention):
    windows = sm.Windowed(sm.BinaryMetrics(), "1h", retention=retention)
    join = sm.LabelJoin(windows, "30m", "negative")
    join.add_predictions(range(4), [0.1] * 4, time=np.arange(4) * 60 * MINUTE)
    join.advance(89 * MINUTE)
    assert windows.pop_closed() == []
    join = sm.from_bytes(join.to_bytes())
    join.advance(270 * MINUTE)
    assert [start.hour for start, _ in join.sink.pop_closed()] == [0, 1, 2, 3]
    assert join.sink.pop_closed() == []
    join.add_prediction("straggler", 0.1, time=200 * MINUTE)
    assert (join.sink.late, join.sink.windows()[-1][1].count) == (0, 2)


def test_merging_joined_windows_closes_none():
    join = sm.LabelJoin(sm.Windowed(sm.BinaryMetrics(), "1h"), "30m", "negative")
    join.add_prediction("a", 0.1, time=0)
    join.advance(300 * MINUTE)
    assert join.sink.empty().merge(join.sink).pop_closed() == []


def test_the_last_hour_behind_a_join_is_the_last_that_it_released():
    join = sm.LabelJoin(sm.Windowed(sm.BinaryMetrics(), "1h"), "30m", "negative")
    join.add_predictions(["a", "b"], [0.3, 0.1], time="2025-01-01T09:10")
    join.advance("2025-01-01T10:30")
    assert join.sink.last("1h").count == 2


@pytest.mark.parametrize("together", [1, 100])
def test_a_wild_first_prediction_does_not_hide_a_label_feed_that_never_starts(together):
    join = sm.LabelJoin(sm.BinaryMetrics(), "30m", "negative")
    times = np.array([10**7, *range(0, 99 * MINUTE, MINUTE)])
    for rows in np.arange(100).reshape(-1, together):
        join.add_predictions(rows, [0.1] * together, time=times[rows])
    assert join.stalled and join.label_lag == 98 * MINUTE


class Hits(sm.Accumulator):
    """Its label comes second, and its inputs have names of its own."""

    inputs = (sm.Input("guess", "prediction"), sm.Input("truth", "label", "class"))
    _means = sm.SubState()

    def __init__(self):
        super().__init__()
        self._means = sm.Means("hit")

    def add(self, batch):
        guess, truth = batch.columns
        self._means.add(batch, hit=1.0 * (guess == truth))

    @sm.figure("Hit rate", "Hits")
    def hit_rate(self):
        return self._means["hit"]


def test_a_join_feeds_a_users_accumulator_by_its_declared_inputs():
    join = sm.LabelJoin(sm.Windowed(sm.Sliced(Hits()), "1m"), "1m", "unknown")
    for id, guess in enumerate([3.0, 4.0, 5.0, 6.0]):
        join.add_prediction(id, guess, time=id, key="a")
    join.add_labels(range(4), [3, 4, 5, 9], time=5)
    join.advance(2 * MINUTE)
    assert join.overall().hit_rate() == 0.75


def test_sinks_whose_labels_are_not_classes_are_refused_at_once():
    class RealValued(Hits):
        inputs = (sm.Input("guess", "prediction"), sm.Input("truth", "label"))

    with pytest.raises(sm.StreamMetricsError, match="RealValued, whose truth is real-valued"):
        sm.LabelJoin(sm.Sliced(RealValued()), "1m", "unknown")
    with pytest.raises(sm.StreamMetricsError, match="one label, so it cannot feed Multilabel"):
        sm.LabelJoin(sm.MultilabelMetrics(["a", "b"]), "1m", "unknown")


def test_a_label_that_clashes_with_the_sinks_own_is_refused_as_it_arrives():
    sink = sm.BinaryMetrics()
    sink.update_many([-1, 1], [0.2, 0.7])
    join = sm.LabelJoin(sink, "1m", "unknown")
    with pytest.raises(sm.InputError, match=r"y_true\[1\] is 0, a third label"):
        join.add_labels(["a", "b"], [1, 0], time=0)


@pytest.mark.parametrize(
    ("scores", "keys", "message"),
    [([0.5], "k", "id has 2, y_score has 1"), ([0.5, 0.5], ["k"] * 3, "batch has 2, key has 3")],
)
def test_errors_of_length_name_no_label(scores, keys, message):
    join = sm.LabelJoin(sm.Sliced(sm.BinaryMetrics()), "1m", "unknown")
    with pytest.raises(sm.StreamMetricsError, match=message):
        join.add_predictions([1, 2], scores, time=0, key=keys)


def test_the_labels_of_a_refused_batch_leave_no_trace():
    join = sm.LabelJoin(sm.BinaryMetrics(), "1m", "unknown", max_pending=1)
    with pytest.raises(sm.JoinFullError):
        join.add_labels(["a", "b"], [-1, 1], time=0)
    with pytest.raises(sm.InputError, match="third label"):
        join.add_labels(["a", "b"], [-1, 0], time=0)
    join.add_label("a", 0, time=0)
    assert join.counts["labels"] == 1
