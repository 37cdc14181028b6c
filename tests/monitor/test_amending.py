"""Late labels, deletion and backfill, against brute force."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.monitor import amending, pending, pipeline, store
from streammetrics.monitor.errors import ConflictError
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.monitor.test_golden_store import health, unpack
from tests.monitor.test_golden_store import monitor as serving_golden
from tests.monitor.test_time import DAY, HOUR, assert_holds, post, seconds
from tests.servers import wait_until

CLICKS = {"timeout": "10m", "on_timeout": "negative", "positives_only": True}
SHORT = {"windows": "3h", "hours": "1d"}


def settle(monitor):
    while monitor.run_task(None, lambda pipeline: pipeline.has_backlog).result():
        pass


def delete(monitor, start, end):
    return monitor.delete_events(None, START + start, START + end).result()


def joined(parts):
    return Clicks(*map(np.concatenate, zip(*(vars(each).values() for each in parts), strict=True)))


def clicks_of(shown, delay=30):
    clicked = shown[shown.label == 1]
    clicked.time += 1000 * delay
    return clicked


def pass_time(monitor, at):
    """Move both feeds on, with events that are never released."""
    beat = Clicks.generate(200, 1, at, first_id=10**9 + 1000 * at)
    post(monitor, beat, "predictions")
    post(monitor, beat, "labels")
    settle(monitor)


def assert_history(monitor, expected, random, until):
    assert_holds(monitor.total(), expected)
    assert_holds(monitor.total(slice="c0001"), expected[expected.campaign == 1])
    for start, end in np.sort(random.integers(-DAY, until, (3, 2))).tolist():
        report = monitor.report(start=START + start, end=START + end)
        held = expected.during(seconds(report.details["start"]), seconds(report.details["end"]))
        assert_holds(report.state.overall(), held)
        one = monitor.total(start=START + start, end=START + end, slice="c0000")
        assert_holds(one, held[held.campaign == 0])
    for point in (points := monitor.series(points=12)["points"]):
        assert point["count"] == len(expected.during(*map(seconds, (point["start"], point["end"]))))
    assert sum(point["count"] for point in points) == len(expected)


def delete_widening(monitor, start, end):
    """The stretch that went, after doing as a refusal says."""
    try:
        deleted = delete(monitor, start, end)
    except ConflictError as refusal:
        ends = [word.split("=")[1].rstrip(".") for word in str(refusal).split() if "=" in word]
        deleted = monitor.delete_events(None, *ends).result()
    assert seconds(deleted.start) <= start < end <= seconds(deleted.end)
    return deleted, seconds(deleted.start), seconds(deleted.end)


@pytest.mark.parametrize("seed", [0, 1])
def test_any_deletions_and_backfills_leave_exactly_the_rest(tmp_path, seed):
    random, now, held = np.random.default_rng(seed), 0, Clicks.generate(1, 1)[:0]
    for _ in range(3):
        with monitor_of(tmp_path, window="10m", retention=SHORT, alerts=[], idle=0) as monitor:
            for _ in range(4):
                length = int(random.integers(HOUR, 9 * HOUR))
                new = Clicks.generate(150, length, now, 2, random.integers(1000))
                old = Clicks.generate(20, HOUR, random.integers(-DAY, now + 1), 2, now)
                post(monitor, new)
                post(monitor, old)
                held, now = joined([held, new, old]), now + length
                start = now - int(random.exponential(12 * HOUR))
                deleted, start, end = delete_widening(monitor, start, start + HOUR // 2)
                gone = held.during(start, end)
                assert deleted.events == len(gone)
                held = joined([held.during(-9 * DAY, start), held.during(end, 99 * DAY)])
                if random.random() < 0.5:
                    post(monitor, gone)
                    held = joined([held, gone])
                settle(monitor)
                assert_history(monitor, held, random, now)
            counts = model_health(monitor)
            assert counts["counted"] - counts["deleted"] == len(held)


@pytest.mark.parametrize(("seed", "on_timeout"), [(0, "negative"), (1, "unknown"), (2, "negative")])
def test_a_join_holds_what_brute_force_does_after_any_amendments(
    tmp_path, monkeypatch, seed, on_timeout
):
    for module in (pending, amending):  # so that releases and rebuilds take several commits
        monkeypatch.setattr(module, "MAX_ROWS", 40)
    random, now = np.random.default_rng(seed), 0
    known = Clicks.generate(1, 1)[:0]  # a label of -1 is none yet
    join = {"timeout": "10m", "on_timeout": on_timeout, "grace": "9h" if seed == 2 else None}
    settings = {"window": "10m", "retention": SHORT, "alerts": [], "idle": 0, "join": join}

    def label(rows, delay):
        labels = known[rows]
        labels.label = known.label[rows] = random.integers(2, size=len(labels))
        labels.time += delay
        return labels

    def send(new, labels_first=False):
        nonlocal known
        new.label[:] = -1
        known = joined([known, new])
        labels = label(len(known) - 1 - np.flatnonzero(random.random(len(new)) < 0.6)[::-1], 0)
        new.label[:] = 0
        for feed, events in [("predictions", new), ("labels", labels)][:: 1 - 2 * labels_first]:
            if len(events):
                assert monitor.submit(events.lines(), feed=feed).result().rejected == 0

    for step in range(0, 12, 4):
        with monitor_of(tmp_path, **settings) as monitor:
            for turn in range(step, step + 4):
                length = 600 * int(random.integers(6, 30))
                send(Clicks.generate(300, length, now, 2, turn, first_id=1000 * turn))
                now += length
                recent = known.time >= 1000 * (START + now - 600 - 2 * HOUR)
                rows = np.flatnonzero(recent & (random.random(len(known)) < 0.2))
                post(monitor, label(rows, 1000 * (1 + turn)), "labels")  # late, and changed
                if turn % 2:
                    start = now - 2 * HOUR - int(random.exponential(6 * HOUR))
                    _, start, end = delete_widening(monitor, start, start + HOUR // 2)
                    gone = known.during(start, end)
                    known = joined([known.during(-9 * DAY, start), known.during(end, 99 * DAY)])
                    send(gone, labels_first=random.random() < 0.5)
                elif turn > 4:
                    send(Clicks.generate(60, HOUR, -DAY * turn // 4, 2, turn, 1000 * turn + 500))
                settle(monitor)
                counts = model_health(monitor)["join"]
                assert counts["missed_labels"] == 0
                ended = known[np.argsort(known.time)][: len(known) - counts["pending"]]
                assert len(ended) >= len(known.during(-9 * DAY, now - HOUR))
                ended = ended[ended.label >= 0] if on_timeout == "unknown" else ended
                ended.label = ended.label.clip(0)
                assert_history(monitor, ended, random, now)
    assert counts["amended_labels"] > 100


def test_a_collector_that_was_down_for_an_hour_loses_no_click(tmp_path):
    shown = Clicks.generate(6000, 3 * HOUR)
    clicked = clicks_of(shown)
    is_held = (clicked.id % 2 == 0) & np.isin(clicked.id, clicked.during(HOUR, 2 * HOUR).id)
    with monitor_of(tmp_path, join=CLICKS, idle=0, alerts=[]) as monitor:
        post(monitor, shown, "predictions")
        post(monitor, clicked[~is_held], "labels", parts=6)
        assert monitor.total().confusion_matrix()[1].sum() < len(clicked) - is_held.sum()
        closed = model_health(monitor)["closed_until"]
        post(monitor, clicked[is_held], "labels")
        settle(monitor)
        counts = model_health(monitor)
        assert (counts["join"]["amended_labels"], counts["closed_until"]) == (is_held.sum(), closed)
        pass_time(monitor, 4 * HOUR)
        assert_holds(monitor.total(), shown)
        found, counts = monitor.total().figures(), model_health(monitor)["join"]

        post(monitor, clicks_of(shown.during(0, 600)), "labels")
        assert model_health(monitor)["join"]["expired_labels"] == shown.during(0, 600).label.sum()

    (tmp_path / "shown.jsonl").write_bytes(shown.lines().replace(b'"label"', b'"other"'))
    (tmp_path / "clicks.jsonl").write_bytes(clicked.lines())
    command = "report shown.jsonl --labels clicks.jsonl --id id --time ts --timeout 10m "
    command += f"--on-timeout negative --all-positive --labels-until {START + DAY} --format json"
    arguments = [sys.executable, "-m", "streammetrics", *command.split()]
    report = json.loads(subprocess.run(arguments, cwd=tmp_path, capture_output=True).stdout)
    assert counts["matched"] == len(clicked) == sum(report["confusion_matrix"][1])
    for name in ("log_loss", "actual_rate", "accuracy"):
        assert found[name] == pytest.approx(report[name], rel=1e-12)
    assert found["roc_auc"] == pytest.approx(report["roc_auc"], abs=1e-4)


@pytest.mark.parametrize("join", [None, CLICKS])
def test_a_large_backfill_counts_and_neither_drags_the_watermark_nor_pages(tmp_path, join):
    live, old = (
        Clicks.generate(1000, 4 * HOUR),
        Clicks.generate(6000, HOUR, -5 * DAY, first_id=9999),
    )
    old.billionths = np.where(old.label, 10**8, 9 * 10**8)
    settings = {"join": join, "idle": 0, "window": "10m", "alerts": ["roc_auc below 0.2"]}
    with monitor_of(tmp_path, **settings) as monitor:

        def send(shown):
            post(monitor, shown, join and "predictions", parts=3)
            if join:
                post(monitor, clicks_of(shown), "labels", parts=3)
            settle(monitor)

        send(live)
        before = model_health(monitor)
        send(old)
        after = model_health(monitor)
        assert_holds(monitor.total(start=START - 6 * DAY, end=START - DAY), old)
        assert after["closed_until"] >= before["closed_until"]
        assert after["feeds"][0]["event_time"] == before["feeds"][0]["event_time"]
        assert not [alert for alert in monitor.alerts() if alert["figure"] == "roc_auc"]
        if join:
            receipt = monitor.submit(live[:50].lines(), feed="predictions").result()
            assert (receipt.accepted, receipt.rejected) == (0, 50)
            assert "DELETE /api/events" in receipt.errors[0]


def test_a_deletion_frees_the_keys_of_its_requests_and_no_others(tmp_path):
    clicks = Clicks.generate(300, 3 * HOUR)
    bodies = {key: clicks.during(*ends).lines() for key, ends in enumerate(
        [(0, 1800), (1800, HOUR + 600), (HOUR + 600, 2 * HOUR), (2 * HOUR, 3 * HOUR)]
    )}  # fmt: skip
    with monitor_of(tmp_path) as monitor:
        monitor.submit(b'{"ts": null, "score": 0.5, "label": 1, "campaign": "c0000"}').result()
        for key, body in bodies.items():
            monitor.submit(body, idempotency_key=str(key)).result()
        skipped = monitor.total().skipped
        for ends in ((None, START), (START, None), (START, START)):
            with pytest.raises(sm.StreamMetricsError):
                monitor.delete_events(None, *ends)
        deleted = delete(monitor, HOUR + 1, 2 * HOUR)
        assert (deleted.events, deleted.idempotency_keys) == (100, 1)
        assert "widened" in deleted.notes[0]
        assert monitor.total().skipped == skipped == 1
        again = [monitor.submit(body, idempotency_key=str(key)) for key, body in bodies.items()]
        assert [again[key].result().duplicate for key in (0, 2, 3)] == [True, False, True]
        assert "new Idempotency-Key" in str(again[1].exception())
        post(monitor, clicks.during(HOUR, HOUR + 600))
        assert_holds(monitor.total(), clicks)
        assert model_health(monitor)["late"] == 0


def test_the_total_keeps_what_has_expired_and_what_only_a_sender_had(tmp_path):
    clicks = Clicks.generate(400, 100 * DAY)
    retention = {"windows": "1d", "hours": "1d", "days": "1d"}
    with monitor_of(tmp_path, window="1d", retention=retention, by=None, idle=0) as monitor:
        post(monitor, clicks, parts=4)
        settle(monitor)
        assert monitor.total(start=START).count < 200
        assert delete(monitor, 99 * DAY, 100 * DAY).events == 4
        assert_holds(monitor.total(), clicks[:-4])
        with pytest.raises(ConflictError, match="past their retention"):
            delete(monitor, 0, 100 * DAY)
        sent = sm.Windowed(sm.BinaryMetrics(missing="skip"), "1d", lateness=0)
        rows = np.r_[380:396, 0]  # the last is late, so no window has it
        sent.update_many(clicks.label[rows], clicks.score[rows], time=clicks.time[rows])
        monitor.submit_state(None, "replica", 0, sent).result()
        with pytest.raises(ConflictError, match="no window has"):
            delete(monitor, 98 * DAY, 99 * DAY)
        assert monitor.total().count == 396 + 17


def test_roll_ups_answer_after_retention_is_raised(tmp_path):
    clicks = Clicks.generate(400, 5 * DAY)
    with monitor_of(tmp_path, window="10m", alerts=[]) as monitor:
        post(monitor, clicks)
        settle(monitor)
    with monitor_of(tmp_path, window="10m", alerts=[], retention={"windows": "30d"}) as monitor:
        stretch = {"start": START + HOUR + 600, "end": START + 5 * HOUR - 600}
        expected = clicks.during(HOUR, 5 * HOUR)
        assert_holds(monitor.total(**stretch), expected)
        assert sum(point["count"] for point in monitor.series(**stretch)["points"]) == len(expected)


def test_a_commit_releases_a_bounded_amount_and_no_window_closes_early(tmp_path, monkeypatch):
    monkeypatch.setattr(pending, "MAX_ROWS", 500)
    finish, seen = pipeline.Pipeline.finish, []

    def watched(self):
        news = finish(self)
        seen.append((self.metadata.counted, self.metadata.late))
        return news

    shown = Clicks.generate(5000, 600)
    with monitor_of(tmp_path, join=CLICKS, idle=0) as monitor:
        post(monitor, shown, "predictions")
        post(monitor, clicks_of(shown), "labels")
        monkeypatch.setattr(pipeline.Pipeline, "finish", watched)
        pass_time(monitor, HOUR)
        assert_holds(monitor.total(), shown)
    counted, late = np.array(seen).T
    assert np.diff(counted).max() == 500 and not late.any()


def test_old_windows_expire_while_late_labels_keep_others_stale(tmp_path, monkeypatch):
    def find_oldest(pipeline):
        rows = pipeline.history.rows(pipeline.db, pipeline.history.window, 0, 2**62)
        return min(at for _, at in rows) // 10**6 - START

    monkeypatch.setattr(amending, "MAX_ROWS", 0)  # so that no rebuild ends
    shown, stale = Clicks.generate(3000, 9 * HOUR), 10**6 * (START + 4 * HOUR)
    with monitor_of(tmp_path, window="10m", join=CLICKS, retention=SHORT, alerts=[]) as monitor:
        monitor.run_task(None, lambda pipeline: pipeline.metadata.stale.append(stale)).result()
        post(monitor, shown, "predictions")
        post(monitor, shown, "labels")
        wait_until(lambda: monitor.run_task(None, lambda p: p.metadata.expired > stale).result())
        assert monitor.run_task(None, find_oldest).result() == HOUR


def test_a_join_refuses_one_class_too_many_as_it_arrives(tmp_path):
    def send(feed, field, numbers, at=0):
        events = [{"id": f"{at} {i}", "ts": START + at, field: f"c{i}"} for i in numbers]
        with monitor_of(tmp_path, **settings) as monitor:
            receipt = monitor.submit(json.dumps(events).encode(), feed=feed).result()
            settle(monitor)
            return receipt.rejected, monitor.total().count

    join = {"timeout": "10m", "on_timeout": "unknown"}
    settings = {"join": join, "prediction": "pred", "by": [], "idle": 0, "alerts": []}
    assert send("predictions", "pred", range(4000)) == (0, 0)
    assert send("labels", "label", range(3900, 4050)) == (0, 0)
    assert send("predictions", "pred", range(4050, 4100)) == (4, 0)
    assert send("labels", "label", range(4090, 4110)) == (14, 0)
    assert send("labels", "label", range(4000), HOUR) == (0, 106)


def test_a_rebuild_that_fails_halfway_changes_nothing_and_is_done_later(tmp_path, monkeypatch):
    monkeypatch.setattr(amending, "MAX_ROWS", 100)
    shown = Clicks.generate(1000, 60)
    rewrite, failures = amending.Rebuilder.rewrite, []

    def fail(self, *arguments):
        failures.append(rewrite(self, *arguments))
        raise sqlite3.OperationalError("disk I/O error")

    with monitor_of(tmp_path, join=CLICKS, idle=0) as monitor:
        post(monitor, shown, "predictions")
        pass_time(monitor, HOUR)
        monkeypatch.setattr(amending.Rebuilder, "rewrite", fail)
        post(monitor, clicks_of(shown), "labels")
        wait_until(lambda: failures)
        assert monitor.total().confusion_matrix().sum(1).tolist() == [1000, 0]
    monkeypatch.setattr(amending.Rebuilder, "rewrite", rewrite)
    with monitor_of(tmp_path, join=CLICKS, idle=0) as monitor:
        settle(monitor)
        assert_holds(monitor.total(), shown)


def test_every_model_of_a_released_store_can_have_a_stretch_deleted(tmp_path):
    recorded = unpack("1-monitor", tmp_path)
    with serving_golden(tmp_path) as server:
        assert server.client.delete("/api/events?model=binary&end=0").status_code == 400
        for model in [*recorded["posted_models"], "joined"]:
            total = server.get("/api/report", model=model)["count"]
            point = server.get("/api/series", model=model)["points"][-1]
            query = {"model": model, "start": point["start"], "end": point["end"]}
            assert (
                server.client.delete("/api/events", params=query).json()["events"] == point["count"]
            )
            assert server.get("/api/report", model=model)["count"] == total - point["count"]
            assert health(server, model)["deleted"] == point["count"]


def test_a_kill_halfway_through_the_upgrade_leaves_the_old_layout(tmp_path):
    unpack("1-monitor", tmp_path)
    script = """
import os, pathlib
from streammetrics.monitor import store
connect = store.Store._connect
def doomed(*arguments, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(lambda statement: "add last" in statement and os._exit(9))
    return db
store.Store._connect = doomed
store.Store(pathlib.Path("state"))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    with closing(sqlite3.connect(tmp_path / "state/monitor.sqlite")) as db:
        assert store.one(db, "pragma user_version") == 1
        receipts = db.execute("select * from receipts").fetchall()
    with closing(store.Store(tmp_path / "state")) as opened, opened.reading() as db:
        assert store.one(db, "pragma user_version") == store.SCHEMA_VERSION
        assert db.execute("select * from receipts").fetchall() == [
            (*r, None, None) for r in receipts
        ]
