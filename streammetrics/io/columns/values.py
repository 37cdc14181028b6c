"""Arrow columns as people write them, turned into the labels and numbers that they stand for.

Nothing here calls `pa.array`, `pa.scalar` or `to_numpy`: each imports pandas where it is installed,
which would add half to the time that a small report takes.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streammetrics.core.columns import as_column
from streammetrics.core.errors import InputError
from streammetrics.io.columns import nested
from streammetrics.io.columns.arrays import mask, text_array

Label = int | float | str

MISSING = frozenset(
    ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "-", "--", ".", "\\n",
     "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "\N{EN DASH}", "\N{EM DASH}")
)  # fmt: skip
_TRUTH_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}
_SPACES = " \t\r\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"
_PADDING = _SPACES + "\"'"
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0")
_MINUS = "\N{MINUS SIGN}"
_GROUPING = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"^[-+{_MINUS}]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_GROUPING}][0-9]{{3}})+)"
    rf"([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+|[{_GROUPING}]?%)?$"
    for mark, other in _OTHER_MARK.items()
}
_MARKS_SWAPPED = bytes.maketrans(b".,", b",.")
_MARK_SAMPLE_ROWS = 200
FIRST_ROWS = 16


def is_number(text: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(re.match(pattern, text.strip(_PADDING)) for pattern in _NUMBER.values())


def parse_label(text: str) -> Label:
    """The label that a cell or an option spells.

    >>> [parse_label(text) for text in ("TRUE", "no", "1.0", "2", " spam ", "tensor(1)")]
    [1, 0, 1, 2, 'spam', 1]
    """
    text = _without_wrapper(text.strip(_PADDING))
    if re.fullmatch(rf"[-+{_MINUS}]?[0-9]{{1,15}}([.,][0-9]*)?([eE][-+]?[0-9]{{1,2}})?", text):
        number = float(text.replace(",", ".").replace(_MINUS, "-"))
        return int(number) if number.is_integer() else number
    return _TRUTH_VALUES.get(text.lower(), text)


def _without_wrapper(text: str) -> str:
    """`[1]` is 1 and `['cat']` is cat, but `[UNK]` and `(none)` are words of their own."""
    if text.endswith(("]", ")")) and not text.startswith("("):
        with suppress(nested.CellError):
            inner = nested.only_value(nested.parse_cell(text))
            inner = text if inner is None else str(inner)
            if is_number(inner) or inner.lower() in ("true", "false") or text[-2] in "'\"":
                return inner
    return text


def spelling(value: Any) -> str:
    """A cell as text that is the same whichever type a file gave it.

    >>> [spelling(value) for value in (7, 7.0, " 7.0", "07", True, "TRUE", None)]
    ['7', '7', '7', '07', 'true', 'true', '']
    """
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip(_SPACES))
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    if text.lower() in ("true", "false"):
        return text.lower()
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.removesuffix(" 00:00:00") if isinstance(value, datetime) else text


def with_nulls(text: pa.Array, absent: Iterable[str] = MISSING, verbatim: bool = False) -> pa.Array:
    """Null for each `absent` word. Unless `verbatim`, padding goes and letter case is ignored."""
    text = text if verbatim else pc.utf8_trim(text, _PADDING)
    words = text_array(sorted(absent)).cast(text.type)
    is_absent = pc.is_in(text if verbatim else pc.ascii_lower(text), words)
    return pc.if_else(is_absent, pa.nulls(len(text), text.type), text)


def labels(column: pa.Array, pos_label: Label | None = None, field: str = "y_true") -> Any:
    """A column of labels with one spelling for each, and null, None or NaN for a missing one."""
    if is_numeric(column.type):
        return column
    if (digits := _single_digits(column)) is not None:
        return digits
    text = as_text(column, field)
    encoded = text.dictionary_encode(null_encoding="encode")
    if not isinstance(pos_label, str) and nested.may_be_nested(encoded.dictionary):
        encoded = nested.unwrap(text, field).dictionary_encode(null_encoding="encode")
    # Beside a class with a name, such as "fraud", "none" is the other class.
    missing = MISSING - {"none"} if isinstance(pos_label, str) else MISSING
    parsed = [parse_label(text or "") for text in encoded.dictionary.to_pylist()]
    meant = [None if x != pos_label and str(x).lower() in missing else x for x in parsed]
    codes = as_column(encoded.indices, field)
    if all(label in (-1, 0, 1) for label in meant):
        return np.array(meant, np.int8).take(codes)
    if not any(isinstance(label, str) for label in meant):
        return np.array(meant, None if None not in meant else np.float64).take(codes)
    if all(isinstance(label, str) for label in meant):
        return pa.DictionaryArray.from_arrays(encoded.indices, text_array([*map(str, meant)]))
    return np.array(meant, object).take(codes)


def _single_digits(column: pa.Array) -> NDArray[np.uint8] | None:
    """Most text labels are 0 and 1, and then Arrow's buffer of characters is the column."""
    if not pa.types.is_string(column.type) or column.null_count or not len(column):
        return None
    _, offsets, characters = column.buffers()
    starts = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    if (np.diff(starts) != 1).any():
        return None
    digits = np.frombuffer(characters, np.uint8, len(column), starts[0]) - np.uint8(ord("0"))
    return digits if digits.max() < 10 else None


def decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """The decimal mark that the first rows of these columns prove, if they prove just one."""
    proven = set()
    for column in columns:
        if is_text(column.type):
            text = pc.utf8_trim(column[:_MARK_SAMPLE_ROWS], _PADDING)
            fits = {mark: _match(text, pattern) for mark, pattern in _NUMBER.items()}
            proven |= {m for m, other in _OTHER_MARK.items() if (fits[m] & ~fits[other]).any()}
    return proven.pop() if len(proven) == 1 else None


def number_columns(
    columns: Mapping[str, pa.Array], decimal: str | None
) -> dict[str, NDArray[np.float64]]:
    """Columns of one table, which share a decimal mark."""
    if decimal is None:
        with suppress(pa.ArrowInvalid):  # the usual case, where no mark need be sought
            return {field: _parse_plain(c, field, ".") for field, c in columns.items()}
        decimal = decimal_mark(columns.values())
    return {field: numbers(column, field, decimal) for field, column in columns.items()}


def numbers(column: pa.Array, field: str, decimal: str | None = None) -> NDArray[np.float64]:
    """A column as floats, with NaN for a missing value.

    `decimal` settles values such as 1,234, which read differently with each mark.

    >>> numbers(text_array(["0.5", "0,25", "12%", "NA"]), "y_score").tolist()
    [0.5, 0.25, 0.12, nan]
    """
    with suppress(pa.ArrowInvalid):
        return _parse_plain(column, field, decimal)
    text = with_nulls(as_text(column, field))
    with suppress(pa.ArrowInvalid):
        return _parse_plain(text, field, decimal)
    if nested.may_be_nested(text):
        text, decimal = with_nulls(nested.unwrap(text, field)), decimal or "."
        with suppress(pa.ArrowInvalid):
            return _parse_plain(text, field, decimal)
    return _parse_formatted(text, field, decimal)


def _parse_plain(column: pa.Array, field: str, decimal: str | None) -> NDArray[np.float64]:
    if pa.types.is_nested(column.type):
        column = nested.unwrap(column, field)
    if is_numeric(column.type):
        return _floats(column, field)
    text = as_text(column, field)
    if decimal == ",":  # swapped, so that a point between thousands fails to cast
        *layout, characters = text.buffers()
        buffers = [*layout, pa.py_buffer(characters.to_pybytes().translate(_MARKS_SWAPPED))]
        text = pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)
    _floats(text[:FIRST_ROWS], field)  # a cast that fails still goes through every row
    return _floats(text, field)


def _parse_formatted(text: pa.Array, field: str, decimal: str | None) -> NDArray[np.float64]:
    """Numbers with decimal commas, grouped digits or a percent sign."""
    fits = {mark: _match(text, pattern) for mark, pattern in _NUMBER.items()}
    present = as_column(text.is_valid(), field)
    _refuse_first(present & ~fits["."] & ~fits[","], text, field, "which is not a number")
    if decimal is None:
        _refuse_first(
            fits["."] & fits[","] & _match(text, ","),
            text,
            field,
            "where the comma could mark decimals or thousands",
            "Set {setting} to the decimal mark, ',' or '.'.",
        )
    result = np.full(len(text), np.nan)
    preferred = decimal or "."
    other = _OTHER_MARK[preferred]
    for mark, rows in ((preferred, fits[preferred]), (other, fits[other] & ~fits[preferred])):
        digits = text.filter(mask(rows))
        digits = pc.replace_substring_regex(digits, f"[{_OTHER_MARK[mark]}{_GROUPING}]", "")
        # An exponent, unlike a division, makes 7% the very float that 0.07 is.
        for old, new in ((mark, "."), (_MINUS, "-"), ("%", "e-2")):
            digits = pc.replace_substring(digits, old, new)
        result[rows] = _floats(digits, field)
    return result


def _refuse_first(
    wrong: NDArray[np.bool_], text: pa.Array, field: str, problem: str, remedy: str = ""
) -> None:
    if wrong.any():
        position = int(wrong.argmax())
        setting = "decimal" if remedy else ""
        value = text[position].as_py()
        raise InputError(field, value, problem, position, remedy, setting).among(wrong)


def _floats(column: pa.Array, field: str) -> NDArray[np.float64]:
    return as_column(column.cast(pa.float64(), safe=False), field)


def _match(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    found = pc.and_kleene(text.is_valid(), pc.match_substring_regex(text, pattern))
    return as_column(found, "matches")


def is_numeric(kind: pa.DataType) -> bool:
    """Whether NumPy can take a column of this type as it is."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def as_text(column: pa.Array, field: str) -> pa.Array:
    if is_text(column.type):
        return column
    if pa.types.is_nested(column.type) or isinstance(column, pa.FixedShapeTensorArray):
        column = nested.unwrap(column, field)
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        problem = f"of type {column.type}, where one number or word is needed"
        raise InputError(field, column[0].as_py(), problem, 0) from None
