"""How far each feed of a join has got. The watermarks themselves are in its checkpoint."""

from __future__ import annotations

from ..core.layout import Ints
from .join_rules import MAX_LEAP, Ledger
from .watermark import FOREVER, MIN_SUPPORT, NEVER, Watermark


class Clocks:
    """Moves and reads the watermarks of a `Ledger`. Times and lengths are microseconds."""

    def __init__(self, timeout: int, lateness: int | None) -> None:
        self.timeout, self.lateness, self._leap = timeout, lateness, min(timeout, MAX_LEAP)

    def _follow(self, dumped: list[int], times: Ints, is_ordered: bool) -> list[int]:
        """Events are ordered if each came in a call of its own. Order within one call is free."""
        watermark = Watermark(pane=1, lateness=self._leap, leap=self._leap, dumped=dumped)
        (watermark.observe if is_ordered else watermark.observe_unordered)(times)
        return watermark.dump()

    def follow_predictions(self, ledger: Ledger, times: Ints, is_ordered: bool) -> None:
        oldest = int(times.min())
        ledger.oldest = oldest if ledger.oldest == NEVER else min(ledger.oldest, oldest)
        if is_new := ledger.prediction_clock[0] == NEVER:  # the first time may be an outlier
            ledger.first_time = min(*ledger.prediction_clock[1:], *times[:2].tolist(), FOREVER)
        ledger.prediction_clock = self._follow(ledger.prediction_clock, times, is_ordered)
        if is_new:
            ledger.predictions_proven = ledger.prediction_clock[0] + self.timeout

    def follow_labels(self, ledger: Ledger, times: Ints, is_ordered: bool) -> None:
        is_first_batch = ledger.label_clock[0] == NEVER and len(times) >= MIN_SUPPORT / 2
        ledger.label_clock = self._follow(ledger.label_clock, times, is_ordered)
        # Labels that start after the first waits have ended say nothing of those waits.
        if is_first_batch and NEVER < ledger.oldest < times.min() - self.timeout - self._leap:
            ledger.labels_proven = ledger.label_clock[0] + self.timeout

    def complete_to(self, newest: int) -> int:
        """More events may share the newest time, so a feed is complete to just before it."""
        return NEVER if self.lateness is None or newest == NEVER else newest - self.lateness - 1

    def labels_to(self, ledger: Ledger) -> int:
        """The time up to which labels are taken to be complete."""
        newest, doubted = ledger.label_clock[0], ledger.label_clock[-1]
        if newest == NEVER and doubted <= ledger.first_time + self.timeout + self._leap:
            newest = doubted  # the only label so far, and the predictions bear it out
        newest = newest if newest >= ledger.labels_proven else NEVER
        return max(self.complete_to(newest), ledger.advanced)

    def predictions_to(self, ledger: Ledger) -> int:
        return max(self.complete_to(ledger.prediction_clock[0]), ledger.predictions_advanced)

    def label_lag(self, ledger: Ledger) -> int:
        """A label feed that has resumed after a gap is heard, though its watermark waits."""
        newest, dumped = ledger.prediction_clock[0], ledger.label_clock
        resumed = Watermark(pane=1, lateness=0, leap=0, dumped=dumped).resumed_at
        resumed = resumed if resumed <= newest + self._leap else NEVER
        heard = max(self.labels_to(ledger), dumped[0], resumed)
        return max(newest - (ledger.first_time if heard == NEVER else heard), 0)
