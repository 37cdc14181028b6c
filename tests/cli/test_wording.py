"""Reports and errors that must not mislead."""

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
