"""A confusion matrix as a heat map, apart from the library that draws it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..core.report import Matrix
from . import text
from .sheets import matrix_cells, row_shares

MAX_CLASSES = 40
MAX_WRITTEN = 24  # with more classes than this, cells are too small for their numbers
DARK_FROM = 0.6  # the share from which a cell needs light text


class Heat(NamedTuple):
    """Actual classes down, predicted across. A cell's colour is its share of its actual class."""

    names: list[str]
    shares: np.ndarray
    cells: list[list[str]]
    caption: str


def heat(matrix: Matrix, limit: int = MAX_CLASSES) -> Heat:
    """Of too many classes, those with the most mistakes between them."""
    counts, caption = matrix.counts, "Colour is the share of the actual class."
    shown = np.arange(len(counts))
    if len(counts) > limit:
        shown = _most_confused(counts)[:limit]
        caption = f"The {limit} most confused of {len(counts):,} classes. {caption}"
    part = np.ix_(shown, shown)
    names = [text.label(matrix.labels[at]) for at in shown]
    return Heat(names, row_shares(counts)[part], matrix_cells(counts[part]), caption)


def _most_confused(counts: np.ndarray) -> np.ndarray:
    pairs = np.triu(counts + counts.T, 1)
    worst = np.argsort(-pairs, axis=None, kind="stable")[: MAX_CLASSES**2]
    classes = np.column_stack(np.unravel_index(worst, pairs.shape)).ravel().tolist()
    return np.array(list(dict.fromkeys(classes))[:MAX_CLASSES])
