"""What every state can do. Wrappers, engines and the byte format rely on nothing else."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from ..formulas.intervals import Interval, Spread, z_of
from . import codec
from .batch import Batch
from .errors import MergeError, StreamMetricsError
from .figures import Figure, NotApplicableError, figures_of

if TYPE_CHECKING:
    from ..accumulators.report import Report

Reading = TypeVar("Reading")


class Accumulator(ABC):
    """A small state that takes events and adds to others of its kind.

    An update has two halves: `check`, which may refuse and changes nothing, and `add`, which
    cannot fail. A merge has the same two. That is how a refusal leaves no half-applied change,
    however deeply states are nested. Public methods hold `_lock`.
    """

    FIGURES: ClassVar[dict[str, Figure]] = {}

    def __init_subclass__(cls) -> None:
        cls.FIGURES = figures_of(cls)

    def __init__(self) -> None:
        self._lock = threading.RLock()

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments. States merge only if they agree, `max_bins` apart."""

    @property
    @abstractmethod
    def count(self) -> int:
        """How many events were counted."""

    @property
    @abstractmethod
    def skipped(self) -> int:
        """How many events were skipped for a missing value."""

    @abstractmethod
    def update(self, *event: Any, **options: Any) -> None:
        """Count one event."""

    @abstractmethod
    def check(self, *columns: Any, **options: Any) -> Batch:
        """Check what `update_many` takes, and return it as a batch for `add`. Changes nothing."""

    @abstractmethod
    def add(self, batch: Batch) -> None:
        """Count a batch, or some rows of one, that this state or its total has just checked."""

    @abstractmethod
    def scale(self, factor: float) -> None:
        """Multiply the weight of every event so far by `factor`. `count` stays as it is."""

    @abstractmethod
    def report(self) -> Report:
        """All the figures, as of one moment."""

    @abstractmethod
    def _merge(self, other: Self) -> None:
        """Add a different object that `_check_merge` has passed, keeping no reference into it."""

    @abstractmethod
    def _dump(self) -> dict[str, Any]:
        """All but the settings, as a snapshot of values that `codec` can write."""

    @abstractmethod
    def _restore(self, fields: dict[str, Any]) -> None:
        """Fill an empty state from `_dump`'s fields. Any exception marks them as corrupt."""

    def update_many(self, *columns: Any, **options: Any) -> None:
        """Count a batch of events: all of them, or none."""
        with self._lock:
            self.add(self.check(*columns, **options))

    def limit_bins(self, max_bins: int) -> None:  # noqa: B027 - not every state has a histogram
        """Lower `max_bins` to this, if it is higher."""

    def empty(self) -> Self:
        """A state with the same settings and no events."""
        return type(self)(**self.settings)

    def copy(self) -> Self:
        """A state with the same settings and events, which shares nothing with this one."""
        with self._lock:
            twin = self.empty()
            twin._merge(self)
            return twin

    def _check_merge(self, other: Any) -> None:
        if type(other) is not type(self):
            raise MergeError(f"A {type(self).__name__} cannot merge with a {type(other).__name__}.")
        theirs = other.settings
        for name, ours in self.settings.items():
            if isinstance(ours, Accumulator):
                ours._check_merge(theirs[name])
            elif name != "max_bins" and ours != theirs[name]:
                raise MergeError(
                    f"The states differ in {name}: {ours!r} and {theirs[name]!r}. "
                    "Only states with the same settings merge."
                )

    def merge(self, other: Self) -> Self:
        """Add another state's events to this one, which is returned."""
        if other is self:
            other = self.copy()
        if not isinstance(other, Accumulator):
            self._check_merge(other)
        # One order of locks for all threads, or a.merge(b) and b.merge(a) could wait on each other.
        outer, inner = (self, other) if id(self) < id(other) else (other, self)
        with outer._lock, inner._lock:
            self._check_merge(other)
            self._merge(other)
        return self

    def __add__(self, other: Self) -> Self:
        return self.copy().merge(other) if isinstance(other, Accumulator) else NotImplemented

    def __radd__(self, other: int) -> Self:
        """`sum` starts from 0."""
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented

    def _at_one_moment(self, read: Callable[[Self], Reading]) -> Reading:
        """Single events pass the lock. If one comes in between, read a copy, which stands still."""
        with self._lock:
            count = self.count
            reading = read(self)
            return reading if self.count == count else read(self.copy())

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """The named figures, or all that these settings give, as of one moment."""
        wanted = None if names is None else [names] if isinstance(names, str) else list(names)
        return self._at_one_moment(lambda state: state._figures(wanted))

    def _figures(self, names: list[str] | None) -> dict[str, float]:
        values = {}
        for name in self.FIGURES if names is None else names:
            if name not in self.FIGURES:
                known = ", ".join(self.FIGURES)
                raise StreamMetricsError(f"{name!r} is not a figure. Choose from: {known}.")
            try:
                values[name] = float(getattr(self, name)())
            except NotApplicableError:
                if names is not None:
                    raise
        return values

    def spreads(self) -> dict[str, Spread]:
        """The figures whose sampling variance is known. Intervals, tests and alerts rest on it."""
        return {}

    def intervals(self, confidence: float = 0.95) -> dict[str, Interval]:
        """The confidence interval of every figure that has one."""
        z = z_of(check_confidence(confidence))
        return {name: spread.interval(z) for name, spread in self.spreads().items()}

    def interval(self, name: str, confidence: float = 0.95, method: str | None = None) -> Interval:
        """The confidence interval `(low, high)` of a figure, taking the events as a sample.

        Events are taken to be independent. The result's `thin` is True if there are too few.
        `method="wald"`, or "delong" for the AUC, gives the textbook's symmetric interval.

        >>> import streammetrics as sm
        >>> m = sm.BinaryMetrics()
        >>> m.update_counts(positives=[10, 40], trials=[50, 50], y_score=[0.2, 0.8])
        >>> [round(end, 3) for end in m.interval("recall")]
        [0.67, 0.888]
        """
        spreads = self.spreads()
        if name not in spreads:
            known = f"These have one: {', '.join(spreads)}." if spreads else "Ask one plain state."
            raise NotApplicableError(
                f"A {type(self).__name__} has no interval for {name!r}. {known}"
            )
        methods = (None, "wald", "delong") if name == "roc_auc" else (None, "wald")
        if method not in methods:
            raise StreamMetricsError(f"method is {method!r}; for {name} it is one of {methods}.")
        spread = spreads[name] if method is None else spreads[name]._replace(scale="plain")
        return spread.interval(z_of(check_confidence(confidence)))

    def to_bytes(self) -> bytes:
        """The state in the versioned, checksummed format that `from_bytes` reads."""
        with self._lock:
            return codec.encode(self)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with self._lock:
            return self.settings, self._dump()

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        settings, fields = saved
        type(self).__init__(self, **settings)
        self._restore(fields)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"<{type(self).__name__}({settings}) of {self.count:,} events>"


def check_confidence(confidence: Any) -> float:
    if not isinstance(confidence, float) or not 0.0 < confidence < 1.0:
        raise StreamMetricsError(f"confidence is {confidence!r}; it must lie between 0 and 1.")
    return confidence
