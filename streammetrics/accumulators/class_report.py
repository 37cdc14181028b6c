"""Reports with a row for each class: the library's own, and scikit-learn's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import StreamMetricsError
from ..core.report import Report, Table
from ..formulas.classes import mean_of_present
from .binary_report import WIDE_BOUNDS

DECISIONS = "Decisions"
Rows = dict[str, dict[str, float]]
_SCIKIT_COLUMNS = ("precision", "recall", "f1-score", "support")
_AVERAGED = {"precision": "Precision", "recall": "Recall", "f1": "F1", "jaccard": "Jaccard"}
_RANKED = {"roc_auc": "ROC AUC", "average_precision": "Avg. precision"}
MAX_NAMED = 10


def report_rows(state: Any, target_names: Any) -> tuple[Rows, Rows]:
    """The classes' rows and the averages' rows of scikit-learn's report."""
    classes = state.class_counts()
    names = classes.labels if target_names is None else target_names
    if isinstance(names, Mapping):
        names = [names.get(label, label) for label in classes.labels]
    if len(names) != len(classes.labels) or len(set(map(str, names))) != len(names):
        raise StreamMetricsError(
            f"target_names must hold {len(classes.labels):,} different names, one for each class. "
            "While classes are still to come, pass a mapping from label to name."
        )

    def columns(average: str | None, support: Any) -> list[Any]:
        metrics = (state.precision(average), state.recall(average), state.f1(average), support)
        return np.nan_to_num(metrics).T.tolist()

    def row(values: list[float]) -> dict[str, float]:
        return dict(zip(_SCIKIT_COLUMNS, values, strict=True))

    per_class = zip(names, columns(None, classes.support), classes.averaged, strict=True)
    headings = {average: f"{average} avg" for average in state.AVERAGES}
    if "samples" not in headings:  # with one class an event, every micro average is the accuracy
        headings["micro"] = "accuracy"
    return (
        {str(name): row(values) for name, values, is_shown in per_class if is_shown},
        {name: row(columns(average, classes.support.sum())) for average, name in headings.items()},
    )


def report_text(classes: Rows, averages: Rows, digits: int, is_weighted: bool) -> str:
    width = max(digits, *map(len, [*classes, *averages]))

    def line(name: str, cells: Sequence[Any]) -> str:
        return f"{name:>{width}} " + "".join(f" {cell:>9}" for cell in cells) + "\n"

    def lines(rows: Rows) -> Iterator[str]:
        for name, row in rows.items():
            *metrics, support = row.values()
            cells = [f"{metric:.{digits}f}" for metric in metrics]
            if rows is averages and name == "accuracy":
                cells[:2] = "", ""
            yield line(name, [*cells, support if is_weighted else int(support)])

    return "\n".join((line("", _SCIKIT_COLUMNS), "".join(lines(classes)), "".join(lines(averages))))


def class_report(state: Any, title: str, noun: str = "Class") -> Report:
    """`state` is a snapshot, which the report keeps."""
    classes = state.class_counts()
    columns = _AVERAGED | (_RANKED if "roc_auc" in state.FIGURES else {})
    whole = np.float64 if state.is_weighted else np.int64
    values = {
        "label": classes.labels,
        "support": classes.support.astype(whole).tolist(),
        "predicted": (classes.fp + classes.tp).astype(whole).tolist(),
        **{name: getattr(state, name)(None).tolist() for name in columns},
    }
    if "roc_auc" in columns:
        bounds = state.roc_auc_bounds(None)
        values["roc_auc_bounds"] = np.column_stack(bounds).tolist()
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]

    def mean(name: str, average: str) -> float:
        if name in _AVERAGED or average == "micro":
            return getattr(state, name)(average)
        return mean_of_present(np.array(values[name]), classes.support, average)  # spares a pass

    averages = [
        {"average": average}
        | {
            name: mean(name, average)
            for name in columns
            if name in _AVERAGED or average in state.RANKING_AVERAGES
        }
        for average in state.AVERAGES
    ]
    shown = {name: heading for name, heading in columns.items() if name != "jaccard"}
    plural = "Classes" if noun == "Class" else f"{noun}s"
    metrics = state.figures()
    names = sorted(metrics, key=lambda name: state.FIGURES[name].group != DECISIONS)
    report = Report(state, title, {name: metrics[name] for name in names}, state.intervals())
    report.tables = {
        "classes": Table(plural, {"label": noun, "support": "Support"} | shown, rows),
        "averages": Table("Averages", {"average": "Average"} | shown, averages),
    }
    absent = [row["label"] for row in rows if not row["support"]]
    report.details = {"total_weight": state.total_weight, "absent_classes": absent}
    if "roc_auc" in columns:
        ends = (mean_of_present(end, classes.support, "macro") for end in bounds)
        report.details["roc_auc_bounds"] = tuple(ends)
    report.notes = list(_notes(report, rows))
    return report


def _join_labels(labels: list[Any]) -> str:
    more = f" and {len(labels) - MAX_NAMED:,} more" if len(labels) > MAX_NAMED else ""
    return ", ".join(map(str, labels[:MAX_NAMED])) + more


def _notes(report: Report, rows: list[dict[str, Any]]) -> Iterator[str]:
    if not report.details["total_weight"]:
        yield "No events were counted, so no metric is defined."
        return
    if absent := report.details["absent_classes"]:
        skipping = ("balanced_accuracy", *_RANKED)
        titles = [about.title for name, about in report.described.items() if name in skipping]
        yield f"No event belongs to {_join_labels(absent)}. Left out of: {', '.join(titles)}."
    if missed := [row["label"] for row in rows if row["support"] and not row["predicted"]]:
        yield f"Never predicted, so counted as 0 in averages of precision: {_join_labels(missed)}."
    if absent and missed and not any(row["support"] and row["predicted"] for row in rows):
        yield "The labels and the predictions share no class. Check that these are the columns."
    low, high = report.details.get("roc_auc_bounds", (0.0, 0.0))
    if high - low > WIDE_BOUNDS:
        yield f"Many scores share a bin: the exact macro AUC lies in {low:.4f} to {high:.4f}."
