"""Join impressions to their delayed clicks in Spark Structured Streaming, and monitor the model.

    streammetrics serve --threshold 0.05 --by campaign --time shown --lateness 45m
    python examples/spark/delayed_clicks.py http://127.0.0.1:8000 some-new-folder

An impression that was not clicked leaves the join only once the watermark has passed its timeout,
long after its clicked neighbours. So the monitor's lateness must exceed TIMEOUT plus DISORDER, or
it would judge windows that hold only clicks.

The feeds here are folders of generated Parquet files. Kafka topics would take their place.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from pyspark.sql import functions as f

import streammetrics as sm
from streammetrics.integrations.spark import MonitorSink
from streammetrics.io.generated import click_feed

TIMEOUT, DISORDER = "30 minutes", "5 minutes"
EVENTS = 20_000


def labelled(spark, folder):
    """Each impression once, with whether it was clicked in time."""
    impressions = (
        spark.readStream.schema("id long, campaign string, pctr double, shown timestamp")
        .parquet(str(folder / "impressions"))
        .withWatermark("shown", DISORDER)
    )
    clicks = (
        spark.readStream.schema("clicked_id long, clicked_at timestamp")
        .parquet(str(folder / "clicks"))
        .withWatermark("clicked_at", DISORDER)
        .dropDuplicatesWithinWatermark(["clicked_id"])  # or a double click would count twice
    )
    in_time = f"id = clicked_id AND clicked_at BETWEEN shown AND shown + INTERVAL {TIMEOUT}"
    joined = impressions.join(clicks, f.expr(in_time), "leftOuter")
    return joined.withColumn("click", f.col("clicked_id").isNotNull())


def write_feeds(folder):
    """Ten minutes of traffic. A last pair of events, an hour on, moves the watermark past them."""
    click, pctr = click_feed(EVENTS, rate=0.05)
    random, second = np.random.default_rng(0), np.timedelta64(1_000_000, "us")
    shown = np.datetime64("now") - 7200 * second + random.integers(0, 600, EVENTS) * second
    shown[-1], click[-1] = shown.max() + 3600 * second, 1
    clicked = np.flatnonzero(click)
    clicked = np.concatenate((clicked, clicked[:10]))  # some people click twice
    clicked_at = shown[clicked] + random.integers(1, 240, len(clicked)) * second
    campaign = random.choice(["spring", "summer"], EVENTS)
    instant = pa.timestamp("us", "UTC")
    feeds = {
        "impressions": {"id": np.arange(EVENTS), "campaign": campaign, "pctr": pctr}
        | {"shown": pa.array(shown, instant)},
        "clicks": {"clicked_id": clicked, "clicked_at": pa.array(clicked_at, instant)},
    }
    for name, columns in feeds.items():
        (folder / name).mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / name / "0.parquet")
    return click, pctr


def run(spark, url, folder):
    sink = MonitorSink(
        url,
        sm.BinaryMetrics(threshold=0.05),
        label="click",
        score="pctr",
        time="shown",
        by="campaign",
    )
    writer = labelled(spark, folder).writeStream.foreachBatch(sink)
    writer = writer.option("checkpointLocation", str(folder / "checkpoint"))
    writer.trigger(availableNow=True).start().awaitTermination()  # with no trigger, it never ends


if __name__ == "__main__":
    url, folder = sys.argv[1], Path(sys.argv[2])
    write_feeds(folder)
    session = SparkSession.builder.config("spark.sql.shuffle.partitions", "2").getOrCreate()
    run(session, url, folder)
    print(f"{EVENTS:,} impressions are on the dashboard at {url}")
