"""The `streammetrics` command. Each command is a module, which imports what it needs when run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from streammetrics import __version__
from streammetrics.cli.compare import compare
from streammetrics.cli.compile import compile_kernels
from streammetrics.cli.demo import demo
from streammetrics.cli.merge import merge
from streammetrics.cli.options import in_cli_terms
from streammetrics.cli.report import report
from streammetrics.cli.serve import serve
from streammetrics.cli.startup import tune_process
from streammetrics.core.errors import MissingExtraError, StreamMetricsError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(report)
app.command()(compare)
app.command()(merge)
app.command()(serve)
app.command()(demo)
app.command("compile")(compile_kernels)


def _show_version(asked: bool) -> None:
    if asked:
        print("streammetrics", __version__)
        raise typer.Exit


@app.callback()
def _streammetrics(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Classification metrics for files and streams of any size."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. An error that the user can put right gets no traceback."""
    if arguments is None:  # the process is ours, not that of a program that called us
        tune_process()
    try:
        app(arguments, prog_name="streammetrics")
    except (StreamMetricsError, MissingExtraError) as error:
        from streammetrics.render.text import printable_lines

        message = error.message if isinstance(error, StreamMetricsError) else str(error)
        print("Error:", printable_lines(in_cli_terms(message)), file=sys.stderr)
        sys.exit(1)
