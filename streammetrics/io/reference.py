"""What a report gains from a saved reference: changes and their cause, drift, and estimates."""

from __future__ import annotations

import math
from typing import Any

from streammetrics.accumulators.difference import compare, overall_snapshot
from streammetrics.accumulators.unlabelled import estimate, score_drift
from streammetrics.alerts.explanation import explain, rank_slices, shared_measures, without_version
from streammetrics.alerts.states import find_immature, find_shared_fields, slice_alike
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.core.report import Report, Table
from streammetrics.streams.slice_keys import key_name

MAX_WORSE = 20  # slices that are listed
_DRIFT = {"psi": "PSI", "ks": "Kolmogorov-Smirnov", "jensen_shannon": "Jensen-Shannon"}
_ESTIMATES = {
    "estimated_roc_auc": "ROC AUC",
    "estimated_precision": "Precision",
    "estimated_recall": "Recall",
    "estimated_actual_rate": "Actual rate",
}


def check_reference(state: Any, reference: Any) -> None:
    """Refuse a reference that has nothing to say about this kind of state."""
    now, before = overall_snapshot(state), overall_snapshot(reference)
    scores, earlier = now.score_histogram(), before.score_histogram()
    if not (_are_alike(now, before) or (scores and earlier)):
        kinds = f"a {type(before).__name__}, but this run makes a {type(now).__name__}"
        raise StreamMetricsError(Setting("`reference`") + f" holds {kinds}.")
    if scores and earlier and scores.score_type != earlier.score_type:
        raise StreamMetricsError(
            Setting("`reference`") + " was saved with another " + Setting("`score_type`") + "."
        )


def add_reference(report: Report, state: Any, reference: Any) -> None:
    """Add tables that set the events of `state`, whose report this is, against the reference's."""
    now, before = overall_snapshot(report.state), overall_snapshot(reference)
    scores, earlier = now.score_histogram(), before.score_histogram()
    is_unlabelled = scores and scores.effective_counts() is None and not len(scores.bins().low)
    if _are_alike(now, before) and not is_unlabelled:
        _add_changes(report, now, before)
        _add_explanation(report, state, reference)
    if not (scores and earlier):
        return
    drift = report.details["drift"] = score_drift(earlier, scores).to_dict()
    report.tables["score_drift"] = _table("Score drift from the reference", _DRIFT, drift)
    if is_unlabelled and len(earlier.bins().low):
        foretold = estimate(earlier, scores)
        found = report.details["estimate"] = foretold.to_dict()
        report.tables["estimates"] = _table("Estimated without labels", _ESTIMATES, found)
        report.notes.append(str(foretold))


def _are_alike(now: Any, before: Any) -> bool:
    """Whether they take the same events, and have metrics to set side by side."""
    return now.inputs == before.inputs and not now.FIGURES.keys().isdisjoint(before.FIGURES)


def _add_changes(report: Report, now: Any, before: Any) -> None:
    ours, theirs = now.figures(), before.figures()
    rows = [
        {
            "figure": name,
            "title": now.FIGURES[name].title,
            "reference": theirs[name],
            "now": ours[name],
            "change": change.value,
            "p_value": change.p_value,
        }
        for name, change in compare(now, before).items()
        if name in report.intervals and not _is_withheld(report, name, ours[name])
    ]
    columns = {"title": "", "reference": "Reference", "now": "Now", "change": "Change"}
    report.tables["changes"] = Table("Against the reference", columns | {"p_value": "p"}, rows)


def _is_withheld(report: Report, name: str, value: float) -> bool:
    """The state gives a number, but pending or blocked events would make it a wrong one."""
    return math.isnan(report.figures.get(name, 0.0)) and not math.isnan(value)


def _add_explanation(report: Report, state: Any, reference: Any) -> None:
    if "slices" not in report.tables or not state.overall().count:
        return
    withheld = {name for names in find_immature(state).values() for name in names}
    withheld |= {x for x, value in report.state.figures().items() if _is_withheld(report, x, value)}
    if not (measures := [x for x in shared_measures(reference, state) if x.figure not in withheld]):
        return
    if {*state.slice_fields} - {*find_shared_fields(state, reference), state.version_field}:
        fields = ", ".join(state.slice_fields)
        report.notes.append(
            "To learn which slices changed, save the reference with the same "
            + Setting("by")
            + f": {fields}."
        )
        return
    state, reference = slice_alike(state, reference)
    explanation = explain(reference, state, *measures)
    report.details["explanation"] = explanation.to_dict()
    report.notes.insert(0, f"Against the reference: {explanation}")
    ranked = rank_slices(reference, state, *measures)[:MAX_WORSE] if state.slice_fields else []
    if not ranked and (version := state.version_field) and len(state.slice_fields) > 1:
        state, reference = without_version(state, version), without_version(reference, version)
        ranked = rank_slices(reference, state, *measures)[:MAX_WORSE]
    rows = [
        {"key": key, "name": key_name(key), "figure": move.figure}
        | {"title": report.state.FIGURES[move.figure].title}
        | {"reference": move.before, "now": move.after, "z": move.score}
        for key, move in ranked
    ]
    columns = {"name": " / ".join(state.slice_fields) or "Slice", "title": "Metric"}
    columns |= {"reference": "Reference", "now": "Now", "z": "Standard errors"}
    report.tables["worse_slices"] = Table("Slices that got worse", columns, rows)


def _table(title: str, titles: dict[str, str], found: dict[str, Any]) -> Table:
    rows = [{"figure": name, "title": text, "value": found[name]} for name, text in titles.items()]
    return Table(title, {"title": "", "value": "Value"}, rows)
