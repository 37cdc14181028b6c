"""The events of one transaction, by window and in total."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.batch import Batch
from ..core.errors import MergeError
from ..io.sending.resolution import LIFETIME_BINS
from ..streams.sliced import Sliced
from ..streams.times import format_duration
from ..streams.windowed import Windowed
from .config import Model

MAX_WINDOWS = 2048
_MAX_UNPACKED = 1 << 22  # bins, past which windows pack their slices as a `Windowed`'s do


class Delta(Windowed):
    """It is told the `labels` that the model has met, so as to refuse one too many.

    A sparse backlog touches many windows. So that they do not fill memory, `spill` takes them.
    """

    MAX_SHORT = 0  # no batch waits in a buffer, since the windows are read directly

    def __init__(
        self,
        model: Model,
        template: Any,
        labels: list[Any],
        spill: Callable[[dict[int, Any]], None],
    ) -> None:
        super().__init__(template, model.window, window_bins=model.window_bins)
        self._slice_bins, self._spill = model.slice_bins, spill
        if isinstance(self._total, Sliced):
            self._total._fit(bins=LIFETIME_BINS * model.slice_bins)
        self.admit_labels(labels)

    @property
    def labels(self) -> list[Any]:
        return [label for label in self.label_space if isinstance(label, str | int | float)]

    @property
    def lifetime(self) -> Any:
        return self._total

    def by_start(self) -> dict[int, Any]:
        """The windows themselves, not copies."""
        return {pane * self._pane: state for pane, state in self._panes.items()}

    def _add(self, batch: Batch) -> None:
        times = batch.columns[-1]
        is_wide = batch.size and int(times.max()) - int(times.min()) > MAX_WINDOWS * self._pane
        step = MAX_WINDOWS if is_wide else max(batch.size, 1)
        for start in range(0, batch.size, step):
            super()._add(batch.take(slice(start, start + step)))
            if len(self._panes) > MAX_WINDOWS:
                self._spill(self.by_start())
                self._panes = {}

    def _thin(self, part: Any) -> Any:
        """A window's bins must not depend on how many others shared its transaction."""
        part.limit_bins(self._part_bins)
        if isinstance(part, Sliced):
            part._fit(bins=self._slice_bins)
        return part

    def _was_busy(self, pane: int) -> None:
        """Windows are about to be read, so packing them pays only where memory is at stake."""
        slices = len(self._total) if isinstance(self._total, Sliced) else 0
        if len(self._panes) * slices * self._slice_bins > _MAX_UNPACKED:
            super()._was_busy(pane)

    def add_sent(self, state: Any, now: int) -> dict[int, Any]:
        """Merge what a sender counted, or raise MergeError. Returns its parts by their start."""
        total, parts = state, {now: state} if state.count or state.skipped else {}
        if isinstance(state, Windowed):
            if self._pane % state._pane:
                raise MergeError(
                    f"The states differ in size: {format_duration(self._pane)!r} and "
                    f"{format_duration(state._pane)!r}. "
                    "A sender's windows must divide the monitor's."
                )
            state._flush()
            total = state._total
            parts = {pane * state._pane: part for pane, part in sorted(state._panes.items())}
        for each in (total, *parts.values()):
            self._check_like(each, total)
        self._total._merge(total)
        self._open([*{start // self._pane for start in parts}])
        for start, part in parts.items():
            self._panes[start // self._pane]._merge(part)
        return parts

    def _check_like(self, state: Any, total: Any) -> None:
        """Limits on slices may differ. Fewer bins may not: they would blur the total for good."""
        ours = self._total
        if isinstance(ours, Sliced) and isinstance(state, Sliced):
            if (theirs := state.settings["by"]) != (by := ours.settings["by"]):
                raise MergeError(f"The states differ in by: {by!r} and {theirs!r}.")
            ours, state, total = ours._total, state._total, total._total
        ours.check_merge(state)
        total.check_merge(state)
        bins, theirs = (each.settings.get("max_bins", 0) for each in (ours, total))
        if theirs < bins:
            raise MergeError(
                f"The states differ in max_bins: {bins} and {theirs}. A sender needs at least as "
                "many as the monitor."
            )
