"""What an accumulator is made of: mergeable summaries, which it declares as its sub-states."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, Generic, Self, TypeVar, overload

Held = TypeVar("Held")


class Summary(ABC):
    """A part of a state that can be added to, reweighted and serialized.

    Its holder has checked the settings and holds the lock. Every accumulator is one too.
    """

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the counts and the histograms take."""

    @abstractmethod
    def add_state(self, other: Self) -> None:
        """Add another that `check_merge` has passed, keeping no reference into it. Cannot fail."""

    @abstractmethod
    def scale(self, factor: float) -> None:
        """Multiply the weight of every event so far by `factor`. `count` stays as it is."""

    @abstractmethod
    def dump(self) -> Any:
        """All but the settings, as a snapshot of values that the byte format can hold."""

    @abstractmethod
    def restore(self, fields: Any) -> None:
        """Fill an empty one from what `dump` gave. Any exception marks that as corrupt."""

    def check_merge(self, other: Any) -> None:  # noqa: B027 - most can take any other of their kind
        """Raise MergeError if the two cannot be added. Changes nothing."""

    def limit_bins(self, max_bins: int) -> None:  # noqa: B027 - not every one has a histogram
        """Lower `max_bins` to this, if it is higher."""

    def budget_bins(self, bins: int) -> None:  # noqa: B027 - as above
        """Keep only this many bins from now on, or more, up to `max_bins`, where scores crowd."""

    def caveats(self) -> list[str]:
        """What a report must say about this part, so that its metrics do not mislead."""
        return []

    @property
    def label_space(self) -> list[Hashable]:
        """The labels seen so far that limit which others may come."""
        return []

    def admit_labels(self, labels: Iterable[Hashable]) -> None:  # noqa: B027 - as above
        """Add labels to `label_space`, with no event. InputError if they do not all fit."""


class SubState(Generic[Held]):
    """Declares an attribute that holds a part of the state, such as `Means` or an accumulator.

    Merging, scaling, coarsening, copying and serializing follow from these declarations. The
    attribute may also hold a list of parts. Reading it first counts any buffered events.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        # Not `__dict__[name]`: once that is touched, every attribute of the state loads slower.
        self.storage = f"_held_{name}"

    @overload
    def __get__(self, state: None, owner: type) -> Self: ...
    @overload
    def __get__(self, state: object, owner: type) -> Held: ...
    def __get__(self, state: Any, owner: type) -> Any:
        if state is None:
            return self
        state.flush()
        return getattr(state, self.storage)

    def __set__(self, state: Any, held: Held) -> None:
        setattr(state, self.storage, held)


def declared_sub_states(kind: type) -> dict[str, str]:
    """Where each is stored, by its field in the byte format. A base class's come first."""
    return {
        name.lstrip("_"): member.storage
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, SubState)
    }
