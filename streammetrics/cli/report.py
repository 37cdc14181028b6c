"""`streammetrics report`."""

from typing import Annotated

from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.inputs import evaluate
from streammetrics.cli.options import Given, Paths, with_options
from streammetrics.io.spec import JobSpec, JoinSpec, ReadOptions


@with_options("versus")
def report(
    files: Paths = None,
    *,
    job: Annotated[Given, JobSpec],
    join: Annotated[Given, JoinSpec],
    gate: Gate,
    reading: ReadOptions,
    delivery: Delivery,
) -> None:
    """Measure the predictions in files of any size."""
    evaluation, gate = evaluate(files, job, reading, join, gate, delivery)
    found = evaluation.report("threshold" in job)
    gate.deliver(delivery, evaluation.state, found, evaluation.judged)
