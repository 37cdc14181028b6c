"""Values inside a cell: a list, a vector, a tensor, or JSON in a string.

A dotted name reaches them, and a number in it is an index from 0, as in `outputs.0.data.0`.
In a list of objects, a word picks the one with that "label" or "name": `output.POSITIVE.score`.
"""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.core.columns import as_column
from streammetrics.core.errors import InputError
from streammetrics.core.names import normalize_name
from streammetrics.io.columns.arrays import mask, text_array
from streammetrics.io.columns.names import ColumnError

_MAX_NAMES_SHOWN = 10
_MAX_VECTOR_SIZE = 1 << 20  # a sparse vector is made dense

# Numbers stay text, so that an id keeps its digits and a score is rounded once.
decode_json = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode

_CALL = r"(?:np\.\w+|(?:tf\.)?[tT]ensor|[aA]rray|DenseVector|WrappedArray|ArraySeq)\("
# A tuple has a comma: accountants write a negative number as (0.5).
_START = re.compile(rf"\s*(?:[\[{{]|\([^,]*,|{_CALL}|SparseVector\()")
_FLAT_LIST = r"\[ *-?\d[-+.\de]*(?:,? +-?\d[-+.\de]*|,-?\d[-+.\de]*)* *\]"
_FLAT = rf"^(?:{_FLAT_LIST}|{_CALL}(?:{_FLAT_LIST}|-?\d[-+.\de]*)(?:, \w+=[^\[\]]*)?\))$"
_CALLED = re.compile(rf"{_CALL}(.*?)(?:,\s*\w+=.*)?\)", re.DOTALL)  # as in ", device='cpu')"
_SPARSE = re.compile(r"\((\d+),\s*(\[[^\[\]]*\]),\s*(\[[^\[\]]*\])\)")
_SPARSE_CALL = re.compile(r"SparseVector\((\d+), (\{.*\})\)")
_SCALAR_CALL = re.compile(rf"{_CALL}([^,()\[\]]+)(?:,[^()]*)?\)")
_BARE_WORD = re.compile(r"""'[^']*'|"[^"]*"|[^\s,\[\]()]+""")
_NUMBERS = re.compile(r"[-+.\deE]+(?:\s*,\s*[-+.\deE]+)+\s*")
_NO_WORD = re.compile(r"[0-9]*|.*[.,*].*")  # a dotted name cannot spell it
_INDEX = re.compile(r"[0-9]{1,9}")


class Part(NamedTuple):
    """Where a dotted name leads: to a column, and then along `path` inside its cells."""

    column: int
    path: str


class CellError(ValueError):
    """A cell that does not give one value. The text goes on from "the cell is ..."."""

    def __init__(self, problem: str, value: Any = None) -> None:
        super().__init__(problem)
        self.value = value  # the list or object, if the cell could be read

    def remedy(self, name: str) -> str:
        """What to give in place of `name`."""
        if self.value is None:
            return ""
        paths = [name + path for path in islice(_paths(self.value), _MAX_NAMES_SHOWN + 1)]
        shown = [*paths[:_MAX_NAMES_SHOWN], *["..."] * (len(paths) > _MAX_NAMES_SHOWN)]
        if (numbers := _as_numbers(self.value)) is None:
            return f"Name one of its parts: {', '.join(map(repr, shown))}."
        is_distribution = min(numbers) >= 0 and math.isclose(sum(numbers), 1, abs_tol=0.02)
        if len(numbers) == 2 and is_distribution:
            return f"Name the positive class's, by its index from 0: {paths[1]!r} for class 1."
        # One of two logits is no score by itself, so this is not offered for them.
        each = f"If it has a score for each class, name them all: {','.join(shown)!r}."
        return each if len(numbers) == 2 else f"{each} Or else name one, such as {paths[0]!r}."


class NestedInputError(InputError):
    """A `CellError` in a batch. Only a caller that knows the column's name can give the remedy."""

    cause: CellError

    def naming(self, column: str) -> InputError:
        remedy = self.cause.remedy(column)
        return InputError(self.field, self.value, self.problem, self.position, remedy)


# Names


def find_parts(header: Sequence[str], wanted: Iterable[str | None]) -> dict[str, Part]:
    """The wanted names that are no column's, but start with one. They may be comma lists.

    >>> find_parts(["label", "model.output"], ["label", "Model.Output.1", "other.1"])
    {'Model.Output.1': Part(column=1, path='1')}
    """
    parts = {}
    entries = (entry for entry in wanted if entry and "." in entry and entry not in header)
    for name in (name.strip() for entry in entries for name in entry.split(",")):
        if "*" in name or _find(header, name):
            continue
        for dot in reversed([*re.finditer(r"\.(?=.)", name)]):
            if len(found := _find(header, name[: dot.start()])) == 1:
                parts[name] = Part(found[0], name[dot.end() :])
                break
    return parts


def _find(header: Sequence[str], name: str) -> list[int]:
    exact = [i for i, each in enumerate(header) if each == name]
    alike = normalize_name(name)
    return exact or [i for i, each in enumerate(header) if each and normalize_name(each) == alike]


def check_reached(has_value: Mapping[str, bool]) -> None:
    """Refuse a dotted name that led nowhere in any row, as a misspelt one does."""
    for name in (name for name, is_found in has_value.items() if not is_found):
        raise ColumnError(
            f"No row has a value at {name!r}. Check the name against a "
            "cell: its keys are case-sensitive, and indices start at 0."
        )


def note_reached(has_value: dict[str, bool], name: str, column: pa.Array) -> None:
    """Record whether a dotted name has led anywhere yet. No rows tell nothing."""
    if column.null_count < len(column):
        has_value[name] = True
    elif len(column):
        has_value.setdefault(name, False)


def has_index(name: str) -> bool:
    """Whether a dotted name has a number after a dot."""
    return any(map(_INDEX.fullmatch, name.split(".")[1:]))


def is_vector(fields: Collection[str]) -> bool:
    """Whether an object with these fields is a vector of Spark ML, which is read as a list."""
    return "type" in fields and {*fields} in (
        {"type", "values"},
        {"type", "size", "indices", "values"},
    )


# Columns


class Parts:
    """A header, and after its own names the wanted ones that reach inside its columns' cells."""

    def __init__(self, header: Sequence[str], wanted: Iterable[str | None]) -> None:
        self.added = find_parts(header, wanted)
        self.names = [*header, *self.added]
        self.places = [*(Part(index, "") for index in range(len(header))), *self.added.values()]

    def read(self, index: int, columns: Any, has_value: dict[str, bool]) -> Any:
        """The column of one of `names`, out of the header's `columns`, which go by index."""
        name, (column, path) = self.names[index], self.places[index]
        found = reach(columns[column], path, name)
        if name in self.added:
            note_reached(has_value, name, found)
        return found


def reach(column: pa.Array | pa.ChunkedArray, path: str, field: str) -> pa.Array:
    """What lies at `path` in each cell, or null where nothing does.

    >>> reach(text_array(["[0.9 0.1]", "(2,[0],[1.0])", "[]"]), "1", "y_score").to_pylist()
    ['0.1', '0', None]
    """
    if not path:
        return column
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    step, _, rest = path.partition(".")
    if (lists := _as_lists(column)) is not None and _INDEX.fullmatch(step):
        return reach(_take_item(lists, int(step)), rest, field)
    if pa.types.is_struct(column.type) and column.type.get_field_index(step) >= 0:
        return reach(pc.struct_field(column, step), rest, field)
    return _map_cells(column, field, lambda cell: _as_cell(follow(cell, path)))


def unwrap(column: pa.Array, field: str) -> pa.Array:
    """The one value in each cell of a column that may hold lists, or text that spells them."""
    lists = _as_lists(column)
    if lists is not None and (pc.max(pc.list_value_length(lists)).as_py() or 0) <= 1:
        inner = reach(lists, "0", field)
        if not pa.types.is_nested(inner.type):
            return inner
    return _map_cells(column, field, lambda cell: _as_cell(only_value(parse_cell(cell))))


def may_be_nested(text: pa.Array) -> bool:
    """Whether any of this text starts as a list or an object does."""
    found = pc.match_substring_regex(text, "^" + _START.pattern)
    return pc.any(found, min_count=0).as_py()


def _as_lists(column: pa.Array) -> pa.Array | None:
    """The column as Arrow lists, if that takes no work on each cell."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    kind = column.type
    if pa.types.is_struct(kind) and is_vector(kind.names):
        is_dense = as_column(pc.struct_field(column, "type").drop_null(), "type").all()
        return _as_lists(pc.struct_field(column, "values")) if is_dense else None
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        if not pc.all(pc.match_substring_regex(column, _FLAT)).as_py():
            return None
        numbers = pc.replace_substring_regex(column, rf"^{_CALL}|, [a-z]\w*=.*", "")
        return pc.ascii_split_whitespace(
            pc.ascii_trim(pc.replace_substring(numbers, ",", " "), "[]) ")
        )
    if pa.types.is_fixed_size_list(kind):
        return column.cast(pa.large_list(kind.value_type))
    return column if pa.types.is_list(kind) or pa.types.is_large_list(kind) else None


def _take_item(lists: pa.Array, index: int) -> pa.Array:
    """`pc.list_element`, but with null for a list that is too short."""
    offsets = as_column(lists.offsets, "offsets").astype(np.int64)
    places = offsets[:-1] + index
    is_there = (places < offsets[1:]) & as_column(lists.is_valid(), "lists")
    buffers = [mask(is_there).buffers()[1], pa.py_buffer(places)]
    return lists.values.take(pa.Array.from_buffers(pa.int64(), len(places), buffers))


def _map_cells(column: pa.Array, field: str, read: Callable[[Any], str | None]) -> pa.Array:
    cells, texts = column.to_pylist(maps_as_pydicts="lossy"), []
    try:
        for cell in cells:
            texts.append(read(cell))
    except CellError as cause:
        error = NestedInputError(field, cell, str(cause), len(texts), cause.remedy("NAME"))
        error.cause = cause
        raise error from None
    return text_array(texts)


def _as_cell(value: Any) -> str | None:
    if isinstance(value, list | dict):  # `unwrap` judges it, once the column's role is known
        return json.dumps(value, default=str)
    return None if value is None else str(value)


# Single cells


def follow(value: Any, path: str) -> Any:
    """What lies at a dotted `path`, or None. A key may itself hold dots.

    >>> follow({"body": '{"predictions": [{"score": 0.9}]}'}, "body.predictions.0.score")
    '0.9'
    """
    while path and value is not None:
        is_bare_list = isinstance(value, str) and _NUMBERS.fullmatch(value)  # SageMaker's CSV
        value = value.split(",") if is_bare_list else parse_cell(value)
        step, _, path = path.partition(".")
        if isinstance(value, dict):
            while path and step not in value:
                more, _, path = path.partition(".")
                step += "." + more
            value = value.get(step)
        elif isinstance(value, list) and _INDEX.fullmatch(step) and int(step) < len(value):
            value = value[int(step)]
        else:
            value = _by_name(value).get(step)
    return value


def _by_name(value: Any) -> dict[str, Any]:
    """The objects of a list, if each has a word of its own as its "label" or "name"."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        named = {str(item.get("label", item.get("name", ""))): item for item in value}
        if len(named) == len(value) and not any(map(_NO_WORD.fullmatch, named)):
            return named
    return {}


def only_value(value: Any) -> Any:
    """A value without the lists of one around it. An empty list is None."""
    inner = _densify(value)
    while isinstance(inner, list) and len(inner) <= 1:
        inner = inner[0] if inner else None
    if isinstance(inner, list | dict):
        held = f"a list of {len(inner):,} values" if isinstance(inner, list) else "an object"
        raise CellError(f"{held}, where one value is needed", _densify(value))
    return inner


def parse_cell(cell: Any) -> Any:
    """The list, object or single value that text spells. Other cells stay as they are.

    >>> [parse_cell(text) for text in ("tensor([0.5, 1.], device='cpu')", "[[1 2]]", "spam")]
    [['0.5', '1.'], [['1', '2']], 'spam']
    """
    if not isinstance(cell, str) or not _START.match(cell):
        return _densify(cell)
    try:
        return _densify(_parse_text(cell.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise CellError("which is not a whole list or object") from None


def _parse_text(text: str) -> Any:
    with suppress(ValueError):
        return decode_json(text)
    if sparse := _SPARSE.fullmatch(text):
        return _dense(sparse[1], decode_json(sparse[2]), decode_json(sparse[3]))
    if sparse := _SPARSE_CALL.fullmatch(text):
        entries = dict(ast.literal_eval(sparse[2]))
        return _dense(sparse[1], entries.keys(), entries.values())
    if called := _CALLED.fullmatch(text):
        text = f"[{called[1]}]" if text.startswith(("WrappedArray", "ArraySeq")) else called[1]
    text = _SCALAR_CALL.sub(r"\1", text)
    if "{" in text:
        return ast.literal_eval(text)
    words = _BARE_WORD.findall(text)
    if "..." in words:  # NumPy and torch leave out the middle of a long array
        raise ValueError
    return decode_json(_as_json(text, words))


def _as_json(text: str, words: list[str]) -> str:
    """NumPy writes no commas, and its words, such as `1.` and `nan`, are not JSON's."""
    marks = _BARE_WORD.sub("0", text).replace(",", " ").replace("(", "[").replace(")", "]")
    layout = re.sub(r"(?<=[0\]])\s+(?=[0\[])", ",", marks).replace("0", "%s")
    return layout % tuple(json.dumps(word.strip("'\"")) for word in words)


def _densify(value: Any) -> Any:
    if not isinstance(value, dict) or not is_vector(value) or str(value["type"]) not in ("0", "1"):
        return value
    if str(value["type"]) == "1":
        return value["values"]
    try:
        return _dense(value["size"], value["indices"], value["values"])
    except (ValueError, TypeError, KeyError):
        raise CellError("which is not a valid sparse vector") from None


def _dense(size: Any, indices: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    if int(size) > _MAX_VECTOR_SIZE:
        raise ValueError
    dense: list[Any] = ["0"] * int(size)
    for index, value in zip(map(int, indices), values, strict=True):
        if not 0 <= index < len(dense):
            raise ValueError
        dense[index] = value
    return dense


def _paths(value: Any) -> Iterator[str]:
    """The way to each single value, as it goes on from a name."""
    if len(named := _by_name(value)) > 1:  # classes come sorted by score, so an index would mislead
        yield from [".0.label"] * ("label" in value[0])
        for name in sorted(named):
            paths = (path for path in _paths(named[name]) if path not in (".label", ".name"))
            yield from (f".{name}{path}" for path in paths)
    elif isinstance(value, list | dict):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from (f".{step}{path}" for path in _paths(inner))
    else:
        yield ""


def _as_numbers(value: Any) -> list[float] | None:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    with suppress(ValueError, TypeError):
        return [*map(float, value)] if isinstance(value, list) else None
    return None
