"""The columns of a Spark data frame that a job reads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from streammetrics.core.errors import StreamMetricsError, import_extra
from streammetrics.integrations.shards import BoundJob, check_frame

STATE = "state_bytes"


class Column(NamedTuple):
    name: str
    kind: Any
    path: tuple[str, ...]


def sql() -> Any:
    """Spark's column functions."""
    return import_extra("pyspark.sql.functions", "spark")


def columns_of(frame: Any) -> list[Column]:
    """A frame's columns, and after them the fields of its structs, as in `model.score`."""
    check_frame(frame, "isStreaming", "a Spark data frame")
    version = frame.sparkSession.version
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (3, 5):
        raise StreamMetricsError(f"This needs Spark 3.5 or later, but the session runs {version}.")
    if frame.isStreaming:
        raise StreamMetricsError(
            "This data frame is a stream. Pass a MonitorSink to writeStream.foreachBatch."
        )
    found = [Column(f.name, f.dataType, (f"c{at}",)) for at, f in enumerate(frame.schema)]
    for name, kind, path in found:  # it grows, so this reaches structs within structs
        if kind.typeName() == "struct":
            found += [Column(f"{name}.{f.name}", f.dataType, (*path, f.name)) for f in kind]
    return found


def header_of(frame: Any) -> list[str]:
    return [column.name for column in columns_of(frame)]


def by_position(frame: Any, indices: Sequence[int], names: Sequence[str]) -> Any:
    """Some columns under new names. Their own may be repeated, or hold dots and backticks."""
    columns = columns_of(frame)
    numbered = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))
    wanted = (reduce(getitem, columns[index].path, numbered) for index in indices)
    return numbered.select(*wanted).toDF(*names)


def select_columns(frame: Any, bound: BoundJob, keys: Sequence[int] = ()) -> Any:
    """The job's columns in order, and then those at `keys`, as k0, k1 and so on."""
    names = [f"f{at}" for at in range(len(bound.found))] + [f"k{at}" for at in range(len(keys))]
    frame = by_position(frame, [*bound.found.values(), *keys], names)
    roles = bound.job.roles()
    for (name, index), field in zip(bound.found.items(), frame.schema, strict=False):
        if type(field.dataType).__name__ == "VectorUDT":
            is_row = roles[name].type == "row" or name in bound.paths
            scores = _scores(field.name, bound.header[index], is_row, bound.job.positive)
            frame = frame.withColumn(field.name, scores)
    return frame


def _scores(name: str, title: str, is_row: bool, pos_label: Any) -> Any:
    """Spark ML's vector of class scores: whole, or for two classes the score of class 1."""
    from pyspark.ml.functions import vector_to_array

    f = sql()
    scores = f.when(f.col(name).isNotNull(), vector_to_array(f.col(name)))
    if is_row:
        return scores
    if pos_label not in (None, 1):
        raise StreamMetricsError(
            f"{title!r} is a vector, and the positive label is not 1. "
            "Select that label's score with pyspark.ml.functions.vector_to_array."
        )
    refusal = f"{title!r} does not hold two scores. For more classes, use MulticlassMetrics."
    return f.when(f.size(scores) > 2, f.raise_error(f.lit(refusal))).otherwise(scores[1])
