"""Incidents through the real monitor: one for each cause, told once and resolved once."""

import json
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from streammetrics.monitor import notices
from tests.alerts.traffic import FIELDS, Traffic
from tests.monitor.feeds import START, monitor_of
from tests.monitor.test_golden_store import unpack
from tests.servers import wait_until
from tests.serving import receiving, serving

HOOK = "http://127.0.0.1:9/"  # never posted to: it only gives the monitor an outbox
SIZE = 6000  # events in a window of one minute
TABLET = {"device": "d1"}


class Feed:
    """Windows of traffic, one after another."""

    def __init__(self, seed=0):
        self.traffic, self.minute = Traffic(seed, sizes=(3, 3, 2)), 0
        self.traffic.base = -1.5
        self.traffic.shares = [np.array(x) for x in ([0.5, 0.3, 0.2], [0.6, 0.3, 0.1], [0.7, 0.3])]

    def draw(self, minutes, where=None, fault="noise"):
        rows = pd.DataFrame(self.traffic.draw(minutes * SIZE, where, fault))
        rows["ts"] = START + 60 * self.minute + (np.arange(len(rows)) + 0.5) * 60 / SIZE
        self.minute += minutes
        return rows


def lines(rows):
    return rows.to_json(orient="records", lines=True).encode()


def post(monitor, rows):
    for _, window in rows.groupby(rows.ts // 60):
        monitor.submit(lines(window)).result()


def watching(folder, **settings):
    return monitor_of(folder, HOOK, **{"by": list(FIELDS), "lateness": 0} | settings)


def told(monitor):
    return [(each["status"], each["incident"]["cause"]) for each in monitor.outbox(1000)]


def minute_of(time):
    return (datetime.fromisoformat(time).timestamp() - START) / 60


@pytest.mark.parametrize(
    ("where", "fault"),
    [(TABLET, "noise"), ({"country": "c0", "device": "d1"}, "shift"), ({}, "noise")],
)
def test_one_fault_is_one_incident_through_a_restart_until_it_ends(tmp_path, where, fault):
    feed, cause = Feed(), [where] if where else []
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(20))
        assert not monitor.incidents()
        post(monitor, feed.draw(4, where, fault))
        [first] = monitor.incidents()
    with watching(tmp_path, idle=0) as monitor:  # or windows would wait for other clients
        post(monitor, feed.draw(10, where, fault))
        [incident] = monitor.incidents(firing=True)
        assert (incident["id"], incident["cause"], incident["kind"]) == (
            first["id"],
            cause,
            "model",
        )
        assert minute_of(incident["since"]) == 20
        assert sorted(monitor.alerts(), key=lambda each: each["id"]) == incident["alerts"]
        assert len(incident["alerts"]) > 1
        assert told(monitor) == [("firing", cause)]
        while monitor.incidents(firing=True):
            assert feed.minute < 150
            post(monitor, feed.draw(10))
        assert told(monitor) == [("firing", cause), ("resolved", cause)]


def test_another_cause_is_another_incident_and_is_not_accepted_with_the_first(tmp_path):
    feed, second = Feed(1), {"country": "c2"}
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(20))
        post(monitor, feed.draw(10, TABLET))
        rows = feed.draw(6, TABLET)
        rows.loc[rows.country == "c2", "score"] *= 0.5
        post(monitor, rows)
        assert told(monitor) == [("firing", [TABLET]), ("firing", [second])]
        newer, older = monitor.incidents()
        monitor.accept_incident(older["id"]).result()
        assert monitor.incidents(firing=True) == [newer]
        assert "Accepted: " in monitor.outbox()[2]["incident"]["resolution"]


def test_traffic_that_stops_is_one_incident_though_it_moves_the_mix(tmp_path):
    feed = Feed(2)
    feed.traffic.offsets[1][0] = -2.0
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(20))
        post(monitor, feed.draw(8).query("device != 'd0'"))
        [incident] = monitor.incidents()
        assert (incident["kind"], incident["cause"]) == ("traffic", [{"device": "d0"}])
        assert {each["figure"] for each in incident["alerts"]} >= {"count"}
        assert incident["metrics"]["count"]["after"] == 0
        assert ("where", "device=d0") in parse_qsl(incident["link"][1:])


def test_a_limit_that_the_mix_crosses_says_so(tmp_path):
    feed = Feed(3)
    feed.traffic.offsets[2][:] = -2.5, 0.0
    with watching(tmp_path, alerts=["log_loss above 0.35 overall"]) as monitor:
        post(monitor, feed.draw(12))
        feed.traffic.shares[2] = np.array([0.1, 0.9])
        post(monitor, feed.draw(4))
        [incident] = monitor.incidents()
        assert (incident["kind"], incident["cause"]) == ("mix", [])
        assert "the traffic mix moved" in incident["message"]
        assert "placement is 'p1'" in incident["message"]


def test_a_model_that_is_bad_from_the_start_is_one_incident(tmp_path):
    with watching(tmp_path, alerts=["roc_auc below 0.6"]) as monitor:
        post(monitor, Feed(4).draw(10, {}))
        assert told(monitor) == [("firing", [])]
        assert len(monitor.alerts()) > 5


def test_accepting_a_change_leaves_a_limit_firing_and_the_other_way_round(tmp_path):
    feed, rules = Feed(5), ["roc_auc falls 0.05", "roc_auc below 0.6"]
    with watching(tmp_path, by=None, alerts=rules) as monitor:
        post(monitor, feed.draw(10))
        post(monitor, feed.draw(3, {}))

        def accept(rule):
            ids = {each["rule"]: each["id"] for each in monitor.alerts(firing=True)}
            monitor.accept_alert(ids[rule]).result()
            return [each["rule"] for each in monitor.alerts(firing=True)]

        assert accept("roc_auc below limit") == ["roc_auc falls"]
        post(monitor, feed.draw(3, {}))
        assert accept("roc_auc falls") == ["roc_auc below limit"]
        assert told(monitor) == [("firing", [])]


def test_an_incident_and_its_alerts_are_stored_together_or_not_at_all(tmp_path, monkeypatch):
    feed = Feed()
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(20))
        rows = feed.draw(4, TABLET)
        with monkeypatch.context() as patch:
            patch.setattr(notices, "_post", lambda db, model, news: 1 // (not news) - 1)
            assert monitor.submit(lines(rows)).exception()
            assert not [each for each in monitor.alerts() if each["figure"] != "monitor"]
            assert not [each for each in monitor.incidents() if each["kind"] != "monitor"]
        post(monitor, rows)
        assert [x["cause"] for x in monitor.incidents() if x["kind"] != "monitor"] == [[TABLET]]


def test_the_message_and_its_link_over_http(tmp_path):
    feed, name = Feed(), "<!here> a&b=c\n#d"
    healthy, broken = (rows.replace({"d1": name}) for rows in (feed.draw(20), feed.draw(4, TABLET)))
    with receiving() as receiver:
        flags = "--by", "device", "--time", "ts", "--lateness", "0s", "--webhook", receiver.url
        with serving(tmp_path, *flags) as server:
            for rows in (healthy, broken):
                server.client.post("/api/events", content=lines(rows)).raise_for_status()
            wait_until(lambda: receiver.accepted)
            [incident] = server.get("/api/incidents")["incidents"]
            [body] = receiver.accepted
            [alert] = body["alerts"]
            link = alert["incident"]["link"]
            assert link == f"{server.url}/{incident['link']}"
            assert server.client.get(link).status_code == 200
            view = dict(parse_qsl(urlsplit(link).query))
            assert view["slice"] == name
            page = server.get("/api/dashboard", **view)
            assert page["filters"][0]["title"] == "device=" + repr(name)[1:-1]
            assert page["incident"]["id"] == incident["id"]
            accept = f"/api/incidents/{incident['id']}/accept"
            assert [server.client.post(accept).status_code for _ in range(2)] == [200, 404]
            wait_until(lambda: len(receiver.accepted) == 2)
    assert incident["cause"] == [{"device": name}]
    assert not set("<>\n") & set(body["text"])
    assert body["text"].startswith("[FIRING] default: ROC AUC in slice")
    assert "2025-01-01 00:20:00 UTC" in body["text"]
    assert {"id", "model", "rule", "figure", "slice", "value", "since", "message"} <= alert.keys()
    seen = broken[
        (broken.device == name) & (broken.ts < START + 60 * (minute_of(alert["time"]) + 1))
    ]
    after = roc_auc_score(seen.label, seen.score)
    assert incident["metrics"]["roc_auc"]["after"] == pytest.approx(after, abs=0.005)
    [ended] = receiver.accepted[1]["alerts"]
    assert (ended["status"], ended["rule"], ended["key"]) == ("resolved", alert["rule"], name)


def test_the_firing_alerts_of_a_released_store_get_incidents_and_are_not_told_again(tmp_path):
    unpack("1-monitor", tmp_path)
    with receiving() as receiver:
        environment = {"STREAMMETRICS_PUBLIC_URL": "https://example.com/quality"}
        flags = "--config", "monitor.toml", "--webhook", receiver.url
        with serving(tmp_path, *flags, environment=environment) as server:
            firing = server.get("/api/alerts", model="binary", firing=True)
            incidents = server.get("/api/incidents", model="binary", firing=True)["incidents"]
            held = [alert["id"] for each in incidents for alert in each["alerts"]]
            assert sorted(held) == sorted(alert["id"] for alert in firing)
            assert 0 < len(incidents) < len(firing)
            server.client.post(f"/api/incidents/{incidents[0]['id']}/accept").raise_for_status()
            wait_until(lambda: "example.com/quality/?model=binary" in json.dumps(receiver.accepted))
    sent = [x for body in receiver.accepted for x in body["alerts"] if "incident" in x]
    assert [each["status"] for each in sent if each["model"] == "binary"] == ["resolved"]
    assert "Traceback" not in server.log


def test_a_new_slice_at_chance_is_named_beside_an_open_incident(tmp_path):
    feed = Feed(6)
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(20))
        post(monitor, feed.draw(6, {"country": "c2"}))
        rows = feed.draw(12, {"country": "c2"})
        is_new = feed.traffic.random.random(len(rows)) < 0.08
        rows.loc[is_new, "placement"] = "canary"
        rows.loc[is_new, "score"] = feed.traffic.random.permutation(rows.score[is_new])
        post(monitor, rows)
        assert [cause for _, cause in told(monitor)] == [
            [{"country": "c2"}],
            [{"placement": "canary"}],
        ]


def test_an_accepted_incident_pages_again_only_if_it_gets_worse(tmp_path):
    feed, where = Feed(), {"country": "c1"}
    with watching(tmp_path) as monitor:
        post(monitor, feed.draw(8))
        post(monitor, feed.draw(3, where, "shift"))
        [incident] = monitor.incidents()
        monitor.accept_incident(incident["id"]).result()
        post(monitor, feed.draw(4))
        assert told(monitor) == [("firing", [where]), ("resolved", [where])]
        post(monitor, feed.draw(3, where, "noise"))
        assert told(monitor)[2:] == [("firing", [where])]


def test_a_second_fault_is_not_blamed_on_one_that_was_accepted(tmp_path):
    feed, first, second = Feed(), {"country": "c1"}, {"country": "c2"}
    with watching(tmp_path, by=["country", "device"]) as monitor:
        post(monitor, feed.draw(10))
        post(monitor, feed.draw(3, first))
        monitor.accept_incident(monitor.incidents()[0]["id"]).result()
        post(monitor, feed.draw(5, first))
        rows = feed.draw(5, first)
        rows.loc[rows.country == "c2", "score"] = rows.score[rows.country == "c2"].to_numpy()[::-1]
        post(monitor, rows)
        assert told(monitor)[2:] == [("firing", [second])]


def test_a_canary_that_was_accepted_does_not_page_through_other_slices(tmp_path):
    feed, canary = Feed(), {"placement": "p1"}
    with watching(tmp_path, by=["country"], version="placement") as monitor:
        post(monitor, feed.draw(10).query("placement == 'p0'"))
        post(monitor, feed.draw(2, canary))
        monitor.accept_incident(monitor.incidents()[0]["id"]).result()
        post(monitor, feed.draw(10, canary))
        assert told(monitor) == [("firing", [canary]), ("resolved", [canary])]


def test_one_fault_is_one_incident_though_its_slices_overflow(tmp_path):
    feed, where = Feed(), {"country": "c1"}
    with watching(tmp_path, by=["country", "device"], max_slices=4) as monitor:
        post(monitor, feed.draw(10))
        post(monitor, feed.draw(8, where))
        assert told(monitor) == [("firing", [where])]


def test_the_alert_of_a_pair_is_read_and_accepted_after_a_restart(tmp_path):
    feed, where = Feed(), {"country": "c1", "device": "d1"}
    with watching(tmp_path) as monitor:
        post(monitor, healthy := feed.draw(20))
        post(monitor, broken := feed.draw(8, where))
    with watching(tmp_path) as monitor:
        [alert] = [x for x in monitor.alerts() if x["key"] == ["country=c1", "device=d1"]]
        own = pd.concat([healthy, broken]).query("country == 'c1' and device == 'd1'")
        assert monitor.state(slice=alert["slice"]).count == len(own)
        monitor.accept_alert(alert["id"]).result()
        assert alert["id"] not in [each["id"] for each in monitor.alerts(firing=True)]
        assert told(monitor) == [("firing", [where])]
