"""Sending a command's result where the output options say."""

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal

from streammetrics.cli.options import in_cli_terms
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.spec import Option

_NOT_WRITTEN = ("xlsx", "xls", "parquet", "pdf", "png", "tsv", "jsonl", "gz", "zip")


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """The output options."""

    format: Annotated[
        Literal["table", "json", "csv"] | None,
        Option(
            "Output", "KIND", "table, json or csv. By default, as --output ends, or else table."
        ),
    ] = None
    output: Annotated[
        str | None, Option("Output", "FILE", "Write the report to a file.", ("--output", "-o"))
    ] = None
    html: Annotated[str | None, Option("Output", "FILE", "Also write a page with charts.")] = None
    save: Annotated[
        str | None, Option("Output", "FILE", "Write the state, for merge or --reference.")
    ] = None

    @property
    def tells_notes(self) -> bool:
        """Whether the notes go to standard error: a file may go unread, and CSV has none."""
        return self.output is not None or self.format == "csv"

    def check(self, inputs: Sequence[str], states: Sequence[str] = ()) -> None:
        """Fail now rather than after a long run. Only a state may be saved over one of `states`."""
        from streammetrics.io.files.output import check_destination

        if "" in (self.output, self.html, self.save):
            raise StreamMetricsError("The name of a file to write is empty.")
        if self._kind() in _NOT_WRITTEN:
            raise StreamMetricsError(
                f"A report cannot be written as {self._kind()}. "
                "End --output in .csv, .json, .html or .txt, or give --format."
            )
        if sys.stdout is None and not self.output:
            raise StreamMetricsError("Standard output is closed. Give --output.")
        keep = list(inputs)
        if self.save:
            check_destination(self.save, keep)
        keep += [*states, *filter(None, [self.save])]
        for path in filter(None, (self.output, self.html)):
            check_destination(path, keep)
            keep.append(path)
        if self.html or self._kind() == "html":
            from streammetrics.render.page import plotly_script

            plotly_script()

    def send(self, state: Any, report: Any) -> None:
        """Save the state, and give the report."""
        from streammetrics.io.files.output import write_atomically, writing
        from streammetrics.render.text import printable

        if self.save and (pending := report.details.get("join", {}).get("pending")):
            report.notes.append(f"The saved state leaves out {pending:,} pending predictions.")
        report.notes = [in_cli_terms(note) for note in report.notes]
        files = {}
        for path, kind in ((self.html, "html"), (self.output, self._kind())):
            if path:
                files[path] = _as_text(report, kind).encode(errors="backslashreplace")
        if self.save:  # last, since running a merge again would add to a state that was saved
            files[self.save] = state.to_bytes()
        write_atomically(files)
        if not self.output:
            with writing("standard output"):
                self._print(report)
        if self.tells_notes:
            is_export = (self._kind() if self.output else self.format) in ("csv", "json")
            for note in [*report.notes, *report.export_notes * is_export]:
                print("Note:", printable(note), file=sys.stderr)

    def _print(self, report: Any) -> None:
        from streammetrics.render.text import printable_lines

        is_table = self.format in (None, "table")
        if isinstance(sys.stdout, io.TextIOWrapper):  # data is UTF-8, as it is in a file
            encoding, errors = (None, "replace") if is_table else ("utf-8", "backslashreplace")
            sys.stdout.reconfigure(encoding=encoding, errors=errors)
        if is_table:
            from streammetrics.render.terminal import print_report

            return print_report(report)
        text = _as_text(report, self.format)
        print(printable_lines(text) if sys.stdout.isatty() else text, end="", flush=True)

    def _kind(self) -> str | None:
        from streammetrics.io.files.storage import locate

        return self.format or PurePath(locate(self.output or "")).suffix.lower().lstrip(".")


def _as_text(report: Any, kind: str | None) -> str:
    from streammetrics.render import export

    if kind == "json":
        return export.to_json(report) + "\n"
    if kind == "csv":
        return export.to_csv(report)
    return report.to_html() if kind == "html" else f"{report}\n"
