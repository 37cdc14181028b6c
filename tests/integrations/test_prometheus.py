import subprocess

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from sklearn import metrics

import streammetrics as sm
from streammetrics.core.errors import StreamMetricsError
from streammetrics.integrations.prometheus import MetricsCollector
from streammetrics.io.generated import click_feed
from tests.model_kinds import RegressionMetrics
from tests.programs import find_program

Y, P = click_feed(3600, 0, rate=0.3)
KEYS = np.arange(3600) % 3
TIMES = 1_700_000_040 + np.arange(3600)


def scrape(states, **options):
    """Each sample by its name and its labels' values, once promtool has accepted them."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(MetricsCollector(states, **options))
    text = generate_latest(registry)
    check = [find_program("promtool"), "check", "metrics"]
    result = subprocess.run(check, input=text, capture_output=True)
    assert result.returncode == 0, result.stderr
    samples = [
        s for family in text_string_to_metric_families(text.decode()) for s in family.samples
    ]
    found = {(s.name.removeprefix("streammetrics_"), *s.labels.values()): s.value for s in samples}
    assert len(found) == len(samples)
    return found


@pytest.mark.parametrize("windows_outside", [True, False])
def test_figures_are_those_of_the_last_stretch(windows_outside):
    if windows_outside:
        state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), size="1m")
    else:
        state = sm.Sliced(sm.Windowed(sm.BinaryMetrics(), size="1m"))
    state.update_many(Y, P, key=KEYS, time=TIMES)
    found = scrape({"ctr": state}, last="10m")
    y, p, ones = Y[-600:], P[-600:], KEYS[-600:] == 1
    assert found["events_total", "ctr", "counted"] == 3600
    assert found["measured_events", "ctr"] == 600
    assert found["roc_auc", "ctr"] == pytest.approx(metrics.roc_auc_score(y, p))
    assert found["slice_log_loss", "ctr", "1"] == pytest.approx(metrics.log_loss(y[ones], p[ones]))
    low, high = (found[f"interval_{end}", "roc_auc", "ctr"] for end in ("low", "high"))
    assert low < found["roc_auc", "ctr"] < high


def test_series_are_bounded_and_the_largest_slices_keep_theirs():
    state = sm.Sliced(sm.BinaryMetrics())
    state.update_many(Y, P, key=np.where(np.arange(3600) < 3000, np.arange(3600), -7))
    found = scrape(state, max_slices=5)
    assert len({key[2] for key in found if key[0].startswith("slice_")}) == 5
    assert found["slice_measured_events", "default", "-7"] == 600
    assert found["omitted_slices", "default"] == 2996


def test_slice_names_stay_text_and_apart():
    keys = ['a"} 1\nup{b="\\', 1, "1", "", None, "(missing)", "x" * 999, "x" * 998, "日本"]
    state = sm.Sliced(sm.BinaryMetrics())
    for key in keys:
        state.update(1, 0.5, key=key)
    labels = {key[2] for key in scrape(state) if key[0] == "slice_measured_events"}
    assert len(labels) == len(keys)
    assert {keys[0], "日本", "1", "1 (2)"} <= labels
    assert max(map(len, labels)) < 210


def test_every_kind_of_state_shares_one_scrape():
    rolling, classes = sm.Rolling(sm.BinaryMetrics(), size=100), sm.ConfusionMatrix()
    decayed = sm.Decayed(sm.BinaryMetrics(), half_life="1h")
    ranks = sm.Sliced(sm.BinaryMetrics(score_type="rank"))
    rolling.update_many(Y, P)
    decayed.update_many(Y, P, time=TIMES)
    ranks.update_many(Y, P, key=KEYS)
    classes.update_many(["a", "b", "c", "a"], ["a", "b", "c", "c"])
    join = sm.LabelJoin(sm.BinaryMetrics(), timeout="1h", on_timeout="unknown")
    join.add_prediction("a", 0.2, time=0)
    empty = sm.Windowed(sm.BinaryMetrics(), size="1m", retention="5m")
    found = scrape({"r": rolling, "c": classes, "d": decayed, "k": ranks, "j": join, "e": empty})
    assert found["roc_auc", "r"] == pytest.approx(metrics.roc_auc_score(Y[-100:], P[-100:]))
    assert found["log_loss", "d"] == decayed.current().log_loss()
    assert found["accuracy", "c"] == 0.75
    assert found["join_pending_predictions", "j"] == 1
    assert found["measured_events", "e"] == 0
    assert ("roc_auc", "e") not in found
    assert ("log_loss", "k") not in found


def test_a_class_of_your_own_has_its_metrics_for_each_slice():
    state = sm.Windowed(sm.Sliced(RegressionMetrics()), size="1m")
    state.update_many(Y, P, key=KEYS, time=TIMES)
    found, ones = scrape({"m": state}, last="10m"), KEYS[-600:] == 1
    y, p = Y[-600:], P[-600:]
    assert found["rmse", "m"] == pytest.approx(metrics.root_mean_squared_error(y, p))
    assert found["slice_mae", "m", "1"] == pytest.approx(
        metrics.mean_absolute_error(y[ones], p[ones])
    )
    assert found["interval_low", "mae", "m"] < found["mae", "m"]


def test_slices_are_found_inside_other_wrappers():
    state = sm.Windowed(sm.Rolling(sm.Sliced(sm.BinaryMetrics()), size=30), size="1d")
    state.update_many(Y, P, key=KEYS, time=TIMES[0])
    assert scrape(state)["slice_measured_events", "default", "1"] == 10


def test_what_is_not_a_state_is_refused_at_once():
    with pytest.raises(StreamMetricsError, match="'ctr' is a float"):
        MetricsCollector({"ctr": 0.5})


def test_each_field_alone_has_bounded_series_that_the_overflow_does_not_spoil():
    state, users = sm.Sliced(sm.BinaryMetrics(), 20, by=["site", "user"]), np.arange(3600) % 50
    for rows in (users < 25, users >= 25, users == 49):
        state.update_many(Y[rows], P[rows], key=(KEYS[rows], users[rows]))
    found = scrape(state, max_slices=5)
    counts = {key[1::2]: n for key, n in found.items() if key[0] == "field_measured_events"}
    assert [counts["site", site] for site in "012"] == [1224] * 3 and len(counts) == 3 + 5
    rows = np.r_[np.flatnonzero(KEYS == 1), np.flatnonzero((KEYS == 1) & (users == 49))]
    expected = metrics.log_loss(Y[rows], P[rows])
    assert found["field_log_loss", "site", "default", "1"] == pytest.approx(expected)
    assert found["omitted_field_values", "user", "default"] == 16
    assert not any(key[0] == "field_incomplete" for key in found)  # those five lost nothing
    assert sorted(n for (field, _), n in counts.items() if field == "user") == [72] * 4 + [144]
    found = scrape(state, max_slices=20)
    marked = {key[1::2] for key in found if key[0] == "field_incomplete"}
    short = {key[1::2] for key, n in found.items() if key[0] == "field_measured_events" and n < 72}
    assert short and short <= marked and {field for field, _ in marked} == {"user"}
