"""Spark's daemon with the large libraries loaded, which each new worker would import again."""

import gc

import numba  # noqa: F401
import pandas  # noqa: F401
import pyarrow.compute  # noqa: F401
from pyspark.daemon import manager

if __name__ == "__main__":
    gc.freeze()
    manager()
