"""Slides, chance, the mix and volume under the default rules. The benchmark has more seeds."""

import numpy as np
import pytest

import streammetrics as sm
from benchmarks import drills
from benchmarks.drills import HOUR


def count(**slices):
    """Each slice is (hits, trials, score): its AUC is hits / trials, around that score."""
    state = sm.Sliced(sm.BinaryMetrics())
    for key, (hits, trials, score) in slices.items():
        scores = [score - 0.1, score + 0.1]
        state.update_counts([trials - hits, hits], [trials] * 2, scores, key=key)
    return state


def tell(alerts, states, step=HOUR):
    raised = ((t, a) for t, state in enumerate(states) for a in alerts.observe(t * step, state))
    return [(time, alert.status, alert.key) for time, alert in raised]


def test_a_slide_fires_early_and_ends_only_with_a_recovery():
    def window(time):  # half an hour each; it loses 0.05 in 134 of them
        hits = 75_000 - 37 * max(time - 60, 0) if time < 220 else 75_000
        return count(a=(hits, 100_000, 0.5)).overall()

    told = tell(sm.Alerts("roc_auc worsens"), map(window, range(225)), HOUR // 2)
    assert told == [(119, "firing", None), (222, "resolved", None)]


def test_a_canary_at_chance_is_named_until_it_is_accepted():
    alerts, drill = sm.Alerts(), drills.canary_at_chance(0)
    (alert,) = drill.raise_alerts(alerts)
    assert alert.key == "v1" and "near chance" in alert.message and alert.expected > 0.7
    alerts.accept(alert)
    alerts = sm.from_bytes(alerts.to_bytes())
    alerts.rewind(0)
    assert not drill.raise_alerts(alerts)


def test_a_canary_that_is_mended_resolves():
    states = [count(a=(7500, 10_000, 0.5), b=(hits, 2000, 0.5)) for hits in [1000] * 5 + [1500] * 4]
    told = tell(sm.Alerts("roc_auc worsens"), states)
    assert [entry[1:] for entry in told] == [("firing", "b"), ("resolved", "b")]


@pytest.mark.parametrize("make", [drills.rollout, drills.harder_slice, drills.mix_shift])
def test_traffic_that_moves_is_no_fault(make):
    assert not make(0).raise_alerts(sm.Alerts())


@pytest.mark.parametrize("make", [drills.equal_version, drills.weaker_version])
def test_repeat_users_do_not_make_a_version_worse(make):
    drill = make(17)  # whose luck would fail a test that took events to be independent
    drill.end = drill.onset + 40 * drills.MINUTE
    found = [alert.key for alert in drill.raise_alerts(sm.Alerts())]
    assert found == ["v1"] * (make is drills.weaker_version)


def test_only_the_slices_excuse_a_shift_in_the_mix():
    usual = count(easy=(16_000, 20_000, 0.5), hard=(1300, 2000, 0.5))
    shifted = count(easy=(1600, 2000, 0.5), hard=(13_000, 20_000, 0.5))
    states = [usual] * 12 + [shifted] * 12
    assert not tell(sm.Alerts(), states)
    assert not tell(sm.Alerts(reference=usual), states)
    assert tell(sm.Alerts(), [state.overall() for state in states]) == [(12, "firing", None)]


def test_a_worse_slice_that_replaces_the_others_is_a_fault():
    states = [count(old=(16_000, 20_000, 0.5))] * 12 + [count(new=(13_000, 20_000, 0.5))]
    assert tell(sm.Alerts(), states) == [(12, "firing", None)]


def test_a_fault_is_found_in_a_field_alone():
    drill = drills.sudden_fault(0)
    ((field, value),) = drill.cause[0].items()
    assert f"{field}={value}" in [alert.key for alert in drill.raise_alerts(sm.Alerts())]


def test_a_pair_of_values_is_watched_where_its_fault_is_too_diluted_in_each_alone():
    def window(hits):  # slices too small to fill a block, so only their sums can fire
        state = sm.Sliced(sm.BinaryMetrics(), by=["a", "b", "c"])
        for key in np.ndindex(5, 5, 8):
            clicks = hits if key[:2] == (1, 2) else 24
            state.update_counts([30 - clicks, clicks], [30, 30], [0.2, 0.8], key=key)
        return state

    told = tell(sm.Alerts("roc_auc falls 0.1"), [window(24)] * 12 + [window(15)])
    assert told == [(12, "firing", ("a=1", "b=2"))]


def test_campaigns_that_come_and_go_are_quiet():
    assert not drills.healthy(1, days=4).raise_alerts(sm.Alerts())


@pytest.mark.parametrize(("step", "is_drift"), [(HOUR, False), (30 * 24 * HOUR, True)])
def test_a_cycle_excuses_only_blocks_that_are_shorter_than_it(step, is_drift):
    def window(high):
        state = sm.ScoreHistogram()
        state.update_many(y_score=np.linspace(0, 1, 2000) ** np.exp(-high))
        return state

    states = map(window, [0.2, -0.2] * 6 + [0.5])
    assert tell(sm.Alerts("scores drift"), states, step) == [(12, "firing", None)] * is_drift


def test_a_large_slice_that_stops_is_named():
    assert [alert.key for alert in drills.slice_stops(0).raise_alerts(sm.Alerts())] == [None, "c0"]


@pytest.mark.parametrize(
    ("before", "after", "is_fault"), [(1.6, 1.01, 0), (0.7, 1, 0), (0.8, 1.2, 1)]
)
def test_a_return_to_calibration_is_no_fault(before, after, is_fault):
    old, new = (count(a=(7500, 10_000, ratio / 2)).overall() for ratio in (before, after))
    assert len(tell(sm.Alerts("calibration_ratio worsens"), [old] * 10 + [new])) == is_fault
    assert len(sm.check_rules("calibration_ratio worsens", new, old)) == is_fault
    assert sm.check_rules("calibration_ratio changes", new, old)


def test_rules_name_the_flag_rate_and_the_recall_at_a_false_positive_rate():
    from sklearn.metrics import roc_curve

    def draw(gap):
        labels = random.random(5000) < 0.2
        scores = random.normal(gap * labels)
        state = sm.BinaryMetrics(threshold=1.0, score_type="rank")
        state.update_many(labels, scores)
        return state, labels, scores

    random = np.random.default_rng(0)
    state, labels, scores = draw(2.0)
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    failures = sm.check_rules(["flag_rate above 0.1", "recall_at_fpr(5%) below 0.9"], state)
    expected = [np.mean(scores >= 1.0), tpr[fpr <= 0.05].max()]
    assert [alert.value for alert in failures] == pytest.approx(expected)
    assert str(failures[1]).startswith("Recall at 5% false positives overall is 0.6")
    rules = ["flag_rate changes", "recall_at_fpr(0.05) falls"]
    alerts = sm.Alerts(rules)
    assert not tell(alerts, [draw(2.0)[0] for _ in range(20)])
    raised = sm.from_bytes(alerts.to_bytes()).observe(20 * HOUR, worse := draw(0.8)[0])
    assert [alert.figure for alert in raised] == ["flag_rate", "recall_at_fpr(0.05)"]
    assert len(sm.check_rules(rules, worse, state)) == 2
    assert "Flag rate fell" in str(sm.alerts.explain(state, worse, "flag_rate"))
    with pytest.raises(sm.StreamMetricsError, match="false-positive rate between 0 and 1"):
        sm.check_rules("recall_at_fpr(5) below 0.9", state)
