"""`streammetrics merge`."""

from typing import Annotated

import typer

from streammetrics.cli import options
from streammetrics.cli.delivery import Delivery


def merge(
    states: Annotated[
        list[str],
        typer.Argument(metavar="STATE...", help="Files written by --save, globs or folders."),
    ],
    threshold: options.Threshold = None,
    format: options.Format = None,
    output: options.Output = None,
    save: options.Save = None,
) -> None:
    """Add up saved states, and report as if their events had been read in one run."""
    from streammetrics.io.evaluate import merge_files
    from streammetrics.io.files import expand

    paths = expand(states)
    delivery = Delivery(format, output, save)
    delivery.check(paths, inputs_are_states=True)
    delivery.send(merge_files(paths), threshold)
