"""`streammetrics compile`."""

import os
import tempfile
from pathlib import Path

from streammetrics.cli.options import with_options


@with_options()
def compile() -> None:
    """Compile now what the usual jobs need, so that none waits later. It takes about a minute."""
    os.environ["STREAMMETRICS_INTERPRET_SECONDS"] = "0"
    from streammetrics.monitor.warm_up import run_usual_jobs

    with tempfile.TemporaryDirectory() as folder:
        run_usual_jobs(Path(folder))
    print("The usual kernels are compiled.")
