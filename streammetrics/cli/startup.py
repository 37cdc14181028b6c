"""What comes before any command. Imports are most of a small report's time."""

import atexit
import gc
import os

from streammetrics.core.errors import StreamMetricsError

_NUMBERS = {"STREAMMETRICS_THREADS": int, "STREAMMETRICS_INTERPRET_SECONDS": float}


def check_environment() -> None:
    """These are first read deep in a job, where an error would seem to be the data's."""
    for name, kind in _NUMBERS.items():
        try:
            kind(text := os.environ.get(name) or "0")
        except ValueError:
            raise StreamMetricsError(f"{name} is {text!r}, not a number such as 2.") from None


def tune_process() -> None:
    """Savings that are open only to a process of our own. Call this before NumPy is imported."""
    # Importing Numba makes many objects and no garbage: searching them for cycles, then and again
    # at exit, only takes time. And OpenBLAS's idle threads would spin on the cores that parse.
    gc.set_threshold(200_000)
    gc.callbacks.append(_skip_first_collection)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _skip_first_collection(*_: object) -> None:
    gc.freeze()
    gc.callbacks.remove(_skip_first_collection)
