"""A report's parts as HTML with no script, for the notebook and the page. All text is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable
from html import escape
from importlib import resources
from itertools import zip_longest

from ..core.report import Matrix, Report
from . import text
from .sheets import Column, Sheet, confusions, matrix_cells, row_shares, sheet
from .thresholds import tables

MAX_NOTEBOOK_ROWS = 200
MAX_NOTEBOOK_CLASSES = 30
MAX_NAME = 60
_FILTERED_FROM = 16  # rows
_SHADES = 5


def asset(name: str) -> str:
    """The text of tables.css, page.css or charts.js."""
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def notebook_html(report: Report) -> str:
    parts = [heading(report), '<div class="sm-row">', *metric_cards(report), "</div>"]
    if report.matrix is not None and report.matrix.labels:
        is_small = len(report.matrix.labels) <= MAX_NOTEBOOK_CLASSES
        parts.append(_matrix(report.matrix) if is_small else table(confusions(report.matrix)))
    parts += [table(sheet(each, MAX_NOTEBOOK_ROWS)) for each in tables(report)]
    return f'<style>{asset("tables.css")}</style><div class="sm-report">{"".join(parts)}</div>'


def heading(report: Report) -> str:
    """The title, what was counted, and the notes."""
    facts = "".join(
        f'<span><span class="sm-quiet">{escape(name)}</span> {escape(value)}</span>'
        for name, value in text.facts(report).items()
    )
    notes = "".join(f'<p class="sm-note">{safe(note)}</p>' for note in report.notes)
    return f'<h1>{safe(report.title)}</h1><div class="sm-facts">{facts}</div>{notes}'


def safe(value: object) -> str:
    return escape(text.printable(value))


def card(title: str, body: str, caption: str = "", *, wide: bool = False) -> str:
    """`body` is HTML; `title` and `caption` are text."""
    top = f"<h3>{safe(title)}</h3>" if title else ""
    bottom = f'<p class="sm-quiet">{safe(caption)}</p>' if caption else ""
    return f'<section class="sm-card{" sm-wide" * wide}">{top}{body}{bottom}</section>'


def metric_cards(report: Report) -> list[str]:
    cards, described = [], report.described
    for title, names in text.groups(report).items():
        has_intervals = not report.intervals.keys().isdisjoint(names)
        rows = []
        for name in names:
            interval = text.span(report.intervals.get(name, (math.nan, math.nan)))
            rows.append(
                f"<tr>{_name(described[name].title)}<td>{text.cell(report.figures[name])}</td>"
                + f'<td class="sm-quiet">{interval}</td>' * has_intervals
                + "</tr>"
            )
        top = f'<th class="sm-name" colspan="2">{safe(title)}</th>'
        top += f'<th class="sm-quiet">{text.INTERVAL_HEADING}</th>' * has_intervals
        caption = "" if set(report.thin).isdisjoint(names) else text.THIN_NOTE
        cards.append(card("", _table(top, rows, "sm-metrics"), caption))
    return cards


def table(shown: Sheet, *, interactive: bool = False, titled: bool = True) -> str:
    """An interactive table has the buttons and the filter that charts.js answers."""
    top = ""
    for each in shown.columns:
        title = escape(each.heading)
        title = f'<button type="button">{title}</button>' if interactive else title
        top += f'<th class="sm-name">{title}</th>' if each.is_name else f"<th>{title}</th>"
    columns = map(_cells, shown.columns)
    rows = [f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True)]
    body = _table(top, rows, "sm-sheet")
    if interactive and len(rows) >= _FILTERED_FROM and shown.columns[0].is_name:
        hint = f"Filter {len(rows):,} rows"
        body = f'<input class="sm-filter" type="search" placeholder="{hint}" aria-label="{hint}">{body}'  # noqa: E501
    return card(shown.title if titled else "", body, shown.caption, wide=True)


def _cells(column: Column) -> list[str]:
    if column.is_name:
        return [_name(cell) for cell in column.cells]
    cells = []
    for cell, ends in zip_longest(column.cells, column.intervals):
        told = text.span(ends) if ends else ""
        hint = f' title="{text.INTERVAL_HEADING}: {told}"' if told else ""
        cells.append(f"<td{hint}>{escape(cell)}</td>")
    return cells


def _matrix(matrix: Matrix) -> str:
    names = [text.label(name) for name in matrix.labels]
    top = '<th class="sm-name sm-quiet">actual \\ predicted</th>'
    top += "".join(
        f"<th><span>{escape(text.shortened(name, MAX_NAME))}</span></th>" for name in names
    )
    rows = []
    for name, cells, shares in zip(
        names, matrix_cells(matrix.counts), row_shares(matrix.counts), strict=True
    ):
        shaded = "".join(
            f'<td class="sm-shade-{math.ceil(share * _SHADES)}">{cell}</td>'
            for cell, share in zip(cells, shares, strict=True)
        )
        rows.append(f"<tr>{_name(name)}{shaded}</tr>")
    is_wide = sum(map(len, names)) > 80
    return card("Confusion matrix", _table(top, rows, "sm-matrix" + " sm-upright" * is_wide))


def _name(name: str) -> str:
    short = text.shortened(name, MAX_NAME)
    whole = "" if short == name else f' title="{escape(name)}"'
    return f'<td class="sm-name"{whole}>{escape(short)}</td>'


def _table(top: str, rows: Iterable[str], kind: str) -> str:
    # The first two classes keep a notebook from typesetting text between dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore sm-scroll"><table class="{kind}">'
        f"<thead><tr>{top}</tr></thead><tbody>{''.join(rows)}</tbody></table></div>"
    )
