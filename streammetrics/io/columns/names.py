"""Finding a column by its name, by its position, or because its name is an obvious one."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence

from streammetrics.core.errors import Message, Setting, StreamMetricsError
from streammetrics.core.names import normalize_name

_MAX_NAMES_LISTED = 40
_POSITION = re.compile(r"\d{1,9}")
_PUNCTUATION = re.compile(r"[\W_]+")

# Groups of names, the surest first. A group is tried only if those before it match nothing.
ObviousNames = Sequence[Sequence[str]]

LABEL_NAMES: ObviousNames = (
    ("label", "labels", "y_true", "true_label", "truth", "ground_truth", "click", "clicked",
     "is_click"),
    ("target", "actual", "outcome", "observed", "obs", "y_test", "y", "class"),
)  # fmt: skip
# Many tools call their prediction "label", so it is no sure choice beside a name for the truth.
EITHER_LABEL_NAMES: ObviousNames = (("label", "labels"),)
TRUTH_NAMES: ObviousNames = (
    (*LABEL_NAMES[1], "actuals", "actual_label", "actual_class", "y_actual", "true", "true_class",
     "gold", "gold_label", "expected", "expected_label", "target_label", "is_positive"),
)  # fmt: skip
POSITIVES_NAMES: ObviousNames = (("clicks", "positives", "successes"), *LABEL_NAMES)
_PROBABILITIES = (
    "probability", "proba", "prob", "pctr", "y_prob", "y_proba", "y_pred_proba", "pred_proba",
    "pred_prob", "predicted_probability", "probs", "probas", "probabilities",
)  # fmt: skip
_SCORES = ("score", "scores", "y_score")
_PREDICTIONS = ("prediction", "pred", "y_pred", "p")
SCORE_NAMES: dict[str, ObviousNames] = {
    "probability": (_PROBABILITIES, _SCORES, _PREDICTIONS),
    "percent": (("percent", "percentage", *_PROBABILITIES), _SCORES, _PREDICTIONS),
    "confidence": (
        ("confidence", "conf", "prediction_score"),
        _SCORES,
        _PROBABILITIES,
        _PREDICTIONS,
    ),
    "logit": (("logit", "logits", "log_odds"), _SCORES),
    "rank": (_SCORES, ("logit", "logits"), _PROBABILITIES, _PREDICTIONS),
}
DECISION_NAMES: ObviousNames = (
    ("prediction", "predicted", "pred", "y_pred", "predicted_label", "predicted_class",
     "pred_label", "pred_class", "predict", "prediction_label"),
)  # fmt: skip
PREDICTED_LABEL_NAMES: ObviousNames = (*DECISION_NAMES, *EITHER_LABEL_NAMES)
TIME_NAMES: ObviousNames = (
    ("timestamp", "datetime", "event_time", "ts"),
    ("date", "time"),
)
ID_NAMES: ObviousNames = (("id",), ("event_id", "prediction_id", "impression_id", "request_id"))


class ColumnError(StreamMetricsError):
    """Columns that do not fit a job."""


class UnmatchedColumnError(ColumnError):
    """A setting that fits none of `names`, or the several at the indices `matches`."""

    def __init__(
        self, setting: str, wanted: str | None, names: Sequence[str], matches: Sequence[int]
    ) -> None:
        super().__init__(setting, wanted, names, matches)
        self.setting, self.wanted, self.names, self.matches = setting, wanted, names, matches

    def message_for(self, noun: str, choice: str) -> Message:
        """The message, for a caller with its own word for a column and for what chooses one."""
        setting = marked(self.setting)
        listed = _format_names(self.names, self.matches or range(len(self.names)))
        if self.matches:
            problem = f"Several {noun}s could be " + setting + f": {listed}"
        elif self.wanted is None:
            problem = f"No {noun} is an obvious choice for " + setting
        else:
            problem = Message(f"No {noun} is called {self.wanted!r}")
        choices = "" if self.matches else f". The {noun}s are: {listed}"
        return problem + choices + ". Give " + setting + f" {choice}."

    @property
    def message(self) -> Message:
        return self.message_for("column", "a name or a position")

    def __str__(self) -> str:
        return str(self.message)


def marked(setting: str) -> Setting:
    """A setting for a message, in backticks, since most that choose columns are common words."""
    return Setting(f"`{setting}`")


def find_column(
    names: Sequence[str],
    wanted: str | None,
    setting: str,
    obvious: ObviousNames = (),
    taken: Collection[int] = (),
) -> int:
    """The index of the column that `wanted` names or numbers from 1, else of the obvious one.

    A guess passes over the `taken` columns, which other settings name.

    >>> find_column(["id", "Y True"], None, "label", LABEL_NAMES)
    1
    """
    if wanted is None:
        free = ["" if i in taken else name for i, name in enumerate(names)]
        matches = next(filter(None, (_matches(free, group) for group in obvious)), [])
        if setting == "label" and has_column([free[i] for i in matches], None, EITHER_LABEL_NAMES):
            coordinates = _matches(free, ["y"]) if has_column(names, "x") else []
            matches = sorted({*matches, *_matches(free, TRUTH_NAMES[0])} - {*coordinates})
    else:
        matches = [i for i, name in enumerate(names) if name == wanted] or _matches(names, [wanted])
        if not matches and _POSITION.fullmatch(wanted) and 1 <= int(wanted) <= len(names):
            matches = [int(wanted) - 1]
    if len(matches) != 1:
        raise UnmatchedColumnError(setting, wanted, list(names), matches)
    return matches[0]


def has_column(names: Sequence[str], wanted: str | None, obvious: ObviousNames = ()) -> bool:
    """Whether any column has the wanted name or, if none is wanted, an obvious one."""
    return any(_matches(names, group) for group in (obvious if wanted is None else [[wanted]]))


def expanded(
    names: Sequence[str], wanted: Sequence[str], setting: str, taken: Collection[str] = ()
) -> tuple[str, ...]:
    """`wanted`, with its comma lists split and each pattern replaced by the names that it fits.

    A pattern passes over `taken` names, and those that are obviously a label or a decision.

    >>> expanded(["label", "predicted", "p0", "p1", "q"], ["p*,q"], "score")
    ('p0', 'p1', 'q')
    """
    passed = {normalize_name(name) for name in (*taken, *DECISION_NAMES[0], *LABEL_NAMES[0])}
    found = []
    for entry in wanted:
        parts = [entry] if entry in names else [*filter(None, map(str.strip, entry.split(",")))]
        if not any(parts):  # as an unset shell variable gives
            raise ColumnError(marked(setting) + " is empty. Give it a name or a position.")
        for part in parts:
            if "*" not in part or part in names:
                found.append(part)
                continue
            pattern = fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", part))
            fits = [
                n
                for n in names
                if re.match(pattern, n.strip(), re.I) and normalize_name(n) not in passed
            ]
            if not fits:
                listed = _format_names(names, range(len(names)))
                problem = "No column fits " + marked(setting) + f" {part!r}."
                raise ColumnError(problem + f" The columns are: {listed}.")
            found += fits
    return tuple(found)


def unique_name(names: Sequence[str], index: int) -> str:
    """What a setting can call a column: its name, or its position if it has none of its own."""
    name = names[index]
    return name if name.strip() and names.count(name) == 1 else str(index + 1)


def column_title(names: Sequence[str], index: int) -> str:
    """What to call a column that may have no name."""
    return names[index].strip() or f"column {index + 1}"


def _matches(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    spellings = {normalize_name(name) for name in wanted}
    return [i for i, name in enumerate(names) if normalize_name(name) in spellings]


def _format_names(names: Sequence[str], indices: Sequence[int]) -> str:
    shown = [
        f"{i + 1} {repr(names[i][:60]) if names[i] else '(no name)'}"
        for i in indices[:_MAX_NAMES_LISTED]
    ]
    rest = len(indices) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
