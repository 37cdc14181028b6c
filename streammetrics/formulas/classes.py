"""From each class's counts and metrics to their averages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .bins import Floats
from .confusion import ratio


class ClassCounts(NamedTuple):
    """Each class against the rest. `averaged` marks those that a macro average takes in."""

    labels: list[Any]
    tn: Floats
    fp: Floats
    fn: Floats
    tp: Floats
    averaged: np.ndarray

    @property
    def counts(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.tn, self.fp, self.fn, self.tp

    @property
    def support(self) -> Floats:
        return self.fn + self.tp

    @property
    def pooled(self) -> list[float]:
        return [float(count.sum()) for count in self.counts]


def weighted_mean(metrics: Floats, weights: np.ndarray) -> float:
    """An undefined metric counts as 0, so that a missed class cannot raise the mean."""
    total = np.where(metrics == metrics, metrics, 0.0) @ weights
    return ratio(float(total), float(weights.sum()))


def averaged(formula: Callable[..., Any], classes: ClassCounts, average: str) -> float:
    """A confusion formula's "micro", "macro" or "weighted" average."""
    if average == "micro" or not (np.count_nonzero(classes.tp) or np.count_nonzero(classes.fn)):
        return formula(*classes.pooled)
    weights = classes.averaged if average == "macro" else classes.support
    return weighted_mean(formula(*classes.counts), weights)


def mean_of_present(metrics: Floats, support: Floats, average: str) -> float:
    """A "macro" or "weighted" average that leaves out the classes with no events."""
    is_present = (support > 0) & (metrics == metrics)
    return weighted_mean(metrics, is_present if average == "macro" else support * is_present)
