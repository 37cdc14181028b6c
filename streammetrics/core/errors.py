"""The errors that streammetrics raises on purpose."""

from __future__ import annotations

import importlib
import struct
from types import ModuleType
from typing import Any


class StreamMetricsError(ValueError):
    """Something the caller can put right. The message names the cause and the way out."""


class InputError(StreamMetricsError):
    """An event that cannot be counted. The state is as it was before the call.

    The parts stay apart so that a file reader can word the error with its own row numbers,
    column names and options. `remedy` may hold `{setting}`, where `setting` is spelt in
    whichever way the caller knows it.
    """

    rows: Any = None  # a mask of the batch's events with this same fault, where that is known

    def __init__(
        self,
        field: str,
        value: Any,
        problem: str,
        position: int | None = None,
        remedy: str = "",
        setting: str = "",
    ) -> None:
        super().__init__(field, value, problem, position, remedy, setting)
        self.field = field
        self.value = value
        self.problem = problem
        self.position = position
        self.remedy = remedy
        self.setting = setting

    def at(self, position: int | None) -> InputError:
        """The same error, at another position."""
        return InputError(self.field, self.value, self.problem, position, self.remedy, self.setting)

    def among(self, rows: Any) -> InputError:
        """This error, marking every event of the batch that has the same fault."""
        self.rows = rows
        return self

    def worded(self, place: str, setting: str) -> str:
        """The message, for a caller with its own names for the place and the setting."""
        value = repr(self.value)
        shown = value if len(value) <= 80 else f"{value[:77]}..."
        remedy = self.remedy.replace("{setting}", setting)
        return f"{place} is {shown}, {self.problem}. {remedy}".rstrip()

    def __str__(self) -> str:
        place = self.field if self.position is None else f"{self.field}[{self.position}]"
        return self.worded(place, self.setting)


# What a quick path meets in a new, unusual or faulty event, which a careful path then judges.
UNUSUAL = (LookupError, TypeError, ValueError, OverflowError, RuntimeError, struct.error)


def uncounted_error(event: tuple[Any, ...]) -> InputError:
    return InputError("The event", event, "not one that was counted")


class MergeError(StreamMetricsError):
    """Two states that cannot be added. Both are as they were before the call."""


class StateError(StreamMetricsError):
    """Bytes that are not a whole state of a format that this version reads."""


class MissingExtraError(ImportError):
    """A feature whose optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with the {extra!r} extra. "
            f'In a clone of streammetrics, run: pip install ".[{extra}]"'
        ) from error
