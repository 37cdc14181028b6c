"""`streammetrics demo`."""

from typing import Annotated

import click

from streammetrics.cli.delivery import Delivery
from streammetrics.cli.options import with_options
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.spec import Option, Threshold

_DEMO = "Options"
_EVENTS = 2_000_000
_EVENTS_PER_BATCH = 500_000
_CLICK_RATE = 0.01
_THRESHOLD = 0.04  # at the usual 0.5, a click model predicts no clicks at all


@with_options()
def demo(
    events: Annotated[int, Option(_DEMO, "N", "How many impressions to generate.")] = _EVENTS,
    threshold: Threshold = None,
    live: Annotated[
        bool, Option(_DEMO, None, "Watch a feed as it runs, on the dashboard.")
    ] = False,
    port: Annotated[int, Option(_DEMO, "N", "The port for --live. 0 takes any free one.")] = 8000,
    *,
    delivery: Delivery,
) -> None:
    """Report on a generated click feed, or watch one live. Needs no file and no download."""
    if events < 1:
        raise click.BadParameter("It must be at least 1.", param_hint="--events")
    if not live:
        return _report(events, _THRESHOLD if threshold is None else threshold, delivery)
    if events != _EVENTS or delivery != Delivery():
        raise StreamMetricsError("--live runs until stopped, so it takes no --events or output.")
    from streammetrics.monitor.demo import run

    run(port, threshold)


def _report(events: int, threshold: float, delivery: Delivery) -> None:
    from streammetrics.io.evaluate import Evaluation
    from streammetrics.io.generated import click_feed
    from streammetrics.io.job import Job

    delivery.check([])
    state = Job(threshold=threshold).new_state()
    for seed, start in enumerate(range(0, events, _EVENTS_PER_BATCH)):
        state.update_many(*click_feed(min(_EVENTS_PER_BATCH, events - start), seed, _CLICK_RATE))
    source = {"data": "a generated click feed, not real traffic"}
    advice = "To measure your own predictions, run: streammetrics report FILE"
    delivery.send(state, Evaluation(state, source, [advice]).report())
