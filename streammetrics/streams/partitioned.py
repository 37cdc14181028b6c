"""`Partitioned`: a total, and an array of parts that split it by key or by time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.columns import check_lengths
from ..core.errors import StreamMetricsError
from ..core.inputs import KEY, TIME, Input
from ..core.row_buffer import RowBuffer
from ..core.state import BIN_LIMIT, check_max_bins
from .copying import shallow_copy
from .slice_keys import coded_keys, is_one_value
from .state_array import StateArray, copy_part
from .stored import event_times
from .times import MISSING
from .wrapper import Wrapper

MIN_BINS = 256


class Partitioned(Wrapper):
    """Keeps a total at the template's resolution, and parts whose bins fall as they multiply.

    A subclass routes: it says to which part each row of a batch, and each part of another state,
    belongs. A part exceeds its share of the bins where its scores crowd, unless a strict number of
    bins was asked for.
    """

    BIN_BUDGET: ClassVar[int]  # for all the parts together
    _parts: StateArray

    def __init__(
        self, template: Accumulator, column: Input, part_bins: int | None, strict_bins: bool
    ) -> None:
        super().__init__(template, column)
        if column in template.inputs:
            remedy = " For several slice columns, pass a tuple as the key." * (column == KEY)
            raise StreamMetricsError(
                f"A {type(self).__name__} cannot hold another state that takes {column.name}=, "
                f"since both would need it: that has no meaning.{remedy}"
            )
        self._column = column
        self._max_bins = self._part_bins = template.leaf().settings.get("max_bins", BIN_LIMIT)
        self._fixed_bins = None if part_bins is None else check_max_bins(part_bins)
        self._strict_bins = bool(strict_bins)
        self._n_parts = 1  # rounded up
        self._blank: tuple[Any, Any] = None, None  # a template, and an empty part made from it
        self._n_classes = 1  # rounded up too

    # Routing

    @abstractmethod
    def _route(self, batch: Batch, column: Any) -> None:
        """Add each row to its part. `column` has the times, or the keys' codes and names."""

    @abstractmethod
    def _merge_parts(self, other: Self) -> None:
        """Add each of another state's parts to its counterpart."""

    def check(self, *columns: Any, **options: Any) -> Batch:
        return self._check(self._total.check, columns, options)

    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        name = self._column.name
        if name in options and is_one_value(columns[0] if columns else options.get("positives")):
            options[name] = [options[name]]
        return self._check(self._total.check_counts, columns, options)

    def _check(
        self, check: Callable[..., Batch], columns: tuple[Any, ...], options: dict[str, Any]
    ) -> Batch:
        """The total's batch, with the keys' codes or the times as a last column."""
        if self._column.name not in options:
            raise self._wrong_call(self._column)
        given = options.pop(self._column.name)
        with self._lock:
            batch = check(*columns, **options)
        if self._column == KEY:
            codes, names = coded_keys(given, batch.size, self.slice_fields or None)
            return batch._replace(columns=(*batch.columns, codes), context=(batch.context, names))
        times = event_times(given, batch.size, self._missing)
        check_lengths(y_true=batch.columns[0], time=times)
        if (absent := times == MISSING).any():
            skipped = absent if batch.skipped is None else absent | batch.skipped
            batch = batch._replace(skipped=skipped)
        return batch._replace(columns=(*batch.columns, times))

    def _add(self, batch: Batch) -> None:
        column, context = batch.columns[-1], batch.context
        if self._column != TIME:
            context, names = context
            column = column, names  # type: ignore[assignment]
        batch = batch._replace(columns=batch.columns[:-1], context=context)
        self._total.add(batch)
        self._follow_classes()
        self._route(batch, column)

    # The total

    def _described(self) -> Any:
        self.flush()
        return self._total

    def total(self) -> Any:
        """A snapshot of all the events so far, at the template's full resolution."""
        with self._lock:
            self.flush()
            return self._total.copy()

    @property
    def count(self) -> int:
        with self._lock:
            self.flush()
            return self._total.count

    @property
    def skipped(self) -> int:
        with self._lock:
            self.flush()
            return self._total.skipped

    @property
    def nbytes(self) -> int:
        with self._lock:
            self.flush()
            return self._total.nbytes + self._parts.nbytes

    # The bin budget

    @property
    def part_bins(self) -> int:
        """The bins that each slice or pane keeps, unless its scores crowd."""
        return self._part_bins

    def budget_part_bins(self, bins: int) -> None:
        """Lower `part_bins` to this, if it is higher. The total keeps its own."""
        with self._lock:
            self._fit_budget(bins=bins)

    def limit_part_bins(self, max_bins: int) -> None:
        """Coarsen today's parts to at most this many bins, even where their scores crowd."""
        with self._lock:
            self.flush()
            self._parts.fit(lambda part: part.limit_bins(max_bins))

    def share_bins(self, n_siblings: int) -> None:
        with self._lock:
            if n_siblings != self.n_siblings:
                self.n_siblings = n_siblings
                self._fit_budget()

    def _follow_classes(self) -> None:
        """A part has a histogram for each class, so the classes share the budget too."""
        if (classes := self._total.score_columns) > self._n_classes:
            self._n_classes = 1 << (classes - 1).bit_length()
            self._fit_budget()

    def _fit_budget(self, n_parts: int = 1, bins: int = BIN_LIMIT) -> None:
        """Share the budget among at least this many parts, giving each at most `bins`."""
        n_parts = max(1 << (max(n_parts, 1) - 1).bit_length(), self._n_parts)
        histograms = n_parts * self.n_siblings * self._n_classes
        share = self._fixed_bins or max(self.BIN_BUDGET // histograms, MIN_BINS)
        bins = min(bins, share, self._part_bins)
        if (n_parts, bins) != (self._n_parts, self._part_bins):
            self._n_parts, self._part_bins = n_parts, bins
            self._parts.fit(self._fit_part)

    def _fit_part(self, part: Any) -> None:
        if self._part_bins < self._max_bins:  # else the template has no more than that
            is_strict = self._fixed_bins and self._strict_bins
            (part.limit_bins if is_strict else part.budget_bins)(self._part_bins)
        if self._is_nested:
            part.share_bins(self._n_parts)

    def _new_part(self) -> Any:
        if not self._is_nested:
            self._fit_part(part := self._template.empty())
            return part
        if self._blank[0] is not self._template:  # a wrapper is far quicker to copy than to build
            self._blank = self._template, self._template.copy()
        self._fit_part(blank := self._blank[1])
        return copy_part(blank)

    # Merging, scaling, coarsening, retuning and serializing

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self.flush()
        other.flush()
        self._total.check_merge(other._total)

    def _merge(self, other: Self) -> None:
        self.flush()
        other.flush()
        self.limit_bins(other._max_bins)
        self._fit_budget(bins=other._part_bins)
        self._total.add_state(other._total)
        self._follow_classes()
        self._merge_parts(other)
        self._update_guards()

    def copy(self) -> Self:
        with self._lock:
            self.flush()
            twin = shallow_copy(self)
            Accumulator.__init__(twin, missing=self._missing)
            twin._buffer, twin._blank = RowBuffer(self._buffer.width), (None, None)
            twin._total, twin._parts, twin.n_siblings = self._total.copy(), self._parts.copy(), 1
            twin._update_guards()
            return twin

    def scale(self, factor: float) -> None:
        with self._lock:
            self.flush()
            self._total.scale(factor)
            self._parts.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            if check_max_bins(max_bins) < self._max_bins:
                super().limit_bins(max_bins)
                self.limit_part_bins(max_bins)
                self._fit_budget(bins=int(max_bins))
                self._max_bins = int(max_bins)

    def budget_bins(self, bins: int) -> None:
        with self._lock:
            super().budget_bins(bins)
            self._fit_budget(bins=bins)

    def with_threshold(self, threshold: float) -> Self:
        """A copy in which the total and every part are at another threshold.

        Where that falls inside a bin, a part is cut at the bin's nearer edge, and says so.
        """
        template, twin = self._template.with_threshold(threshold), self.copy()
        parts = twin._parts
        parts.fill({i: parts.get(i, twin._total).with_threshold(threshold) for i in parts.indices})
        twin._template, twin._total = template, twin._total.with_threshold(threshold)
        twin._update_guards()
        return twin

    def _dump(self) -> dict[str, Any]:
        self.flush()
        return {"total": self._total.dump(), "part_bins": self._part_bins}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._total.restore(fields["total"])
        self._fit_budget(bins=check_max_bins(fields["part_bins"]))

    def _restore_part(self, fields: Any) -> Any:
        part = self._new_part()
        part.restore(fields)
        self._check_labels(part)
        return part

    def _check_labels(self, part: Any) -> None:
        """Parts are merged unchecked, so a saved one must agree with its total on labels."""
        if labels := part.label_space:
            self._total.admit_labels(labels)
