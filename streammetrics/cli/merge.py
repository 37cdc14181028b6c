"""`streammetrics merge`."""

from dataclasses import replace
from pathlib import Path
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
        typer.Argument(metavar="STATE", help="Files written by --save, globs or folders."),
    ],
    threshold: options.Threshold = None,
    *,
    gate: Gate,
    delivery: Delivery,
) -> None:
    """Add up saved states, and report as if their events had been read in one run."""
    from streammetrics.io.evaluate import merge_files
    from streammetrics.io.files.opening import expand

    paths = expand(states)
    # A total that a glob swept up would count its events twice when the command is run again.
    swept_up = set(paths).difference(states[:1])
    if delivery.save and any(Path(path).resolve() == delivery.save.resolve() for path in swept_up):
        raise StreamMetricsError(
            f"{delivery.save} is among the states to add up, so its events could count twice. "
            "Save under another name or, to add to it, name it first."
        )
    delivery.check([], [*paths, *gate.inputs])
    load_numba()
    saved = shown = merge_files(paths)
    if threshold is not None:
        from streammetrics.accumulators.difference import whole

        if not hasattr(whole(saved.state), "with_threshold"):
            raise StreamMetricsError(
                "`threshold` can be changed only in states of one binary score. "
                "Give it to the runs that save these."
            )
        shown = replace(saved, state=saved.state.with_threshold(threshold))
    report = shown.report(threshold is not None)
    gate.deliver(delivery, saved.state, report, gate.checked(shown.state))
