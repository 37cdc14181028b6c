"""A Structured Streaming sink that sends each micro-batch's state to a monitor."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Sequence
from typing import Any

from streammetrics.core.errors import StreamMetricsError
from streammetrics.integrations.shards import BoundJob
from streammetrics.integrations.spark.columns import header_of
from streammetrics.integrations.spark.whole import check_names, run
from streammetrics.io.columns.names import ColumnError
from streammetrics.io.job import Job
from streammetrics.io.job.mergeable import mergeable_job
from streammetrics.io.job.states import ARGUMENTS
from streammetrics.io.sending import link, resolution
from streammetrics.streams.times import SECOND, duration

log = logging.getLogger("streammetrics")

_FIRST_WAIT = 0.25
_SEQUENCES_IN_BATCH = 1 << 32  # more than it can have windows. Running queries rely on this value.


class MonitorSink:
    """For `foreachBatch`. Each event counts once, however often the query or monitor restarts.

    `template`, `by` and `window` must be as the monitor has them for `model`, and `columns` are
    the other options of `evaluate`. While the monitor is down, a batch waits for up to `patience`.
    The query then fails, and repeats that batch when it is restarted from its checkpoint::

        sink = MonitorSink("http://monitor:8000", label="click", score="pctr", time="shown")
        events.writeStream.option("checkpointLocation", folder).foreachBatch(sink).start()

    The monitor knows the query by its id, which lasts just as long as its batch numbers do. Spark
    Connect does not tell a sink that id: give a `sender` there, a new one for each checkpoint.
    """

    def __init__(
        self,
        url: str,
        template: Any = None,
        *,
        model: str | None = None,
        token: str | None = None,
        by: str | Sequence[str] | None = None,
        window: Any = "1m",
        max_slices: int = resolution.MAX_SLICES,
        window_bins: int = resolution.WINDOW_BINS,
        slice_bins: int = resolution.SLICE_BINS,
        patience: Any = "10m",
        sender: str | None = None,
        **columns: Any,
    ) -> None:
        self._link = link.Link(url, model, token)
        if template is None:
            template = Job(**columns).new_accumulator()
            built_in = {*ARGUMENTS, "accumulator"} - {"score_type"}  # which also converts scores
            columns = {k: v for k, v in columns.items() if k not in built_in}
        columns["keeps_types"] = False  # labels and keys must match those of the monitor's events
        self._template = link.sender_template(
            template, by, window, max_slices, window_bins, slice_bins
        )
        self._patience = duration(patience, "patience") / SECOND
        self._sender, self._columns = sender, columns
        self._previous: dict[str, tuple[int, int]] = {}  # a sender's last batch, and its events
        self._is_new_query = self._has_checked_names = False
        mergeable_job(self._template, columns)  # refuses a wrong option now, not in the query

    def __call__(self, batch: Any, batch_id: int) -> None:
        sender = self._sender or _query_name(batch)
        bound = BoundJob.of(header_of(batch), self._template, self._columns)
        self._is_new_query |= batch_id == 0
        if bound.paths and not self._has_checked_names and not batch.isEmpty():
            self._check_names(batch, bound)
        state = run(batch, bound)
        # Spark repeats one batch at most: the first after a restart.
        this = batch_id, state.count + state.skipped
        may_repeat = self._previous.get(sender, this) == this
        previous, self._previous = self._previous, {sender: this}
        # A query's id is never used again, but a given name may be, by a new checkpoint.
        digest = _digest(batch_id, state) if self._sender else ""
        for number, saved in enumerate(link.messages(state)):
            is_repeat = self._send(sender, batch_id * _SEQUENCES_IN_BATCH + number, saved, digest)
            if is_repeat and not may_repeat:
                self._previous = previous
                raise StreamMetricsError(
                    f"The monitor already has a batch {batch_id} from {sender!r}, so it did not "
                    "count this one. Give a new `sender` to each new checkpoint, and to each "
                    "further sink for one model in a query."
                )

    def _check_names(self, batch: Any, bound: BoundJob) -> None:
        """A restarted query only warns: a batch that lacks a rare field would stop it for good."""
        try:
            check_names(batch, bound)
        except ColumnError as error:
            if self._is_new_query:
                remedy = " If the field is only rare, select it as a column of its own."
                raise ColumnError(error.message + remedy) from None
            log.warning("%s", error)
        self._has_checked_names = True

    def _send(self, sender: str, sequence: int, saved: bytes, digest: str) -> bool:
        """True if the monitor had this sequence before the first try."""
        deadline, wait = time.monotonic() + self._patience, _FIRST_WAIT
        while True:
            try:
                return (
                    self._link.send(sender, sequence, saved, digest=digest) and wait == _FIRST_WAIT
                )
            except link.UnreachableError as error:
                if time.monotonic() + wait > deadline:
                    raise
                log.warning("%s. Trying again in %g s.", str(error).rstrip("."), wait)
            time.sleep(wait)
            wait = min(2 * wait, link.MAX_WAIT)


def _digest(batch_id: int, state: Any) -> str:
    """Metrics are rounded, since a repeated batch may be summed in another order."""
    metrics = [f"{value:.5g}" for value in state.figures().values()]
    described = repr((batch_id, state.count, state.skipped, metrics))
    return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()


def _query_name(batch: Any) -> str:
    context = getattr(batch.sparkSession, "_sc", None)  # a Connect session has none
    if query := context and context.getLocalProperty("sql.streaming.queryId"):
        return f"spark-{query}"
    raise StreamMetricsError(
        "Spark did not give the query's id. Pass the sink a `sender`, and choose a new one "
        "whenever the query starts from a new checkpoint."
    )
