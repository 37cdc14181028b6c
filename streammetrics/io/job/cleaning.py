"""From a batch of columns, as people write them, to a state's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streammetrics.core.columns import as_column, factorize
from streammetrics.core.inputs import WEIGHT
from streammetrics.io.columns import classes as class_names
from streammetrics.io.columns import dates, keys, values
from streammetrics.io.job import scores
from streammetrics.io.job.plan import Plan

Columns = Mapping[str, pa.Array | pa.ChunkedArray]


class Cleaned(dict[str, Any]):
    """A batch as a state's keyword arguments."""

    rounded = 0  # how many of its scores were just outside 0 to 1


def clean(plan: Plan, columns: Columns) -> Cleaned:
    """The columns of `roles`, as the state's keyword arguments. Safe on any thread."""
    arrays = {
        field: one_array(
            _decode_text(column) if plan.type_of(field) in ("number", "row") else column
        )
        for field, column in columns.items()
        if field not in plan.conditions
    }
    time = arrays.pop("time", None)
    cleaned = Cleaned(
        _clean_labels(plan, _pop(plan, arrays, "binary"), _pop(plan, arrays, "class"))
    )
    for field, column in _pop(plan, arrays, "key").items():
        cleaned[field] = column if plan.is_typed else keys.keys(column, field)
    if "id" in arrays:
        cleaned["id"] = keys.ids(arrays.pop("id"))
    for field, column in list(arrays.items()):  # a cell may hold a whole row of scores
        if pa.types.is_nested(column.type) and plan.type_of(field) == "row":
            cleaned[field] = arrays.pop(field)
    scored = [each.name for each in plan.inputs if each.role in ("score", "versus")]
    score_fields = [field for field in arrays if field.partition("[")[0] in scored]
    if plan.score_type == "percent":
        arrays |= {field: scores.strip_percent_signs(arrays[field]) for field in score_fields}
    cleaned |= values.number_columns(arrays, plan.decimal)
    for field in score_fields:
        _clean_scores(plan, cleaned, field)
    if plan.score_type == "confidence" and score_fields:
        _convert_confidences(plan, cleaned, score_fields)
    if WEIGHT in cleaned:
        cleaned[WEIGHT] = _clean_weights(plan, cleaned)
    if time is not None:
        cleaned["time"] = dates.parse_times(time, plan.time_format).view("M8[us]")
    return _gather(plan, cleaned)


def _decode_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Numbers in text read the same whether or not they came as categories."""
    is_coded = pa.types.is_dictionary(column.type) and values.is_text(column.type.value_type)
    return column.cast(column.type.value_type) if is_coded else column


def _clean_scores(plan: Plan, cleaned: Cleaned, field: str) -> None:
    column = cleaned[field] / 100 if plan.score_type == "percent" else cleaned[field]
    if plan.score_type == "confidence":
        column = scores.scale_confidences(column)
    if plan.has_probabilities:
        column, rounded = scores.clip_rounding(column)
        cleaned.rounded += rounded
    cleaned[field] = column


def _convert_confidences(plan: Plan, cleaned: Cleaned, fields: list[str]) -> None:
    positive, name = 1 if plan.positive is None else plan.positive, plan.by_role["prediction"].name
    for i, field in enumerate(fields):
        if plan.compares_confidences:  # no state will see these predictions, to check them
            predictions = cleaned.pop(part := f"{name}[{i}]")
            labels = cleaned.get(plan.by_role["label"].name, [])
            is_missing = scores.check_predictions(predictions, labels, positive, part)
            cleaned[field] = np.where(is_missing, np.nan, cleaned[field])
        else:
            predictions = cleaned[name]
        cleaned[field] = scores.from_confidence(cleaned[field], predictions, positive)


def _pop(plan: Plan, columns: dict[str, pa.Array], kind: str) -> dict[str, pa.Array]:
    return {field: columns.pop(field) for field in list(columns) if plan.type_of(field) == kind}


def _clean_labels(
    plan: Plan, binary: dict[str, pa.Array], classes: dict[str, pa.Array]
) -> dict[str, Any]:
    def stays(column: pa.Array) -> bool:
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        return plan.keeps_text or (plan.is_typed and not values.is_text(kind))

    cleaned = {
        field: column if stays(column) else values.labels(column, plan.positive, field)
        for field, column in binary.items()
    }
    if all(map(stays, classes.values())):
        return cleaned | classes
    return cleaned | class_names.class_columns(classes, plan.known_classes, plan.aliases)


def _clean_weights(plan: Plan, cleaned: Cleaned) -> Any:
    """A row that is skipped for lack of a label or a score may lack its weight too."""
    weights = cleaned[WEIGHT]
    if len(rows := np.flatnonzero(np.isnan(weights))):
        weights = weights.copy()
        for field, column in cleaned.items():
            is_nested = isinstance(column, pa.Array) and pa.types.is_nested(column.type)
            if field != WEIGHT and plan.type_of(field) not in ("key", "id") and not is_nested:
                codes, _ = factorize(as_column(column, field)[rows], field)
                weights[rows[codes < 0]] = 0.0
    return weights


def _gather(plan: Plan, cleaned: Cleaned) -> Cleaned:
    """Put the parts of each argument together: a key as a tuple, and a row as a matrix."""
    for each in plan.inputs:
        parts = [cleaned.pop(x) for x in list(cleaned) if x.startswith(f"{each.name}[")]
        if parts:
            cleaned[each.name] = tuple(parts) if each.type == "key" else np.column_stack(parts)
        if parts and each.role == "score" and plan.has_classes:
            if plan.applies_softmax:
                cleaned[each.name] = class_names.softmax(cleaned[each.name])
            if plan.column_order:
                cleaned[each.name] = cleaned[each.name].take(plan.column_order, axis=1)
    return cleaned


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column in one piece."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
