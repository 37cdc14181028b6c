"""Slice keys and ids as text, so that a value is the same whichever file and type it came in."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.io.columns import values
from streammetrics.io.columns.arrays import text_array

# "NA" and "None" are not among these: they are a country and a common category.
ABSENT = ("", "NULL", "null", "NaN", "nan", "\\N", "<NA>", "#N/A")
_RESERVED = sorted({"true", "false", *map(str.lower, ABSENT)})
_NOT_CANONICAL = r"^\s|\s$|\.0$|[\xa0\x{200b}\pM\x{1100}-\x{11ff}]"  # odd spaces, letters in parts


def keys(column: pa.Array, field: str) -> pa.Array:
    """1, 1.0 and "1" are the key "1". "01" is another, as postcodes need.

    >>> keys(text_array(["1.0", "01", " uk", "TRUE", ""]), "key").to_pylist()
    ['1', '01', 'uk', 'true', None]
    """
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = values.as_text(column, field)
    encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, ids(encoded.dictionary), safe=False)


def ids(column: pa.Array) -> pa.Array:
    """`keys`, for values that seldom repeat."""
    if pa.types.is_nested(column.type):
        column = values.as_text(column, "id")
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if values.is_text(column.type) and not _may_need_normalizing(column):
        return column
    if pa.types.is_float32(column.type):  # as float64, its 0.1 would gain digits
        column = column.cast(pa.string()).cast(pa.float64())
    spellings = [values.spelling(value) for value in column.to_pylist()]
    return values.with_nulls(text_array(spellings), ABSENT, verbatim=True)


def _may_need_normalizing(text: pa.Array) -> bool:
    data = text.cast(pa.large_binary())
    _, edges, letters = data.buffers()
    if not len(text):
        return False
    ends = np.frombuffer(edges, np.int64, len(text) + 1, 8 * data.offset)
    if np.diff(ends).min() <= max(map(len, _RESERVED)):
        reserved = text_array(_RESERVED).cast(text.type)
        if pc.any(pc.is_in(pc.ascii_lower(text), reserved)).as_py():
            return True
    if not text.null_count and _are_plain_words(np.frombuffer(letters, np.uint8), ends):
        return False
    return pc.any(pc.match_substring_regex(text, _NOT_CANONICAL), min_count=0).as_py()


def _are_plain_words(letters: np.ndarray, ends: np.ndarray) -> bool:
    """Most keys and ids are, and pass before a regular expression could even be compiled."""
    used = letters[ends[0] : ends[-1]].view(np.int8)  # bytes beyond ASCII are negative
    return bool(used.min() > ord(" ") and not (letters[ends[1:] - 2] == ord(".")).any())
