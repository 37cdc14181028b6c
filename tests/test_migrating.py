"""Each row of the manual's tables gives scikit-learn's value."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import calibration, metrics

import streammetrics as sm

PAGE = (Path(__file__).parents[1] / "docs/migrating.md").read_text("utf-8")
ROW = re.compile(r"^\| `(m\..*?)` \| `(.*?)` \|", re.MULTILINE)
BINARY, CLASSES = (ROW.findall(section) for section in PAGE.split("\n## ")[1:3])
SKLEARN = vars(metrics) | vars(calibration)


def assert_same(ours, theirs, **names):
    ours, theirs = eval(ours, names), eval(theirs, SKLEARN | names)
    if isinstance(ours, str):
        assert ours == theirs
        return
    for a, b in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        np.testing.assert_allclose(a, b, rtol=1e-12)


def test_the_tables_are_found():
    assert len(BINARY) > 15 and len(CLASSES) > 5


@pytest.mark.parametrize("row", BINARY, ids=lambda row: row[0])
def test_two_classes(row):
    random = np.random.default_rng(0)
    p = random.random(500)
    y = (random.random(500) < p).astype(int)
    m = sm.BinaryMetrics()
    m.update_many(y, p)
    assert_same(*row, m=m, y=y, p=p, guess=p >= 0.5)


@pytest.mark.parametrize("row", CLASSES, ids=lambda row: row[0])
def test_many_classes(row):
    random = np.random.default_rng(0)
    rows = random.dirichlet(np.ones(4), 500)
    y = random.multinomial(1, rows).argmax(axis=1)
    m = sm.MulticlassMetrics()
    m.update_many(y, rows)
    assert_same(*row, m=m, y=y, rows=rows, guess=rows.argmax(axis=1))
