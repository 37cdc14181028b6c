"""Jobs whose events are counted in many places, and whose states are then added up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.job import Job
from streammetrics.io.job.states import nested_templates, skipping


def mergeable_job(template: Any, options: dict[str, Any], header: Sequence[str] = ()) -> Job:
    """A job that skips and counts incomplete rows, and whose result is free of their order.

    >>> from streammetrics import BinaryMetrics
    >>> mergeable_job(BinaryMetrics(), {"label": "click"}).new_state().settings["missing"]
    'skip'
    """
    job = Job(template=None if template is None else skipping(template), **options)
    job = job.for_header(header) if header else job
    state = job.new_state()
    state.check_merge(state)  # a Rolling says here why it cannot merge
    if any(layer.settings.get("lateness") is not None for layer in nested_templates(state)):
        raise StreamMetricsError(
            "With a " + Setting("`lateness`") + ", windows depend on the order of events, which "
            "shards do not keep. Leave it out."
        )
    return job
