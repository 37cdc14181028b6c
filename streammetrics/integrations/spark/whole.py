"""One state for a whole data frame, merged in a tree."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa

from streammetrics.core import errors
from streammetrics.integrations.shards import (
    BoundJob,
    check_probes,
    merge_states,
    merge_to_bytes,
)
from streammetrics.integrations.spark.columns import (
    STATE,
    by_position,
    header_of,
    select_columns,
    sql,
)
from streammetrics.io.columns.names import ColumnError
from streammetrics.io.job.evidence import find_doubts

Batches = Iterator[pa.RecordBatch]

BRANCHES = 8  # each starts Python, even if it is empty, in every micro-batch
_SCHEMA = f"{STATE} binary"
_SAMPLE_BATCHES = 10  # of 10,000 rows, by default
_OUR_ERROR = re.compile(r"^streammetrics\.[\w.]+\.(\w+Error): (.*)$", re.MULTILINE)


def evaluate(frame: Any, template: Any = None, **options: Any) -> Any:
    """The state that one process would reach on all the rows, whatever the partitioning.

    `template` is an accumulator whose settings to use, and `options` name the columns, as those of
    `io.job.Job` do: `label`, `score`, `weight`, `by`, `time` with `window`, and so on. Incomplete
    rows are skipped and counted::

        evaluate(frame, BinaryMetrics(threshold=0.05), label="click", score="pctr").roc_auc()
    """
    bound = BoundJob.of(header_of(frame), template, options)
    check_names(frame, bound)
    return bound.check_meaning(run(frame, bound))


def check_names(frame: Any, bound: BoundJob) -> None:
    """Refuse a dotted name that leads nowhere. The first partition mostly settles it."""

    def probe(batches: Batches) -> Batches:
        yield pa.record_batch({"found": [json.dumps(bound.probe(batches))]})

    if bound.paths:
        probes = select_columns(frame, bound).mapInArrow(probe, "found string")
        with _raising_our_errors():
            rows = (row for read in (probes.limit(1), probes) for row in read.collect())
            check_probes(json.loads(row[0]) for row in rows)


def check_sample(frame: Any, bound: BoundJob) -> None:
    """Doubt the columns as `evaluate` does, but read every row only if the first raise a doubt."""

    def count(batches: Batches) -> Batches:
        yield from _as_row(bound.count(islice(batches, _SAMPLE_BATCHES)))

    with _raising_our_errors():
        rows = select_columns(frame, bound).mapInArrow(count, _SCHEMA).take(1)
    if any(find_doubts(bound.job, bound.total(bytes(row[0]) for row in rows))):
        bound.check_meaning(run(frame, bound))


def run(frame: Any, bound: BoundJob) -> Any:
    def count(batches: Batches) -> Batches:
        yield from _as_row(bound.count(batches))

    return bound.total(
        _roots(select_columns(frame, bound).mapInArrow(count, _SCHEMA), bound.job.kinds)
    )


def merge(states: Any, kinds: Sequence[type] = ()) -> Any:
    """One state for all the rows of a data frame that `evaluate_by` or `merge_by` gave.

    `kinds` is as for `from_bytes`::

        merge(spark.read.parquet("daily").where("campaign = 7")).report()
    """
    saved = by_position(states, [state_column(states)], [STATE])
    total = merge_states(_roots(saved.mapInArrow(_new_merger(kinds), _SCHEMA), kinds), kinds)
    if total is None:
        raise errors.StreamMetricsError("There are no states to merge: the data frame is empty.")
    return total


def state_column(states: Any) -> int:
    if STATE not in header_of(states):
        raise ColumnError(f"There is no column {STATE!r}, in which evaluate_by puts the states.")
    return states.columns.index(STATE)


def states_in(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes | None]:
    return (value.as_py() for batch in batches for value in batch.column(STATE))


def _as_row(saved: bytes | None) -> Batches:
    if saved is not None:
        yield pa.record_batch({STATE: pa.array([saved], pa.binary())})


def _new_merger(kinds: Sequence[type]) -> Callable[[Batches], Batches]:
    return lambda batches: _as_row(merge_to_bytes(states_in(batches), kinds))


def _roots(states: Any, kinds: Sequence[type]) -> list[bytes]:
    """At most BRANCHES states, which add up to these.

    A state's branch follows from its partition, so a retried task sends it the same way.
    """
    branches = states.withColumn("source", sql().spark_partition_id()).repartition(
        BRANCHES, "source"
    )
    with _raising_our_errors():
        return [bytes(row[0]) for row in branches.mapInArrow(_new_merger(kinds), _SCHEMA).collect()]


@contextmanager
def _raising_our_errors() -> Iterator[None]:
    try:
        yield
    except errors.import_extra("pyspark.errors", "spark").PythonException as failure:
        if not (ours := _OUR_ERROR.findall(str(failure))):
            raise
        name, message = ours[-1]  # a task's error arrives only as the text of its traceback
        kind = {"MergeError": errors.MergeError, "StateError": errors.StateError}.get(name)
        raise (kind or errors.StreamMetricsError)(message) from None
