"""`streammetrics report`."""

import sys
from typing import Annotated

import typer

from streammetrics.cli import options
from streammetrics.cli.delivery import Delivery
from streammetrics.cli.progress import progress_bar
from streammetrics.cli.startup import load_numba


def report(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...",
            help="CSV, TSV, JSON Lines, Parquet or xlsx files, globs or folders. - reads a pipe.",
        ),
    ] = None,
    label: options.Label = None,
    score: options.Score = None,
    weight: options.Weight = None,
    trials: options.Trials = None,
    pos_label: options.PosLabel = None,
    threshold: options.Threshold = None,
    score_type: options.ScoreType = "probability",
    max_bins: options.MaxBins = 16384,
    negative_sampling_rate: options.NegativeSamplingRate = 1.0,
    encoding: options.Encoding = "utf-8",
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    sheet: options.Sheet = None,
    format: options.Format = None,
    output: options.Output = None,
    save: options.Save = None,
) -> None:
    """Measure the predictions in files of any size."""
    from streammetrics.io.evaluate import evaluate_files
    from streammetrics.io.files import STANDARD_INPUT, expand
    from streammetrics.io.formats.table import ReadOptions
    from streammetrics.io.job import Job

    if not files and sys.stdin.isatty():
        raise typer.BadParameter("Name a file, or pipe one in. No file? Try: streammetrics demo")
    paths = expand(files or [STANDARD_INPUT])
    job = Job(
        label=label,
        score=score,
        weight=weight,
        trials=trials,
        decimal=decimal,
        pos_label=pos_label,
        threshold=threshold,
        score_type=score_type,
        max_bins=max_bins,
        negative_sampling_rate=negative_sampling_rate,
    )
    separator = "\t" if separator in ("\\t", "tab") else separator
    reading = ReadOptions(encoding=encoding, separator=separator, header=header, sheet=sheet)
    delivery = Delivery(format, output, save)
    delivery.check(paths)
    load_numba()
    with progress_bar(paths) as on_progress:
        evaluation = evaluate_files(job, paths, reading, on_progress)
    delivery.send(evaluation)
