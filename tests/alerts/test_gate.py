import numpy as np
import pytest

import streammetrics as sm
from streammetrics.alerts import RuleError
from streammetrics.io.generated import click_feed


def batch(seed, spoil=lambda scores: scores, slices=40, size=40_000):
    """`spoil` changes the scores of slice 0, or with None drops its events."""
    labels, scores = click_feed(size, seed, rate=0.3)
    keys, state = np.arange(size) % slices, sm.Sliced(sm.BinaryMetrics())
    kept = (keys > 0) | (spoil is not None)
    if spoil:
        scores[keys == 0] = spoil(scores[keys == 0])
    state.update_many(labels[kept], scores[kept], key=keys[kept])
    return state


def failed(*arguments):
    return [(alert.figure, alert.key) for alert in sm.check_rules(*arguments)]


def test_a_limit_on_all_the_events_is_plain():
    state = sm.BinaryMetrics()
    state.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    assert not failed(["roc_auc below 0.75", "roc_auc above 0.75"], state)
    assert failed("roc_auc below 0.7501", state) == [("roc_auc", None)]
    (alert,) = sm.check_rules("recall below 0.1 or above 0.4", state)
    assert str(alert) == "Recall overall is 0.500, above its limit of 0.4, on 4 events."


@pytest.mark.parametrize("rule", ["roc_auc below 0.5", "roc_auc falls"])
def test_an_undefined_figure_fails(rule):
    (alert,) = sm.check_rules(f"{rule} overall", sm.BinaryMetrics(), batch(0))
    assert "undefined" in str(alert)


def test_slices_fail_only_beyond_noise():
    valid = batch(0)
    assert min(state.roc_auc() for _, state in valid.items()) < 0.72
    assert not failed("roc_auc below 0.72", valid)
    assert failed("roc_auc below 0.72", batch(0, np.flip)) == [("roc_auc", 0)]
    assert not failed("roc_auc below 0.72 overall", batch(0, np.flip))


@pytest.mark.parametrize(
    ("spoil", "wanted"),
    [
        (lambda scores: scores, []),
        (np.flip, [("roc_auc", 0)]),
        (lambda scores: scores / 2, [("calibration_ratio", 0), ("psi", 0)]),
        (None, [("count", 0)]),
    ],
)
def test_changes_from_a_reference_name_the_slice(spoil, wanted):
    rules = ["roc_auc falls", "calibration_ratio changes", "scores drift", "volume falls"]
    assert failed(rules, batch(1, spoil), batch(2)) == wanted


def test_a_figure_with_no_interval_is_taken_at_its_word_on_enough_events():
    assert failed("mcc below 0.1", batch(0, np.flip)) == [("mcc", 0)]
    assert failed("mcc falls 0.2", batch(0, np.flip), batch(1)) == [("mcc", 0)]


def test_windows_are_checked_as_a_whole_in_either_nesting():
    labels, scores = click_feed(2000, rate=0.3)
    nests = sm.Windowed(sm.Sliced(sm.BinaryMetrics())), sm.Sliced(sm.Windowed(sm.BinaryMetrics()))
    for state in nests:
        state.update_many(labels, scores, key="a", time=np.arange(2000) * 10)
        assert failed("roc_auc below 0.9", state) == [("roc_auc", None), ("roc_auc", "a")]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("roc_auc falls", "needs a reference"),
        ("labels stall", "needs a live feed"),
        ("roc_auc falls from history", "needs a live feed"),
        ("auc below 0.7", "'auc' is not a metric"),
        ("log_loss above 1", "Ranks have no loss"),
    ],
)
def test_a_rule_that_cannot_be_checked_is_refused(rule, message):
    with pytest.raises(RuleError, match=message):
        sm.check_rules(rule, sm.BinaryMetrics(score_type="rank"))
