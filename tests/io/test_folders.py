"""A folder or a glob must give each live row once."""

import json
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.files.finding import expand
from streammetrics.io.files.table import FileError
from streammetrics.io.job import Job

LIVE = pa.table({"label": [0, 1, 0, 1], "score": [0.1, 0.9, 0.2, 0.8], "site": [*"aab", None]})
STALE = LIVE.set_column(0, "label", [[1, 0, 1, 0]])


def count(pattern, **options):
    return evaluate_files(Job(**options), expand([str(pattern)])).state


def write(path, table=LIVE):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def commit(folder, version, *actions):
    (folder / "_delta_log").mkdir(exist_ok=True)
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def actions_of(folder):
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    return {name: body for line in lines for name, body in json.loads(line).items()}


def require(*features):
    names = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **names}}


def test_only_the_live_rows_of_a_delta_table_count(tmp_path):
    for rows in (STALE, LIVE):
        write_deltalake(folder := tmp_path / "t", rows, mode="overwrite", partition_by="site")
    for pattern in (folder, tmp_path, tmp_path / "*"):
        state = count(pattern, by="site")
        assert (state.count, state["a"].count, state.overall().roc_auc()) == (4, 2, 1.0)
    assert count(folder, where=["site=a"]).count == 2
    DeltaTable(folder).delete("site = 'b'")
    assert count(folder).count == 3
    for inside in ("t/site=a", "t/*", "**/*.parquet"):
        with pytest.raises(FileError, match=f"Give the table's folder, {folder},"):
            count(tmp_path / inside)
    with pytest.raises(FileError, match="inside a Delta table"):
        evaluate_files(Job(), [*map(str, folder.rglob("*.parquet"))])


def test_a_deletion_vector_hides_its_rows(tmp_path):
    """The vector is laid out by hand, as the Delta protocol and the Roaring format define it."""
    write_deltalake(tmp_path, pa.concat_tables([STALE[:2], LIVE]).combine_chunks())
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 0, 1)
    framed = struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap))
    (file := tmp_path / "vector.bin").write_bytes(framed)
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    added = actions_of(tmp_path)["add"]
    removed = {"path": added["path"], "dataChange": True}
    changes = {"remove": removed}, {"add": added | {"deletionVector": vector}}
    commit(tmp_path, 1, require("deletionVectors"), *changes)
    state = count(tmp_path)
    assert (state.count, state.roc_auc()) == (4, 1.0)


def test_mapped_columns_are_read_by_their_present_names(tmp_path):
    rows = LIVE.append_column("old", [[0.9, 0.1, 0.8, 0.2]])
    write_deltalake(tmp_path, rows, configuration={"delta.columnMapping.mode": "name"})
    metadata = actions_of(tmp_path)["metaData"]
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1]["name"], schema["fields"][3]["name"] = "old", "score"
    commit(tmp_path, 1, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert (count(tmp_path).roc_auc(), count(tmp_path, score="old").roc_auc()) == (0.0, 1.0)


def test_a_delta_table_that_cannot_be_read_whole_is_refused(tmp_path):
    for name in ("newer", "damaged"):
        write_deltalake(tmp_path / name, LIVE)
    commit(tmp_path / "newer", 1, require("notYetInvented"))
    next((tmp_path / "damaged").glob("*.parquet")).unlink()
    for name in ("newer", "damaged"):
        with pytest.raises(FileError, match="cannot be read as a Delta table"):
            count(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("Iceberg", "metadata/00001-ab.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "schema/schema-0"),
        ("Lance", "_versions/1.manifest"),
        ("Hive ACID", "delta_0000001_0000001_0000/bucket_00000"),
        ("DuckLake", "ducklake-0a.parquet"),
    ],
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, marker):
    write(tmp_path / "t/data/a.parquet")
    write(tmp_path / "t" / marker)
    for pattern in ("", "t", "t/data", "t/data/a.parquet", "*/data/*.parquet"):
        with pytest.raises(FileError, match=f"in the {name} format"):
            count(tmp_path / pattern)


def test_unfinished_output_is_left_out(tmp_path):
    out = tmp_path / "_runs"
    write(out / "_day=1/part-0.parquet")
    for name in ("_temporary/0/part-0.parquet", ".spark-staging-1/part-0.parquet", "_SUCCESS"):
        write(out / name, STALE)
    write(out / "_day=1/part-1.parquet._COPYING_", STALE)
    for pattern in ("", "*", "**", "**/*", "**/*.parquet", "**/part-*"):
        assert count(out / pattern).count == 4
    assert count(out / "_temporary/*/*").roc_auc() == 0
    with pytest.raises(FileError, match="put the glob in quotes"):
        expand(map(str, out.rglob("*.parquet")))


def test_a_glob_that_asks_for_a_suffix_keeps_a_file_with_an_underscore(tmp_path):
    write(tmp_path / "_june.parquet")
    assert count(tmp_path / "*.parquet").count == 4


def test_a_spark_stream_gives_only_the_files_that_it_committed(tmp_path):
    write(kept := tmp_path / "day=1/part-00000-a.parquet")
    write(tmp_path / "day=1/part-00000-b.parquet", STALE)
    (tmp_path / "_spark_metadata").mkdir()
    entry = json.dumps({"path": kept.as_uri(), "action": "add"})
    (tmp_path / "_spark_metadata/9.compact").write_text(f"v1\n{entry}")
    for pattern in ("", "day=1", "*/*.parquet"):
        assert expand([str(tmp_path / pattern)]) == [str(kept)]


def test_a_folder_asks_about_an_underscore_file_that_is_named_like_data(tmp_path):
    write(tmp_path / "may.parquet")
    write(tmp_path / "_june.parquet")
    with pytest.raises(FileError, match=r"_june\.parquet is named like") as refusal:
        count(tmp_path)
    assert [count(glob).count for glob in str(refusal.value).split("'")[1::2]] == [8, 4]
