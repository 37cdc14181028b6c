"""What the dashboard is sent, for every kind of model and for data at the edges."""

import json

import pytest
from sklearn.metrics import confusion_matrix

from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.dashboard.view import Choice, view
from streammetrics.monitor.engine import Monitor
from tests.servers import wait_until
from tests.serving import json_lines

LABELS = [0, 1, 0, 1]


def seen(folder, events, slice=None, threshold=None, **settings):
    with Monitor(Config(state=folder, models=(Model.of(**settings),))) as monitor:
        monitor.submit(json_lines(events)).result()
        choice = Choice("default", None, None, slice, None, threshold)
        return json.loads(json.dumps(view(monitor, monitor.health(), choice), allow_nan=False))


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
