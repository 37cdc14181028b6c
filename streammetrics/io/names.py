"""Finding a column by its name, by its position, or because its name is an obvious one."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from streammetrics.core.errors import StreamMetricsError

_MOST_NAMES_LISTED = 40

# Groups of names, the surest first. A group is tried only if those before it match nothing.
ObviousNames = Sequence[Sequence[str]]

LABEL_NAMES: ObviousNames = (
    ("label", "labels", "y_true", "true_label", "truth", "ground_truth", "click", "clicked",
     "is_click"),
    ("target", "actual", "outcome", "observed", "obs", "y_test", "y", "class"),
)  # fmt: skip
POSITIVES_NAMES: ObviousNames = (("clicks", "positives", "successes"), *LABEL_NAMES)
_PROBABILITIES = (
    "probability", "proba", "prob", "pctr", "y_prob", "y_proba", "y_pred_proba", "pred_proba",
    "pred_prob", "predicted_probability",
)  # fmt: skip
_SCORES = ("score", "scores", "y_score")
_PREDICTIONS = ("prediction", "pred", "y_pred", "p")
SCORE_NAMES: dict[str, ObviousNames] = {
    "probability": (_PROBABILITIES, _SCORES, _PREDICTIONS),
    "logit": (("logit", "logits", "log_odds"), _SCORES),
    "rank": (_SCORES, ("logit", "logits"), _PROBABILITIES, _PREDICTIONS),
}


class ColumnError(StreamMetricsError):
    """A column that is absent, or that could be any of several."""


def plain(name: str) -> str:
    """A name without the case, spacing and punctuation that people vary.

    >>> plain(" Y True ") == plain("y_true")
    True
    """
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(letter for letter in folded if letter.isalnum()) or folded.strip()


def find_column(
    names: Sequence[str], wanted: str | None, option: str, obvious: ObviousNames = ()
) -> int:
    """The index of the column that `wanted` names or numbers from 1, else of the obvious one.

    >>> find_column(["id", "Y True"], None, "--label", LABEL_NAMES)
    1
    """
    if wanted is None:
        matches = next(filter(None, (_matches(names, group) for group in obvious)), [])
    else:
        matches = [i for i, name in enumerate(names) if name == wanted] or _matches(names, [wanted])
        if not matches and wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            matches = [int(wanted) - 1]
    if len(matches) == 1:
        return matches[0]
    if matches:
        problem = f"Several columns could be {option}: {_listed(names, matches)}"
    else:
        lack = "is an obvious choice" if wanted is None else f"is called {wanted!r}"
        problem = f"No column {lack}. The columns are: {_listed(names, range(len(names)))}"
    raise ColumnError(f"{problem}. Give {option} a name or a position.")


def column_title(names: Sequence[str], index: int) -> str:
    """What to call a column that may have no name."""
    return names[index].strip() or f"column {index + 1}"


def _matches(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    spellings = {plain(name) for name in wanted}
    return [i for i, name in enumerate(names) if plain(name) in spellings]


def _listed(names: Sequence[str], indices: Sequence[int]) -> str:
    shown = [
        f"{i + 1} {repr(names[i][:60]) if names[i] else '(no name)'}"
        for i in indices[:_MOST_NAMES_LISTED]
    ]
    rest = len(indices) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
