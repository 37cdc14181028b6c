"""A data frame with a state for each key, for when there are too many keys for the driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

import streammetrics as sm
from streammetrics.core.errors import StreamMetricsError
from streammetrics.integrations.shards import BoundJob, chunks, merge_states
from streammetrics.integrations.spark.columns import (
    STATE,
    by_position,
    columns_of,
    header_of,
    select_columns,
    sql,
)
from streammetrics.integrations.spark.whole import (
    Batches,
    check_names,
    check_sample,
    state_column,
)
from streammetrics.io.columns.names import ColumnError, find_column, marked

_STATES_IN_BATCH = 1024


def evaluate_by(
    frame: Any,
    template: Any = None,
    *,
    by: str | Sequence[str],
    figures: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """A lazy data frame of the `by` columns, `count`, `skipped`, the metrics and `state_bytes`.

    The other arguments are those of `evaluate`. Every key has the template's full resolution, and
    there is no limit on keys. It reads the first rows at once, to check what the columns mean.
    An undefined metric is null. `figures` names the ones to give::

        evaluate_by(frame, BinaryMetrics(), by=["day", "campaign"]).write.parquet("daily")
    """
    bound = BoundJob.of(header_of(frame), template, options)
    keys, titles = _key_columns(frame, by)
    rows = select_columns(frame, bound, keys)
    schema = rows.schema[len(bound.found) :].add(STATE, "binary")

    def count(batches: Batches) -> Iterator[pa.RecordBatch]:
        with bound.naming_columns():
            for chunk in chunks(batches):
                yield from _states_by_key(bound, bound.select(chunk))

    names = list(bound.job.new_state().figures(figures))
    merged = _merge_by_key(rows.mapInArrow(count, schema), titles, names, bound.job.kinds)
    check_names(frame, bound)
    check_sample(frame, bound)
    return merged


def merge_by(
    states: Any,
    by: str | Sequence[str],
    *,
    figures: Sequence[str] | None = None,
    kinds: Sequence[type] = (),
) -> Any:
    """Roll what `evaluate_by` gave up to other keys, with no need of the events.

    It reads one state at once, to learn which metrics there are. `kinds` is as for `from_bytes`::

        merge_by(spark.read.parquet("daily").withColumn("month", trunc("day", "MM")), "month")
    """
    column, (keys, titles) = state_column(states), _key_columns(states, by)
    rows = by_position(states, [*keys, column], [*(f"k{at}" for at in range(len(keys))), STATE])
    rows = rows.dropna(subset=STATE)
    first = rows.select(STATE).first()
    names = list(
        figures or () if first is None else sm.from_bytes(first[0], kinds).figures(figures)
    )
    return _merge_by_key(rows, titles, names, kinds)


def _key_columns(frame: Any, by: str | Sequence[str]) -> tuple[list[int], list[str]]:
    """Their positions and their names."""
    if not by:
        raise StreamMetricsError(
            marked("by") + " names no column. For one state, call evaluate or merge."
        )
    columns, header = columns_of(frame), header_of(frame)
    keys = [find_column(header, name, "by") for name in ([by] if isinstance(by, str) else by)]
    for name, kind, _ in map(columns.__getitem__, keys):
        if kind.typeName() in ("array", "map", "struct"):
            raise ColumnError(
                f"{name!r} has several values a row, so it cannot be a key. "
                "Name a part of it, such as window.start."
            )
    return keys, [header[index] for index in keys]


def _states_by_key(bound: BoundJob, chunk: pa.Table) -> Iterator[pa.RecordBatch]:
    """A chunk is checked once, and each key's state then takes its own rows."""
    template = bound.job.new_state()
    check = template.check if bound.job.trials is None else template.check_counts
    events = check(**bound.clean(chunk))
    keys = chunk.column_names[len(bound.found) :]
    numbered = chunk.select(keys).append_column("rows", pa.array(np.arange(len(chunk))))
    groups = numbered.group_by(keys, use_threads=False).aggregate([("rows", "list")])
    for some in groups.to_batches(_STATES_IN_BATCH):
        saved = []
        for rows in some.column("rows_list"):
            state = template.empty()
            state.add(events.take(rows.values.to_numpy()))
            saved.append(state.to_bytes())
        yield some.select(keys).append_column(STATE, pa.array(saved, pa.binary()))


def _merge_by_key(rows: Any, titles: list[str], figures: list[str], kinds: Sequence[type]) -> Any:
    """`rows` has the keys and then a state. `titles` are the keys' names in the result."""
    columns = {"count": "long", "skipped": "long", **dict.fromkeys(figures, "double")}
    columns[STATE] = "binary"
    for title in titles:
        if title.lower() in columns:
            raise ColumnError(f"The result has its own column {title!r}. Rename that key.")
    keys, schema = rows.columns[:-1], rows.schema[:-1]
    for name, kind in columns.items():
        schema = schema.add(name, kind)

    def describe(key: pa.RecordBatch, state: Any) -> pa.RecordBatch:
        values = pa.array(list(state.figures(figures).values()), pa.float64(), from_pandas=True)
        arrays = [
            *key.columns,
            pa.array([state.count]),
            pa.array([state.skipped]),
            *(values[at : at + 1] for at in range(len(values))),
            pa.array([state.to_bytes()], pa.binary()),
        ]
        return pa.record_batch(arrays, [*keys, *columns])

    def add(batches: Batches) -> Batches:
        for key, saved in _runs(batches, keys):
            yield describe(key, merge_states(saved, kinds))

    # Spark's own window marks where each key starts, so it also decides which keys are equal.
    rank = sql().expr(f"row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY {keys[0]})")
    return rows.withColumn("rank", rank).mapInArrow(add, schema).toDF(*titles, *columns)


def _runs(batches: Batches, keys: list[str]) -> Iterator[tuple[pa.RecordBatch, Iterator[bytes]]]:
    """Each key as one row, and its states, which are never all in memory."""

    def numbered() -> Iterator[tuple[int, pa.RecordBatch, int]]:
        run = 0
        for batch in batches:
            for row, rank in enumerate(batch.column("rank").to_pylist()):
                run += rank == 1
                yield run, batch, row

    for _, places in groupby(numbered(), itemgetter(0)):
        _, batch, row = first = next(places)
        states = (batch.column(STATE)[row].as_py() for _, batch, row in chain([first], places))
        yield batch.select(keys).take([row]), states
