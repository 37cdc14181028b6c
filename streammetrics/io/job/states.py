"""The state that a job's settings describe."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import streammetrics as sm
from streammetrics.core.errors import StreamMetricsError

if TYPE_CHECKING:
    from streammetrics.io.job import Job

_SCORED = ("pos_label", "score_type", "max_bins")
# What each accumulator is made from, and the settings that it has a use for.
_KINDS = {
    "BinaryMetrics": ("one `score`", (*_SCORED, "threshold", "negative_sampling_rate", "trials")),
    "LoggedDecisions": ("logged decisions", (*_SCORED, "negative_sampling_rate", "prediction")),
    "Comparison": ("a comparison", (*_SCORED, "threshold")),
    "ScoreHistogram": ("`unlabelled` scores", ("score_type", "max_bins")),
    "BinaryDecisions": ("`prediction` and `pos_label`", ("pos_label", "prediction")),
    "ConfusionMatrix": ("`prediction` alone", ("classes", "prediction")),
    "MulticlassMetrics": (
        "a score for each class",
        ("classes", "max_bins", "one_vs_one", "prediction"),
    ),
}
_SETTINGS = dict.fromkeys(name for _, settings in _KINDS.values() for name in settings)
_COLUMNS = ("trials", "prediction")


def _nested(state: Any) -> Iterator[Any]:
    while state is not None:
        yield state
        state = state.settings.get("template")


def layers_of(template: Any) -> list[str]:
    """The class names of a wrapper, of the template inside it, and so on inwards."""
    return [type(layer).__name__ for layer in _nested(template)]


def settings_of(template: Any) -> dict[str, Any]:
    """The settings of all those layers together."""
    return {name: value for layer in _nested(template) for name, value in layer.settings.items()}


def kind_of(job: Job) -> str:
    if job.template is not None:
        return layers_of(job.template)[-1]
    if job.versus is not None:
        return "Comparison"
    if len(job.scores) > 1:
        return "MulticlassMetrics"
    if job.unlabelled:
        return "ScoreHistogram"
    if job.prediction is None:
        return "BinaryMetrics"
    if job.scores:
        return "LoggedDecisions"
    return "ConfusionMatrix" if job.pos_label is None else "BinaryDecisions"


def new_state(job: Job) -> Any:
    state = _accumulator(job) if job.template is None else job.template.empty()
    layers = layers_of(state)
    if job.slice_columns and "Sliced" not in layers:
        state = sm.Sliced(state, job.max_slices, by=job.slice_columns)
    if job.window is not None:
        return sm.Windowed(state, job.window, job.step, job.lateness, job.retention)
    timed = ["step", "lateness", "retention"]
    if job.feed is None and job.id is None and not {"Windowed", "Decayed"}.intersection(layers):
        timed.append("time")
    for name in timed:
        if getattr(job, name) is not None:
            raise StreamMetricsError(f"`{name}` needs `window`, a length of time such as 1h or 7d.")
    return state


def _accumulator(job: Job) -> Any:
    described, used = _KINDS[job.kind]
    takes_logits = job.kind == "MulticlassMetrics" and job.score_type == "logit"
    allowed = (*used, "score_type") if takes_logits else used
    for name in _SETTINGS:
        if name not in allowed and getattr(job, name) != getattr(type(job), name):
            raise StreamMetricsError(f"`{name}` does not go with {described}.")
    if job.unlabelled and job.kind != "ScoreHistogram":
        raise StreamMetricsError("`unlabelled` takes one `score`.")
    settings = {name: getattr(job, name) for name in used if name not in _COLUMNS}
    if "pos_label" in settings:
        settings["pos_label"] = job.positive
    if "classes" in settings:
        del settings["classes"]
        settings["labels"] = job.known_classes or None
        if job.scores and len(job.scores) != len(job.known_classes):
            raise StreamMetricsError(
                f"`classes` names {len(job.known_classes)} classes, "
                f"but `score` has {len(job.scores)} columns."
            )
    return getattr(sm, job.kind)(**settings, missing="skip")
