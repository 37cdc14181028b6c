"""A join's report: its sink's, with what became of each event and what would mislead a reader."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core.errors import Setting
from ..core.report import Report, Table
from .unobservable import hidden_metrics, hide_metrics

QUANTILES = (0.5, 0.9, 0.99, 1.0)
FOREVER = "365000d"  # the timeout of a join that has none
DUPLICATE_SHARE = 0.02  # of predictions, above which repeated ids are worth a note
LATE_SHARE = 0.05  # of labels, above which the timeout is worth a note
_TITLES = {
    "predictions": "Predictions",
    "matched": "  matched",
    "timed_out": "  timed out",
    "pending": "  pending",
    "unobservable": "  unobservable",
    "duplicate_predictions": "  duplicate",
    "stale_predictions": "  stale",
    "labels": "Labels",
    "accepted_labels": "  accepted",
    "corrected_labels": "  corrections",
    "duplicate_labels": "  duplicate",
    "late_labels": "  after the timeout",
    "missed_labels": "  in time, but out of order",
    "unmatched_labels": "  unmatched",
}
_ALWAYS_SHOWN = ("predictions", "matched", "timed_out", "pending", "labels")


def format_delay(seconds: float, form: str = ".3g") -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:{form}} {unit}"
    return f"{seconds:{form}} s"


def outcome_rows(counts: Mapping[str, int]) -> list[dict[str, Any]]:
    """A row for each thing that has become of a join's predictions and labels."""
    return [
        {"name": name, "title": title, "count": counts[name]}
        for name, title in _TITLES.items()
        if counts[name] or name in _ALWAYS_SHOWN
    ]


def join_report(
    report: Report,
    details: dict[str, Any],
    delay_quantile: Callable[[float], float],
    has_versions: bool,
) -> Report:
    """Add a join's `details`, which include its counts, to its sink's report."""
    report.details["join"], coverage = details, details["coverage"]
    delays = {q: delay_quantile(q) for q in QUANTILES}
    title = "Label join" if math.isnan(coverage) else f"Label join ({coverage:.1%} labelled)"
    report.tables["join_events"] = Table(
        title, {"title": "Events", "count": "Count"}, outcome_rows(details)
    )
    if not math.isnan(delays[1.0]):
        rows = [
            {"quantile": q, "seconds": delay, "share": f"{q:.0%}", "within": format_delay(delay)}
            for q, delay in delays.items()
        ]
        columns = {"share": "Labels", "within": "Came within"}
        report.tables["label_delays"] = Table("Label delay", columns, rows)
    report.notes = [*_notes(details, has_versions, "provisional" in report.details), *report.notes]
    unobservable = details["unobservable"]
    hide_metrics(report, unobservable, hidden_metrics(report.state, unobservable))
    return report


def _notes(details: dict[str, Any], has_versions: bool, is_provisional: bool) -> Iterator[str]:
    timeout = details["settings"]["timeout"]
    if details["stalled"]:
        lag = format_delay(details["label_lag_seconds"])
        yield (
            f"The label feed is {lag} behind the predictions and may have stalled. "
            f"{details['pending']:,} predictions stay pending until it moves."
        )
    elif details["pending"] and not is_provisional:
        yield (
            f"{details['pending']:,} predictions are still within their wait of {timeout}, "
            "and are in no metric yet."
        )
    if details["unmatched_labels"] > details["labels"] / 2:
        advice = "Most labels match no prediction. Check that both feeds spell ids alike"
        in_time = f", and that labels come within {timeout} of their predictions"
        yield advice + ("." if timeout == FOREVER else f"{in_time}.")
    repeats = details["duplicate_predictions"]
    if not has_versions and repeats > DUPLICATE_SHARE * details["predictions"]:
        yield (
            f"{repeats:,} predictions repeat an id, and were left out. If they are other models' "
            "scores, name the field that says which model with " + Setting("version") + "."
        )
    if details["late_labels"] > LATE_SHARE * (details["accepted_labels"] + details["late_labels"]):
        yield (
            f"{details['late_labels']:,} labels came after the timeout of {timeout} and were not "
            "used. A longer timeout would count them."
        )
    if details["missed_labels"]:
        yield (
            f"{details['missed_labels']:,} labels were in time, but came out of order after the "
            "watermark had ended their wait, and were not used. Give the join a longer lateness."
        )
    if details["stale_predictions"]:
        yield (
            f"{details['stale_predictions']:,} predictions are older than rows that the join had "
            "already dropped, and were not scored. Unless they are replays, give it a longer "
            "lateness."
        )
    if details["forgotten_early"]:
        yield (
            "To stay within " + Setting("max_pending") + f", {details['forgotten_early']:,} scored "
            "ids were forgotten early. Late labels for them count as unmatched."
        )
