"""Sending a command's result where the output options say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streammetrics.cli import options


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """The output options."""

    format: options.Format = None
    output: options.Output = None
    html: options.Html = None
    save: options.Save = None

    def check(self, inputs: Sequence[str], states: Sequence[str] = ()) -> None:
        """Fail now rather than after a long run. Only a state may be saved over one of `states`."""
        from streammetrics.io.output import check_destination

        keep: list[Any] = list(inputs)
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
        from streammetrics.io.output import write_atomically

        report.notes = [options.as_options(note) for note in report.notes]
        if self.save:
            write_atomically(self.save, state.to_bytes())
        for path, kind in ((self.html, "html"), (self.output, self._kind())):
            if path:
                write_atomically(path, _as_text(report, kind).encode(errors="replace"))
        if self.output:
            return
        if self.format in (None, "table"):
            from streammetrics.render.terminal import print_report

            print_report(report)
        else:
            print(_as_text(report, self.format), end="")

    def _kind(self) -> str | None:
        return self.format or (self.output.suffix.lower().lstrip(".") if self.output else None)


def _as_text(report: Any, kind: str | None) -> str:
    from streammetrics.render import export

    if kind == "json":
        return export.to_json(report) + "\n"
    if kind == "csv":
        return export.to_csv(report)
    return report.to_html() if kind == "html" else f"{report}\n"
