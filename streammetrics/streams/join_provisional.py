"""A join's `Provisional`, built from its pending rows when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.accumulator import Accumulator
from ..core.errors import StreamMetricsError
from ..core.layout import Ints
from .delays import DelaySample
from .grouping import runs
from .join_rules import Marks
from .panes import window_starts
from .projection import Pending
from .provisional import Provisional
from .stored import Columns
from .times import duration, instant

# Rows are grouped by age, in shares of the timeout. Traffic is taken to be steady within a group.
_AGES = np.append(0.0, 2.0 ** np.arange(-9, 0, 1 / 3))

Count = Callable[[Any, np.ndarray, Columns, Ints], None]  # a state, labels' codes, columns, times


def sample_delays(sample: DelaySample, marks: Marks, columns: Columns) -> None:
    """Add the rows that have a label, unless it is the one that a timeout gives."""
    rows = np.flatnonzero(marks.label >= (sample.on_timeout == "negative"))
    if len(rows):
        keys = np.asarray(columns["key"][rows]) if "key" in columns else None
        sample.add(marks.time[rows], marks.label_time[rows], columns["y_score"][rows], keys)


def build_provisional(
    join: Any, rows: tuple[Marks, Columns], sample: DelaySample, clock: int, count: Count
) -> Provisional:
    """`sample` has the delays of the waits that have ended, and `rows` are those that have not."""
    template, (marks, columns) = _find_template(join.sink), rows
    sample, counts = sample.copy(), join.event_counts()["join"]
    sample_delays(sample, marks, columns)
    curve, sink = sample.as_of(clock), join.sink.copy()
    is_labelled = marks.label >= 0
    if sample.on_timeout == "negative" and not curve.doubt:
        is_labelled &= marks.label_time <= clock  # only up to there is it known what is missing

    def count_rows(chosen: np.ndarray, codes: np.ndarray) -> Any:
        state, own = template.empty(), {name: each[chosen] for name, each in columns.items()}
        count(state, codes, own, marks.time[chosen])
        return state

    pane = sink.pane_length if sink.has_windows else 2**62
    groups = np.searchsorted(_AGES * sample.timeout, clock - marks.time.astype(float))
    pending: dict[int, list[Pending]] = {}
    for group, found in runs(marks.time // pane * (len(_AGES) + 1) + groups) if len(groups) else ():
        chosen = np.arange(found.start, found.stop) if isinstance(found, slice) else found
        times, labelled = marks.time[chosen], chosen[is_labelled[chosen]]
        arrivals = count_rows(chosen, np.full(len(chosen), -1, np.int32))
        states = arrivals, count_rows(labelled, marks.label[labelled])
        part = Pending(int(times.min()), int(times.max()), *states)
        pending.setdefault(group // (len(_AGES) + 1), []).append(part)
    every = [part for parts in pending.values() for part in parts]
    if not sink.has_windows:
        return Provisional(sink, every, curve, join_counts=counts)

    size, step = (duration(sink.settings[name], name) // pane for name in ("size", "step"))
    finals = {instant(start) // pane: state for start, state in sink.windows()}
    windows = []
    for first in sorted({*finals, *window_starts(sorted(pending), size, step)}):
        parts = [part for at in range(first, first + size) for part in pending.get(at, ())]
        final = finals[first] if first in finals else template.empty()
        windows.append((first * pane, (first + size) * pane, Provisional(final, parts, curve)))
    return Provisional(sink.total(), every, curve, windows, sink, counts)


def _find_template(sink: Any) -> Any:
    """What the sink, or each of its windows, is like."""
    if isinstance(sink, Accumulator):
        is_windowed = sink.leaf() is not sink and sink.table == "windows"  # type: ignore[attr-defined]
        template: Any = sink.settings["template"] if is_windowed else sink
        if template.leaf() is template or not template.recency:
            return template
    raise StreamMetricsError(
        "Provisional metrics need a sink that is an accumulator: alone, in Sliced, in Windowed, "
        "or in Windowed(Sliced(...))."
    )
