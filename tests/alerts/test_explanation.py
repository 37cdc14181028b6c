"""`explain`, on traffic whose fault is known because it was put there."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.alerts import explain, rule
from streammetrics.alerts.contrast import BINS, match_slices
from streammetrics.alerts.explanation import rank_slices
from tests.alerts.traffic import FIELDS, Traffic

EVENTS = 100_000


def sliced(columns, template=None, **settings):
    state = sm.Sliced(template or sm.BinaryMetrics(), by=FIELDS, **settings)
    state.update_many(columns["label"], columns["score"], key=columns)
    return state


def two_markets(seed, events, share, rates=(-4.0, -1.0)):
    """Equally good in both markets, so the overall AUC depends on the mix."""
    random = np.random.default_rng(seed)
    is_rich = random.random(events) < share
    scores = 1 / (1 + np.exp(-np.where(is_rich, *rates[::-1]) - random.normal(size=events)))
    labels, markets = random.random(events) < scores, np.where(is_rich, "rich", "poor")
    state = sm.Sliced(sm.BinaryMetrics(), by="market")
    state.update_many(labels, scores, key=markets)
    return state, labels, scores, is_rich


def test_one_value_or_one_pair_is_named_exactly():
    hits = 0
    for seed in range(100, 112):
        traffic = Traffic(seed, sizes=(5, 3, 3))
        where, fault = traffic.pick(1 + seed % 2), ("noise", "shift")[seed // 2 % 2]
        before, after = traffic.count(2 * EVENTS), traffic.count(EVENTS, where, fault)
        hits += explain(before, after).cause == [where]
    assert hits >= 11


def test_the_metrics_before_and_after_are_those_of_the_cause():
    traffic = Traffic(0)
    where = traffic.pick(1)
    [(field, value)] = where.items()
    sides = traffic.draw(EVENTS), traffic.draw(EVENTS, where)
    found = explain(*map(sliced, sides)).to_dict()
    assert (found["verdict"], found["cause"]) == ("fault", [where])
    for side, columns in zip(("before", "after"), sides, strict=True):
        rows = columns[field] == value
        expected = roc_auc_score(columns["label"][rows], columns["score"][rows])
        metrics = found["findings"][0]["metrics"]
        assert metrics["roc_auc"][side] == pytest.approx(expected, abs=1e-3)
    assert found["findings"][0]["shares"][1] == pytest.approx(rows.mean())


def test_a_fault_everywhere_has_no_cause_and_healthy_traffic_has_no_fault():
    traffic = Traffic(1, sizes=(5, 3, 3))
    before = traffic.count(EVENTS)
    everywhere = explain(before, traffic.count(EVENTS, {}))
    assert (everywhere.verdict, everywhere.cause) == ("fault", [])
    assert str(everywhere).startswith("Everywhere: ROC AUC fell")
    assert explain(before, traffic.count(EVENTS)).verdict == "none"
    assert explain(traffic.count(EVENTS, {}), before).verdict == "none"  # a repair


def test_two_faults_are_two_causes():
    traffic = Traffic(2, sizes=(5, 3, 3))
    traffic.shares = [np.full(len(each), 1 / len(each)) for each in traffic.shares]
    columns = traffic.draw(2 * EVENTS, {"country": "c1"})
    columns["score"][columns["device"] == "d2"] *= 0.5
    found = explain(traffic.count(2 * EVENTS), sliced(columns)).cause
    assert sorted(found, key=str) == [{"country": "c1"}, {"device": "d2"}]


def test_a_shift_in_the_mix_is_no_fault_even_for_the_auc():
    before, after = two_markets(0, EVENTS, 0.3)[0], two_markets(1, EVENTS, 0.95)[0]
    found = explain(before, after, "roc_auc", "log_loss", rule("scores drift 0.1"))
    assert found.overall[0].before - found.overall[0].after > 0.08
    assert abs(found.same_mix[0].before - found.same_mix[0].after) < 0.01
    assert (found.verdict, found.cause) == ("mix", [])
    assert "market is 'rich' went from 29.9% to 95.1%" in str(found)


def test_the_same_mix_is_scikit_learns_weighted_auc():
    sides = two_markets(0, 20_000, 0.3), two_markets(1, 10_000, 0.8)
    counts = [np.bincount(side[3]) for side in sides]
    matched = match_slices(sides[0][0], sides[1][0]).add_strata([0, 1], BINS)
    for state, side, other in zip(matched, sides, counts[::-1], strict=True):
        weights = (other / sum(counts))[side[3].astype(int)]
        expected = roc_auc_score(side[1], side[2], sample_weight=weights)
        assert state.roc_auc() == pytest.approx(expected, abs=1e-3)


def test_scores_that_shift_in_one_slice_are_no_mix_though_no_slices_auc_moves():
    before = two_markets(0, EVENTS, 0.3)[0]
    _, labels, scores, is_rich = two_markets(1, EVENTS, 0.3)
    after = before.empty()
    after.update_many(
        labels, np.where(is_rich, scores / 10, scores), key=np.where(is_rich, "rich", "poor")
    )
    assert explain(before, after, "roc_auc").verdict == "fault"
    assert explain(before, after).cause == [{"market": "rich"}]


def test_a_fault_is_found_beneath_a_shift_in_the_mix():
    traffic = Traffic(3, sizes=(5, 3, 3))
    before = traffic.count(2 * EVENTS)
    traffic.shares[0] = traffic.shares[0][::-1]
    where = traffic.pick(1)
    assert explain(before, traffic.count(EVENTS, where)).cause == [where]


def test_traffic_that_stops_is_named():
    traffic = Traffic(4)
    before, columns = traffic.count(40_000), traffic.draw(10_000)
    largest = before.rollup("device").keys()[0]
    after = sliced({name: each[columns["device"] != largest] for name, each in columns.items()})
    volume = rule("volume falls 50%")
    assert explain(before, after, volume, duration_ratio=0.25).cause == [{"device": largest}]
    stopped = explain(before, before.empty(), volume, duration_ratio=0.25)
    assert str(stopped) == "Everywhere: Volume fell from 10,000 to 0 events."
    assert explain(before, sliced(columns), volume, duration_ratio=0.25).verdict == "none"


def test_a_broken_slice_ranks_above_a_healthy_one_with_many_positives():
    before = two_markets(0, EVENTS, 0.5)[0]
    _, labels, scores, is_rich = two_markets(1, EVENTS, 0.5)
    scores[~is_rich] = np.random.default_rng(2).permutation(scores[~is_rich])
    after = before.empty()
    after.update_many(labels, scores, key=np.where(is_rich, "rich", "poor"))
    assert after.excess_loss()[0][0] == "rich"
    assert [(key, move.figure) for key, move in rank_slices(before, after)] == [("poor", "roc_auc")]


@pytest.mark.parametrize("wrap", ["slices in windows", "windows in slices", "decisions"])
def test_other_kinds_of_state(wrap):
    traffic, states = Traffic(5, sizes=(3, 2, 2)), []
    traffic.base, where = -1.0, traffic.pick(1)
    for columns in (traffic.draw(20_000), traffic.draw(20_000, where)):
        if wrap == "decisions":
            columns["score"] = (columns["score"] > 0.3).astype(int)
            states.append(sliced(columns, sm.ConfusionMatrix()))
            continue
        state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by=FIELDS), "1h")
        if wrap == "windows in slices":
            state = sm.Sliced(sm.Windowed(sm.BinaryMetrics(), "1h"), by=FIELDS)
        state.update_many(
            columns["label"], columns["score"], key=columns, time=np.full(20_000, 2e9)
        )
        states.append(state)
    assert explain(*states).cause == [where]


def test_the_states_are_left_as_they_were_and_a_bad_metric_is_refused():
    before, after = two_markets(0, 5000, 0.3)[0], two_markets(1, 5000, 0.9)[0].total()
    saved = before.to_bytes(), after.to_bytes()
    assert explain(before, after).cause == []
    assert (before.to_bytes(), after.to_bytes()) == saved
    with pytest.raises(sm.StreamMetricsError, match="'auc' is not a metric"):
        explain(before, after, "auc")


def test_a_slight_change_everywhere_does_not_hide_a_fault_and_known_causes_are_left_out():
    traffic = Traffic(6, sizes=(3, 2, 2))
    traffic.base, where = -2.0, traffic.pick(1)
    before, columns = traffic.count(2 * EVENTS), traffic.draw(2 * EVENTS, where, "shift")
    assert explain(before, sliced(columns), known=[where]).cause == []
    columns["score"] = np.minimum(columns["score"] * 1.08, 1.0)
    assert [each.where for each in explain(before, sliced(columns)).findings] == [where]


def test_a_return_to_calibration_is_no_fault():
    traffic = Traffic(7, sizes=(3, 2, 2))
    broken, healthy = traffic.count(EVENTS, {}, "shift"), traffic.count(EVENTS)
    assert explain(healthy, broken).verdict == "fault"
    assert explain(broken, healthy).verdict == "none"
