"""Which columns a job reads, and where they are in a header."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from streammetrics.core.errors import Setting
from streammetrics.core.inputs import TIME, WEIGHT, Input
from streammetrics.io.columns import names
from streammetrics.io.columns.names import marked
from streammetrics.io.job.plan import COLUMN_SETTINGS, Plan


@dataclass(frozen=True)
class Role:
    """A part that a column plays."""

    setting: str  # the one that chooses the column
    wanted: str | None
    obvious: names.ObviousNames = ()
    type: str = "number"  # how its cells are read: see `Input`

    def find(self, header: Sequence[str], taken: Sequence[int] = ()) -> int:
        """Its column's index. `taken` are the `named_columns`, which a guess passes over."""
        return names.find_column(header, self.wanted, self.setting, self.obvious, taken)


_SHARING = ("by", "group", "where")  # their column may play another part too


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
    return roles | {
        field: Role("where", each.column, (), "key") for field, each in plan.conditions.items()
    }


def _input_roles(plan: Plan, each: Input) -> dict[str, Role]:
    setting = "score" if each.role == "versus" else each.role
    wanted = plan.wanted(each.role)
    if len(wanted) > 1:
        return {
            f"{each.name}[{i}]": Role(setting, name, (), each.type) for i, name in enumerate(wanted)
        }
    score_type = plan.score_type or plan.arguments.get("score_type")
    obvious = {
        "label": names.LABEL_NAMES,
        "score": names.SCORE_NAMES.get(str(score_type), names.SCORE_NAMES["probability"]),
        "prediction": names.DECISION_NAMES,
    }.get(each.role, ())
    if each.role == "prediction" and plan.score_type == "confidence":
        obvious = names.PREDICTED_LABEL_NAMES
    return {each.name: Role(setting, next(iter(wanted), None), obvious, each.type)}


def find_columns(plan: Plan, header: Sequence[str]) -> dict[str, int]:
    """The index in `header` of each of `roles`."""
    found: dict[str, int] = {}
    taken_by: dict[int, Setting] = {}
    roles = roles_of(plan)
    taken = named_columns(roles.values(), header)
    for field, role in roles.items():
        setting = marked(role.setting)
        index = found[field] = role.find(header, taken)
        if role.setting in _SHARING:
            continue
        if index in taken_by:
            title, other = names.column_title(header, index), taken_by[index]
            both = setting + " twice" if other == setting else "both " + other + " and " + setting
            raise names.ColumnError(f"{title!r} cannot be " + both + ".")
        taken_by[index] = setting
    return found


def named_columns(roles: Iterable[Role], header: Sequence[str]) -> list[int]:
    """The columns that settings name for a part of their own."""
    found = []
    for role in roles:
        if role.wanted is not None and role.setting not in _SHARING:
            with suppress(names.ColumnError):
                found.append(role.find(header))
    return found


def name_of(plan: Plan, field: str) -> str:
    """What a setting can call a field's column."""
    roles = roles_of(plan)
    if (role := roles.get(field)) is None:  # the label of a join's predictions, or of counts
        return next(iter(plan.wanted("label")), "label")
    try:
        index = role.find(plan.header, named_columns(roles.values(), plan.header))
    except names.ColumnError:
        return role.wanted or role.setting
    return names.unique_name(plan.header, index)


def unused_columns(plan: Plan) -> list[str]:
    """The names in the job's header that it reads for no more than a slice."""
    used = {name_of(plan, field) for field, role in roles_of(plan).items() if role.setting != "by"}
    return [name for name in plan.header if name.strip() and name not in used]
