"""What rules need to know of a state, whichever kind it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..accumulators.difference import overall_snapshot
from ..core.errors import Setting, StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.names import normalize_name
from ..streams.slice_keys import Overflow, field_key, field_rollups, field_values, key_name, one_key
from .alert import Place
from .metrics import describe_metric, read_metric
from .rules import (
    Change,
    Detector,
    Limit,
    Rule,
    RuleError,
    ScoreDrift,
    StalledLabels,
    VersionGap,
    VolumeFall,
    rules_of,
)

EVENTS_TO_A_POSITIVE = 5  # where there are no two classes, this many events count as one
MAX_KEY_TEXT = 100
# Defaults for every kind. Smaller slices come and go, as campaigns do.
FEED_RULES: tuple[Rule, ...] = (VolumeFall("50%", min_share=0.5), StalledLabels())


class Overall:
    """Stands for all the events together, where slices have their keys."""


_MARKERS = (Overall, Overflow.KEY)  # keys that are saved as their position here


def _list_parts(state: Any, rolled: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Values that are written alike, such as 7 and "7", have the same key."""
    every = ((field, *each) for field, alone in rolled.items() for each in alone.slices().items())
    values = [(field_key(field, x), part) for field, x, part in every if x is not Overflow.KEY]
    return [*values, *state.slices().items()]


def split_slices(state: Any) -> dict[Any, Any]:
    """The plain state of all the events, under `Overall`, of each field's value, and of slices."""
    found: dict[Any, Any] = {Overall: overall_snapshot(state)}
    for key, part in _list_parts(state, field_rollups(state)):
        found[key] = found[key].copy().merge(part.overall()) if key in found else part.overall()
    return found


def find_shared_fields(state: Any, reference: Any) -> dict[str, str]:
    """The state's slice fields that the reference has too, each with the reference's spelling."""
    spelt = {normalize_name(field): field for field in reference.slice_fields}
    found = ((field, spelt.get(normalize_name(field))) for field in state.slice_fields)
    return {ours: theirs for ours, theirs in found if theirs is not None}


def slice_alike(state: Any, reference: Any) -> tuple[Any, Any]:
    """Both sliced by the fields that they share, so that equal keys mean the same slice.

    Keys whose fields have no names are taken as they are.
    """
    ours, theirs = state.slice_fields, reference.slice_fields
    if ours == theirs or (not ours and state.slices()) or (not theirs and reference.slices()):
        return state, reference
    if not (shared := find_shared_fields(state, reference)):
        return overall_snapshot(state), overall_snapshot(reference)
    state = state if len(shared) == len(ours) else state.rollup(*shared)
    rolled = reference.rollup(*shared.values())
    renamed = type(rolled)(**rolled.settings | {"by": [*shared], "version": None})
    renamed.add_state(rolled)
    return state, renamed


def bound_overflowed(state: Any, keys: Iterable[Any]) -> dict[Any, int]:
    """For those of these keys that an overflow may have events of, about the most that it has."""
    fields, bounds, whole = state.slice_fields, {}, set[Any]([Overall])
    for field, each in [(None, state), *field_rollups(state).items()]:
        if Overflow.KEY in (slices := each.slices()):  # a more frequent key would have a slice
            bounds[field] = min(slices[Overflow.KEY].count, each.overall().count // len(slices))
            whole |= {field_key(field, x) if field else x for x in slices.keys() - each.incomplete}

    def field_of(key: Any) -> str | None:
        return next(iter(field_values(fields, key)), None) if is_field_key(fields, key) else None

    return {key: bounds.get(field_of(key), 0) for key in keys if key not in whole}


def find_immature(state: Any, rolled: dict[str, Any] | None = None) -> dict[Any, list[str]]:
    """If the state is provisional, the metrics that each of `split_slices` cannot estimate yet.

    `rolled` is its `field_rollups`, if that is at hand.
    """
    if "hidden" not in state.event_counts():
        return {}
    found: dict[Any, list[str]] = {}
    for key, part in [(Overall, state), *_list_parts(state, rolled or field_rollups(state))]:
        found.setdefault(key, []).extend(part.event_counts()["hidden"])
    return found


def dump_key(key: Any) -> Any:
    return _MARKERS.index(key) if key in _MARKERS else [key]


def restore_key(dumped: Any) -> Any:
    return one_key(dumped[0], None) if isinstance(dumped, list) else _MARKERS[dumped]


def is_field_key(fields: tuple[str, ...], key: Any) -> bool:
    """Whether a key names a value of one of several fields, and so takes in several slices."""
    return len(fields) > 1 and isinstance(key, str)


def has_version(fields: Sequence[str], version_field: str | None, key: Any) -> bool:
    """Traffic that leaves such a slice has only moved to another version."""
    return key is not Overall and version_field in field_values(fields, key)


def rename_key(key: Any, before: Sequence[str], after: Sequence[str]) -> list[Any]:
    """The key, if any, under which the same events are watched with other slice fields."""
    values = field_values(before, key)
    if not values or not values.keys() <= {*after}:
        return []
    named = {x: None if values[x] == key_name(None) else values[x] for x in after if x in values}
    keys = (
        [*named.values()] if len(named) == len(after) else [*map(field_key, named, named.values())]
    )
    return keys if len(keys) == 1 else [tuple(keys)] * (len(keys) in (2, len(after)))


def place_of(key: Any) -> Place:
    if key is Overall:
        return Place()
    name = key_name(key)[:MAX_KEY_TEXT]
    is_marker = key is None or key is Overflow.KEY
    return Place(False, key, f"in slice {name if is_marker else repr(name)}")


def class_counts(state: Any) -> tuple[float, float]:
    """The effective negatives and positives. The rarer decide how much a state can tell."""
    return state.effective_counts() or (state.count / EVENTS_TO_A_POSITIVE,) * 2


def default_rules(state: Any) -> list[Rule]:
    """Those that a plain state declares and its settings allow, and those of the feed."""
    rules = []
    for rule in rules_of(state.default_rules):
        try:
            _check_rule(rule, state)
        except NotApplicableError:  # such as a rule on calibration, where scores are ranks
            continue
        except StreamMetricsError as error:
            where = f"In the default_rules of {type(state).__name__}: "
            raise RuleError(where + error.message) from None
        rules.append(rule)
    titles = {rule.title for rule in rules}
    return [*rules, *(rule for rule in FEED_RULES if rule.title not in titles)]


def check_applicable(rules: Iterable[Rule], state: Any) -> None:
    """`state` is a plain one."""
    for rule in rules:
        try:
            _check_rule(rule, state)
        except StreamMetricsError as error:
            raise RuleError(f"In the rule {rule.title!r}: " + error.message) from None


def check_versioned(state: Any) -> None:
    if not state.version_field:
        raise RuleError("A rule between versions needs " + Setting("version") + ".")


def is_hidden(rule: Rule, state: Any, hidden: Iterable[str]) -> bool:
    """Whether a rule reads one of a plain state's `hidden_metrics`, or one that comes from them."""
    if not isinstance(rule, Limit | Change | Detector | VersionGap):
        return False
    return describe_metric(state, rule.figure).group in {state.FIGURES[x].group for x in hidden}


def _check_rule(rule: Rule, state: Any) -> None:
    if isinstance(rule, ScoreDrift) and state.served_scores() is None:
        raise NotApplicableError(f"A {type(state).__name__} has no single distribution of scores.")
    if isinstance(rule, Limit | Change | Detector):
        read_metric(state.empty(), rule.figure)
    if isinstance(rule, VersionGap) and rule.figure not in (known := state.empty().spreads()):
        raise NotApplicableError(f"Choose a metric with an interval: {', '.join(known)}.")
