import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streammetrics.core.columns import factorize

HOLDERS = {
    "list": np.ndarray.tolist,
    "numpy": lambda values: np.repeat(values, 2)[::2],
    "objects": lambda values: values.astype(object),
    "pandas": pd.Series,
    "categorical": lambda values: pd.Series(values, dtype="category"),
    "polars": pl.Series,
    "arrow": lambda values: pa.array(np.concatenate((values[:3], values)))[3:],
}


def decoded(column):
    codes, names = factorize(column, "key")
    assert len(set(names)) == len(names)
    return [None if code < 0 else names[code] for code in codes.tolist()]


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("distinct", [3, 3000])
@pytest.mark.parametrize("kind", ["number", "text", "long text"])
def test_codes_stand_for_the_values(hold, distinct, kind):
    values = np.random.default_rng(0).integers(0, distinct, 6000)
    if kind != "number":
        stem = "é" if kind == "text" else "a name that differs only at its very end "
        values = np.array([f"{stem}{value}" if value else "" for value in values])
    assert decoded(hold(values)) == values.tolist()


@pytest.mark.parametrize("hold", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("values", [["a", None, "b"], [1.5, None, 0.0, -0.0]])
def test_missing_values_have_no_code(hold, values):
    assert decoded(hold(values * 2000)) == values * 2000
