"""Naming a method as a metric, which puts it in every report and export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from .errors import StreamMetricsError

Method = TypeVar("Method", bound=Callable[..., Any])

THRESHOLD, PROBABILITIES, RANKING = "At the threshold", "Probabilities", "Ranking"


class Figure(NamedTuple):
    title: str
    group: str
    better: Literal["higher", "lower"] | None
    heading: str = ""  # of a table's column, where the title is too long for that


class NotApplicableError(StreamMetricsError):
    """A metric that these settings do not give, such as the log loss of ranks."""


def figure(
    title: str, group: str, better: Literal["higher", "lower"] | None = "higher", heading: str = ""
) -> Callable[[Method], Method]:
    """Mark a method that needs no arguments and returns a float. Its name is its key."""

    def mark(method: Method) -> Method:
        method.figure = Figure(title, group, better, heading)  # type: ignore[attr-defined]
        return method

    return mark


def figures_of(kind: type) -> dict[str, Figure]:
    return {
        name: member.figure
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(getattr(member, "figure", None), Figure)
    }
