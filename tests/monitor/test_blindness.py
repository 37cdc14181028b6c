"""Every event sent is in the metrics or is accounted for, and green means that it is judged."""

import json
import os
import re
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.alerts import Alerts
from streammetrics.io.sources.stdin import StdinSource
from streammetrics.monitor import engine, problems, symptoms
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.dashboard.verdict import verdict
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.errors import DiskFull
from streammetrics.streams.times import SECOND, instant
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

HOOK = "http://127.0.0.1:9/"  # never posted to: it only gives the monitor an outbox
SIZE, MINUTES = 600, 5  # of a batch
BRISK = {"window": "0.1s", "lateness": "0.1s", "idle": "0.1s", "time": None, "by": None}


def renamed(**names):
    return lambda event: {names.get(name, name): value for name, value in event.items()}


# What each fault does to an event, the problem that it raises, and words of the advice.
FAULTS = {
    "scroe": (renamed(score="scroe"), "skipped events", "'scroe' instead, set `score`"),
    "y_true": (renamed(label="y_true", score="proba"), "skipped events", "'y_true'.*'proba'"),
    "timestamp": (renamed(ts="timestamp"), "skipped events", "'timestamp' instead, set `time`"),
    "nan": (
        lambda event: event | {"score": "NaN"},
        "skipped events",
        "no value in 'score'|'replica'",
    ),
    "logit": (lambda event: event | {"score": -3}, "rejected events", "'score' is -3.*score_type"),
    "maybe": (lambda event: event | {"label": "maybe"}, "rejected events", "'label' is 'maybe'"),
    "late": (lambda event: event | {"ts": START}, "late events", "raise `lateness`"),
    "future": (lambda event: event | {"ts": 4e9}, "events set aside", "time zone"),
}


@pytest.fixture
def brisk(monkeypatch):
    """Problems pass in a moment, while windows stay a minute long."""
    for module in (symptoms, problems):
        monkeypatch.setattr(module, "pace", lambda model: SECOND // 20)


def batch(turn, fault=None, share=0.0):
    """Five minutes of events, of which a share has the fault."""
    random = np.random.default_rng(turn)
    scores, times = random.random(SIZE), np.linspace(0, 60 * MINUTES, SIZE, endpoint=False)
    events = [
        {
            "label": int(random.random() < score),
            "score": score,
            "ts": START + 60 * MINUTES * turn + at,
        }
        for score, at in zip(scores.tolist(), times.tolist(), strict=True)
    ]
    return [fault(each) if random.random() < share else each for each in events]


def lines(events):
    return [json.dumps(each).encode() for each in events]


def level(monitor, name):
    firing = monitor.incidents(name, firing=True)
    return verdict(monitor, health_of(monitor, name), [], firing)["level"]


def health_of(monitor, name):
    return next(each for each in monitor.health()["models"] if each["name"] == name)


def told(monitor, name="default"):
    """What the webhook would hear of a model's problems."""
    own = (each for each in monitor.outbox(1000) if each["model"] == name)
    return [(each["status"], each["rule"]) for each in own if problems.is_problem(each)]


def assert_accounted(monitor, name, sent, unjudged):
    """The property. `unjudged` of the last batch's events were such that no rule can see them."""
    wait_until(lambda: health_of(monitor, name)["received"] == sent)
    found = health_of(monitor, name)
    assert monitor.total(name).count + found["skipped"] + found["rejected"] == sent
    if unjudged > 0.1 * SIZE:
        assert found["problems"] and not monitor.health()["ok"]
        assert level(monitor, name) != "good"
    elif not found["problems"]:
        assert (
            instant(found["closed_until"]) > instant(found["feeds"][0]["event_time"]) - 180 * SECOND
        )
    return found


@pytest.fixture(params=["posts", "file", "stdin", "kafka", "redis", "senders"])
def carrier(request, tmp_path, monkeypatch):
    """Opens a way in for a model: its source, and a function that sends events."""
    kind, sequences, pipes = request.param, count(), {}

    def post(monitor, name, events):
        receipt = monitor.submit(b"\n".join(lines(events)), name).result()
        assert receipt.accepted + receipt.skipped + receipt.rejected == len(events)
        assert bool(receipt.errors) == (receipt.accepted < len(events))

    def send_state(monitor, name, events):
        state = sm.Windowed(sm.BinaryMetrics(missing="skip"), "1m")
        for each in events:
            state.update(each["label"], float(each["score"]), time=each["ts"])
        receipt = monitor.submit_state(name, "replica", next(sequences), state).result()
        assert (receipt.accepted, receipt.skipped) == (state.count, state.skipped)

    def open_way(name):
        if kind in ("posts", "senders"):
            return None, post if kind == "posts" else send_state
        if kind in ("kafka", "redis"):
            broker = request.getfixturevalue(kind)
            topic = broker.new_topic(1) if kind == "kafka" else broker.new_topic()
            return broker.url(topic), lambda monitor, name, events: broker.send(
                topic, lines(events)
            )
        end = path = str(tmp_path / f"{name}.jsonl")
        if kind == "stdin":  # a process has only one, so each model gets a pipe in its place
            source, end = os.pipe()
            stack.callback(os.close, source)
            pipes[path] = StdinSource(source)
            pipes[path].identity = path
            monkeypatch.setattr(engine, "open_source", lambda path, *settings: pipes[path])
        file = stack.enter_context(open(end, "ab", buffering=0))  # noqa: SIM115
        return path, lambda monitor, name, events: file.write(b"\n".join([*lines(events), b""]))

    with ExitStack() as stack:
        open_way.faults = ["nan", "late", "future"] if kind == "senders" else [*FAULTS]
        yield open_way


def test_each_fault_of_each_source_fires_once_and_resolves(carrier, brisk, tmp_path, caplog):
    ways = {name: carrier(name) for name in carrier.faults}
    models = [
        Model.of(name=name, source=source, time="ts", alerts=["roc_auc below 0.5"])
        for name, (source, _) in ways.items()
    ]
    turns = count()
    with Monitor(Config(state=tmp_path / "state", webhook=HOOK, models=tuple(models))) as monitor:

        def send(share):
            turn = next(turns)
            for name, (_, deliver) in ways.items():
                deliver(monitor, name, batch(turn, FAULTS[name][0], share))
            return {n: assert_accounted(monitor, n, (turn + 1) * SIZE, share * SIZE) for n in ways}

        assert level(monitor, "nan") == "idle"
        send(0)
        send(0.01)
        assert monitor.health()["ok"] and level(monitor, "nan") == "good"
        send(0.4)
        for name, found in send(0.4).items():
            _, problem, advice = FAULTS[name]
            assert re.search(advice, found["problems"][problem])
            assert re.search(rf"\[FIRING\] {name}: .*{advice}", caplog.text)
        wait_until(lambda: send(0) and not time.sleep(0.2) and monitor.health()["ok"])
        for name in ways:
            assert told(monitor, name) == [(s, FAULTS[name][1]) for s in ("firing", "resolved")]
            assert level(monitor, name) == "good"


def test_requests_that_share_a_commit_each_hear_of_their_own_skips(tmp_path):
    with monitor_of(tmp_path, by=None) as monitor:
        monitor.submit(*lines(batch(0)[:1])).result()
        monitor.run_task(None, lambda pipeline: time.sleep(0.1))
        bodies = [batch(0)[:3] + batch(0, FAULTS["scroe"][0], 1)[:bad] for bad in range(4)]
        receipts = [monitor.submit(json.dumps(body).encode()) for body in bodies]
        found = [(each.result().accepted, each.result().skipped) for each in receipts]
    assert found == [(3, bad) for bad in range(4)]
    assert receipts[2].result().errors[0].startswith("2 events have no field 'score', but have")


@pytest.mark.parametrize("kind", ["kafka", "redis"])
def test_a_gap_is_a_problem_through_restarts_until_it_is_accepted(request, kind, tmp_path):
    broker = request.getfixturevalue(kind)
    topic, events = broker.new_topic(), lines(batch(0)[:8])
    settings = {"source": broker.url(topic), "by": None, "webhook": HOOK}
    broker.send(topic, events)
    with monitor_of(tmp_path, **settings) as monitor:
        wait_until(lambda: model_health(monitor)["received"] == 8)
    broker.overflow(topic, events[0])
    with monitor_of(tmp_path, **settings) as monitor:
        wait_until(lambda: "lost events" in model_health(monitor)["problems"])
    with monitor_of(tmp_path, **settings) as monitor:
        assert not monitor.health()["ok"]
        [alert] = monitor.alerts(firing=True)
        monitor.accept_alert(alert["id"]).result()
    with monitor_of(tmp_path, **settings) as monitor:
        assert monitor.health()["ok"]
        assert told(monitor) == [("firing", "lost events"), ("resolved", "lost events")]


def test_a_denied_topic_is_a_problem_until_it_can_be_read(kafka, tmp_path):
    topic = kafka.new_topic(1)
    with monitor_of(tmp_path, HOOK, source=kafka.url(topic), by=None) as monitor:
        with kafka.denied(topic):
            assert "Read" in wait_until(lambda: monitor.health()["problems"])[0]
        kafka.send(topic, lines(batch(0)))
        wait_until(lambda: monitor.total().count == SIZE and monitor.health()["ok"])
        assert told(monitor) == [(s, "unreadable events") for s in ("firing", "resolved")]


def test_a_source_that_comes_and_goes_does_not_flap(tmp_path):
    log = tmp_path / "log.jsonl"
    with monitor_of(tmp_path / "state", HOOK, source=str(log)) as monitor:
        wait_until(lambda: told(monitor))
        [pump] = monitor._runners["default"].pumps
        log.touch()
        wait_until(lambda: monitor.health()["ok"])
        status = pump.status
        for error in ("Down.", None) * 3:
            pump.status = lambda error=error: replace(status(), error=error)
            monitor.run_task(None, lambda pipeline: None).result()
        assert [status for status, _ in told(monitor)] == ["firing", "resolved", "firing"]


JOIN = {"timeout": "1m", "on_timeout": "negative", "positives_only": True}


@pytest.mark.parametrize("join", [None, JOIN | {"timeout": "1h"}])
def test_silence_is_a_problem_from_the_start_and_through_a_restart(tmp_path, join):
    feed = "predictions" if join else "events"
    with monitor_of(tmp_path, HOOK, join=join, **BRISK) as monitor:
        assert f"No {feed} have arrived yet" in wait_until(lambda: monitor.health()["problems"])[0]
    with monitor_of(tmp_path, HOOK, join=join, **BRISK) as monitor:
        assert not monitor.health()["ok"]
        monitor.submit(b'{"id": 1, "label": 1, "score": 0.5}', feed=feed).result()
        assert "arrived since" in wait_until(lambda: monitor.health()["problems"])[0]
        assert told(monitor) == [(s, f"silent {feed}") for s in ("firing", "resolved", "firing")]


def test_a_sparse_feed_is_not_silent_between_its_events():
    random, rhythm, now, silences = np.random.default_rng(0), symptoms.Rhythm(), 0, 0
    for received, gap in enumerate(random.exponential(600 * SECOND, 1000).tolist(), 1):
        silences += received > 20 and gap > rhythm.limit(180 * SECOND)
        rhythm.update(received, now := now + int(gap), 180 * SECOND)
    assert silences <= 1


@pytest.mark.parametrize("problem", ["unmatched labels", "duplicate predictions", "stalled labels"])
def test_what_a_join_cannot_use_is_a_problem(tmp_path, problem):
    shown = Clicks.generate(3000)
    clicked = shown[shown.label == 1]
    if problem == "unmatched labels":
        clicked.id += 10**6
    elif problem == "duplicate predictions":
        shown.id //= 2
    else:
        clicked = clicked.during(0, 600)
    with monitor_of(tmp_path, join=JOIN, idle="0.1s", alerts=[]) as monitor:
        monitor.submit(shown.lines(), feed="predictions").result()
        monitor.submit(clicked.lines(), feed="labels").result()
        wait_until(lambda: problem in model_health(monitor)["problems"])


def test_an_alert_that_absent_labels_explain_points_at_them(tmp_path):
    shown = Clicks.generate(60_000, seconds=1800)
    clicked = shown[
        (shown.label == 1) & ((shown.time < (START + 1200) * 1000) | (shown.id % 2 > 0))
    ]
    with monitor_of(tmp_path, join=JOIN, by=None) as monitor:
        monitor.submit(shown.lines(), feed="predictions").result()
        monitor.submit(clicked.lines(), feed="labels").result()
        [alert] = wait_until(lambda: monitor.alerts(firing=True))
        assert alert["figure"] == "calibration_ratio"
        assert alert["message"].startswith("Labels may be missing")
        monitor.accept_alert(alert["id"]).result()
        assert not monitor.alerts(firing=True)


def test_times_that_stand_still_are_a_problem(tmp_path):
    body = b"\n".join(lines(batch(0, FAULTS["late"][0], 1)))
    with monitor_of(tmp_path, **BRISK | {"time": "ts", "idle": "0.5s"}) as monitor:
        wait_until(lambda: monitor.submit(body).result() and not monitor.health()["ok"])
        assert model_health(monitor)["problems"].keys() <= {"unjudged events", "late events"}


def test_rules_that_raise_are_a_problem_until_they_work(tmp_path, monkeypatch):
    with monitor_of(tmp_path, by=None) as monitor:
        with monkeypatch.context() as patch:
            patch.setattr(Alerts, "observe", lambda *given: 1 / 0)
            monitor.submit(b"\n".join(lines(batch(0)))).result()
        assert "ZeroDivisionError" in model_health(monitor)["problems"]["failing rules"]
        monitor.submit(b"\n".join(lines(batch(1)))).result()
        assert monitor.health()["ok"]


def test_the_webhook_hears_of_a_stopped_model(tmp_path):
    with monitor_of(tmp_path, HOOK, by=None) as monitor:
        monitor.submit(b"\n".join(lines(batch(0)))).result()
    with monitor_of(tmp_path, HOOK, by=None, window="5m") as monitor:
        assert wait_until(lambda: told(monitor)) == [("firing", "stopped model")]
    with monitor_of(tmp_path, HOOK, by=None) as monitor:
        assert told(monitor)[1:] == [("resolved", "stopped model")]


def test_the_webhook_hears_of_a_full_disk(tmp_path, monkeypatch):
    with monitor_of(tmp_path, HOOK) as monitor:
        monitor._write(lambda db: db.execute("pragma max_page_count = 1").fetchall()).result()
        with pytest.raises(DiskFull):
            monitor.submit(Clicks.generate(20_000).lines()).result()
        assert "disk is full" in monitor.outbox()[0]["message"]
        monitor.mark_sent(monitor.outbox())
        assert not monitor.outbox()
        monkeypatch.setattr(problems, "STORE_CALM", 0)
        assert [each["status"] for each in monitor.outbox()] == ["resolved"]
