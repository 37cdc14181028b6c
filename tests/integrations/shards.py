"""One generated table, and what one process makes of it, for every engine to match."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import streammetrics as sm
from streammetrics.io.generated import click_feed

ROWS = 40_000  # more distinct scores than bins, so that merges must coarsen
START = np.datetime64("2025-01-30", "us")


def _table():
    random = np.random.default_rng(7)
    click, pctr = click_feed(ROWS, rate=0.1)
    moments = START + random.integers(0, 4 * 86_400, ROWS) * np.timedelta64(1, "s")
    columns = {
        "click": pa.array(click, mask=random.random(ROWS) < 0.01),
        "pctr": pa.array(pctr, mask=random.random(ROWS) < 0.01),
        "site": pa.array(random.choice(["a", "b", "c"], ROWS), mask=random.random(ROWS) < 0.05),
        "ts": pa.array(moments, pa.timestamp("us", "UTC"), mask=random.random(ROWS) < 0.01),
        "cost": random.random(ROWS),
    }
    return pa.table(columns)


TABLE = _table()
COMPLETE = TABLE.filter(pc.field("click").is_valid() & pc.field("pctr").is_valid())


def binary(**settings):
    return sm.BinaryMetrics(threshold=0.2, **settings)


def alone(table=TABLE, **arguments):
    state = binary(missing="skip")
    state.update_many(table["click"], table["pctr"], **arguments)
    return state


def alone_by_day_and_site(table=TABLE):
    state = sm.Windowed(sm.Sliced(binary(missing="skip"), by="site"), "1d")
    state.update_many(table["click"], table["pctr"], key=table["site"], time=table["ts"])
    return state
