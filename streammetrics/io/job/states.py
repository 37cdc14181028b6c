"""From a job's settings to an accumulator: which class, and which arguments it takes."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import streammetrics as sm
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.spec import SETTING_OF_ARGUMENT, JobSpec, options_of

_ARGUMENT_OF = {setting: name for name, setting in SETTING_OF_ARGUMENT.items()}
# The settings that go to a constructor, each with its name there.
ARGUMENTS = {
    name: _ARGUMENT_OF.get(name, name)
    for name, option in options_of(JobSpec).items()
    if option.is_argument
}


def choose_built_in(spec: JobSpec, scores: int) -> tuple[type[Accumulator], str]:
    """The class that the options call for, and how messages describe it. The first row wins."""
    if spec.versus is not None:
        return sm.Comparison, "a comparison"
    if scores > 1:
        return sm.MulticlassMetrics, "a score for each class"
    if spec.unlabelled:
        return sm.ScoreHistogram, "unlabelled scores"
    if spec.score_type == "confidence":
        return sm.LoggedDecisions, "logged decisions"
    if spec.prediction is None:
        return sm.BinaryMetrics, "one score"
    if scores:
        return sm.LoggedDecisions, "logged decisions"
    if spec.pos_label is not None:
        return sm.BinaryDecisions, "predictions of two classes"
    return sm.ConfusionMatrix, "predictions alone"


@functools.lru_cache(64)  # reading a signature is a tenth of a small job
def constructor_defaults(kind: type[Accumulator]) -> dict[str, Any]:
    """Each argument's default. A constructor with `**settings` passes them to its base class's."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if base is Accumulator:  # it stores any setting, and acts on only this one
            return {"missing": "error"} | found
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
            found = {p.name: p.default for p in named} | found
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return found


def nested_templates(template: Any) -> list[Accumulator]:
    """A state, the template that it wraps, and so on inwards."""
    return (
        [] if template is None else [template, *nested_templates(template.settings.get("template"))]
    )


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
