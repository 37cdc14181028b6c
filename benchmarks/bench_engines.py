"""All our figures on Spark and Dask, against the AUC alone by each engine's usual route.

Both sides read the same 30 million generated clicks from 30 Parquet files, on two cores: Spark as
`local[2]` with 6 GB, and Dask as two worker processes. Spark's peer is its own
`BinaryClassificationEvaluator` with default settings. Dask's collects the two columns and calls
scikit-learn. Each side first warms up on two small files. The peers are slow, so they are timed
once, and so are we.

Bytes moved are, for Spark, what its own task metrics give as shuffled or sent to the driver. For
Dask they are the sizes of what reaches the client. Set ROWS in the environment for a shorter run.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import streammetrics as sm
from benchmarks.harness import Row
from streammetrics.integrations import dask, spark
from streammetrics.io.generated import click_feed

ROWS, FILES = int(os.environ.get("ROWS", 30_000_000)), 30
TARGET = 3


def write(folder, files, rows):
    folder.mkdir()
    for seed in range(files):
        click, pctr = click_feed(rows // files, seed)
        pq.write_table(pa.table({"click": click, "pctr": pctr}), folder / f"{seed}.parquet")
    return str(folder)


def ours(engine, frame):
    state = engine.evaluate(frame, sm.BinaryMetrics(), label="click", score="pctr")
    return state.report().to_dict()["roc_auc"]


def timed(work, small, large, moved):
    """The AUC, the seconds, and the bytes that `moved` grew by."""
    work(small)
    before, start = moved(), time.perf_counter()
    auc = work(large)
    return auc, time.perf_counter() - start, moved() - before


def compared(path, peer, we, they, tolerance):
    assert abs(we[0] - they[0]) < tolerance, (we, they)
    ratio = they[1] / we[1]
    measured = (
        f"**{ratio:.1f}x** {peer} ({we[1]:.1f} s to {they[1]:.1f} s; "
        f"{we[2] / 1e6:.2g} MB moved to {they[2] / 1e6:,.0f} MB)"
    )
    return Row(f"{path}, {ROWS:,} Parquet rows", measured, f"{TARGET}x", ratio >= TARGET)


def on_spark(small, large):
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
        "spark.sql.warehouse.dir": str(Path(small).with_name("warehouse")),
    }
    evaluator = BinaryClassificationEvaluator(labelCol="click", rawPredictionCol="pctr")
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        context, read = session.sparkContext._jsc.sc(), session.read.parquet

        def moved():
            context.listenerBus().waitUntilEmpty()
            store = context.statusStore()
            defaults = (getattr(store, f"stageList$default${n}")() for n in range(2, 6))
            found = store.stageList(None, *defaults)
            stages = map(found.apply, range(found.size()))
            return sum(stage.shuffleWriteBytes() + stage.resultSize() for stage in stages)

        we = timed(lambda path: ours(spark, read(path)), small, large, moved)
        they = timed(lambda path: evaluator.evaluate(read(path)), small, large, moved)
    # By default the evaluator keeps only 1,000 points of its curve.
    return compared("Spark", "BinaryClassificationEvaluator", we, they, 1e-4)


def on_dask(small, large):
    from unittest.mock import patch

    from dask.dataframe import read_parquet
    from distributed import Client, LocalCluster
    from sklearn.metrics import roc_auc_score

    sizes, total = [], dask.Plan.total

    def weighed_total(plan, saved):
        sizes.extend(map(len, saved))
        return total(plan, saved)

    def theirs(path):
        columns = read_parquet(path, columns=["click", "pctr"]).compute()
        sizes.append(columns.memory_usage(index=False).sum())
        return roc_auc_score(columns["click"], columns["pctr"])

    local = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **local) as cluster,
        Client(cluster),
        patch.object(dask.Plan, "total", weighed_total),
    ):
        we = timed(lambda path: ours(dask, read_parquet(path)), small, large, lambda: sum(sizes))
        they = timed(theirs, small, large, lambda: sum(sizes))
    return compared("Dask", "collecting for scikit-learn", we, they, 1e-5)


def run():
    with tempfile.TemporaryDirectory() as scratch:
        small = write(Path(scratch, "small"), 2, 1_200_000)
        large = write(Path(scratch, "large"), FILES, ROWS)
        yield on_dask(small, large)
        yield on_spark(small, large)
