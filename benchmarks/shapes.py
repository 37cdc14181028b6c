"""Generated labels and scores in the shapes that trouble binned AUCs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit


class Shape(NamedTuple):
    """Labels follow normal logits; `scores(rng, logits)` is what the model reports for them."""

    mean: float
    spread: float
    scores: Callable
    score_type: str = "probability"
    tolerance: float = 1e-5

    def draw(self, rng, events):
        logits = rng.normal(self.mean, self.spread, events)
        return rng.random(events) < expit(logits), self.scores(rng, logits)


def honest(rng, logits):
    return expit(logits)


def crowded(rng, logits):
    return 0.02 + 1e-4 * expit(logits)


def crowded_with_tail(rng, logits):
    scores, tail = crowded(rng, logits), rng.random(len(logits)) < 0.01
    scores[tail] = expit(rng.normal(-10, 8, tail.sum()))
    return scores


SHAPES = {
    "balanced": Shape(0, 2, honest),
    "clicks, 1%": Shape(-5.1, 1, honest),
    "clicks, 0.07%": Shape(-7.8, 1, honest),
    "overconfident (logits times 6)": Shape(0, 2, lambda rng, logits: expit(6 * logits)),
    "crowded near 1": Shape(0, 2, lambda rng, logits: expit(logits + 20)),
    "logits": Shape(-1, 2, lambda rng, logits: logits, "logit"),
    "all within [0.02, 0.0201]": Shape(0, 2, crowded),
    "a crowd with a thin, wide tail": Shape(0, 2, crowded_with_tail, tolerance=1e-4),
}


def crowds(*centres, width, tail=lambda rng, size: rng.random(size), share=0.02):
    """Scores close around some centres, but for a share that are drawn from a tail."""

    def scores(rng, logits):
        near = rng.choice(centres, len(logits)) + width * logits
        return np.where(rng.random(len(logits)) < share, tail(rng, len(logits)), near)

    return scores


# A slice's share of the bins is too few for these.
CROWDS = {
    "near 0.999": Shape(-1, 1, crowds(0.999, width=1e-5)),
    "near 0": Shape(-1, 1, crowds(1e-3, width=1e-5, tail=lambda r, n: expit(r.normal(-5, 4, n)))),
    "in the middle": Shape(-1, 1, crowds(0.5, width=1e-3)),
    "two crowds": Shape(-1, 1, crowds(0.2, 0.9, width=3e-4)),
    "a tenth in a crowd": Shape(-1, 1, crowds(0.1, width=1e-4, share=0.9)),
    "logits": Shape(-1, 1, crowds(7, width=0.01, tail=lambda r, n: r.normal(0, 5, n)), "logit"),
    "ranks": Shape(-1, 1, crowds(1e4, width=20, tail=lambda r, n: r.lognormal(8, 3, n)), "rank"),
}
