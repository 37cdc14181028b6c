"""What counts as trouble. Rules are plain values, built in Python, from text or from a table."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from inspect import signature
from typing import Any, Literal, get_args

import msgspec

from ..core.errors import StreamMetricsError, import_extra
from ..core.figures import Figure
from ..streams.times import duration

Against = Literal["reference", "history"]
Direction = Literal["worse", "falls", "rises", "changes"]


class RuleError(StreamMetricsError):
    """A rule that cannot be read, or cannot be applied to the state at hand."""


class _Rule(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"
):
    name: str = ""
    slices: bool = True  # False: only all the events together

    @property
    def title(self) -> str:
        """What the rule's alerts are filed under. It leaves out sizes, which may be retuned."""
        return self.name or self._title()

    def _title(self) -> str:
        raise NotImplementedError


class Limit(_Rule, frozen=True, tag="limit"):
    """A rule that fires when a metric is `below` one value, or `above` another."""

    figure: str
    below: float | None = None
    above: float | None = None

    def __post_init__(self) -> None:
        low, high = self.ends
        if (self.below is None and self.above is None) or not low <= high:
            raise RuleError("A limit needs `below`, `above`, or both with `below` the smaller.")

    @property
    def ends(self) -> tuple[float, float]:
        return (
            -math.inf if self.below is None else self.below,
            math.inf if self.above is None else self.above,
        )

    def _title(self) -> str:
        sides = (side for side in ("below", "above") if getattr(self, side) is not None)
        return f"{self.figure} {' or '.join(sides)} limit"


class _Move(_Rule, frozen=True):
    figure: str
    by: float | str | None = None
    direction: Direction = "worse"

    def __post_init__(self) -> None:
        _check_choice("direction", self.direction, get_args(Direction))
        if self.by is not None:
            _size(self.by, 1.0)

    def size(self, about: Figure, baseline: float) -> float:
        """The smallest move from `baseline` that matters."""
        usual = 0.02 if about.better == "higher" else "10%"
        return _size(usual if self.by is None else self.by, baseline)

    def signs(self, about: Figure) -> tuple[int, ...]:
        """The directions of trouble."""
        way = about.better if self.direction == "worse" else self.direction
        return {"higher": (-1,), "falls": (-1,), "lower": (1,), "rises": (1,)}.get(
            way or "", (-1, 1)
        )


class Change(_Move, frozen=True, tag="change"):
    """A rule that fires when a metric moves by more than `by`, an amount or a share like "10%".

    `by` defaults to 0.02 for metrics such as the AUC, and to "10%" for losses and calibration.
    The baseline is the slice's "reference" or its recent "history"; by default, its reference if
    one was given.
    """

    against: Against | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("against", self.against, (None, *get_args(Against)))

    def _title(self) -> str:
        verb = "worsens" if self.direction == "worse" else self.direction
        return f"{self.figure} {verb}" + (f" from {self.against}" if self.against else "")


class VersionGap(_Move, frozen=True, tag="versions"):
    """A rule that fires when a version's metric is worse, by over `by`, than an older version's.

    The two are compared in the windows that they share. `by` is as in `Change`.
    """

    def _title(self) -> str:
        verb = "worsens" if self.direction == "worse" else self.direction
        return f"{self.figure} {verb} between versions"


class Detector(_Move, frozen=True, tag="detector", kw_only=True):
    """A rule like `Change` in which a `river.drift` detector, given or named, judges noise."""

    detector: Any = "ADWIN"
    parameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.detector, str):  # kept by name, so that the rule can be saved
            kind = type(self.detector)
            if kind is not self._kind(kind.__name__):
                raise RuleError(f"{kind.__name__} is not river's own, so it could not be saved.")
            # A river object keeps each argument of its constructor under the same name.
            given = {name: getattr(self.detector, name) for name in signature(kind).parameters}
            msgspec.structs.force_setattr(self, "parameters", given)
            msgspec.structs.force_setattr(self, "detector", kind.__name__)
        try:
            self.new()
        except (TypeError, ValueError) as error:
            raise RuleError(str(error)) from None

    @staticmethod
    def _kind(name: str) -> Any:
        base = import_extra("river.base", "river").DriftDetector
        kinds = {
            known: kind
            for known, kind in vars(import_extra("river.drift", "river")).items()
            if isinstance(kind, type) and issubclass(kind, base)
        }
        _check_choice("detector", name, tuple(kinds))
        return kinds[name]

    def new(self) -> Any:
        return self._kind(self.detector)(**self.parameters)

    def _title(self) -> str:
        return f"{self.figure} by {self.detector}"


class ScoreDrift(_Rule, frozen=True, tag="drift"):
    """A rule that fires when the scores' PSI from their baseline is above `psi`."""

    psi: float = 0.1
    against: Against | None = None

    def __post_init__(self) -> None:
        _check_choice("against", self.against, (None, *get_args(Against)))
        if not 0 < self.psi < math.inf:
            raise RuleError(f"psi is {self.psi!r}; it must be above 0.")

    def _title(self) -> str:
        return "scores drift" + (f" from {self.against}" if self.against else "")


class VolumeFall(_Rule, frozen=True, tag="volume"):
    """A rule that fires when a window lacks more than the share `by` of its expected events.

    With `min_share`, a slice counts only if it had that share of all the events, and they have not
    moved to other slices.
    """

    by: float | str = "50%"
    min_share: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise RuleError(f'by is {self.by!r}; a fall in volume is a share, such as "50%".')
        if not 0 <= self.min_share <= 1:
            raise RuleError(f"min_share is {self.min_share!r}; it must be from 0 to 1.")

    @property
    def share(self) -> float:
        return _size(self.by, 1.0)

    def _title(self) -> str:
        return "volume falls"


class SkippedShare(_Rule, frozen=True, tag="skipped"):
    """A rule that fires when over the share `above` of events lack a label or a score."""

    above: float | str = "10%"

    def __post_init__(self) -> None:
        if not 0 <= self.share < 1:
            raise RuleError(f'above is {self.above!r}; it must be a share, such as "10%".')

    @property
    def share(self) -> float:
        return _size(self.above, 1.0)

    def _title(self) -> str:
        return "skipped_share above limit"


class StalledLabels(_Rule, frozen=True, tag="stall"):
    """A rule that fires when labels lag predictions by more than `after`, or else the timeout."""

    after: float | str | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            duration(self.after, "after")

    def _title(self) -> str:
        return "labels stall"


Rule = (
    Limit | Change | Detector | VersionGap | ScoreDrift | VolumeFall | SkippedShare | StalledLabels
)

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_METRIC = r"(?P<figure>\w+(?:\([^()]*\))?)"
_AGAINST = r"(?: from (?P<against>reference|history))?"
_MOVE = (
    rf"{_METRIC} (?:worsens|(?P<direction>falls|rises|changes))"
    rf"(?: (?:by )?(?P<by>{_NUMBER}%?))?"
)
_PHRASES = {
    "volume": rf"volume falls(?: (?:by )?(?P<by>{_NUMBER}%?))?",
    "stall": r"labels stall(?: (?:for )?(?P<after>\d[\w. ]*))?",
    "skipped": rf"skipped[_ ]share above (?P<above>{_NUMBER}%?)",
    "drift": rf"scores drift(?: (?:by )?(?P<psi>{_NUMBER}))?{_AGAINST}",
    "limit": rf"{_METRIC}(?: below (?P<below>{_NUMBER}))?"
    rf"(?:(?: or)? above (?P<above>{_NUMBER}))?",
    "change": _MOVE + _AGAINST,
    "versions": _MOVE + " between versions",
}
_EXAMPLES = (
    'A rule names the trouble, as in "roc_auc below 0.7", "log_loss above 0.4 overall", '
    '"roc_auc falls 0.02", "calibration_ratio changes 10%", "scores drift 0.1", '
    '"skipped_share above 5%", "volume falls 50%" or "labels stall 30m".'
)
MAX_RULE_TEXT = 200


def rule(source: Rule | str | Mapping[str, Any]) -> Rule:
    """A rule from a short phrase, or from a table such as TOML gives, whose `kind` names its type.

    A phrase that ends in "overall" leaves the slices out.

    >>> rule("roc_auc falls 0.03") == Change("roc_auc", 0.03, "falls")
    True
    >>> rule({"kind": "limit", "figure": "recall", "below": 0.8}).title
    'recall below limit'
    """
    if isinstance(source, Rule):
        return source
    if not isinstance(source, str | Mapping):
        raise RuleError(f"{source!r:.{MAX_RULE_TEXT}} is not a rule. {_EXAMPLES}")
    try:
        return msgspec.convert(_table_of(source) if isinstance(source, str) else source, Rule)
    except msgspec.ValidationError as error:
        kinds = ", ".join(kind.__struct_config__.tag for kind in get_args(Rule))
        hint = f" The kinds are: {kinds}." if "kind" in str(error) else ""
        raise RuleError(
            f"In the rule {source!r:.200}: {str(error).rstrip('.'):.300}.{hint}"
        ) from None


def _table_of(text: str) -> dict[str, Any]:
    words = " ".join(text.lower().split()).replace(" %", "%")
    phrase = words.removesuffix(" overall")
    for kind, pattern in _PHRASES.items():
        if (
            " " in phrase
            and len(phrase) <= MAX_RULE_TEXT
            and (said := re.fullmatch(pattern, phrase))
        ):
            fields = {
                field: float(value) if re.fullmatch(_NUMBER, value) else value
                for field, value in said.groupdict().items()
                if value is not None
            }
            return {"kind": kind, "slices": phrase == words, **fields}
    raise RuleError(f"{text!r:.{MAX_RULE_TEXT}} is not a rule. {_EXAMPLES}")


def rules_of(sources: Any) -> list[Rule]:
    is_one = isinstance(sources, str | Mapping) or not isinstance(sources, Iterable)
    return [rule(source) for source in ([sources] if is_one else sources)]


def _size(by: float | str, baseline: float) -> float:
    if isinstance(by, str) and re.fullmatch(f"{_NUMBER} ?%", by) and float(by[:-1]) >= 0:
        return float(by[:-1]) / 100 * abs(baseline)
    if isinstance(by, int | float) and 0 <= by < math.inf:
        return by
    raise RuleError(f'by is {by!r}; it must be an amount such as 0.02, or a share such as "10%".')


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise RuleError(f"{name} is {value!r}. Choose from: {', '.join(map(repr, choices))}.")
