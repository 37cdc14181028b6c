"""A report for other programs: JSON, or CSV for a spreadsheet."""

from __future__ import annotations

import csv
import json
from types import SimpleNamespace
from typing import Any

import msgspec

from ..core.report import Report
from ..core.rows import Row, flatten, walk

_LEADING = ("part", "key", "label", "start", "end")
_PLACE = ("key", "start", "end")  # a row within another repeats these of it
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_json(report: Report) -> str:
    # Asked to indent, `json` leaves its C encoder for one that is several times slower.
    text = json.dumps(report.to_dict(), ensure_ascii=False, allow_nan=False)
    return msgspec.json.format(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


def to_csv(report: Report) -> str:
    """A header, a row for all the events, and a row for each class, slice and window."""
    whole = report.to_dict()
    total = {name: whole[name] for name in ("count", "skipped", *report.figures)}
    if report.matrix is not None and len(report.matrix.labels) == 2:
        total |= zip(("tn", "fp", "fn", "tp"), report.matrix.counts.ravel().tolist(), strict=True)
    total |= {name: whole[name] for name in (*report.details, "intervals")}
    rows = [{"part": "total"} | flatten(total)]
    rows += [_row(*each) for name in report.tables for each in walk(name, whole[name])]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    columns.sort(key=lambda name: name not in _LEADING)
    # Only with its own CRLF does the writer quote a CR, which would otherwise start a new row.
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append))
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _row(part: str, path: tuple[Row, ...]) -> Row:
    place = {name: row[name] for row in path[:-1] for name in _PLACE if name in row}
    return {"part": part} | flatten(place | path[-1])


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
