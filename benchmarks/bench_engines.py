"""All our figures on Spark and Dask, against the AUC alone by each engine's usual route.

Both sides read the same 30 million generated clicks from 30 Parquet files, on two cores: Spark as
`local[2]` with 6 GB, and Dask as two worker processes. Spark's peer is its own
`BinaryClassificationEvaluator`, with Kryo for its shuffle. Dask's collects the two columns and
calls scikit-learn. Each side warms up on two such files, where the AUCs must agree too, and is
then timed once. Spark's evaluator is stopped after a minute, and its time then says "over".

Bytes moved are, for Spark, what its task metrics give as shuffled or sent to the driver. For Dask
they are what its workers count as sent, to each other or to the client. ROWS and PATIENCE (seconds)
in the environment change the size and the limit.
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import streammetrics as sm
from benchmarks.harness import Row
from streammetrics.integrations import dask, spark
from streammetrics.io.generated import click_feed

ROWS, FILES = int(os.environ.get("ROWS", 30_000_000)), 30
SMALL_ROWS = 2 * ROWS // FILES  # in files of the same length, so as to compile the same kernels
TARGET, PATIENCE = 3, float(os.environ.get("PATIENCE", 60))


def write(folder, files, rows):
    folder.mkdir()
    for seed in range(files):
        click, pctr = click_feed(rows // files, seed)
        pq.write_table(pa.table({"click": click, "pctr": pctr}), folder / f"{seed}.parquet")
    return str(folder)


def ours(engine, frame):
    state = engine.evaluate(frame, sm.BinaryMetrics(), label="click", score="pctr")
    return state.report().to_dict()["roc_auc"]


class Timed:
    """A warm-up and a run. `moved` gives the bytes so far. An AUC of None is a run cut short."""

    def __init__(self, work, small, large, moved):
        at_first = moved()
        self.small_auc = work(small)
        before, start = moved(), time.perf_counter()
        self.auc = work(large)
        self.seconds, self.moved = time.perf_counter() - start, moved() - before
        if self.auc is None:
            self.moved = (before - at_first) * ROWS / SMALL_ROWS


def compared(path, peer, we, they, tolerance):
    assert abs(we.small_auc - they.small_auc) < tolerance
    assert they.auc is None or abs(we.auc - they.auc) < tolerance
    ratio, over = they.seconds / we.seconds, "over " * (they.auc is None)
    scaled = ", scaled up from its warm-up" * (they.auc is None)
    measured = (
        f"**{over}{ratio:.1f}x** {peer} ({we.seconds:.1f} s to {over}{they.seconds:.1f} s; "
        f"{we.moved / 1e6:.2f} MB moved to {they.moved / 1e6:,.0f} MB{scaled})"
    )
    return Row(f"{path}, {ROWS:,} Parquet rows", measured, f"{TARGET}x", ratio >= TARGET)


def on_spark(small, large):
    from py4j.protocol import Py4JJavaError
    from pyspark.ml.evaluation import BinaryClassificationEvaluator
    from pyspark.sql import SparkSession

    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost", PYSPARK_PYTHON=sys.executable
    )
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "6g",
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.sql.warehouse.dir": str(Path(small).with_name("warehouse")),
    }
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        evaluator = BinaryClassificationEvaluator(labelCol="click", rawPredictionCol="pctr")
        context, read = session.sparkContext._jsc.sc(), session.read.parquet

        def moved():
            context.listenerBus().waitUntilEmpty()
            store = context.statusStore()
            defaults = (getattr(store, f"stageList$default${n}")() for n in range(2, 6))
            found = store.stageList(None, *defaults)
            stages = map(found.apply, range(found.size()))
            return sum(stage.shuffleWriteBytes() + stage.resultSize() for stage in stages)

        def theirs(path):
            limit = threading.Timer(PATIENCE, session.sparkContext.cancelAllJobs)
            if path == large:
                limit.start()
            try:
                return evaluator.evaluate(read(path))
            except Py4JJavaError as error:
                if "cancel" not in str(error):
                    raise
            finally:
                limit.cancel()

        we = Timed(lambda path: ours(spark, read(path)), small, large, moved)
        they = Timed(theirs, small, large, moved)
    # By default the evaluator keeps only 1,000 points of its curve.
    return compared("Spark", "BinaryClassificationEvaluator", we, they, 1e-4)


def on_dask(small, large):
    from dask.dataframe import read_parquet
    from distributed import Client, LocalCluster
    from sklearn.metrics import roc_auc_score

    def theirs(path):
        columns = read_parquet(path, columns=["click", "pctr"]).compute()
        return roc_auc_score(columns["click"], columns["pctr"])

    def moved():
        sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(sent.values())

    local = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **local) as cluster,
        Client(cluster) as client,
    ):
        we = Timed(lambda path: ours(dask, read_parquet(path)), small, large, moved)
        they = Timed(theirs, small, large, moved)
    return compared("Dask", "collecting for scikit-learn", we, they, 1e-5)


def run():
    with tempfile.TemporaryDirectory() as scratch:
        small = write(Path(scratch, "small"), 2, SMALL_ROWS)
        large = write(Path(scratch, "large"), FILES, ROWS)
        yield on_dask(small, large)
        yield on_spark(small, large)
