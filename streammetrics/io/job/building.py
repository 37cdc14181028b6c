"""Making a job's empty state, and refusing the settings that it has no use for."""

from __future__ import annotations

import inspect
from typing import Any

import streammetrics as sm
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.columns.names import marked
from streammetrics.io.job.plan import COLUMN_SETTINGS, Plan
from streammetrics.io.job.states import ARGUMENTS
from streammetrics.io.spec import given


def new_accumulator(plan: Plan) -> Any:
    """An empty state, without the slices and windows that the job adds."""
    arguments = _given_arguments(plan)
    _check_columns(plan)
    if plan.template is not None:
        return plan.template.empty()
    kind, description = plan.kind
    if "labels" in plan.arguments and plan.known_classes:
        arguments["labels"] = plan.known_classes
    if plan.classes and plan.has_class_columns and len(plan.scores) != len(plan.classes):
        raise StreamMetricsError(
            marked("classes") + f" names {len(plan.classes)} classes, but "
            + marked("score") + f" has {len(plan.scores)} columns."
        )  # fmt: skip
    if "missing" in plan.arguments:
        arguments["missing"] = "skip"
    for name, default in plan.arguments.items():
        if default is inspect.Parameter.empty and name not in arguments:
            raise StreamMetricsError(
                f"{description} needs " + marked(name) + ". Set it, or give it a default."
            )
    return kind(**arguments)


def _given_arguments(plan: Plan) -> dict[str, Any]:
    """Only those that were set, so that a subclass's own defaults hold."""
    arguments = {}
    for name, value in given(plan).items():
        if name not in ARGUMENTS or (name == "score_type" and plan.applies_softmax):
            continue
        if name == "score_type" and value not in ("logit", "rank"):
            _check_score_type(plan)
            if name not in plan.arguments:
                continue
            value = "probability"  # as cleaning leaves them
        if ARGUMENTS[name] not in plan.arguments:
            raise _misfit_error(plan, name)
        if plan.template is not None and value != plan.arguments[ARGUMENTS[name]]:
            raise StreamMetricsError(marked(name) + " would be ignored. Set it on the template.")
        arguments[ARGUMENTS[name]] = plan.positive if name == "pos_label" else value
    return arguments


def _check_score_type(plan: Plan) -> None:
    if plan.score_type == "confidence" and not plan.takes("prediction", "binary"):
        raise StreamMetricsError(
            marked("score_type") + " confidence is for one score beside a prediction of two "
            f"classes, so it does not go with {plan.kind[1]}."
        )
    if plan.score_type == "percent" and "score" not in plan.by_role:
        raise _misfit_error(plan, "score_type")


def _check_columns(plan: Plan) -> None:
    """Refuse a column that the accumulator has no input for."""
    kind, description = plan.kind
    if plan.unlabelled and any(x.role == "label" and not x.optional for x in plan.inputs):
        raise _misfit_error(plan, "unlabelled")
    takes_counts = kind.check_counts is not Accumulator.check_counts and not plan.unlabelled
    if plan.trials is not None and not takes_counts:
        raise _misfit_error(plan, "trials")
    for role in COLUMN_SETTINGS:
        count = len(plan.wanted(role))
        if count and role not in plan.by_role:
            raise _misfit_error(plan, role)
        if role == "prediction" and plan.compares_confidences:
            if count != 2:
                raise StreamMetricsError(
                    "To compare confidences, give " + marked("prediction") + " two columns, as in "
                    "'class_a,class_b': the class that each model predicted."
                )
        elif count > 1 and not plan.takes(role, "row"):
            raise StreamMetricsError(marked(role) + f" takes one column, with {description}.")
    if isinstance(plan.negative_sampling_rate, tuple) and "versus" not in plan.by_role:
        raise StreamMetricsError(marked("negative_sampling_rate") + " takes one number here.")
    if "versus" in plan.by_role and not plan.wanted("versus"):
        raise StreamMetricsError(
            f"{description} compares two models. Give " + marked("score") + " two columns."
        )


def _misfit_error(plan: Plan, setting: str) -> StreamMetricsError:
    return StreamMetricsError(marked(setting) + f" does not go with {plan.kind[1]}.")


def wrap(plan: Plan, state: Any) -> Any:
    """The state, inside the job's slices and windows."""
    roles = {each.role for each in state.inputs}
    if plan.by and "by" not in roles:
        state = sm.Sliced(state, plan.max_slices, by=plan.slice_columns, version=plan.version)
    elif plan.version not in (None, state.version_field):
        raise StreamMetricsError(marked("version") + " would be ignored. Set it on the template.")
    if plan.adds_windows:
        return sm.Windowed(state, plan.window, plan.step, plan.lateness, plan.retention)
    unused = ["step", "lateness", "retention"]
    if plan.feed is None and plan.id is None and "time" not in roles:
        unused.append("time")
    for name in unused:
        if getattr(plan, name) is not None:
            raise StreamMetricsError(
                marked(name) + " needs " + marked("window") + ", a length such as 1h or 7d."
            )
    return state
