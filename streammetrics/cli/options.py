"""Options that several commands share. `grouped` lets a command take a whole group of them."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from streammetrics.io.files.table import ReadOptions
    from streammetrics.io.job import Job


def option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


def column(text: str) -> Any:
    return option("Columns (a name, or a position from 1)", "COLUMN", text)


def grouped(*left_out: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show Typer each field of a dataclass parameter as an option, but for those `left_out`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command, eval_str=True).parameters
        groups = {n: p.annotation for n, p in own.items() if dataclasses.is_dataclass(p.annotation)}
        fields = {
            name: [field for field in dataclasses.fields(kind) if field.name not in left_out]
            for name, kind in groups.items()
        }
        shown = []
        for name, parameter in own.items():
            if name not in groups:
                shown.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            shown += [
                inspect.Parameter(
                    f.name, parameter.KEYWORD_ONLY, default=f.default, annotation=f.type
                )
                for f in fields.get(name, ())
            ]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            made = {
                name: kind(**{field.name: given.pop(field.name) for field in fields[name]})  # type: ignore[operator]
                for name, kind in groups.items()
            }
            command(**given, **made)

        run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
        return run

    return decorate


_METRICS, _PARTS, _FILES = "Metrics", "Slices and windows", "Files"

Label = Annotated[str | None, column("The true label. Names such as label or click are found.")]
Score = Annotated[
    list[str] | None,
    column(
        "The model's score. Names such as score or pctr are found. For classes, one for each: "
        "repeat it, or give a list such as cat,dog or a pattern such as 'p*'."
    ),
]
Threshold = Annotated[
    float | None,
    option(_METRICS, "NUMBER", "A score at or above this predicts positive. 0.5, or 0 for logits."),
]
Paths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE",
        help="CSV, TSV, JSON Lines, Parquet or xlsx files, globs or folders. - reads a pipe.",
    ),
]
Prediction = Annotated[str | None, column("The predicted class, alone or beside --score.")]
Weight = Annotated[str | None, column("Each row's weight.")]
Trials = Annotated[
    str | None, column("How many events each row sums up. --label then holds their positives.")
]
Unlabelled = Annotated[
    bool, option(_METRICS, None, "Describe scores that have no labels yet.", "--unlabelled")
]
PosLabel = Annotated[
    str | None, option(_METRICS, "VALUE", "The positive label, unless that is 1, true or yes.")
]
Classes = Annotated[
    str | None,
    option(_METRICS, "A,B,...", "The classes, in the order of any --score columns."),
]
ScoreType = Annotated[
    Literal["probability", "logit", "rank"],
    option(_METRICS, "KIND", "probability, logit, or rank for any other real score."),
]
MaxBins = Annotated[int, option(_METRICS, "N", "The AUC is exact up to this many distinct scores.")]
NegativeSamplingRate = Annotated[
    float, option(_METRICS, "SHARE", "The share of negatives that the model was trained on.")
]
OneVsOne = Annotated[
    bool, option(_METRICS, None, "Also the AUC over pairs of classes.", "--one-vs-one")
]
By = Annotated[
    list[str] | None,
    option(_PARTS, "COLUMN", "A slice for each value. Repeat it for combinations."),
]
MaxSlices = Annotated[int, option(_PARTS, "N", "Values past this many share the slice (other).")]
Time = Annotated[
    str | None, option(_PARTS, "COLUMN", "Event times. Names such as timestamp are found.")
]
Window = Annotated[
    str | None, option(_PARTS, "LENGTH", "A row for each stretch this long, such as 1h or 7d.")
]
Step = Annotated[
    str | None, option(_PARTS, "LENGTH", "Start a window this often, so that they overlap.")
]
TimeFormat = Annotated[
    str | None,
    option(_PARTS, "FORM", "day-first, month-first, epoch, excel, or such as %d/%m/%Y."),
]
Decimal = Annotated[
    str | None, option(_FILES, "CHAR", "The decimal mark, . or , where numbers do not show it.")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """The options that describe a `Job`, each under its setting's name."""

    label: Label = None
    score: Score = None
    prediction: Prediction = None
    weight: Weight = None
    trials: Trials = None
    unlabelled: Unlabelled = False
    pos_label: PosLabel = None
    classes: Classes = None
    threshold: Threshold = None
    score_type: ScoreType = "probability"
    max_bins: MaxBins = 16384
    negative_sampling_rate: NegativeSamplingRate = 1.0
    one_vs_one: OneVsOne = False
    by: By = None
    max_slices: MaxSlices = 10_000
    time: Time = None
    window: Window = None
    step: Step = None
    time_format: TimeFormat = None
    decimal: Decimal = None

    def job(self, **more: Any) -> "Job":
        """`more` adds to these settings, or replaces some."""
        from streammetrics.io.job import Job

        classes = None if self.classes is None else tuple(self.classes.split(","))
        settings: dict[str, Any] = vars(self) | {"classes": classes} | more
        return Job(**settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Files:
    """How files are written."""

    encoding: Annotated[str, option(_FILES, "NAME", "The encoding of text, such as cp1252.")] = (
        "utf-8"
    )
    separator: Annotated[
        str | None, option(_FILES, "CHAR", "What separates cells, if it is not found.")
    ] = None
    header: Annotated[
        bool | None,
        option(
            _FILES, None, "Whether there is a header, if it is unclear.", "--header/--no-header"
        ),
    ] = None
    quotes: Annotated[
        bool | None,
        option(_FILES, None, "Whether quotes enclose cells, or are text.", "--quotes/--no-quotes"),
    ] = None
    sheet: Annotated[str | None, option(_FILES, "NAME", "The sheet of a workbook.")] = None

    def read_options(self) -> "ReadOptions":
        from streammetrics.io.files.table import ReadOptions

        separator = "\t" if self.separator in ("\\t", "tab") else self.separator
        return dataclasses.replace(ReadOptions(**vars(self)), separator=separator)


Format = Annotated[
    Literal["table", "json", "csv"] | None,
    option("Output", "KIND", "table, json or csv. By default, as --output ends, or else table."),
]
Output = Annotated[
    Path | None, option("Output", "FILE", "Write the report to a file.", "--output", "-o")
]
Html = Annotated[Path | None, option("Output", "FILE", "Also write a page with charts.")]
Save = Annotated[
    Path | None, option("Output", "FILE", "Write the state, for merge or --reference.")
]

_OPTIONS = (
    *(field.name for field in dataclasses.fields(Columns)),
    *("labels", "id", "timeout", "on_timeout", "label_id", "label_time", "labels_until"),
    *("all_positive", "negative_label", "max_pending", "fail_if", "reference", "lateness"),
)
_MARKED, _BARE = "|".join(_OPTIONS), "|".join(name for name in _OPTIONS if "_" in name)
_NAMED_SETTING = re.compile(
    rf"""(?<!\w)'[^']*'|`(?P<marked>{_MARKED})`|(?<![\w/.-])(?P<bare>{_BARE})(?![\w/-]|\.\w)"""
    r"|(?:^|(?<=: )|(?<= and ))(?:The )?(?P<first>size|step|timeout|threshold)(?= is )"
)


def as_options(message: str) -> str:
    """A message of the library's, with settings spelt as options. Quoted values stay as they are.

    >>> as_options("size is 'max_bins'; `step` needs more bins (max_bins).")
    "--window is 'max_bins'; --step needs more bins (--max-bins)."
    """

    def spelt(found: re.Match[str]) -> str:
        name = found["marked"] or found["bare"] or found["first"]
        return (
            found[0]
            if name is None
            else "--" + {"size": "window"}.get(name, name).replace("_", "-")
        )

    return _NAMED_SETTING.sub(spelt, message)
