import numpy as np
import pytest
from sklearn import metrics

import streammetrics as sm

HOUR, DAY = 3600, 86_400


@pytest.mark.parametrize("span", [HOUR, 3 * DAY, 3650 * DAY])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_batching_and_sharding_gives_the_weights_of_the_definition(seed, span):
    rng = np.random.default_rng(seed)
    times = 1_400_000_000 + np.r_[rng.integers(0, span, 200), span + rng.integers(0, HOUR, 100)]
    scores, weights = rng.random(300), rng.exponential(size=300)
    labels = (rng.random(300) < scores).astype(int)
    shards = [sm.Decayed(sm.BinaryMetrics(), "1h") for _ in range(3)]
    for turn, rows in enumerate(np.array_split(rng.permutation(300), 9)):
        shard = shards[turn % 3]
        if turn % 2:
            shard.update_many(labels[rows], scores[rows], weights[rows], time=times[rows])
        else:
            for row in rows:
                shard.update(labels[row], scores[row], weights[row], time=times[row])
    merged = sum(sm.from_bytes(shard.to_bytes()) for shard in shards)
    faded, state = weights * 0.5 ** ((times.max() - times) / HOUR), merged.current()
    assert merged.count == merged.total().count == 300
    assert state.total_weight == pytest.approx(faded.sum(), rel=1e-12)
    for ours, theirs in (
        (state.roc_auc, metrics.roc_auc_score),
        (state.log_loss, metrics.log_loss),
    ):
        assert ours() == pytest.approx(theirs(labels, scores, sample_weight=faded), rel=1e-12)


def test_years_of_a_short_half_life_neither_overflow_nor_grow():
    decayed = sm.Decayed(sm.ConfusionMatrix(), "1s")
    for day in range(0, 3650, 10):
        decayed.update_many(["a", "a"], ["b", "a"], time=[day * DAY, day * DAY + 2])
    assert decayed.current().accuracy() == pytest.approx(0.8)
    assert len(decayed.to_bytes()) < 5000


def test_reading_later_fades_the_weight_but_not_the_figures():
    decayed = sm.Decayed(sm.BinaryMetrics(), "1h")
    decayed.update_many([0, 1], [0.2, 0.7], time=[HOUR, HOUR])
    later = decayed.current(at=3 * HOUR)
    assert (later.total_weight, later.brier_score()) == pytest.approx((0.5, 0.065))
    with pytest.raises(sm.StreamMetricsError, match="before the newest event"):
        decayed.current(at=0)


def test_wild_stamps_are_set_aside_and_a_feed_that_resumes_goes_on():
    decayed = sm.Decayed(sm.BinaryMetrics(), "10m")
    decayed.update_many([1] * 20, [0.9] * 20, time=range(20))
    decayed.update(0, 0.9, time=DAY)
    decayed.update(0, 0.9, time=365 * DAY)
    decayed.update(1, 0.9, time=30)
    assert (decayed.current().accuracy(), decayed.set_aside, decayed.count) == (1, 2, 23)
    assert "set aside: 2" in decayed.report().notes[-1]
    decayed.update_many([0] * 9, [0.9] * 9, time=[DAY + 1] * 9)
    assert (decayed.current().accuracy(), decayed.set_aside) == (0, 1)


def test_a_sparse_feed_is_believed():
    decayed = sm.Decayed(sm.BinaryMetrics(), "1m")
    for day in range(20):
        decayed.update(day % 2, 0.9, time=day * DAY)
        assert decayed.current().accuracy() == day % 2


def test_a_refused_event_changes_nothing():
    decayed = sm.Decayed(sm.BinaryMetrics())
    decayed.update(0, 0.5, time=0)
    before = decayed.to_bytes()
    with pytest.raises(sm.InputError, match="a third label"):
        decayed.update(-1, 0.5, time=99 * DAY)
    with pytest.raises(sm.InputError, match=r"time\[1\]"):
        decayed.update_many([0, 1], [0.5, 0.5], time=[0, None])
    with pytest.raises(sm.MergeError, match="half_life"):
        decayed.merge(sm.Decayed(sm.BinaryMetrics(), "2h"))
    assert decayed.to_bytes() == before


def test_wild_stamps_that_gather_over_time_do_not_wipe_out_a_busy_feed():
    decayed, clean = (sm.Decayed(sm.BinaryMetrics(), "1m") for _ in range(2))
    for step in range(12):
        for state in (decayed, clean):
            state.update_many([1] * 500, [0.5] * 500, time=500 * step + np.arange(500))
        decayed.update(0, 0.5, time=(step + 1) * DAY)
    decayed = sm.from_bytes(decayed.to_bytes())
    assert (decayed.set_aside, decayed.current().accuracy()) == (12, 1)
    assert decayed.current().total_weight == pytest.approx(clean.current().total_weight)


def test_an_event_with_no_time_is_skipped_if_the_template_skips():
    decayed = sm.Decayed(sm.BinaryMetrics(missing="skip"))
    decayed.update(0, 0.9, time=None)
    decayed.update_many([0, 1], [0.9, 0.9], time=[None, HOUR])
    assert (decayed.count, decayed.skipped, decayed.current().accuracy()) == (1, 2, 1)
