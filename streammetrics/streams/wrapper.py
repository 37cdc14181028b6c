"""What `Sliced` and `Windowed` share: a total, parts that split it, and waiting single events."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core import inputs
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import MAX_WEIGHT
from ..core.columns import as_floats
from ..core.errors import StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.layout import Ints
from ..core.state import BIN_LIMIT, check_max_bins
from ..formulas.intervals import Spread
from .slice_keys import is_one_value
from .stored import layers
from .times import MISSING

MIN_BINS = 256
LABEL, SCORE, WEIGHT, KEY, TIME, FIELDS = range(6)  # of a waiting event; times are microseconds
MAX_WAITING = 65536 * FIELDS  # shared among the wrappers that are parts of another
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "<required>"})()


def innermost(state: Any) -> Any:
    """The plain accumulator inside a nest of templates."""
    return layers(state)[-1]


def retuned(state: Any, threshold: float) -> Any:
    """The state's `with_threshold`, or a refusal if it has none."""
    if not hasattr(state, "with_threshold"):
        raise NotApplicableError(f"A {type(state).__name__} has no threshold to change.")
    return state.with_threshold(threshold)


def checked_counts(state: Any, *columns: Any, **options: Any) -> Batch:
    """The state's `check_counts`, or a refusal if it has none."""
    if not hasattr(state, "check_counts"):
        raise NotApplicableError(f"A {type(state).__name__} takes no pre-aggregated rows.")
    return state.check_counts(*columns, **options)


def check_part(part: Any, total: Any) -> None:
    """Parts are merged unchecked, so a saved one must agree with its total on labels."""
    while isinstance(part, Wrapper):
        total, part = total._total, part._total
    if hasattr(part, "_pooled"):  # the events of a `GroupedAUC` must not count twice to its limit
        total, part = total._pooled, part._pooled
    if not hasattr(part, "current"):  # a `Rolling` does not merge
        total.check_merge(part)


def with_times(batch: Batch, times: Ints) -> Batch:
    """The batch with its times as a last column. Events that have none are to be skipped."""
    if (absent := times == MISSING).any():
        batch = batch._replace(skipped=absent if batch.skipped is None else absent | batch.skipped)
    return batch._replace(columns=(*batch.columns, times))


class Wrapper(Accumulator):
    """Keeps a total at the template's resolution, and parts whose bins fall as they multiply.

    The bins of a part depend only on how many parts there are, so not on the order of events.
    """

    OWN: ClassVar[str]  # the argument that says which part an event belongs to
    BUDGET: ClassVar[int]  # bins for all the parts together
    MAX_SHORT: ClassVar[int] = 256  # batches up to this long wait, as single events do

    def __init__(self, template: Accumulator, part_bins: int | None) -> None:
        super().__init__()
        if not isinstance(template, Accumulator):
            raise StreamMetricsError(
                f"The template is {template!r}; it must be an accumulator, like BinaryMetrics()."
            )
        if any(isinstance(inner, Wrapper) and inner.OWN == self.OWN for inner in layers(template)):
            raise StreamMetricsError(
                f"A {type(self).__name__} cannot hold another, since both would take "
                f"{self.OWN}=. For several slice columns, pass a tuple as the key."
            )
        self._template: Any = template.empty()  # never changed in place
        self._total: Any = template.empty()
        self.inputs = (*template.inputs, inputs.KEY if self.OWN == "key" else inputs.TIME)
        settings = innermost(template).settings
        self._missing = settings.get("missing", "error")
        self._max_bins = self._part_bins = settings.get("max_bins", BIN_LIMIT)
        self._fixed_bins = None if part_bins is None else check_max_bins(part_bins)
        self._crowd = self._siblings = 1  # how many parts it has, and its holder has, rounded up
        self._waiting: list[Any] = []  # extending is atomic, so `update` needs no lock
        self._most_waiting = MAX_WAITING
        self._bit_of: dict[Hashable, int] = {}  # stays empty unless events can wait
        self._binary = binary = self._find_binary()
        self._below: float = 0.0 if binary is None else binary._below
        self._above: float = 0.0 if binary is None else binary._above
        # Keys of these types, and epoch seconds below this, need no reading.
        self._plain_keys: frozenset[type] = frozenset((type(ABSENT),))
        self._plain_seconds = 0.0

    @abstractmethod
    def _tag(self, batch: Batch, own: Any) -> Batch:
        """A checked batch with its keys or times as a last column."""

    @abstractmethod
    def _tag_waiting(self, batch: Batch, keys: list[Hashable], times: Ints) -> Batch:
        """The same for waiting events, through every level of the nest."""

    @abstractmethod
    def _untag(self, batch: Batch, waiting: list[Any]) -> Batch:
        """The reverse: the batch without its keys or times, which go into these waiting events."""

    @abstractmethod
    def _add(self, batch: Batch) -> None: ...

    @abstractmethod
    def _update_now(self, own: Any, event: tuple[Any, ...], options: dict[str, Any]) -> None:
        """One event, for templates whose events cannot wait."""

    @abstractmethod
    def _thin_parts(self) -> None:
        """Bring every part down to `_part_bins`."""

    @abstractmethod
    def _retune(self, threshold: float) -> None:
        """Move every part to another threshold. The template still has the old one."""

    def _find_binary(self) -> Any:
        """The total of everything, if events can wait: it checks them on their way in."""
        return self._total if type(self._total) is BinaryMetrics else None

    @property
    def count(self) -> int:
        with self._lock:
            self._flush()
            return self._total.count

    @property
    def skipped(self) -> int:
        with self._lock:
            self._flush()
            return self._total.skipped

    def leaf(self) -> Accumulator:
        return self._template.leaf()

    def overall(self) -> Accumulator:
        self.flush()
        return self._total.overall()

    def slices(self) -> dict[Hashable, Any]:
        self.flush()
        return self._total.slices()

    @property
    def slice_fields(self) -> tuple[str, ...]:
        return self._template.slice_fields

    @property
    def label_space(self) -> list[Hashable]:
        return self._total.label_space

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        self._total.admit_labels(labels)

    def total(self) -> Any:
        """A snapshot of all the events so far, at the template's full resolution."""
        with self._lock:
            self._flush()
            return self._total.copy()

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """The figures of the total."""
        with self._lock:
            self._flush()
            return self._total.figures(names)

    def with_threshold(self, threshold: float) -> Self:
        """A copy in which the total and every part are at another threshold.

        Where that falls inside a bin, a part is cut at the bin's nearer edge, and says so.
        """
        twin = self.copy()
        template = retuned(twin._template, threshold)
        twin._retune(threshold)
        twin._template, twin._total = template, twin._total.with_threshold(threshold)
        twin._binary = twin._find_binary()
        return twin

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            self._flush()
            return self._total.spreads()

    def update(
        self,
        first: Any = ABSENT,
        second: Any = ABSENT,
        /,
        *rest: Any,
        key: Any = ABSENT,
        time: Any = ABSENT,
        **options: Any,
    ) -> None:
        """Count one event: the template's arguments, with `key=` or `time=` or both."""
        # The commonest event, a known label and a float, is checked here with no further call.
        if isinstance(second, float) and not rest and not options:
            try:
                bit = self._bit_of[first]
            except (KeyError, TypeError):
                pass
            else:
                if self._below < second and second < self._above:
                    if type(key) not in self._plain_keys:
                        key = self._read_key(key)
                    is_number = type(time) is float or type(time) is int
                    if is_number and time > 0.0 and time < self._plain_seconds:
                        time *= 1e6
                    elif (time := self._read_time(time)) == MISSING:
                        second = math.nan
                    waiting = self._waiting
                    waiting += (bit, second, 1.0, key, time)
                    if len(waiting) >= self._most_waiting:
                        self._flush()
                    return
        event = (first, second, *rest) if second is not ABSENT else (first,) * (first is not ABSENT)
        if self._binary is None:
            given = {"key": key, "time": time}
            options |= {name: value for name, value in given.items() if value is not ABSENT}
            with self._lock:
                return self._update_now(self._own(options), event, options)
        if type(key) not in self._plain_keys:
            key = self._read_key(key)
        self._waiting.extend(self._read_event(key, self._read_time(time), *event, **options))
        if len(self._waiting) >= self._most_waiting:
            self._flush()

    def update_many(self, *columns: Any, **options: Any) -> None:
        """Count a batch, whole or not at all: the template's columns, with `key=` or `time=`."""
        with self._lock:
            batch = self.check(*columns, **options)
            is_plain = batch.weights is None and batch.skipped is None
            if self._binary is None or batch.size > self.MAX_SHORT or not is_plain:
                return self.add(batch)
            events = [0, 0.0, 1.0, None, 0] * batch.size
            batch = self._untag(batch, events)
            events[LABEL::FIELDS], events[SCORE::FIELDS] = (each.tolist() for each in batch.columns)
            if batch.context is not self._binary._labels:
                self._binary._set_labels(batch.context)
            self._waiting.extend(events)
            if len(self._waiting) >= self._most_waiting:
                self._flush()

    def _read_key(self, key: Any) -> Hashable:
        raise TypeError("key= needs slices: wrap the template in Sliced.")

    def _read_time(self, time: Any) -> int:
        if time is not ABSENT:
            raise TypeError("time= needs windows: wrap the state in Windowed.")
        return 0

    def _read_event(
        self, key: Hashable, time: int, y_true: Any, y_score: Any, sample_weight: Any = 1.0
    ) -> tuple[int, float, float, Hashable, int]:
        """An event as it waits. One to skip has NaN for its score."""
        try:
            is_valid = self._below < y_score < self._above and 0.0 <= sample_weight <= MAX_WEIGHT
            if is_valid and time != MISSING:
                return self._bit_of[y_true], float(y_score), float(sample_weight), key, time
        except (KeyError, TypeError, ValueError, ArithmeticError):
            pass
        with self._lock:
            total: Any = self._binary
            label, score, weight, labels = total._check_one(y_true, y_score, sample_weight)
            total._set_labels(labels)
            if label is None or time == MISSING:
                return 0, math.nan, 1.0, key, time
            self._bit_of[label] = int(label == labels.positive)
            return self._bit_of[label], score, weight, key, time

    def _flush(self) -> None:
        """Count the waiting events as one batch."""
        with self._lock:
            if not (end := len(self._waiting)):
                return
            fields = [self._waiting[field:end:FIELDS] for field in range(FIELDS)]
            del self._waiting[:end]
            labels, scores, weights, keys, times = fields
            columns = np.frombuffer(bytearray(labels), np.uint8), as_floats(scores)
            skipped = np.isnan(columns[1])
            batch = Batch(
                columns,
                None if weights.count(1.0) == len(weights) else as_floats(weights),
                skipped if skipped.any() else None,
                context=self._binary._labels,
            )
            self._add(self._tag_waiting(batch, keys, np.rint(as_floats(times)).astype(np.int64)))

    def _rest(self) -> None:
        """Few events are expected from now on, so memory matters more than speed."""

    def _own(self, options: dict[str, Any]) -> Any:
        """Take this wrapper's argument out of the options."""
        if self.OWN not in options:
            raise self._absent()
        return options.pop(self.OWN)

    def _absent(self) -> TypeError:
        return TypeError(f"{type(self).__name__} needs {self.OWN}= with every event.")

    def check(self, *columns: Any, **options: Any) -> Batch:
        own = self._own(options)
        with self._lock:
            return self._tag(self._total.check(*columns, **options), own)

    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        """Refuse what `update_counts` would refuse, and change nothing."""
        own = self._own(options)
        if is_one_value(columns[0] if columns else options.get("positives")):
            own = [own]
        with self._lock:
            return self._tag(checked_counts(self._total, *columns, **options), own)

    def add(self, batch: Batch) -> None:
        with self._lock:
            self._flush()
            self._add(batch)

    def update_counts(self, *columns: Any, **options: Any) -> None:
        """Count pre-aggregated rows, as the template does, with their keys or times."""
        with self._lock:
            self.add(self.check_counts(*columns, **options))

    def _fit(self, parts: int = 1, bins: int = BIN_LIMIT) -> None:
        """Share the budget among at least this many parts, giving each at most `bins`."""
        crowd = max(1 << (max(parts, 1) - 1).bit_length(), self._crowd)
        share = self._fixed_bins or max(self.BUDGET // (crowd * self._siblings), MIN_BINS)
        bins = min(bins, share, self._part_bins)
        if (crowd, bins) != (self._crowd, self._part_bins):
            self._crowd, self._part_bins = crowd, bins
            self._thin_parts()

    def _thin(self, part: Any) -> Any:
        if self._part_bins < self._max_bins:  # else the template has no more than that
            part.limit_bins(self._part_bins)
        if isinstance(part, Wrapper):
            with part._lock:
                part._siblings = self._crowd
                part._most_waiting = max(MAX_WAITING // self._crowd, 128 * FIELDS)
                part._fit()
        return part

    def _new_part(self) -> Any:
        return self._thin(self._template.empty())

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            if check_max_bins(max_bins) < self._max_bins:
                self._template = self._template.empty()
                self._template.limit_bins(max_bins)
                self._total.limit_bins(max_bins)
                self._fit(bins=int(max_bins))
                self._max_bins = int(max_bins)

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._total.check_merge(other._total)

    def _merge(self, other: Self) -> None:
        self._flush()
        other._flush()
        self.limit_bins(other._max_bins)
        self._fit(bins=other._part_bins)
        self._total._merge(other._total)

    def copy(self) -> Self:
        with self._lock:
            self._flush()
            twin = object.__new__(type(self))
            for name, value in vars(self).items():
                setattr(twin, name, value)
            Accumulator.__init__(twin)
            twin._total, twin._waiting, twin._bit_of = self._total.copy(), [], {}
            twin._siblings, twin._binary = 1, twin._find_binary()
            return twin

    def _dump(self) -> dict[str, Any]:
        self._flush()
        return {"total": self._total.__getstate__()[1], "part_bins": self._part_bins}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._total._restore(fields["total"])
        self._fit(bins=check_max_bins(fields["part_bins"]))
