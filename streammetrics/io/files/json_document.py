"""A file that is one JSON value, in the layouts that pandas and `json.dump` give a table."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from streammetrics.core.names import normalize_name
from streammetrics.io.files.event_lines import open_records
from streammetrics.io.files.table import FileError, TableReader

MAX_DOCUMENT_LENGTH = 100_000_000  # characters; parsed, it takes up to ten times as many bytes


def open_json_document(head: bytes, stream: TextIO, expected: frozenset[str]) -> TableReader:
    """The table whose text is `head` and then `stream`. `expected` names tell layouts apart."""
    text = head.decode() + stream.read(MAX_DOCUMENT_LENGTH)
    if len(text) > MAX_DOCUMENT_LENGTH:
        raise FileError(
            f"It is one JSON value, longer than the limit of {MAX_DOCUMENT_LENGTH:,} characters. "
            "Save it as JSON Lines, with a record on each line, which has no limit."
        )
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"As JSON, line {error.lineno:,} cannot be read at column {error.colno:,}"
        if error.msg == "Extra data":
            raise FileError(
                f"{problem}: a second value follows the first. Give each its own file, or put one "
                "record on each line."
            ) from None
        raise FileError(f"{problem}: {error.msg.removesuffix(' at')}.") from None
    except (RecursionError, ValueError):
        raise FileError("Its JSON is nested too deeply, or has too long a number.") from None
    records = document if isinstance(document, list) else _find_records(document, expected)
    return open_records(json.dumps(record).encode() for record in records)


def _find_records(document: dict[str, Any], expected: frozenset[str]) -> Iterable[Any]:
    def count_expected(names: Iterable[str]) -> int:
        return len(expected.intersection(map(normalize_name, names)))

    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    objects = {name: value for name, value in document.items() if isinstance(value, dict)}
    wrapped = {name: rows for name, rows in lists.items() if rows and isinstance(rows[0], dict)}
    singles = document.keys() - lists.keys() - objects.keys()
    tables = [name for name, rows in wrapped.items() if count_expected(rows[0]) > 1]
    if not tables and (count_expected(singles) or not (lists or objects)):
        return [document]
    if {"columns", "data"} <= lists.keys() and all(isinstance(x, list) for x in lists["data"]):
        return _name_cells(lists["columns"], lists["data"])  # pandas' orient="split"
    if tables or (wrapped and not count_expected(lists.keys() - wrapped.keys())):
        if len(choices := tables or [*wrapped]) > 1:
            raise FileError(
                f"It holds several lists of records: {choices}. Pipe in the one to read, as with: "
                f"jq '.{json.dumps(choices[0])}'"
            )
        return wrapped[choices[0]]
    if lists:
        return _zip_columns(lists, expected)
    first = next(iter(objects.values()))
    if singles or any(isinstance(value, list) for value in first.values()):
        raise FileError(
            f"It is one JSON object, with more inside {[*objects][:5]}. Pipe in the part that "
            f"holds the rows, as with: jq '.{json.dumps(next(iter(objects)))}'"
        )
    if count_expected(first) > count_expected(objects) or all(map(str.isdecimal, objects)):
        return ({"index": key} | row for key, row in objects.items())  # pandas' orient="index"
    keys = dict.fromkeys(key for column in objects.values() for key in column)
    return ({name: column.get(key) for name, column in objects.items()} for key in keys)


def _zip_columns(lists: Mapping[str, list[Any]], expected: frozenset[str]) -> Iterable[Any]:
    """Shorter lists, such as one of the classes, are no columns, unless one may be wanted."""
    size = max(map(len, lists.values()))
    columns = {name: values for name, values in lists.items() if len(values) == size}
    if any(normalize_name(name) in expected for name in lists.keys() - columns.keys()):
        lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in lists.items())
        raise FileError(f"It holds a list for each column, but they differ in length: {lengths}.")
    return _name_cells([*columns], zip(*columns.values(), strict=True))


def _name_cells(names: list[Any], rows: Iterable[Any]) -> Iterable[dict[str, Any]]:
    names = [*map(str, names)]
    if len({*names}) < len(names):
        raise FileError("Several of its columns have the same name. Rename one.")
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise FileError(f"Row {number:,} has {len(row)} values, for {len(names)} columns.")
        yield dict(zip(names, row, strict=True))
