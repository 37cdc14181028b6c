"""Where the events contradict what a job took its columns to mean, and which setting settles it.

Doubts are read from the state, so they do not depend on batches, shards or the order of events.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streammetrics.accumulators.confusion import ConfusionMatrix
from streammetrics.core.errors import InputError, Message
from streammetrics.formulas.bins import Bins
from streammetrics.io.columns import names
from streammetrics.io.columns.names import marked
from streammetrics.io.job.plan import Plan
from streammetrics.io.job.roles import name_of, roles_of, unused_columns

PADDING = (-100, -999, 255)  # labels that training code uses for "ignore this one"
_MIN_EVENTS = 8
_MIN_EXCESS = 0.1  # of negatives, as a share of events, that mere miscalibration seldom gives
_EVIDENCE = math.log(20)  # a likelihood ratio that chance reaches less than once in 20 times
_SCORE_WORD = re.compile(
    r"prob|score|conf(idence|\b)|pctr|risk|propensity|logit|^p(1$|_)", re.IGNORECASE
)


class Doubt(NamedTuple):
    """One that `stops` leaves no result to trust. Any other is a note."""

    message: Message
    stops: bool = True


def find_doubts(plan: Plan, state: Any) -> Iterator[Doubt]:
    """At most one for each column, since its first cause explains the rest."""
    if plan.has_classes and not plan.known_classes:
        yield from _doubt_padding(plan, state.overall())
        yield from _doubt_spelling(plan, state.overall())
    if plan.unlabelled or not plan.takes("label", "binary"):
        return
    for field, scores in _score_histograms(plan, state.overall()).items():
        if scores is not None and min(scores.effective_counts() or [0]) > 0:
            doubt = (
                _doubt_decisions(plan, field, scores)
                or _doubt_label(plan, scores)
                or _doubt_confidence(plan, field, scores, state)
                or _doubt_logit(plan, field)
                or _doubt_direction(plan, field, scores)
            )
            yield from [doubt] if doubt else []


def _score_histograms(plan: Plan, total: Any) -> dict[str, Any]:
    fields = [each.name for each in plan.inputs if each.role in ("score", "versus")]
    if plan.versus is not None and plan.accumulator is None and plan.template is None:
        return dict(zip(fields, (total.a, total.b), strict=True))
    return dict.fromkeys(fields[:1], total.score_histogram())


def _doubt_padding(plan: Plan, total: Any) -> Iterator[Doubt]:
    """A label that stands apart from classes numbered from 0, and is never predicted."""
    classes: list[Any] = total.label_space
    if not all(type(each) is int for each in classes):
        return
    others = [each for each in classes if each not in (*PADDING, -1)]
    if len(others) in (0, len(classes)) or min(others) < 0 or max(others) > 200:
        return
    # -1 is also a class of its own, beside 0 and 1.
    suspects = [x for x in classes if x in PADDING or (x == -1 and max(others) > 1)]
    if not suspects or (matrix := total.report().matrix) is None:
        return
    for label in suspects:
        if not matrix.counts[:, matrix.labels.index(label)].any():
            listed = ",".join(map(str, sorted(classes, key=abs)))
            yield Doubt(
                f"The label {label} is never predicted, and looks like padding. To leave those "
                "rows out, give " + marked("where") + f" {_excluding(plan, label)!r}. "
                "To count it as a class, give " + marked("classes") + f" {listed}."
            )
            return


def _doubt_spelling(plan: Plan, total: Any) -> Iterator[Doubt]:
    """Labels and predictions that share no class, as 0 and 1 beside LABEL_0 and LABEL_1."""
    if plan.kind[0] is not ConfusionMatrix or total.count < _MIN_EVENTS or total.accuracy():
        return
    if (matrix := total.report().matrix) is None:
        return
    is_true, is_predicted = matrix.counts.any(axis=1), matrix.counts.any(axis=0)
    if min(is_true.sum(), is_predicted.sum()) > 1 and not (is_true & is_predicted).any():
        true, predicted = (matrix.labels[each.argmax()] for each in (is_true, is_predicted))
        yield Doubt(
            f"The labels, such as {true!r}, and the predictions, such as {predicted!r}, share no "
            "class. Check that these are the columns, and spell their classes alike. To take them "
            "as they are, list them all in " + marked("classes") + "."
        )


def _excluding(plan: Plan, label: Hashable) -> str:
    return f"{name_of(plan, plan.by_role['label'].name)}!={label}"


def _doubt_decisions(plan: Plan, field: str, scores: Any) -> Doubt | None:
    """A guessed score that holds only 0 and 1, beside a column that is named like a score."""
    rivals = [name for name in unused_columns(plan) if _SCORE_WORD.search(name)]
    if plan.scores or not rivals:
        return None
    bins = scores.bins()
    if not np.isin([bins.low, bins.high], (0.0, 1.0)).all():
        return None
    name = name_of(plan, field)
    return Doubt(
        f"{name!r} holds only 0 and 1, as decisions do. For the model's score, give "
        + marked("score") + f" {' or '.join(map(repr, rivals[:5]))}. To rank by the decisions, "
        "give " + marked("score") + f" {name!r}."
    )  # fmt: skip


def _doubt_label(plan: Plan, scores: Any) -> Doubt | None:
    """A guessed "label" that is positive just where the score reaches a half, however narrowly."""
    name = name_of(plan, plan.by_role["label"].name)
    if plan.label is not None or not names.has_column([name], None, names.EITHER_LABEL_NAMES):
        return None
    bins = scores.bins()
    if bins.negatives[bins.low > 0.5].any() or bins.positives[bins.high < 0.5].any():
        return None
    near, _ = np.histogram(bins.low, [0.4, 0.5, 0.6], weights=bins.mass)
    is_close = near.min() * sum(scores.effective_counts()) >= _MIN_EVENTS * bins.mass.sum()
    if not (is_close and plan.feed is None and unused_columns(plan)):
        return None
    return Doubt(
        f"{name!r} is positive just where the score reaches 0.5, so it looks like the predicted "
        "class. If so, give " + marked("label") + " the true one. To take it as the truth, give "
        + marked("label") + f" {name!r}."
    )  # fmt: skip


def _doubt_confidence(plan: Plan, field: str, scores: Any, state: Any) -> Doubt | None:
    """The probability of whichever of two classes was predicted is never below a half."""
    is_open = plan.score_type in (None, "percent") and not plan.negative_sampling_rate
    if not is_open or scores.score_type != "probability":
        return None
    bins, count = scores.bins(), sum(scores.effective_counts())
    if count < _MIN_EVENTS or bins.low[0] < 0.5 or bins.high[-1] < 0.75:
        return None
    message = Message(
        f"No score in {name_of(plan, field)!r} is below 0.5, even for negatives, so these look "
        "like confidences in the predicted class. "
    )
    confidence = marked("score_type") + " confidence"
    first = "divide them by 100 and " if plan.score_type == "percent" else ""
    to_keep = f" If they are probabilities of the positive class, {first}give "
    to_keep += marked("score_type") + " probability."
    if "prediction" in plan.by_role:
        decided = state.figures(["recall", "specificity"])
        recall, false_alarms = decided["recall"], 1 - decided["specificity"]
        if recall or false_alarms:
            is_doubtful = not _is_on_roc_curve(bins, recall, false_alarms)
        else:
            is_doubtful = _has_excess_negatives(bins, count)
        return Doubt(message + "If so, give " + confidence + "." + to_keep) if is_doubtful else None
    is_cut_off = _is_cut_off(bins, count)
    has_excess = _has_excess_negatives(bins, count, 0.01 if is_cut_off else _MIN_EXCESS)
    if not (is_cut_off or has_excess):
        return None
    # A model may also be sure of everything, or only its flagged events may have been kept.
    remedy, has_prediction = _name_prediction(plan, field)
    auc = scores.roc_auc()
    stops = auc < 0.5 or (has_excess and (is_cut_off or auc < 0.65))
    stops |= has_prediction and (auc < 0.65 or bins.low[0] < 0.6)
    if not (stops or is_cut_off):
        return None
    if plan.versus is not None:
        remedy = "If both models' are, give " + marked("prediction") + " each one's class and "
        remedy += confidence + ". If only these are, first take 1 minus them for negative "
        remedy += "predictions."
    elif plan.template is not None:
        remedy += confidence + ", with no template."
    else:
        remedy += confidence + "."
    return Doubt(message + remedy + to_keep, stops)


def _name_prediction(plan: Plan, field: str) -> tuple[Message, bool]:
    """The start of the remedy, and whether the header shows that there is a predicted class."""
    prediction, unused = marked("prediction"), unused_columns(plan)
    for name in unused:
        if names.has_column([name], None, names.PREDICTED_LABEL_NAMES):
            return "If so, give " + prediction + f" {name!r} and ", True
    label = name_of(plan, plan.by_role["label"].name)
    if plan.label is None and unused and names.has_column([label], None, names.EITHER_LABEL_NAMES):
        if (label, name_of(plan, field)) == ("Label", "Score"):  # as PyCaret 2 writes
            remedy = f"If {label!r} is that class, give " + marked("label") + " the true one, "
            return remedy + prediction + f" {label!r} and ", True
        remedy = "If so, give " + marked("label") + " the true class's column, "
        return remedy + prediction + " the predicted one's and ", False
    return "If so, give " + prediction + " that class's column and ", False


def _is_on_roc_curve(bins: Bins, recall: float, false_alarms: float) -> bool:
    """Whether some threshold gives these decisions."""
    found, raised = (np.cumsum([0, *x[::-1]]) / x.sum() for x in (bins.positives, bins.negatives))
    slack = 1e-9
    fits = (found[:-1] - slack <= recall) & (recall <= found[1:] + slack)
    fits &= (raised[:-1] - slack <= false_alarms) & (false_alarms <= raised[1:] + slack)
    return bool(fits.any())


def _is_cut_off(bins: Bins, count: float) -> bool:
    """Whether the scores stop short at a half, where probabilities would thin out towards it."""
    (nearest, next_nearest), _ = np.histogram(bins.low, [0.5, 0.55, 0.6], weights=bins.mass)
    return bool(nearest * count >= _MIN_EVENTS * bins.mass.sum() and nearest > next_nearest / 2)


def _has_excess_negatives(bins: Bins, count: float, margin: float = _MIN_EXCESS) -> bool:
    """Whether there are far more negatives than the scores allow for, as probabilities."""
    seen = bins.negatives.sum() / bins.mass.sum()
    expected = 1 - np.average(bins.means(), weights=bins.mass)
    if seen <= expected + margin:
        return False
    shares = np.clip([[seen, 1 - seen], [expected, 1 - expected]], 1e-9, 1)
    return bool(count * shares[0] @ np.log(shares[0] / shares[1]) > _EVIDENCE)


def _doubt_logit(plan: Plan, field: str) -> Doubt | None:
    """The second item of a list. A list of one logit, which is the log-odds, has none."""
    name = name_of(plan, field)
    if plan.score_type != "logit" or not name.endswith(".1"):
        return None
    message = Message(
        f"If {name!r} is one of two classes' logits, it is not the positive class's log-odds, "
        "and these metrics are wrong. "
    )
    if plan.versus is not None or plan.template is not None:
        return Doubt(message + "Subtract the other class's logit from it first.", stops=False)
    both = f"{name.removesuffix('1')}0,{name}"
    return Doubt(message + "Give " + marked("score") + f" {both!r}.", stops=False)


def _doubt_direction(plan: Plan, field: str, scores: Any) -> Doubt | None:
    """An AUC too far below a half to be a weak model's bad luck."""
    auc, (negatives, positives) = scores.roc_auc(), scores.effective_counts()
    count = negatives + positives
    z = (0.5 - auc) / math.sqrt((count + 1) / (12 * negatives * positives))  # Mann-Whitney's
    if not (auc < 0.4 and z > 2.3):
        return None
    if z < 4:  # with few events, the other reading must also predict them well
        is_telling = auc < 0.25 and scores.score_type == "probability"
        if not (is_telling and count * _gain_if_reversed(scores.bins()) > _EVIDENCE):
            return None
    name = name_of(plan, field)
    message = Message(
        f"{name!r} ranks the classes backwards (AUC {auc:.3f}), so it looks like the other "
        "class's probability. If so, give "
    )
    if plan.feed is None and plan.versus is None and plan.template is None and not plan.trials:
        message += marked("pos_label") + f" {next(iter(scores.label_space), 0)!r}, or "
    message += marked("score") + " the positive class's column."
    if plan.scores or plan.score_type or plan.pos_label is not None:
        return Doubt(message, stops=False)
    return Doubt(message + " To take it as it is, give " + marked("score") + f" {name!r}.")


def _gain_if_reversed(bins: Bins) -> float:
    """By how much 1 minus the score beats a coin, in log likelihood for each event."""
    scores = bins.means().clip(1e-6, 1 - 1e-6)
    gain = bins.negatives @ np.log(2 * scores) + bins.positives @ np.log(2 * (1 - scores))
    return float(gain / bins.mass.sum())


def advise(plan: Plan, error: InputError) -> None:
    """Give a state's refusal of a value the remedy that a job has for it."""
    role, value = roles_of(plan).get(error.field), error.value
    if role and role.setting == "label" and isinstance(value, int | float) and value in PADDING:
        if plan.trials is None and plan.feed is None:
            condition = repr(_excluding(plan, int(value)))
            error.remedy = (
                "If it is padding, leave those rows out with {setting} " + condition + "."
            )
            error.setting = "`where`"
    elif isinstance(value, list) and error.problem.startswith("which sums to"):
        error.remedy, error.setting = "Name every class's probability in {setting}.", "score"
    elif error.setting == "pos_label" and plan.score_type == "confidence":
        error.problem += " (a confidence is for two classes; with more, give no score or its type)"
    elif error.setting == "score_type" and isinstance(value, float):
        if plan.score_type == "percent":
            error.value, error.problem = round(100 * value, 9), "outside 0 to 100"
        elif 1 < value < 50 and plan.score_type == "confidence":
            error.remedy = "Only 50 to 100 is read as a percentage. Divide the column by 100."
        elif 1 < value <= 100 and plan.score_type is None:
            error.remedy = (
                "It looks like a percentage: if so, set {setting} to percent. "
                "For log-odds set it to logit, and for any other score to rank."
            )
