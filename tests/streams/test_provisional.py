"""Provisional metrics against the final ones, counted from all the labels with no join."""

import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import streammetrics as sm
from benchmarks.bench_provisional import METRICS, coverage, generate, new_sink, tally
from streammetrics.streams.delays import MAX_DELAYS, DelaySample
from streammetrics.streams.provisional import Pending, Provisional, count_so_far
from streammetrics.streams.watermark import NEVER


def final_of(feed, state, **columns):
    state.update_many(feed.is_positive, feed.score, **columns)
    return state


def assert_near(found, truth, names=METRICS):
    for name, value in truth.figures(names).items():
        low, high = found.interval(name, 0.999)
        assert low <= value <= high, name


@pytest.mark.parametrize("kind", ["clicks", "chargebacks"])
def test_intervals_hold_the_final_value(kind):
    outcomes = tally(range(4), kind, size=40_000)
    share, withheld = coverage(outcomes, "")
    assert 0.92 <= share <= 0.98
    assert withheld < 0.02


def test_intervals_narrow_to_nothing_and_final_metrics_stay():
    feed = generate(0, size=40_000)
    join = feed.join(new_sink(feed))
    before = join.sink.to_bytes()
    windows = [window for _, window in join.provisional().windows()]
    widths = [np.ptp(window.interval("actual_rate")) for window in windows]
    assert widths[0] == 0 < widths[-6] < widths[-3] < widths[-1]
    assert windows[0].figures() == join.sink.windows()[0][1].figures()
    assert windows[0].maturity == 1 > windows[-3].maturity > windows[-1].maturity
    assert join.sink.to_bytes() == before
    assert "provisional" not in join.report().to_dict()
    again = sm.from_bytes(join.to_bytes()).provisional()
    assert again.figures() == pytest.approx(join.provisional().figures())


def test_significance_rests_on_the_positives_seen():
    feed = generate(1, size=60_000)
    newest = feed.join(new_sink(feed)).provisional().windows()[-1][1]
    seen = feed.is_positive & (feed.label_time <= feed.now) & (feed.time >= feed.now - 180)
    assert 0.6 * seen.sum() < newest.overall().effective_counts()[1] <= seen.sum()
    assert sm.from_bytes(newest.overall().to_bytes()).figures() == newest.figures()


def test_a_slow_slice_does_not_look_miscalibrated():
    feed = generate(2, fault="slow slice", size=200_000)
    sink = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by=["channel", "odd"]), "6m")
    feed = feed._replace(key=[feed.key, np.arange(len(feed.key)) % 2])
    found = feed.join(sink.empty()).provisional().windows()[-1][1]
    truth = final_of(feed, sink, key=feed.key, time=feed.time).windows()[-1][1]
    slow = found.where(channel="mail")
    assert slow.maturity < found.where(channel="web").maturity / 2
    assert_near(slow, truth.where(channel="mail"))
    assert_near(found, truth)  # although that slice's share has doubled
    same = found.rollup("channel")["mail"]
    assert same.figures(METRICS) == pytest.approx(slow.figures(METRICS), rel=0.01)


def test_rules_judge_the_estimate():
    rules = ["calibration_ratio above 1.25", "roc_auc below 0.6"]
    for timeouts, failures in ((3, 0), (0.5, 1)):
        feed = generate(2, size=20_000, timeouts=timeouts)
        found = sm.check_rules(rules, feed.join(new_sink(feed)).provisional())
        assert ["too little is known" in alert.message for alert in found] == [True] * failures


def test_high_scores_that_are_labelled_sooner_do_not_flatter_the_model():
    feed = generate(3, fault="score", size=300_000)
    found = feed.join(sm.Windowed(sm.BinaryMetrics(), "6m")).provisional().windows()[-1][1]
    rows = feed.time >= feed.now - 360
    so_far = feed.is_positive & (feed.label_time <= feed.now)
    truth, naive = (roc_auc_score(y[rows], feed.score[rows]) for y in (feed.is_positive, so_far))
    low, high = found.interval("roc_auc", 0.99)
    assert low < truth < high
    assert abs(found.figures()["roc_auc"] - truth) < (naive - truth) / 2


def test_a_slower_label_feed_is_not_blamed_on_the_model():
    feed = generate(4, "chargebacks", "backlog", size=300_000)
    found = feed.join(sm.Sliced(sm.BinaryMetrics(), by="channel")).provisional()
    for part in (found, *found.slices().values()):
        assert math.isnan(part.figures()["calibration_ratio"])
    assert "earlier pace" in found.notes()[0]


def test_a_lagging_label_feed_is_measured_at_its_watermark():
    feed = generate(5, size=60_000)
    found = feed._replace(now=feed.now - 600).join(sm.BinaryMetrics()).provisional()
    assert_near(found, final_of(feed, sm.BinaryMetrics()))


def test_labels_that_are_stamped_by_the_day():
    feed = generate(6, size=300_000)
    feed = feed._replace(label_time=feed.label_time // 60 * 60, now=feed.now - 60)
    found = feed.join(sm.Windowed(sm.BinaryMetrics(), "3m")).provisional().windows()[-1][1]
    truth = final_of(feed, sm.Windowed(sm.BinaryMetrics(), "3m"), time=feed.time).windows()[-1][1]
    assert_near(found, truth, ["actual_rate"])


def test_before_the_first_timeout_only_what_is_known_is_given():
    feed = generate(7, size=20_000, timeouts=0.5)
    report = feed.join(new_sink(feed)).report(provisional=True)
    found, seen = report.to_dict(), feed.is_positive & (feed.label_time <= feed.now)
    assert found["maturity"] is found["calibration_ratio"] is found["slices"][0]["f1"] is None
    assert found["roc_auc"] == pytest.approx(roc_auc_score(seen, feed.score), abs=1e-3)
    assert found["intervals"]["actual_rate"] == pytest.approx([seen.mean(), 1])
    assert "too little is known" in found["notes"][0]
    assert "Thresholds" not in repr(report)


@pytest.mark.parametrize(
    "settings", [{"score_type": "logit"}, {"score_type": "rank"}, {"negative_sampling_rate": 0.2}]
)
def test_other_scores_with_weights(settings):
    feed = generate(8, fault="score", size=40_000)
    weights = np.random.default_rng(0).uniform(0.5, 3, len(feed.time))
    found = feed.join(sm.BinaryMetrics(**settings), sample_weight=weights).provisional()
    truth = final_of(feed, sm.BinaryMetrics(**settings), sample_weight=weights)
    assert found.overall().total_weight == pytest.approx(weights.sum())
    assert_near(found, truth, [name for name in METRICS if name in truth.figures()])


@pytest.mark.parametrize(("on_timeout", "count"), [("unknown", 2), ("negative", 0)])
def test_a_sink_that_is_not_binary(on_timeout, count):
    join = sm.LabelJoin(sm.ConfusionMatrix(), "1h", on_timeout)
    join.add_predictions(["a", "b", "c"], [1, 2, 2], time=0)
    join.add_labels(["a", "b"], [1, 1], time=60)
    report = join.report(provisional=True).to_dict()
    assert (report["provisional"], report["count"]) == (True, count)
    assert report["accuracy"] == (0.5 if count else None)


def test_empty_joins_and_sinks_with_no_provisional_form():
    empty = sm.LabelJoin(sm.Windowed(sm.Sliced(sm.BinaryMetrics())), "1h", "negative")
    assert empty.report(provisional=True).to_dict()["count"] == 0
    with pytest.raises(sm.StreamMetricsError, match="Provisional metrics need a sink"):
        sm.LabelJoin(sm.Decayed(sm.BinaryMetrics()), "1h", "negative").provisional()


def test_a_report_with_no_label_to_come_has_the_intervals_of_a_final_one():
    join = sm.LabelJoin(sm.BinaryMetrics(), "1m", "unknown")
    join.add_predictions(range(200), np.linspace(0.01, 0.99, 200), time=1.7e9)
    join.add_labels(range(200), np.arange(200) % 3 == 0, time=1.7e9 + 1)
    join.advance(1.7e9 + 3600)
    assert join.provisional().report().intervals == join.sink.intervals()
    assert join.sink.interval("roc_auc")[0] < join.sink.roc_auc()


def test_a_corrected_label_is_taken_back():
    scores, keys = np.array([0.1, 0.4, 0.35, 0.8]), np.array(list("abab"))

    def count(labels, rows):
        state = sm.Sliced(sm.BinaryMetrics())
        state.update_many(labels, scores[rows], key=keys[rows])
        return state

    every = [0, 1, 2, 3]
    pending = Pending(0, 1, count([0] * 4, every), count([1, 1, 1], [1, 2, 3]), count([1], [1]))
    truth = count([0, 0, 1, 1], every)
    assert count_so_far(pending, "negative").figures() == pytest.approx(truth.figures())
    found = Provisional(truth.empty(), [pending], DelaySample(10, "negative").as_of(NEVER))
    assert found.figures()["roc_auc"] == 0.75


@pytest.mark.parametrize("max_slices", [4, 12, 40])
def test_labels_meet_their_own_arrivals_though_each_state_overflows_by_itself(max_slices):
    rng = np.random.default_rng(0)
    scores, sites = rng.integers(1, 100, 3000) / 100, rng.zipf(1.3, 3000) % 60
    labels, devices = rng.random(3000) < scores / 3, rng.integers(3, size=3000)

    def count(labels, rows):
        state = sm.Sliced(sm.BinaryMetrics(), max_slices, by=["site", "device"])
        for some in np.array_split(rows, 10):
            state.update_many(labels[some], scores[some], key=(sites[some], devices[some]))
        return state

    def check(state, rows):
        assert (state.count, state.actual_rate()) == pytest.approx(
            (rows.sum(), labels[rows].mean())
        )
        assert state.log_loss() == pytest.approx(
            log_loss(labels[rows], scores[rows], labels=[0, 1])
        )

    pending = Pending(0, 1, count(0 * labels, np.arange(3000)), count(labels, labels.nonzero()[0]))
    found = sm.from_bytes(count_so_far(pending, "negative").to_bytes())
    check(found.overall(), scores > 0)
    for device, state in found.rollup("device").items():
        check(state, devices == device)
    by_site = found.rollup("site")
    for site in set(by_site) - by_site.incomplete - {sm.Sliced.OVERFLOW}:
        check(by_site[site], sites == site)
    *listed, (last, _) = found.items()
    assert listed and last is sm.Sliced.OVERFLOW
    for (site, device), state in listed:
        check(state, (sites == site) & (devices == device))


def test_the_sample_of_delays_is_bounded_and_fair():
    random, sample = np.random.default_rng(0), DelaySample(1000, "negative")
    for start in range(0, 10_000, 1000):
        times = np.sort(random.integers(start, start + 1000, 20_000))
        sample.add(times, times + random.integers(1, 1001, len(times)), np.zeros(len(times)))
    assert len(sample.dump()["delay"]) == MAX_DELAYS
    assert sample.as_of(10_000).share_by(250) == pytest.approx(0.25, abs=0.015)
    assert sample.as_of(10_000).doubt is None


def test_alerts_skip_what_cannot_be_estimated():
    feed = generate(2, size=100_000, timeouts=0.5)
    found = feed.join(new_sink(feed)).provisional()
    alerts = sm.Alerts(["calibration_ratio above 1.1", "roc_auc below 0.99"])
    for hour in range(4):
        alerts.observe(3600 * hour, found)
    assert {alert.figure for alert in alerts.active} == {"roc_auc"}


@pytest.mark.parametrize("slope", [-1, 0, 1])
def test_slow_labels_of_high_scores_show_before_any_wait_has_ended(slope):
    scores, luck = np.random.default_rng(0).random((2, 2000))
    sample, times = DelaySample(10**9, "negative"), np.zeros(2000, np.int64)
    sample.add(times, (1000 * luck * np.exp(slope * scores)).astype(np.int64), scores, None)
    assert sample.as_of(10**6).is_slower_for_high_scores == (slope > 0)
