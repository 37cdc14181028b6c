"""Sparse slices saved as their rows, which takes a tenth of the time that their bins do."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import layout as at
from ..core.batch import Batch
from ..core.checks import score_range
from ..core.layout import State
from ..core.packing import packed
from ..core.state import add_events
from .grouping import sorted_events

# Bytes once compressed: of a slice's sums, a bin of one score, and a bin of several.
SUMS_BYTES, EXACT_BIN_BYTES, COARSE_BIN_BYTES = 40, 9, 18
SAMPLE = 256  # scores of the largest slice, which tell how many are tied


def save_rows(rows: Batch, size: int, blank: State) -> dict[str, np.ndarray] | None:
    """For labels, scores and indices below `size`. None if bins would be smaller."""
    labels, scores, indices = rows.columns
    identity = np.arange(-1, size, dtype=np.int32)
    edges, labels, scores, _ = sorted_events(indices, identity, size, labels, scores, None)
    counts, room = edges[1:] - edges[:-1], scores.nbytes - SUMS_BYTES * size
    if room > 0:
        budget = blank.view(np.int64)[at.BUDGET]
        sample = scores[edges[counts.argmax()] :][: min(counts.max(), SAMPLE)]
        bins = np.where(counts > budget, COARSE_BIN_BYTES * budget, EXACT_BIN_BYTES * counts).sum()
        if len(np.unique(sample)) / len(sample) * bins < room:
            return None
    with np.errstate(over="ignore"):
        narrow = scores.astype(np.float32)
    return {
        "counts": counts.astype(np.min_scalar_type(counts.max())),
        "labels": np.packbits(labels),
        "scores": narrow if (narrow == scores).all() else scores,
    }


def read_rows(saved: dict[str, Any], size: int, blank: State) -> Batch:
    """The labels, scores and indices that `save_rows` took."""
    counts, bits, scores = saved["counts"], saved["labels"], saved["scores"].astype(np.float64)
    low, high = score_range(at.SCORE_TYPES[blank.view(np.int64)[at.SCORE_TYPE]])
    shapes = counts.shape, scores.shape, bits.shape
    events = sum(counts.tolist())
    if shapes != ((size,), (events,), (-(-events // 8),)) or counts.dtype.kind != "u":
        raise ValueError("its slices do not match its keys")
    if not ((low <= scores) & (scores <= high)).all():
        raise ValueError("a slice's scores are malformed")
    indices = np.repeat(np.arange(size, dtype=np.int32), counts.astype(np.int64))
    return Batch((np.unpackbits(bits, count=events), scores, indices))


def pack_one(saved: dict[str, Any], index: int, blank: State) -> bytes:
    """One slice's bins, as bytes."""
    counts = saved["counts"]
    rows = slice(start := int(counts[:index].sum()), start + int(counts[index]))
    labels, scores = np.unpackbits(saved["labels"])[rows], saved["scores"][rows]
    return packed(add_events(blank.copy(), labels, scores, None, at.UNWEIGHTED))
