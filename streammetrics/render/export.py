"""A report for other programs: JSON, or CSV for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
from typing import Any

from ..accumulators.report import Report

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2, ensure_ascii=False, allow_nan=False)


def to_csv(report: Report) -> str:
    """A header, a row for all the events, and a row for each class, slice and window."""
    whole = report.to_dict()
    total = {name: whole[name] for name in ("count", "skipped", *report.figures)}
    if report.matrix is not None and len(report.matrix.labels) == 2:
        total |= zip(("tn", "fp", "fn", "tp"), report.matrix.counts.ravel().tolist(), strict=True)
    total |= {name: whole[name] for name in (*report.details, "intervals")}
    rows = [{"part": "total"} | _flat(total)]
    rows += [{"part": name} | _flat(row) for name in report.tables for row in whole[name]]
    page = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(page, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return page.getvalue()


def _flat(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values as columns of their own; a pair of ends becomes `_low` and `_high`."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        name = prefix + key
        if isinstance(value, dict):
            flat |= _flat(value, f"{name}_")
        elif isinstance(value, list) and (name.endswith("bounds") or "intervals_" in name):
            flat |= {f"{name}_low": value[0], f"{name}_high": value[1]}
        else:
            flat[name] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
