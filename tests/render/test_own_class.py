"""A user's own accumulator, and logged decisions, in every output."""

import csv

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn import metrics

import streammetrics as sm
from streammetrics.core.figures import NotApplicableError
from streammetrics.render import export, specs
from tests.model_kinds import BUILT_IN, KINDS, SUBCLASSES, RegressionMetrics, amounts

EVENTS = amounts(np.random.default_rng(0), 600, False)
SITES, HOURS = np.array(["north", "south"] * 300), np.arange(600) // 200
MAE = metrics.mean_absolute_error(*EVENTS.values())


def mae_of(rows):
    return metrics.mean_absolute_error(*(column[rows] for column in EVENTS.values()))


@pytest.fixture(scope="module")
def errors():
    state = sm.Windowed(sm.Sliced(RegressionMetrics(), by="site"), size="1h")
    state.update_many(**EVENTS, key=SITES, time=3600 * HOURS)
    yield state
    pyplot.close("all")


def test_it_prints_and_exports(errors):
    printed = repr(errors.report())
    assert all(f"{mae:.4f}" in printed for mae in (MAE, mae_of(SITES == "south")))
    rows = csv.DictReader(export.to_csv(errors.report()).splitlines())
    last = [row for row in rows if row["key"] == "south"][-1]
    assert float(last["mae"]) == pytest.approx(mae_of((SITES == "south") & (HOURS == 2)))


def test_its_page_has_tiles_slices_and_charts_over_time(show, errors):
    page = show(errors.report())
    assert page.locator(".sm-tiles span").all_text_contents() == ["MAE", "RMSE", "Bias"]
    assert page.locator(".sm-tiles strong").first.inner_text() == f"{MAE:.4f}"
    drawn = page.evaluate("document.getElementById('chart-windows-mae').data.at(-1).y")
    assert drawn == pytest.approx([mae_of(hour == HOURS) for hour in range(3)])
    assert f"{mae_of(SITES == 'south'):.4f}" in page.locator("tr", has_text="south").inner_text()


def test_it_plots_over_time_and_says_what_other_plots_lack(errors):
    drawn = sm.plot.over_time(errors, "mae").lines[0].get_ydata()
    assert drawn == pytest.approx([mae_of(hour == HOURS) for hour in range(3)])
    for name in {*sm.plot.__all__} - {"over_time"}:
        with pytest.raises(NotApplicableError, match=r"RegressionMetrics lacks|no confusion"):
            getattr(sm.plot, name)(errors)


def charts(kind):
    return specs.score_specs({"": kind.counted(np.random.default_rng(0), 300)})


@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_has_the_charts_of_its_base(name):
    assert charts(KINDS[name]) == charts(BUILT_IN[name.removeprefix("own ")])


def test_logged_decisions_have_the_curves_of_their_scores_but_no_threshold_on_them():
    logged, binary = charts(BUILT_IN["logged"]), charts(BUILT_IN["binary"])
    for spec in binary:
        spec["data"] = [each for each in spec["data"] if each["name"] != "Threshold 0.5"]
    assert len(logged) == 5
    assert [spec["data"] for spec in logged] == [spec["data"] for spec in binary]
