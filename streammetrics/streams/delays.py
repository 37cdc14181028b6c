"""How long labels take, and so what share of a prediction's labels should have come by now."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.codec import saved_count
from ..core.columns import check_lengths, factorize
from ..core.layout import Ints
from ..formulas.bins import Floats
from .slice_keys import key_name
from .stored import named, objects, packed, unpacked
from .times import format_duration

MAX_DELAYS = 1 << 15  # in a sample
MIN_DELAYS = 20  # from which a curve is drawn
ENOUGH_DELAYS = 150  # from which a slice has its own curve, even if slices seem to agree
MAX_BANDS, DELAYS_PER_BAND = 8, 80  # each band of scores has a curve of its own
# Delays differ if their mean rank is this many standard errors from a half, and at least this far.
MIN_Z, MIN_RANK_SHIFT = 4.0, 0.01
MIN_Z_OF_ALL = 3.2  # slices are many, but all of them together are tested once
_GOLDEN = (math.sqrt(5.0) - 1.0) / 2.0  # its multiples spread evenly over 0 to 1


class Delays(NamedTuple):
    """Labels, with their predictions' times, scores and slice keys. Times are microseconds."""

    time: Ints
    delay: Ints
    score: Floats
    key: np.ndarray

    def take(self, rows: Any) -> Delays:
        return Delays(*(column[rows] for column in self))


class DelaySample:
    """A bounded sample of a join's labels that favours recent predictions.

    Where timeouts are negatives, it is given only the other labels.
    """

    def __init__(self, timeout: int, on_timeout: str) -> None:
        self.timeout, self.on_timeout = timeout, on_timeout
        self._rows = Delays(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), objects(()))
        self._places = np.empty(0, np.int64)  # of the rows, in the order in which all were added
        self._new: list[Delays] = []
        self._n_new = self._n_added = 0

    def add(self, times: Ints, label_times: Ints, scores: Any, keys: Any = None) -> None:
        """Take labels that came in time. `keys` has each one's slice, if there are slices."""
        size = len(times)
        if np.ndim(scores) != 1 or (scores := np.asarray(scores)).dtype.kind not in "biuf":
            scores = np.zeros(size)  # several scores each, which give no bands
        if not isinstance(keys, np.ndarray):
            keys = np.full(size, None) if keys is None else objects(keys)
        rows = Delays(times, label_times - times, scores.astype(float), keys)
        self._new.append(rows.take(np.isfinite(rows.score)))
        self._n_new += len(self._new[-1].time)
        if self._n_new > MAX_DELAYS or len(self._new) > 1024:
            self._fit()

    def _fit(self) -> Delays:
        """Priority sampling with forward decay (Cormode et al., 2009), blind to the delay."""
        rows = Delays(*map(np.concatenate, zip(self._rows, *self._new, strict=True)))
        places = np.append(self._places, self._n_added + 1 + np.arange(self._n_new))
        if len(places) > MAX_DELAYS:
            luck = -np.log(np.maximum(places * _GOLDEN % 1.0, 1e-12))
            priorities = rows.time / (2.0 * self.timeout) + luck
            kept = np.sort(np.argpartition(priorities, -MAX_DELAYS)[-MAX_DELAYS:])
            rows, places = rows.take(kept), places[kept]
        self._rows, self._places, self._new = rows, places, []
        self._n_added, self._n_new = self._n_added + self._n_new, 0
        return rows

    def copy(self) -> Self:
        twin = type(self)(self.timeout, self.on_timeout)
        twin._rows = self._fit()
        twin._places, twin._n_added = self._places, self._n_added
        return twin

    def as_of(self, clock: int) -> DelayCurve:
        """What the sample says when labels are complete up to `clock`."""
        rows = self._fit()
        rows = rows.take(rows.time + rows.delay <= clock)
        is_ended = rows.time <= clock - self.timeout
        ended, waiting = rows.take(is_ended), rows.take(~is_ended)
        # Once the pace has changed, older waits would mislead.
        is_recent = ended.time > clock - 2 * self.timeout
        older = np.sort(ended.delay[~is_recent])
        if _is_shifted(_ranks(older, ended.delay[is_recent]), len(older)):
            ended = ended.take(is_recent)
        # Labels that are stamped by the day are, on average, half a day ahead of their stamps.
        stamps = np.unique(rows.time + rows.delay)
        if len(stamps) > 4 and (tick := int(np.gcd.reduce(np.diff(stamps)))) < self.timeout // 2:
            clock += tick // 2 - (clock - int(stamps[0])) % tick
        return DelayCurve(self, clock, ended, waiting)

    def dump(self) -> dict[str, Any]:
        rows = self._fit()._asdict() | {"place": self._places}
        return {name: packed(column) for name, column in rows.items()} | {"added": self._n_added}

    def restore(self, fields: dict[str, Any]) -> None:
        time, delay, places = (fields[name].astype(np.int64) for name in ("time", "delay", "place"))
        rows = Delays(time, delay, fields["score"].astype(float), unpacked(fields["key"]))
        if any(column.ndim != 1 for column in (*rows, places)):
            raise ValueError("its delays are malformed")
        check_lengths(place=places, **rows._asdict())
        self._rows, self._places, self._new = rows, places, []
        self._n_added, self._n_new = saved_count(fields["added"]), 0


def _ranks(rising: Ints, delays: Ints) -> Floats:
    """Each delay's place among the rising ones, from 0 to 1, with ties as half."""
    places = np.searchsorted(rising, delays, "left") + np.searchsorted(rising, delays, "right")
    return places / max(2 * len(rising), 1)


def _is_shifted(ranks: Floats, n_known: float, min_z: float = MIN_Z) -> bool:
    """Mann and Whitney's test of ranks among `n_known` delays."""
    if min(len(ranks), n_known) < MIN_DELAYS:
        return False
    error = math.sqrt((1.0 / len(ranks) + 1.0 / n_known) / 12.0)
    return bool(abs(ranks.mean() - 0.5) > max(min_z * error, MIN_RANK_SHIFT))


class Band(NamedTuple):
    """The delays of one band of scores, in rising order. Ages come as pairs: from and to."""

    delays: Floats

    def shares(self, ages: Floats) -> Floats:
        """For each span of ages, the mean share of the delays that are no longer."""
        below = np.searchsorted(self.delays, ages, "right")
        integrals = below * ages - np.append(0.0, self.delays.cumsum())[below]
        means = np.diff(integrals)[:, 0] / np.maximum(np.diff(ages)[:, 0], 1.0)
        return np.clip(means, below[:, 0], below[:, 1]) / len(self.delays)

    def variance(self, ages: Floats, weights: Floats) -> float:
        """That of the weighted sum of `shares`, from one sample of delays to another."""
        size = min(len(self.delays), 256)
        some = self.delays[((np.arange(size) + 0.5) * len(self.delays) / size).astype(int), None]
        seen = np.clip((ages[:, 1] + 1.0 - some) / (ages[:, 1] + 1.0 - ages[:, 0]), 0.0, 1.0)
        return float((seen * weights).sum(axis=1).var()) / len(self.delays)


class DelayCurve:
    """The delays of all slices, or of some, as of one moment.

    Only predictions whose wait has `ended` show long delays as well as short ones, so the curve is
    theirs alone. Those still `waiting` say whether labels keep to it.
    """

    def __init__(
        self,
        sample: DelaySample,
        clock: int,
        ended: Delays,
        waiting: Delays,
        whole: DelayCurve | None = None,
    ) -> None:
        self._sample, self.clock, self._ended, self._waiting = sample, clock, ended, waiting
        self.timeout, self.on_timeout = sample.timeout, sample.on_timeout
        self._whole = whole  # the curve of all the slices, if this is not

    @property
    def has_enough(self) -> bool:
        return len(self._ended.delay) >= MIN_DELAYS

    @functools.cached_property
    def doubt(self) -> str | None:
        """Why the curve is not to be used, if it is not."""
        known = len(self._ended.delay)
        if not self.has_enough:
            return (
                f"Only predictions that have waited the whole {format_duration(self.timeout)} show "
                f"how long labels take, and they have {known} of the {MIN_DELAYS} labels needed."
            )
        if self._is_off_pace:
            return "Labels are not coming at their earlier pace, which is no fault of the model."
        return None

    @functools.cached_property
    def _is_off_pace(self) -> bool:
        """A slice has too few labels to show a change early, so all the slices speak for it."""
        if self._whole is not None and self._whole._is_off_pace:
            return True
        curves = [self.of_slices([key]) for key in self.keys] if self.slices_differ else [self]
        found = [curve._rank_waiting() for curve in curves if curve.has_enough]
        ages, ranks, known = np.concatenate([np.empty((3, 0)), *found], axis=1)
        min_z = MIN_Z if self._whole else MIN_Z_OF_ALL
        for halvings in range(8):  # a change shows first in the youngest predictions
            young = ages <= self.timeout >> halvings
            if not young.any():
                break
            n_known = len(found) / (1.0 / known[young]).mean()
            if _is_shifted(ranks[young], n_known, min_z):
                return True
        return False

    def _rank_waiting(self) -> Floats:
        """Each label's age, its rank among the known delays up to that age, and their number."""
        ages, rising = self.clock - self._waiting.time, self._rising
        known = np.maximum(np.searchsorted(rising, ages, "right"), 1)
        ranks = np.minimum(_ranks(rising, self._waiting.delay) * len(rising) / known, 1.0)
        return np.array((ages, ranks, known))

    @functools.cached_property
    def bands(self) -> tuple[Floats, list[Band]]:
        """The scores at which bands after the first begin, and the bands."""
        _, delays, scores, _ = self._ended
        n_bands, rising = min(max(len(scores) // DELAYS_PER_BAND, 1), MAX_BANDS), np.sort(scores)
        edges = np.unique(rising[np.arange(n_bands) * len(scores) // n_bands])[1:]
        places = np.searchsorted(edges, scores, "right")
        return edges, [Band(np.sort(delays[places == at]) * 1.0) for at in np.unique(places)]

    @functools.cached_property
    def typical_scores(self) -> Floats:
        """Some scores that are each as likely as the others to be a label's."""
        return np.quantile(self._ended.score, (np.arange(16) + 0.5) / 16, method="nearest")

    @property
    def is_slower_for_high_scores(self) -> bool:
        """If so, the positives so far understate a ranking. Waits need not have ended for this."""
        _, delays, scores, _ = self._waiting
        low, high = np.array_split(delays[np.argsort(scores, kind="stable")], 2)
        ranks = _ranks(np.sort(low), high)
        return _is_shifted(ranks, len(low)) and bool(ranks.mean() > 0.5)

    def share_by(self, age: int) -> float:
        """The share of labels that came within `age` in the waits that have ended, or NaN."""
        within = int(np.searchsorted(self._rising, age, "right"))
        return within / len(self._rising) if self.has_enough else math.nan

    def of_slices(self, keys: Sequence[Hashable]) -> DelayCurve:
        """The curve of some slices together. With few delays, they borrow it if slices agree."""
        ended, waiting = (
            np.concatenate([np.empty(0, np.intp), *(rows[key] for key in keys if key in rows)])
            for rows in self._rows_by_key
        )
        if len(ended) < ENOUGH_DELAYS and not self.slices_differ:
            own = _ranks(self._rising, self._ended.delay[ended])
            if not _is_shifted(own, len(self._rising)):
                return self
        parts = self._ended.take(ended), self._waiting.take(waiting)
        return DelayCurve(self._sample, self.clock, *parts, self._whole or self)

    def where(self, fields: Sequence[str], values: Mapping[str, Any]) -> DelayCurve:
        """`of_slices`, of those whose keys have these values of the slice fields."""
        names = {fields.index(field): key_name(value) for field, value in values.items()}

        def is_chosen(key: Hashable) -> bool:
            parts = key if isinstance(key, tuple) else (key,)
            is_current = len(parts) == len(fields)
            return is_current and all(key_name(parts[at]) == name for at, name in names.items())

        return self.of_slices([*filter(is_chosen, self.keys)])

    @functools.cached_property
    def keys(self) -> list[Hashable]:
        return list({**self._rows_by_key[0], **self._rows_by_key[1]})

    def rekeyed(self, rename: Callable[[Any], Hashable]) -> DelayCurve:
        """The same delays under other keys."""
        parts = []
        for rows in (self._ended, self._waiting):
            codes, keys = factorize(rows.key, "key")
            parts.append(rows._replace(key=named(codes, list(map(rename, keys)))))
        return DelayCurve(self._sample, self.clock, parts[0], parts[1], self._whole or self)

    @functools.cached_property
    def _rising(self) -> Ints:
        return np.sort(self._ended.delay)

    @functools.cached_property
    def _rows_by_key(self) -> list[dict[Hashable, list[int]]]:
        found: list[dict[Hashable, list[int]]] = [{}, {}]
        for rows, part in zip(found, (self._ended, self._waiting), strict=True):
            for row, key in enumerate(part.key.tolist()):
                rows.setdefault(key, []).append(row)
        return found

    @functools.cached_property
    def slices_differ(self) -> bool:
        """Kruskal and Wallis's test, with Wilson and Hilferty's normal form of chi-squared."""
        groups = self._rows_by_key[0].values()
        if (freedom := len(groups) - 1) < 1:
            return False
        shifts = _ranks(self._rising, self._ended.delay) - 0.5
        statistic = 12.0 * sum(shifts[rows].sum() ** 2 / len(rows) for rows in groups)
        variance = 2.0 / (9.0 * freedom)
        return bool((statistic / freedom) ** (1 / 3) > 1.0 - variance + 3.0 * math.sqrt(variance))
