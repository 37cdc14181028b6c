"""`sm.evaluate` on data frames, queries and paths."""

import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from sklearn import metrics

import streammetrics as sm
from streammetrics.io.files import batches, frames
from tests.same import assert_same

ROWS = 2000
rng = np.random.default_rng(0)
SCORES = rng.random(ROWS).round(3)
FRAME = pd.DataFrame(
    {
        "Site *": rng.choice(["a", "b"], ROWS),
        "click": (rng.random(ROWS) < SCORES).astype(int),
        "pctr": SCORES,
        "shown": pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(ROWS), "min"),
    }
)
KINDS = {
    "pandas": lambda table: table.to_pandas(),
    "pandas with Arrow types": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "table": lambda table: table,
    "stream": lambda table: table.to_reader(700),
    "data set": pyarrow.dataset.dataset,
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "lists": pa.Table.to_pydict,
    "series": lambda table: pl.from_arrow(table).to_dict(),
    "arrays": lambda table: dict(zip(table.column_names, table.columns, strict=True)),
}


@pytest.fixture(params=KINDS)
def convert(request, monkeypatch):
    for module in (batches, frames):
        monkeypatch.setattr(module, "ROWS_PER_CHUNK", 512)
    return lambda columns: KINDS[request.param](pa.table(columns))


def test_slices_and_windows_match_scikit_learn(convert):
    state = sm.evaluate(convert(FRAME), by="Site *", time="shown", window="1d")
    rows = FRAME[(FRAME["Site *"] == "b") & (FRAME.shown >= "2025-01-02")]
    assert state.count == ROWS
    assert state.last("1d")["b"].roc_auc() == pytest.approx(
        metrics.roc_auc_score(rows.click, rows.pctr)
    )
    assert state.overall().log_loss() == pytest.approx(metrics.log_loss(FRAME.click, FRAME.pctr))


def test_nested_and_missing_values(convert):
    outputs = [{"p": [0.8, 0.2]}, {"p": [0.1, 0.9]}, None, {"p": [0.5, 0.5]}]
    state = sm.evaluate(convert({"y": ["no", "yes", "no", None], "out": outputs}), score="out.p.1")
    assert (state.count, state.skipped) == (2, 2)
    assert state.brier_score() == pytest.approx((0.2**2 + 0.1**2) / 2)


def test_a_bad_value_is_named_with_its_row(convert):
    labels = FRAME.click.where(FRAME.index != 1500, 7)
    with pytest.raises(sm.StreamMetricsError, match="At row 1,501, 'click' is 7"):
        sm.evaluate(convert(FRAME.assign(click=labels)))


def test_no_rows_is_an_error(convert):
    with pytest.raises(sm.StreamMetricsError, match="There are no rows"):
        sm.evaluate(convert(FRAME[:0]))


def test_other_columns_are_never_computed():
    expected = sm.evaluate(FRAME)
    failing = pl.col("Site *").cast(pl.Int64).alias("unread")
    assert_same(sm.evaluate(pl.from_pandas(FRAME).lazy().with_columns(failing)), expected)
    relation = duckdb.connect().from_df(FRAME).project('*, "Site *"::int as unread')
    assert_same(sm.evaluate(relation), expected)
    objects = [object(), 1] * (ROWS // 2)
    assert_same(sm.evaluate(FRAME.assign(unread=objects)), expected)
    unread = pl.Series("unread", objects, pl.Object)
    assert_same(sm.evaluate(pl.from_pandas(FRAME).with_columns(unread)), expected)


def test_a_query_that_fails_part_way_gives_no_state():
    text = pl.DataFrame({"label": [0, 1] * 200_000, "score": ["0.5"] * 399_999 + ["x"]})
    with pytest.raises(pl.exceptions.InvalidOperationError):
        sm.evaluate(text.lazy().with_columns(pl.col("score").cast(pl.Float64)))
    query = (
        "select range % 2 as label, if(range < 2e6, 0.5, error('late')) score from range(2100000)"
    )
    with pytest.raises(Exception, match="late"):
        sm.evaluate(duckdb.connect().sql(query))


def test_pandas_index_categories_and_numbered_columns():
    expected = sm.evaluate(FRAME, by="Site *", time="shown", window="1d")
    frame = FRAME.astype({"Site *": "category", "click": "boolean"}).set_index(["shown", "Site *"])
    assert_same(sm.evaluate(frame, by="Site *", time="shown", window="1d"), expected)
    numbered = FRAME.set_axis(range(4), axis=1)
    assert_same(sm.evaluate(numbered, label="1", score="2"), sm.evaluate(FRAME))


def test_pandas_intervals_and_periods_are_slices_by_their_names():
    frame = FRAME.assign(band=pd.cut(SCORES, [0.2, 0.5, 1]), day=FRAME.shown.dt.to_period("D"))
    assert sm.evaluate(frame, by="day")["2025-01-01"].count == 1440
    bands = sm.evaluate(frame, by="band")
    assert bands["(0.5, 1.0]"].count == (SCORES > 0.5).sum()
    assert bands[None].count == (SCORES <= 0.2).sum()


def test_masked_values_are_missing():
    state = sm.evaluate({"label": FRAME.click, "score": np.ma.masked_less(SCORES, 0.1)})
    assert state.skipped == (SCORES < 0.1).sum()


def test_a_template_keeps_its_settings_and_its_keys_and_stays_empty():
    template = sm.BinaryMetrics(threshold=0.2)
    state = sm.evaluate(FRAME.assign(arm=FRAME.index % 2), template, by="arm")
    odd = FRAME[1::2]
    assert state[1].f1() == pytest.approx(metrics.f1_score(odd.click, odd.pctr >= 0.2))
    assert template.count == 0
    recent = sm.evaluate(FRAME, sm.Rolling(sm.BinaryMetrics(), 100))
    assert recent.current().roc_auc() == pytest.approx(
        metrics.roc_auc_score(FRAME.click[-100:], FRAME.pctr[-100:])
    )


def test_a_matrix_of_class_scores():
    scores, labels = rng.dirichlet([1, 1, 1], 300), rng.integers(3, size=300)
    state = sm.evaluate({"label": labels, "score": scores}, sm.MulticlassMetrics([0, 1, 2]))
    assert state.log_loss() == pytest.approx(metrics.log_loss(labels, scores))


def test_paths_globs_and_file_options(tmp_path):
    FRAME[:500].to_csv(tmp_path / "a.csv", sep="~", index=False)
    FRAME[500:].to_parquet(tmp_path / "b.parquet")
    for data in (tmp_path, str(tmp_path / "*"), [tmp_path / "a.csv", f"{tmp_path}/b.parquet"]):
        assert_same(sm.evaluate(data, separator="~"), sm.evaluate(FRAME))


def test_doubtful_columns_are_treated_as_in_a_file(tmp_path, caplog):
    inverted = FRAME.assign(pctr=1 - SCORES)
    inverted.to_parquet(tmp_path / "events")
    for data in (inverted, tmp_path / "events"):
        with pytest.raises(sm.StreamMetricsError, match="pos_label"):
            sm.evaluate(data)
        caplog.clear()
        assert sm.evaluate(data, score="pctr").roc_auc() < 0.4
        assert "AUC" in caplog.text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros(3), {}, "The data is a ndarray. Give a data frame"),
        (FRAME.pctr, {}, "The data is a Series"),
        ([], {}, "The data is a list"),
        (FRAME, {"score": "pct"}, "pctr"),
        (FRAME, {"label": FRAME.click}, "Options name columns"),
        (FRAME, {"weight": FRAME.pctr}, "Options name columns"),
        (FRAME, {"by": 0}, '`by` takes a name as text, not int. Write "0"'),
        (FRAME, {"lable": "click"}, "There is no option 'lable'"),
        (FRAME, {"sheet": "a"}, "`sheet` is only for files"),
        ({"label": [0, 1], "score": [0.5]}, {}, "'label' has 2, 'score' has 1"),
        ({"label": [0, "yes"], "score": [0.5, 0.5]}, {}, "'label' must be a column of values"),
        (FRAME[["click", "pctr", "pctr"]], {"score": "2"}, "Several columns are called 'pctr'"),
        ("absent/*.csv", {}, "No file matches"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        sm.evaluate(data, **options)


@pytest.mark.parametrize(
    "option", [{"separator": 5}, {"header": 0}, {"weight": ["w"]}, {"unlabelled": "no"}, {"id": 1}]
)
def test_a_setting_of_the_wrong_type_is_named(tmp_path, option):
    FRAME.to_csv(path := tmp_path / "rows.csv")
    with pytest.raises(sm.StreamMetricsError, match=f"`{next(iter(option))}` takes (text|True)"):
        sm.evaluate(path, **option)


def test_no_data_frame_library_is_imported_for_it():
    heavy = "{'pandas', 'polars', 'duckdb', 'pyarrow.fs'}"
    code = f"import sys, streammetrics as sm; sm.evaluate; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_polars_integers_that_arrow_lacks():
    frame = pl.DataFrame({"label": [0, 1, 1], "score": [0.2, 0.1, 0.9], "total": [1, 2, 3]})
    wide = frame.cast({"label": pl.Int128, "total": pl.Int128})
    assert [sm.evaluate(each).roc_auc() for each in (wide, wide.lazy())] == [0.5, 0.5]


def test_numbers_in_categories_read_as_they_do_in_text():
    frame = pd.DataFrame({"label": [0, 1, 1], "score": ["20%", "10%", "90%"]})
    state = sm.evaluate(frame.astype({"score": "category"}), score_type="percent")
    assert state.log_loss() == pytest.approx(-np.log([0.8, 0.1, 0.9]).mean())
