"""The `streammetrics` command. Each command is a module, which imports what it needs when run."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

import click

from streammetrics import __version__
from streammetrics.cli.options import in_cli_terms
from streammetrics.cli.startup import check_environment, tune_process
from streammetrics.core.errors import MissingExtraError, StreamMetricsError

_COMMANDS = ("report", "compare", "merge", "serve", "demo", "compile")


class _LazyGroup(click.Group):
    """A command is the function that is named as its module."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # A name that is misspelt needs them all, to suggest one.
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:
            self.add_command(getattr(importlib.import_module(f"{__name__}.{name}"), name))
        return self.commands.get(cmd_name)


@click.group(cls=_LazyGroup, context_settings={"max_content_width": 120})
@click.version_option(__version__, message="streammetrics %(version)s", help="Show the version.")
def app() -> None:
    """Classification metrics for files and streams of any size."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. An error that the user can put right gets no traceback."""
    if arguments is None:  # the process is ours, not that of a program that called us
        tune_process()
    try:
        check_environment()
        app(arguments, prog_name="streammetrics")
    except (StreamMetricsError, MissingExtraError) as error:
        from streammetrics.render.text import printable_lines

        message = error.message if isinstance(error, StreamMetricsError) else str(error)
        print("Error:", printable_lines(in_cli_terms(message)), file=sys.stderr)
        sys.exit(1)
