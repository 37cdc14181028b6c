"""Jobs whose events are counted in many places, and whose states are then added up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.job import Job
from streammetrics.streams.stored import layers

_OF_THE_TEMPLATE = (
    "classes", "pos_label", "threshold", "score_type", "max_bins", "negative_sampling_rate",
    "one_vs_one",
)  # fmt: skip


def mergeable_job(
    template: Any, options: dict[str, Any], header: Sequence[str] = (), kind: type[Job] = Job
) -> Job:
    """A job that skips and counts incomplete rows, and whose result is free of their order.

    >>> from streammetrics import BinaryMetrics
    >>> mergeable_job(BinaryMetrics(), {"label": "click"}).new_state().settings["missing"]
    'skip'
    """
    if template is not None:
        if unused := [name for name in _OF_THE_TEMPLATE if name in options]:
            raise StreamMetricsError(f"`{unused[0]}` would be ignored. Set it on the template.")
        template = skipping(template)
    job = kind(template=template, **options)
    job = job.for_header(header) if header else job
    state = job.new_state()
    state.check_merge(state)  # a Rolling says here why it cannot merge
    if any(layer.settings.get("lateness") is not None for layer in layers(state)):
        raise StreamMetricsError(
            "With a `lateness`, windows depend on the order of events, which shards do not keep. "
            "Leave it out."
        )
    return job


def skipping(template: Any) -> Any:
    """An empty state like the template, but with `missing="skip"`."""
    if not isinstance(template, Accumulator):
        raise StreamMetricsError(
            f"The template is {template!r}; it must be an accumulator, like BinaryMetrics()."
        )
    settings = dict(template.settings)
    if "template" in settings:
        settings["template"] = skipping(settings["template"])
    if "missing" in settings:
        settings["missing"] = "skip"
    return type(template)(**settings)
