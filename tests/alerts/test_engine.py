import json
import pickle

import numpy as np
import pytest

import streammetrics as sm
from benchmarks.bench_alerts import FAULTS, HOUR, Feed, caught, steady
from streammetrics.alerts import Change, Detector, RuleError
from streammetrics.io.generated import click_feed


def play(alerts, faults, seed=0, slices=3, start=0, edit=None):
    """(hour, status, rule, key) of each alert in the slices, over one window for each fault."""
    feed, told = Feed(seed, slices), []
    for hour, fault in enumerate(faults, start):
        counts = feed.counts(hour, fault)
        if edit:
            edit(hour, *counts)
        raised = alerts.observe(hour * HOUR, feed.state(counts))
        told += [(hour, a.status, a.rule, a.key) for a in raised if not a.overall]
    return told


def spell(fault, before=25, during=15, after=15):
    return [None] * before + [fault] * during + [None] * after


def window(hits, trials=2000, **settings):
    """Both its AUC and its accuracy are `hits / trials`."""
    state = sm.BinaryMetrics(**settings)
    state.update_counts([trials - hits, hits], [trials, trials], [0.25, 0.75])
    return state


def test_a_steady_feed_is_quiet_where_three_sigma_is_not():
    raised, three_sigma = steady(seed=0, windows=300)
    assert len(raised) <= 1 and three_sigma > 100


def test_both_faults_are_caught_and_named_within_three_windows():
    runs = [caught(seed, slices=20) for seed in range(20)]
    assert all(sum(found[fault] for found in runs) >= 19 for fault in FAULTS)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_long_fault_fires_once_and_resolves_once(fault, seed):
    told = play(sm.Alerts([Change(fault)]), spell(fault, during=80), seed)
    assert [(status, key) for _, status, _, key in told] == [("firing", 0), ("resolved", 0)]
    assert 25 <= told[0][0] <= 29 and 105 <= told[1][0] <= 114


def test_a_figure_that_hovers_at_its_limit_does_not_flap():
    alerts, random = sm.Alerts("roc_auc below 0.75"), np.random.default_rng(0)
    rates = [0.70] * 10 + [0.748] * 150
    told = [
        a for t, p in enumerate(rates) for a in alerts.observe(t, window(random.binomial(2000, p)))
    ]
    assert [alert.status for alert in told] in (["firing"], ["firing", "resolved"])


def test_a_sure_change_below_the_stated_size_is_let_pass():
    strict, usual = sm.Alerts("roc_auc falls 0.005"), sm.Alerts("roc_auc falls")
    for time, hits in enumerate([750_000] * 10 + [740_000] * 3):
        for alerts in (strict, usual):
            alerts.observe(time, window(hits, 1_000_000))
    assert not usual.active
    (alert,) = strict.active
    assert str(alert) == "ROC AUC overall fell from 0.750 to 0.740, on 2,000,000 events."
    assert json.loads(json.dumps(alert.to_dict()))["since"] == "1970-01-01T00:00:10+00:00"


def test_a_slice_that_always_wobbles_is_judged_by_its_own_spread():
    alerts, random = sm.Alerts("roc_auc falls"), np.random.default_rng(0)
    states = [window(int(random.normal(750_000, 20_000)), 1_000_000) for _ in range(300)]
    assert sum(len(alerts.observe(time, state)) for time, state in enumerate(states)) == 0
    assert alerts.observe(300, window(600_000, 1_000_000))


def test_a_slow_slide_escapes_history_but_not_the_reference():
    recent, fixed = (sm.Alerts(f"roc_auc falls 0.03 from {x}") for x in ("history", "reference"))
    for time in range(300):
        for alerts in (recent, fixed):
            alerts.observe(time, window(800_000 - 200 * time, 1_000_000))
    assert fixed.active and not recent.active


def test_good_windows_before_a_breach_do_not_resolve_it():
    alerts = sm.Alerts("roc_auc below 0.7")
    states = [window(hits, 20_000) for hits in [19_000] * 10 + [13_400] * 10 + [19_000]]
    told = [(t, a.status) for t, state in enumerate(states) for a in alerts.observe(t, state)]
    assert told == [(10, "firing"), (20, "resolved")]


def test_a_dead_feed_keeps_firing_while_its_slices_are_forgotten():
    alerts = sm.Alerts()
    play(alerts, [None] * 20)
    for hour in range(20, 250):
        alerts.observe(hour * HOUR, sm.Sliced(sm.BinaryMetrics()))
        if hour == 100:
            assert [alert.key for alert in alerts.active] == [None, 0]  # which had half the events
            with_slices = len(alerts.to_bytes())
    assert [(alert.rule, alert.overall) for alert in alerts.active] == [("volume falls", True)]
    assert len(alerts.to_bytes()) < with_slices / 2


def test_a_given_reference_is_used_from_the_first_window():
    alerts = sm.Alerts(reference=window(16_000, 20_000))
    (alert,) = alerts.observe(0, window(12_000, 20_000))
    assert (alert.figure, alert.expected) == ("roc_auc", pytest.approx(0.8))
    with pytest.raises(sm.StreamMetricsError, match="too few"):
        sm.Alerts(reference=window(8, 10))


def test_a_figure_with_no_interval_is_judged_by_the_spread_between_windows():
    alerts, random = sm.Alerts("mcc falls 0.05"), np.random.default_rng(0)
    for time in range(40):
        assert not alerts.observe(time, window(random.binomial(2000, 0.8)))
    assert alerts.observe(40, window(1300))[0].figure == "mcc"


def test_a_slice_that_loses_all_its_clicks_is_found():
    def lose_clicks(hour, positives, events, scores):
        positives[1] *= hour < 30

    alerts = sm.Alerts()
    told = play(alerts, [None] * 35, edit=lose_clicks)
    assert [entry[1:] for entry in told] == [("firing", "calibration_ratio worsens", 1)]
    assert sm.from_bytes(alerts.to_bytes()).active == alerts.active


def test_volume_that_vanishes_fires_and_resolves():
    def outage(hour, positives, events, scores):
        if 30 <= hour < 34:
            positives[2] = events[2] = 0

    assert not play(sm.Alerts(), [None] * 36, edit=outage)  # by default, a small slice may end
    told = play(sm.Alerts("volume falls"), [None] * 70, edit=outage)
    assert told == [(30, "firing", "volume falls", 2), (34, "resolved", "volume falls", 2)]


def test_a_nightly_pause_is_news_only_once_and_a_spike_never():
    def shape(hour, positives, events, scores):
        events[1] *= 6 if hour == 15 else 1
        if hour % 24 >= 20:
            positives[2] = events[2] = 0

    told = play(sm.Alerts("volume falls"), [None] * 120, edit=shape)
    assert [entry[:2] for entry in told] == [(20, "firing"), (24, "resolved")]


def test_scores_drift_with_no_labels():
    alerts, told = sm.Alerts(), []
    for time, rate in enumerate([0.01] * 20 + [0.02] * 10 + [0.01] * 3):
        state = sm.ScoreHistogram()
        state.update_many(y_score=click_feed(2000, time, rate)[1])
        told += [(time, a.status, a.rule) for a in alerts.observe(time, state)]
    assert told == [(20, "firing", "scores drift"), (30, "resolved", "scores drift")]


def test_classes_are_watched_by_accuracy():
    alerts, random = sm.Alerts(), np.random.default_rng(0)
    for time, accuracy in enumerate([0.9] * 30 + [0.7] * 4):
        state, actual = sm.ConfusionMatrix(), random.integers(0, 3, 600)
        state.update_many(actual, (actual + (random.random(600) > accuracy)) % 3)
        alerts = sm.from_bytes(alerts.to_bytes())
        alerts.observe(time, state)
    assert [alert.figure for alert in alerts.active] == ["accuracy"]


def test_a_stalled_label_feed_fires_until_it_catches_up():
    alerts, join = sm.Alerts(), sm.LabelJoin(sm.BinaryMetrics(), "30m", "negative")
    told = []
    for minute in range(0, 120, 5):
        join.add_prediction(minute, 0.1, time=60 * minute)
        if not 20 < minute < 90:
            join.advance(60 * minute)
        told += [(minute, alert.status) for alert in alerts.observe_join(60 * minute, join)]
    assert told == [(55, "firing"), (90, "resolved")]


def test_watch_takes_closed_windows_and_notices_silence():
    windows, alerts = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), "1m", lateness=0), sm.Alerts()
    for minute in range(20):
        windows.update_many(*click_feed(3000, minute), key="a", time=60 * minute)
        assert not alerts.watch(windows)
    windows.advance(60 * 25)
    assert [str(alert) for alert in alerts.watch(windows)] == [
        "Volume overall fell by 100%, from 3,000 events to 0.",
        "Volume in slice 'a' fell by 100%, from 3,000 events to 0.",
    ]
    with pytest.raises(sm.StreamMetricsError, match="close and do not overlap"):
        alerts.watch(sm.Windowed(sm.BinaryMetrics(), "1h", "5m", lateness=0))


@pytest.mark.parametrize("saver", ["bytes", "pickle"])
def test_saving_after_every_window_changes_nothing(saver):
    plain, saved, feed, told = sm.Alerts(), sm.Alerts(), Feed(0, 6), []
    for hour, fault in enumerate(spell("roc_auc")):
        start, state = feed.window(hour, fault)
        told += (raised := plain.observe(start, state))
        assert saved.observe(start, state) == raised
        is_pickle = saver == "pickle"
        saved = pickle.loads(pickle.dumps(saved)) if is_pickle else sm.from_bytes(saved.to_bytes())
    assert {alert.status for alert in told} == {"firing", "resolved"}
    assert saved.to_bytes() == plain.to_bytes() and len(saved.to_bytes()) < 7 * 5000


def test_every_kind_of_key_survives_saving_and_stays_on_one_line():
    keys = [None, ("a", 1), "(other)", "x\n{where}", "past the limit"]
    state = sm.Sliced(sm.BinaryMetrics(), max_slices=4)
    for key in keys:
        state.update_counts(
            [4000, 6000], [10_000] * 2, [0.4, 0.6], key=[key] * 2 if key == keys[1] else key
        )
    alerts = sm.Alerts("roc_auc below 0.7")
    raised = alerts.observe(0, state)
    assert {a.key for a in raised if not a.overall} == {*keys[:4], sm.Sliced.OVERFLOW}
    assert all(alert.message.isprintable() for alert in raised)
    assert sm.from_bytes(alerts.to_bytes()).active == raised


def test_retuning_keeps_history_and_firing_alerts():
    alerts = sm.Alerts("roc_auc falls 0.2")
    assert not play(alerts, [None] * 25)
    assert not alerts.retune("roc_auc falls 0.02")
    assert play(alerts, ["roc_auc"] * 3, seed=1, start=25)[0][1:] == ("firing", "roc_auc falls", 0)
    firing = alerts.active
    assert not alerts.retune(["roc_auc falls 0.03", "volume falls"]) and alerts.active == firing
    assert [alert.status for alert in alerts.retune([])] == ["resolved"] * len(firing)
    assert not alerts.active


def test_a_new_threshold_voids_only_the_history_that_rests_on_it():
    alerts = sm.Alerts(["roc_auc falls", "recall falls"])
    for time in range(20):
        alerts.observe(time, window(1600))
    assert [a.figure for a in alerts.observe(20, window(1200, threshold=0.9))] == ["roc_auc"]
    with pytest.raises(sm.MergeError, match="score_type"):
        alerts.observe(21, window(1600, threshold=0.9, score_type="logit"))


def test_accepting_an_alert_makes_it_the_new_normal():
    alerts = sm.Alerts()
    for time, hits in enumerate([1600] * 20 + [1300] * 2):
        alerts.observe(time, window(hits))
    (resolved,) = alerts.accept(*alerts.active)
    assert resolved.status == "resolved"
    assert not any(alerts.observe(time, window(1300)) for time in range(22, 50))


def test_a_river_detector_is_a_rule_that_survives_saving():
    drift = pytest.importorskip("river.drift")
    alerts = sm.Alerts([Detector("error_rate", detector=drift.PageHinkley(threshold=0.5))])
    told, random = [], np.random.default_rng(0)
    for time, accuracy in enumerate([0.9] * 50 + [0.7] * 20 + [0.9] * 20):
        alerts = sm.from_bytes(alerts.to_bytes())
        told += [
            (time, a.status) for a in alerts.observe(time, window(random.binomial(2000, accuracy)))
        ]
    assert [status for _, status in told] == ["firing", "resolved"]
    assert 50 <= told[0][0] <= 55 and told[1][0] == 72


def test_slices_past_the_limit_are_counted():
    alerts = sm.Alerts(max_slices=2)
    play(alerts, [None], slices=5)
    assert alerts.unwatched == 3


@pytest.mark.parametrize("dead", [1, 4000])
def test_keys_that_have_ended_make_room_for_a_large_one_unless_they_are_firing(dead):
    def observe(alerts, hour, **slices):
        state = sm.Sliced(sm.BinaryMetrics())
        for key, (hits, trials) in slices.items():
            state.update_counts([trials - hits, hits], [trials] * 2, [0.25, 0.75], key=key)
        return [(x.status, x.key) for x in alerts.observe(hour * HOUR, state) if not x.overall]

    alerts = sm.Alerts("roc_auc below 0.7", max_slices=4)
    steady, bad = {"small": (40, 50)}, (1000, 2000)
    observe(alerts, 0, a=(dead, dead), b=(dead, dead), c=(dead, dead), **steady)
    for hour in range(1, 60, 6):
        observe(alerts, hour, **steady)
    assert observe(alerts, 60, new=bad, **steady) == [("firing", "new")]
    alerts = sm.from_bytes(alerts.to_bytes())
    larger = dict.fromkeys("defg", (8000, 10000))
    assert observe(alerts, 61, **larger) == [] and alerts.unwatched == 1
    assert [alert.key for alert in alerts.active if not alert.overall] == ["new"]
    assert observe(alerts, 62, h=(7500, 15_000), **larger) == []  # which is not far larger


def test_a_refused_window_changes_nothing():
    alerts = sm.Alerts("roc_auc falls")
    alerts.observe(10, window(1500))
    before = alerts.to_bytes()
    with pytest.raises(sm.StreamMetricsError, match="not after the last one"):
        alerts.observe(10, window(1500))
    with pytest.raises(sm.MergeError):
        alerts.observe(11, sm.ConfusionMatrix())
    with pytest.raises(RuleError, match="'auc' is not a metric"):
        alerts.retune("auc falls")
    with pytest.raises(RuleError, match="Give one a `name`"):
        alerts.retune(["roc_auc below 0.7", "roc_auc below 0.6"])
    assert alerts.to_bytes() == before


def test_an_alert_whose_baseline_a_new_threshold_voids_does_not_fire_forever():
    alerts = sm.Alerts("recall falls")
    for time, hits in enumerate([1600] * 20 + [1200]):
        alerts.observe(time, window(hits))
    assert alerts.active
    told = [a for t in range(21, 40) for a in alerts.observe(t, window(1600, threshold=0.6))]
    assert [alert.status for alert in told] == ["resolved"]
    assert alerts.observe(40, window(1200, threshold=0.6))[0].status == "firing"


def test_a_drift_alert_whose_history_a_new_reference_voids_does_not_fire_forever():
    alerts, usual, drifted = sm.Alerts("scores drift from history"), window(1600), window(1600)
    drifted.update_counts([4000], [8000], [0.5])
    for time, state in enumerate([usual] * 10 + [drifted]):
        alerts.observe(time, state)
    assert alerts.active
    alerts.set_reference(usual)
    assert [alert.status for alert in alerts.observe(11, usual)] == ["resolved"]


def test_a_slice_that_one_window_had_no_room_for_has_not_lost_its_volume():
    alerts = sm.Alerts("volume falls")
    for time, keys in enumerate(["abc"] * 20 + ["cab"]):
        state = sm.Sliced(sm.BinaryMetrics(), max_slices=2)
        state.update_counts([10] * 3, [1000] * 3, [0.01] * 3, key=list(keys))
        assert not alerts.observe(time, state)


def test_a_join_with_default_settings_can_be_watched_and_checked():
    join = sm.LabelJoin(sm.Windowed(sm.BinaryMetrics(), "1h"), "30m", "unknown")
    alerts, (clicks, scores) = sm.Alerts("roc_auc below 0.9"), click_feed(5000, rate=0.1)
    join.add_predictions(range(5000), scores, time=60)
    join.add_labels(range(5000), clicks, time=120)
    assert not alerts.watch(join.sink)
    join.advance(2 * HOUR)
    assert [alert.events for alert in alerts.watch(join)] == [5000]
    assert len(sm.check_rules(alerts.rules, join)) == 1


@pytest.mark.parametrize("recent", [sm.Decayed, sm.Rolling])
def test_rules_see_the_recent_events_of_a_state_that_forgets_and_its_slices(recent):
    state, labels = recent(sm.Sliced(sm.BinaryMetrics())), np.arange(10_000) % 2
    for day, scores in enumerate([labels, labels, 1 - labels]):
        timed = {"time": day * 24 * HOUR} if recent is sm.Decayed else {}
        state.update_many(labels, 0.2 + 0.6 * scores, key="a", **timed)
    assert [alert.key for alert in sm.check_rules("accuracy below 0.5", state)] == [None, "a"]
    assert sm.compare(state, state.current())["accuracy"].value == 0


def test_luck_that_lasts_several_windows_is_noise_but_a_real_fall_is_still_found():
    random, alerts = np.random.default_rng(0), sm.Alerts("roc_auc falls 0.01")
    luck = np.convolve(random.normal(0, 9, 507), np.ones(8), "valid")  # users stay for 8 windows
    for time, hits in enumerate(1600 + luck.astype(int)):
        assert not alerts.observe(time, window(hits)) or time < 100
    assert alerts.observe(500, window(1400))[0].status == "firing"


@pytest.mark.parametrize("rule", ["scores drift", "calibration_ratio changes 10%"])
def test_a_slice_that_began_during_a_fault_does_not_take_the_recovery_for_another(rule):
    alerts, hours = sm.Alerts(rule), iter(range(1000))

    def run(windows, **factors):
        nonlocal alerts
        for hour in (next(hours) for _ in range(windows)):
            state = sm.Sliced(sm.BinaryMetrics(), by="campaign")
            for seed, (key, factor) in enumerate(factors.items()):
                label, score = click_feed(5000, 2 * hour + seed, rate=0.1)
                state.update_many(label, factor * score, key=key)
            alerts.observe(hour * HOUR, state)
            alerts = sm.from_bytes(alerts.to_bytes())
        return {alert.key for alert in alerts.active}

    assert run(10, old=1) == set()
    assert run(3, old=0.4) == run(10, old=0.4, new=0.4) == {None, "old"}
    assert run(12, old=1, new=1) == set()
    assert "new" in run(10, old=1, new=0.4)


def test_a_fault_that_was_accepted_and_has_ended_fires_when_it_returns():
    def observe(windows, is_broken):
        found = []
        for _ in range(windows):
            state, scores = sm.BinaryMetrics(), random.beta(2, 5, 800)
            state.update_many(random.random(800) < (0.29 if is_broken else scores), scores)
            found += alerts.observe(next(minutes), state)
        return found

    random, minutes = np.random.default_rng(0), iter(range(0, 10_000, 60))
    alerts = sm.Alerts("roc_auc worsens")
    [alert] = observe(20, False) + observe(5, True)
    alerts.accept(alert)
    alerts = sm.from_bytes(alerts.to_bytes())
    assert not observe(12, True) + observe(20, False)
    assert [alert.status for alert in observe(4, True)] == ["firing"]
