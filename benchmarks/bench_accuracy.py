"""The default histogram against scikit-learn on 2 million generated events: AUC error and size."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

import streammetrics as sm
from benchmarks.harness import Row
from benchmarks.shapes import CROWDS, SHAPES


def slice_rows(rng):
    """One slice of 100,000 events among 3,000, whose budget is 256 bins each."""
    for name, shape in ({"clicks, 1%": SHAPES["clicks, 1%"]} | CROWDS).items():
        y, scores = shape.draw(rng, 100_000)
        s = sm.Sliced(sm.BinaryMetrics(score_type=shape.score_type))
        s.update_many(y[:3000], scores[:3000], key=np.arange(1, 3001))
        for rows in np.array_split(np.arange(len(y)), 100):
            s.update_many(y[rows], scores[rows], key=np.zeros(len(rows), int))
        auc = abs(s[0].roc_auc() - roc_auc_score(y, scores))
        precision = abs(s[0].average_precision() - average_precision_score(y, scores))
        measured = f"AUC error {auc:.0e}, average precision error {precision:.0e}, "
        measured += f"{len(s[0].bins().low):,} bins, {s[0].nbytes / 1e3:.0f} KB"
        is_met = auc <= 1e-4 and precision <= 2e-3
        yield Row(f"a slice among 3,000, {name}", measured, "1e-04, 2e-03", is_met)


def run():
    rng = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        y, scores = shape.draw(rng, 2_000_000)
        m = sm.BinaryMetrics(score_type=shape.score_type)
        m.update_many(y, scores)
        exact, (low, high) = roc_auc_score(y, scores), m.roc_auc_bounds()
        assert low <= exact <= high
        error = abs(m.roc_auc() - exact)
        measured = f"error {error:.0e}, bounds {high - low:.0e} wide"
        yield Row(f"AUC, {name}", measured, f"{shape.tolerance:.0e}", error <= shape.tolerance)

    scores = 2 ** rng.uniform(-18, -2, 10_000_000)  # fills every bin, with both classes
    y, weights = rng.random(len(scores)) < 0.5, rng.exponential(size=len(scores))
    for name, w, limit in (("full state", None, 500), ("full state, weighted", weights, 1000)):
        m = sm.BinaryMetrics()
        m.update_many(y, scores, w)
        memory, saved = m.nbytes / 1e6, len(m.to_bytes()) / 1e3
        measured = f"{memory:.1f} MB in memory, {saved:.0f} KB saved"
        yield Row(name, measured, f"3 MB, {limit:,} KB", memory <= 3 and saved <= limit)

    yield from slice_rows(rng)
