"""The commands and `sm.evaluate` on an S3 server."""

import gzip
import io
import json
import random
import traceback
from pathlib import Path
from urllib.parse import quote

import deltalake
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.io.files import ranged
from streammetrics.io.files.storage import locate
from tests.s3 import s3_server

rng = np.random.default_rng(0)
SCORES = rng.random(400).round(3)
FRAME = pd.DataFrame(
    {"id": range(400), "label": (rng.random(400) < SCORES).astype(int), "score": SCORES}
)
CSV = FRAME.to_csv(index=False).encode()
LONG_CSV = CSV + CSV.partition(b"\n")[2] * 49  # it takes several requests


def auc(rows):
    return pytest.approx(roc_auc_score(rows.label, rows.score))


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(server):
    server.reset()
    return server


def test_folders_and_globs_over_paged_listings(s3):
    for day in range(4):
        s3.put(f"t/day={day}%3A0/part 0.parquet", FRAME[day::4].to_parquet())
    for ignored in ("_SUCCESS", "_temporary/0/part-0.parquet", "day=0%3A0/.part 0.parquet"):
        s3.put(f"t/{ignored}", b"junk")
    s3.put("t/day=1%3A0", b"")  # a folder's marker
    s3.put("t2/other.parquet", b"junk")
    state = sm.evaluate(s3.url("t/"), by="day")
    assert (state.count, state["3:0"].roc_auc()) == (400, auc(FRAME[3::4]))
    listings = [target for _, target, _ in s3.requests if "delimiter" in target]
    assert any("continuation-token" in target for target in listings)
    for glob, count in {"t/**/*.parquet": 400, "t/day=[12]*": 200, "?/day=3*/**": 100}.items():
        assert sm.evaluate([s3.url(glob), s3.url(glob)]).count == count
    s3.put("t/late.csv", CSV)
    assert sm.evaluate(s3.url("t")).count == 800


def test_formats(s3):
    feather, npz = io.BytesIO(), io.BytesIO()
    FRAME.to_feather(feather)
    np.savez(npz, **FRAME)
    lines = FRAME.to_json(orient="records", lines=True).encode()
    for at, data in enumerate([gzip.compress(CSV), lines, feather.getvalue(), npz.getvalue(), b""]):
        s3.put(f"t/{at}.gz", data)
    state = sm.evaluate(s3.url("t"))
    assert (state.count, state.roc_auc()) == (1600, auc(FRAME))


def test_only_the_needed_columns_of_parquet_are_fetched(s3):
    wide = FRAME.assign(blob=[rng.bytes(10_000) for _ in SCORES])
    s3.put("wide", data := wide.to_parquet(row_group_size=200))
    assert sm.evaluate(s3.url("wide")).roc_auc() == auc(FRAME)
    assert sum(size for *_, size in s3.requests) < len(data) / 10


def test_a_delta_table(s3, tmp_path):
    deltalake.write_deltalake(tmp_path, FRAME.assign(half=FRAME.id % 2), partition_by="half")
    deltalake.DeltaTable(tmp_path).delete("id < 100")
    s3.upload(tmp_path, "café")
    state = sm.evaluate(s3.url("café", s3.new_key("delta")), by="half")
    assert (state.count, state["1"].roc_auc()) == (300, auc(FRAME[101::2]))
    with pytest.raises(sm.StreamMetricsError, match="the table's folder, s3://lake/café,"):
        sm.evaluate(s3.url("café/half=1/*.parquet"))


def test_a_key_that_may_not_list_still_finds_a_delta_table(s3, tmp_path, caplog):
    deltalake.write_deltalake(tmp_path, FRAME)
    s3.upload(tmp_path, "table")
    s3.put("plain/a.csv", CSV)
    reader = s3.new_key("no-lists", ["s3:GetObject", "s3:HeadObject"])
    with pytest.raises(sm.StreamMetricsError, match="inside a Delta table"):
        sm.evaluate(s3.url(f"table/{next(tmp_path.glob('*.parquet')).name}", reader))
    assert sm.evaluate(s3.url("plain/a.csv", reader)).count == 400
    assert "s3://lake/plain may not be listed" in caplog.text


def test_a_key_that_is_confined_to_a_partition_counts_no_deleted_rows(s3, run, tmp_path):
    table = tmp_path / "t"
    deltalake.write_deltalake(table, FRAME.assign(half=FRAME.id % 2), partition_by="half")
    deltalake.DeltaTable(table).delete("id < 100")
    s3.upload(table, "t")
    s3.denies = lambda target: "t/half=1" not in target
    for path in ("t/half=1", "t/half=1/*.parquet"):
        result = run("report", s3.url(path))
        assert result.code == 1
        assert "s3://lake/t may not be listed" in result.err and "--plain-files" in result.err
    assert sm.evaluate(s3.url("t/half=1"), plain_files=True).count == 200 + 150


def test_a_spark_stream_is_read_by_its_log(s3):
    s3.put("t/part-0.csv", CSV)
    s3.put("t/part-failed.csv", CSV)
    s3.put("t/_spark_metadata/0", b'v1\n{"path": "s3a://lake/t/part-0.csv"}')
    assert sm.evaluate(s3.url("t")).count == 400


def test_every_input_and_output_with_a_key_in_its_url(s3, run, monkeypatch):
    key = s3.new_key("in-url")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-one-to-use")
    s3.put("scores", FRAME.drop(columns="label").assign(b=SCORES**2).to_parquet())
    s3.put("labels/0.csv", FRAME[::-1].drop(columns="score").to_csv(index=False).encode())

    def url(path):
        return s3.url(path, key)

    join = [url("scores"), "--labels", url("labels"), "--on-timeout", "unknown"]
    outputs = ["--save", url("sum.gz"), "-o", url("r.json"), "--reference", url("states/a")]
    results = [
        run("report", *join, "--save", url("states/a")),
        run("compare", *join, "--score", "score,b"),
        run("merge", url("states/*"), url("states/a"), *outputs),
    ]
    assert [result.code for result in results] == [0, 0, 0], results
    assert sm.from_bytes(s3.get("sum.gz")).roc_auc() == auc(FRAME)
    source = json.loads(s3.get("r.json"))["source"]
    assert source["state"] == source["reference"] == "s3://lake/states/a"
    results += [
        run("merge", url("states/*"), "--save", url("states/a")),
        run("report", url("scores"), "-o", "s3a" + url("scores")[2:]),
        run("report", url("scores"), "--save", url("states")),
        run("report", url("scores"), "--save", url("x").replace("lake", "absent")),
        run("report", url("scores"), "--reference", url("absent"), "--unlabelled"),
        run("report", url("absent/*")),
        run("report", url("scores") + "&regoin=x"),
    ]
    causes = ["count twice", "would replace", "is a folder", "bucket does not", "No such file"]
    for result, cause in zip(results[3:], [*causes, "No file matches", "regoin"], strict=True):
        assert (result.code, cause in result.err) == (1, True), result.err
    shown = repr([results, s3.get("r.json"), s3.get("sum.gz")])
    assert not any(secret in shown for secret in (*key, quote(key[1], safe="")))


def test_the_server_and_the_key_may_come_from_the_environment(s3, figures):
    s3.put("a.csv", CSV)
    assert figures("report", "s3://lake/a.csv?region=us-east-1")["count"] == 400


def test_denied_keys(s3, run):
    s3.put("t/a.csv", CSV)
    reader = s3.new_key("reader", ["s3:GetObject", "s3:HeadObject"])
    assert sm.evaluate(s3.url("t/a.csv", reader)).count == 400
    wrong, lister = (reader[0], "wrong/secret"), s3.new_key("lister", "s3:List*")
    for path, key in [("t/a.csv", wrong), ("t/*", reader), ("t", lister)]:
        with pytest.raises(sm.StreamMetricsError, match="Access is denied") as caught:
            sm.evaluate(s3.url(path, key))
        assert key[1] not in "".join(traceback.format_exception(caught.value))
    result = run("report", s3.url("t"), "--save", s3.url("state", reader), "-o", "r.json")
    assert "Cannot write s3://lake/state: Access is denied" in result.err
    assert not list(Path().iterdir())


def test_a_dropped_connection_is_tried_again(s3):
    s3.put("a.csv", LONG_CSV)
    answers = iter([False, True])
    s3.drops = lambda method, target: (
        (method, target) == ("GET", "/lake/a.csv") and next(answers, False)
    )
    state = sm.evaluate(s3.url("a.csv"))
    assert (state.count, state.roc_auc(), list(answers)) == (20_000, auc(FRAME), [])


@pytest.mark.parametrize("dropped", ["/t/3.csv", "continuation-token"])
def test_a_connection_that_keeps_dropping_gives_no_result(s3, run, dropped):
    for at in range(4):
        s3.put(f"t/{at}.csv", CSV)
    s3.drops = lambda method, target: method == "GET" and dropped in target
    result = run("report", s3.url("t"))
    assert (result.code, result.out) == (1, "")
    assert "NETWORK_CONNECTION" in result.err


def test_an_object_that_is_replaced_in_mid_read_gives_no_result(s3):
    s3.put("a.csv", LONG_CSV)

    def replace(method, target):
        if (method, target) == ("GET", "/lake/a.csv"):
            s3.put("a.csv", LONG_CSV.replace(b"0.1", b"0.2"))

    s3.drops = replace
    with pytest.raises(sm.StreamMetricsError, match="replaced while it was being read"):
        sm.evaluate(s3.url("a.csv"))


@pytest.mark.parametrize(
    "login", ["id:hunter2@", "id:12/hunter2@", "id:hun?t=er2@", "id:a@hunter2@", ":hunter2@"]
)
def test_what_is_shown_of_a_url(login):
    assert locate(f"s3://{login}lake/a@b/c?.csv?sig=hunter2") == "s3://lake/a@b/c?.csv"


@pytest.mark.parametrize("url", ["s3://id:hunter2", "s3:///a", "ftp://id:hunter2@127.0.0.1/a"])
def test_a_malformed_url_is_not_repeated(url):
    with pytest.raises(sm.StreamMetricsError, match="A URL") as caught:
        locate(url)
    assert "hunter2" not in str(caught.value)


def test_secrets_are_cut_from_a_message_of_the_client(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    store = locate("s3://my-id:a/b@lake?sig=signed").store
    text = store.without_secrets("my-id a/b a%2Fb signed from-the-environment lake")
    assert text == "*** *** *** *** *** lake"


def test_a_file_url_is_a_path(tmp_path):
    (tmp_path / "a b.csv").write_bytes(CSV)
    assert sm.evaluate((tmp_path / "a b.csv").as_uri()).count == 400


def test_a_ranged_file_reads_as_one_in_memory_does(monkeypatch):
    monkeypatch.setattr(ranged, "MIN_FETCH", 8)
    data, draw = rng.bytes(1000), random.Random(0)
    ours = ranged.RangedFile(lambda start, size: data[start : start + size], len(data))
    theirs = io.BytesIO(data)
    for _ in range(3000):
        name, value = draw.choice(
            [("seek", draw.randrange(1100)), *[("read", draw.randrange(-1, 60))] * 3]
        )
        assert getattr(ours, name)(value) == getattr(theirs, name)(value)
    with pytest.raises(OSError, match="sent less"):
        ranged.RangedFile(lambda start, size: data[:10], len(data)).read()
