"""The same rules, checked once against the state of a batch job."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..accumulators.unlabelled import scored
from ..core.errors import Setting
from ..streams.unobservable import count_unobservable, hidden_metrics
from ..streams.versions import compare_versions
from .alert import Alert, Transition, describe_drift, describe_limit, describe_volume
from .judge import Context, is_volume_lost, judge_firing, judge_skipped
from .metrics import describe_metric, read_metric, read_spreads
from .noise import INDEPENDENT
from .rules import (
    Change,
    Detector,
    Limit,
    Rule,
    RuleError,
    ScoreDrift,
    SkippedShare,
    StalledLabels,
    VersionGap,
    VolumeFall,
    rules_of,
)
from .scores import ScoreHistory, shift
from .series import Series, measure_block, scale_of
from .states import (
    Overall,
    bound_overflowed,
    check_applicable,
    check_versioned,
    class_counts,
    find_immature,
    has_version,
    is_hidden,
    place_of,
    slice_alike,
    split_slices,
)
from .versions import judge_pairs, key_of_version
from .volume import Volume, p_value_of_fall

ALPHA = 0.05  # for each rule, over all slices
_MIN_POSITIVES = 10  # in a slice, to trust its variance
_ENOUGH_POSITIVES = 200  # to take at its word a slice's metric that has no interval
_MAY_BE_APART = " They share no whole window, so shorter windows may tell otherwise."
_UNJUDGED = (
    " So the rules cannot be judged. To set another limit, add a rule such as "
    "'skipped_share above 50%', with 'overall' to leave the slices out."
)


def check_rules(rules: Any, state: Any, reference: Any = None) -> list[Alert]:
    """The ways in which `state` fails the rules: none if it passes.

    A limit is plain for all the events together: the metric meets it, or the job fails. Slices,
    and every comparison with `reference`, fail only beyond noise. A state that cannot be
    judged fails: one with no events, or over 10% skipped unless a rule sets that share.
    Checking the rules against an empty state finds a mistyped one before any data is read.

    >>> import streammetrics as sm
    >>> m = sm.BinaryMetrics()
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> print(*check_rules(["roc_auc below 0.8", "log_loss above 0.6"], m))
    ROC AUC overall is 0.750, below its limit of 0.8, on 4 events.
    """
    chosen, now = rules_of(rules), split_slices(state)
    check_applicable(chosen, now[Overall])
    alike, before, matched = state, {}, now
    if reference is not None and any(
        isinstance(x, Change | ScoreDrift | VolumeFall) for x in chosen
    ):
        alike, fitted = slice_alike(state, reference)
        before, matched = split_slices(fitted), now if alike is state else split_slices(alike)
    for rule in chosen:
        is_live = isinstance(rule, Detector | StalledLabels)
        if is_live or getattr(rule, "against", "") == "history":
            raise RuleError(f"The rule {rule.title!r} needs a live feed, not one batch.")
        if isinstance(rule, VersionGap):
            check_versioned(state)
        elif not isinstance(rule, Limit | SkippedShare):
            _check_reference(rule, now[Overall], before.get(Overall))
            _check_fields(rule, state, alike)
    unobservable = count_unobservable(state)
    failures, hidden = [], hidden_metrics(now[Overall], unobservable)
    immature = find_immature(state)
    for rule in chosen:
        metric = rule.figure if isinstance(rule, Limit | Change) else None
        if is_hidden(rule, now[Overall], hidden):
            cause = f"{unobservable:,} predictions are unobservable"
            failures.append(_fail_hidden(rule, now[Overall], cause))
        elif metric in immature.get(Overall, ()):
            failures.append(_fail_hidden(rule, now[Overall], "too little is known of its labels"))
        elif isinstance(rule, VersionGap):
            failures += _check_versions(rule, state)
        elif isinstance(rule, Limit | SkippedShare):
            failures += _check_slices(rule, state, now, {}, immature)
        else:
            own = immature if alike is state else find_immature(alike)
            failures += _check_slices(rule, alike, matched, before, own)
    return failures + _check_coverage(chosen, now)


def _check_slices(
    rule: Rule, state: Any, now: dict[Any, Any], before: dict[Any, Any], immature: dict[Any, Any]
) -> Iterator[Alert]:
    """`now` is the state's `split_slices`, and `before` the reference's, if the rule reads one."""
    metric = rule.figure if isinstance(rule, Limit | Change) else None
    keys = list(before or now) if rule.slices else [Overall]
    keys = [key for key in keys if metric not in immature.get(key, ())]
    overflows = {}
    if isinstance(rule, VolumeFall):
        keys = [x for x in keys if not has_version(state.slice_fields, state.version_field, x)]
        overflows = bound_overflowed(state, keys)
    for key in keys:
        part = now[key] if key in now else now[Overall].empty()
        if isinstance(rule, VolumeFall):
            own = Volume(part.count, before[key].count)
            whole = Volume(now[Overall].count, before[Overall].count)
            at_most = own._replace(events=part.count + overflows.get(key, 0))
            alpha = ALPHA / len(keys)
            is_certain = _judge_volume(rule, at_most, whole, alpha) is not None
            transition = _judge_volume(rule, own, whole, alpha) if is_certain else None
        else:
            transition = _judge(rule, key is Overall, part, before.get(key), len(keys))
        if transition:
            yield transition.alert(rule.title, place_of(key))


def _check_fields(rule: Rule, state: Any, alike: Any) -> None:
    """A reference cannot be expected to know the versions that came after it."""
    lacking = [x for x in state.slice_fields if x not in (*alike.slice_fields, state.version_field)]
    if lacking and rule.slices:
        raise RuleError(
            f"The rule {rule.title!r} covers each slice, but the reference is not sliced by "
            f"{lacking[0]!r}. Save it with the same " + Setting("by") + ", or end the rule with "
            "'overall'."
        )


def _check_versions(rule: VersionGap, state: Any) -> list[Alert]:
    """A version that only may have run beside another does not pass for that."""
    (whole, partial), failures = compare_versions(state.match_versions()), []
    if not whole.pairs:
        words = "No two versions served like traffic {where} for a whole window, so none compare"
        found = Transition(True, rule.figure, math.nan, math.nan, state.overall().count, words)
        return [found.alert(rule.title, place_of(Overall))]
    confidence = 1.0 - ALPHA / (len(whole.pairs) + len(partial.pairs))
    for versions, doubt in ((whole, ""), (partial, _MAY_BE_APART)):
        for pair in versions.pairs:
            if gap := judge_pairs(rule, versions, {pair: 1.0}, False, confidence):
                key = key_of_version(state.slice_fields, state.version_field, pair[0])
                alert = gap.alert(rule.title, place_of(key))
                failures.append(replace(alert, message=alert.message + doubt))
    return failures


def _fail_hidden(rule: Any, state: Any, cause: str) -> Alert:
    title = describe_metric(state, rule.figure).title
    words = f"{title} {{where}} is undefined, as {cause}"
    found = Transition(True, rule.figure, math.nan, math.nan, state.count, words)
    return found.alert(rule.title, place_of(Overall))


def _check_coverage(rules: list[Rule], states: dict[Any, Any]) -> list[Alert]:
    """The metrics of the events that are left say nothing of those that were skipped."""
    if not rules or any(isinstance(rule, SkippedShare) for rule in rules):
        return []
    usual, failures = SkippedShare(), []
    keys = list(states) if any(rule.slices for rule in rules) else [Overall]
    for key in keys:
        if found := _judge(usual, key is Overall, states[key], None, len(keys)):
            alert = found.alert(usual.title, place_of(key))
            failures.append(replace(alert, message=alert.message + _UNJUDGED))
            if key is Overall:  # its slices would only repeat it
                break
    return failures


def _check_reference(rule: Rule, state: Any, reference: Any) -> None:
    if reference is None or not reference.count:
        raise RuleError(
            f"The rule {rule.title!r} needs a reference state with events in it. Give one with "
            + Setting("`reference`")
            + "."
        )
    check_applicable([rule], reference)
    if isinstance(rule, ScoreDrift):
        scored(reference.served_scores(), state.served_scores())
    if isinstance(rule, Change) and math.isnan(read_metric(reference, rule.figure)):
        raise RuleError(f"The reference's {rule.figure} is undefined, so nothing compares with it.")


def _judge_volume(rule: VolumeFall, own: Volume, whole: Volume, alpha: float) -> Transition | None:
    if not (is_volume_lost(rule, own, whole) and p_value_of_fall(*own) < alpha):
        return None
    return Transition(True, "count", *own, own.events, describe_volume(*own, True))


def _judge(
    rule: Any, is_overall: bool, state: Any, reference: Any, n_tests: int
) -> Transition | None:
    alpha, count = ALPHA / n_tests, state.count
    if isinstance(rule, SkippedShare):
        alpha = 1.0 if is_overall or not count else alpha
        return judge_skipped(rule, count, state.skipped, False, alpha)
    if isinstance(rule, ScoreDrift):
        before, now = (each.served_scores().distribution() for each in (reference, state))
        if not (len(before.low) and len(now.low)):
            words = "There are no scores {where} to compare with the reference"
            return Transition(True, "psi", math.nan, rule.psi, count, words) if is_overall else None
        scores = ScoreHistory.of(before, is_given=False)
        found = shift(scores.counts(before), scores.counts(now))
        if found.psi > rule.psi and found.p_value() < alpha:
            return Transition(
                True, "psi", found.psi, rule.psi, count, describe_drift(found.psi, rule.psi, True)
            )
        return None
    return _judge_metric(rule, is_overall, state, reference, alpha)


def _judge_metric(
    rule: Limit | Change, is_overall: bool, state: Any, reference: Any, alpha: float
) -> Transition | None:
    name, about = rule.figure, describe_metric(state, rule.figure)
    value, spreads = read_metric(state, name), read_spreads(state, name)
    if isinstance(rule, Limit) and is_overall:
        low, high = rule.ends
        limit = high if value > high or rule.below is None else low
        words = describe_limit(about.title, value, limit, True)
        return (
            None
            if low <= value <= high
            else Transition(True, name, value, limit, state.count, words)
        )
    if is_overall and math.isnan(value):
        words = f"{about.title} {{where}} is undefined, so it cannot be compared with the reference"
        return Transition(True, name, value, read_metric(reference, name), state.count, words)
    sides = [state] if isinstance(rule, Limit) else [state, reference]
    minimum = _MIN_POSITIVES if name in spreads else _ENOUGH_POSITIVES
    if not is_overall and any(_count_evidence(side, name) < minimum for side in sides):
        return None
    blocks = [measure_block(side, name, read_spreads(side, name)) for side in sides]
    if not (blocks[0] and blocks[-1]):
        words = f"{about.title} {{where}} cannot be compared with the reference"
        return Transition(True, name, value, math.nan, state.count, words) if is_overall else None
    series = Series(scale_of(name, spreads), True, reference=blocks[-1], recent=[blocks[0]])
    return judge_firing(rule, about, series, Context(INDEPENDENT), alpha)


def _count_evidence(state: Any, name: str) -> float:
    """The rarer class, or for a proportion such as accuracy, which needs only one, its trials."""
    spread = read_spreads(state, name).get(name)
    return spread.trials if spread and spread.scale == "share" else min(class_counts(state))
