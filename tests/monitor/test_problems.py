"""Problems that no fault of a single event raises, and a label feed that is sparse but well."""

import json
import math
import time
from dataclasses import replace

import pytest

import streammetrics as sm
from streammetrics.integrations.prometheus import Families
from streammetrics.monitor.dashboard.view import Choice, view
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

JOIN = {"timeout": "1m", "on_timeout": "negative", "positives_only": True}
BRISK = {"window": "0.1s", "lateness": "0.1s", "idle": "0.1s", "time": None, "by": None}


def post(monitor, events, feed=None):
    body = events.lines() if isinstance(events, Clicks) else json.dumps(events).encode()
    return monitor.submit(body, feed=feed).result()


def post_joined(monitor, shown):
    post(monitor, shown, "predictions")
    post(monitor, shown[shown.label == 1], "labels")


def advice(monitor, problem):
    wait_until(lambda: problem in model_health(monitor)["problems"], 20)
    assert not monitor.health()["ok"]
    return model_health(monitor)["problems"][problem]


def test_scores_of_the_other_class_are_misread(tmp_path):
    events = Clicks.generate(3000, seconds=60)
    events.billionths = 10**9 - 1 - events.billionths
    with monitor_of(tmp_path, by=None) as monitor:
        post(monitor, events)
        assert "may be misread" in advice(monitor, "misread events")


def test_a_filter_that_leaves_nothing(tmp_path):
    with monitor_of(tmp_path, where=["campaign=absent"]) as monitor:
        post(monitor, Clicks.generate(200))
        assert "`where`" in advice(monitor, "left out events")


def test_a_source_that_stays_ahead_is_unread(tmp_path):
    (log := tmp_path / "log.jsonl").touch()
    with monitor_of(tmp_path / "state", source=str(log), **BRISK) as monitor:
        source = monitor._runners["default"].pumps[0].source
        status = source.status
        source.status = lambda: replace(status(), caught_up={"log": False}, lag=5000)
        assert "5,000 bytes behind" in advice(monitor, "unread events")


def test_a_partition_that_holds_the_windows_back(tmp_path):
    def send():
        event = {"score": 0.5, "label": 1, "ts": time.time()}
        with log.open("a") as file:
            print(json.dumps(event), file=file)
        post(monitor, [event | {"ts": event["ts"] - 3600}])
        return model_health(monitor)["problems"].get("lagging events")

    (log := tmp_path / "log.jsonl").touch()
    settings = BRISK | {"time": "ts", "idle": "1s", "source": str(log)}
    with monitor_of(tmp_path / "state", **settings) as monitor:
        assert "partition http" in wait_until(send, 20)


def test_steady_labels_that_stop_are_silent(tmp_path):
    def send(*feeds):
        event = {"id": time.monotonic_ns(), "score": 0.5, "label": 1}
        return [post(monitor, [event], feed) for feed in feeds]

    with monitor_of(tmp_path, join=JOIN | {"timeout": "1h"}, **BRISK | {"idle": "1s"}) as monitor:
        for _ in range(15):
            send("predictions", "labels")
            time.sleep(0.1)
        wait_until(lambda: send("predictions") and "silent labels" in str(monitor.health()), 10)


def test_a_repeated_sequence_number(tmp_path):
    state = sm.BinaryMetrics(missing="skip")
    state.update(1, 0.9)
    with monitor_of(tmp_path, by=None, time=None) as monitor:
        for _ in range(5):
            monitor.submit_state(None, "replica", 0, state).result()
        assert "sender's name" in advice(monitor, "duplicate states")
        assert monitor.total().count == 1


def test_labels_stamped_after_the_timeout(tmp_path):
    shown = Clicks.generate(1000, seconds=600)
    clicked = shown[shown.label == 1]
    clicked.time += 90_000
    with monitor_of(tmp_path, join=JOIN) as monitor:
        post(monitor, shown, "predictions")
        post(monitor, clicked, "labels")
        assert "longer `timeout`" in advice(monitor, "late labels")


@pytest.mark.parametrize(
    ("feed", "problem", "remedy"),
    [("labels", "missed labels", "`grace`"), ("predictions", "rejected predictions", "DELETE")],
)
def test_what_comes_after_its_ids_are_forgotten(tmp_path, feed, problem, remedy):
    shown = Clicks.generate(2000, seconds=1200)
    with monitor_of(tmp_path, join=JOIN | {"grace": "1m"}, by=None) as monitor:
        post_joined(monitor, shown)
        counted = wait_until(lambda: model_health(monitor)["counted"])
        post(monitor, shown.during(0, 300), feed)
        assert remedy in advice(monitor, problem)
        assert monitor.total().count == counted


def test_a_backfill_is_counted_and_says_so(tmp_path):
    with monitor_of(tmp_path, by=None) as monitor:
        post(monitor, Clicks.generate(600, seconds=600, start=7200))
        post(monitor, Clicks.generate(600, seconds=600))
        assert "If this is a backfill, nothing is lost" in advice(monitor, "late events")
        assert monitor.total(start=START, end=START + 600).count == 600


def test_a_few_labels_after_a_gap_end_the_waits_before_them(tmp_path):
    shown = Clicks.generate(6000, seconds=1200)
    clicked = shown[shown.label == 1]
    with monitor_of(tmp_path, join=JOIN, by=None, idle="0.1s", alerts=[]) as monitor:
        post(monitor, shown, "predictions")
        post(monitor, clicked.during(0, 600), "labels")
        advice(monitor, "stalled labels")
        post(monitor, clicked[-4:], "labels")
        wait_until(lambda: model_health(monitor)["counted"] >= len(shown.during(0, 1070)), 10)
        assert not model_health(monitor)["join"]["stalled"]


def test_rules_on_metrics_that_blocked_payments_hide_are_suspended(tmp_path):
    shown = Clicks.generate(20_000, seconds=600)
    events = [json.loads(line) for line in shown.lines().splitlines()]
    rules = ["recall below 0.1", "recall_at_fpr(0.01) below 0.9", "log_loss above 0.01 overall"]
    with monitor_of(tmp_path, join=JOIN | {"observable": "seen"}, alerts=rules) as monitor:
        post(monitor, [each | {"seen": each["score"] < 0.5} for each in events], "predictions")
        post(monitor, shown[(shown.label == 1) & (shown.score < 0.5)], "labels")
        wait_until(lambda: any(each["figure"] == "log_loss" for each in monitor.alerts()))
        assert not [each for each in monitor.alerts() if "recall" in each["figure"]]


def test_blocked_payments_leave_recall_undefined(tmp_path):
    shown = Clicks.generate(3000, seconds=600)
    events = [json.loads(line) for line in shown.lines().splitlines()]
    with monitor_of(tmp_path, join=JOIN | {"observable": "seen"}) as monitor:
        post(monitor, [each | {"seen": each["score"] < 0.5} for each in events], "predictions")
        post(monitor, shown[(shown.label == 1) & (shown.score < 0.5)], "labels")
        wait_until(lambda: model_health(monitor)["counted"])
        for stretch in ((), (START, START + 120), (None, None, "c0001")):
            found = monitor.report(None, *stretch)
            assert math.isnan(found.figures["recall"]) and found.figures["log_loss"] > 0
            assert f"{(shown.score >= 0.5).sum()} predictions are unobservable" in found.notes[0]
        assert {point["recall"] for point in monitor.series()["points"]} == {None}
        page = view(monitor, monitor.health(), Choice("default", None, None, None, None, None))
        assert "unobservable" in page["notes"][0] and not page["slider"]
        families = Families()
        families.add_metrics("default", monitor.state(), hidden=monitor.hidden_metrics())
        exported = {each.name.removeprefix("streammetrics_") for each in families.collect()}
        assert "log_loss" in exported and not exported & {"recall", "slice_roc_auc"}
        monitor.delete_events(None, START, START + 600).result()
        assert model_health(monitor)["join"]["unobservable"] == 0
