"""Versions, shadow predictions, a challenger and a reference, in the monitor."""

import numpy as np
import pytest
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.monitor.config import Config, ConfigError, Model
from streammetrics.monitor.dashboard.view import Choice, view
from tests.monitor.feeds import START, Clicks, monitor_of
from tests.servers import wait_until
from tests.serving import json_lines

CLICKS = Clicks.generate(6000, seconds=600, campaigns=2)
NOISY = CLICKS.score ** np.random.default_rng(0).uniform(0.1, 3.0, len(CLICKS))
JOIN = {"id": "id", "timeout": "1m", "on_timeout": "negative"}


def events(clicks=CLICKS, **columns):
    own = {"id": clicks.id, "ts": clicks.time, "campaign": clicks.campaign}
    columns = {
        name: np.broadcast_to(x, len(clicks)).tolist() for name, x in (own | columns).items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def post(monitor, rows, **options):
    assert not monitor.submit(json_lines(rows), **options).result().rejected


def firing(monitor):
    return [(each["rule"], each["slice"]) for each in monitor.alerts(firing=True)]


def on_dashboard(monitor):
    return view(monitor, monitor.health(), Choice("default", None, None, None, None, None))


def test_a_shadow_version_gets_the_labels_and_is_judged(tmp_path):
    with monitor_of(
        tmp_path, join=JOIN
    ) as monitor:  # these rows wait from before the version field
        post(monitor, events(CLICKS[:10], score=CLICKS.score[:10]), feed="predictions")
    with monitor_of(tmp_path, join=JOIN, version="model", idle="0.2s") as monitor:
        rest, later = CLICKS[10:], Clicks.generate(50, seconds=300, start=700, first_id=10**6)
        post(monitor, events(rest, score=rest.score, model="old"), feed="predictions")
        post(monitor, events(rest[600:], score=NOISY[610:], model="new"), feed="predictions")
        post(monitor, events(later, score=0.5, model="old"), feed="predictions")
        post(monitor, events(label=CLICKS.label) + events(later, label=0), feed="labels")
        wait_until(lambda: monitor.total(end=START + 600).count == 2 * len(CLICKS) - 610)
        state = monitor.state(end=START + 600).rollup("model")
        assert state["new"].roc_auc() == pytest.approx(
            roc_auc_score(CLICKS.label[610:], NOISY[610:]), abs=1e-3
        )
        assert state["(not recorded)"].actual_rate() == pytest.approx(CLICKS.label[:10].mean())
        wait_until(lambda: monitor.total(start=START + 700).count)  # so the new version has stopped
        [row] = [r for r in monitor.report().to_dict()["versions"] if r["name"] == "new"]
        assert (row["against"], row["outcome"]) == ("old", "worse")
        assert row["verdict"] in on_dashboard(monitor)["verdicts"]
        wait_until(lambda: ("roc_auc worsens between versions", "model=new") in firing(monitor))


def test_a_challenger_gets_a_verdict_and_the_champion_is_still_watched(tmp_path):
    with monitor_of(tmp_path, score="live", versus="shadow") as monitor:
        post(monitor, events(label=CLICKS.label, live=CLICKS.score, shadow=NOISY))
        report = monitor.report().to_dict()
        assert (report["winner"], report["verdict"].count("A ranks better")) == ("a", 1)
        assert report["roc_auc_b"] == pytest.approx(roc_auc_score(CLICKS.label, NOISY))
        [shown] = on_dashboard(monitor)["verdicts"]
        assert "live ranks better" in shown
        broken = Clicks.generate(6000, seconds=600, start=600, campaigns=2, seed=1)
        post(monitor, events(broken, label=broken.label, live=NOISY, shadow=NOISY))
        wait_until(lambda: ("roc_auc_a worsens", None) in firing(monitor))


@pytest.mark.parametrize("version", [None, "model"])
@pytest.mark.parametrize("kind", ["events", "state"])
def test_a_model_that_starts_worse_than_its_reference_is_paged(tmp_path, kind, version):
    path = tmp_path / "good.jsonl"
    if kind == "events":
        path.write_bytes(json_lines(events(label=CLICKS.label, score=CLICKS.score)))
    else:
        state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(0.3), by=["site", "campaign"]), "1h")
        state.update_many(
            CLICKS.label,
            CLICKS.score,
            key=(["uk"] * len(CLICKS), CLICKS.campaign.astype(str)),
            time=CLICKS.time,
        )
        path.write_bytes(state.to_bytes())
    settings = {"alerts": ["roc_auc worsens overall"], "reference": str(path), "version": version}
    with monitor_of(tmp_path, **settings) as monitor:
        post(monitor, events(label=CLICKS.label, score=CLICKS.score[::-1], model="a"))
        wait_until(lambda: firing(monitor))
    with monitor_of(tmp_path, **settings) as monitor:
        [alert] = monitor.alerts(firing=True)
        assert alert["expected"] == pytest.approx(
            roc_auc_score(CLICKS.label, CLICKS.score), abs=1e-3
        )
        model = Model.of(**settings | {"time": "ts", "by": "campaign", "reference": None})
        monitor.reload(replace(monitor.config, models=(model,)))
        assert not firing(monitor)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "good"),
        (b"a,b\n1,2\n", "label"),
        (b"label,score\n1,0.9\n0,0.1\n", "too few"),
        (sm.ConfusionMatrix().to_bytes(), "ConfusionMatrix"),
        (sm.BinaryMetrics(score_type="logit").to_bytes(), "score_type"),
        (sm.Alerts().to_bytes(), "Alerts"),
    ],
    ids=["absent", "columns", "small", "kind", "settings", "no state"],
)
def test_a_reference_that_does_not_fit_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "good").write_bytes(content)
    (tmp_path / "monitor.toml").write_text('[models.m]\nreference = "good"\n')
    with pytest.raises(ConfigError, match=f"reference cannot be used.*{cause}"):
        Config.from_toml(tmp_path / "monitor.toml")


def test_a_reference_keeps_its_slices_however_its_header_spells_them(tmp_path):
    (path := tmp_path / "good.jsonl").write_bytes(CLICKS.lines().replace(b"campaign", b"Campaign"))
    state = sm.from_bytes(Model.of(by="campaign", reference=str(path)).baseline)
    assert state["c0001"].count == CLICKS.campaign.sum()
