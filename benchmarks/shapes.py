"""Generated labels and scores in the shapes that trouble binned AUCs."""

from collections.abc import Callable
from typing import NamedTuple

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
