"""The events of one transaction, by window and in total."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.batch import Batch
from ..core.errors import MergeError, Setting
from ..core.inputs import KEY, TIME
from ..io.sending.resolution import LIFETIME_BINS
from ..streams.times import MISSING, format_duration
from ..streams.windowed import Windowed
from .config import Model
from .states import fit_window

MAX_WINDOWS = 2048
MAX_TURN_WINDOWS = 48  # that a turn should store: each takes milliseconds


class Delta(Windowed):
    """It is told the `labels` that the model has met, so as to refuse one too many.

    A sparse backlog touches many windows. So that they do not fill memory, `spill` takes them.
    """

    MAX_SHORT_BATCH = 0  # it is read after a few batches, so buffering them would gain nothing

    def __init__(
        self,
        model: Model,
        template: Any,
        labels: list[Any],
        spill: Callable[[dict[int, Any]], None],
        window: int = 0,
    ) -> None:
        size = format_duration(window) if window else model.window
        super().__init__(template, size, window_bins=model.window_bins, strict_bins=False)
        self._model, self._spill = model, spill
        if KEY in self.inputs:
            self.lifetime.budget_part_bins(LIFETIME_BINS * model.slice_bins)
        self.admit_labels(labels)
        self.timeless: Any = None  # the events that were skipped for having no time

    @property
    def labels(self) -> list[Any]:
        return [label for label in self.label_space if isinstance(label, str | int | float)]

    @property
    def lifetime(self) -> Any:
        return self.split()[0]

    def by_start(self) -> dict[int, Any]:
        """The windows themselves, not copies."""
        return self.split()[1]

    def add(self, batch: Batch) -> None:
        times = batch.columns[-1]
        span = int(times.max()) - int(times.min()) if batch.size else 0
        step = MAX_WINDOWS if span > MAX_WINDOWS * self.pane_length else max(batch.size, 1)
        for start in range(0, batch.size, step):
            super().add(batch.take(slice(start, start + step)))
            if len(windows := self.by_start()) > MAX_WINDOWS:
                self._spill(windows)
                self.remove_panes(windows)

    def _route(self, batch: Batch, times: Any) -> None:
        if batch.skipped is not None and (is_timeless := times == MISSING).any():
            self.timeless = self._new_part() if self.timeless is None else self.timeless
            self.timeless.add(batch.take(is_timeless))
        super()._route(batch, times)

    def _fit_part(self, part: Any) -> None:
        """A window's bins must not depend on how many others shared its transaction."""
        fit_window(part, self._model)

    def add_sent(self, state: Any, now: int) -> dict[int, Any]:
        """Merge what a sender counted, or raise MergeError. Returns its parts by their start."""
        total, windows = split_sent(state)
        if windows is None:
            windows = {now: state} if state.count or state.skipped else {}
        elif self.pane_length % state.pane_length:
            raise MergeError(
                "The states differ in "
                + Setting("size")
                + f": {format_duration(self.pane_length)!r} and "
                f"{format_duration(state.pane_length)!r}. "
                "A sender's windows must divide the monitor's."
            )
        _check_sent(self.lifetime, total)
        self.add_split(total, windows)
        return windows


class WindowsDelta(Delta):
    """For a series that has no lifetime, so that an event is counted only in its window."""

    def _add(self, batch: Batch) -> None:
        self._route(batch._replace(columns=batch.columns[:-1]), batch.columns[-1])


def split_sent(state: Any) -> tuple[Any, dict[int, Any] | None]:
    """A sender's total, and its windows by their start if it has any."""
    return state.split() if state.has_windows and state.inputs[-1] == TIME else (state, None)


def _check_sent(ours: Any, theirs: Any) -> None:
    """Limits on slices may differ. Fewer bins may not: they would blur the total for good."""
    if KEY in ours.inputs and type(theirs) is type(ours):
        if (by := ours.settings["by"]) != theirs.settings["by"]:
            raise MergeError(
                "The states differ in " + Setting("by") + f": {by!r} and {theirs.settings['by']!r}."
            )
        ours.settings["template"].check_merge(theirs.settings["template"])
        ours, theirs = ours.overall(), theirs.overall()
    ours.check_merge(theirs)
    bins, their_bins = (each.settings.get("max_bins", 0) for each in (ours, theirs))
    if their_bins < bins:
        raise MergeError(
            "The states differ in " + Setting("max_bins") + f": {bins} and {their_bins}. "
            "A sender needs at least as many as the monitor."
        )
