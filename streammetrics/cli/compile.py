"""`streammetrics compile`."""

import os
import tempfile
from pathlib import Path

from streammetrics.cli.options import with_options
from streammetrics.core.errors import StreamMetricsError


@with_options()
def compile() -> None:
    """Compile now what the usual jobs need, so that none waits later. It takes about a minute."""
    os.environ["STREAMMETRICS_INTERPRET_SECONDS"] = "0"
    from streammetrics.formulas.jit import find_cache_folder
    from streammetrics.monitor.warm_up import run_usual_jobs

    if not ((cache := find_cache_folder()) and os.access(cache, os.W_OK)):
        raise StreamMetricsError(
            "Kernels cannot be saved. Set NUMBA_CACHE_DIR to a folder that can be written."
        )
    with tempfile.TemporaryDirectory() as folder:
        run_usual_jobs(Path(folder))
    print("The usual kernels are compiled.")
