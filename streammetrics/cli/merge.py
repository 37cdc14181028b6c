"""`streammetrics merge`."""

from dataclasses import replace
from typing import Annotated

import typer

from streammetrics.cli import options
from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.startup import load_numba
from streammetrics.core.errors import StreamMetricsError


@options.grouped()
def merge(
    states: Annotated[
        list[str],
        typer.Argument(metavar="STATE...", help="Files written by --save, globs or folders."),
    ],
    threshold: options.Threshold = None,
    *,
    gate: Gate,
    delivery: Delivery,
) -> None:
    """Add up saved states, and report as if their events had been read in one run."""
    from streammetrics.io.evaluate import merge_files
    from streammetrics.io.files import expand

    paths = expand(states)
    delivery.check([], [*paths, *gate.inputs])
    load_numba()
    saved = shown = merge_files(paths)
    if threshold is not None:
        if not hasattr(saved.state, "with_threshold"):
            raise StreamMetricsError(
                f"`threshold` cannot be changed in a saved {type(saved.state).__name__}. "
                "Give it to the runs that save the states."
            )
        shown = replace(saved, state=saved.state.with_threshold(threshold))
    gate.deliver(delivery, saved.state, shown.report(), gate.checked(shown.state))
