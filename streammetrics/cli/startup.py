"""Savings that are open only to a process of our own. Imports are most of a small report's time."""

import atexit
import gc
import os


def tune_process() -> None:
    """Call this before NumPy is imported."""
    # Importing Numba makes many objects and no garbage: searching them for cycles, then and again
    # at exit, only takes time. And OpenBLAS's idle threads would spin on the cores that parse.
    gc.set_threshold(200_000)
    gc.callbacks.append(_skip_first_collection)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _skip_first_collection(*_: object) -> None:
    gc.freeze()
    gc.callbacks.remove(_skip_first_collection)
