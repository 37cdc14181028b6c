"""A report for other programs: JSON, or CSV for a spreadsheet."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from ..core.report import Report

_LEADING = ("part", "key", "label", "start", "end")
_NESTED = ("slices", "windows")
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
    rows += [row for name in report.tables for row in _rows(name, whole[name], {})]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    columns.sort(key=lambda name: name not in _LEADING)
    # Only with its own CRLF does the writer quote a CR, which would otherwise start a new row.
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append))
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _rows(part: str, rows: list[dict[str, Any]], place: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each row, and then the slices or windows within it, which repeat its key or its times."""
    for row in rows:
        own = {name: value for name, value in row.items() if name not in _NESTED}
        yield {"part": part} | _flat(place | own)
        here = place | {name: row[name] for name in ("key", "start", "end") if name in row}
        for name in _NESTED:
            yield from _rows(f"{part}/{name}", row.get(name, []), here)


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
