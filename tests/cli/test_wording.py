"""Reports and errors that must not mislead."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import streammetrics as sm
from streammetrics.io.columns.dates import readings


@pytest.mark.parametrize(("hour", "pattern"), [(2014102113, "%Y%m%d%H"), (14102113, "%y%m%d%H")])
def test_hours_written_as_numbers_are_not_silently_epoch_seconds(hour, pattern):
    found = readings(pa.array([hour]))
    assert list(found) == [pattern, "epoch"]
    assert found[pattern].view("M8[us]")[0] == np.datetime64("2014-10-21T13")
    assert list(readings(pa.array([hour, hour + 60]))) == ["epoch"]


def test_no_loss_is_said_to_be_over_100_percent_lower():
    rng = np.random.default_rng(0)
    y = rng.random(700) < 0.5
    c = sm.Comparison()
    c.update_many(y, np.where(y, 0.9, 0.1), (y ^ (rng.random(700) < 0.2)).astype(float))
    expected = 1 - c.a.log_loss() / c.b.log_loss()
    assert f"is {expected:.0%} lower" in str(c.verdict())
    assert str(c.verdict()).endswith("to 100%).")


def test_slices_of_unlabelled_scores_show_their_quantiles():
    s = sm.Sliced(sm.ScoreHistogram())
    s.update_many(y_score=[0.1, 0.2, 0.3, 0.8], key=["a", "a", "a", "b"])
    report = s.report()
    assert [row["median_score"] for row in report.to_dict()["slices"]] == [0.2, 0.8]
    assert "Median" in str(report)
    assert "n/a" not in str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--max-bins 1", "--max-bins is 1;"),
        ("--window max_bins", "--window is 'max_bins',"),
        ("--window 1h --step soon", "--step is 'soon'"),
        ("--by site --max-slices -1", "--max-slices is -1"),
        ("--threshold nan", "--threshold is NaN"),
        ("--negative-sampling-rate 2", "--negative-sampling-rate is 2.0"),
        ("--prediction site --classes a,b", "--classes"),
        ("--label site", "--pos-label"),
        ("--label max_bins", "called 'max_bins'"),
        ("--score id", "--score-type"),
        ("--encoding nothing", "--encoding"),
        ("--all-positive", "--all-positive needs --labels"),
        ("--labels rows.csv", "Set --on-timeout"),
        ("--labels rows.csv --on-timeout unknown --timeout soon", "--timeout is 'soon'"),
        ("--labels rows.csv --on-timeout unknown --labels-until soon", "--labels-until is 'soon'"),
        ("--labels rows.csv --on-timeout unknown --timeout 1h --max-pending 0", "--max-pending"),
        ("--labels rows.csv --on-timeout unknown --timeout 1h --label-id x", "Give --label-id"),
        ("--fail-if log_loss\trises", "Give one with --reference"),
    ],
)
def test_settings_are_named_as_options_and_values_stay_as_they_are(run, options, words):
    Path("rows.csv").write_text("id,label,score,site,ts\n1,0,0.2,a,0\n2,1,0.7,b,0\n")
    result = run("report", "rows.csv", *options.split(" "))
    assert result.code == 1
    assert words in result.err
    assert "`" not in result.err


def test_files_whose_ids_differ_get_no_advice_about_a_timeout_that_they_lack(figures):
    Path("rows.csv").write_text("id,score\n1,0.2\n2,0.7\n")
    Path("labels.csv").write_text("id,label\n1,0\nx,1\ny,1\n")
    report = figures("report", "rows.csv", "--labels", "labels.csv", "--on-timeout", "unknown")
    assert any(note.endswith("spell ids alike.") for note in report["notes"])


def test_help_loads_no_large_library():
    code = """
import contextlib, sys
from streammetrics.cli import main
for command in ("report", "compare", "merge", "serve", "demo"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"numpy", "numba", "pyarrow"} & sys.modules.keys()
"""
    assert b"--accumulator" in subprocess.check_output([sys.executable, "-c", code])
