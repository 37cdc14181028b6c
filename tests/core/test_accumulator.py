"""What a user's own class gets from `Accumulator`, and what a subclass keeps of a built-in one."""

import math
import pickle

import numpy as np
import pytest

import streammetrics as sm
from examples.regression import RegressionMetrics
from streammetrics.core.batch import Batch


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (math.nan, "is None, a missing value"),
        (None, "is None, a missing value"),
        (-math.inf, "is -inf, not finite"),
        (np.float32("inf"), "is inf, not finite"),
        (1e200, r"is 1e\+200, beyond the limit"),
        ("3", "is '3', not a number"),
        (10**400, "is 1000.*, not a number"),
    ],
)
def test_a_bad_number_is_refused_at_once_and_changes_nothing(value, message):
    m = RegressionMetrics()
    m.update(1, 3)
    with pytest.raises(sm.InputError, match=f"y_pred {message}"):
        m.update(1.0, value)
    with pytest.raises(sm.InputError, match=rf"y_pred\[1\] {message}"):
        m.update_many([1.0, 1.0], [2.0, value])
    assert (m.count, m.mae()) == (1, 2.0)


def test_missing_numbers_can_be_skipped():
    m = RegressionMetrics(missing="skip")
    for event in [(1.0, 3.0), (math.nan, 1.0), (1.0, None), (np.float32(1), np.int64(5), 3)]:
        m.update(*event)
    assert (m.count, m.skipped, m.mae()) == (2, 2, 3.5)


@pytest.mark.parametrize(
    ("event", "options", "error", "message"),
    [
        ((1.0,), {}, TypeError, "needs y_pred="),
        ((1.0, 2.0, 1.0, 4.0), {}, TypeError, "Too many values"),
        ((1.0, 2.0), {"y_true": 1.0}, TypeError, "Too many values"),
        ((1.0, 2.0), {"key": "a"}, TypeError, "takes no key="),
        ((1.0, 2.0, -1.0), {}, sm.InputError, "sample_weight is -1.0"),
        (([1.0], [2.0]), {}, sm.InputError, "not a number"),
    ],
)
def test_a_wrong_call_is_named(event, options, error, message):
    with pytest.raises(error, match=message):
        RegressionMetrics().update(*event, **options)


class Percentages(sm.Accumulator):
    inputs = (*RegressionMetrics.inputs, sm.Input("unit", "group", "key", True, optional=True))
    errors = sm.SubState()

    def __init__(self):
        super().__init__()
        self.errors, self.batches = sm.Means("relative", "named"), 0

    def add(self, batch):
        y_true, y_pred, *unit = batch.columns
        with np.errstate(divide="ignore"):
            relative = abs(y_pred / y_true - 1)
        self.errors.add(batch, relative=relative, named=np.full(batch.size, len(unit)))
        self.batches += 1

    @sm.figure("MAPE", "Errors", "lower")
    def mape(self):
        return self.errors["relative"]


def test_single_events_are_buffered_with_or_without_an_optional_input():
    m = Percentages()
    for options in [{"unit": "kg"}] * 100 + [{}] * 300:
        m.update(2.0, 3.0, **options)
    assert m.batches == 0
    with pytest.raises(sm.InputError, match="unit is None, a missing value"):
        m.update(2.0, 3.0, unit=None)
    assert (m.mape(), m.errors["named"], m.batches) == (0.5, 0.25, 2)


def test_a_division_by_zero_spoils_no_metric_and_is_reported():
    m = Percentages()
    m.update_many([0.0, 2.0], [1.0, 3.0])
    assert m.mape() == 0.5
    assert "'relative' leaves out 1 of 2 events" in m.report().notes[0]


def test_a_row_of_numbers_is_checked_whole():
    class Widths(sm.Accumulator):
        inputs, means = (sm.Input("ends", "score", "row"),), sm.SubState()

        def __init__(self):
            super().__init__(missing="skip")
            self.means = sm.Means("width")

        def add(self, batch):
            self.means.add(batch, width=np.ptp(batch.columns[0], axis=1))

    m = Widths()
    m.update([1, 4])
    m.update_many([[0, 1], [None, 2]])
    with pytest.raises(sm.InputError, match=r"ends\[1\] is inf"):
        m.update_many([[0, 1], [2, math.inf]])
    assert (m.means["width"], m.skipped) == (2.0, 1)


EVENTS = {
    RegressionMetrics: ((1.0, 0.5), {}),
    sm.BinaryMetrics: ((1, 0.5), {}),
    sm.ScoreHistogram: ((1, 0.5), {}),
    sm.BinaryDecisions: ((0, 0), {}),
    sm.LoggedDecisions: ((1, 0.5), {"y_pred": 1}),
    sm.Comparison: ((1, 0.5, 0.5), {}),
    sm.GroupedAUC: ((1, 0.5), {"group": 1}),
}


@pytest.mark.parametrize("kind", EVENTS)
def test_no_quick_path_bypasses_a_tightened_check(kind):
    class Closing(kind):
        is_open = True

        def check(self, *columns, **options):
            if not self.is_open:
                raise sm.StreamMetricsError("closed")
            return super().check(*columns, **options)

    m, (event, options) = Closing(), EVENTS[kind]
    m.update(*event, **options)
    m.is_open = False
    with pytest.raises(sm.StreamMetricsError, match="closed"):
        m.update(*event, **options)
    with pytest.raises(sm.StreamMetricsError, match="closed"):
        m.update_many(*map(np.atleast_1d, event), **{name: [x] for name, x in options.items()})
    assert m.count == 1 and not m.is_kernel_state


class WithMeanScore(sm.BinaryMetrics):
    squares = sm.SubState()

    def __init__(self, **settings):
        super().__init__(**settings)
        self.squares = sm.Means("score")

    def add(self, batch):
        super().add(batch)
        self.squares.add(batch, score=batch.columns[1] ** 2)


def test_a_built_in_class_takes_a_further_sub_state():
    m = WithMeanScore()
    m.update(1, 0.5)
    m.update_many(np.array([1]), np.array([1.0]))
    m.scale(0.5)
    both = sm.from_bytes((m + m).to_bytes(), [WithMeanScore])
    assert (both.count, both.total_weight, both.squares.total_weight) == (4, 2.0, 2.0)
    assert both.squares["score"] == 0.625 and not both.is_kernel_state


def test_only_a_subclass_that_leaves_the_state_alone_is_a_kernel_state():
    class Extended(sm.BinaryMetrics):
        @sm.figure("Youden's J", "Mine")
        def youden(self):
            return self.recall() - self.false_positive_rate()

    class Saving:
        def _dump(self):
            return super()._dump() | {"owner": "me"}

    assert Extended.is_kernel_state and not sm.ScoreHistogram.is_kernel_state
    assert not type("Mixed", (Saving, Extended), {}).is_kernel_state


class Undeclared(sm.Accumulator):
    """It declares no inputs and no sub-states, and does everything by hand."""

    settings, skipped = property(lambda self: {}), 0
    count = property(lambda self: self.events)

    def __init__(self):
        super().__init__()
        self.events, self.total = 0, 0.0

    def update(self, value):
        self.update_many([value])

    def check(self, value):
        return Batch((np.asarray(value, float),))

    def add(self, batch):
        values = batch.kept()[0].columns[0]
        self.events, self.total = self.events + len(values), self.total + float(values.sum())

    def scale(self, factor):
        self.total *= factor

    @sm.figure("Mean", "Mine")
    def mean(self):
        return self.total / self.events if self.events else math.nan

    def _merge(self, other):
        self.events, self.total = self.events + other.events, self.total + other.total

    def _dump(self):
        return {"events": self.events, "total": self.total}

    def _restore(self, fields):
        self.events, self.total = fields["events"], fields["total"]


def test_a_class_that_does_everything_by_hand_works():
    m = Undeclared()
    m.update(1.0)
    m.update_many([2.0, 6.0])
    for twin in (m + m, sm.from_bytes(m.to_bytes(), [Undeclared]), pickle.loads(pickle.dumps(m))):
        assert twin.report().to_dict()["mean"] == 3.0
    sliced = sm.Windowed(sm.Sliced(Undeclared()), "1h")
    sliced.update(1.0, key="a", time=10)
    sliced.update_many([2.0, 6.0], key=["a", "b"], time=[20, 30])
    total = sm.from_bytes(sliced.to_bytes(), [Undeclared]).total()
    assert (total["a"].mean(), total["b"].mean()) == (1.5, 6.0)


class Priced(sm.BinaryMetrics):
    def __init__(self, price=1.0, **settings):
        super().__init__(**settings)
        self.price = price

    @sm.figure("Cost", "Money", better="lower")
    def cost(self):
        return self.price * self.error_rate()


class PricedInSettings(Priced):
    @property
    def settings(self):
        return super().settings | {"price": self.price}


class Shifted(RegressionMetrics):
    def __init__(self, shift=0.0, missing="error"):
        super().__init__(missing=missing)
        self.shift = shift


@pytest.mark.parametrize(("kind", "name"), [(Priced, "price"), (Shifted, "shift")])
@pytest.mark.parametrize(
    "rebuild", [sm.Sliced, pickle.dumps, lambda m: m.report(), lambda m: m.to_bytes()]
)
def test_an_argument_that_the_settings_lack_is_not_reset_to_its_default(kind, name, rebuild):
    with pytest.raises(sm.StreamMetricsError, match=f"takes {name}=, but its `settings` lack"):
        rebuild(kind(5.0))


def test_a_subclass_keeps_an_argument_that_it_adds_to_its_settings():
    by_site = sm.Sliced(PricedInSettings(5.0, threshold=0.3))
    by_site.update_many([0, 1], [0.1, 0.2], key=["a", "a"])
    again = sm.from_bytes(by_site.to_bytes(), kinds=[PricedInSettings])
    assert again["a"].cost() == again.report().to_dict()["cost"] == 2.5
    with pytest.raises(sm.MergeError, match="price"):
        PricedInSettings(5.0).merge(PricedInSettings(2.0))
