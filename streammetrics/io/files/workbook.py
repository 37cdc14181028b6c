"""Excel workbooks. Every column comes as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import IO

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from streammetrics.core.errors import Setting
from streammetrics.core.names import normalize_name
from streammetrics.io.columns.arrays import text_array
from streammetrics.io.files.header import ROWS_TO_INSPECT, count_filled, find_header, named_row
from streammetrics.io.files.table import EMPTY, ROWS_PER_CHUNK, Chunk, FileError, TableReader
from streammetrics.io.spec import ReadOptions


def open_workbook(file: IO[bytes], options: ReadOptions, expected: frozenset[str]) -> TableReader:
    """The sheet that was asked for, or else the only one that could be meant."""
    try:
        sheet = _choose_sheet(CalamineWorkbook.from_filelike(file), options.sheet, expected)
    except CalamineError as error:
        raise FileError(f"It cannot be read as a workbook: {error}.") from error
    if sheet is None or not (top := _top_rows(sheet)):
        return EMPTY
    names, first = find_header(top, expected, options.header)

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        rows = ((n, [row[i] for i in indices]) for n, row in islice(_rows(sheet), first, None))
        while part := list(islice(rows, ROWS_PER_CHUNK)):
            numbers, cells = zip(*part, strict=True)
            yield Chunk(partial(_columns, cells), partial(_place, numbers))

    return TableReader(names, chunks, sheet.name)


def _choose_sheet(
    book: CalamineWorkbook, wanted: str | None, expected: frozenset[str]
) -> CalamineSheet | None:
    names = book.sheet_names
    if wanted is not None:
        fitting = (
            [wanted]
            if wanted in names
            else [n for n in names if normalize_name(n) == normalize_name(wanted)]
        )
        if not fitting:
            raise FileError(f"No sheet is called {wanted!r}. The sheets are {names}.")
    else:
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        tops = {name: _top_rows(sheet) for name, sheet in sheets.items()}
        fitting = [name for name in names if named_row(tops[name], expected) is not None]
        fitting = fitting or [name for name in names if tops[name]]
        if len(fitting) < 2:
            return sheets[fitting[0]] if fitting else None
    if len(fitting) > 1:
        remedy = "Choose one with " + Setting("`sheet`") + "."
        raise FileError(f"Several sheets could be meant: {fitting}. " + remedy)
    return book.get_sheet_by_name(fitting[0], load_merged_cells=False)


def _rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number that Excel shows beside it."""
    if sheet.start is not None:
        for number, row in enumerate(sheet.iter_rows(), 1):
            if row.count("") < len(row) and count_filled(cells := [_text(cell) for cell in row]):
                yield number, cells


def _text(cell: object) -> str:
    # Excel holds every number as a float, but shows 2.0 as 2.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _top_rows(sheet: CalamineSheet) -> list[list[str]]:
    return [cells for _, cells in islice(_rows(sheet), ROWS_TO_INSPECT)]


def _columns(rows: Sequence[Sequence[str]]) -> list[pa.Array]:
    return [text_array(column) for column in zip(*rows, strict=True)]


def _place(numbers: Sequence[int], position: int) -> str:
    return f"row {numbers[position]:,}"
