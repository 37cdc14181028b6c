"""Telling titles, the header and data apart, in the first rows of a text file or a sheet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median_high

from streammetrics.core.errors import Setting
from streammetrics.core.names import normalize_name
from streammetrics.io.columns.values import MISSING, is_number, parse_label
from streammetrics.io.files.table import FileError

ROWS_TO_INSPECT = 100

Row = Sequence[str]


def count_filled(row: Row) -> int:
    """How many cells hold something."""
    return sum(1 for cell in row if cell.strip())


def named_row(rows: Iterable[Row], expected: frozenset[str]) -> int | None:
    """The first row that has two of the expected names."""
    return next(
        (i for i, row in enumerate(rows) if len(expected & {*map(normalize_name, row)}) > 1), None
    )


def find_header(
    rows: Sequence[Row], expected: frozenset[str], has_header: bool | None
) -> tuple[list[str], int]:
    """The column names, empty where there is no header, and the index of the first data row.

    `rows` holds no blank rows.

    >>> find_header([["Results"], ["won", "chance"], ["1", "0.7"]], frozenset(), None)
    (['won', 'chance'], 2)
    """
    top = named_row(rows, expected) if has_header is not False else None
    if top is not None:
        return list(rows[top]), top + 1
    # A title fills fewer cells than the rows do. So, by one, does a header over an index column.
    usual = median_high(map(count_filled, rows))
    top = next(
        i for i, row in enumerate(rows) if count_filled(row) >= min(usual, max(2, usual - 1))
    )
    if has_header is None:
        # One name will do, as in "label,0,1,2", but not one so short that it could be a class.
        is_named = any(
            len(name) > 4 for name in expected.intersection(map(normalize_name, rows[top]))
        )
        has_header = is_named or _is_header(rows[top], rows[top + 1 :], expected)
    if has_header:
        return list(rows[top]), top + 1
    first = next(i for i, row in enumerate(rows) if i == top or any(map(_is_value, row)))
    return [""] * max(map(len, rows[first:])), first


def _is_header(row: Row, below: Sequence[Row], expected: frozenset[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    if len(cells) > 1 and cells == [str(i) for i in range(len(cells))]:
        raise _ambiguity(cells)
    numeric = {i for other in below for i, cell in enumerate(other) if _is_value(cell)}
    if not numeric:
        return not any(map(_is_value, row)) and _names_words(row, below, expected)
    above_numbers = (cell for i, cell in enumerate(row) if i in numeric)
    return any(not _is_value(c) and c.strip().lower() not in MISSING for c in above_numbers)


def _names_words(row: Row, below: Sequence[Row], expected: frozenset[str]) -> bool:
    """Whether a row of words is the header of columns of words, such as classes or ids."""
    if not below or expected.intersection(map(normalize_name, row)):
        return True
    if {cell for other in below for cell in other}.issuperset(row):
        return False
    if not expected or len(row) == 1:  # otherwise a column is missing, which is the clearer error
        raise _ambiguity(row)
    return True


def _ambiguity(row: Row) -> FileError:
    shown = ", ".join(row[:5])[:80]
    remedy = "Give " + Setting("`header`") + " or " + Setting("no_header") + "."
    return FileError(f"The first row, {shown}, could be data or column names. " + remedy)


def _is_value(cell: str) -> bool:
    return is_number(cell) or not isinstance(parse_label(cell), str)
