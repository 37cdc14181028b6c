"""States as Prometheus metrics, in your own process or the monitor's."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..accumulators.difference import overall_snapshot
from ..alerts.metrics import read_label_free
from ..core.errors import Setting, StreamMetricsError, import_extra
from ..streams.slice_keys import field_rollups, key_name
from ..streams.times import duration

_core = import_extra("prometheus_client.core", "prometheus")

MAX_LISTED_SLICES = 50
MAX_LABEL_LENGTH = 200
MAX_SLICE_METRICS = 6  # the first of the state's breakdown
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

    def gauge(self, name: str, text: str, value: float | None, /, **labels: str) -> None:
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
        self,
        model: str,
        state: Any,
        max_slices: int = MAX_LISTED_SLICES,
        hidden: Sequence[str] = (),
    ) -> None:
        """The metrics of a `recent` snapshot, and a few for each of its largest slices."""
        whole = state.overall()
        self.gauge("measured_events", "Events that the metrics rest on.", whole.count, model=model)
        metrics = {name: value for name, value in whole.figures().items() if name not in hidden}
        for name, value in metrics.items():
            self.gauge(name, f"{whole.FIGURES[name].title}.", value, model=model)
        for name, interval in whole.intervals().items():
            if name in hidden:
                continue
            for end, value in (("low", interval[0]), ("high", interval[1])):
                text = f"The {end} end of a metric's 95% confidence interval."
                self.gauge(f"interval_{end}", text, value, model=model, figure=name)
        if all(each.role != "by" for each in state.inputs):
            return
        shown = (whole.breakdown or whole.headline or [*metrics])[:MAX_SLICE_METRICS]
        names = [name for name in shown if name in metrics]
        self._add_slices(state, names, max_slices, model=model)
        for field, alone in field_rollups(state).items():
            self._add_slices(alone, names, max_slices, model=model, field=field)

    def _add_slices(self, state: Any, names: list[str], limit: int, **labels: str) -> None:
        """Series for the largest slices. With a `field` label, they are that field's values."""
        is_field = "field" in labels
        prefix, key_label = ("field", "value") if is_field else ("slice", "slice")
        omitted = "omitted_field_values" if is_field else "omitted_slices"
        what = "one value of a slice field" if is_field else "a slice"
        keys, incomplete = state.keys(), state.incomplete  # of thousands, only a few are unpacked
        text = "Slices that have no series, because larger ones fill the limit."
        self.gauge(omitted, text, max(len(keys) - limit, 0), **labels)
        for label, key in _slice_labels(keys[:limit]).items():
            part, own = state[key].overall(), labels | {key_label: label}
            text = f"Events that the metrics of {what} rest on."
            self.gauge(f"{prefix}_measured_events", text, part.count, **own)
            if key in incomplete:
                self.gauge(f"{prefix}_incomplete", f"1 if {what} may lack events.", 1, **own)
            for name, value in part.figures(names).items():
                self.gauge(
                    f"{prefix}_{name}", f"{part.FIGURES[name].title} of {what}.", value, **own
                )

    def add_arrivals(self, model: str, state: Any, max_slices: int = MAX_LISTED_SLICES) -> None:
        """What needs no labels, of a join's recent predictions and of their largest slices."""
        parts: list[tuple[str, Any, dict[str, str]]] = [("arrival", state, {})]
        if any(each.role == "by" for each in state.inputs):
            for label, key in _slice_labels(state.keys()[:max_slices]).items():
                parts.append(("slice_arrival", state[key], {"slice": label}))
        for prefix, part, labels in parts:
            for name, value in read_label_free(part.overall()).items():
                text = f"The {name} of recent predictions, counted as they arrived."
                name = {"count": "events", "skipped": "skipped_events"}.get(name, name)
                self.gauge(f"{prefix}_{name}", text, value, model=model, **labels)

    def add_provisional(self, model: str, found: Any, hidden: Sequence[str] = ()) -> None:
        """The estimates of a `Provisional`."""
        text = "The share of their labels that the provisional metrics' events should have had."
        self.gauge("provisional_maturity", text, found.maturity, model=model)
        for name, value in found.figures().items():
            text = f"{found.leaf().FIGURES[name].title}, estimated before all labels have come."
            self.gauge(f"provisional_{name}", text, None if name in hidden else value, model=model)

    def add_event_counts(self, model: str, counts: Mapping[str, Any]) -> None:
        """`counts` is a state's `event_counts`, or a monitor's health of one model."""
        for outcome in ("counted", "skipped", "rejected"):
            text = "Events, by what became of them."
            self.counter("events", text, counts.get(outcome), model=model, outcome=outcome)
        text = "Counted events that came after their window had closed."
        self.counter("late_events", text, counts.get("late"), model=model)
        text = "Counted events that are stamped too far ahead of the feed to be in a window."
        self.gauge("set_aside_events", text, counts.get("set_aside"), model=model)
        if join := counts.get("join"):
            self._add_join(model, join)

    def _add_join(self, model: str, counts: Mapping[str, Any]) -> None:
        for name, outcome in _PREDICTION_FATES.items():
            text = "Predictions that are no longer pending, by what became of them."
            self.counter("join_predictions", text, counts[name], model=model, outcome=outcome)
        for outcome in _LABEL_FATES:
            text, count = "Labels, by what became of them.", counts[f"{outcome}_labels"]
            self.counter("join_labels", text, count, model=model, outcome=outcome)
        text = "Predictions that are waiting for a label."
        self.gauge("join_pending_predictions", text, counts["pending"], model=model)
        text = "How far the labels' event time is behind the predictions'."
        self.gauge("join_label_lag_seconds", text, counts["label_lag_seconds"], model=model)
        self.gauge(
            "join_stalled",
            "1 if the label feed seems to have stalled.",
            counts["stalled"],
            model=model,
        )


class MetricsCollector:
    """A collector for `prometheus_client` that reads live states at each scrape.

    `states` is one state, or a state for each model's name. The metrics are those of the `last`
    stretch of a `Windowed`, of the current events of a `Rolling` or `Decayed`, and otherwise of all
    events. Only the `max_slices` largest slices get series, and as many values of each of several
    slice fields. Other threads may go on updating.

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
            try:
                overall_snapshot(state)
            except StreamMetricsError:
                kind = type(state).__name__
                raise StreamMetricsError(f"{model!r} is a {kind}, not a state.") from None
        self._last, self._max_slices, self._namespace = last, max_slices, namespace

    def collect(self) -> Iterator[Any]:
        families = Families(self._namespace)
        for name, state in list(self._states.items()):
            families.add_event_counts(str(name), state.event_counts())
            # Twice, since a window may hold a `Rolling`, which has recent events of its own.
            snapshot = state.recent(self._last).recent(self._last)
            families.add_metrics(str(name), snapshot, self._max_slices)
        return families.collect()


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
