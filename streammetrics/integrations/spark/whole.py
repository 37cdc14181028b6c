"""One state for a whole data frame, merged in a tree."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streammetrics.core import errors
from streammetrics.integrations.shards import FAN_IN, Plan, merged, merged_bytes
from streammetrics.integrations.spark.columns import STATE, by_position, header_of, selected, sql
from streammetrics.io.names import ColumnError

Batches = Iterable[pa.RecordBatch]

_OUR_ERROR = re.compile(r"^streammetrics\.[\w.]+\.(\w+Error): (.*)$", re.MULTILINE)


def evaluate(frame: Any, template: Any = None, **options: Any) -> Any:
    """The state that one process would reach on all the rows, whatever the partitioning.

    `template` is an accumulator whose settings to use, and `options` name the columns, as those of
    `io.job.Job` do: `label`, `score`, `weight`, `by`, `time` with `window`, and so on. Incomplete
    rows are skipped and counted::

        evaluate(frame, BinaryMetrics(threshold=0.05), label="click", score="pctr").roc_auc()
    """
    return run(frame, Plan.of(header_of(frame), template, options))


def run(frame: Any, plan: Plan) -> Any:
    return plan.total(_roots(partition_states(frame, plan), plan.kinds))


def merge(states: Any, kinds: Sequence[type] = ()) -> Any:
    """One state for all the rows of a data frame that `evaluate_by` or `merge_by` gave.

    `kinds` is as for `from_bytes`::

        merge(spark.read.parquet("daily").where("campaign = 7")).report()
    """
    saved = by_position(states, [state_column(states)], [STATE])
    total = merged(_roots(_merged_in_partitions(saved, kinds), kinds), kinds)
    if total is None:
        raise errors.StreamMetricsError("There are no states to merge: the data frame is empty.")
    return total


def partition_states(frame: Any, plan: Plan) -> Any:
    """A row for each partition that has events. These are all that cross the network."""

    def count(batches: Batches) -> Iterator[pa.RecordBatch]:
        yield from _as_row(plan.count(batches))

    return selected(frame, plan).mapInArrow(count, f"{STATE} binary")


def state_column(states: Any) -> int:
    if STATE not in header_of(states):
        raise ColumnError(f"There is no column {STATE!r}, in which evaluate_by puts the states.")
    return states.columns.index(STATE)


def states_in(batches: Batches) -> Iterator[bytes | None]:
    return (value.as_py() for batch in batches for value in batch.column(STATE))


def _as_row(saved: bytes | None) -> Iterator[pa.RecordBatch]:
    if saved is not None:
        yield pa.record_batch({STATE: pa.array([saved], pa.binary())})


def _merged_in_partitions(states: Any, kinds: Sequence[type]) -> Any:
    def add(batches: Batches) -> Iterator[pa.RecordBatch]:
        yield from _as_row(merged_bytes(states_in(batches), kinds))

    return states.mapInArrow(add, f"{STATE} binary")


def _roots(states: Any, kinds: Sequence[type]) -> list[bytes]:
    """At most FAN_IN states, which add up to these.

    A state's branch follows from its partition, so a retried task sends it the same way. Spark's
    adaptive execution joins branches that are small.
    """
    branched = states.withColumn("branch", sql().spark_partition_id() % FAN_IN)
    roots = _merged_in_partitions(branched.repartition("branch").select(STATE), kinds)
    try:
        return [bytes(row[0]) for row in roots.collect()]
    except errors.import_extra("pyspark.errors", "spark").PythonException as failure:
        if not (ours := _OUR_ERROR.findall(str(failure))):
            raise
        name, message = ours[-1]  # a task's error arrives only as the text of its traceback
        kind = {"MergeError": errors.MergeError, "StateError": errors.StateError}.get(name)
        raise (kind or errors.StreamMetricsError)(message) from None
