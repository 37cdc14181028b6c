"""Versions are compared on concurrent traffic."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.streams.versions import ConcurrentVersions, split_versions

HOUR = 3600


def events(rng, size, separation):
    labels = rng.random(size) < 0.3
    return labels, 1 / (1 + np.exp(-(rng.normal(size=size) + separation * (labels - 0.5))))


def rollout(seed, handicap=0.0):
    """The new version takes over while the traffic gets harder for both."""
    rng, parts = np.random.default_rng(seed), []
    for hour, share in enumerate((0.0, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0)):
        for name, own, lost in (("old", 1 - share, 0.0), ("new", share, handicap)):
            size = round(8000 * own)
            labels, scores = events(rng, size, 1.6 - 0.2 * hour - lost)
            parts.append((labels, scores, np.full(size, name), np.full(size, hour * HOUR + 1.7e9)))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def windowed(labels, scores, versions, times):
    template = sm.Sliced(sm.BinaryMetrics(), by=["site", "model"], version="model")
    state = sm.Windowed(template, "1h")
    state.update_many(labels, scores, key=(np.arange(len(labels)) % 3, versions), time=times)
    return state


def test_the_time_of_day_does_not_confound_equal_versions():
    state = windowed(*rollout(0))
    assert state.total().report().tables["versions"].rows[0]["outcome"] != "no verdict yet"
    report = state.report()
    [row] = report.tables["versions"].rows
    assert (row["name"], row["against"], row["outcome"]) == ("new", "old", "no verdict yet")
    assert [note for note in report.notes if "version" in note.lower()] == [row["verdict"]]


@pytest.mark.parametrize(("handicap", "outcome"), [(0.3, "worse"), (-0.3, "better")])
def test_the_values_are_those_of_events_weighted_to_one_mix_of_hours(handicap, outcome):
    labels, scores, versions, times = rollout(1, handicap)
    state = sm.from_bytes(windowed(labels, scores, versions, times).to_bytes())
    [row] = state.report().to_dict()["versions"]
    is_new = versions == "new"
    share = np.array([is_new[times == time].mean() for time in np.unique(times)])
    share[[1, 5]] = np.nan  # the new version starts, and the old one stops
    share = share[np.unique(times, return_inverse=True)[1]]
    for field, weights in (("value", is_new * (1 - share)), ("against_value", ~is_new * share)):
        expected = roc_auc_score(labels, scores, sample_weight=np.nan_to_num(weights))
        assert row[field] == pytest.approx(expected, abs=2e-4)
    assert row["outcome"] == outcome


@pytest.mark.parametrize("template", [sm.BinaryMetrics(), sm.Decayed(sm.BinaryMetrics(), "1d")])
def test_a_canary_is_not_blamed_for_being_sent_harder_traffic(template):
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=30_000)
    labels, scores = events(rng, len(site), np.array([2.0, 0.5, 0.1])[site])
    is_new = rng.random(len(site)) < np.array([0.05, 0.4, 1.0])[site]
    state = sm.Sliced(template, by=["site", "model"], version="model")
    state.update_many(
        labels,
        scores,
        key=(site, is_new),
        **{"time": 1.7e9} if template.leaf() is not template else {},
    )
    [row] = state.report().tables["versions"].rows
    share = (np.bincount(site, is_new) / np.bincount(site))[site]
    for field, weights in (("value", is_new * (1 - share)), ("against_value", ~is_new * share)):
        expected = roc_auc_score(labels, scores, sample_weight=weights)
        assert row[field] == pytest.approx(expected, abs=2e-4)
    assert row["outcome"] == "no verdict yet"
    assert row["count"] == np.sum(is_new & (site < 2))


def test_the_verdict_is_safe_to_watch():
    wrong = 0
    for seed in range(30):
        rng, versions, signs = np.random.default_rng(seed), ConcurrentVersions(), set()
        for _ in range(25):
            window = sm.Sliced(sm.BinaryMetrics(), by="model")
            window.update_many(*events(rng, 1000, 1.0), key=np.arange(1000) % 5 == 0)
            [pair] = versions.add_window(split_versions(window, "model"))
            signs.add(versions.standing(pair, "roc_auc", 0.95).sign)
        wrong += signs != {0}
    assert wrong <= 2  # a plain interval at each look is wrong in about a quarter of such runs


@pytest.mark.parametrize("switch", [0.5, 2.0, 2.5, 3.5])
def test_versions_that_never_ran_together_are_not_compared(switch):
    hours = np.linspace(0, 4, 20_000, endpoint=False)
    labels, scores = events(np.random.default_rng(2), len(hours), np.where(hours < switch, 2, 0))
    is_new = hours >= switch
    is_new[[0, -1]] = (True, False) if switch % 1 else (False, True)  # stray events
    report = windowed(labels, scores, is_new, (472_000 + hours) * HOUR).report()
    assert all("too few events" in row["verdict"] for row in report.tables["versions"].rows)
    start = "Not compared" if switch % 1 else "No two versions share"
    assert any(note.startswith(start) for note in report.notes)


def test_a_version_that_starts_in_the_last_window_is_named_and_fails_a_gate():
    rng, hours = np.random.default_rng(4), np.linspace(0, 3, 18_000, endpoint=False)
    versions = np.where(hours > 2.1, rng.integers(3, size=18_000), rng.integers(2, size=18_000))
    labels, scores = events(rng, len(hours), np.where(versions == 2, 0.2, 1.5))
    state = windowed(labels, scores, versions, (472_000 + hours) * HOUR)
    assert any(x.startswith("Not compared: versions '2'") for x in state.report().notes)
    failures = sm.check_rules("roc_auc worsens between versions", state)
    assert {alert.key for alert in failures} == {"model=2"}


def test_a_stray_version_in_the_overflow_leaves_the_others_stratified():
    rng = np.random.default_rng(5)
    site = rng.integers(2, size=20_000)
    is_new = rng.random(len(site)) < np.array([0.1, 0.9])[site]
    state = sm.Sliced(sm.BinaryMetrics(), 4, by=["site", "model"], version="model")
    state.update_many(*events(rng, len(site), np.array([2.0, 0.5])[site]), key=(site, is_new))
    state.update_many(*events(rng, 12, 1.0), key=(0, "dev"))
    assert {row["outcome"] for row in state.report().tables["versions"].rows} == {"no verdict yet"}


def test_a_canary_that_has_no_slices_of_its_own_is_compared():
    rng = np.random.default_rng(3)
    is_new = rng.random(20_000) < 0.1
    labels, scores = events(rng, len(is_new), np.where(is_new, 0.8, 1.5))
    state = sm.Sliced(sm.BinaryMetrics(), 50, by=["user", "model"], version="model")
    state.update_many(labels, scores, key=(rng.integers(1000, size=len(is_new)), is_new))
    [row] = state.report().tables["versions"].rows
    assert (row["name"], row["count"], row["outcome"]) == ("True", is_new.sum(), "worse")
    assert row["value"] == pytest.approx(roc_auc_score(labels[is_new], scores[is_new]), abs=2e-4)


def test_the_version_must_be_a_slice_field():
    with pytest.raises(sm.StreamMetricsError, match="one of by"):
        sm.Sliced(sm.BinaryMetrics(), by="site", version="model")
