"""Scores inside lists, vectors, tensors and JSON strings, wherever a job reads them."""

import json
import re

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

from streammetrics.integrations import dask
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.events import EventParser
from streammetrics.io.files.table import FileError
from streammetrics.io.job import Job

LABELS = [0, 0, 0, 1, 1, 1, 0, 1]
SCORES = [0.0, 0.125, 0.625, 0.375, 0.75, 1.0, 0.25, 0.875]
LOSS = pytest.approx(log_loss(LABELS, SCORES))


def spark_struct(p):
    if p in (0, 1):
        return {"type": 0, "size": 2, "indices": [int(p)], "values": [1.0]}
    return {"type": 1, "size": None, "indices": None, "values": [1 - p, p]}


ONE = {
    "list": lambda p: [p],
    "matrix": lambda p: [[p]],
    "NumPy": lambda p: str(np.array([p])),
    "NumPy repr": lambda p: repr(np.array([p], np.float32)),
    "NumPy scalar": lambda p: repr(np.float64(p)),
    "torch": lambda p: f"tensor({p:.4f}, device='cuda:0', grad_fn=<SigmoidBackward0>)",
    "TensorFlow": lambda p: f"tf.Tensor([{p}], shape=(1,), dtype=float32)",
}
SEVERAL = {
    "list": lambda p: [1 - p, p],
    "batch of one": lambda p: [[1 - p, p]],
    "NumPy": lambda p: str(np.array([1 - p, p])),
    "list of NumPy scalars": lambda p: str([*np.array([1 - p, p])]),
    "tuple": lambda p: str((1 - p, p)),
    "torch": lambda p: f"tensor([{1 - p:.4f}, {p:.4f}], dtype=torch.float64)",
    "Spark text": lambda p: f"(2,[{p:.0f}],[1.0])" if p in (0, 1) else f"[{1 - p},{p}]",
    "PySpark repr": lambda p: f"SparseVector(2, {{0: {1 - p}, 1: {p}}})",
    "Spark struct": spark_struct,
    "Spark dense struct": lambda p: {"type": 1, "values": [1 - p, p]},
}
PATHS = {
    "0.data.0": lambda p: [{"name": "out", "shape": [1], "data": [p]}],
    "predictions.0.score": lambda p: json.dumps({"predictions": [{"score": p}]}),
    "body.1": lambda p: {"body": f"{1 - p},{p}"},
    "0.score": lambda p: str([{"label": "yes", "score": p}]),
}


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def count(request, tmp_path):
    def count(cells, labels=LABELS, **options):
        frame, path = pd.DataFrame({"label": labels, "probability": cells}), tmp_path / "file"
        if request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        elif request.param == "parquet":
            pq.write_table(pa.table(frame.to_dict("list")), path)
        else:
            frame.to_csv(path, index=False)
        return evaluate_files(Job(**options), [str(path)]).state

    return count


def suggestion(refusal):
    return re.findall(r"'(probability\.[^']*)'", str(refusal.value))[0]


@pytest.mark.parametrize("kind", ONE)
def test_one_value_is_read_as_it_is(count, kind):
    assert count([*map(ONE[kind], SCORES)], [*map(ONE[kind], LABELS)]).log_loss() == LOSS


@pytest.mark.parametrize("kind", SEVERAL)
def test_the_index_that_the_error_names_is_right(count, kind):
    cells = [*map(SEVERAL[kind], SCORES)]
    with pytest.raises(FileError, match="a list of 2 values") as refusal:
        count(cells)
    assert count(cells, score=suggestion(refusal)).log_loss() == LOSS


@pytest.mark.parametrize("classes", [2, 3])
def test_logits_are_named_together(count, classes):
    logits = np.random.default_rng(0).normal(size=(12, classes)).round(3)
    labels = np.arange(12) % classes
    with pytest.raises(FileError) as refusal:
        count(logits.tolist(), labels)
    state = count(logits.tolist(), labels, score=suggestion(refusal), score_type="logit")
    softmax = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert state.log_loss() == pytest.approx(log_loss(labels, softmax))


@pytest.mark.parametrize("path", PATHS)
def test_a_dotted_name_reaches_any_depth(count, path):
    assert count([*map(PATHS[path], SCORES)], score=f"probability.{path}").log_loss() == LOSS


def test_absent_values_are_skipped_but_a_name_that_leads_nowhere_is_refused(count):
    cells = [None, [], *([1 - p, p] for p in SCORES)]
    state = count(cells, [0, 1, *LABELS], score="probability.1")
    assert (state.skipped, state.log_loss()) == (2, LOSS)
    with pytest.raises(FileError, match=r"No row has a value at 'probability\.2'"):
        count(cells, [0, 1, *LABELS], score="probability.1", by="probability.2")


@pytest.mark.parametrize("cell", ["[0.1 ... 0.2]", "[0.1, 0.9", "(2,[5],[1.0])", '{"a": '])
def test_a_cell_that_is_cut_short_is_refused(count, cell):
    with pytest.raises(FileError, match=r"(line|row) [23].*not a whole list"):
        count(["[0.5, 0.5]", cell], [0, 1], score="probability.1")


def test_an_accountants_negative_number_is_not_a_tuple(count):
    with pytest.raises(FileError, match="not a number"):
        count(["(0.5)", "0.5"], [0, 1], score="probability", score_type="logit")


def test_polars_text_in_lists(tmp_path):
    frame = pl.DataFrame({"label": LABELS, "score": [[str(p)] for p in SCORES]})
    frame.write_ipc(path := tmp_path / "file")
    assert evaluate_files(Job(), [str(path)]).state.log_loss() == LOSS


def test_classes_lose_their_wrappers_but_words_keep_their_brackets(count):
    labels = ["tensor(3)", "['cat']", "[UNK]", "[0,10]"]
    state = count(["3", "cat", "UNK", "[0,10]"], labels, prediction="probability")
    assert state.accuracy() == 0.75


def test_a_bad_cell_spares_the_other_events():
    events = [b'{"p": [0.25]}', b'{"p": [0.5, 0.5]}', b'{"p": 0.75, "id": 7}', b"{"]
    parsed = EventParser(["p", "id"]).parse(events)
    assert parsed.batch.to_pydict() == {"p": ["0.25", "0.75"], "id": [None, "7"]}
    assert [bad.raw for bad in parsed.malformed()] == events[1::2]
    assert "'p.1'" in parsed.malformed()[0].reason


def test_dask():
    frame = pd.DataFrame({"label": LABELS, "probability": [*map(SEVERAL["NumPy"], SCORES)]})
    arrays = {"label": da.array(LABELS), "probability": da.array([[1 - p, p] for p in SCORES])}
    for data in (dd.from_pandas(frame, 2), arrays):
        with pytest.raises(ValueError, match="a list of 2") as refusal:
            dask.evaluate(data, scheduler="sync")
        assert dask.evaluate(data, score=suggestion(refusal), scheduler="sync").log_loss() == LOSS


def test_a_batch_from_anywhere():
    job = Job(score="p.1")
    state = job.new_state()
    job.update(state, pa.table({"label": LABELS, "p": [*map(spark_struct, SCORES)]}))
    assert state.log_loss() == LOSS
