"""A canary that is worse than the version beside it is paged and named. A rollout is no fault."""

from statistics import NormalDist

import numpy as np
import pytest

import streammetrics as sm
from streammetrics.alerts import Alerts, RuleError, VersionGap, check_rules, explain, rule

TITLE = "roc_auc worsens between versions"


def window(rng, share, loss, by=("model",), auc=0.75, size=10_000):
    """Calibrated scores. The canary has this share of the events, and its AUC is `loss` lower."""
    is_canary, labels = rng.random(size) < share, rng.random(size) < 0.3
    old, new = (2**0.5 * NormalDist().inv_cdf(each) for each in (auc, auc - loss))
    gap = np.where(is_canary, new, old)
    logits = gap * (rng.normal(size=size) + gap * (labels - 0.5)) + np.log(0.3 / 0.7)
    key = {"site": np.arange(size) % 2, "model": np.where(is_canary, "v2", "v1")}
    state = sm.Sliced(sm.BinaryMetrics(max_bins=1024), by=by, version="model")
    state.update_many(labels, 1 / (1 + np.exp(-logits)), key=key)
    return state


def watch(alerts, seed, shares, loss, start=0, **options):
    rng, found = np.random.default_rng(seed), []
    for minute, share in enumerate(shares, start):
        found += alerts.observe(1.7e9 + 60 * minute, window(rng, share, loss, **options))
    return found


@pytest.mark.parametrize(("by", "key"), [(("model",), "v2"), (("site", "model"), "model=v2")])
def test_a_worse_canary_is_paged_and_named_until_it_is_rolled_back(by, key):
    alerts = Alerts()
    assert not watch(alerts, 0, [0] * 3 + [0.1] * 2, 0.03, by=by)
    alerts = sm.from_bytes(alerts.to_bytes())
    [alert] = watch(alerts, 1, [0.1] * 25, 0.03, start=5, by=by)
    assert (alert.rule, alert.key) == (TITLE, key)
    assert "version 'v2'" in alert.message
    assert alert.expected - alert.value == pytest.approx(0.03, abs=0.025)
    [ended] = watch(alerts, 2, [0] * 12, 0.03, start=30, by=by)
    assert (ended.status, ended.key) == ("resolved", key)


@pytest.mark.parametrize("loss", [0.0, -0.015])
def test_a_rollout_of_a_version_that_is_no_worse_pages_nobody(loss):
    shares = [0] * 12 + [0.05] * 5 + [0.5] * 5 + [0.95] * 3 + [1] * 10
    assert not watch(Alerts(), 3, shares, loss)


@pytest.mark.parametrize("by", [("model",), ("site", "model")])
def test_a_worse_version_that_takes_over_is_no_shift_in_the_mix(by):
    alerts = Alerts("roc_auc worsens 0.02 overall")
    [alert] = watch(alerts, 7, [0] * 10 + [0.02] * 15 + [1] * 15, 0.06, by=by)
    assert alerts.active == [alert] and alert.value == pytest.approx(0.69, abs=0.025)
    rng = np.random.default_rng(7)
    found = explain(*(window(rng, share, 0.06, by, size=40_000) for share in (0.02, 1)))
    assert (found.verdict, found.cause) == ("fault", [{"model": "v2"}])
    assert found.message.endswith("to 100%.")


def test_of_two_new_versions_the_worse_is_blamed_and_no_volume_is_lost():
    rng = np.random.default_rng(0)
    before, after = window(rng, 0, 0), window(rng, 0.3, 0.2)
    after = after.with_slice("v3", after["v1"]) + after.with_slice("v2", after["v2"])
    assert explain(before, after).cause == [{"model": "v2"}]
    assert not check_rules("volume falls", after, before)


def test_an_alert_that_the_mix_comes_to_explain_does_not_claim_a_recovery():
    def unversioned(share):
        state = sm.Sliced(sm.BinaryMetrics(max_bins=1024), by="model")
        state.add_state(window(rng, share, 0.06))
        return state

    rng, alerts = np.random.default_rng(7), Alerts("roc_auc worsens 0.02 overall")
    shares = [0] * 12 + [1] + [0.45] * 12
    found = [x for at, share in enumerate(shares) for x in alerts.observe(at, unversioned(share))]
    assert [alert.status for alert in found] == ["firing", "resolved"]
    assert "which the traffic mix explains" in found[1].message


def test_a_rollback_ends_a_versions_alerts_and_its_return_is_judged_afresh():
    alerts, by = Alerts(), ("site", "model")
    assert watch(alerts, 0, [0] * 4 + [0.1] * 4, 0.25, by=by)
    ended = watch(alerts, 1, [0] * 12, 0.25, start=8, by=by)
    assert not [alert for alert in alerts.active if "v2" in str(alert.key)]
    assert any("as the version has stopped" in alert.message for alert in ended)
    assert "model=v2" in [x.key for x in watch(alerts, 2, [0.1] * 2, 0.25, start=20, by=by)]


def test_the_old_version_is_not_paged_for_being_beaten():
    assert not watch(Alerts("roc_auc worsens between versions"), 4, [0] + [0.5] * 5, -0.1)


def test_an_accepted_version_is_the_new_normal():
    alerts = Alerts("roc_auc worsens 0.02 between versions")
    [alert] = watch(alerts, 5, [0, 0.5, 0.5], 0.1)
    assert [each.status for each in alerts.accept(alert)] == ["resolved"]
    assert not watch(alerts, 6, [0.5] * 3, 0.1, start=3)


def test_the_champions_calibration_and_drift_are_watched_but_not_the_challengers():
    rng, alerts, fired = np.random.default_rng(8), Alerts(), []
    for minute, (a, b) in enumerate([(1, 1)] * 8 + [(1, 0.5)] * 3 + [(0.5, 1)] * 3):
        state, scores = sm.Comparison(), rng.beta(2, 5, 4000)
        state.update_many(rng.random(4000) < scores, a * scores, b * scores)
        fired += [(minute, each.figure) for each in alerts.observe(1.7e9 + 60 * minute, state)]
        alerts = sm.from_bytes(alerts.to_bytes())
    assert fired == [(11, "calibration_ratio"), (11, "psi")]


def test_a_slice_that_the_reference_lacks_does_not_excuse_a_fall():
    rng, alerts = np.random.default_rng(9), Alerts("roc_auc falls 0.02 overall")
    alerts.set_reference(window(rng, 0.0, 0.0, size=50_000))
    [alert] = watch(alerts, 10, [0.4] * 6, 0.2)
    assert alert.overall and alert.expected == pytest.approx(0.75, abs=0.01)


def test_a_rule_that_cannot_apply_is_refused():
    assert rule("log_loss rises 5% between versions") == VersionGap("log_loss", "5%", "rises")
    with pytest.raises(RuleError, match="needs version"):
        Alerts(TITLE).validate(sm.BinaryMetrics())
    with pytest.raises(RuleError, match="with an interval"):
        Alerts("auc worsens between versions").validate(sm.BinaryMetrics())
    with pytest.raises(RuleError, match="needs version"):
        check_rules(TITLE, sm.BinaryMetrics())


@pytest.mark.parametrize(
    ("share", "loss", "keys"), [(0.3, 0.1, ["model=v2"]), (0.3, 0.0, []), (0.0, 0.0, [None])]
)
def test_a_gate_fails_for_a_worse_version_or_with_none_to_compare(share, loss, keys):
    state = window(np.random.default_rng(7), share, loss, by=("site", "model"))
    assert [each.key for each in check_rules(TITLE, state)] == keys
