import contextlib

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn import calibration, metrics

import streammetrics as sm
from streammetrics.core.figures import NotApplicableError
from streammetrics.io.generated import click_feed
from streammetrics.render import text

OF_SCORES = ["roc", "precision_recall", "gain", "calibration", "distribution", "thresholds"]


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def line(ax, start):
    (found,) = (each for each in ax.lines if each.get_label().startswith(start))
    return np.array(found.get_data())


def legend(ax):
    return [entry.get_text() for entry in ax.get_legend().get_texts()]


def binary(y, p, **settings):
    state = sm.BinaryMetrics(**settings)
    state.update_many(y, p)
    return state


def test_curves_are_scikit_learns():
    y, p = click_feed(300, rate=0.4)
    state = binary(y, p)
    ax = sm.plot.roc(state)
    np.testing.assert_allclose(line(ax, "AUC"), metrics.roc_curve(y, p)[:2])
    assert legend(ax) == ["Chance", f"AUC {metrics.roc_auc_score(y, p):.4f}", "Threshold 0.5"]
    recall, precision = line(sm.plot.precision_recall(state), "AP")
    assert np.diff(recall) @ precision[1:] == pytest.approx(metrics.average_precision_score(y, p))
    expected = calibration.calibration_curve(y, p, n_bins=5, strategy="quantile")
    np.testing.assert_allclose(line(sm.plot.calibration(state, 5), "ECE")[::-1], expected)
    for threshold, f1 in line(sm.plot.thresholds(state), "F1").T[::30]:
        assert f1 == pytest.approx(metrics.f1_score(y, p >= threshold))
    edges, shares = line(sm.plot.distribution(state), "Positives")
    edges[-1] += 1e-9
    np.testing.assert_allclose(shares[:-1] * y.sum(), np.histogram(p[y == 1], edges)[0])


def test_a_thinned_curve_keeps_its_area(clicks):
    fpr, tpr = line(sm.plot.roc(clicks), "AUC")
    assert len(fpr) <= 601 and (fpr[0], fpr[-1]) == (0, 1)
    assert np.trapezoid(tpr, fpr) == pytest.approx(clicks.roc_auc(), abs=3e-4)


def test_axes_follow_the_scores(clicks):
    y, p = click_feed(2000, rate=0.5)
    sure = p**8 / (p**8 + (1 - p) ** 8)
    for state, scale in ((clicks, "log"), (binary(y, p), "linear"), (binary(y, sure), "logit")):
        assert sm.plot.distribution(state).get_xscale() == scale
        assert sm.plot.thresholds(state).get_xscale() == scale
    assert sm.plot.calibration(clicks).get_yscale() == "log"


def test_models_overlay_in_one_call_or_several(clicks):
    other = binary(*click_feed(500, rate=0.3))
    ax = pyplot.subplots()[1]
    assert sm.plot.roc({"a": clicks, "b": other.report()}, ax=ax) is ax
    sm.plot.gain({"c": other}, ax=ax)
    assert [name[0] for name in legend(ax)] == ["C", "a", "b", "c"]
    assert len({each.get_color() for each in ax.lines}) == 4


def test_a_comparison_overlays_its_models():
    y, p = click_feed(500, rate=0.3)
    comparison = sm.Comparison()
    comparison.update_many(y, p, 1 - p)
    auc = metrics.roc_auc_score(y, p)
    assert legend(sm.plot.roc(comparison))[1:] == [f"A (AUC {auc:.4f})", f"B (AUC {1 - auc:.4f})"]


def test_cells_lie_under_their_labels():
    state = sm.ConfusionMatrix(["z", "a"])
    state.update_many(list("zzzaa"), list("zaaaa"))
    ax = sm.plot.confusion_matrix(state)
    across, down = ([t.get_text() for t in axis.get_ticklabels()] for axis in (ax.xaxis, ax.yaxis))
    cells = {
        (down[t.get_position()[1]], across[t.get_position()[0]]): t.get_text() for t in ax.texts
    }
    assert cells == {("z", "z"): "1", ("z", "a"): "2", ("a", "z"): "0", ("a", "a"): "2"}
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("Actual", "Predicted")


def test_of_many_classes_the_worst_are_drawn(classified):
    state = classified(list(range(60)))
    worst = np.argsort(state.roc_auc(None))[:10]
    assert [int(name.split()[0]) for name in legend(sm.plot.roc(state))[1:]] == worst.tolist()
    assert "40 most confused of 60" in sm.plot.confusion_matrix(state).get_xlabel()


def test_names_are_not_typeset(classified, awkward):
    state = classified(awkward)
    ax = sm.plot.roc(state)
    names = [name.replace(r"\$", "$").split(" (AUC")[0] for name in legend(ax)[1:]]
    assert names == list(map(text.printable, awkward))
    for drawn in (ax, sm.plot.confusion_matrix(state)):
        drawn.figure.canvas.draw()  # would fail on "\oops" as mathematics


def test_an_outage_is_a_gap(feed):
    aucs = [state.total().roc_auc() for _, state in feed.windows()]
    ax = sm.plot.over_time(feed)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [*aucs[:2], np.nan, np.nan, *aucs[2:]])
    assert len(ax.collections[0].get_paths()) == 2
    assert sm.plot.over_time(feed, "count").lines[0].get_ydata()[2:4].tolist() == [0, 0]


def test_edge_cases_draw_or_say_what_they_lack(edge):
    figure, axes = pyplot.subplots(1, 7, dpi=20)
    for name, ax in zip([*OF_SCORES, "confusion_matrix"], axes, strict=True):
        with contextlib.suppress(NotApplicableError):
            assert getattr(sm.plot, name)(edge, ax=ax).get_title()
    figure.canvas.draw()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda state: sm.plot.roc([0, 1]), "takes a state"),
        (lambda state: sm.plot.roc(sm.ConfusionMatrix()), "needs scores"),
        (lambda state: sm.plot.thresholds(state, "auc"), "Choose from: precision"),
        (lambda state: sm.plot.over_time(state), "needs windows"),
        (lambda state: sm.plot.confusion_matrix({"a": state}), "cannot overlay"),
    ],
)
def test_mistakes_are_explained(clicks, draw, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        draw(clicks)
