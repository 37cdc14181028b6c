"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


def _column(text: str) -> Any:
    return _option("Columns (a name, or a position from 1)", "COLUMN", text)


Label = Annotated[str | None, _column("The true label. Names such as label or click are found.")]
Score = Annotated[str | None, _column("The model's score. Names such as score or pctr are found.")]
Weight = Annotated[str | None, _column("Each row's weight.")]
Trials = Annotated[
    str | None, _column("How many events each row sums up. --label then holds their positives.")
]

PosLabel = Annotated[
    str | None,
    _option("Metrics", "VALUE", "The positive label, unless that is 1, true or yes."),
]
Threshold = Annotated[
    float | None, _option("Metrics", "NUMBER", "A score at or above this predicts positive.")
]
ScoreType = Annotated[
    Literal["probability", "logit", "rank"],
    _option("Metrics", "KIND", "probability, logit, or rank for any other real score."),
]
MaxBins = Annotated[
    int, _option("Metrics", "N", "The AUC is exact up to this many distinct scores.")
]
NegativeSamplingRate = Annotated[
    float,
    _option("Metrics", "SHARE", "The share of negatives that the model was trained on."),
]

Encoding = Annotated[str, _option("Files", "NAME", "The encoding of text, such as cp1252.")]
Separator = Annotated[
    str | None, _option("Files", "CHAR", "What separates cells, if it is not found.")
]
Decimal = Annotated[
    str | None, _option("Files", "CHAR", "The decimal mark, . or , where numbers do not show it.")
]
Header = Annotated[
    bool | None,
    _option("Files", None, "Whether there is a header, if it is unclear.", "--header/--no-header"),
]
Sheet = Annotated[str | None, _option("Files", "NAME", "The sheet of a workbook.")]

Format = Annotated[
    Literal["table", "json", "csv"] | None,
    _option("Output", "KIND", "table, json or csv. By default, as --output ends, or else table."),
]
Output = Annotated[
    Path | None, _option("Output", "FILE", "Write the report to a file.", "--output", "-o")
]
Save = Annotated[
    Path | None, _option("Output", "FILE", "Write the state, for `streammetrics merge`.")
]
