"""The errors that streammetrics raises on purpose."""

from __future__ import annotations

import importlib
import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

# A front end's name for a setting, or None for one that it does not have.
Spelling = Callable[[str], str | None]


class Message(str):
    """Text that names settings, which each front end spells in its own way.

    It reads as Python callers know them. Build one by adding text and `Setting`s.

    >>> message = Setting("max_bins") + " is 'max_bins'."
    >>> message, message.worded(lambda name: "--" + name.replace("_", "-"))
    ("max_bins is 'max_bins'.", "--max-bins is 'max_bins'.")
    """

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Self:
        message = super().__new__(cls, "".join(parts))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    def __add__(self, other: str) -> Message:
        return Message(self, other)

    def __radd__(self, other: str) -> Message:
        return Message(other, self)

    @property
    def settings(self) -> list[str]:
        """The names of the settings in it."""
        return [name for part in self.parts if isinstance(part, Message) for name in part.settings]

    def worded(self, spell: Spelling) -> str:
        """The text, with each setting as `spell` gives it."""
        return "".join(worded(part, spell) for part in self.parts)


class Setting(Message):
    """A setting's name within a message, in backticks if it could pass for a common word."""

    @property
    def settings(self) -> list[str]:
        return [self.strip("`")]

    def worded(self, spell: Spelling) -> str:
        return spell(*self.settings) or str(self)


def worded(text: str, spell: Spelling) -> str:
    """Any error's or note's text for one front end."""
    return text.worded(spell) if isinstance(text, Message) else text


class StreamMetricsError(ValueError):
    """Something the caller can put right. The message names the cause and the way out."""

    @property
    def message(self) -> Message:
        """The text, with its settings kept apart. To add to it, use + and not an f-string."""
        return Message(*(each if isinstance(each, str) else str(each) for each in self.args[:1]))


class InputError(StreamMetricsError):
    """An event that cannot be counted. The state is as it was before the call.

    The parts stay apart so that a file reader can word the error with its own row numbers,
    column names and options. `remedy` may hold `{setting}`, where `setting` is written in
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

    def message_at(self, place: str) -> Message:
        """The message, for a caller with its own name for the place."""
        value = repr(self.value)
        shown = value if len(value) <= 80 else f"{value[:77]}..."
        before, has_setting, after = self.remedy.partition("{setting}")
        remedy = before + Setting(self.setting) + after if has_setting else self.remedy
        return Message(place, f" is {shown}, ", self.problem, ". " if remedy else ".", remedy)

    @property
    def message(self) -> Message:
        position = "" if self.position is None else f"[{self.position}]"
        return self.message_at(self.field + position)

    def __str__(self) -> str:
        return str(self.message)


# What a quick path meets in a new, unusual or faulty event, which the full checks then judge.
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
        # "google" is only a namespace, which several packages share.
        name = ".".join(module.split(".")[:2]) if error.name == "google" else error.name
        raise MissingExtraError(
            f"This needs {name}, which comes with the {extra!r} extra. "
            f'In a clone of streammetrics, run: pip install ".[{extra}]"'
        ) from error
