"""A report as tables of text. All content goes in as `Text`, so that none of it is markup."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import zip_longest

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table as Grid
from rich.text import Text

from ..core.report import Matrix, Report
from .sheets import Column, Sheet, confusions, matrix_cells, sheet
from .text import (
    INTERVAL_HEADING,
    THIN_NOTE,
    cell,
    facts,
    groups,
    label,
    printable,
    shortened,
    span,
)
from .thresholds import tables

MAX_ROWS = 50
MAX_CLASSES = 40
_GAP = 2
_RULED = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def print_report(report: Report, console: Console | None = None) -> None:
    console = console or Console()
    _print(_parts(report, console.width), console)


def as_text(report: Report, width: int = 100) -> str:
    return _as_text(_parts(report, width), width)


def matrix_text(matrix: Matrix, width: int = 100) -> str:
    return _as_text(_matrix(matrix, width), width)


def _print(parts: Iterator[RenderableType], console: Console) -> None:
    for position, part in enumerate(parts):
        if position:
            console.line()
        console.print(part)


def _as_text(parts: Iterator[RenderableType], width: int) -> str:
    page = io.StringIO()
    _print(parts, Console(file=page, width=width, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    yield Text(printable(report.title), style="bold")
    heading = Grid.grid(padding=(0, 2))
    heading.add_column(style="dim")
    heading.add_column(overflow="fold")
    for name, value in facts(report).items():
        heading.add_row(Text(name), Text(value))
    yield heading
    if report.figures:
        yield _metrics(report)
    if report.thin:
        yield Text(THIN_NOTE, style="dim")
    if report.matrix is not None and report.matrix.labels:
        yield from _matrix(report.matrix, width)
    for table in tables(report):
        yield from _panels(sheet(table, MAX_ROWS, intervals=False), width)
    if report.notes:
        notes = Grid.grid(padding=(0, 1))
        notes.add_column(style="bold yellow")
        notes.add_column(overflow="fold")
        for note in report.notes:
            notes.add_row("Note:", Text(printable(note)))
        yield notes


def _metrics(report: Report) -> Grid:
    grid = Grid.grid(padding=(0, 3))
    grid.add_column()
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(style="dim")
    described = report.described
    for heading, names in groups(report).items():
        if grid.rows:
            grid.add_row()
        has_intervals = not report.intervals.keys().isdisjoint(names)
        grid.add_row(Text(heading, style="bold"), "", INTERVAL_HEADING if has_intervals else "")
        for name in names:
            interval = span(report.intervals[name]) if name in report.intervals else ""
            grid.add_row(Text(f"  {described[name].title}"), cell(report.figures[name]), interval)
    return grid


def _matrix(matrix: Matrix, width: int) -> Iterator[RenderableType]:
    """With its classes named, or else numbered, or else only its commonest confusions."""
    if len(matrix.labels) <= MAX_CLASSES:
        names = [label(name) for name in matrix.labels]
        numbers = [str(at + 1) for at in range(len(names))]
        keyed = [f"{at + 1:>2} {shortened(name, 24)}" for at, name in enumerate(names)]
        counts = matrix_cells(matrix.counts.T)
        for corner, down, across, gap in (
            ("actual \\ predicted", names, names, _GAP),
            ("actual \\ predicted", names, names, 1),
            ("actual \\ predicted", keyed, numbers, 1),
        ):
            columns = [Column(corner, down, is_name=True)]
            columns += [Column(top, cells) for top, cells in zip(across, counts, strict=True)]
            widths = [max(map(cell_len, (each.heading, *each.cells))) for each in columns]
            if sum(widths) + gap * len(names) <= width:
                yield _grid(columns, widths, gap)
                return
    yield from _panels(confusions(matrix), width)


def _panels(shown: Sheet, width: int) -> Iterator[RenderableType]:
    """Columns that do not fit go on in a panel below, so that no number is ever cut."""
    yield Text(shown.title, style="bold")
    if shown.columns[0].cells:
        first, *others = shown.columns
        for panel in _split(first, others, width):
            widths = [_width(each, width) for each in panel]
            widths[0] = max(min(widths[0], width - sum(w + _GAP for w in widths[1:])), 1)
            whole = [max(w, cell_len(c.heading)) for w, c in zip(widths, panel, strict=True)]
            yield _grid(panel, whole if sum(whole) + _GAP * len(whole) <= width else widths, _GAP)
    if shown.caption:
        yield Text(shown.caption, style="dim")


def _split(first: Column, others: list[Column], width: int) -> Iterator[list[Column]]:
    panel, used = [first], _width(first, width)
    for each in others:
        needed = _GAP + _width(each, width)
        if used + needed > width and len(panel) > 1:
            yield panel
            panel, used = [first], _width(first, width)
        panel.append(each)
        used += needed
    yield panel


def _width(column: Column, width: int) -> int:
    """Headings wrap between words, and names fold at two fifths of the screen."""
    needed = max(map(cell_len, (*column.heading.split(), *column.cells)))
    return min(needed, max(2 * width // 5, 19)) if column.is_name else needed


def _grid(columns: list[Column], widths: list[int], gap: int) -> Group:
    """Rich lays out the headings. It would take far longer over the rows than padding them does."""
    top = Grid(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 0, 0, gap - 1))
    for each, width in zip(columns, widths, strict=True):
        side = "left" if each.is_name else "right"
        top.add_column(Text(each.heading), justify=side, overflow="fold", width=width)  # type: ignore[arg-type]
    lines: list[Segment] = []
    for row in zip(*(each.cells for each in columns), strict=True):
        for cells in zip_longest(*map(_fold, row, widths), fillvalue=""):
            lines.append(Segment((" " * gap).join(map(_pad, cells, widths, columns))))
    return Group(top, Segments(lines, new_lines=True))


def _fold(text: str, width: int) -> list[str]:
    if cell_len(text := shortened(text, 200)) <= width:
        return [text]
    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width, overflow="fold")]


def _pad(text: str, width: int, column: Column) -> str:
    spaces = " " * (width - cell_len(text))
    return text + spaces if column.is_name else spaces + text
