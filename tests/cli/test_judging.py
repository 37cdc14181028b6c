"""`compare`, and rules as a gate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics


@pytest.fixture
def rows(run):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"good": random.random(4000), "site": random.choice(["a", "b"], 4000)})
    rows["label"] = (random.random(4000) < rows.good).astype(int)
    rows["poor"] = (rows.good + random.random(4000)) / 2
    rows.to_csv("f.csv")
    return rows


@pytest.mark.parametrize("more", [(), ("--by", "site")])
def test_compare_names_the_better_model(figures, rows, more):
    options = ("--score", "poor", "--score", "good", "--html", "p.html", "--save", "s", *more)
    report = figures("compare", "f.csv", *options)
    poor, good = (metrics.roc_auc_score(rows.label, rows[name]) for name in ("poor", "good"))
    assert report["roc_auc_difference"] == pytest.approx(poor - good)
    assert report["verdict"].startswith("good is better than poor")
    assert not any("B is better" in note for note in report["notes"])
    page = Path("p.html").read_text(encoding="utf-8")
    assert f"poor (AUC {poor:.4f})" in page
    assert f"good (AUC {good:.4f})" in page
    assert figures("merge", "s", shutil.copy("s", "t"))["count"] == 8000


def test_compare_needs_two_models(run, rows):
    assert run("compare", "f.csv", "--score", "good").code == 2
    assert "--score" in run("compare", "f.csv", "--score", "good,bad").err.split("Give")[-1]


def test_a_failed_rule_has_its_own_status_and_the_report_is_still_given(run, figures, rows):
    options = ("report", "f.csv", "--fail-if", "roc_auc below 0.8", "--score")
    assert figures(*options, "good")["passed"]
    result = run(*options, "poor", "--format", "json", "--save", "s")
    assert result.code == 3
    assert "below its limit of 0.8" in result.err
    assert [alert["figure"] for alert in json.loads(result.out)["alerts"]] == ["roc_auc"]
    assert run("merge", "s", "--fail-if", "roc_auc below 0.8").code == 3


def test_changes_and_drift_from_a_reference(run, figures, rows):
    good = figures("report", "f.csv", "--score", "good", "--by", "site", "--save", "ref")
    options = ("report", "f.csv", "--reference", "ref", "--by", "site", "--score")
    result = run(*options, "poor", "--fail-if", "roc_auc falls 0.02")
    assert result.code == 3
    assert "in slice 'a' fell" in result.err
    assert "Against the reference" in result.out

    options = ("report", "f.csv", "--reference", "ref", "--unlabelled", "--score")
    assert run(*options, "poor", "--fail-if", "scores drift 0.1").code == 3
    same = figures(*options, "good", "--fail-if", "scores drift 0.1")
    assert same["drift"]["psi"] == pytest.approx(0)
    assert same["estimate"]["estimated_roc_auc"] == pytest.approx(good["roc_auc"], abs=0.01)
    assert "would replace" in run(*options, "good", "--html", "ref").err


def test_a_reference_names_the_cause_of_a_change(run, figures, rows):
    rows["now"] = rows.good.where(rows.site == "a", 1 - rows.good)
    rows["hour"] = np.arange(len(rows)) % 3
    rows.to_csv("f.csv")
    options = ("report", "f.csv", "--by", "site", "--by", "hour", "--score")
    figures(*options, "good", "--save", "ref")
    report = figures(*options, "now", "--reference", "ref")
    assert report["explanation"]["cause"] == [{"site": "b"}]
    assert [row["key"][0] for row in report["worse_slices"]] == ["b"] * 3
    shown = " ".join(run(*options, "now", "--reference", "ref").out.split())
    broken = rows[rows.site == "b"]
    assert f"to {metrics.roc_auc_score(broken.label, broken.now):.3f}." in shown
    assert "Where site is 'b'" in shown
    options = ("report", "f.csv", "--score", "now", "--reference", "ref", "--by")
    assert figures(*options, "site")["explanation"]["cause"] == [{"site": "b"}]
    other = figures(*options, "site,label")
    assert "explanation" not in other
    assert any("save the reference with the same --by" in note for note in other["notes"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("auc is bad", "is not a rule"),
        ("auc below 0.7", "'auc' is not a metric"),
        ("roc_auc falls 0.02", "--reference"),
    ],
)
def test_a_wrong_rule_stops_the_run_before_any_row(run, rule, message):
    Path("f.csv").write_text("label,score\n1,not a number\n")
    result = run("report", "f.csv", "--fail-if", rule)
    assert result.code == 1
    assert result.err.startswith("Error: --fail-if")
    assert message in result.err


def test_states_of_different_kinds_do_not_merge(run, figures, rows):
    figures("report", "f.csv", "--score", "good", "--by", "site", "--save", "sliced")
    figures("report", "f.csv", "--score", "good", "--save", "plain")
    assert (
        "plain: A Sliced cannot merge with a BinaryMetrics" in run("merge", "sliced", "plain").err
    )


@pytest.fixture
def gate(run):
    """Judge by some fields, against a reference saved by others. Only new users' scores fail."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.random((8000, 2)) < [0.5, 0.1], columns=["mobile", "new_user"]) * 1
    rows["good"] = random.random(8000)
    rows["label"] = (random.random(8000) < rows.good).astype(int)
    rows["poor"] = np.where(rows.new_user, random.random(8000), rows.good)
    rows.to_csv("f.csv")
    rows.rename(columns={"new_user": "New User"}).to_csv("before.csv")

    def gate(before, now, scores=("good", "poor"), rule="roc_auc falls 0.1"):
        saving = ["--score", scores[0], "--save", "ref", *(["--by", before] * bool(before))]
        assert run("report", "before.csv", *saving).code == 0
        options = ["--score", scores[1], "--fail-if", rule, *(["--by", now] * bool(now))]
        return run("report", "f.csv", "--reference", "ref", *options)

    return gate


@pytest.mark.parametrize("now", ["new_user", "mobile,new_user", "new_user,mobile"])
def test_slices_meet_their_reference_by_the_names_of_their_fields(gate, now):
    assert gate("mobile,new_user", now, ("poor", "poor")).code == 0
    result = gate("mobile,new_user", now)
    assert result.code == 3
    assert ("'new_user=1' fell" if "," in now else "'1' fell") in result.err
    assert "Slices that got worse" in result.out


@pytest.mark.parametrize("before", ["", "mobile"])
@pytest.mark.parametrize("now", ["new_user", "mobile,new_user"])
def test_a_rule_on_slices_is_refused_if_the_reference_lacks_their_field(gate, before, now):
    result = gate(before, now)
    assert result.code == 1 and "the reference is not sliced by" in result.err
    assert gate(before, now, rule="roc_auc falls 0.1 overall").code == 0


def test_a_run_with_no_slices_has_not_lost_those_of_its_reference(gate):
    assert gate("mobile", "", rule="volume falls").code == 0
