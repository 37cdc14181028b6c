"""Alerts and gates ask a state what it declares, so they work for any kind."""

from pathlib import Path

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.alerts import RuleError
from tests.model_kinds import KINDS, REGRESSION, RegressionMetrics, scored

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def window(kind, rng, is_faulty=False):
    """Two slices, of which only the small one goes wrong. It takes two windows to fill a block."""
    state = sm.Sliced(kind.new())
    state.update_many(**kind.events(rng, 2000, False), key="large")
    state.update_many(**kind.events(rng, 500, is_faulty), key="small")
    return state


def titles(alerts):
    return [rule.title for rule in alerts.rules]


@every_kind
def test_the_default_rules_are_those_of_the_state(kind):
    alerts = sm.Alerts()
    alerts.expect(sm.Sliced(kind.new()))
    assert titles(alerts) == [*kind.defaults, "volume falls", "labels stall"]


@every_kind
def test_only_a_fault_fires_and_saving_changes_nothing(kind):
    rng, kept, saved = np.random.default_rng(0), sm.Alerts(kind.rule), sm.Alerts(kind.rule)
    for hour in range(26):
        state = window(kind, rng, is_faulty=hour >= 20)
        raised = kept.observe(3600 * hour, state)
        assert [*map(str, saved.observe(3600 * hour, state))] == [*map(str, raised)]
        assert not raised or hour >= 20
        if hour % 4 == 0:  # while the small slice's block is half full
            saved = sm.from_bytes(saved.to_bytes(), kinds=[kind.cls])
    assert {alert.key for alert in kept.active} - {None} == {"small"}


@every_kind
def test_a_gate_fails_only_the_model_that_got_worse(kind):
    rng, rules = np.random.default_rng(1), [kind.rule or kind.defaults[0]]
    reference, same, worse = (kind.counted(rng, 30_000, is_faulty) for is_faulty in (0, 0, 1))
    assert sm.check_rules(rules, same, reference) == []
    assert len(sm.check_rules(rules, worse, reference)) == 1


def logged_window(rng, shift=0.0):
    scores = rng.beta(1, 19, 2000).round(3) + shift
    state = sm.LoggedDecisions()
    state.update_many(rng.random(2000) < scores, scores, y_pred=scores > 0.2)
    return state


def test_logged_decisions_are_judged_on_as_many_positives_as_their_scores_are():
    rng = np.random.default_rng(0)
    of_logged, of_scores = (sm.Alerts("roc_auc below 0.95") for _ in range(2))
    for hour in range(3):
        state = logged_window(rng)
        assert of_logged.observe(hour, state) == of_scores.observe(hour, state.scores)
    assert of_logged.active[0].events > 2000  # one window has only about 100 positives


def test_logged_decisions_are_checked_for_drift():
    rng = np.random.default_rng(0)
    before, now = sum(logged_window(rng) for _ in range(5)), logged_window(rng, 0.1)
    assert [alert.figure for alert in sm.check_rules("scores drift", now, before)] == ["psi"]
    assert "psi" in [alert.figure for alert in sm.Alerts(reference=before).observe(0, now)]


def test_alerts_that_were_saved_without_the_drift_rule_gain_it():
    """Version 0.1.0 wrote them, after 20 hours of `logged_window`."""
    alerts = sm.from_bytes((Path(__file__).parents[1] / "golden/alerts/1-logged.bin").read_bytes())
    assert "scores drift" in titles(alerts)
    rng = np.random.default_rng(1)
    assert not any(alerts.observe(3600 * hour, logged_window(rng)) for hour in range(20, 40))
    for hour in range(40, 42):
        alerts.observe(3600 * hour, logged_window(rng, 0.1))
    assert "scores drift" in [alert.rule for alert in alerts.active]


def test_rules_that_do_not_fit_a_class_of_your_own_say_why():
    class Mistyped(RegressionMetrics):
        default_rules = ("mea worsens",)

    with pytest.raises(RuleError, match=r"default_rules of Mistyped: 'mea' .* mae, rmse, bias"):
        sm.Alerts().validate(Mistyped())
    with pytest.raises(RuleError, match="RegressionMetrics has no single distribution"):
        sm.Alerts("scores drift").validate(RegressionMetrics())
    with pytest.raises(sm.StreamMetricsError, match=r"9 events are too few .* It needs \d+\.$"):
        sm.Alerts(reference=REGRESSION.counted(np.random.default_rng(0), 9))


def test_a_class_may_set_its_own_rule_for_volume():
    class Strict(sm.BinaryMetrics):
        default_rules = ("volume falls 20%",)

    alerts, state = sm.Alerts(), Strict()
    state.update_many(**scored(np.random.default_rng(0), 10, False))
    alerts.observe(0, state)
    assert titles(alerts) == ["volume falls", "labels stall"] and alerts.rules[0].share == 0.2
