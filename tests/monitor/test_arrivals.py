"""A joined model before its waits end: arrivals, provisional metrics, and one page for a fault."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from benchmarks import drills
from benchmarks.bench_delayed import Feed
from streammetrics.monitor import inbox
from streammetrics.monitor.join_judging import ArrivalJudge
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.monitor.test_every_kind import KINDS, MODELS, get, running, scrape
from tests.monitor.test_every_kind import post as post_columns
from tests.serving import wait_until

LONG = {"timeout": "90d", "on_timeout": "negative"}


@pytest.fixture(autouse=True)
def _no_lingering(monkeypatch):
    monkeypatch.setattr(inbox, "LINGER", 0.001)


def post(monitor, events, feed="predictions"):
    assert monitor.submit(events.lines(), feed=feed).result().accepted == len(events)


def count_arrivals(monitor, **choice):
    return sum(point["count"] for point in monitor.arrivals(**choice)["points"])


def test_predictions_are_counted_once_as_they_come_and_can_be_deleted(tmp_path):
    shown = Clicks.generate(3000, seconds=300)
    with monitor_of(tmp_path, join=LONG) as monitor:
        post(monitor, shown[:2000])
    with monitor_of(tmp_path, join=LONG) as monitor:
        post(monitor, shown[1000:])
        points = monitor.arrivals(slice="c0001")["points"]
        assert len(points) == 5
        for minute, point in enumerate(points):
            own = shown[shown.campaign == 1].during(60 * minute, 60 * minute + 60).score
            expected = len(own), own.mean(), (own >= 0.5).mean()
            names = "count", "predicted_rate", "flag_rate"
            assert [point[name] for name in names] == pytest.approx(expected)
        assert not monitor.total().count

        monitor.delete_events(None, START + 60, START + 120).result()
        assert count_arrivals(monitor) == 2400
        assert "beside a deleted stretch" in monitor.report(provisional=True).notes[-1]
        post(monitor, shown)
        assert count_arrivals(monitor) == 3000


def test_scores_that_collapse_page_at_once_with_their_cause(tmp_path):
    shown = Clicks.generate(60_000, seconds=1200, campaigns=3)
    shown.billionths[(shown.time >= (START + 840) * 1000) & (shown.campaign == 2)] //= 20
    with monitor_of(tmp_path, join=LONG) as monitor:
        post(monitor, shown)
        early = lambda: model_health(monitor)["join"]["provisional"]  # noqa: E731
        wait_until(lambda: early()["arrivals_judged_until"] >= "2025-01-01T00:18")
        [incident] = [each for each in monitor.incidents() if each["kind"] != "monitor"]
        assert incident["cause"] == [{"campaign": "c0002"}]
        assert "provisional=true" in incident["link"]
        assert "No prediction has had a label yet" in monitor.health()["notes"][0]


def test_a_join_whose_slices_overflow_goes_on_and_says_what_it_may_lack(tmp_path):
    shown = Clicks.generate(6000, seconds=1200, campaigns=30)
    join = {"timeout": "10m", "on_timeout": "negative"}
    with monitor_of(tmp_path, join=join, max_slices=20, lateness="0s") as monitor:
        for start in range(0, 1200, 60):
            post(monitor, minute := shown.during(start, start + 60))
            post(monitor, minute[minute.label == 1], "labels")
        assert monitor.health()["problems"] == []
        assert monitor.report(provisional=True).to_dict()["count"] == len(shown)
        stretch = {"start": START + 720, "provisional": True}
        for choice in ("c0007", {"campaign": "c0007"}):
            report = monitor.report(slice=choice, **stretch).to_dict()
            assert report["count"] < sum(shown.during(720, 1200).campaign == 7)
            assert report["incomplete"] and "may lack events" in report["notes"][0]
            series = monitor.series(slice=choice, **stretch)
            assert sum(point["count"] for point in series["points"]) == report["count"]
            assert "may lack events" in " ".join(series["notes"])
        rows = monitor.report(**stretch).to_dict()["slices"]
        assert all(row["incomplete"] for row in rows if row["name"] == "c0007")


def test_before_the_first_timeout_only_what_needs_no_delays_is_given(tmp_path):
    shown = Clicks.generate(4000, seconds=240)
    clicked = shown[shown.label == 1]
    clicked.time += 1000
    undone = clicked[:100]
    undone.label[:], undone.time = 0, undone.time + 1000
    with running(tmp_path, join=LONG, label="label", by="campaign") as client:
        for feed, events in (("predictions", shown), ("labels", clicked), ("labels", undone)):
            client("POST", f"/api/events?feed={feed}", content=events.lines()).raise_for_status()
        shown.label[undone.id] = 0

        report = get(client, "/api/report", provisional=True, last="1h")
        assert report["provisional"] and report["count"] == 4000
        assert report["maturity"] is report["calibration_ratio"] is None
        expected = roc_auc_score(shown.label, shown.score)
        assert report["roc_auc"] == pytest.approx(expected, abs=0.003)
        series = get(client, "/api/series", provisional=True, where="campaign=c0001")
        [point] = series["points"]
        assert point["provisional"] and point["count"] == (shown.campaign == 1).sum()
        assert "waited the whole 90d" in series["notes"][0]
        assert get(client, "/api/arrivals", last="2m")["points"][-1]["count"] == 1000
        assert not get(client, "/api/series")["points"]
        scraped = scrape(client)
        assert (scraped["arrival_events", None], scraped["join_judging", None]) == (4000, 0)


@pytest.mark.parametrize("name", ["logged", "comparison", "confusion", "multiclass"])
def test_every_kind_is_counted_on_arrival(tmp_path, name):
    events = KINDS[name].events(np.random.default_rng(0), 40, False)
    events |= {"key": np.array(["north"] * 40), "id": np.arange(40)}
    join = {"timeout": "30m", "on_timeout": "unknown"}
    with running(tmp_path, **MODELS[name][0], join=join) as client:

        def feed(name):
            return lambda *request, **more: client(*request, params={"feed": name}, **more)

        assert post_columns(feed("predictions"), events, 0) == 40
        assert post_columns(feed("labels"), {n: x[:30] for n, x in events.items()}, 1) == 30
        assert [point["count"] for point in get(client, "/api/arrivals")["points"]] == [40]
        assert get(client, "/api/report", provisional=True)["count"] == 30


def test_a_fault_pages_early_with_its_cause_and_not_again_when_it_matures(tmp_path):
    feed = Feed("10m", 0, "positives fall by 30%", "slice", slice=1, onset=8, end=13, size=16_000)
    with feed.open(tmp_path) as monitor:
        [*feed.post(monitor, range(15))]
        [incident] = monitor.incidents()
        assert incident["cause"] == [{"campaign": "c0001"}]
        assert "provisional" in incident["message"]
        monitor.run_task(None, lambda pipeline: pipeline.reload()).result()
        [*feed.post(monitor, range(15, 26))]
        assert [(x["id"], x["status"]) for x in monitor.incidents()] == [(1, "resolved")]

        points = monitor.series(provisional=True)["points"]
        assert [point["provisional"] for point in points] == [False] * 15 + [True] * 11
        maturities = [point["maturity"] for point in points]
        assert maturities == sorted(maturities, reverse=True)
        for tick in (17, 21, 24):
            actual = feed.draw(tick)[0].label.mean()
            assert points[tick]["actual_rate"] == pytest.approx(actual, rel=0.08)


def test_a_fault_that_only_late_labels_show_pages_when_they_are_final():
    [page] = Feed("10m", 0, "late positives vanish", onset=8, size=3000).page(21)
    assert page["kind"] == "model" and "provisional" not in page["message"]


def test_labels_that_slow_down_are_not_blamed_on_the_model():
    [page] = Feed("10m", 0, delays="slowing", onset=10, size=5000).page(15)
    assert [alert["rule"] for alert in page["alerts"]] == ["slow labels"]


def test_what_was_accepted_early_does_not_page_when_it_is_final(tmp_path):
    feed = Feed("10m", 0, "positives rise by 30%", onset=8, size=5000)
    with feed.open(tmp_path) as monitor:
        [*feed.post(monitor, range(15))]
        [incident] = monitor.incidents()
        monitor.accept_incident(incident["id"]).result()
        [*feed.post(monitor, range(15, 22))]
        assert [each["status"] for each in monitor.incidents()] == ["resolved"]
        assert not monitor.run_task(None, lambda x: x.judges[-1].alerts.active).result()


def test_the_early_age_is_raised_where_labels_come_late_and_goes_with_its_model(tmp_path):
    shown = Clicks.generate(6000, seconds=1800)
    clicked = shown[shown.label == 1]
    clicked.time += 210_000
    with monitor_of(tmp_path, join={"timeout": "10m", "on_timeout": "negative"}) as monitor:
        for start in range(0, 1800, 300):
            post(monitor, shown.during(start, start + 300))
            post(monitor, clicked.during(start, start + 300), "labels")
        assert model_health(monitor)["join"]["provisional"]["age"] == "4m"
        monitor.delete_model("default")
        with closing(sqlite3.connect(tmp_path / "monitor.sqlite")) as db:
            wait_until(lambda: not db.execute("select count(*) from states").fetchone()[0])


def test_blocked_predictions_count_on_arrival_but_are_no_negatives(tmp_path):
    events = [{"id": n, "ts": START, "score": n / 100, "seen": int(n < 90)} for n in range(100)]
    with monitor_of(tmp_path, join=LONG | {"observable": "seen"}, by=None) as monitor:
        monitor.submit(json.dumps(events).encode(), feed="predictions").result()
        [point] = monitor.arrivals()["points"]
        assert (point["count"], point["flag_rate"]) == (100, 0.5)
        assert monitor.provisional().count == 90


def test_a_shift_in_the_mix_of_arrivals_is_no_drift():
    drill, alerts = drills.mix_shift(0), sm.Alerts(["scores drift"], **ArrivalJudge.SETTINGS)
    for time, (positives, *others) in drill.play():
        state = sm.Sliced(sm.BinaryMetrics(), by=drill.by)
        drill.count(state, (0 * positives, *others))
        assert not alerts.observe(drills.START + time, state)


def test_an_accepted_stall_stays_quiet(tmp_path):
    shown, join = Clicks.generate(300), {"timeout": "2m", "on_timeout": "negative"}
    with monitor_of(tmp_path, join=join, idle="0.05s", alerts=[]) as monitor:
        post(monitor, shown[:200])
        stalls = lambda: [x for x in monitor.alerts() if x["figure"] == "label_lag"]  # noqa: E731
        monitor.accept_alert(wait_until(stalls)[0]["id"]).result()
        post(monitor, shown[200:])
        assert [each["status"] for each in stalls()] == ["resolved"]


@pytest.mark.parametrize("rule", ["roc_auc below 0.75", "roc_auc falls"])
def test_a_model_that_was_never_good_pages_early_on_a_limit_or_a_reference(tmp_path, rule):
    good, reference = Feed("10m", 1, size=40_000).draw(0)[0], sm.BinaryMetrics()
    reference.update_many(good.label, good.score)
    (path := tmp_path / "good.sm").write_bytes(reference.to_bytes())
    feed = Feed("10m", 0, "AUC falls by 0.1", onset=0)
    with feed.open(tmp_path / "state", alerts=[rule], reference=str(path)) as monitor:
        [*feed.post(monitor, range(8))]
        [incident] = monitor.incidents()
        assert "provisional" in incident["message"]
        [*feed.post(monitor, range(8, 17))]
        assert len(monitor.incidents()) == 1


def test_a_limit_is_not_judged_on_labels_that_are_missing_or_slow(tmp_path):
    feed = Feed("10m", 0, delays="slowing", onset=14, size=5000)
    with feed.open(tmp_path, alerts=["calibration_ratio above 1.1"]) as monitor:
        [*feed.post(monitor, range(22))]
        assert not monitor.incidents()


def test_a_reference_alone_does_not_make_a_model_judged(tmp_path):
    shown, reference = Clicks.generate(300, seconds=300), sm.BinaryMetrics()
    reference.update_counts([100, 400], [500, 500], [0.2, 0.8])
    (path := tmp_path / "good.sm").write_bytes(reference.to_bytes())
    join = {"timeout": "10m", "on_timeout": "negative"}
    with monitor_of(tmp_path / "state", join=join, reference=str(path)) as monitor:
        post(monitor, shown)
        post(monitor, shown[shown.label == 1], "labels")
        early = model_health(monitor)["join"]["provisional"]
        assert early["judged_until"] and early["status"] == "learning"
