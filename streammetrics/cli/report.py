"""`streammetrics report`."""

from streammetrics.cli import options
from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.inputs import Join, evaluate


@options.grouped()
def report(
    files: options.Paths = None,
    *,
    columns: options.Columns,
    join: Join,
    gate: Gate,
    reading: options.Files,
    delivery: Delivery,
) -> None:
    """Measure the predictions in files of any size."""
    evaluation = evaluate(files, columns.job(id=join.id), reading, join, gate, delivery)
    gate.deliver(delivery, evaluation.state, evaluation.report(columns.threshold is not None))
