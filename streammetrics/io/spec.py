"""The settings of a job and of a join, each with its type, default and help.

The command line's options, the monitor's TOML keys and the Python arguments all derive from these
fields. `--help` reads them, so this module must not import NumPy, Numba or Arrow.
"""

import functools
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import timedelta
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

from streammetrics.core.errors import Message, Setting, StreamMetricsError

Length = str | float | timedelta  # "5m", or seconds
Names = str | Sequence[str]

COLUMNS, METRICS = "Columns (a name, or a position from 1)", "Metrics"
PARTS, FILES, JOIN = "Slices and windows", "Files", "Labels in other files"
NO_TIMEOUT = "none"
# What states call the settings that a job knows by another name.
SETTING_OF_ARGUMENT = {"labels": "classes", "size": "window", "kinds": "accumulator"}


class Option(NamedTuple):
    """Annotates a field that is also on the command line."""

    panel: str | None  # of the help; None for a positional argument
    metavar: str | None  # None for a flag
    help: str
    flags: tuple[str, ...] = ()  # where they differ from the field's name
    files_only: bool = False  # a monitor does not take it
    is_argument: bool = False  # it goes to the accumulator's constructor
    commas: bool = False  # on the command line, commas separate its values


def column(text: str) -> Option:
    return Option(COLUMNS, "COLUMN", text)


def argument(metavar: str | None, text: str, commas: bool = False) -> Option:
    return Option(METRICS, metavar, text, is_argument=True, commas=commas)


# The fields that other specs or commands take too.
Threshold = Annotated[
    float | None,
    argument("NUMBER", "A score at or above this predicts positive. 0.5, or 0 for logits."),
]
MaxSlices = Annotated[int, Option(PARTS, "N", "Values past this many share the slice (other).")]
AccumulatorName = Annotated[
    str | type | None,
    Option(METRICS, "MODULE:CLASS", "Your own accumulator, from this folder or PYTHONPATH."),
]


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """Which columns to read, and what to measure. `io.job.Job` runs it."""

    label: Annotated[
        Names | None, column("The true label. Names such as label or click are found.")
    ] = None
    score: Annotated[
        Names | None,
        column(
            "The model's score. Names such as score or pctr are found. For classes, one for each: "
            "repeat it, or give a list such as cat,dog or, for files, a pattern such as 'p*'."
        ),
    ] = None
    versus: Annotated[
        str | None, column("A second model's score for the same events, to compare with.")
    ] = None
    prediction: Annotated[str | None, column("The predicted class, alone or beside --score.")] = (
        None
    )
    weight: Annotated[str | None, column("Each row's weight.")] = None
    trials: Annotated[
        str | None, column("How many events each row sums up. --label then holds their positives.")
    ] = None
    group: Annotated[str | None, column("Each row's group, if the --accumulator takes one.")] = None

    where: Annotated[
        Names | None,
        Option(COLUMNS, "FIELD=VALUE", "Count only these rows, or FIELD!=VALUE. Repeatable."),
    ] = None

    # A setting that goes to the accumulator is None unless given, so that any given value holds.
    unlabelled: Annotated[
        bool, Option(METRICS, None, "Describe scores that have no labels yet.")
    ] = False
    pos_label: Annotated[
        bool | int | float | str | None,
        argument("VALUE", "The positive label, unless that is 1, true or yes."),
    ] = None
    classes: Annotated[
        Sequence[int | str] | None,
        argument("A,B,...", "The classes, in the order of any --score columns.", commas=True),
    ] = None
    threshold: Threshold = None
    score_type: Annotated[
        Literal["probability", "percent", "confidence", "logit", "rank"] | None,
        argument(
            "KIND",
            "probability (the default), percent, confidence (in the predicted class), logit, "
            "or rank for any other real score.",
        ),
    ] = None
    max_bins: Annotated[
        int | None, argument("N", "The AUC is exact up to this many distinct scores: 16384.")
    ] = None
    negative_sampling_rate: Annotated[
        float | Sequence[float] | None,
        argument(
            "SHARE",
            "The share of negatives that the model was trained on. "
            "To compare, give it once, or once for each model.",
        ),
    ] = None
    one_vs_one: Annotated[bool, argument(None, "Also the AUC over pairs of classes.")] = False
    accumulator: AccumulatorName = None

    by: Annotated[
        Names | None, Option(PARTS, "COLUMN", "A slice for each value. Repeat it for combinations.")
    ] = None
    version: Annotated[
        str | None,
        Option(
            PARTS,
            "FIELD",
            "Which version of the model scored each event. Versions are compared with each other.",
            flags=("--version-field",),
        ),
    ] = None
    max_slices: MaxSlices = 10_000
    time: Annotated[
        str | None, Option(PARTS, "COLUMN", "Event times. Names such as timestamp are found.")
    ] = None
    window: Annotated[
        Length | None,
        Option(PARTS, "LENGTH", "A row for each stretch this long, such as 1h or 7d, or none."),
    ] = None
    step: Annotated[
        Length | None,
        Option(
            PARTS, "LENGTH", "Start a window this often, so that they overlap.", files_only=True
        ),
    ] = None
    lateness: Length | None = None
    time_format: Annotated[
        str | None,
        Option(PARTS, "FORM", "day-first, month-first, epoch, excel, or such as %d/%m/%Y."),
    ] = None
    decimal: Annotated[
        str | None, Option(FILES, "CHAR", "The decimal mark, . or , where numbers do not show it.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class JoinSpec:
    """Labels that come apart from their predictions, in other files or on a feed of their own."""

    label_files: Annotated[
        Sequence[str] | None,
        Option(
            JOIN,
            "FILE",
            "Files, globs or folders of labels, to join by id.",
            flags=("--labels",),
            files_only=True,
        ),
    ] = None
    same_order: Annotated[
        bool, Option(JOIN, None, "Match the labels by row, not by id.", files_only=True)
    ] = False
    id: Annotated[str | None, Option(JOIN, "COLUMN", "What a prediction and its label share.")] = (
        None
    )
    timeout: Annotated[
        Length | None, Option(JOIN, "LENGTH", "How long a label may take, such as 30m, or none.")
    ] = None
    on_timeout: Annotated[
        Literal["negative", "unknown"],
        Option(JOIN, "KIND", "What no label means: negative, as for clicks, or unknown."),
    ] = None  # type: ignore[assignment]  # it is required, with a message that explains it
    label_id: Annotated[
        str | None, Option(JOIN, "COLUMN", "The labels' id, if it is not --id.")
    ] = None
    label_time: Annotated[
        str | None, Option(JOIN, "COLUMN", "The labels' time, if it is not --time.")
    ] = None
    labels_until: Annotated[
        str | None,
        Option(
            JOIN,
            "TIME",
            "When the labels were exported. By default, their newest.",
            files_only=True,
        ),
    ] = None
    provisional: Annotated[
        bool,
        Option(
            JOIN, None, "Estimate the final metrics, with pending predictions.", files_only=True
        ),
    ] = False
    positives_only: Annotated[
        bool,
        Option(
            JOIN, None, "Every row of labels is a positive, such as a click.", ("--all-positive",)
        ),
    ] = False
    negative_label: Annotated[
        int | str, Option(JOIN, "VALUE", "The label that a timeout counts as.")
    ] = 0
    max_pending: Annotated[
        int, Option(JOIN, "N", "The most predictions to hold.", files_only=True)
    ] = 50_000_000

    # Only a monitor has these. A source's address and settings may hold a password.
    source: str | None = field(default=None, repr=False)
    source_settings: dict[str, Any] = field(default_factory=dict, repr=False)
    format: str | None = None  # by default the model's, with its settings
    format_settings: dict[str, Any] = field(default_factory=dict, repr=False)
    observable: str | None = None  # a field that is false where the outcome can never be seen
    grace: Length | None = None

    def __post_init__(self) -> None:
        if self.on_timeout not in ("negative", "unknown") and not self.same_order:
            by_row = " With no ids, to match labels by row, give " + Setting("same_order") + "."
            raise StreamMetricsError(
                "Set " + Setting("on_timeout") + " to say what a prediction with no label is: "
                '"negative", as when no click came, or "unknown", which leaves it out.'
                + (by_row if self.label_files else "")
            )

    @property
    def has_timeout(self) -> bool:
        return self.timeout not in (None, NO_TIMEOUT)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How files are written. What is None is worked out from each file."""

    encoding: Annotated[str, Option(FILES, "NAME", "The encoding of text, such as cp1252.")] = (
        "utf-8"
    )
    separator: Annotated[
        str | None, Option(FILES, "CHAR", "What separates cells, if it is not found.")
    ] = None
    header: Annotated[
        bool | None, Option(FILES, None, "Whether there is a header, if it is unclear.")
    ] = None
    quotes: Annotated[
        bool | None, Option(FILES, None, "Whether quotes enclose cells, or are text.")
    ] = None
    sheet: Annotated[str | None, Option(FILES, "NAME", "The sheet of a workbook.")] = None
    plain_files: Annotated[
        bool, Option(FILES, None, "The files are in no Delta table, if that cannot be checked.")
    ] = False

    def __post_init__(self) -> None:
        check_types(self)
        if self.separator in ("\\t", "tab"):
            object.__setattr__(self, "separator", "\t")


def option_of(annotation: Any) -> Option | None:
    """The `Option` in a field's annotation."""
    return next((x for x in getattr(annotation, "__metadata__", ()) if isinstance(x, Option)), None)


def options_of(spec: type) -> dict[str, Option]:
    """The fields that are on the command line."""
    hints = get_type_hints(spec, include_extras=True)
    return {name: option for name, hint in hints.items() if (option := option_of(hint))}


def check_types(settings: Any) -> None:
    """Refuse another type where a field takes text or a flag. States check the numbers."""
    spec: type = type(settings)
    for name, kinds in _plain_types(spec).items():
        if not isinstance(value := getattr(settings, name), kinds):
            wanted = "text" if str in kinds else "True or False"
            raise StreamMetricsError(Setting(f"`{name}`") + f" takes {wanted}, not {value!r:.80}.")


@functools.cache
def _plain_types(spec: type) -> dict[str, tuple[type, ...]]:
    kinds = {name: get_args(hint) or (hint,) for name, hint in get_type_hints(spec).items()}
    return {name: each for name, each in kinds.items() if {*each} <= {str, bool, NoneType}}


def given(settings: Any) -> dict[str, Any]:
    """The fields of a spec that are not at their defaults."""
    defaults = {
        each.name: each.default if each.default_factory is MISSING else each.default_factory()
        for each in fields(settings)
    }
    values = {name: getattr(settings, name) for name in defaults}
    return {name: value for name, value in values.items() if value != defaults[name]}


def in_job_terms(text: str) -> str:
    """A state's message, with each of its arguments named as the setting that a job has for it.

    >>> in_job_terms(Setting("size") + " is 'size'.")
    "window is 'size'."
    """
    if isinstance(text, Setting):
        name = SETTING_OF_ARGUMENT.get(*text.settings)
        return text if name is None else Setting(name)
    return Message(*map(in_job_terms, text.parts)) if isinstance(text, Message) else text
