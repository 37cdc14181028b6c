"""Which columns a job reads, and where they are in a header."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from streammetrics.core.errors import Setting
from streammetrics.core.inputs import TIME, WEIGHT, Input
from streammetrics.io.columns import names
from streammetrics.io.columns.names import marked
from streammetrics.io.job.plan import COLUMN_SETTINGS, Plan
from streammetrics.io.spec import (
    given,
)


@dataclass(frozen=True)
class Role:
    """A part that a column plays."""

    setting: str  # the one that chooses the column
    wanted: str | None
    obvious: names.ObviousNames = ()
    type: str = "number"  # how its cells are read: see `Input`


def roles_of(plan: Plan) -> dict[str, Role]:
    """The columns to read, by the argument that each feeds: `key[1]` is part of `key`."""
    is_labels = plan.feed in ("labels", "positives")
    roles: dict[str, Role] = {}
    if plan.feed is not None:
        roles["id"] = Role("label_id" if is_labels else "id", plan.id, names.ID_NAMES, "key")
    for each in plan.inputs:
        if each.role == "label" and plan.trials is not None:
            wanted = next(iter(plan.wanted("label")), None)
            roles["positives"] = Role("label", wanted, names.POSITIVES_NAMES)
            roles["trials"] = Role("trials", plan.trials)
        elif each.role == "label":
            if not plan.unlabelled and plan.feed in (None, "labels"):
                roles |= _input_roles(plan, each)
        elif each.role in COLUMN_SETTINGS and not is_labels:
            is_read = plan.wanted(each.role) or not each.optional
            roles |= _input_roles(plan, each) if is_read else {}
    if plan.weight is not None and not is_labels:
        roles[WEIGHT] = Role("weight", plan.weight)
    if "by" in plan.by_role and not is_labels:
        roles |= _input_roles(plan, plan.by_role["by"])
    if plan.timed and (plan.time or plan.feed or "time" in plan.by_role):
        setting = "label_time" if is_labels else "time"
        roles[TIME.name] = Role(setting, plan.time, names.TIME_NAMES, TIME.type)
    return roles


def _input_roles(plan: Plan, each: Input) -> dict[str, Role]:
    setting = "score" if each.role == "versus" else each.role
    wanted = plan.wanted(each.role)
    if len(wanted) > 1:
        return {
            f"{each.name}[{i}]": Role(setting, name, (), each.type) for i, name in enumerate(wanted)
        }
    score_type = given(plan).get("score_type") or plan.arguments.get("score_type")
    obvious = {
        "label": names.LABEL_NAMES,
        "score": names.SCORE_NAMES.get(str(score_type), names.SCORE_NAMES[plan.score_type]),
        "prediction": names.DECISION_NAMES,
    }.get(each.role, ())
    return {each.name: Role(setting, next(iter(wanted), None), obvious, each.type)}


def find_columns(plan: Plan, header: Sequence[str]) -> dict[str, int]:
    """The index in `header` of each of `roles`."""
    found: dict[str, int] = {}
    taken_by: dict[int, Setting] = {}
    for field, role in roles_of(plan).items():
        setting = marked(role.setting)
        index = found[field] = names.find_column(header, role.wanted, role.setting, role.obvious)
        if role.setting in ("by", "group"):  # any column can also be a key
            continue
        if index in taken_by:
            title, other = names.column_title(header, index), taken_by[index]
            both = setting + " twice" if other == setting else "both " + other + " and " + setting
            raise names.ColumnError(f"{title!r} cannot be " + both + ".")
        taken_by[index] = setting
    return found
