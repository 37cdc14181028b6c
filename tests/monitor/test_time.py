"""Windows, roll-ups, clocks and joins."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import streammetrics as sm
from streammetrics.io.sources import Status
from streammetrics.monitor import clocks, delta, judging
from streammetrics.monitor.clocks import POSTS, FeedClock, wall_time
from streammetrics.streams.times import SECOND, instant
from streammetrics.streams.watermark import NEVER
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

HOUR, DAY = 3600, 86_400


def post(monitor, clicks, feed=None, parts=1):
    for rows in np.array_split(np.arange(len(clicks)), parts):
        monitor.submit(clicks[rows].lines(), feed=feed).result()


def seconds(time):
    return instant(time) // SECOND - START


def assert_holds(state, clicks):
    assert state.count == len(clicks)
    if len(set(clicks.label)) == 2:
        low, high = state.roc_auc_bounds()
        assert low - 1e-12 <= roc_auc_score(clicks.label, clicks.score) <= high + 1e-12
        assert state.log_loss() == pytest.approx(log_loss(clicks.label, clicks.score))


def test_any_range_holds_exactly_its_events_through_roll_ups_and_disorder(tmp_path):
    random, clicks = np.random.default_rng(0), Clicks.generate(1500, 10 * DAY, campaigns=2)
    delay = np.where(random.random(len(clicks)) < 0.05, random.random(len(clicks)) * 5 * DAY, 0)
    settings = {"window": "30m", "retention": {"windows": "1d", "hours": "4d"}, "alerts": []}
    with monitor_of(tmp_path, **settings) as monitor:
        post(monitor, clicks[np.argsort(clicks.time + 1000 * delay)], parts=25)
        assert model_health(monitor)["late"] > 0
        for start, end in np.sort(random.integers(0, 11 * DAY, (40, 2))).tolist():
            report = monitor.report(start=START + start, end=START + end)
            first, stop = seconds(report.details["start"]), seconds(report.details["end"])
            assert 0 <= start - first < (HOUR if start > 6 * DAY else DAY) and 0 <= stop - end < DAY
            held = clicks.during(first, stop)
            assert_holds(report.state, held)
            one = monitor.state(start=START + start, end=START + end, slice="c0001")
            assert_holds(one, held[held.campaign == 1])
        for start, step in ((0, "1d"), (7 * DAY, "1h"), (9.5 * DAY, "30m")):
            series = monitor.series(start=START + start)
            assert series["step"] == step
            counts = [
                len(clicks.during(seconds(p["start"]), seconds(p["end"]))) for p in series["points"]
            ]
            assert [point["count"] for point in series["points"]] == counts
            assert sum(counts) == len(clicks.during(start, 11 * DAY))
        with monitor._store.reading() as db:
            oldest = "select min(start) from states where span = ?"
            for span, days in ((HOUR // 2, 1), (HOUR, 4)):
                [start] = db.execute(oldest, [span * SECOND]).fetchone()
                unit = HOUR if span < HOUR else DAY  # they expire whole
                assert START + (10 - days) * DAY - start / SECOND == unit


def test_a_sparse_backlog_does_not_wait_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(delta, "MAX_WINDOWS", 16)
    clicks = Clicks.generate(300, seconds=3 * HOUR)
    with monitor_of(tmp_path) as monitor:
        post(monitor, clicks[np.random.default_rng(0).permutation(300)])
        post(monitor, Clicks.generate(3, seconds=1, start=4 * HOUR))
        assert_holds(monitor.total(end=START + 3 * HOUR), clicks)
        assert_holds(monitor.total(start=START + 60, end=START + 900), clicks.during(60, 900))


def test_a_replayed_backlog_gives_the_windows_and_alerts_of_live_consumption(tmp_path, kafka):
    clicks, topic = Clicks.generate(24_000, seconds=1200, campaigns=2), kafka.new_topic()
    clicks.label[12_000:] = clicks.label[12_000:][::-1]
    for partition in range(4):
        kafka.send(topic, clicks[partition::4].lines().split(), partition)
    found, rules = [], ["roc_auc below 0.6"]
    for source in (None, kafka.url(topic)):
        with monitor_of(tmp_path / str(len(found)), source=source, alerts=rules) as monitor:
            if source is None:
                post(monitor, clicks, parts=30)
            wait_until(lambda: model_health(monitor)["counted"] == len(clicks))
            assert model_health(monitor)["late"] == 0
            points = [(p["start"], p["count"], p["roc_auc"]) for p in monitor.series()["points"]]
            found.append((points, sorted(alert["message"] for alert in monitor.alerts())))
    assert found[0] == found[1]
    assert len(found[0][0]) == 20 and found[0][1]


def test_a_backlog_that_is_judged_over_many_commits_gives_the_same_alerts(tmp_path, monkeypatch):
    clicks, found = Clicks.generate(24_000, seconds=1200, campaigns=2), []
    clicks.label[12_000:] = clicks.label[12_000:][::-1]
    for step in (3600.0, 0.0):
        monkeypatch.setattr(judging, "STEP_SECONDS", step)
        with monitor_of(tmp_path / str(step), idle=0) as monitor:
            post(monitor, clicks)
            wait_until(lambda: seconds(model_health(monitor)["closed_until"]) >= 1080)
            found.append([(x["cause"], len(x["alerts"])) for x in monitor.incidents()])
    assert found[0] == found[1] == [([], 3)]


def test_a_slow_partition_is_waited_for_and_an_idle_one_is_not():
    clock, now = FeedClock(1, 50, leap=100, idle=10, has_source=True), wall_time()
    clock.observe("fast", np.array([50, 60, 70]), now + 95)
    clock.observe("slow", np.array([10, 20]), now)
    for connected, caught_up, reached in (
        (True, {"slow": False}, 20),
        (True, {"slow": True}, 70),
        (True, {"slow": True, "unread": False}, NEVER),
        (False, {}, NEVER),
    ):
        clock.status = Status(connected, caught_up=caught_up)
        assert clock.reached(now + 100) == reached
    clock.status = Status(True)
    assert clock.reached(now + 5) == 20  # nothing to read, but only just
    assert clock.reached(now + 10**6, most_drift=30) == 100


def test_the_first_client_back_after_an_outage_closes_no_window_for_the_others():
    clock, now = FeedClock(1, 50, leap=100, idle=10, has_source=False), wall_time()
    clock.observe(POSTS, np.array([10, 20]), now)
    clock.observe(POSTS, np.array([60, 90]), now + 50)
    clock.observe(POSTS, np.array([30, 95]), now + 55)
    assert [clock.reached(now + after) for after in (59, 60)] == [20, 95]


def test_a_silent_feed_closes_its_last_window(tmp_path, kafka):
    topic = kafka.new_topic()
    kafka.send(topic, Clicks.generate(100, seconds=1).lines().split(), partition=0)
    settings = {"window": "0.5s", "lateness": 0, "idle": "0.2s"}
    with monitor_of(tmp_path, source=kafka.url(topic), **settings) as monitor:
        wait_until(lambda: [p["closed"] for p in monitor.series()["points"]] == [True, True])


def test_wild_times_are_set_aside_and_make_nothing_late(tmp_path):
    clicks = Clicks.generate(600, seconds=600)
    clicks.time[100] += DAY * 1000
    clicks.time[200:210] = (time.time() + DAY) * 1000  # however many agree on tomorrow
    with monitor_of(tmp_path) as monitor:
        post(monitor, clicks, parts=4)
        health = model_health(monitor)
        assert (health["counted"], health["set_aside"], health["late"]) == (600, 11, 0)
        assert monitor.state(start=0).count == 589
        assert seconds(monitor.models()[0]["end"]) == 600
        scattered = Clicks.generate(1100, 1100 * 60, start=time.time() - START + DAY)
        post(monitor, scattered)
        assert model_health(monitor)["set_aside"] == 1111
        assert monitor.state().count == 1700


@pytest.mark.parametrize("on_timeout", ["negative", "unknown"])
def test_labels_find_predictions_90_days_and_a_restart_later(tmp_path, on_timeout):
    random, payments = np.random.default_rng(1), Clicks.generate(600, 20 * DAY)
    labels = payments[random.integers(600, size=500)]  # some twice, and some never
    labels.time += random.integers(-DAY, 100 * DAY, 500) * 1000
    labels = labels[np.argsort(labels.time)]
    oracle = sm.LabelJoin(sm.Sliced(sm.BinaryMetrics()), "90d", on_timeout, lateness=None)
    oracle.add_predictions(payments.id, payments.score, time=payments.time, key=payments.campaign)
    oracle.add_labels(labels.id, labels.label, time=labels.time)
    oracle.advance(START + 200 * DAY)
    settings = {"window": "1d", "idle": 0, "join": {"timeout": "90d", "on_timeout": on_timeout}}
    with monitor_of(tmp_path, **settings) as monitor:
        post(monitor, labels[:100], "labels")  # before their predictions
        post(monitor, payments[np.r_[:600, :50]], "predictions", parts=7)
        assert (model_health(monitor)["join"]["pending"], monitor.state().count) == (600, 0)
    with monitor_of(tmp_path, **settings) as monitor:
        post(monitor, labels[100:], "labels", parts=5)
        post(monitor, Clicks.generate(10, 1, 400 * DAY, first_id=1000), "labels")
        counts = model_health(monitor)["join"]
        for name in ("matched", "timed_out", "late_labels", "duplicate_labels"):
            assert counts[name] == oracle.counts[name] > 0
        assert counts["duplicate_predictions"] == 50
        assert monitor.total(start=START, end=START + 20 * DAY).count == oracle.sink.count
        assert monitor.total(slice="c0002").roc_auc() == oracle.sink[2].roc_auc()
        post(monitor, Clicks.generate(40, 1, 401 * DAY, first_id=2000), "predictions")
        post(monitor, payments[:0], "predictions")  # space is freed in the next commit
        with monitor._store.reading() as db:
            query = "select sum(length(replace(stages, '0', ''))) from blocks where owner % 4 < 2"
            assert db.execute(query).fetchone() == (40,)


def test_a_stalled_label_feed_is_reported_and_is_no_click_rate_of_zero(tmp_path):
    shown = Clicks.generate(3000, seconds=HOUR)
    clicked = shown[shown.label == 1]
    join = {"timeout": "5m", "on_timeout": "negative", "positives_only": True}
    with monitor_of(tmp_path, join=join, idle="0.1s", alerts=["labels stall"]) as monitor:
        post(monitor, shown, "predictions")
        post(monitor, clicked.during(0, 600), "labels")
        assert "stalled" in wait_until(monitor.alerts)[0]["message"]
        assert not monitor.health()["ok"]
        assert_holds(monitor.total(), shown[: monitor.total().count])
        assert model_health(monitor)["join"]["pending"] > 2700
        post(monitor, clicked.during(600, HOUR), "labels")
        wait_until(lambda: monitor.total().count > 2600)
        assert_holds(monitor.total(), shown[: monitor.total().count])
        assert not monitor.alerts(firing=True)


def test_a_join_by_arrival_ends_its_waits_once_both_feeds_rest(tmp_path):
    join = {"timeout": "1s", "on_timeout": "negative", "observable": "seen"}
    shown = [{"id": 1, "score": 0.9}, {"id": 2, "score": 0.1}, {"id": 3, "score": 1, "seen": False}]
    with monitor_of(tmp_path, time=None, by=None, window="0.1s", join=join) as monitor:
        post = monitor.submit
        post(b'{"id": 0, "score": 0.5, "seen": false}', feed="predictions").result()
        post(json.dumps(shown).encode(), feed="predictions")
        post(b'{"id": "1", "label": 1}', feed="labels")
        wait_until(lambda: monitor.total().count == 2)
        assert monitor.total().roc_auc() == 1.0
        assert model_health(monitor)["join"]["unobservable"] == 2


def turning_to_noise(size, seconds, seed=0):
    clicks = Clicks.generate(size, seconds, campaigns=1, seed=seed, rate=0.4)
    clicks.label[size // 2 :] = np.random.default_rng(seed).permutation(clicks.label[size // 2 :])
    return clicks


@pytest.mark.parametrize(
    ("size", "share", "ahead", "together", "parts"),
    [(20_000, 0.005, 130, 1, 40), (40_000, 0.03, 45, 1, 7), (40_000, 0.02, DAY, 100, 60)],
)
def test_a_steady_share_of_future_stamps_hides_no_fault(
    tmp_path, size, share, ahead, together, parts
):
    clicks = turning_to_noise(size, seconds=600)
    is_ahead = (np.random.default_rng(1).random(size // together) < share).repeat(together)
    clicks.time[is_ahead] += 1000 * ahead
    with monitor_of(tmp_path, alerts=["roc_auc below 0.6"]) as monitor:
        post(monitor, clicks, parts=parts)
        assert model_health(monitor)["late"] == 0
        assert seconds(model_health(monitor)["closed_until"]) == 480
        assert monitor.alerts(firing=True)


def test_windows_are_judged_again_after_a_jump_that_the_watermark_followed(tmp_path):
    clicks = turning_to_noise(20_000, seconds=1200)
    clicks.time[4000:5000] += 1000 * DAY
    with monitor_of(tmp_path, alerts=["roc_auc below 0.6"]) as monitor:
        post(monitor, clicks[:5000], parts=5)
        assert seconds(model_health(monitor)["closed_until"]) >= DAY
        post(monitor, clicks[5000:], parts=30)
        health = model_health(monitor)
        assert health["late"] <= 1000 == health["set_aside"]
        assert seconds(health["closed_until"]) == 1080
        assert monitor.alerts(firing=True)


@pytest.mark.parametrize(("jump", "lasts"), [(3 * DAY, 10), (-3 * DAY, 60), (HOUR, 400)])
def test_a_jump_of_the_hosts_clock_loses_no_history_and_no_alert(
    tmp_path, monkeypatch, jump, lasts
):
    host = SimpleNamespace(steady=0, offset=START)
    faked = SimpleNamespace(
        monotonic_ns=lambda: host.steady * 10**9,
        time_ns=lambda: (host.steady + host.offset) * 10**9,
    )
    monkeypatch.setattr(clocks, "time", faked)
    monkeypatch.setattr(wall_time.__self__, "_agreed", (NEVER, 0))
    clicks = turning_to_noise(20_000, seconds=1)
    good, noise = clicks[:1000], clicks[-1000:]

    def go_on(events, length, step):
        for _ in range(length // step):
            host.steady += step
            post(monitor, events)

    settings = {"time": None, "retention": {"windows": "1d"}, "alerts": ["roc_auc below 0.6"]}
    with monitor_of(tmp_path, **settings) as monitor:
        go_on(good, 150, 30)
        host.offset += jump
        go_on(good, lasts, lasts // 5)
        host.offset -= jump
        go_on(good, 360, 60)
        assert {each["rule"] for each in monitor.alerts()} <= {"events set aside"}
        go_on(noise, 300, 30)
        assert {each["figure"] for each in monitor.alerts(firing=True)} == {"roc_auc"}
        assert seconds(model_health(monitor)["closed_until"]) == host.steady // 60 * 60
        assert model_health(monitor)["late"] == 0
        assert monitor.state(start=START, end=START + 120).count == 3000
