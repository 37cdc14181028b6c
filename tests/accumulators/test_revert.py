"""What reverts leave behind can be saved and loaded, down to the last event."""

import numpy as np
import pytest

import streammetrics as sm


def scored(rng):
    return int(rng.integers(2)), rng.random()


def classed(rng):
    return int(rng.integers(3)), rng.dirichlet([1, 1, 1]).tolist()


KINDS = {
    "binary": (sm.BinaryMetrics, scored),
    "histogram": (sm.ScoreHistogram, scored),
    "matrix": (sm.ConfusionMatrix, lambda rng: rng.integers(3, size=2).tolist()),
    "multiclass": (lambda: sm.MulticlassMetrics([0, 1, 2]), classed),
    "one against one": (lambda: sm.MulticlassMetrics([0, 1, 2], one_vs_one=True), classed),
    "multilabel": (
        lambda: sm.MultilabelMetrics(["a", "b"]),
        lambda rng: (rng.integers(2, size=2).tolist(), rng.random(2).tolist()),
    ),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_loads_after_every_revert(kind, weighted):
    new, draw = KINDS[kind]
    for rng in map(np.random.default_rng, range(5)):
        m = new()
        events = [(*draw(rng), rng.uniform(0.01, 5) if weighted else 1.0) for _ in range(6)]
        for event in events:
            m.update(*event)
        for done, position in enumerate(rng.permutation(6), 1):
            m.revert(*events[position])
            loaded = sm.from_bytes(m.to_bytes())
            assert loaded.count == 6 - done
            assert loaded.figures() == pytest.approx(m.figures(), nan_ok=True)
