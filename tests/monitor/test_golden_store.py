"""Stores that version 0.1.0 wrote open whole, and carry on.

These tests use only the configuration file and HTTP, so that they hold whatever the internals are.
`tests/golden/write_monitor_stores.py` shows what is in the stores.
"""

import json
import sqlite3
import time
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.golden import write_monitor_stores as writer
from tests.servers import wait_until
from tests.serving import json_lines, serving

GOLDEN = Path(__file__).parents[1] / "golden"
WORDING = {"message", "notes", "reason", "resolution", "title", "verdict"}
COUNTS = ["received", "counted", "skipped", "rejected", "late", "set_aside", "from_states"]


def unpack(name, folder):
    """Returns what the release recorded."""
    with zipfile.ZipFile(GOLDEN / f"{name}.zip") as archive:
        archive.extractall(folder)
    # Receipts and senders expire by the wall clock, so date them today, in the release's layout.
    with closing(sqlite3.connect(folder / "state/monitor.sqlite")) as db, db:
        for table in ("receipts", "senders"):
            db.execute(f"update {table} set time = ?", (time.time_ns() // 1000,))
    return json.loads((folder / "recorded.json").read_bytes())


@contextmanager
def monitor(folder):
    with serving(folder, "--config", "monitor.toml") as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def recorded(tmp_path):
    return unpack("1-monitor", tmp_path)


@pytest.fixture
def server(recorded, tmp_path):
    with monitor(tmp_path) as server:
        yield server


def health(server, model):
    return next(each for each in server.get("/api/health")["models"] if each["name"] == model)


def assert_same(found, expected, place):
    """Sentences may be reworded, and fields added."""
    if isinstance(expected, dict):
        for name in expected.keys() - WORDING:
            assert name in found, f"{place}.{name}"
            is_old_default = name == "max_slices" and expected[name] == 1000
            assert_same(
                found[name], 10_000 if is_old_default else expected[name], f"{place}.{name}"
            )
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-9, abs=1e-12), place
    else:
        assert found == expected, place


def unmarked(report):
    """The release marked an incomplete slice's name too, which `slice=` then did not find."""
    for row in report["slices"]:
        row["name"] = row["name"].removesuffix(" *" * row["incomplete"])
    return report


def assert_report_as_the_release_went_on(server, recorded, model):
    assert_same(
        server.get("/api/report", model=model), unmarked(recorded["reports_after"][model]), model
    )


def test_it_answers_as_the_release_did_also_after_a_restart(recorded, tmp_path):
    for _ in range(2):
        with monitor(tmp_path) as server:
            for asked in recorded["answers"]:
                path, query = asked["path"], asked["query"]
                found, expected = server.get(path, **query), asked["answer"]
                if "slice" in query and "max_bins" in expected.get("settings", ()):
                    # The release gave a slice's budget here, which is no longer its limit.
                    assert found["settings"]["max_bins"] >= expected["settings"]["max_bins"]
                    found["settings"]["max_bins"] = expected["settings"]["max_bins"]
                expected = unmarked(expected) if path == "/api/report" else expected
                assert_same(found, expected, f"{path} {query}")
            for was in recorded["health"]:
                counts = {name: was[name] for name in [*COUNTS, "firing", "join"]}
                assert_same(health(server, was["name"]), counts, was["name"])
            assert server.get("/api/health")["problems"] == []
            assert server.client.get("/metrics").status_code == 200


def test_new_events_add_to_every_kind(server, recorded):
    new = recorded["new_events"]
    for model in recorded["posted_models"]:
        assert server.post(new, model=model)["accepted"] == len(new)
        assert_report_as_the_release_went_on(server, recorded, model)
    # They are a day later, so the old windows close and roll up.
    wait_until(lambda: health(server, "logged")["closed_until"] >= "2025-01-11")
    history = server.get("/api/report", model="logged", last="30d")
    assert history["count"] == recorded["reports_after"]["logged"]["count"]


def test_pending_predictions_and_parked_labels_find_their_partners(server, recorded):
    before = health(server, "joined")["join"]
    assert (before["pending"], before["waiting_labels"]) == (31, 1)
    provisional = server.get("/api/report", model="joined", provisional=True)
    assert "from before an upgrade" in provisional["notes"][-1]
    for feed, rows in recorded["join_requests"]:
        assert server.post(rows, model="joined", feed=feed)["accepted"] == len(rows)
    wait_until(lambda: health(server, "joined")["counted"] == 90 + 31 + 1)
    for name in ("pending", "parked"):
        report = server.get("/api/report", model="joined", slice=name)
        assert (report["count"], report["actual_rate"]) == (1, 1)
    assert_report_as_the_release_went_on(server, recorded, "joined")


def test_retries_count_once(server, recorded):
    def post(events):
        headers = {"Idempotency-Key": recorded["keyed"]["key"]}
        body = json_lines(events)
        return server.client.post("/api/events?model=binary", content=body, headers=headers)

    def send(sequence):
        query = {"model": "arrival", "sender": "replica", "sequence": sequence}
        state = bytes.fromhex(recorded["sent_state"])
        return server.client.post("/api/states", params=query, content=state).json()

    events, count = recorded["keyed"]["events"], server.get("/api/report", model="binary")["count"]
    assert_same(post(events).json(), {"accepted": len(events), "duplicate": True}, "receipt")
    assert post(events[1:]).status_code == 409
    assert server.get("/api/report", model="binary")["count"] == count
    assert [send(sequence)["duplicate"] for sequence in range(3)] == [True, False, True]
    assert server.get("/api/report", model="arrival")["count"] == 75 + 25


def test_the_file_is_read_on_from_its_position(server, recorded, tmp_path):
    with (tmp_path / "events.jsonl").open("ab") as file:
        file.write(recorded["rest_of_file"].encode())  # it completes a half-written line
    wait_until(lambda: health(server, "file")["counted"] >= 70)
    expected = {"counted": 70, "rejected": 1, "feeds": [{"gaps": 0}]}
    assert_same(health(server, "file"), expected, "file")
    assert_report_as_the_release_went_on(server, recorded, "file")


def test_alerts_go_on_firing_until_they_are_accepted(server, recorded):
    def firing():
        return {alert["id"] for alert in server.get("/api/alerts", model="binary", firing=True)}

    before = firing()
    assert len(before) == 5
    # Two more windows of the same trouble neither resolve an alert nor raise it a second time.
    for minutes in (10, 20):
        events = recorded["new_events"] * 10
        wrong = [e | {"y": 1 - e["y"], "ts": e["ts"] - 86_400 + 60 * minutes} for e in events]
        server.post(wrong, model="binary")
    wait_until(lambda: health(server, "binary")["closed_until"] >= "2025-01-10T00:20")
    alerts = server.get("/api/alerts", model="binary", firing=True)
    (loss,) = [alert["id"] for alert in alerts if alert["figure"] == "log_loss"]
    assert loss in before <= firing()
    assert server.client.post(f"/api/alerts/{loss}/accept").status_code == 200
    assert loss not in firing()


def test_its_incidents_resolve_when_the_feed_recovers(server, recorded):
    assert server.get("/api/incidents", model="binary", firing=True)["incidents"]
    for step in range(1, 21):
        server.post(writer.events(writer.NOW + 600 * step, 1000), model="binary")
    wait_until(lambda: health(server, "binary")["closed_until"] >= "2025-01-10T03:10")
    firing = server.get("/api/incidents", model="binary", firing=True)["incidents"]
    assert [each for each in firing if each["kind"] == "model"] == []


def test_the_labels_that_it_had_met_are_remembered(server, recorded):
    event = recorded["new_events"][0] | {"y": -1, "word": "hma"}
    for model in ("binary", "weighted"):
        assert server.post([event], model=model)["rejected"] == 1
    letters = server.get("/api/dead-letters", model="binary")
    assert len(letters) == 3 + 1


def test_a_store_that_a_stray_label_disabled_works_again(tmp_path):
    """The release counted a third label. It then refused queries and, later, posts as well."""
    recorded = unpack("1-monitor-stray-label", tmp_path)

    def assert_whole(server, new):
        for model, old in recorded["counted"].items():
            count = old["count"] + len(new)
            positives = old["positives"] + sum(event["y"] for event in new)
            assert health(server, model)["counted"] == count
            for span in ({}, {"last": "30d"}):
                report = server.get("/api/report", model=model, **span)
                assert report["count"] == count, model
                if not model.startswith("comparison"):
                    assert sum(report["confusion_matrix"][1]) == positives, model
            points = server.get("/api/series", model=model)["points"]
            assert sum(point["count"] for point in points) == count, model
            server.get("/api/dashboard", model=model)
        assert server.client.get("/metrics").status_code == 200
        assert server.get("/api/health")["writable"]

    new = [event for events in recorded["requests"] for event in events]
    with monitor(tmp_path) as server:
        assert_whole(server, [])
        for events in recorded["requests"]:
            for model in recorded["counted"]:
                assert server.post(events, model=model)["accepted"] == len(events), model
        for model in recorded["counted"]:
            wait_until(
                lambda model=model: (health(server, model)["closed_until"] or "") > "2025-01-12"
            )
        assert_whole(server, new)
    with monitor(tmp_path) as server:
        assert_whole(server, new)
