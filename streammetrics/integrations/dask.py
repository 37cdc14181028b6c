"""Evaluate a Dask data frame, or Dask arrays, on any of Dask's schedulers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streammetrics.core.errors import StreamMetricsError, import_extra
from streammetrics.integrations.shards import (
    FAN_IN,
    BoundJob,
    check_frame,
    check_probes,
    merge_to_bytes,
)
from streammetrics.io.files.batches import as_arrow


def evaluate(frame: Any, template: Any = None, *, scheduler: Any = None, **options: Any) -> Any:
    """The state that one process would reach on all the rows. Only states leave the workers.

    `frame` is a data frame, or a dict of arrays by name. `template` is an accumulator whose
    settings to use, and `options` name the columns, as those of `io.job.Job` do: `label`, `score`,
    `weight`, `by`, `time` with `window`, and so on. Incomplete rows are skipped and counted.
    `scheduler` is as for `dask.compute`.

    >>> import dask.array as da
    >>> from streammetrics import BinaryMetrics
    >>> click, pctr = da.from_array([0, 0, 1, 1], 2), da.from_array([0.1, 0.4, 0.35, 0.8], 2)
    >>> evaluate({"click": click, "pctr": pctr}, BinaryMetrics(), label="click").roc_auc()
    0.75
    """
    dask = import_extra("dask", "dask")
    bound, shards = (_of_arrays if isinstance(frame, Mapping) else _of_frame)(
        frame, template, options
    )
    count = dask.delayed(partial(_count, bound), name="streammetrics-count", pure=False)
    merge = dask.delayed(partial(merge_to_bytes, kinds=bound.job.kinds), pure=False)
    states = [count(shard) for shard in shards]
    while len(states) > FAN_IN:
        states = [merge(states[at : at + FAN_IN]) for at in range(0, len(states), FAN_IN)]
    probe = dask.delayed(partial(_probe, bound), name="streammetrics-probe", pure=False)
    probes = [probe(shard) for shard in shards] if bound.paths else []
    states, probes = dask.compute(states, probes, scheduler=scheduler)
    check_probes(probes)
    return bound.check_meaning(bound.total(states))


def _of_frame(frame: Any, template: Any, options: dict[str, Any]) -> tuple[BoundJob, list[Any]]:
    check_frame(frame, "to_delayed", "a Dask data frame, or a dict of Dask arrays by name")
    if not hasattr(frame, "columns"):
        raise StreamMetricsError('Give each array a name, as in {"label": y, "score": p}.')
    header = list(frame.columns)
    if frame.index.name is not None and frame.index.name not in header:
        header.append(frame.index.name)  # as times often are
    bound = BoundJob.of(header, template, options)
    wanted = [header[index] for index in sorted(set(bound.found.values()))]
    if wanted[-1] not in frame.columns:
        frame = frame.reset_index()
    return bound, frame[wanted].to_delayed()  # selecting first spares reading the other columns


def _of_arrays(
    arrays: Mapping[str, Any], template: Any, options: dict[str, Any]
) -> tuple[BoundJob, list[Any]]:
    bound = BoundJob.of(arrays, template, options)
    as_array = import_extra("dask.array", "dask").asanyarray
    given = list(arrays.values())
    columns = [as_array(given[index]) for index in sorted(set(bound.found.values()))]
    if any(column.ndim not in (1, 2) for column in columns):
        raise StreamMetricsError("Each array must hold one value an event, or one row of values.")
    columns = [column.rechunk({1: -1}) if column.ndim == 2 else column for column in columns]
    if any(np.isnan(column.shape[0]) for column in columns):
        # As after a filter. Chunks must pair up already; `_as_batches` checks that they do.
        if len({column.numblocks[0] for column in columns}) > 1:
            raise _unaligned_error()
    elif len({len(column) for column in columns}) > 1:
        lengths = " and ".join(f"{len(column):,}" for column in columns)
        raise StreamMetricsError(f"The arrays differ in length: {lengths}.")
    else:
        finest = max((column.chunks[0] for column in columns), key=len)
        columns = [column.rechunk({0: finest}) for column in columns]
    blocks = zip(*(column.to_delayed().ravel() for column in columns), strict=True)
    return bound, list(map(list, blocks))


def _unaligned_error() -> StreamMetricsError:
    return StreamMetricsError(
        "The arrays' chunks have unknown sizes, and do not pair up. "
        "Call compute_chunk_sizes() on each."
    )


def _count(bound: BoundJob, shard: Any) -> bytes | None:
    return bound.count(_as_batches(bound, shard))


def _probe(bound: BoundJob, shard: Any) -> dict[str, bool]:
    return bound.probe(_as_batches(bound, shard))


def _as_batches(bound: BoundJob, shard: Any) -> list[pa.RecordBatch]:
    """A shard has each wanted column once, in the header's order."""
    columns: Sequence[Any] = shard if isinstance(shard, list) else [c for _, c in shard.items()]
    if len(set(map(len, columns))) > 1:
        raise _unaligned_error()
    indices = sorted(set(bound.found.values()))
    array_at = {
        at: as_arrow(column[:, 0] if column.shape[1:] == (1,) else column, bound.header[at])
        for at, column in zip(indices, columns, strict=True)
    }
    table = pa.table({field: array_at[index] for field, index in bound.found.items()})
    return table.to_batches()
