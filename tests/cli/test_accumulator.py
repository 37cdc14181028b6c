"""`--accumulator`, with the class in examples/regression.py, against NumPy."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pytest

from tests.regression import NAME, TABLE, assert_errors, at_site
from tests.serving import ROOT, serving

OWN = ("--accumulator", NAME)
REPORT = ("report", "all.csv", *OWN, "--prediction", "pred")


@pytest.fixture(autouse=True)
def folder(run, tmp_path, monkeypatch):
    """The class is in the current folder, and nowhere else that Python looks."""
    shutil.copy(ROOT / "examples/regression.py", tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each and "examples" not in each])
    monkeypatch.setitem(sys.modules, "regression", None)
    del sys.modules["regression"]
    for name, rows in {"all": TABLE, "first": TABLE[:200], "rest": TABLE[200:]}.items():
        pyarrow.csv.write_csv(rows, f"{name}.csv")


def test_slices_and_windows_in_every_format(run, figures):
    options = ("--by", "site", "--window", "1d")
    report = figures(*REPORT, *options)
    assert_errors(report, TABLE)
    assert (report["skipped"], len(report["slices"]), len(report["windows"])) == (1, 3, 3)
    for row in report["slices"]:
        assert_errors(row, at_site(row["key"]))
    for day, row in enumerate(report["windows"]):
        assert_errors(row, TABLE[200 * day : 200 * day + 200])
    rows = list(csv.reader(io.StringIO(run(*REPORT, *options, "--format", "csv").out)))
    assert any(str(report["mae"]) in row for row in rows)
    shown = run(*REPORT, *options, "--html", "page.html")
    assert all(word in shown.out for word in ("MAE", "RMSE", "north"))
    assert all(word in Path("page.html").read_text("utf-8") for word in ("MAE", "north"))


def test_weights_and_obvious_names(figures):
    assert_errors(figures("report", "all.csv", *OWN, "--weight", "cost"), TABLE, weighted=True)


def test_saved_states_merge_and_serve_as_references(run, figures):
    for name in ("first", "rest"):
        figures("report", f"{name}.csv", *OWN, "--by", "site", "--save", f"{name}.state")
    assert_errors(figures("merge", "*.state", *OWN), TABLE)
    rule = ("--reference", "first.state", "--fail-if", "mae worsens 20%")
    assert run("report", "first.csv", *OWN, *rule).code == 0
    assert run("report", "rest.csv", *OWN, *rule).code == 3
    assert run("merge", "rest.state", *OWN, *rule).code == 3
    assert [run(*REPORT, "--fail-if", f"mae above {x}").code for x in (0.1, 50)] == [3, 0]


def test_saved_bytes_import_nothing(run, figures):
    figures(*REPORT, "--save", "all.state")
    del sys.modules["regression"]
    refusal = run("merge", "all.state")
    assert (refusal.code, "regression" in sys.modules) == (1, False)
    assert "'RegressionMetrics'" in refusal.err
    assert "--accumulator" in refusal.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["regression"], "Give MODULE:CLASS"),
        (["regression.py:RegressionMetrics"], "Give MODULE:CLASS"),
        (["absent.deep:Metrics"], "--accumulator names the module 'absent.deep', which is not in"),
        (["regression:Absent"], "regression.py has no 'Absent'"),
        (["json:JSONDecoder"], "not a subclass of streammetrics.Accumulator"),
        (["streammetrics:Sliced"], "declares no `inputs`"),
        (["broken:Metrics"], "cannot be imported. ModuleNotFoundError: No module named 'absent'"),
        (["streammetrics:MultilabelMetrics"], "MultilabelMetrics needs --classes"),
        ([NAME, "--threshold", "0.3"], "--threshold does not go with RegressionMetrics"),
        ([NAME, "--score", "pred"], "--score does not go with RegressionMetrics"),
        ([NAME, "--trials", "cost"], "--trials does not go with RegressionMetrics"),
        ([NAME, "--unlabelled"], "--unlabelled does not go with RegressionMetrics"),
        ([NAME, "--labels", "all.csv", "--on-timeout", "unknown"], "each prediction one class"),
        ([NAME, "--prediction", "site"], "At line 2, 'site' is"),
    ],
)
def test_a_fault_is_named(run, options, words):
    Path("broken.py").write_text("import absent")
    result = run("report", "all.csv", "--accumulator", *options)
    assert (result.code, result.out) == (1, "")
    assert words in result.err


def test_the_module_may_be_on_pythonpath(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    command = [sys.executable, "-m", "streammetrics", "report", "../all.csv", *OWN, "--format=json"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path)))}
    assert_errors(json.loads(subprocess.check_output(command, cwd=elsewhere, env=variables)), TABLE)


def test_a_monitor_by_options_and_then_by_a_file_beside_the_module(tmp_path):
    events = TABLE.to_pylist()
    with serving(tmp_path, *OWN, "--by", "site", "--time", "ts", "--state", "state") as server:
        server.post(events[:200])
    (tmp_path / "monitor.toml").write_text(
        f'state = "state"\n[models.default]\naccumulator = "{NAME}"\nby = "site"\ntime = "ts"'
    )
    with serving(tmp_path / "elsewhere", "--config", "../monitor.toml") as server:
        assert server.post([*events[200:], events[0] | {"pred": "many"}])["rejected"] == 1
        assert_errors(server.get("/api/report"), TABLE)
        assert_errors(server.get("/api/report", slice="north"), at_site("north"))
