"""Reading the files of `report` and `compare`, with any labels that lie in others."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.options import Given
from streammetrics.cli.progress import progress_bar
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.spec import JoinSpec, ReadOptions

if TYPE_CHECKING:
    from streammetrics.io.evaluate import Evaluation


def evaluate(
    files: Sequence[str] | None,
    settings: Given,
    reading: ReadOptions,
    join: Given,
    gate: Gate,
    delivery: Delivery,
) -> tuple["Evaluation", Gate]:
    """Check all that can be checked, and then read. The gate comes back with its reference."""
    from streammetrics.io.evaluate import evaluate_files
    from streammetrics.io.files.finding import STANDARD_INPUT, expand
    from streammetrics.io.job import Job

    if join and "label_files" not in join:
        raise StreamMetricsError(Setting(next(iter(join))) + " needs --labels, the file to join.")
    job, labels = Job(**settings), JoinSpec(**join) if join else None
    if not files and (sys.stdin is None or sys.stdin.isatty()):
        raise click.BadParameter("Name a file, or pipe one in. No file? Try: streammetrics demo")
    paths, label_paths = expand(files or [STANDARD_INPUT]), expand(join.get("label_files", []))
    delivery.check([*paths, *label_paths], gate.inputs)
    gate = replace(gate, kinds=job.kinds)

    def new_state(job: Job) -> Any:
        return gate.check(job.new_state())

    with progress_bar([*paths, *label_paths]) as on_progress:
        if labels is None:
            return evaluate_files(job, paths, reading, on_progress, new_state), gate
        from streammetrics.io.joining import join_files

        labels, is_final = replace(labels, label_files=label_paths), delivery.save is not None
        return join_files(job, paths, labels, reading, on_progress, new_state, is_final), gate
