"""Asking the monitor for any values of its slice fields, while keys come and go."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import streammetrics as sm
from tests.monitor.feeds import START, monitor_of
from tests.serving import serving

CONFIG = """
[models.ads]
by = ["country", "device", "campaign"]
time = "time"
window = "10m"
max_slices = 60
alerts = []
"""


def campaigns():
    """Twelve hours. Each has 20 new campaigns, and the last has a large one too."""
    rng, size = np.random.default_rng(0), 7200
    second = np.arange(size) * 6
    campaign = (second // 3600 * 20 + rng.integers(20, size=size)).astype(str)
    campaign[(second >= 11 * 3600) & (rng.random(size) < 0.3)] = "new"
    score = rng.integers(1, 100, size) / 100
    columns = {"label": (rng.random(size) < score).astype(int), "score": score}
    columns |= {"country": rng.choice(["uk", "jp", "a / b=c"], size), "campaign": campaign}
    columns |= {"device": rng.choice(["phone", "tablet"], size), "time": START + second}
    return pd.DataFrame(columns)


EVENTS = campaigns()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    (folder / "monitor.toml").write_text(CONFIG)
    with serving(folder, "--config", "monitor.toml") as server:
        for start in range(0, len(EVENTS), 400):
            server.post(json.loads(EVENTS[start : start + 400].to_json(orient="records")))
        yield server.client


def get(client, route, **query):
    answer = client.get(f"/api/{route}", params=query)
    assert answer.status_code == 200, answer.text
    return answer.json()


@pytest.mark.parametrize("hours", [None, (0, 12), (9, 12), (11.5, 12)])
def test_a_field_alone_is_exact_in_every_range(client, hours):
    stretch, events = {}, EVENTS
    if hours:
        start, end = (int(START + 3600 * hour) for hour in hours)
        stretch, events = {"start": start, "end": end}, EVENTS.query("@start <= time < @end")
    for field in ("country", "device"):
        listed = get(client, "report", by=field, **stretch)["slices"]
        assert {row["name"]: row["count"] for row in listed} == dict(events[field].value_counts())
    listed = get(client, "report", by="campaign", **stretch)["slices"]
    assert (listed[0]["name"], listed[0]["count"]) == ("new", sum(events.campaign == "new"))
    own = events[events.country == "a / b=c"]
    for choice in ("where", "slice"):
        report = get(client, "report", **{choice: "country=a / b=c"}, **stretch)
        assert (report["count"], report["incomplete"]) == (len(own), False)
        assert report["log_loss"] == pytest.approx(log_loss(own.label, own.score))


def test_by_default_a_key_with_a_hundredth_of_the_traffic_has_nearly_all_its_events(tmp_path):
    """It hides for long among 3,000 keys that are each larger, and then takes off."""
    keys = np.append(np.arange(3000), -1)
    with monitor_of(tmp_path, by="campaign", alerts=[]) as monitor:
        for minute in range(6):
            sent = sm.Windowed(monitor.model(None).template(), "1m")
            trials = np.append(np.full(3000, 10), 1800 if minute == 5 else 9)
            sent.update_counts(
                0 * keys, trials, np.full(len(keys), 0.1), key=keys, time=START + 60 * minute
            )
            monitor.submit_state(None, "a", minute, sent).result()
        state = monitor.state(start=START, end=START + 360)
        assert 0.01 < 1845 / state.count < 0.011 and state[-1].count >= 0.99 * 1845


def test_every_route_takes_where(client):
    query, count = {"where": "device=tablet", "last": "1d"}, sum(EVENTS.device == "tablet")
    assert sum(point["count"] for point in get(client, "series", **query)["points"]) == count
    assert sm.from_bytes(client.get("/api/state", params=query).content).count == count
    page = get(client, "dashboard", **query)
    assert (page["count"], page["filters"][0]["title"]) == (count, "device=tablet")


@pytest.mark.parametrize(
    ("query", "condition"),
    [
        ({"where": ["device=phone", "country=uk"]}, "device == 'phone' and country == 'uk'"),
        ({"slice": "country=a / b=c / device=phone"}, "country == 'a / b=c' and device == 'phone'"),
        ({"slice": "country=uk, device=phone"}, "device == 'phone' and country == 'uk'"),
        ({"slice": "uk / phone / 3"}, "device == 'phone' and country == 'uk' and campaign == '3'"),
    ],
)
def test_an_answer_that_may_lack_events_says_so(client, query, condition):
    report = get(client, "report", **query)
    assert report["count"] < len(EVENTS.query(condition))
    assert report["count"] or "campaign" in condition
    assert report["incomplete"] and "may lack events" in report["notes"][0]
    assert "may lack events" in get(client, "series", points=1, **query)["notes"][0]
    assert client.get("/api/state", params=query).headers["Streammetrics-Incomplete"]


def test_a_combination_is_whole_where_nothing_overflowed(client):
    query = {"where": "country=uk", "by": "device", "start": START, "end": START + 600}
    events = EVENTS[:100].query("country == 'uk'")
    report = get(client, "report", **query)
    assert {r["name"]: r["count"] for r in report["slices"]} == dict(events.device.value_counts())
    assert not report["incomplete"] and not any(row["incomplete"] for row in report["slices"])


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("slice=uk", 404, "country=VALUE, device=VALUE, campaign=VALUE"),
        ("slice=contry=uk", 404, "country / device / campaign"),
        ("slice=country=uk / country=jp", 404, "a field twice"),
        ("where=contry=uk", 404, "These are: country, device, campaign"),
        ("by=contry", 404, "These are: country, device, campaign"),
        ("where=uk", 400, "FIELD=VALUE"),
        ("where=country=uk&where=country=jp", 400, "two values"),
        ("where=country=uk&slice=(other)", 400, "not both"),
        ("by=country&slice=(other)", 400, "give by with where"),
    ],
)
def test_what_cannot_exist_is_an_error(client, query, status, cause):
    answer = client.get(f"/api/report?{query}")
    assert answer.status_code == status and cause in answer.text


def test_a_value_is_found_as_it_was_sent(tmp_path):
    sent = [7.0, 7, True, " uk", "", "true"]
    with monitor_of(tmp_path, alerts=[]) as monitor:
        events = [{"ts": START, "label": 1, "score": 0.5, "campaign": each} for each in sent]
        monitor.submit(json.dumps(events).encode()).result()
        counts = [monitor.total(slice={"campaign": str(each)}).count for each in sent]
        assert counts == [2, 2, 2, 1, 1, 2]
