"""Every test here shares one Spark session, which is slow to start."""

import json
import re
import runpy
import shlex
import signal
import sys
from datetime import date, timedelta
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pyspark import TaskContext
from pyspark.errors import StreamingQueryException
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from pyspark.sql import functions as f
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from examples.regression import RegressionMetrics
from streammetrics.cli import app
from streammetrics.integrations.spark import MonitorSink, evaluate, evaluate_by, merge, whole
from tests import regression
from tests.integrations.shards import COMPLETE, ROWS, TABLE, alone, alone_by_day_and_site, binary
from tests.programs import find_program
from tests.same import assert_same
from tests.serving import ROOT, serving

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")

MANUAL = (ROOT / "docs/scaling.md").read_text("utf-8").partition("\n## Dask")[0]
*BATCH_CODE, STREAM_CODE = re.findall(r"^```py\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    find_program("java")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.chdir(ROOT)  # where Spark finds the daemon
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.python.daemon.module": "tests.integrations.spark_daemon",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
            "spark.sql.session.timeZone": "Asia/Tokyo",  # windows must stay in UTC
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
        # A failed task has a second attempt, as on a cluster.
        with SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate() as spark:
            yield spark


def load(spark, table):
    """Through a file, since Spark 3.5 takes no Arrow table."""
    path = Path(spark.conf.get("spark.sql.warehouse.dir").removeprefix("file:"), uuid4().hex)
    pq.write_table(table, path, coerce_timestamps="us")
    return spark.read.parquet(str(path))


@pytest.fixture(scope="module")
def events(spark):
    return load(spark, TABLE).repartition(2).localCheckpoint()


def test_any_partitioning_gives_one_process_its_answer(events, monkeypatch):
    monkeypatch.setattr(whole, "BRANCHES", 2)  # so that branches have several states to merge
    state = evaluate(events.repartition(5), binary(), label="click", score="pctr")
    assert_same(state, alone())
    assert (state.count, state.skipped) == (len(COMPLETE), ROWS - len(COMPLETE))
    expected = roc_auc_score(COMPLETE["click"], COMPLETE["pctr"])
    assert state.roc_auc() == pytest.approx(expected, abs=1e-5)


def test_empty_and_one_class_partitions(events):
    assert_same(evaluate(events.repartition(4, "click"), binary()), alone())
    assert evaluate(events.coalesce(1).where("cost > 2"), binary()).count == 0


def test_awkward_names_and_the_fields_of_structs(events):
    nested = events.withColumn("pctr", f.struct(f.struct(f.col("pctr").alias("x.y")).alias("v2")))
    renamed = nested.coalesce(1).toDF("a.b", "p`q", "same", "same", "Cost (EUR)")
    state = evaluate(renamed, binary(), label="a.b", score="p`q.v2.x.y", weight="cost eur")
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
    first = evaluate(scored, score="probability.0", pos_label=0)
    assert (first.skipped, first.log_loss()) == (1, pytest.approx(-np.log(0.9) / 2))


def test_the_manual_rolls_daily_states_up_without_the_events(spark, events, tmp_path, monkeypatch):
    frame = events.withColumnsRenamed({"site": "campaign", "ts": "shown"})
    names = {"spark": spark, "frame": frame, "folder": str(tmp_path)}
    exec("".join(BATCH_CODE), names)
    assert_same(names["state"], alone())
    sliced = sm.Windowed(sm.Sliced(binary(missing="skip"), by="campaign"), "1d")
    sliced.update_many(*TABLE.columns[:2], TABLE["cost"], key=TABLE["site"], time=TABLE["ts"])
    assert_same(names["sliced"], sliced, exact=False)

    days = pc.add(TABLE["ts"], pa.scalar(timedelta(hours=9))).cast("date32")  # in Tokyo
    february = TABLE.filter(pc.greater_equal(days, date(2025, 2, 1)))
    assert_same(names["week"], alone(february))
    assert_same(names["same_week"], alone(february))
    rows = {row.campaign: row for row in names["by_campaign"].collect()}
    assert rows.keys() == {"a", "b", "c", None}
    row, expected = rows[None], alone(february.filter(february["site"].is_null()))
    assert_same(sm.from_bytes(row.state_bytes), expected)
    assert (row["count"], row.skipped) == (expected.count, expected.skipped)
    assert row.roc_auc == expected.roc_auc()

    monkeypatch.chdir(tmp_path)
    command = shlex.split(re.search(r"^streammetrics (merge .*)", MANUAL, re.MULTILINE)[1])
    report = json.loads(CliRunner().invoke(app, [*command, "--format", "json"]).stdout)
    assert (report["count"], report["roc_auc"]) == (names["week"].count, names["week"].roc_auc())


def test_instants_as_keys_large_arrow_types_and_undefined_figures(spark, tmp_path):
    spark = spark.newSession()
    spark.conf.set("spark.sql.execution.arrow.useLargeVarTypes", "true")
    spark.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    frame = load(spark, COMPLETE.drop_null()).coalesce(1)
    frame = frame.withColumn("window", f.window("ts", "1 day"))
    found = evaluate_by(frame, by=["window.start", "click"], figures=["roc_auc", "f1"])
    found.write.parquet(str(tmp_path / "found"))
    found = pq.read_table(tmp_path / "found")
    assert found.column_names[2:] == ["count", "skipped", "roc_auc", "f1", "state_bytes"]
    assert found["roc_auc"].null_count == len(found) == 4 * 2
    midnights = pc.floor_temporal(TABLE["ts"].drop_null(), unit="day")
    assert set(found["window.start"].to_pylist()) == set(midnights.unique().to_pylist())
    assert evaluate(frame).count == pc.sum(found["count"]).as_py() == len(COMPLETE.drop_null())


def test_refusals_come_before_any_task(spark, events):
    for call, message in [
        (lambda: evaluate(spark.readStream.format("rate").load()), "MonitorSink"),
        (lambda: evaluate(TABLE), "needs a Spark data frame"),
        (lambda: merge(events), "no column 'state_bytes'"),
        (lambda: evaluate_by(events.withColumn("F1", f.lit(1)), by="F1"), "Rename that key"),
        (lambda: evaluate_by(events.withColumn("s", f.struct("ts")), by="s"), "several values"),
        (lambda: evaluate_by(events, by="site", figures=["auc"]), "'auc' is not a metric"),
    ]:
        with pytest.raises(sm.StreamMetricsError, match=message):
            call()


def test_an_older_spark_is_named(events, monkeypatch):
    monkeypatch.setattr(SparkSession, "version", property(lambda _: "3.4.1-amzn-2"))
    with pytest.raises(sm.StreamMetricsError, match=r"Spark 3\.5 or later.* 3\.4\.1"):
        evaluate(events)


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
        sink = MonitorSink(monitor.url, binary(), by="site", window="1d", patience=0.3)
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


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    flags = ["--threshold", "0.05", "--by", "campaign", "--time", "shown", "--lateness", "45m"]
    with serving(tmp_path_factory.mktemp("monitor"), *flags) as server:
        yield server


def test_the_example_joins_delayed_clicks_and_the_manual_streams(spark, monitor, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/spark/delayed_clicks.py"))
    spark = spark.newSession()
    spark.conf.set("spark.sql.shuffle.partitions", "1")  # each has its own state stores
    expected = sm.BinaryMetrics(threshold=0.05, missing="skip")
    expected.update_many(*example["write_feeds"](tmp_path))
    example["run"](spark, monitor.url, tmp_path)
    assert_same(held(monitor).total(), expected)

    feed = spark.readStream.schema("campaign string, pctr double, shown timestamp")
    events = feed.parquet(str(tmp_path / "impressions")).withColumn("click", f.lit(0))
    names = {"sm": sm, "events": events, "url": monitor.url, "checkpoint": str(tmp_path / "other")}
    exec(STREAM_CODE, names)
    names["query"].processAllAvailable()
    names["query"].stop()
    assert held(monitor).count == 2 * expected.count


def test_a_sender_that_is_used_twice_fails_the_query(spark, monitor):
    batch = spark.sql("SELECT 1 click, 0.5D pctr, 'a' campaign, now() shown")
    template = sm.BinaryMetrics(threshold=0.05)
    options = {"by": "campaign", "time": "shown", "sender": "twice"}
    first, second = (MonitorSink(monitor.url, template, **options) for _ in range(2))
    first(batch, 0)
    counted = held(monitor).count
    with pytest.raises(sm.StreamMetricsError, match="Give a new `sender`"):
        second(batch.withColumn("pctr", f.lit(0.25)), 0)
    second(batch, 0)  # as after a restart
    first(batch, 1)
    with pytest.raises(sm.StreamMetricsError, match="Give a new `sender`"):
        MonitorSink(monitor.url, template, **options)(batch, 0)
    assert held(monitor).count == counted + 1
    with pytest.raises(sm.StreamMetricsError, match="already has a batch 1 from 'twice'"):
        second(batch, 1)


def test_a_sinks_dotted_name_must_lead_somewhere(spark, monitor, caplog):
    batch = spark.sql("""SELECT 1 click, '{"p": 0.5}' out, 'a' campaign, now() shown""")
    template = sm.BinaryMetrics(threshold=0.05)
    options = {"by": "campaign", "time": "shown", "sender": "dotted"}
    misspelt = MonitorSink(monitor.url, template, score="out.q", **options)
    misspelt(batch.limit(0), 0)
    with pytest.raises(sm.StreamMetricsError, match=r"No row has a value at 'out\.q'"):
        misspelt(batch, 1)
    sink = MonitorSink(monitor.url, template, score="out.p", **options)
    sink(batch, 1)
    counted = held(monitor).count
    restarted = MonitorSink(monitor.url, template, score="out.p", **options)
    restarted(batch.withColumn("out", f.lit("{}")), 2)
    assert "No row has a value at 'out.p'" in caplog.text
    restarted(batch, 3)
    assert held(monitor).count == counted + 1


# Last, since a failure costs Spark a Python worker, which is slow to start again.
def test_an_accumulator_of_your_own(spark, tmp_path):
    name, table = f"examples.{regression.NAME}", regression.TABLE
    rows = load(spark, table).repartition(2)
    regression.assert_errors(evaluate(rows, accumulator=name).figures(), table)
    by_site = evaluate_by(rows, RegressionMetrics(), by="site").localCheckpoint()
    found = {row.site: row for row in by_site.collect()}
    assert len(found) == 3
    for site, row in found.items():
        regression.assert_errors(row, regression.at_site(site))
    regression.assert_errors(merge(by_site, [RegressionMetrics]).figures(), table)
    with serving(tmp_path, "--accumulator", name, "--by", "site", "--window", "1d") as monitor:
        sink = MonitorSink(monitor.url, accumulator=name, by="site", window="1d", sender="own")
        sink(rows, 0)
        north = monitor.get("/api/report", slice="north")
        regression.assert_errors(north, regression.at_site("north"))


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


def test_misread_columns_are_refused(spark):
    rows = [(i % 2, 0.1 + 0.8 * (i % 2), '{"site": "uk"}' if i > 90 else "{}") for i in range(100)]
    frame = spark.createDataFrame(rows, "label int, score double, meta string")
    with pytest.raises(sm.StreamMetricsError, match=r"No row has a value at 'meta\.sight'"):
        evaluate(frame, by="meta.sight")
    assert evaluate(frame, by="meta.site")["uk"].count == 9
    with pytest.raises(sm.StreamMetricsError, match="backwards"):
        evaluate_by(frame.withColumn("score", 1 - frame.score), by="meta")
