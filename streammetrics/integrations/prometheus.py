"""States as Prometheus metrics, in your own process or the monitor's."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from ..core.errors import Setting, StreamMetricsError, import_extra
from ..streams.decayed import Decayed
from ..streams.join import LabelJoin
from ..streams.rolling import Rolling
from ..streams.slice_keys import key_name
from ..streams.sliced import Sliced
from ..streams.times import duration
from ..streams.windowed import Windowed

_core = import_extra("prometheus_client.core", "prometheus")

MAX_LISTED_SLICES = 50
MAX_LABEL_LENGTH = 200
SLICE_FIGURES = ("roc_auc", "log_loss", "calibration_ratio", "actual_rate", "accuracy", "f1")
_PREDICTION_FATES = {
    "matched": "matched",
    "timed_out": "timed_out",
    "unobservable": "unobservable",
    "duplicate_predictions": "duplicate",
    "stale_predictions": "stale",
}
_LABEL_FATES = ("accepted", "corrected", "duplicate", "late", "missed", "unmatched")


class Families:
    """One scrape's samples, gathered by metric. A value that is undefined gets no sample."""

    def __init__(self, namespace: str = "streammetrics") -> None:
        self._namespace = namespace
        self._families: dict[str, Any] = {}

    def collect(self) -> Iterator[Any]:
        return iter(self._families.values())

    def extend(self, families: Iterable[Any]) -> None:
        self._families |= {family.name: family for family in families}

    def gauge(self, name: str, text: str, value: float | None, **labels: str) -> None:
        self._add(_core.GaugeMetricFamily, name, text, value, labels)

    def counter(self, name: str, text: str, value: float | None, **labels: str) -> None:
        self._add(_core.CounterMetricFamily, name, text, value, labels)

    def _add(
        self, kind: Any, name: str, text: str, value: float | None, labels: dict[str, str]
    ) -> None:
        if value is None or math.isnan(value):
            return
        if name not in self._families:
            self._families[name] = kind(f"{self._namespace}_{name}", text, labels=list(labels))
        self._families[name].add_metric(list(labels.values()), float(value))

    def add_metrics(
        self, model: str, state: Any, last: Any = None, max_slices: int = MAX_LISTED_SLICES
    ) -> None:
        """A snapshot's metrics with their intervals, and a few for each of its largest slices."""
        whole = _unwrapped(state, last)
        self.gauge("measured_events", "Events that the metrics rest on.", whole.count, model=model)
        figures = whole.figures()
        for name, value in figures.items():
            self.gauge(name, f"{whole.FIGURES[name].title}.", value, model=model)
        for name, interval in whole.intervals().items():
            for end, value in (("low", interval[0]), ("high", interval[1])):
                text = f"The {end} end of a metric's 95% confidence interval."
                self.gauge(f"interval_{end}", text, value, model=model, figure=name)
        if not isinstance(state, Sliced):
            return
        keys = state.keys()
        text = "Slices that have no series, because larger ones fill the limit."
        self.gauge("omitted_slices", text, max(len(keys) - max_slices, 0), model=model)
        for label, key in _slice_labels(keys[:max_slices]).items():
            part = _unwrapped(state[key], last)
            text = "Events that a slice's metrics rest on."
            self.gauge("slice_measured_events", text, part.count, model=model, slice=label)
            for name, value in part.figures(filter(figures.__contains__, SLICE_FIGURES)).items():
                text = f"{whole.FIGURES[name].title} of a slice."
                self.gauge(f"slice_{name}", text, value, model=model, slice=label)

    def add_outcomes(self, model: str, counts: Mapping[str, int]) -> None:
        for outcome, count in counts.items():
            text = "Events, by what became of them."
            self.counter("events", text, count, model=model, outcome=outcome)

    def add_unwindowed(self, model: str, late: int, set_aside: int) -> None:
        text = "Counted events that came after their window had closed."
        self.counter("late_events", text, late, model=model)
        text = "Counted events that are stamped too far ahead of the feed to be in a window."
        self.gauge("set_aside_events", text, set_aside, model=model)

    def add_join(self, model: str, counts: Mapping[str, int], lag: float, stalled: bool) -> None:
        """`counts`, `lag` and `stalled` are a `LabelJoin`'s."""
        for name, outcome in _PREDICTION_FATES.items():
            text = "Predictions that are no longer pending, by what became of them."
            self.counter("join_predictions", text, counts[name], model=model, outcome=outcome)
        for outcome in _LABEL_FATES:
            text, count = "Labels, by what became of them.", counts[f"{outcome}_labels"]
            self.counter("join_labels", text, count, model=model, outcome=outcome)
        text = "Predictions that are waiting for a label."
        self.gauge("join_pending_predictions", text, counts["pending"], model=model)
        text = "How far the labels' event time is behind the predictions'."
        self.gauge("join_label_lag_seconds", text, lag, model=model)
        self.gauge(
            "join_stalled", "1 if the label feed seems to have stalled.", stalled, model=model
        )


class MetricsCollector:
    """A collector for `prometheus_client` that reads live states at each scrape.

    `states` is one state, or a state for each model's name. The metrics are those of the `last`
    stretch of a `Windowed`, of the current events of a `Rolling` or `Decayed`, and otherwise of all
    events. Only the `max_slices` largest slices get series. Other threads may go on updating.

    >>> import streammetrics as sm
    >>> from prometheus_client import CollectorRegistry
    >>> m = sm.BinaryMetrics()
    >>> registry = CollectorRegistry()
    >>> registry.register(MetricsCollector({"ctr": m}))
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> registry.get_sample_value("streammetrics_roc_auc", {"model": "ctr"})
    0.75
    """

    def __init__(
        self,
        states: Any,
        *,
        last: Any = "15m",
        max_slices: int = MAX_LISTED_SLICES,
        namespace: str = "streammetrics",
    ) -> None:
        duration(last, "last")
        if not isinstance(max_slices, int) or max_slices < 0:
            raise StreamMetricsError(
                Setting("max_slices") + f" is {max_slices!r}; it must be a whole number."
            )
        self._states = states if isinstance(states, Mapping) else {"default": states}
        for model, state in self._states.items():
            if not hasattr(state.sink if isinstance(state, LabelJoin) else state, "figures"):
                raise StreamMetricsError(f"{model!r} is a {type(state).__name__}, not a state.")
        self._last, self._max_slices, self._namespace = last, max_slices, namespace

    def collect(self) -> Iterator[Any]:
        families = Families(self._namespace)
        for name, state in list(self._states.items()):
            model = str(name)
            if isinstance(state, LabelJoin):
                families.add_join(model, state.counts, state.label_lag, state.stalled)
                state = state.sink
            if not isinstance(state, Rolling | Decayed):  # whose count is not one of all events
                families.add_outcomes(model, {"counted": state.count, "skipped": state.skipped})
            if isinstance(state, Windowed):
                families.add_unwindowed(model, state.late, state.set_aside)
            snapshot = _recent(state, self._last)
            families.add_metrics(model, snapshot, self._last, self._max_slices)
        return families.collect()


def _recent(state: Any, last: Any) -> Any:
    if isinstance(state, Windowed):
        return state.last(min(last, state.settings["retention"] or last, key=duration))
    return state.current() if isinstance(state, Rolling | Decayed) else state.copy()


def _unwrapped(state: Any, last: Any) -> Any:
    while isinstance(state, Sliced | Windowed | Rolling | Decayed):
        state = state.total() if isinstance(state, Sliced) else _recent(state, last)
    return state


def _slice_labels(keys: Iterable[Hashable]) -> dict[str, Hashable]:
    """A label for each key. Keys that read alike, as 1 and "1" do, must not share a series."""
    labelled: dict[str, Hashable] = {}
    for key in sorted(keys, key=repr):  # so that a label does not move as slices change in size
        name = key_name(key)[:MAX_LABEL_LENGTH].encode(errors="replace").decode()
        label, twins = name, 1
        while label in labelled:
            twins += 1
            label = f"{name} ({twins})"
        labelled[label] = key
    return labelled
