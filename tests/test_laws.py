"""The laws that every accumulator keeps. To put a new one under them, add it to SUBJECTS."""

import copy
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streammetrics as sm
from examples.regression import RegressionMetrics
from streammetrics.core.figures import figure
from tests.same import assert_same


class Subject(NamedTuple):
    """`events(rng, n)` gives the keyword arguments of `update_many`, as arrays of n rows."""

    new: Callable
    events: Callable


def scored(rng, n):
    scores = rng.beta(0.5, 2, n).round(rng.choice([1, 3, 17]))
    return {"y_true": (rng.random(n) < scores).astype(int), "y_score": scores}


def logits(rng, n):
    scores = rng.normal(0, 3, n)
    return {"y_true": np.where(rng.logistic(size=n) < scores, "spam", "ham"), "y_score": scores}


def gappy(rng, n):
    events = scored(rng, n)
    events["y_score"][rng.random(n) < 0.1] = np.nan
    return events


def decided(rng, n):
    actual, predicted = rng.choice(["b", "d", "a", "c"], (2, n), p=[0.6, 0.3, 0.08, 0.02])
    return {"y_true": actual, "y_pred": predicted}


def class_scores(rng, n):
    """Dicts that leave out the classes with no votes, so classes come late and scores tie."""
    votes = rng.multinomial(rng.choice([3, 1000]), [0.6, 0.3, 0.098, 0.002], n).tolist()
    rows = [{c: v / sum(row) for c, v in zip("bdac", row, strict=True) if v} for row in votes]
    return {"y_true": decided(rng, n)["y_true"], "y_score": np.array(rows)}


def tagged(rng, n):
    scores = rng.random((n, 3))
    return {"y_true": rng.random((n, 3)) < scores, "y_score": scores}


def two_models(rng, n):
    events = gappy(rng, n)
    score_a, score_b = events.pop("y_score"), rng.beta(0.5, 2, n).round(rng.choice([1, 17]))
    return events | {"score_a": score_a, "score_b": score_b}


def logged(rng, n):
    return gappy(rng, n) | {"y_pred": rng.integers(0, 2, n)}


def two_decisions(rng, n):
    return {"y_true": rng.integers(0, 2, n), "y_pred": rng.integers(0, 2, n)}


def grouped(rng, n):
    return gappy(rng, n) | {"group": rng.integers(0, 9, n)}


def keyed(rng, n):
    return gappy(rng, n) | {"key": rng.choice(np.array(["a", "b", None]), n)}


def keyed_and_timed(rng, n):
    return keyed(rng, n) | {"time": rng.integers(0, 7200, n)}


def predicted(rng, n):
    return {"y_true": rng.normal(50, 10, n), "y_pred": 100 * gappy(rng, n)["y_score"]}


class TwoThresholds(sm.Accumulator):
    """A user's class of two built-in sub-states, with no merge or save code of its own."""

    inputs = sm.BinaryMetrics.inputs
    review, block = sm.SubState(), sm.SubState()

    def __init__(self, max_bins=16, *, missing="skip"):
        super().__init__(max_bins=max_bins, missing=missing)
        self.review = sm.BinaryMetrics(0.2, max_bins=max_bins, missing=missing)
        self.block = sm.BinaryMetrics(0.6, max_bins=max_bins, missing=missing)
        self._row_of = self.review.as_row  # reading a sub-state in `as_row` would flush

    def as_row(self, y_true, y_score, sample_weight=1.0):
        return self._row_of(y_true, y_score, sample_weight)

    def check(self, y_true, y_score, sample_weight=None):
        return self.review.check(y_true, y_score, sample_weight)

    def add(self, batch):
        self.review.add(batch)
        self.block.add(batch)

    @figure("Recall of reviews alone", "Mine")
    def review_recall(self):
        return self.review.recall() - self.block.recall()

    @figure("ROC AUC", "Mine")
    def roc_auc(self):
        return self.block.roc_auc()


def from_bytes(data):
    return sm.from_bytes(data, [RegressionMetrics, TwoThresholds])


def coarse_slices():
    return sm.Sliced(sm.BinaryMetrics(max_bins=16, missing="skip"))


SUBJECTS = {
    "confusion": Subject(sm.ConfusionMatrix, decided),
    "multiclass": Subject(lambda: sm.MulticlassMetrics(None, 16, one_vs_one=True), class_scores),
    "multilabel": Subject(lambda: sm.MultilabelMetrics(["a", "b", "c"], max_bins=16), tagged),
    "binary": Subject(sm.BinaryMetrics, scored),
    "binary, coarse": Subject(lambda: sm.BinaryMetrics(max_bins=16), scored),
    "binary, logits": Subject(lambda: sm.BinaryMetrics(None, "spam", "logit", 32), logits),
    "binary, skipping": Subject(lambda: sm.BinaryMetrics(missing="skip"), gappy),
    "comparison": Subject(lambda: sm.Comparison(max_bins=32, missing="skip"), two_models),
    "grouped": Subject(lambda: sm.GroupedAUC(missing="skip"), grouped),
    "histogram": Subject(lambda: sm.ScoreHistogram(max_bins=16), scored),
    "logged, no scores": Subject(sm.BinaryDecisions, two_decisions),
    "logged": Subject(lambda: sm.LoggedDecisions(max_bins=16, missing="skip"), logged),
    "regression": Subject(lambda: RegressionMetrics(missing="skip"), predicted),
    "two sub-states": Subject(TwoThresholds, gappy),
    "sliced": Subject(coarse_slices, keyed),
    "windowed": Subject(lambda: sm.Windowed(coarse_slices(), "2h", "1h"), keyed_and_timed),
}

pytestmark = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
ROUNDS = 3
few = settings(max_examples=8)
seeds = st.integers(0, 2**32)


class Stream:
    def __init__(self, subject, seed, weighted=False):
        self.new, self.rng = subject.new, np.random.default_rng(seed)
        self.size = int(self.rng.choice([1, 7, 60, 300]))
        self.events = subject.events(self.rng, self.size)
        if weighted:
            weights = self.rng.exponential(size=self.size)
            self.events["sample_weight"] = weights * (self.rng.random(self.size) > 0.1)

    def feed(self, state, rows=slice(None)):
        state.update_many(**{name: column[rows] for name, column in self.events.items()})
        return state

    def whole(self):
        return self.feed(self.new())

    def parts(self, count):
        """Shuffled rows in parts, some of which may be empty."""
        cuts = np.sort(self.rng.integers(0, self.size + 1, count - 1))
        return np.split(self.rng.permutation(self.size), cuts)

    def shards(self, count):
        return [self.feed(self.new(), rows) for rows in self.parts(count)]


@few
@given(seed=seeds, weighted=st.booleans())
def test_any_batching_gives_the_same_answer(subject, seed, weighted):
    stream = Stream(subject, seed, weighted)
    batched = reduce(stream.feed, stream.parts(5), stream.new())
    assert_same(batched, stream.whole(), exact=not weighted)


@few
@given(seed=seeds, weighted=st.booleans())
def test_single_events_equal_a_batch(subject, seed, weighted):
    stream = Stream(subject, seed, weighted)
    single = stream.new()
    columns = {name: column.tolist() for name, column in stream.events.items()}
    for row in stream.rng.permutation(stream.size):
        single.update(**{name: column[row] for name, column in columns.items()})
        if row % 50 == 1:
            single.figures()  # reading on the way must change nothing
    assert_same(single, stream.whole(), exact=not weighted)


@few
@given(seed=seeds, weighted=st.booleans())
def test_shards_merge_in_any_order_and_grouping(subject, seed, weighted):
    stream = Stream(subject, seed, weighted)
    a, b, c = stream.shards(3)
    for merged in ((a + b) + c, c + (b + a), sum([b, stream.new(), c, a])):
        assert_same(merged, stream.whole(), exact=not weighted)


@few
@given(seed=seeds)
def test_only_merge_changes_its_left_side_and_nothing_is_shared(subject, seed):
    stream = Stream(subject, seed)
    a, b = stream.shards(2)
    before = a.to_bytes(), b.to_bytes()
    for derived in (a + b, sum([a]), a.copy(), copy.deepcopy(a), stream.new().merge(b)):
        stream.feed(derived)
    assert (a.to_bytes(), b.to_bytes()) == before
    assert a.merge(b) is a
    assert_same(a, stream.whole())
    assert b.to_bytes() == before[1]


@few
@given(seed=seeds)
def test_merging_with_itself_doubles(subject, seed):
    stream = Stream(subject, seed)
    state = stream.whole()
    assert_same(state.merge(state), stream.feed(stream.whole()))


@few
@given(seed=seeds, weighted=st.booleans())
def test_a_saved_state_goes_on_like_the_original(subject, seed, weighted):
    stream = Stream(subject, seed, weighted)
    early, late = stream.parts(2)
    state = stream.feed(stream.new(), early)
    for restored in (from_bytes(state.to_bytes()), pickle.loads(pickle.dumps(state))):
        assert_same(restored, state)
        assert_same(stream.feed(restored, late), stream.whole(), exact=not weighted)


@pytest.mark.parametrize("weighted", [False, True])
def test_threads_lose_nothing_and_never_wait_on_each_other(subject, weighted):
    stream = Stream(subject, seed=4, weighted=weighted)
    columns = {name: column.tolist() for name, column in stream.events.items()}
    state, other, shard, faults = subject.new(), stream.whole(), stream.whole(), []
    assert stream.size == 60

    def singly():
        for row in range(stream.size):
            state.update(**{name: column[row] for name, column in columns.items()})

    def read():
        for snapshot in (state.copy(), from_bytes(state.to_bytes()), state + subject.new()):
            assert snapshot.count <= state.count
        state.figures()

    def repeat(work):
        try:
            for _ in range(ROUNDS):
                work()
        except Exception as error:
            faults.append(error)

    writers = singly, singly, lambda: stream.feed(state), lambda: state.merge(shard)
    left, right = subject.new(), subject.new()  # empty, or merging both ways would explode them
    crossed = [partial(left.merge, right), partial(right.merge, left), partial(other.merge, state)]
    crossed += [lambda: other + state, lambda: state + other]
    threads = [
        threading.Thread(target=repeat, args=[work], daemon=True)
        for work in (*writers, *crossed, read)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(120)
    finally:
        sys.setswitchinterval(interval)
    assert not faults and not any(thread.is_alive() for thread in threads)
    assert_same(state, sum([shard] * len(writers) * ROUNDS), exact=not weighted)


def test_a_refused_batch_changes_nothing(subject):
    stream = Stream(subject, seed=3, weighted=True)
    state = stream.whole()
    before = state.to_bytes()
    stream.events["sample_weight"][-1] = -1.0
    with pytest.raises(sm.InputError, match=rf"sample_weight\[{stream.size - 1}\] is -1"):
        stream.feed(state)
    assert state.to_bytes() == before


def test_a_new_figure_is_one_marked_method(subject):
    state = Stream(subject, seed=4).whole()
    if "template" in state.settings:
        pytest.skip("a wrapper shows its template's figures")

    class Extended(type(state)):
        @figure("Twice the events", "Mine")
        def twice(self):
            return 2.0 * self.count

    extended = Stream(subject, seed=4).feed(Extended(**state.settings))
    assert extended.figures() == pytest.approx(
        state.figures() | {"twice": 2 * state.count}, nan_ok=True
    )
    report = sm.from_bytes(extended.to_bytes(), [Extended]).report()
    assert report.to_dict()["twice"] == 2 * state.count and "Twice the events" in str(report)


def test_rows_equal_the_events_that_they_stand_for(subject):
    """Wrappers buffer whatever `as_row` gives, and check it only later."""
    stream = Stream(subject, seed=4, weighted=True)
    state, expected = stream.whole(), stream.whole()
    names = [*(each.name for each in state.inputs), "sample_weight"]
    columns = {name: column.tolist() for name, column in stream.events.items()}
    if "template" in state.settings:
        pytest.skip("a wrapper buffers its template's rows")
    events = [{name: column[row] for name, column in columns.items()} for row in range(stream.size)]
    rows = [state.as_row(**event) for event in events]
    assert None not in rows
    assert_same(state, expected)
    for event, row in zip(events, rows, strict=True):
        state.update(**{n: value for n, value in zip(names, row, strict=True) if value is not None})
        expected.update(**event)
    assert_same(state, expected)


def test_an_empty_subclass_keeps_the_behaviour_and_the_quick_paths(subject):
    state = Stream(subject, seed=4).whole()
    kind = type(state)
    subclass = type(kind.__name__, (kind,), {})
    assert Stream(subject, seed=4).feed(subclass(**state.settings)).to_bytes() == state.to_bytes()
    for name in ("update", "update_many", "as_row", "is_kernel_state"):
        assert getattr(subclass, name) is getattr(kind, name)


def test_an_empty_state_reports_and_names_every_figure(subject):
    state = subject.new()
    report = state.report().to_dict()
    assert report["count"] == 0
    assert all(name in report for name in state.FIGURES)
    assert str(state.report())
