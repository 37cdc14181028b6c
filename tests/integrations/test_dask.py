import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from examples.regression import RegressionMetrics
from streammetrics.integrations import shards
from streammetrics.integrations.dask import evaluate
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.job import Job
from tests import regression
from tests.integrations.shards import COMPLETE, ROWS, TABLE, alone, alone_by_day_and_site, binary
from tests.same import assert_same

EVENTS = TABLE.to_pandas()


@pytest.fixture(scope="module")
def client():
    local = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **local) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def frame(partitions=5):
    return dd.from_pandas(EVENTS, npartitions=partitions)


@pytest.mark.parametrize("partitions", [1, 7, 70])
def test_any_partitioning_gives_one_process_its_answer(client, partitions):
    state = evaluate(frame(partitions), binary(), label="click", score="pctr", scheduler=client)
    assert_same(state, alone())
    assert (state.count, state.skipped) == (len(COMPLETE), ROWS - len(COMPLETE))
    expected = roc_auc_score(COMPLETE["click"], COMPLETE["pctr"])
    assert state.roc_auc() == pytest.approx(expected, abs=1e-5)


def test_empty_and_one_class_partitions(client):
    parts = [EVENTS[:0], EVENTS[EVENTS.click == 1], EVENTS[:0], EVENTS[EVENTS.click != 1]]
    uneven = dd.concat([dd.from_pandas(part, npartitions=1) for part in parts])
    assert uneven.npartitions == 4
    assert_same(evaluate(uneven, binary(), scheduler=client), alone())
    assert evaluate(uneven[uneven.cost > 2], binary(), scheduler=client).count == 0


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_slices_and_windows(scheduler):
    state = evaluate(frame(), binary(), by="site", window="1d", scheduler=scheduler)
    assert_same(state, alone_by_day_and_site())


def test_a_nested_template_and_times_in_the_index():
    timed = EVENTS.dropna(subset="ts").set_index("ts")
    template = sm.Windowed(sm.Sliced(binary(), by="site"), "1d")
    state = evaluate(dd.from_pandas(timed, npartitions=3), template)
    assert_same(state, alone_by_day_and_site(TABLE.filter(TABLE["ts"].is_valid())))
    assert template.count == 0


def test_weights():
    state = evaluate(frame(), binary(), weight="cost")
    assert_same(state, alone(sample_weight=TABLE["cost"]), exact=False)


def test_without_a_template_it_is_what_report_gives(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "events.parquet", row_group_size=9000)
    state = evaluate(dd.read_parquet(path, split_row_groups=True), by="site", threshold=0.2)
    assert_same(state, evaluate_files(Job(by="site", threshold=0.2), [str(path)]).state)


def test_long_partitions_are_cut_and_short_batches_joined(monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_ROWS", 15_000)
    assert [len(c) for c in shards.chunks(TABLE.to_batches(4000))] == [12_000] * 3 + [4000]
    assert_same(evaluate(frame(1), binary()), alone())


def test_arrays_with_unlike_or_unknown_chunks(client):
    y, p = da.from_array(EVENTS.click.values, 9000), da.from_array(EVENTS.pctr.values, 7000)
    assert_same(evaluate({"y_true": y, "y_score": p}, binary(), scheduler=client), alone())
    y = y.rechunk(7000)
    kept = evaluate({"y_true": y[p > 0.1], "y_score": p[p > 0.1]}, binary())
    assert_same(kept, alone(TABLE.filter(EVENTS.pctr.values > 0.1)))
    with pytest.raises(sm.StreamMetricsError, match="do not pair up"):
        evaluate({"y_true": y[p > 0.1], "y_score": p[p > 0.2]})
    with pytest.raises(sm.StreamMetricsError, match="differ in length: 40,000 and 10"):
        evaluate({"y_true": y, "y_score": p[:10]})


_random = np.random.default_rng(1)
_ROWS_OF_SCORES = _random.dirichlet(np.ones(3), 600)
_CLASSES, _BITS = _random.integers(0, 3, 600), _random.integers(0, 2, (600, 3))
_SCORED = {"y_true": _BITS[:, 0], "y_score": _ROWS_OF_SCORES[:, 0]}
_TWO_SCORES = {
    "y_true": _BITS[:, 0],
    "score_a": _ROWS_OF_SCORES[:, 0],
    "score_b": _ROWS_OF_SCORES[:, 1],
}


@pytest.mark.parametrize(
    ("kind", "settings", "arrays", "options"),
    [
        ("MulticlassMetrics", [[0, 1, 2]], {"y_true": _CLASSES, "y_score": _ROWS_OF_SCORES}, {}),
        ("MultilabelMetrics", [[0, 1, 2]], {"y_true": _BITS, "y_score": _ROWS_OF_SCORES}, {}),
        ("ConfusionMatrix", [], {"y_true": _CLASSES, "y_pred": _BITS[:, 0]}, {}),
        ("ScoreHistogram", [], _SCORED, {}),
        ("GroupedAUC", [], _SCORED | {"group": _CLASSES}, {"group": "group"}),
        ("Comparison", [], _TWO_SCORES, {"score": "score_a", "versus": "score_b"}),
    ],
)
def test_every_kind_of_accumulator(kind, settings, arrays, options):
    expected = getattr(sm, kind)(*settings, missing="skip")
    expected.update_many(**arrays)
    chunked = {name: da.from_array(array, (250, 2)[: array.ndim]) for name, array in arrays.items()}
    state = evaluate(chunked, getattr(sm, kind)(*settings), **options)
    assert_same(state, expected, exact=False)


@pytest.mark.parametrize("own", [f"examples.{regression.NAME}", RegressionMetrics])
def test_an_accumulator_of_your_own(client, own):
    rows = dd.from_pandas(regression.TABLE.to_pandas(), npartitions=shards.FAN_IN + 1)
    state = evaluate(rows, accumulator=own, by="site", scheduler=client)
    regression.assert_errors(state.figures(), regression.TABLE)
    regression.assert_errors(state["north"].figures(), regression.at_site("north"))


def test_nan_among_text_labels_is_skipped():
    labels = da.from_array(np.array(["spam", "ham", np.nan], object), 3)
    state = evaluate({"y_true": labels, "y_score": da.ones(3)}, binary(pos_label="spam"))
    assert (state.count, state.skipped) == (2, 1)


def test_a_bad_value_names_its_column(client):
    bad = dd.from_pandas(pd.DataFrame({"click": [0, 1], "pctr": [0.5, 1.2]}), npartitions=2)
    with pytest.raises(sm.InputError, match=r"A value of 'pctr' is 1\.2"):
        evaluate(bad, scheduler=client)


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (sm.Rolling(binary(), 10), {}, "Rolling states do not merge"),
        (binary(), {"window": "1h", "lateness": "1m"}, "order of events"),
        (binary(), {"threshold": 0.1}, "`threshold` would be ignored"),
        (sm.BinaryMetrics, {}, "must be an accumulator"),
        (None, {"label": "bought"}, "No column is called 'bought'"),
    ],
)
def test_refusals_come_before_any_task(template, options, message):
    never = frame().map_partitions(lambda part: 1 / 0, meta=EVENTS)
    with pytest.raises(sm.StreamMetricsError, match=message):
        evaluate(never, template, **options)


def test_a_pandas_frame_is_sent_to_update_many():
    with pytest.raises(sm.StreamMetricsError, match=r"streammetrics\.evaluate"):
        evaluate(EVENTS)


# Last, since a new worker is slow to start.
def test_a_killed_worker_changes_nothing(client, tmp_path):
    marker, doomed = tmp_path / "killed", EVENTS.index[ROWS // 2]

    def dying_once(part):
        if doomed in part.index and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)  # its finished states go with it
        return part

    state = evaluate(frame(20).map_partitions(dying_once, meta=EVENTS), binary(), scheduler=client)
    assert_same(state, alone())
    assert int(marker.read_text()) != os.getpid()
