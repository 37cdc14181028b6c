import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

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


@pytest.mark.parametrize("max_slices", [10_000, 50])
@pytest.mark.parametrize("rule", ["roc_auc below 0.6", "roc_auc falls 0.1"])
def test_a_fields_value_fails_though_each_of_its_slices_is_too_small_to_judge(rule, max_slices):
    def count(seed, is_broken):
        labels, scores = click_feed(20_000, seed, rate=0.3)
        rows = np.arange(len(labels))
        keys = {"user": rows // 10, "device": np.where(rows % 10, "phone", "tablet")}
        scores[::10] = scores[::10][:: -1 if is_broken else 1].copy()
        state = sm.Sliced(sm.BinaryMetrics(), by=list(keys), max_slices=max_slices)
        state.update_many(labels, scores, key=keys)
        return state

    assert failed(rule, count(0, False), count(1, False)) == []
    assert failed(rule, count(0, True), count(1, False)) == [("roc_auc", "device=tablet")]


def test_a_fields_values_that_are_written_alike_are_judged_together():
    labels, scores = click_feed(2_000, 0, rate=0.3)
    state = sm.Sliced(sm.BinaryMetrics(), by=["app", "device"])
    state.update_many(labels, 1 - scores, key=[(7, "phone")] * 1_999 + [("7", "phone")])
    alerts = sm.check_rules("roc_auc below 0.6", state)
    [found] = [alert.value for alert in alerts if alert.key == "app=7"]
    assert found == pytest.approx(roc_auc_score(labels, 1 - scores))


def test_a_key_that_moved_to_the_overflow_has_not_lost_its_volume():
    def count(**sizes):
        apps = np.repeat(list(sizes), list(sizes.values()))
        state = sm.Sliced(sm.BinaryMetrics(), by=["app", "device"], max_slices=2)
        keys = {"app": apps, "device": ["phone"] * len(apps)}
        state.update_many(*click_feed(len(apps), 0, rate=0.3), key=keys)
        return state

    before = count(a=500, b=301, c=300)
    assert failed("volume falls", count(a=500, b=300, c=301), before) == []
    lost = failed("volume falls", count(a=800, c=300, d=5), before)
    assert {("count", "app=b"), ("count", ("b", "phone"))} <= set(lost)


@pytest.mark.parametrize("is_windowed", [False, True])
def test_a_key_that_won_its_slice_late_has_not_lost_its_volume(is_windowed):
    def count(batches):
        state = sm.Sliced(sm.BinaryMetrics(), max_slices=3)
        state, when = (sm.Windowed(state), {"time": 1}) if is_windowed else (state, {})
        for key, size in batches:
            state.update_many(*click_feed(size, 0, rate=0.3), key=[key] * size, **when)
        return state

    others = [("a", 900), ("b", 900), ("c", 320)]
    before, now = count([("d", 400), *others]), count([*others, ("d", 300), ("d", 100)])
    assert now.slices()["d"].count == 100 and now.incomplete == {"d"}
    assert failed("volume falls", now, before) == []
    assert failed("volume falls", count([("a", 300), *others[1:], ("d", 400)]), before) == [
        ("count", "a")
    ]


def test_scores_of_small_slices_drift_no_more_often_than_chance_allows():
    def count(rng):
        state = sm.Sliced(sm.BinaryMetrics())
        weights = 2.0 ** rng.uniform(-6, 0, 3000)  # as decay leaves them
        scores, keys = rng.beta(2, 5, 3000), np.arange(3000) % 20
        state.update_many(scores > 0.5, scores, sample_weight=weights, key=keys)
        return state

    rng = np.random.default_rng(0)
    assert sum(bool(failed("scores drift", count(rng), count(rng))) for _ in range(100)) <= 5


def test_a_large_key_that_stops_fails_however_large_the_overflow():
    def count(keys):
        state = sm.Sliced(sm.BinaryMetrics(), max_slices=50)
        state.update_many(*click_feed(len(keys), 0, rate=0.3), key=keys)
        return state

    rare = np.arange(1, 4001)
    assert ("count", 0) in failed("volume falls", count(rare), count(rare * (rare > 1000)))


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


def with_missing(shares):
    """A slice of 2,000 events for each share, which lacks that share of its scores."""
    state = sm.Sliced(sm.BinaryMetrics(missing="skip"))
    for key, share in enumerate(shares):
        labels, scores = click_feed(2_000, key, rate=0.3)
        scores[: round(2_000 * share)] = np.nan
        state.update_many(labels, scores, key=key)
    return state


def test_a_gate_that_cannot_judge_fails_and_says_why():
    rule = "roc_auc below 0.6"
    (alert,) = sm.check_rules(rule, with_missing([0.95, 0.95]))
    assert str(alert).startswith("95% of events overall were skipped for a missing value")
    assert failed(rule, with_missing([0] * 19 + [1])) == [("skipped_share", 19)]
    assert failed(rule, with_missing([0] * 19 + [0.9])) == [("skipped_share", 19)]
    assert not failed(rule + " overall", with_missing([0] * 19 + [1]))
    assert not failed(rule, with_missing([0, 0.105]))
    assert failed("scores drift", sm.BinaryMetrics(), batch(0)) == [("psi", None)]


def test_a_rule_sets_the_skipped_share():
    assert not failed(["roc_auc below 0.6", "skipped_share above 50%"], with_missing([0.4]))
    assert not failed(
        ["roc_auc below 0.6", "skipped_share above 50% overall"], with_missing([0, 0, 1])
    )
    assert not failed("skipped_share above 0", with_missing([0]))
    assert failed("skipped_share above 0 overall", with_missing([0.001])) == [
        ("skipped_share", None)
    ]


def test_an_alert_on_the_skipped_share_fires_and_resolves():
    alerts, seen = sm.Alerts("skipped_share above 20%"), []
    for step, share in enumerate([0.1, 0.205, 1, 1, 0.15]):
        found = alerts.observe(step, with_missing([0] * 9 + [share]))
        seen += [(step, alert.status, alert.key, alert.value) for alert in found]
        alerts = sm.from_bytes(alerts.to_bytes())
    assert seen == [(2, "firing", 9, 1.0), (4, "resolved", 9, 0.15)]


def test_a_slice_of_one_class_is_judged_on_its_proportions():
    state = batch(0, slices=2)
    state.update_many(np.zeros(500), np.full(500, 0.9), key=2)
    assert failed("accuracy below 0.5", state) == [("accuracy", 2)]


def test_live_rules_refuse_a_reference_whose_fields_are_others():
    def count(*by):
        state = sm.Sliced(sm.BinaryMetrics(), by=by)
        state.update_many(*click_feed(2000, rate=0.3), key=dict.fromkeys(by, np.arange(2000) % 2))
        return state

    alerts = sm.from_bytes(sm.Alerts(reference=count("mobile", "new")).to_bytes())
    with pytest.raises(sm.StreamMetricsError, match="rollup"):
        alerts.observe(0, count("new", "mobile"))
    assert alerts.observe(0, count("Mobile", "New")) == []
