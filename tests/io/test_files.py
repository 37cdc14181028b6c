"""Every way of saving one small table must give that table's events."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streammetrics as sm
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.files import batches, blocks, json_document, storage
from streammetrics.io.files.finding import expand
from streammetrics.io.files.opening import open_table
from streammetrics.io.files.table import FileError
from streammetrics.io.job import Job
from streammetrics.io.spec import ReadOptions

EVENTS = [(0, 0.125), (1, 0.75), (0, 0.5), (1, 0.375), (1, 1.0), (0, 0.0)] * 5
FRAME = pd.DataFrame(EVENTS, columns=["label", "score"])


def table(header="label,score", row="{y},{p}", end="\n", labels=(0, 1)):
    rows = [
        row.format(y=labels[y], p=p, comma=str(p).replace(".", ","), i=i)
        for i, (y, p) in enumerate(EVENTS)
    ]
    return (end.join([header, *rows] if header else rows) + end).encode()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def zipped(*members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for i, member in enumerate(members):
            archive.writestr(f"{i}.csv", member)
    return file.getvalue()


def saved_by(write):
    write(file := io.BytesIO())
    return file.getvalue()


def write_arrow_stream(file):
    rows = pa.table(FRAME)
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=11)


def json_lines(record):
    return "".join(json.dumps(record(i, *event)) + "\n" for i, event in enumerate(EVENTS)).encode()


SHEET = [("label", "score"), *EVENTS]
RECORDS = FRAME.to_dict("records")
SAVED = {
    **{
        f"JSON {orient}": FRAME.to_json(orient=orient).encode()
        for orient in ("records", "columns", "index", "split", "table")
    },
    "JSON indented": json.dumps(RECORDS, indent=2).encode(),
    "JSON wrapped": json.dumps({"score": 0.9, "rows": RECORDS}, indent=1).encode(),
    "JSON lists": json.dumps(FRAME.to_dict("list") | {"classes": [0, 1], "run": "a"}).encode(),
    "Feather": saved_by(FRAME.to_feather),
    "Arrow stream": saved_by(write_arrow_stream),
    "npz": saved_by(partial(np.savez_compressed, **FRAME, seed=1, other=np.array([None]))),
    "npz columns": saved_by(partial(np.savez, label=FRAME[["label"]], score=FRAME[["score"]])),
    "tabs": table("label\tscore", "{y}\t{p}"),
    "pipes": table("label | score", "{y} | {p}"),
    "savetxt": table("# label score", "{y:.18e} {p:.18e}"),
    "decimal commas": table("label;score", "{y};{comma}"),
    "quoted decimal commas": table('"label","score"', '"{y}","{comma}"'),
    "percentages": table(row="{y},{p:.1%}"),
    "BOM and CRLF": b"\xef\xbb\xbf" + table(end="\r\n"),
    "CR": table(end="\r"),
    "no last newline": table().strip(),
    "blank rows": table(end="\n\n,\n"),
    "rows of spaces": table(end="\n  \n"),
    "titles": b"Results, May\nThreshold,0.5\n\n" + table(),
    "sep line": b"sep=;\n" + table("label;score", "{y};{p}"),
    "index column": table(",label,score", "{i},{y},{p}"),
    "case and spacing": table(" Y True , SCORE", " {y}, {p} "),
    "trailing separators": table(row="{y},{p},,"),
    "short rows": table("label,score,note"),
    "short quoted rows": table("label,score,note", '"{y}",{p}'),
    "words": table(labels=("No", "TRUE")),
    "floats": table(labels=("0.0", "1.0")),
    "signs": table(labels=("-1", "+1")),
    "newlines in cells": table("note,label,score", '"a,\n""b""\n\n1,1\n",{y},{p}'),
    "stray quotes": table("note,label,score", '5" disk,{y},{p}'),
    "R's row numbers": table('"label" "score"', '"{i}" {y} {p}'),
    "quoted lines in TSV": table("note\tlabel\tscore", '"a\nb"\t{y}\t{p}'),
    "gzip": gzip.compress(table()[:99]) + gzip.compress(table()[99:]),
    "bzip2": bz2.compress(table()),
    "xz": lzma.compress(table()),
    "zstd": pa.compress(table(), "zstd", asbytes=True),
    "lz4": pa.compress(table(), "lz4", asbytes=True),
    "zip": zipped(table()),
    "JSON Lines": json_lines(lambda i, y, p: {"x": [i, "a"], "score": p, "label": bool(y)}),
    "mixed JSON": json_lines(lambda i, y, p: {"label": [y, str(y), y > 0][i % 3], "score": p}),
    "Parquet": FRAME.to_parquet(),
    "narrow Parquet": FRAME.astype({"label": bool, "score": "float32"}).to_parquet(),
    "text Parquet": FRAME.astype(str).astype({"label": "category"}).to_parquet(),
    "gzipped Parquet": gzip.compress(FRAME.to_parquet()),
    "xlsx": workbook(notes=[["About"]], data=[["Results"], [], *SHEET[:9], [], *SHEET[9:]]),
}


@pytest.fixture(params=["whole", "in small chunks"])
def read(request, tmp_path, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(blocks, "BLOCK_SIZE", 97)
        monkeypatch.setattr(batches, "ROWS_PER_CHUNK", 7)

    def read(data, job=None, **options):
        (path := tmp_path / "data").write_bytes(data)
        return evaluate_files(job or Job(), [str(path)], ReadOptions(**options)).state

    return read


def assert_holds_the_events(state):
    y, p = np.array(EVENTS).T
    assert (state.count, state.skipped) == (len(EVENTS), 0)
    assert state.roc_auc() == pytest.approx(8 / 9)
    assert state.brier_score() == pytest.approx(np.mean((y - p) ** 2))


@pytest.mark.parametrize("way", SAVED)
def test_saved_any_way(read, way):
    assert_holds_the_events(read(SAVED[way]))


@pytest.mark.parametrize(
    "data",
    [
        table(""),
        table("", "{y};{comma}", labels=("no", "yes")),
        b"Results\n" + table(""),
        b"Results\n" + table("won,chance"),
        workbook(data=EVENTS),
    ],
    ids=range(5),
)
def test_columns_by_position(read, data):
    assert_holds_the_events(read(data, Job(label="1", score="2")))


def test_numbered_column_names_are_not_taken_for_an_event(read):
    job = Job(label="1", score="2")
    with pytest.raises(FileError, match="`header` or no_header"):
        read(table("0,1"), job)
    assert read(table("0,1"), job, header=False).count == len(EVENTS) + 1
    assert_holds_the_events(read(table("0,1"), Job(label="0", score="1"), header=True))


def test_a_first_row_of_words_is_not_lost(read):
    job = Job(label="1", prediction="2")
    assert read(b"cat,dog\ndog,dog\ndog,cat\n", job).count == 3
    rare = b"owl,dog\ndog,dog\n"
    with pytest.raises(FileError, match="`header` or no_header"):
        read(rare, job)
    assert [read(rare, job, header=header).count for header in (True, False)] == [1, 2]


def test_nested_fields(read):
    data = json_lines(lambda i, y, p: {"event": {"y": y, "model": {"p": p}}})
    as_parquet = pd.read_json(io.BytesIO(data), lines=True).to_parquet()
    for saved in (data, as_parquet):
        assert_holds_the_events(read(saved, Job(label="event.y", score="event.model.p")))


@pytest.mark.parametrize(
    ("separator", "last"), [(",", 'said "so'), ("\t", 'said "so'), ("\t", 'it ends"')]
)
def test_a_stray_quote_swallows_no_rows(read, separator, last):
    notes = ['"It starts', "plain", last] * 10
    rows = [("label", "score", "note"), *((*e, n) for e, n in zip(EVENTS, notes, strict=True))]
    data = "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()
    with pytest.raises(FileError, match=r"lines 2 to 4.*no_quotes"):
        read(data)
    assert_holds_the_events(read(data, quotes=False))
    assert read(data, quotes=True).count == 10


def test_a_pipe_that_gives_a_byte_at_a_time():
    class Trickle(io.RawIOBase):
        data = io.BytesIO(SAVED["xz"])

        def readable(self):
            return True

        def readinto(self, buffer):
            return self.data.readinto(buffer[:1])

    with open_table(io.BufferedReader(Trickle()), ReadOptions()) as opened:
        assert opened.names == ["label", "score"]


def test_parquet_columns_of_one_name(read):
    columns = pa.table([[1], [0.1], [0.9]], ["label", "score", "score"])
    pq.write_table(columns, file := io.BytesIO())
    with pytest.raises(FileError, match="Several columns are called 'score'"):
        read(file.getvalue(), Job(score="3"))


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_other_encodings(read, encoding):
    data, job = table("标签,分数").decode().encode(encoding), Job(label="标签", score="分数")
    with pytest.raises(FileError, match="`encoding`"):
        read(data, job)
    assert_holds_the_events(read(data, job, encoding=encoding))


def test_sheets(read):
    data = workbook(train=SHEET[:3], test=SHEET)
    with pytest.raises(FileError, match=r"'train', 'test'.*`sheet`"):
        read(data)
    assert_holds_the_events(read(data, sheet="Test"))


REFUSED = {
    "line 64, 'score' is 7": b"Title\n" + table(end="\n\n") + b"1,7\n",
    "line 152, 'score' is 7": SAVED["newlines in cells"] + b"x,1,7\n",
    "line 32, 'score' is 7": SAVED["JSON Lines"] + b'\n{"label": true, "score": 7}',
    "row 31, 'score' is 7": pd.concat([FRAME, FRAME[:1].assign(score=7.0)]).to_parquet(),
    "row 34, 'score' is 7": workbook(data=[[], [], *SHEET, (1, 7)]),
    "Line 32 has 3 cells": table() + b"1,0,5\n",
    "line 32 opens a quote": table("label,score,note") + b'1,0.5,"oops\n0,0.5,x\n',
    "line 33 opens a quote": table("label,score,note") + b'1,1,5" disk\n1,1,"oops\n0,0,x\n',
    "a pickle": saved_by(FRAME.to_pickle),
    "never unpickled": saved_by(partial(np.savez, label=np.array([1, None]), score=[0.1, 0.2])),
    "'label' has 1, 'score' has 2": saved_by(partial(np.savez, label=[1], score=[0.1, 0.2])),
    "'label' has 2, 'score' has 1": b'{"label": [0, 1], "score": [0.5]}',
    "several lists of records": json.dumps({"train": RECORDS, "test": RECORDS}).encode(),
    "more inside .'run'": json.dumps({"run": {"rows": RECORDS}}).encode(),
    "row 31 cannot be read.*not a JSON object": json.dumps([*RECORDS, 7]).encode(),
    "a second value follows": 2 * json.dumps(RECORDS, indent=1).encode(),
    "More follows its Arrow stream": 2 * SAVED["Arrow stream"],
    "a NumPy array": saved_by(partial(np.save, arr=EVENTS)),
    "a saved state": Job().new_state().to_bytes(),
    "line 33, 'score' is 7": SAVED["short rows"] + b" ,\n1,7,x,,\n",
    "a tar archive": saved_by(partial(FRAME.to_csv, compression="tar")),
    "line 31 cannot be read.*ends before": SAVED["JSON Lines"] + b'{"label": true, "sco',
    "As JSON, line 1 cannot be read": FRAME.to_json(orient="records").encode()[:-9],
    "damaged or cut short .Compressed": gzip.compress(table())[:-12],
    "damaged or cut short .Truncated": SAVED["zstd"][:-5],
    "damaged or cut short .Parquet": SAVED["Parquet"][:-12],
    "damaged or cut short .File is not a zip": SAVED["xlsx"][:-200],
    "holds 2 files": zipped(table(), table()),
    "'score.1' for class 1": FRAME.assign(score=[[0.5, 0.5]] * len(FRAME)).to_parquet(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_place_and_the_cause(read, message):
    with pytest.raises(FileError, match=message):
        read(REFUSED[message])


def test_a_json_document_may_be_one_long_line_up_to_its_own_limit(read, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_LENGTH", 50)
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 97)
    assert_holds_the_events(read(SAVED["JSON records"]))
    monkeypatch.setattr(json_document, "MAX_DOCUMENT_LENGTH", 500)
    with pytest.raises(FileError, match=r"limit of 500 characters\. Save it as JSON Lines"):
        read(SAVED["JSON records"])


def test_an_endless_row_is_refused(read, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_LENGTH", 50)
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 97)
    for tail in (b"9" * 500, b'1,"' + b"0.5\n" * 200):
        with pytest.raises(FileError, match="longer than the limit"):
            read(table() + tail)


def test_data_below_endless_blank_rows_is_not_taken_for_nothing(read, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 97)
    with pytest.raises(FileError, match="blank rows"):
        read(b"\n" * 500 + table())


def test_links_that_loop_give_each_file_once(tmp_path):
    (file := tmp_path / "a.csv").touch()
    for name in "xy":
        (tmp_path / name).symlink_to(tmp_path)
    assert expand([str(tmp_path)]) == [str(file)]


def test_a_skipped_row_needs_no_weight(read):
    data, job = table("label,score,w", "{y},{p},1"), Job(weight="w")
    state = read(data + b",0.5,\n1,NA,\n", job)
    assert (state.total_weight, state.skipped) == (len(EVENTS), 2)
    with pytest.raises(FileError, match="line 33, 'w' is nan"):
        read(data + b",0.5,\n1,0.5,\n", job)


def test_a_point_among_decimal_commas_marks_thousands(read):
    data = b"label;score;w\n1;0,5;1.500\n0;0,25;2,5\n"
    assert read(data, Job(weight="w")).total_weight == 1502.5


def test_a_recursive_glob_gives_each_file_once(tmp_path):
    (tmp_path / "day=1").mkdir()
    (file := tmp_path / "day=1/part[0].csv").touch()
    assert expand([f"{tmp_path}/**"]) == expand([str(file)]) == [str(file)]


def test_a_number_too_long_to_be_a_position(read):
    with pytest.raises(FileError, match="No column is called"):
        read(table(), Job(score="9" * 5000))


def test_an_error_keeps_its_settings_apart_from_the_names_of_files_and_columns(tmp_path):
    (path := tmp_path / "pos_label").write_bytes(table("label,`score` 2"))
    with pytest.raises(FileError) as refusal:
        evaluate_files(Job(), [str(path)])
    assert refusal.value.message.settings == ["score", "score", "prediction", "score", "score"]
    worded = refusal.value.message.worded(str.upper)
    assert worded.startswith(f"{path}: No column is an obvious choice for SCORE.")
    assert "2 '`score` 2'" in worded


def test_an_error_names_its_own_file_while_later_ones_are_read(tmp_path):
    texts = [
        "label,score\n1,0.5\n",
        "label,score\n1,0.5\n0,bad\n",
        "label,score\n0,0.1\n",
        "a,b\n1,2\n",
    ]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    with pytest.raises(sm.StreamMetricsError) as caught:
        sm.evaluate(tmp_path)
    assert str(caught.value).startswith(f"{tmp_path / '1.csv'}: At line 3, 'score' is 'bad'")


def test_progress_keeps_off_the_buffer_that_another_thread_reads(tmp_path, monkeypatch):
    class Unshared(io.BufferedReader):
        def tell(self):
            assert "reading.py" not in sys._getframe(2).f_code.co_filename
            return super().tell()

    FRAME.to_parquet(path := tmp_path / "rows.parquet")
    monkeypatch.setattr(storage, "open_file", lambda name: Unshared(io.FileIO(name)))
    seen = []
    evaluate_files(Job(), [str(path)], on_progress=lambda *progress: seen.append(progress))
    assert seen[-1][0] > 0 and seen[-1][1] == len(FRAME)
