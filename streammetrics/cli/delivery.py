"""Sending a command's result where the output options say."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streammetrics.io.evaluate import Evaluation


@dataclass(frozen=True)
class Delivery:
    """The output options."""

    format: str | None = None
    output: Path | None = None
    save: Path | None = None

    def check(self, inputs: Sequence[str], *, inputs_are_states: bool = False) -> None:
        """Fail now rather than after a long run. Only a state may be saved over a state."""
        from streammetrics.io.output import check_destination

        if self.save:
            check_destination(self.save, [] if inputs_are_states else inputs)
        if self.output:
            check_destination(self.output, [*inputs, self.save] if self.save else inputs)

    def send(self, evaluation: Evaluation, threshold: float | None = None) -> None:
        """Save the state as it is, and give its report, at another `threshold` if one is given."""
        from streammetrics.io.output import write_atomically

        state = evaluation.state
        report = (state if threshold is None else state.with_threshold(threshold)).report()
        report.source.update(evaluation.source)
        report.notes.extend(evaluation.notes)
        if self.save:
            write_atomically(self.save, state.to_bytes())
        if self.output:
            text = _as_text(report, self.format or self.output.suffix.lower().lstrip("."))
            write_atomically(self.output, text.encode(errors="replace"))
        elif self.format in (None, "table"):
            from streammetrics.render.terminal import print_report

            print_report(report)
        else:
            print(_as_text(report, self.format), end="")


def _as_text(report: Any, kind: str | None) -> str:
    from streammetrics.render import export

    if kind == "json":
        return export.to_json(report) + "\n"
    if kind == "csv":
        return export.to_csv(report)
    from rich.console import Console

    from streammetrics.render.terminal import print_report

    page = io.StringIO()
    print_report(report, Console(file=page, width=100, color_system=None))
    return page.getvalue()
