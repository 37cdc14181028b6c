"""What the dashboard is sent, for every kind of model and for data at the edges."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.dashboard.verdict import verdict
from streammetrics.monitor.dashboard.view import Choice, view
from streammetrics.monitor.dry_run import check_events
from streammetrics.monitor.engine import Monitor
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.monitor.test_incidents import lines
from tests.servers import wait_until
from tests.serving import json_lines

LABELS = [0, 1, 0, 1]


def seen(folder, events, slice=None, threshold=None, **settings):
    with Monitor(Config(state=folder, models=(Model.of(**settings),))) as monitor:
        monitor.submit(json_lines(events)).result()
        return show(monitor, slice=slice, threshold=threshold)


def show(monitor, **choice):
    found = view(monitor, monitor.health(), Choice("default", **choice))
    return json.loads(json.dumps(found, allow_nan=False))


@pytest.mark.parametrize(
    ("scores", "score_type"),
    [
        ([0.5] * 4, "probability"),
        ([0, 1, 0, 1], "probability"),
        ([0, 5e-324, 1e-5, 1e-3], "probability"),
        ([0.3, 0.30000000000000004, 0.3000000000000001, 0.3], "probability"),
        ([-900, -8, -7, 6], "logit"),
        ([-1e300, 2, 3, 1e300], "rank"),
    ],
)
def test_every_stop_of_the_slider_has_its_own_matrix(tmp_path, scores, score_type):
    events = [{"label": y, "score": s} for y, s in zip(LABELS, scores, strict=True)]
    stops = seen(tmp_path, events, threshold=0.3, score_type=score_type)["slider"]["stops"]
    assert 0.3 in [stop["threshold"] for stop in stops]
    for stop in stops[:: max(len(stops) // 10, 1)]:
        counts = confusion_matrix(LABELS, [score >= stop["threshold"] for score in scores])
        assert stop["cells"] == [str(count) for count in counts.flat]


@pytest.mark.parametrize(
    ("settings", "chart"),
    [
        ({"prediction": "guess"}, "matrix"),
        ({"score": ["p0", "p1"], "classes": [0, 1]}, "roc"),
        ({"score": "p1", "versus": "p0"}, "roc"),
        ({"score": "p1", "unlabelled": True}, "distribution"),
        ({"score": "p1", "weight": "p0"}, "calibration"),
    ],
)
@pytest.mark.parametrize("slice", [None, "(missing)"])
def test_any_kind_of_model_is_shown(tmp_path, settings, chart, slice):
    events = [
        {"label": n % 2, "guess": n % 3 % 2, "p0": 1 - n / 16, "p1": n / 16, "site": "a" * (n > 5)}
        for n in range(1, 10)
    ]
    found = seen(tmp_path, events, slice, by="site", **settings)
    assert found["tiles"][-1]["readings"][0][0] == ("9" if slice is None else "5")
    assert [row["cells"][0] for row in found["slices"]["rows"]] == ["(missing)", "a"]
    assert chart in [spec["key"] for spec in found["charts"]]
    assert found["timeline"][-1]["title"] == "Events per 1m"


@pytest.mark.parametrize(
    ("times", "settings", "level"),
    [
        ([], {}, "idle"),
        (range(600), {}, "good"),
        (range(600), {"alerts": []}, "idle"),
        (["never"] * 3, {}, "warning"),
    ],
)
def test_all_is_called_well_only_when_rules_have_judged(tmp_path, times, settings, level):
    events = [{"label": n % 2, "score": 0.5, "at": at} for n, at in enumerate(times)]
    assert seen(tmp_path, events, time="at", **settings)["verdict"]["level"] == level


def test_a_failing_source_troubles_only_its_own_model(tmp_path):
    models = Model.of(name="posted"), Model.of(name="read", source=str(tmp_path / "absent.jsonl"))
    with Monitor(Config(state=tmp_path / "state", models=models)) as monitor:
        wait_until(lambda: monitor.health()["problems"])
        posted, read = (
            view(monitor, monitor.health(), Choice(model.name, *[None] * 5)) for model in models
        )
    assert posted["verdict"]["warnings"] == posted["firing"] == []
    assert read["verdict"]["level"] == "warning" and "absent.jsonl" in read["firing"][0]["message"]


def test_one_event_is_too_few_to_call_well(tmp_path):
    with monitor_of(tmp_path, lateness=0, idle="0.1s", window="1s", by=(), time=None) as monitor:
        monitor.submit(json_lines([{"label": 1, "score": 0.5}])).result()
        wait_until(lambda: model_health(monitor)["has_judged"])
        assert verdict(monitor, model_health(monitor), [], [])["level"] == "idle"


def test_every_row_leads_to_its_own_events_whatever_its_name(tmp_path):
    keys = [("a / b", "c"), ("a", None), ("x=y", "c"), ("a", "c")] * 3 + [("rare", "d"), ("z", "e")]
    events = [{"label": 1, "score": 0.5, "ts": START, "site": a, "app": b} for a, b in keys]
    with monitor_of(tmp_path, by=["site", "app"], max_slices=4) as monitor:
        monitor.submit(json_lines(events)).result()
        assert show(monitor, slice="a / b / c")["count"] == 3
        for by in (["site"], ["app"], ["site", "app"]):
            rows = show(monitor, by=by)["slices"]["rows"]
            for row in (each for each in rows if len(by) == 2 or each["cells"][0] != "(other)"):
                where = dict(each.split("=", 1) for each in row["leads"]["where"])
                assert show(monitor, slice=where)["count"] == row["values"][1]
        assert rows[-1]["cells"][0] == "(other)"


def test_a_value_named_as_the_overflow_is_a_value(tmp_path):
    events = [{"label": 1, "score": 0.5, "a": a, "b": "x"} for a in ("(other)", "uk", "uk")]
    assert seen(tmp_path, events, slice={"a": "(other)"}, by=["a", "b"])["count"] == 1


def test_a_dry_run_names_the_users_own_fields_and_knows_the_labels_so_far(tmp_path):
    with monitor_of(tmp_path / "many", score=["cat", "dog"], by=(), time=None) as monitor:
        body = json_lines([{"label": "cat", "cat": 0.9, "dog": 0.8}])
        assert check_events(monitor, body, None, None).errors == [
            "The row of 'cat', 'dog' is [0.9, 0.8], which sums to 1.7, not 1. "
            "Name every class's probability in score."
        ]
    with monitor_of(tmp_path / "two", pos_label="spam", by=(), time=None) as monitor:
        ham, typo = (json_lines([{"label": each, "score": 0.5}]) for each in ("ham", "Spam"))
        assert check_events(monitor, typo, None, None).accepted == 1
        assert monitor.submit(ham).result().accepted == 1
        assert check_events(monitor, typo, None, None).rejected == 1
        assert monitor.dead_letters() == []


def test_a_join_is_shown_up_to_now_with_its_pending_steps_dotted(tmp_path):
    clicks = Clicks.generate(18_000, seconds=1800, campaigns=2)
    shown = pd.DataFrame({"id": clicks.id, "ts": clicks.time / 1000, "score": clicks.score})
    shown["campaign"] = clicks.campaign
    delays = np.random.default_rng(0).exponential(90, len(shown)).clip(max=590)
    labels = shown[["id"]].assign(ts=shown.ts + delays)[clicks.label == 1]
    join = {"timeout": "10m", "on_timeout": "negative", "id": "id", "positives_only": True}
    with monitor_of(tmp_path, join=join, lateness=0) as monitor:
        assert check_events(monitor, lines(shown[:5]), None, "predictions").accepted == 5
        for end in range(START + 300, START + 1801, 300):
            for feed, rows in (("predictions", shown), ("labels", labels.sort_values("ts"))):
                monitor.submit(
                    lines(rows[rows.ts.between(end - 300, end, "left")]), feed=feed
                ).result()
            if end == START + 300:  # nothing is final, and no delay is known
                page = show(monitor)
                assert page["verdict"]["level"] == "idle" and "maturity unknown" in page["covers"]
                assert page["count"] == 3000 and not page["slider"]
        page, final = show(monitor), show(monitor, provisional=False)
        assert page["count"] == len(shown) and final["count"] == monitor.total().count < len(shown)
        assert "% mature" in page["covers"] and "mature" not in final["covers"]
        assert float(page["tiles"][-1]["readings"][0][1].split("%")[0]) == pytest.approx(
            100 * clicks.label.mean(), abs=0.5
        )
        solid, dotted = (each for each in page["timeline"][0]["data"] if "name" in each)
        assert (solid["line"]["dash"], dotted["line"]["dash"]) == ("solid", "dot")
        assert (
            solid["x"][-1] == dotted["x"][0] < "2025-01-01T00:20"
            and dotted["x"][-1] > "2025-01-01T00:28"
        )
        assert set(page["timeline"][-1]["data"][0]["y"]) == {600}
        half = re.match(r"Half of the labels come within (\d+) s", page["labels"]["words"])
        assert int(half[1]) == pytest.approx(np.median(delays), rel=0.1)
        [medians] = show(monitor, arrival="median_score")["timeline"][-1]["data"]
        assert medians["y"][0] == pytest.approx(np.median(clicks.score[:600]), abs=0.01)


def test_versions_are_compared_within_the_filters_and_drawn_side_by_side(tmp_path):
    clicks = Clicks.generate(8000, seconds=240, campaigns=2)
    rows = pd.DataFrame({"ts": clicks.time / 1000, "label": clicks.label, "site": clicks.campaign})
    rows["model"] = np.where((clicks.id % 2 == 1) & (rows.ts >= START + 60), "new", "old")
    is_broken = (rows.model == "new") & (rows.site == 1)
    rows["score"] = np.where(is_broken, 1 - clicks.score, clicks.score)
    with monitor_of(tmp_path, by="site", version="model", alerts=[]) as monitor:
        monitor.submit(lines(rows)).result()
        assert show(monitor)["legend"] == ["All events", "model=new", "model=old"]
        rows = show(monitor, slice={"model": "new"}, by=["site", "model"])["slices"]["rows"]
        assert {row["cells"][0] for row in rows} == {"0 / new", "1 / new"}
        for site, outcome in (("0", "no verdict yet"), ("1", "worse")):
            for where in ({"site": site}, {"site": site, "model": "new"}):
                page = show(monitor, slice=where)
                assert page["comparisons"][0]["rows"][0][:2] == ["new against old", outcome]
                assert not any("ersion" in note for note in page["notes"])
