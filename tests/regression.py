"""Generated predictions for the class in examples/regression.py, and NumPy's answers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

NAME = "regression:RegressionMetrics"


def _table(rows=600):
    """Three days of 200 rows. The errors triple after the first, and one label is missing."""
    random, row = np.random.default_rng(3), np.arange(rows)
    actual = random.normal(20, 5, rows)
    columns = {
        "actual": pa.array(actual, mask=row == 7),
        "pred": actual + random.normal(0.3, np.where(row < 200, 1, 3)),
        "site": random.choice(["north", "south", "east"], rows),
        "ts": 1_735_689_600 + 432 * row,
        "cost": random.random(rows),
    }
    return pa.table(columns)


TABLE = _table()


def at_site(site):
    return TABLE.filter(pc.field("site") == site)


def assert_errors(found, table, weighted=False):
    table = table.drop_null()
    error = table["pred"].to_numpy() - table["actual"].to_numpy()
    weights = table["cost"].to_numpy() if weighted else None
    mae, mse, bias = np.average([abs(error), error**2, error], axis=1, weights=weights)
    assert [found[name] for name in ("mae", "rmse", "bias")] == pytest.approx([mae, mse**0.5, bias])
