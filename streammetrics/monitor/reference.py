"""A model's `reference`: good events, from a saved state or a file, for its rules to go by."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..accumulators.difference import overall_snapshot
from ..alerts.states import find_shared_fields
from ..core.codec import MAGIC
from ..core.errors import StreamMetricsError
from ..io.evaluate import evaluate_files, read_state
from ..io.files.finding import STANDARD_INPUT, expand, table_format
from ..io.files.opening import open_binary
from ..io.job import Job
from ..io.job.states import skipping


def read_reference(path: str, job: Job) -> Any:
    """The events in a file, as a state like the job's, but with slices only if they match."""
    if path == STANDARD_INPUT:
        raise StreamMetricsError("It is read at every start, so it cannot be a pipe.")
    paths = expand([path])
    if len(paths) == 1 and _is_state(paths[0]):
        return _fit(read_state(paths[0], job.kinds), job.new_state())
    reader = replace(job, by=None, version=None) if job.version else job
    return _fit(evaluate_files(reader, paths).state, job.new_state())


def _is_state(path: str) -> bool:
    if table_format(path):
        return False
    with open_binary(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def _fit(state: Any, template: Any) -> Any:
    """It may differ in its windows, slice fields, threshold, bins and policy for missing values."""
    leaf, skipping_leaf = template.leaf(), skipping(overall_snapshot(state))
    fields = [*find_shared_fields(template, state).values()]
    # Slices that the feed will never have would make any change look like a shift in the mix.
    if template.version_field or len(fields) < len(template.slice_fields):
        fields = []
    events = state.rollup(*fields) if fields else state.overall()
    if leaf.is_retunable and events.is_retunable and leaf.settings["threshold"] is not None:
        threshold = leaf.settings["threshold"]
        events, skipping_leaf = (x.with_threshold(threshold) for x in (events, skipping_leaf))
    leaf.check_merge(skipping_leaf)
    fitted = template.empty() if fields else leaf.empty()
    fitted.admit_labels(events.label_space)
    fitted.add_state(events)
    return fitted
