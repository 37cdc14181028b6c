"""Rules that a run must pass, and the reference that they compare it with."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from streammetrics.cli.delivery import Delivery
from streammetrics.core.errors import Setting
from streammetrics.io.spec import Option

RULE_FAILED = 3  # the exit status; 1 is bad input and 2 a bad option


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The options that judge a run."""

    fail_if: Annotated[
        list[str] | None,
        Option(
            "Rules",
            "RULE",
            f"Exit with {RULE_FAILED} if this holds, as in 'roc_auc below 0.7', "
            "'log_loss rises 5%' or 'scores drift 0.1'. Repeat it for more.",
        ),
    ] = None
    reference: Annotated[
        str | None,
        Option("Rules", "STATE", "A saved state to measure changes and drift from."),
    ] = None
    kinds: Sequence[type] = ()  # the user's own classes, which the reference may hold

    @cached_property
    def _reference(self) -> Any:
        from streammetrics.io.evaluate import read_state

        return None if self.reference is None else read_state(self.reference, self.kinds)

    @property
    def inputs(self) -> list[str]:
        return [] if self.reference is None else [self.reference]

    def check(self, state: Any) -> Any:
        """`state`, if the rules and the reference suit it. Call this before a long run."""
        if self.reference is not None:
            from streammetrics.io.reference import check_reference

            check_reference(state, self._reference)
        self._failures(state)
        return state

    def _failures(self, state: Any) -> list[Any]:
        if not self.fail_if:
            return []
        from streammetrics.alerts import RuleError, check_rules

        try:
            return check_rules(self.fail_if, state, self._reference)
        except RuleError as error:
            raise RuleError(Setting("fail_if") + ": " + error.message) from None

    def deliver(self, delivery: Delivery, state: Any, report: Any, judged: Any = None) -> None:
        """Give the report with its verdict, and then exit as the rules say."""
        if self.reference is not None:
            from streammetrics.io.files.opening import display_name
            from streammetrics.io.reference import add_reference

            add_reference(report, state if judged is None else judged, self._reference)
            report.source["reference"] = display_name(self.reference)
        failures = self._failures(state if judged is None else judged)
        if self.fail_if:
            alerts = [failure.to_dict() for failure in failures]
            report.details |= {"passed": not failures, "alerts": alerts}
            report.source["rules"] = (
                f"{'; '.join(self.fail_if)}: {'FAILED' if alerts else 'passed'}"
            )
            report.notes += [f"Failed: {failure}" for failure in failures]
        delivery.send(state, report)
        if failures:
            from streammetrics.render.text import printable

            if not delivery.tells_notes and (delivery.format == "json" or not sys.stdout.isatty()):
                print(*(printable(f"Failed: {x}") for x in failures), sep="\n", file=sys.stderr)
            sys.exit(RULE_FAILED)
