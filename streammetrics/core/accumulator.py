"""`Accumulator`: what every state declares of itself, and all that follows from that."""

from __future__ import annotations

import inspect
import math
from _thread import RLock
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from ..formulas.intervals import CONFIDENCE, Interval, Spread, z_of
from . import codec
from .batch import Batch
from .checks import as_weight, check_missing_policy
from .columns import PLAIN_NUMBERS
from .errors import InputError, MergeError, Setting, StreamMetricsError
from .figures import Figure, NotApplicableError, figures_of
from .inputs import (
    MAX_NUMBER,
    WEIGHT,
    Input,
    as_arguments,
    as_batch_of_one,
    bind,
    check_inputs,
    positional_names,
    row_of,
)
from .locks import new_lock
from .report import Report
from .row_buffer import RowBuffer
from .summary import Summary, declared_sub_states

Reading = TypeVar("Reading")
Method = TypeVar("Method", bound=Callable[..., Any])


def shortcut(method: Method) -> Method:
    """Mark an `update` or `update_many` that may count events without `check` and `add`.

    A subclass that overrides either of those two does not inherit it.
    """
    method.is_shortcut = True  # type: ignore[attr-defined]
    return method


def overrides(kind: type, base: type, *names: str) -> bool:
    """Whether a subclass has replaced any of these members of its base."""
    return any(getattr(kind, name) is not getattr(base, name, None) for name in names)


def _owner(kind: type, name: str) -> type:
    """The class from which `kind` has this member."""
    return next(base for base in kind.__mro__ if name in vars(base))


def _constructor_names(kind: type) -> frozenset[str]:
    """The named arguments of a class's constructor."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return frozenset(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


class Accumulator(Summary):
    """A small state that takes events and adds to others of its kind.

    A subclass declares its `inputs` and its `SubState` attributes, counts a batch in `add`, and
    marks its metrics with `figure`. The rest follows, and no other layer asks what class it is.

    An update has two halves: `check`, which may refuse and changes nothing, and `add`, which
    cannot fail. A merge has the same two, `check_merge` and `add_state`. That is how a refusal
    leaves no half-applied change, however deeply states are nested. Public methods hold `_lock`.
    """

    inputs: tuple[Input, ...] = ()  # the values of an event, apart from its weight
    headline: tuple[str, ...] = ()  # the metrics to show first; by default, all in their order
    breakdown: tuple[str, ...] = ()  # those for each slice or window; by default, the headline
    losses: tuple[str, ...] = ()  # means over events: the first that applies ranks the slices
    default_rules: tuple[str, ...] = ()  # alert rules, as phrases
    is_retunable = False  # whether it has `with_threshold`
    has_windows = False  # whether it has `advance`, `follow_clock` and `pop_closed`
    is_kernel_state = False  # whether `kernel_state` is all of it, so that kernels may stand in
    reads_in_bulk = False  # whether `as_columns` gives all that a table shows of it
    _bin_budget = 0  # what `budget_bins` set, for `empty` to pass on

    FIGURES: ClassVar[dict[str, Figure]] = {}
    _SUB_STATES: ClassVar[dict[str, str]] = {}
    _HAS_OWN_BUFFER: ClassVar[bool] = False
    _ARGUMENTS: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        cls.FIGURES, cls._SUB_STATES = figures_of(cls), declared_sub_states(cls)
        cls._HAS_OWN_BUFFER = overrides(cls, Accumulator, "_flush")
        cls._ARGUMENTS = _constructor_names(cls)
        if overrides(cls, _owner(cls, "as_row"), "check"):
            # An inherited guard knows nothing of the new checks, so it can vouch for no event.
            cls.as_row = no_row  # type: ignore[method-assign]
        plain = {"update": cls._update_alone, "update_many": Accumulator.update_many}
        for name, method in plain.items():
            is_shortcut = getattr(getattr(cls, name), "is_shortcut", False)
            if is_shortcut and overrides(cls, _owner(cls, name), "check", "add"):
                setattr(cls, name, method)

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._missing = check_missing_policy(settings.get("missing", "error"))
        self._lock = new_lock()
        self._buffer, self._is_flushing = RowBuffer(len(self.inputs) + 1), False
        self._deferred: dict[Callable[[], None], float] = {}
        is_plain = all(each.type == "number" and not each.keyword for each in self.inputs)
        self._plain_arity = len(self.inputs) if is_plain and self.inputs else -1

    # What the state is

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments. States merge only if they agree, `max_bins` apart."""
        return dict(self._settings)

    def _whole_settings(self) -> dict[str, Any]:
        """`settings`, to build a twin from. One that lacked an argument would take its default."""
        settings = self.settings
        if lacking := self._ARGUMENTS.difference(settings):
            raise StreamMetricsError(
                f"{type(self).__name__} takes {min(lacking)}=, but its `settings` lack that, so "
                "reports, slices and copies would lose it. Pass it to Accumulator.__init__ or, in "
                "a subclass of a built-in class, add it to the `settings` property."
            )
        return settings

    @property
    def count(self) -> int:
        """How many events were counted."""
        return self._of_first_part("count")

    @property
    def skipped(self) -> int:
        """How many events were skipped for a missing value."""
        return self._of_first_part("skipped")

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        return self._of_first_part("total_weight") if self._SUB_STATES else self.count

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._sub_states()) + 32 * len(self._buffer.values)

    @property
    def room(self) -> float:
        """How many more events it is sure to have room for. No buffer may hold more."""
        return math.inf

    @property
    def score_columns(self) -> int:
        """How many classes or labels have scores, each in a histogram. It never falls."""
        return 1

    @property
    def label_space(self) -> list[Hashable]:
        with self._lock:
            return list({label: 0 for part in self._sub_states() for label in part.label_space})

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        labels = list(labels)
        with self._lock:
            for part in self._sub_states():
                part.admit_labels(labels)

    def _sub_states(self) -> list[Any]:
        parts: list[Any] = []
        for name in self._SUB_STATES.values():
            parts += held if type(held := getattr(self, name)) is list else [held]
        return parts

    def _of_first_part(self, name: str) -> Any:
        """Every sub-state sees every event, so the first speaks for all."""
        if not self._SUB_STATES:
            raise NotImplementedError(f"{type(self).__name__} declares no SubState, nor `{name}`.")
        with self._lock:
            self.flush()
            return getattr(self._sub_states()[0], name)

    # Views, which wrappers answer for what they hold

    def leaf(self) -> Accumulator:
        """The plain state inside any wrappers, to ask what it declares. It may hold no events."""
        return self

    def overall(self) -> Accumulator:
        """The plain state of the events that `figures` describes. To be read, and not changed."""
        return self

    def recent(self, length: Any) -> Accumulator:
        """A snapshot of the newest `length` of event time, or with no windows, of all events."""
        return self.copy()

    def event_counts(self) -> dict[str, Any]:
        """What became of all the events so far, by outcome."""
        return {"counted": self.count, "skipped": self.skipped}

    def closing_windows(self) -> Any:
        """The `Windowed` whose windows close and do not overlap, if this state is one."""
        return None

    def slices(self) -> dict[Hashable, Any]:
        """A snapshot of each slice of those events, by key and largest first."""
        return {}

    @property
    def incomplete(self) -> frozenset[Hashable]:
        """The keys of `slices` that may lack events, since keys overflowed."""
        return frozenset()

    def slice_array(self) -> Any:
        """The plain states of `slices` as a `SliceArray`, which is quicker, or None."""
        return None

    def match_versions(self) -> list[Any]:
        """With a `version_field`, a `VersionWindow` for each window, oldest first, or for all."""
        return []

    @property
    def slice_fields(self) -> tuple[str, ...]:
        """The names of the key's columns, if there are slices and they were named."""
        return ()

    @property
    def version_field(self) -> str | None:
        """The one of `slice_fields` that says which version of the model scored an event."""
        return None

    def rollup(self, *columns: str | int) -> Accumulator:
        """The events of `slices`, sliced by only some of the key's columns."""
        raise NotApplicableError(f"A {type(self).__name__} has no slices.")

    def where(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Accumulator:
        """The events of `slices` that have these values of the slice fields."""
        raise NotApplicableError(f"A {type(self).__name__} has no slices.")

    def score_histogram(self) -> Any:
        """The part that has the curves of one score for each event, or None. Only to be read."""
        return None

    def served_scores(self) -> Any:
        """The `score_histogram` that rules watch. Of several models, it is the one that serves."""
        return self.score_histogram()

    def class_histograms(self) -> dict[Hashable, Any]:
        """A `BinaryMetrics` for each class against the rest, if each class has scores."""
        return {}

    def effective_counts(self) -> tuple[float, float] | None:
        """With two classes: how many negatives and positives of equal weight would tell as much."""
        return None

    def base_rates(self) -> Sequence[float]:
        """If each event has one class: each class's share of the weight, in any order."""
        return ()

    def approximations(self) -> dict[str, Any]:
        """What binning leaves open, such as `roc_auc_bounds`, for the rows of a table."""
        return {}

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, if `is_retunable`."""
        raise NotApplicableError(f"A {type(self).__name__} has no threshold to change.")

    # Taking events

    def check(self, *columns: Any, **options: Any) -> Batch:
        """Check what `update_many` takes, and return it as a batch for `add`. Changes nothing."""
        return check_inputs(self.inputs, bind(self.inputs, columns, options), self._missing)

    @abstractmethod
    def add(self, batch: Batch) -> None:
        """Count a batch, or some rows of one, that this state or its total has just checked."""

    def update_many(self, *columns: Any, **options: Any) -> None:
        """Count a batch of events: all of them, or none."""
        with self._lock:
            self.flush()
            self.add(self.check(*columns, **options))

    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        """`check`, for pre-aggregated rows, if the state takes them."""
        raise NotApplicableError(f"A {type(self).__name__} takes no pre-aggregated rows.")

    def update(self, *event: Any, **options: Any) -> None:
        """Count one event."""
        row = self.as_row(*event, **options) if options else self.as_row(*event)
        if row is None:
            self._update_alone(*event, **options)
        elif self._buffer.append(row):
            self.flush()

    def as_row(self, *event: Any, **options: Any) -> tuple[Any, ...] | None:
        """The event's inputs and then its weight, if a quick look shows that `check` will pass it.

        Such a row can be buffered, so none of its values may be one that the caller can change.
        None leaves the event to `check` at once. Read no `SubState` here, since that flushes.
        """
        if options or len(event) != self._plain_arity:
            return row_of(self.inputs, bind(self.inputs, event, options), self._missing)
        for value in event:  # the commonest event: only numbers, by position
            if not (type(value) in PLAIN_NUMBERS and -MAX_NUMBER <= value <= MAX_NUMBER):
                return row_of(self.inputs, bind(self.inputs, event, options), self._missing)
        return event + (1.0,)  # noqa: RUF005 - twice as quick as unpacking

    @property
    def plain_scores(self) -> tuple[float, float]:
        """With a label and one score: `as_row` passes any float strictly between these two."""
        return 0.0, 0.0

    def _update_alone(self, *event: Any, **options: Any) -> None:
        """A batch of one: for a new label, a missing value, an unusual type, or a fault."""
        unnamed: list[Any] = []
        if not self.leaf().inputs:  # only its own `check` knows their names
            unnamed, event = [[value] for value in event], ()
        given = dict(zip(positional_names(self.inputs), event, strict=False)) | options
        if len(given) < len(event) + len(options):
            bind(self.inputs, event, options)
        if (weight := as_weight(given.pop(WEIGHT, None))) != 1.0:
            given[WEIGHT] = weight
        try:
            self.update_many(*unnamed, **as_batch_of_one(self.inputs, given))
        except InputError as error:
            raise error.at(None) from None

    @property
    def lock(self) -> RLock:
        """What a source that uses `defer` must hold, as its own lock."""
        return self._lock

    def defer(self, send: Callable[[], None], until: float | None) -> None:
        """Call `send` before the next reading, since a source such as a join holds events back.

        It may `advance` windows up to `until`, in seconds. None takes the request back.
        """
        if until is None:
            self._deferred.pop(send, None)
        else:
            self._deferred[send] = until

    def _flush_deferred(self) -> None:
        """For a reading that has no need to flush the state's own buffer."""
        if self._deferred:
            self.flush()

    def flush(self) -> None:
        """Count the buffered events. Every reading does this first."""
        # In this order: a flush in another thread is marked before it empties the buffer.
        if not (self._buffer.values or self._is_flushing or self._HAS_OWN_BUFFER or self._deferred):
            return
        with self._lock:
            while self._deferred and not self._is_flushing:
                self._deferred.popitem()[0]()
            if not self._is_flushing:  # `add` reads sub-states, which would flush again
                self._is_flushing = True
                try:
                    self._flush()
                finally:
                    self._is_flushing = False

    def _flush(self) -> None:
        if self._buffer.values:
            for given in as_arguments(self.inputs, self._buffer.drain()):
                self.add(self.check(**given))

    # Merging, scaling and coarsening, all by way of the sub-states

    def empty(self) -> Self:
        """A state with the same settings and no events."""
        twin = type(self)(**self._whole_settings())
        if self._bin_budget:
            twin.budget_bins(self._bin_budget)
        return twin

    def copy(self) -> Self:
        """A state with the same settings and events, which shares nothing with this one."""
        with self._lock:
            twin = self.empty()
            twin._merge(self)
            return twin

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self.flush()
            for part in self._sub_states():
                part.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            for part in self._sub_states():
                part.limit_bins(max_bins)
            if "max_bins" in self._settings:
                self._settings["max_bins"] = min(self._settings["max_bins"], int(max_bins))

    def budget_bins(self, bins: int) -> None:
        with self._lock:
            self._bin_budget = min(self._bin_budget or bins, bins)
            for part in self._sub_states():
                part.budget_bins(bins)

    def check_merge(self, other: Any) -> None:
        if type(other) is not type(self):
            raise MergeError(f"A {type(self).__name__} cannot merge with a {type(other).__name__}.")
        theirs = other.settings
        for name, ours in self.settings.items():
            if isinstance(ours, Accumulator):
                ours.check_merge(theirs[name])
            elif name != "max_bins" and ours != theirs[name]:
                raise MergeError(
                    "The states differ in " + Setting(name) + f": {ours!r} and {theirs[name]!r}. "
                    "Only states with the same settings merge."
                )
        for part, their_part in zip(self._sub_states(), other._sub_states(), strict=True):
            part.check_merge(their_part)

    def add_state(self, other: Self) -> None:
        outer, inner = (self, other) if id(self) < id(other) else (other, self)
        with outer._lock, inner._lock:
            self._merge(other)

    def _merge(self, other: Self) -> None:
        other.flush()
        for part, their_part in zip(self._sub_states(), other._sub_states(), strict=True):
            part.add_state(their_part)
        if "max_bins" in self._settings:
            self._settings["max_bins"] = min(each._settings["max_bins"] for each in (self, other))

    def merge(self, other: Self) -> Self:
        """Add another state's events to this one, which is returned."""
        if other is self:
            other = self.copy()
        if not isinstance(other, Accumulator):
            self.check_merge(other)
        # One order of locks for all threads, or a.merge(b) and b.merge(a) could wait on each other.
        outer, inner = (self, other) if id(self) < id(other) else (other, self)
        with outer._lock, inner._lock:
            self.check_merge(other)
            self._merge(other)
        return self

    def __add__(self, other: Self) -> Self:
        return self.copy().merge(other) if isinstance(other, Accumulator) else NotImplemented

    def __radd__(self, other: int) -> Self:
        """`sum` starts from 0."""
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented

    # Reading

    def _at_one_moment(self, read: Callable[[Self], Reading]) -> Reading:
        """Single events pass the lock. If one comes in between, read a copy, which stands still."""
        with self._lock:
            count = self.count
            reading = read(self)
            return reading if self.count == count else read(self.copy())

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """The named metrics, or all that these settings give, as of one moment."""
        wanted = None if names is None else [names] if isinstance(names, str) else list(names)
        return self._at_one_moment(lambda state: state._figures(wanted))

    def _figures(self, names: list[str] | None) -> dict[str, float]:
        values = {}
        for name in self.FIGURES if names is None else names:
            if name not in self.FIGURES:
                known = ", ".join(self.FIGURES)
                raise StreamMetricsError(f"{name!r} is not a metric. Choose from: {known}.")
            try:
                values[name] = float(getattr(self, name)())
            except NotApplicableError:
                if names is not None:
                    raise
        return values

    def spreads(self) -> dict[str, Spread]:
        """The metrics whose sampling variance is known. Intervals, tests and alerts rest on it."""
        return {}

    def intervals(self, confidence: float = CONFIDENCE) -> dict[str, Interval]:
        """The confidence interval of every metric that has one."""
        z = z_of(check_confidence(confidence))
        return {name: spread.interval(z) for name, spread in self.spreads().items()}

    def interval(
        self, name: str, confidence: float = CONFIDENCE, method: str | None = None
    ) -> Interval:
        """The confidence interval `(low, high)` of a metric, taking the events as a sample.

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

    def report(self) -> Report:
        """All the metrics, as of one moment."""
        state = self.copy()
        title, notes = type(self).__name__, state.caveats()
        return Report(state, title, state.figures(), state.intervals(), notes=notes)

    def caveats(self) -> list[str]:
        with self._lock:
            self.flush()
            return [note for part in self._sub_states() for note in part.caveats()]

    # Serializing

    def dump(self) -> dict[str, Any]:
        with self._lock:
            return self._dump()

    def _dump(self) -> dict[str, Any]:
        self.flush()
        held = {field: getattr(self, name) for field, name in self._SUB_STATES.items()}
        return {
            field: [part.dump() for part in each] if type(each) is list else each.dump()
            for field, each in held.items()
        }

    def restore(self, fields: dict[str, Any]) -> None:
        with self._lock:
            self._restore(fields)

    def _restore(self, fields: dict[str, Any]) -> None:
        for field, name in self._SUB_STATES.items():
            if type(held := getattr(self, name)) is list:
                for part, dumped in zip(held, fields[field], strict=True):
                    part.restore(dumped)
            else:
                held.restore(fields[field])

    def to_bytes(self) -> bytes:
        """The state in the versioned, checksummed format that `from_bytes` reads."""
        with self._lock:
            return codec.encode(self)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with self._lock:
            return self._whole_settings(), self._dump()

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


def no_row(*event: Any, **options: Any) -> None:
    return None


def check_confidence(confidence: Any) -> float:
    if not isinstance(confidence, float) or not 0.0 < confidence < 1.0:
        raise StreamMetricsError(
            Setting("confidence") + f" is {confidence!r}; it must lie between 0 and 1."
        )
    return confidence
