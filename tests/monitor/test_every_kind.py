"""Every kind of model goes through the monitor's whole life, and gives the library's answers."""

import asyncio
import shlex
import sqlite3
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import streammetrics as sm
from streammetrics.monitor.api.app import create_app
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.model_kinds import CLASSES, KINDS, REGRESSION
from tests.servers import wait_until
from tests.serving import json_lines

START, POSTS = 1_735_689_600, 12
SCORED, PREDICTED = {"score": "y_score"}, {"prediction": "y_pred"}
OWN_ERRORS = PREDICTED | {"accumulator": "examples.regression:RegressionMetrics"}
# The model's settings, and whether a third label is too many.
MODELS = {
    "binary": (SCORED, True),
    "ranks": (SCORED | {"score_type": "rank"}, True),
    "histogram": (SCORED | {"unlabelled": True, "label": None}, False),
    "logged": (SCORED | PREDICTED, True),
    "decisions": (PREDICTED | {"pos_label": 1}, True),
    "comparison": ({"score": "score_a", "versus": "score_b"}, True),
    "confusion": (PREDICTED, False),
    "multiclass": ({"score": CLASSES}, True),
    "own binary": (SCORED | {"accumulator": "tests.model_kinds:OwnBinaryMetrics"}, True),
    "own confusion": (PREDICTED | {"accumulator": "tests.model_kinds:OwnConfusionMatrix"}, False),
    "regression": (OWN_ERRORS, False),
}


@contextmanager
def running(folder, **settings):
    model = Model.of(**{"label": "y_true", "by": "site", "time": "ts"} | settings)
    with Monitor(Config(state=folder, models=(model,))) as monitor:
        transport = httpx.ASGITransport(create_app(monitor))
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        yield lambda *request, **options: asyncio.run(client.request(*request, **options))


def get(client, path, **query):
    response = client("GET", path, params=query)
    assert response.status_code == 200, response.text
    return response.json()


def post(client, columns, minute):
    """Post the arguments of `update_many`, and return how many events were accepted."""
    columns = {("site" if name == "key" else name): x.tolist() for name, x in columns.items()}
    events = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for event in events:
        event["ts"] = START + 60 * minute
        if isinstance(event.get("y_score"), list):
            event |= zip(CLASSES, event.pop("y_score"), strict=True)
    response = client("POST", "/api/events", content=json_lines(events))
    assert response.status_code == 200, response.text
    return response.json()["accepted"]


def scrape(client):
    response = client("GET", "/metrics", params={"last": "1d"})
    assert response.status_code == 200, response.text
    return {
        (sample.name.removeprefix("streammetrics_"), sample.labels.get("slice")): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def assert_shows(client, expected, kind):
    report, wanted = get(client, "/api/report"), expected.report().to_dict()
    names = ["count", *expected.figures()]
    assert report["kind"] == kind.cls.__name__
    for got, own in zip([report, *report["slices"]], [wanted, *wanted["slices"]], strict=True):
        assert got.get("name") == own.get("name")
        assert [got[name] for name in names] == pytest.approx([own[name] for name in names])

    samples, first = scrape(client), expected.report().headline[0]
    assert samples[first, None] == pytest.approx(wanted[first])
    assert samples["slice_measured_events", "north"] == expected["north"].count
    for slice, state in ((None, expected.total()), ("north", expected["north"])):
        page = get(client, "/api/dashboard", last="all", **({"slice": slice} if slice else {}))
        [(shown, _)] = page["tiles"][0]["readings"]
        assert float(shown) == pytest.approx(state.figures()[first], abs=1e-4)
        assert len(page["timeline"]) == 4 and len(page["slices"]["rows"]) == 2
    rules = get(client, "/api/health")["models"][0]["rules"]
    assert rules == [*kind.defaults, "volume falls", "labels stall"]


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_the_library_through_a_stray_label_and_a_restart(tmp_path, name):
    (settings, refuses_stray), kind, rng = MODELS[name], KINDS[name], np.random.default_rng(0)
    expected = sm.Sliced(kind.new(), by="site")

    def events(size):
        columns = kind.events(rng, size, False) | {"key": rng.choice(["north", "south"], size)}
        return {n: x for n, x in columns.items() if n != "y_true" or name != "histogram"}

    def send(client, columns, minute):
        assert post(client, columns, minute) == len(columns["key"])
        expected.update_many(**columns)

    def send_stray(client, minute):
        stray = events(1)
        if "y_true" in stray:
            stray["y_true"] = np.array(["z" if stray["y_true"].dtype.kind == "U" else -1])
        if refuses_stray:
            assert post(client, stray, minute) == 0
        else:
            send(client, stray, minute)

    with running(tmp_path, **settings) as client:
        send(client, events(40), 0)
        send_stray(client, 0)
        for minute in range(POSTS):
            send(client, events(40), minute)
        assert_shows(client, expected, kind)
    with closing(sqlite3.connect(tmp_path / "monitor.sqlite")) as db:  # it has been compacted
        assert db.execute("select count(*) from states where span = 0").fetchone()[0] < POSTS
    with running(tmp_path, **settings) as client:
        send_stray(client, POSTS)
        send(client, events(40), POSTS)
        assert_shows(client, expected, kind)


SAMPLED = {name: settings for name, (settings, _) in MODELS.items()} | {
    "obvious names": {"label": None, "by": None, "time": None},
    "obvious regression": {"label": None, "accumulator": OWN_ERRORS["accumulator"]},
    "declared classes": PREDICTED | {"classes": CLASSES},
    "counts": {"trials": "shown"},
    "weights": {"weight": "cost", "pos_label": "spam"},
}


@pytest.mark.parametrize("name", SAMPLED)
def test_the_sample_command_leaves_no_trace_of_an_event_that_would_count(tmp_path, name):
    with running(tmp_path, **SAMPLED[name]) as client:
        _, url, *_, sample = shlex.split(get(client, "/api/dashboard")["first_steps"])
        assert client("POST", url, content=sample).json()["accepted"] == 1
        [feed] = get(client, "/api/health")["models"][0]["feeds"]
        assert (feed["received"], feed["fields"]) == (0, {})
        assert client("POST", "/api/events", content=sample).json()["accepted"] == 1
        assert get(client, "/api/report")["count"] == 1


def test_default_rules_are_listed_before_a_window_closes(tmp_path):
    with running(tmp_path, **OWN_ERRORS) as client:
        assert get(client, "/api/health")["models"][0]["rules"][0] == "mae worsens"


def test_the_default_rule_of_a_class_of_your_own_fires_after_a_restart(tmp_path):
    rng = np.random.default_rng(0)

    def send(client, minutes, is_faulty):
        for minute in minutes:
            columns = REGRESSION.events(rng, 1000, is_faulty) | {"key": np.full(1000, "north")}
            post(client, columns, minute)

    with running(tmp_path, lateness=0, **OWN_ERRORS) as client:
        send(client, range(8), is_faulty=False)
        assert get(client, "/api/alerts") == []
    with running(tmp_path, lateness=0, **OWN_ERRORS) as client:
        send(client, range(8, 11), is_faulty=True)
        alerts = wait_until(lambda: get(client, "/api/alerts", firing=True))
        assert {(alert["rule"], alert["slice"]) for alert in alerts} == {
            ("mae worsens", None),
            ("mae worsens", "north"),
        }
        assert get(client, "/api/dashboard")["tiles"][0]["firing"]
        assert scrape(client)["firing_alerts", None] == 2
