"""Windows from panes: the stretches of time that no window's edge cuts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def joined(states: Iterable[Any]) -> Any:
    """A new state with the events of all these, or None if there are none."""
    whole = None
    for state in states:
        if whole is None:
            whole = state.copy()
        else:
            whole.add_state(state)
    return whole


def window_starts(panes: Iterable[int], length: int, step: int) -> Iterator[int]:
    """The first pane of each window that holds one of these rising panes. All count in panes."""
    following = None
    for pane in panes:
        first = -(-(pane - length + 1) // step) * step
        yield from range(first if following is None else max(first, following), pane + 1, step)
        following = (pane // step + 1) * step


def slide(
    panes: Mapping[int, Any], starts: Iterable[int], length: int
) -> Iterator[tuple[int, Any]]:
    """Each of these rising starts, with a new state for the `length` panes from it.

    A window is the sum of an older half, kept as sums to its end, and a newer half, kept as one
    running sum. So a window costs about three merges, however many panes it has.
    """
    coming = sorted(panes, reverse=True)
    older: list[tuple[int, Any]] = []  # the oldest is last
    newer: list[int] = []
    running = None
    for start in starts:
        if length == 1:
            yield start, panes[start].copy()
            continue
        while coming and coming[-1] < start + length:
            if (pane := coming.pop()) >= start:
                newer.append(pane)
                if running is None:
                    running = panes[pane].copy()
                else:
                    running.add_state(panes[pane])
        while older and older[-1][0] < start:
            older.pop()
        if newer and newer[0] < start:
            for pane in reversed(newer):
                if pane >= start:
                    older.append((pane, joined([*(rest for _, rest in older[-1:]), panes[pane]])))
            newer, running = [], None
        halves = (older[-1][1] if older else None, running)
        yield start, joined(half for half in halves if half is not None)
