"""`report --version-field`, and shadow logs."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from streammetrics.io.generated import click_feed

CLICK, GOOD = click_feed(2000, rate=0.3)
SCORES = {"old": GOOD.round(6), "new": np.roll(GOOD, 1).round(6)}
JOIN = ["report", "log.csv", "--labels", "labels.csv", "--on-timeout", "unknown"]


@pytest.fixture
def shadow_log(run):
    rows = [
        f"{id},{1.7e9 + 5 * id:.0f},{model},{score}"
        for model, scores in SCORES.items()
        for id, score in enumerate(scores)
    ]
    Path("log.csv").write_text("\n".join(["id,timestamp,Model,score", *rows]))
    labels = (f"{id},{label:d}" for id, label in enumerate(CLICK))
    Path("labels.csv").write_text("\n".join(["id,label", *labels]))


@pytest.mark.parametrize("by", [[], ["--by", "MODEL"], ["--by", "3"]])
def test_each_version_of_a_shadow_log_gets_the_label(shadow_log, figures, by):
    report = figures(*JOIN, "--version-field", "model", *by)
    found = {row["name"]: row["roc_auc"] for row in report["slices"]}
    assert found == pytest.approx({name: roc_auc_score(CLICK, x) for name, x in SCORES.items()})
    [row] = report["versions"]
    assert {row["name"]: row["outcome"]} in ({"new": "worse"}, {"old": "better"})
    assert report["window"]["size"] == "1h"
    assert report["join"]["accepted_labels"] == len(CLICK)


def test_a_shadow_log_with_no_version_field_stops_the_run(shadow_log, run):
    result = run(*JOIN, "--by", "model")
    assert result.code == 1
    assert "2,000 of 4,000 predictions repeat an id" in result.err
    assert "--version-field" in result.err


def test_a_version_field_that_is_absent_is_named(shadow_log, run):
    result = run(*JOIN, "--version-field", "release")
    assert result.code == 1
    assert "--version-field" in result.err


@pytest.mark.parametrize(
    ("dates", "code"), [(["2025-01-01", ""], 0), (["", ""], 1), (["Mon", "Tue"], 1)]
)
def test_times_that_only_the_versions_need_can_be_ignored(run, figures, dates, code):
    rows = (f"{CLICK[n]:d},{GOOD[n]},v{n % 3},{dates[n % 2]}" for n in range(len(CLICK)))
    Path("log.csv").write_text("\n".join(["label,score,model,date", *rows]))
    result = run("report", "log.csv", "--version-field", "model")
    assert result.code == code
    assert "give --window none" in " ".join((result.out + result.err).split())
    report = figures("report", "log.csv", "--version-field", "model", "--window", "none")
    assert report["count"] == len(CLICK) and len(report["versions"]) == 3


@pytest.mark.parametrize("saved_with", [(), ("--version-field", "model")])
def test_a_reference_from_another_version_still_names_the_slice(figures, saved_with):
    devices = np.array(["phone", "tablet"])[np.arange(len(CLICK)) % 2]
    broken = np.where(devices == "tablet", SCORES["new"], GOOD)
    for version, scores in (("v1", GOOD), ("v2", broken)):
        rows = (f"{y:d},{p},{x},{version}" for y, p, x in zip(CLICK, scores, devices, strict=True))
        Path(f"{version}.csv").write_text("\n".join(["label,score,device,model", *rows]))
    figures("report", "v1.csv", "--by", "device", *saved_with, "--save", "ref")
    options = "--by", "device", "--version-field", "model", "--reference", "ref"
    report = figures("report", "v2.csv", *options)
    assert report["explanation"]["cause"] == [{"device": "tablet"}]
    assert [row["name"] for row in report["worse_slices"]] == ["tablet"]
