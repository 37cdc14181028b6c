"""Choosing a threshold, and trying it on each slice."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from streammetrics.io.generated import click_feed


@pytest.fixture
def rows(run):
    label, score = click_feed(2000, rate=0.2)
    rows = pd.DataFrame({"label": label, "score": score, "site": np.arange(2000) % 2})
    rows.assign(time=1_700_000_000 + 60 * rows.index).to_csv("f.csv")
    return rows


def table_under(title, printed):
    return printed.split(f"{title}\n\n")[1].split("─\n")[1].split("\n\n")[0].splitlines()


def test_each_offered_threshold_gives_the_figures_beside_it(run, rows):
    lines = table_under("Thresholds to choose from", run("report", "f.csv").out)
    offered = {aim: numbers for aim, *numbers in (line.rsplit(None, 6) for line in lines)}
    assert len(offered) == 6
    for threshold, *shown in offered.values():
        flagged = rows.score >= float(threshold)
        expected = [
            flagged.mean(),
            metrics.precision_score(rows.label, flagged),
            metrics.recall_score(rows.label, flagged),
            flagged[rows.label == 0].mean(),
            metrics.f1_score(rows.label, flagged),
        ]
        assert list(map(float, shown)) == pytest.approx(expected, abs=5e-5)
    precision, recall, _ = metrics.precision_recall_curve(rows.label, rows.score)
    assert offered["Recall >= 80%"][2] == f"{precision[recall >= 0.8].max():.4f}"


def test_a_saved_state_shows_its_slices_at_another_threshold(run, figures, rows):
    figures("report", "f.csv", "--by", "site", "--window", "1d", "--save", "s")
    lines = table_under("Slices", run("merge", "s", "--threshold", 0.25).out)
    assert {line.split()[0]: line.split()[-1] for line in lines} == {
        str(site): f"{metrics.recall_score(part.label, part.score >= 0.25):.4f}"
        for site, part in rows.groupby("site")
    }
    figures("report", "f.csv", "--prediction", "site", "--by", "site", "--save", "classes")
    assert "one binary score" in run("merge", "classes", "--threshold", 0.25).err
