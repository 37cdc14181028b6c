"""Reading the files of `report` and `compare`, with any labels that lie in others."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from streammetrics.cli import options
from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.progress import progress_bar
from streammetrics.cli.startup import load_numba
from streammetrics.core.errors import StreamMetricsError

if TYPE_CHECKING:
    from streammetrics.io.evaluate import Evaluation
    from streammetrics.io.job import Job


def _option(metavar: str | None, text: str, *names: str) -> Any:
    return options.option("Labels in other files", metavar, text, *names)


Id = Annotated[str | None, _option("COLUMN", "What a prediction and its label share.")]
Timeout = Annotated[
    str | None, _option("LENGTH", "How long a label may take, such as 30m, or none.")
]
OnTimeout = Annotated[
    Literal["negative", "unknown"] | None,
    _option("KIND", "What no label means: negative, as for clicks, or unknown."),
]


@dataclass(frozen=True, kw_only=True)
class Join:
    """The options of a join of files."""

    labels: Annotated[
        list[str] | None, _option("FILE", "Files, globs or folders of labels, to join by id.")
    ] = None
    id: Id = None
    timeout: Timeout = None
    on_timeout: OnTimeout = None
    label_id: Annotated[str | None, _option("COLUMN", "The labels' id, if it is not --id.")] = None
    label_time: Annotated[
        str | None, _option("COLUMN", "The labels' time, if it is not --time.")
    ] = None
    labels_until: Annotated[
        str | None, _option("TIME", "When the labels were exported. By default, their newest.")
    ] = None
    all_positive: Annotated[
        bool, _option(None, "Every row of labels is a positive, such as a click.", "--all-positive")
    ] = False
    negative_label: Annotated[str, _option("VALUE", "The label that a timeout counts as.")] = "0"
    max_pending: Annotated[int, _option("N", "The most predictions to hold.")] = 50_000_000

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value != getattr(Join, name)]
        if given and not self.labels:
            raise StreamMetricsError(f"`{given[0]}` needs `labels`, the file to join.")
        if self.labels and self.on_timeout is None:
            raise StreamMetricsError(
                "Say with `on_timeout` what a prediction with no label is: negative, as when no "
                "click came, or unknown, which leaves it out."
            )


def evaluate(
    files: Sequence[str] | None,
    job: "Job",
    reading: options.Files,
    join: Join,
    gate: Gate,
    delivery: Delivery,
) -> "Evaluation":
    """Check all that can be checked, and then read."""
    from streammetrics.io.evaluate import evaluate_files
    from streammetrics.io.files.opening import STANDARD_INPUT, expand

    if not files and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("Name a file, or pipe one in. No file? Try: streammetrics demo")
    paths, label_paths = expand(files or [STANDARD_INPUT]), expand(join.labels or [])
    delivery.check([*paths, *label_paths], gate.inputs)
    load_numba()

    def new_state(job: "Job") -> Any:
        return gate.checked(job.new_state())

    with progress_bar([*paths, *label_paths]) as on_progress:
        if not label_paths:
            return evaluate_files(job, paths, reading.read_options(), on_progress, new_state)
        from streammetrics.io.joining import Labels, join_files

        settings = {name: x for name, x in vars(join).items() if name not in ("labels", "id")}
        labels = Labels(paths=label_paths, is_final=delivery.save is not None, **settings)
        return join_files(job, paths, labels, reading.read_options(), on_progress, new_state)
