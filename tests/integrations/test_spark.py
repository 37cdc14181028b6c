"""Every test here shares one Spark session, which is slow to start."""

import runpy
import signal
import sys
from datetime import date

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyspark import TaskContext
from pyspark.errors import StreamingQueryException
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from pyspark.sql import functions as f
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.integrations.spark import MonitorSink, evaluate, evaluate_by, merge, merge_by
from tests.integrations.shards import COMPLETE, ROWS, TABLE, alone, alone_by_day_and_site, binary
from tests.programs import find_program
from tests.same import assert_same
from tests.serving import ROOT, serving

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    find_program("java")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.session.timeZone": "Asia/Tokyo",  # windows must stay in UTC
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
        # A failed task has a second attempt, as on a cluster.
        with SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate() as spark:
            yield spark


@pytest.fixture(scope="module")
def events(spark):
    return spark.createDataFrame(TABLE).repartition(2).localCheckpoint()


@pytest.mark.parametrize("partitions", [1, 5])
def test_any_partitioning_gives_one_process_its_answer(events, partitions):
    state = evaluate(events.repartition(partitions), binary(), label="click", score="pctr")
    assert_same(state, alone())
    assert (state.count, state.skipped) == (len(COMPLETE), ROWS - len(COMPLETE))
    expected = roc_auc_score(COMPLETE["click"], COMPLETE["pctr"])
    assert state.roc_auc() == pytest.approx(expected, abs=1e-5)


def test_empty_and_one_class_partitions(events):
    assert_same(evaluate(events.repartition(4, "click"), binary()), alone())
    assert evaluate(events.where("cost > 2"), binary()).count == 0


def test_slices_and_windows(events):
    assert_same(evaluate(events, binary(), by="site", window="1d"), alone_by_day_and_site())


def test_weights_and_awkward_names(events):
    renamed = events.toDF("a.b", "p`q", "same", "same", "Cost (EUR)")
    state = evaluate(renamed, binary(), label="a.b", score="p`q", weight="cost eur")
    assert_same(state, alone(sample_weight=TABLE["cost"]), exact=False)


def test_the_vectors_of_spark_ml(spark):
    rows = [(0.0, Vectors.dense(0.9, 0.1)), (1.0, Vectors.sparse(2, {1: 1.0})), (1.0, None)]
    scored = spark.createDataFrame(rows, ["label", "probability"]).coalesce(1)
    state = evaluate(scored)
    assert (state.count, state.skipped, state.roc_auc()) == (2, 1, 1.0)
    classes = evaluate(scored, sm.MulticlassMetrics([0, 1]))
    assert (classes.count, classes.log_loss()) == (2, pytest.approx(-np.log(0.9) / 2))
    with pytest.raises(sm.StreamMetricsError, match="positive label is not 1"):
        evaluate(scored, pos_label=0)


def test_daily_states_roll_up_without_the_events(spark, events, tmp_path):
    dated = events.withColumn(
        "day", f.date_from_unix_date((f.unix_seconds("ts") / 86400).cast("int"))
    )
    evaluate_by(dated, binary(), by=["day", "site"]).write.parquet(path := str(tmp_path / "daily"))
    daily = spark.read.parquet(path)
    rows = {(row.day, row.site): row for row in daily.collect()}
    assert len(rows) == 5 * 4  # null is a key too
    days = TABLE["ts"].cast("date32")
    row = rows[date(2025, 2, 1), None]
    expected = alone(TABLE.filter(pc.and_(pc.equal(days, row.day), TABLE["site"].is_null())))
    assert_same(sm.from_bytes(row.state_bytes), expected)
    assert (row["count"], row.skipped) == (expected.count, expected.skipped)
    assert row.roc_auc == expected.roc_auc()

    months = merge_by(daily.withColumn("month", f.trunc("day", "MM")), "month", figures=["f1"])
    assert months.columns == ["month", "count", "skipped", "f1", "state_bytes"]
    [january] = months.where("month = '2025-01-01'").collect()
    assert_same(
        sm.from_bytes(january.state_bytes), alone(TABLE.filter(pc.equal(pc.month(days), 1)))
    )
    assert_same(merge(daily), alone())


def test_an_undefined_figure_is_null(events):
    by_label = evaluate_by(events, by="click", figures=["roc_auc", "accuracy"]).collect()
    assert [row.roc_auc for row in by_label] == [None] * 3
    assert {row.click for row in by_label if row.accuracy is not None} == {0, 1}


def test_refusals_come_before_any_task(spark, events):
    for call, message in [
        (lambda: evaluate(spark.readStream.format("rate").load()), "MonitorSink"),
        (lambda: evaluate(TABLE), "needs a Spark data frame"),
        (lambda: merge(events), "no column 'state_bytes'"),
        (lambda: evaluate_by(events.withColumn("F1", f.lit(1)), by="F1"), "Rename that key"),
        (lambda: evaluate_by(events.withColumn("s", f.struct("ts")), by="s"), "several values"),
        (lambda: evaluate_by(events, by="site", figures=["auc"]), "'auc' is not a figure"),
    ]:
        with pytest.raises(sm.StreamMetricsError, match=message):
            call()


def held(monitor, **query):
    return sm.from_bytes(monitor.client.get("/api/state", params=query).content)


def test_a_stream_counts_once_through_restarts_of_the_query_and_the_monitor(
    spark, events, tmp_path
):
    flags = ["--threshold", "0.2", "--by", "site", "--time", "ts", "--window", "1d"]
    (feed := tmp_path / "feed").mkdir()
    pq.write_table(TABLE[:25_000], feed / "0.parquet")

    def stream(write, checkpoint="checkpoint"):
        writer = spark.readStream.schema(events.schema).parquet(str(feed)).writeStream
        writer = writer.option("checkpointLocation", str(tmp_path / checkpoint))
        writer.foreachBatch(write).trigger(availableNow=True).start().awaitTermination()

    def crashing(batch, batch_id):
        sink(batch, batch_id)
        raise SystemError("the driver fell over before Spark could commit")

    with serving(tmp_path, *flags) as monitor:
        sink = MonitorSink(monitor.url, binary(), by="site", window="1d", patience="1s")
        with pytest.raises(StreamingQueryException, match="fell over"):
            stream(crashing)
        assert_same(held(monitor).total(), alone_by_day_and_site(TABLE[:25_000]).total().total())
        monitor.stop(signal.SIGKILL)
    pq.write_table(TABLE[25_000:], feed / "1.parquet")
    with pytest.raises(StreamingQueryException, match="cannot be reached"):
        stream(sink)
    with serving(tmp_path, *flags, "--port", monitor.port) as monitor:
        stream(sink)
        expected = alone_by_day_and_site()
        assert_same(held(monitor).total(), expected.total().total())
        day = {"start": "2025-02-01", "end": "2025-02-02"}
        assert held(monitor, **day)["b"].count == expected.between(**day)["b"].count > 0
        stream(sink, "another checkpoint")  # its batch numbers start again, and are no repeats
        assert held(monitor).count == 2 * expected.count


def test_the_example_joins_delayed_clicks(spark, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/spark/delayed_clicks.py"))
    spark = spark.newSession()
    spark.conf.set("spark.sql.shuffle.partitions", "1")  # each has its own state stores
    expected = sm.BinaryMetrics(threshold=0.05, missing="skip")
    expected.update_many(*example["write_feeds"](tmp_path))
    flags = ["--threshold", "0.05", "--by", "campaign", "--time", "shown", "--lateness", "45m"]
    with serving(tmp_path, *flags) as monitor:
        example["run"](spark, monitor.url, tmp_path)
        assert_same(held(monitor).total(), expected)


# Last, since a failure costs Spark a Python worker, which is slow to start again.
def test_a_task_that_fails_after_counting_counts_once(events, tmp_path):
    marker = tmp_path / "failed"

    class FailsOnce(sm.BinaryMetrics):  # also shows that a class of one's own works
        def update_many(self, **columns):
            super().update_many(**columns)
            if TaskContext.get().partitionId() == 1 and not TaskContext.get().attemptNumber():
                marker.touch()
                raise OSError("a disk went away")

    state = evaluate(events, FailsOnce(threshold=0.2))
    assert (state.count, state.roc_auc()) == (len(COMPLETE), alone().roc_auc())
    assert marker.exists()


def test_a_bad_value_names_its_column(events):
    with pytest.raises(sm.StreamMetricsError, match=r"^A value of 'pctr' is 1\.5"):
        evaluate(events.coalesce(1).withColumn("pctr", f.lit(1.5)))
