"""Taking in events that have a class and a probability for every class."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import numpy as np

from ..core.bank import Bank, added, bins_each, probability_state, take_back_all, with_bins
from ..core.batch import Batch
from ..core.checks import as_weight, as_weights, first, skipped_events
from ..core.classes import MAX_CLASSES, as_label
from ..core.columns import FLOAT_TYPES, as_array, check_lengths, scalar, size_of
from ..core.errors import UNUSUAL, InputError, uncounted_error
from ..core.histogram import fit_to_budget, merged, scaled
from ..core.layout import Ints
from ..core.packing import packed, unpacked
from ..core.pairs import recoded
from ..core.score_rows import as_rows, check_probabilities, column_labels, is_frame, parts_of
from ..core.state import check_max_bins, contiguous, emptied
from ..core.tally import PART_BITS, Tally, packed_rows, unpacked_rows
from ..core.threads import EVENTS_PER_THREAD, in_parallel
from ..core.waiting_rows import HEAD, NO_DECISION, WaitingScores
from ..formulas.bins import Floats
from ..formulas.rows import SLACK, judge, mark_doubtful
from .decisions import Decisions

MAX_PAIRED_CLASSES = 64
CHUNK_SCORES = 1 << 23  # a batch is turned class by class this many scores at a time
TOP, OWN = range(2)
MAX_OWN_BINS = 1024  # they serve only the variance of the log loss
_MIN_SUM, _MAX_SUM = 1.0 - SLACK, 1.0 + SLACK
SHORT_SCORES = 1 << 12  # a batch of no more scores waits with the single events


class ClassScores(Decisions):
    """The decisions, the actual classes' ranks, and the histograms. Figures are in the subclass."""

    _shows_unmet = True  # a class may have only scores

    def __init__(
        self, labels: Iterable[Hashable] | None, max_bins: int, missing: str, one_vs_one: bool
    ) -> None:
        super().__init__(labels, missing, MAX_PAIRED_CLASSES if one_vs_one else MAX_CLASSES)
        self._max_bins, self._one_vs_one = check_max_bins(max_bins), bool(one_vs_one)
        self._ranks = Tally()
        self._bank = Bank(self._max_bins)
        self._pairs: list[Bank] = []  # for one against one: a bank of each class's own events
        # TOP has the top probability, and whether it was right. OWN has the actual class's, whose
        # binary log loss is the multiclass one.
        self._summaries = [probability_state(self._max_bins) for _ in (TOP, OWN)]
        self._summaries[OWN] = with_bins(self._summaries[OWN], MAX_OWN_BINS)
        self._waiting = WaitingScores([], False)
        self._code_of = self._classes.code_of
        self._fit_classes()

    @property
    def max_bins(self) -> int:
        """The most bins that a histogram keeps."""
        return self._max_bins

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"max_bins": self._max_bins, "one_vs_one": self._one_vs_one}

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histograms take."""
        with self._lock:
            parts: Any = (self._cells, self._ranks, self._bank, *self._pairs, *self._summaries)
            return sum(part.nbytes for part in parts) + self._waiting.nbytes

    def _fit_classes(self) -> None:
        """Give each class its histograms, within the budget, and tell `update` the layout."""
        names = self._classes.names
        count = len(names)
        self._bank.fit(count, bins_each(self._max_bins, count))
        if self._one_vs_one:
            self._pairs += [Bank(self._max_bins) for _ in range(count - len(self._pairs))]
            for bank in self._pairs:
                bank.fit(count, bins_each(self._max_bins, count * count))
        if self._waiting.classes != count:
            waiting, self._waiting = self._waiting, WaitingScores(names, self._classes.is_declared)
            waiting.plain.clear()
            self._accumulate_waiting(waiting)

    def _follow_classes(self) -> None:
        if self._waiting.classes != len(self._classes.names):
            self._fit_classes()

    def update(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, y_pred: Any = ...
    ) -> None:
        """Count one event. `y_score` is a {label: probability} dict, or a row."""
        waiting = self._waiting
        try:
            read = waiting.pick if type(y_score) is dict else waiting.as_row
            row = read(y_score)
            total = 0.0
            for score in row:
                if score < 0.0:
                    raise ValueError
                total += score
            if not (total >= _MIN_SUM and total <= _MAX_SUM and len(y_score) == waiting.classes):
                raise ValueError
            if sample_weight == 1.0 and y_pred is ... and type(total) is float:
                held = waiting.plain[y_true]
                held += row
                if len(held) < waiting.most_listed:
                    return
            else:
                decision = NO_DECISION if y_pred is ... else self._code_of[y_pred]
                event = waiting.pack(
                    self._code_of[y_true], decision, as_weight(sample_weight), *row
                )
                if y_true not in waiting.plain:
                    raise KeyError
                waiting.rows += event
                if len(waiting.rows) < waiting.most:
                    return
        except UNUSUAL:
            if type(y_score) is dict and 0 < len(y_score) < waiting.classes:
                return self.update(y_true, waiting.zeros | y_score, sample_weight, y_pred)
        else:
            with self._lock:
                return self._flush()
        self._update_carefully(y_true, y_score, sample_weight, y_pred)
        self._flush_if_full()

    def _flush_if_full(self) -> None:
        with self._lock:
            if len(self._waiting.rows) >= self._waiting.most:
                self._flush()

    def _update_carefully(self, y_true: Any, y_score: Any, sample_weight: Any, y_pred: Any) -> None:
        """An event with a new class, a missing value, an unusual type, or a fault."""
        weight = as_weight(sample_weight)
        with self._lock:
            event = self._check_one(y_true, y_score, y_pred)
            if event is None:
                self._skipped += 1
                return
            actual, scores, decision = event
            for label in (*scores, actual, *decision):
                self._classes.admit(label)
            self._follow_classes()
            row = [scores.get(label, 0.0) for label in self._classes.names]
            predicted = self._code_of[decision[0]] if decision else NO_DECISION
            self._waiting.rows += self._waiting.pack(self._code_of[actual], predicted, weight, *row)

    def _check_one(
        self, y_true: Any, y_score: Any, y_pred: Any
    ) -> tuple[Hashable, dict[Hashable, float], list[Hashable]] | None:
        """The label, the scores by label, and the decision if there is one. None means skip."""
        actual = as_label(y_true, "y_true")
        decision = [] if y_pred is ... else [as_label(y_pred, "y_pred")]
        if hasattr(y_score, "to_dict"):  # a row of a pandas frame
            y_score = y_score.to_dict()
        names = list(y_score) if isinstance(y_score, Mapping) else None
        row = [] if y_score is None else y_score if names is None else list(y_score.values())
        # Plain probabilities skip the cost of an array.
        is_plain = type(row) is list and all(type(p) is float and p >= 0.0 for p in row)
        is_absent = is_plain and not row
        if not (is_absent or (is_plain and _MIN_SUM <= sum(row) <= _MAX_SUM)):
            is_row = size_of(row) is not None and not isinstance(row, str | bytes | Set)
            if not is_row or (row := as_array(row, "y_score")).ndim != 1:
                remedy = "Pass a {label: probability} dict, or a row. For many, call update_many."
                raise InputError("y_score", scalar(row), "not one event's scores", None, remedy)
            rows, _ = as_rows(np.asarray(row)[None], "y_score")
            row, is_absent = rows[0].tolist(), bool(check_probabilities(rows, False)[0])
        if self._skips(y_true=actual is None, y_score=is_absent, y_pred=None in decision):
            return None
        labels = column_labels(self._classes, len(row), names, False, "y_score")
        if names is None and not self._classes.is_declared and actual not in labels:
            raise _no_column_error(actual, labels, None)
        self._classes.check(y_score=labels, y_true=[actual], y_pred=decision)
        return actual, dict(zip(labels, row, strict=True)), decision

    def _flush(self) -> None:
        self._accumulate_waiting(self._waiting)

    def _accumulate_waiting(self, waiting: WaitingScores) -> None:
        waiting.gather()
        if waiting.rows:
            events = waiting.drain()
            actual, decisions = events[:, :2].T.astype(np.int64, order="C")
            weights = contiguous(events[:, 2]) if np.count_nonzero(events[:, 2] != 1.0) else None
            rows = contiguous(events[:, HEAD:])
            self._accumulate(actual, rows, np.arange(waiting.classes), decisions, weights)

    def _judged(self, actual: Ints, rows: np.ndarray, codes: Ints) -> tuple[Any, ...]:
        """The scores class by class, then the verdicts of `judge`."""
        order, events = self._classes.order(), len(rows)
        by_class = (np.empty if len(codes) == len(order) else np.zeros)((len(order), events))
        verdicts = np.empty((4, events))
        spans = [(part.start, part.stop) for part in parts_of(rows)]
        in_parallel(lambda span: judge(rows, codes, actual, order, span, by_class, verdicts), spans)
        top, highest, own, ranks = verdicts
        return by_class, top.astype(np.int64), highest, own, ranks.astype(np.int64)

    def _accumulate(
        self,
        actual: Ints,
        rows: np.ndarray,
        codes: Ints,
        decisions: Ints | None,
        weights: Floats | None,
    ) -> None:
        """Count events, in this state's codes. `codes` has the class of each column of `rows`."""
        by_class, top, highest, own, ranks = self._judged(actual, rows, codes)
        self._bank.add(actual, by_class, weights)
        for code, bank in enumerate(self._pairs):
            (events,) = (actual == code).nonzero()
            if len(events):
                some = None if weights is None else weights[events]
                bank.add(actual[events], by_class.take(events, axis=1), some)
        summaries = self._summaries
        summaries[TOP] = added(summaries[TOP], top == actual, highest, weights)
        summaries[OWN] = added(summaries[OWN], np.ones(len(own), bool), own, weights)
        predicted = top if decisions is None else np.where(decisions < 0, top, decisions)
        self._ranks.add(actual << PART_BITS | ranks, weights)
        self._cells.add(actual << PART_BITS | predicted, weights)

    def revert(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, y_pred: Any = ...
    ) -> None:
        """Take back one event. Counts and bounds hold, but lost resolution does not return."""
        weight = as_weight(sample_weight)
        with self._lock:
            event = self._check_one(y_true, y_score, y_pred)
            if event is None:
                return self._unskip((y_true, y_score, weight))
            self._flush()
            if not self._take_back(*event, weight):
                raise uncounted_error((y_true, y_score, weight))
            if not self._cells.count:  # sheds rounding error and coarseness
                self._summaries = [emptied(state) for state in self._summaries]
                for bank in (self._bank, *self._pairs):
                    bank.clear()

    def _take_back(
        self, label: Hashable, scores: dict[Hashable, float], decision: list[Any], weight: float
    ) -> bool:
        if not self._code_of.keys() >= {label, *scores, *decision}:
            return False
        actual = self._code_of[label]
        rows = np.array([[scores.get(name, 0.0) for name in self._classes.names]])
        by_class, *found = self._judged(np.array([actual]), rows, np.arange(rows.size))
        top, highest, own, rank = (column.item() for column in found)
        cell = actual << PART_BITS | (self._code_of[decision[0]] if decision else top)
        tallies = ((self._cells, cell), (self._ranks, actual << PART_BITS | rank))
        entries = [
            (self._summaries, TOP, top == actual, highest),
            (self._summaries, OWN, True, own),
        ]
        for bank in (self._bank, *self._pairs[actual : actual + 1]):
            entries += bank.entries(actual, by_class.ravel().tolist())
        is_held = all(tally.holds(key, weight) for tally, key in tallies)
        if not (is_held and take_back_all(entries, weight)):
            return False
        for tally, key in tallies:
            tally.take_back(key, weight)
        return True

    def check(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> Batch:
        labelled = {"y_true": self._classes.factorize(y_true, "y_true")}
        if y_pred is not None:
            labelled["y_pred"] = self._classes.factorize(y_pred, "y_pred")
        codes = {field: column for field, (column, _) in labelled.items()}
        rows, names = as_rows(y_score, "y_score")
        weights = as_weights(sample_weight)
        check_lengths(**codes, y_score=rows, sample_weight=weights)
        absent = {field: column < 0 for field, column in codes.items()}
        skipped = skipped_events(self._missing, **absent, y_score=check_probabilities(rows))
        actual, actual_names = labelled["y_true"]
        with self._lock:
            labels: Sequence[Hashable] = []
            if len(rows) and (skipped is None or not skipped.all()):
                is_table = is_frame(y_score)
                labels = column_labels(self._classes, rows.shape[1], names, is_table, "y_score")
                if not self._classes.is_declared and (names is None or is_table):
                    _check_scored(actual, actual_names, labels, skipped)
            self._classes.check_columns(skipped, y_score=(None, labels), **labelled)
        context = (labels, *(names for _, names in labelled.values()))
        return Batch((rows, *codes.values()), weights, skipped, None, context)

    def add(self, batch: Batch) -> None:
        ((rows, *columns), weights, _, _, (labels, *names)), skipped = batch.kept()
        with self._lock:
            self._skipped += skipped
            if not len(rows):
                return
            codes = self._admit_all(labels)
            actual, *decisions = map(self._classes.recode, columns, names)
            self._follow_classes()
            step = min(CHUNK_SCORES // len(self._classes.names), EVENTS_PER_THREAD)
            for start in range(0, len(rows), step):
                chunk = slice(start, start + step)
                self._accumulate(
                    actual[chunk],
                    contiguous(rows[chunk], rows.dtype.type),
                    codes,
                    decisions[0][chunk] if decisions else None,
                    None if weights is None else contiguous(weights[chunk]),
                )

    def update_many(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> None:
        """Count a batch, whole or not at all.

        `y_score` is a matrix, a data frame, a list of dicts, or a dict of columns.
        """
        with self._lock:
            if not (sample_weight is y_pred is None and self._wait_if_short(y_true, y_score)):
                self.add(self.check(y_true, y_score, sample_weight, y_pred=y_pred))

    def _wait_if_short(self, y_true: Any, y_score: Any) -> bool:
        """Put a small, sound matrix among the single events. False if nothing was done."""
        waiting = self._waiting
        is_matrix = type(y_score) is np.ndarray and y_score.dtype in FLOAT_TYPES
        if not (is_matrix and waiting.is_positional and 0 < y_score.size <= SHORT_SCORES):
            return False
        actual = self._classes.keys(y_true)
        if actual is None or y_score.shape != (len(actual), waiting.classes):
            return False
        mark_doubtful(contiguous(y_score, y_score.dtype), doubtful := np.empty(len(actual), bool))
        if np.count_nonzero(doubtful):
            return False
        waiting.extend(actual, y_score)
        self._flush_if_full()
        return True

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            super().scale(factor)
            self._summaries = [scaled(state, factor) for state in self._summaries]
            self._ranks.scale(factor)
            for bank in self._banks():
                bank.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._max_bins = min(check_max_bins(max_bins), self._max_bins)
            self._summaries = [with_bins(state, self._max_bins) for state in self._summaries]
            self._fit_classes()

    def _merge(self, other: Self) -> None:
        super()._merge(other)
        self.limit_bins(other._max_bins)
        own = self._admit_all(other._classes.names)
        theirs = [other._code_of.get(label, -1) for label in self._classes.names]
        self._ranks.add_rows(recoded(other._ranks.rows(), own), other._ranks.is_weighted)
        self._summaries = list(map(merged, self._summaries, other._summaries))
        self._bank.merge(other._bank, theirs)
        for code, bank in enumerate(other._pairs):
            self._pairs[own[code]].merge(bank, theirs)

    def _dump(self) -> dict[str, Any]:
        fields = super()._dump()
        order = self._classes.order()
        self._summaries = [fit_to_budget(state) for state in self._summaries]
        ranks = recoded(self._ranks.rows(), order.argsort())
        return fields | {
            "ranks": packed_rows(ranks, self._ranks.is_weighted),
            "summaries": [packed(state) for state in self._summaries],
            "banks": [bank.dump(order.tolist()) for bank in self._banks()],
        }

    def _banks(self) -> list[Bank]:
        order = self._classes.order() if self._one_vs_one else ()
        return [self._bank, *(self._pairs[code] for code in order)]

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        self._fit_classes()
        own = self._admit_all(fields["classes"])
        rows, is_weighted = unpacked_rows(fields["ranks"])
        self._ranks.add_rows(recoded(rows, own), is_weighted)
        saved = zip(self._summaries, fields["summaries"], strict=True)
        self._summaries = [unpacked(state, data) for state, data in saved]
        for bank, states in zip(self._banks(), fields["banks"], strict=True):
            bank.restore(states, own.tolist())


def _no_column_error(label: Hashable, columns: Sequence[Any], position: int | None) -> InputError:
    shown = ", ".join(map(repr, columns[:4])) + ", ..." * (len(columns) > 4)
    problem = f"not one of the score columns' classes ({shown})"
    remedy = "Give the class of each column, in order, as {setting}."
    return InputError("y_true", label, problem, position, remedy, "labels")


def _check_scored(
    codes: np.ndarray, names: list[Hashable], columns: Sequence[Any], skipped: np.ndarray | None
) -> None:
    """Columns that only seem to be classes would score every actual class 0, unnoticed."""
    scored = set(columns)
    if not scored.issuperset(names):
        is_unscored = np.array([name not in scored for name in names] + [False])[codes]
        position = first(is_unscored if skipped is None else is_unscored & ~skipped)
        if position is not None:
            raise _no_column_error(names[codes[position]], columns, position)
