"""A report as tables of text. All content goes in as `Text`, so that none of it is markup."""

from __future__ import annotations

import io
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from ..accumulators.report import Matrix, Report, Table
from .text import THIN_NOTE, cell, facts, groups, printable, span


def print_report(report: Report, console: Console | None = None) -> None:
    console = console or Console()
    for position, part in enumerate(_parts(report)):
        if position:
            console.line()
        console.print(part)


def as_text(report: Report, width: int = 100) -> str:
    page = io.StringIO()
    print_report(report, Console(file=page, width=width, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _parts(report: Report) -> Iterator[RenderableType]:
    yield Text(report.title, style="bold")
    heading = Grid.grid(padding=(0, 2))
    heading.add_column(style="dim")
    heading.add_column(overflow="fold")
    for name, value in facts(report).items():
        heading.add_row(Text(name), Text(value))
    yield heading
    if report.figures:
        yield _figures(report)
    if report.thin:
        yield Text(THIN_NOTE, style="dim")
    if report.matrix is not None:
        yield _matrix(report.matrix)
    for table in report.tables.values():
        yield _table(table)
    if report.notes:
        notes = Grid.grid(padding=(0, 1))
        for note in report.notes:
            notes.add_row(Text("Note:", style="bold yellow"), Text(printable(note)))
        yield notes


def _grid(*headings: str, title: str | None = None) -> Grid:
    """A first column of names, then columns of numbers."""
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left")
    grid.title = Text(title, style="bold") if title else None
    for position, heading in enumerate(headings):
        grid.add_column(Text(heading), justify="right" if position else "left", overflow="fold")
    return grid


def _figures(report: Report) -> Grid:
    grid = Grid.grid(padding=(0, 3))
    grid.add_column()
    grid.add_column(justify="right")
    grid.add_column(style="dim")
    described = report.described
    for heading, names in groups(report).items():
        if grid.rows:
            grid.add_row()
        has_intervals = not report.intervals.keys().isdisjoint(names)
        grid.add_row(Text(heading, style="bold"), "", "95% interval" if has_intervals else "")
        for name in names:
            interval = span(report.intervals[name]) if name in report.intervals else ""
            grid.add_row(Text(f"  {described[name].title}"), cell(report.figures[name]), interval)
    return grid


def _matrix(matrix: Matrix) -> Grid:
    names = [printable(label) for label in matrix.labels]
    grid = _grid("actual \\ predicted", *names)
    for name, counts in zip(names, matrix.counts.tolist(), strict=True):
        grid.add_row(Text(name), *map(cell, counts))
    return grid


def _table(table: Table) -> Grid:
    grid = _grid(*map(printable, table.columns.values()), title=table.title)
    for row in table.rows:
        grid.add_row(*(Text(cell(row.get(key))) for key in table.columns))
    return grid
