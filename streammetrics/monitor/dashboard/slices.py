"""The table of slices: grouped by any field, and with the filters that each row leads to."""

from __future__ import annotations

from typing import Any

from ...alerts.explanation import is_within
from ...render import text
from ...render.sheets import sheet
from ...streams.slice_keys import field_values
from .scope import Scope, Where, as_conditions, as_text, is_overflow, name_events

_LOSS = (
    " Avoidable loss is the share of all loss that would go if the slice did as well as the "
    "average, for its base rate."
)


def list_slices(scope: Scope) -> dict[str, Any] | None:
    """Filters that would leave one row are lifted, so that the chosen slice is among its peers."""
    fields = scope.model.by
    if not fields:
        return None
    lifted = scope.by if scope.where.keys() >= {*scope.by} else ()
    outer = {f: value for f, value in scope.where.items() if f not in lifted}
    outer = {} if is_overflow(fields, scope.where) else outer
    table = scope.read_report(outer).tables["slices"]
    alarms = scope.list_alarms()
    # A phone shows only the first columns, so the metric in trouble comes before the others.
    blamed = [alert["figure"] for _, alert in alarms if alert["figure"] in table.columns]
    order = ["name", *blamed[:1], *sorted(table.columns, key=lambda key: key == "maturity")]
    table = table._replace(columns={key: table.columns[key] for key in order})
    columns, causes = sheet(table, len(table.rows)).columns, scope.list_causes()
    alarmed = {frozenset(where.items()) for where, _ in alarms}
    rows = []
    for at, row in enumerate(table.rows):
        own = as_text(field_values(scope.by, row["key"]))
        where = outer | own if own else dict.fromkeys(fields, row["name"])
        is_cause = any(is_within(where, cause) for cause in causes if cause)
        rows.append(
            {
                "alarm": 2 if is_cause else int(frozenset(where.items()) in alarmed),
                "chosen": where == scope.where,
                "leads": _drill(scope, outer if where == scope.where else where),
                "values": [row[key] for key in table.columns],
                "cells": [column.cells[at] for column in columns],
                "intervals": [
                    text.span(column.intervals[at]) if column.intervals[at] else ""
                    for column in columns
                ],
            }
        )
    return {
        "title": "Slices" + f" of {name_events(outer)}" * bool(outer),
        "groupings": _list_groupings(scope, causes),
        "keys": list(table.columns),
        "headings": [column.heading for column in columns],
        "rows": rows,
        "caption": "Choose a slice to filter the page."
        + _LOSS * ("avoidable_loss" in table.columns),
    }


def _drill(scope: Scope, where: Where) -> dict[str, Any]:
    """The change of address that filters by these values, and groups by the next field."""
    free = [field for field in (*scope.by, *scope.model.by) if field not in where]
    # One field's overflow is only part of the slice (other), which is all that can be asked for.
    by = scope.model.by if is_overflow(scope.model.by, where) else free[:1] or scope.by
    return {"where": as_conditions(where), "by": by}


def _list_groupings(scope: Scope, causes: list[Where]) -> list[dict[str, Any]]:
    fields, blamed = scope.model.by, {field for cause in causes for field in cause}
    groupings = [(text.printable(field), (field,)) for field in fields] + [("All fields", fields)]
    return [
        {
            "title": title,
            "by": by,
            "chosen": by == scope.by,
            "alarm": len(by) == 1 and by[0] in blamed,
        }
        for title, by in groupings
        if len(fields) > 1
    ]
