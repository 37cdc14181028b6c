"""`streammetrics merge`."""

from dataclasses import replace
from typing import Annotated

from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.options import with_options
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.spec import AccumulatorName, Option, Threshold


@with_options()
def merge(
    states: Annotated[
        list[str],
        Option(None, "STATE", "Files written by --save, globs or folders."),
    ],
    threshold: Threshold = None,
    accumulator: AccumulatorName = None,
    *,
    gate: Gate,
    delivery: Delivery,
) -> None:
    """Add up saved states, and report as if their events had been read in one run."""
    from streammetrics.core.accumulator import Accumulator
    from streammetrics.io.evaluate import merge_files
    from streammetrics.io.files.finding import expand
    from streammetrics.io.files.opening import display_name
    from streammetrics.io.files.output import is_among
    from streammetrics.io.job.plugins import load_accumulator

    paths = expand(states)
    # A total that a glob swept up would count its events twice when the command is run again.
    swept_up = paths[1:] if is_among(states[0], paths[:1]) else paths
    if delivery.save and is_among(delivery.save, swept_up):
        raise StreamMetricsError(
            f"{display_name(delivery.save)} is among the states to add up, so its events could "
            "count twice. "
            "Save under another name or, to add to it, name it first."
        )
    delivery.check([], [*paths, *gate.inputs])
    gate = replace(gate, kinds=[] if accumulator is None else [load_accumulator(accumulator)])
    saved = shown = merge_files(paths, gate.kinds)
    if threshold is not None:
        if not (isinstance(saved.state, Accumulator) and saved.state.leaf().is_retunable):
            raise StreamMetricsError(
                "--threshold can be changed only in states of one binary score. "
                "Give it to the runs that save these."
            )
        shown = replace(saved, state=saved.state.with_threshold(threshold))
    report = shown.report(threshold is not None)
    gate.deliver(delivery, saved.state, report, gate.check(shown.state))
