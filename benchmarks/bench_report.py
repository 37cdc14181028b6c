"""`streammetrics report` as a whole process, against a Polars + rapidstats script.

Both read the same file of 30 million generated clicks and scores, from the page cache, with every
core. The script reads it with Polars, takes the AUC from rapidstats, and the log loss and the
confusion counts from one Polars query. Peak memory is the process's largest resident size. For ten
times the rows, `report` is given the same file under ten names.

The other layouts have 5 million rows, with a site and an ISO time in each, so start-up weighs more.
There the script scans only the columns that it needs, and takes each group's AUC from ranks.

`sm.evaluate` and polars-ds both give the AUC and the log loss of a frame in memory.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds as pds
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import streammetrics as sm
from benchmarks.harness import Row, race, versus
from streammetrics.io.generated import click_feed

ROWS = 30_000_000
ROWS_PER_PART = 1_000_000
LOG_ROWS, SITES, FILES = 5_000_000, 100, 1000

PEER = """
import json, sys
import polars as pl
from rapidstats.metrics import roc_auc

path, *options = sys.argv[1:]
scan = {"jsonl": pl.scan_ndjson, "parquet": pl.scan_parquet}.get(path.split(".")[-1], pl.scan_csv)
keys = {
    "--by": pl.col("site"),
    "--window": pl.col("time").str.to_datetime("%Y-%m-%dT%H:%M:%S%.3fZ").dt.truncate("1h"),
}
key = {"key": keys[options[0]]} if options else {}
frame = scan(path).select("click", "pctr", **key).collect()
y, p = pl.col("click") == 1, pl.col("pctr")
figures = dict(
    count=pl.len(),
    log_loss=-pl.when(y).then(p).otherwise(1 - p).log().mean(),
    accuracy=(y == (p >= 0.5)).mean(),
    recall=(y & (p >= 0.5)).sum() / y.sum(),
)
total = frame.lazy().select(**figures).collect().row(0, named=True)
parts = []
if key:
    positives = y.sum().cast(pl.Float64)
    above = p.rank().filter(y).sum() - positives * (positives + 1) / 2
    auc = above / (positives * (pl.len() - positives))
    grouped = frame.lazy().group_by("key").agg(**figures, roc_auc=auc)
    parts = grouped.drop("key").collect().to_dicts()
print(json.dumps([total | {"roc_auc": roc_auc(frame["click"], frame["pctr"])}, *parts]))
"""

# A child's peak starts from its parent's size, so a small process in between takes the reading.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6)
"""


def python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)])


def report(*arguments):
    return ["-m", "streammetrics", "report", *arguments, "--format", "json"]


def peak_megabytes(*paths):
    return float(python("-c", PEAK_MEMORY, sys.executable, *report(*paths)))


def write_feed(path, rows):
    schema = pa.schema({"click": pa.int8(), "pctr": pa.float64()})
    kind = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with kind(path, schema) as writer:
        for seed, start in enumerate(range(0, rows, ROWS_PER_PART)):
            part = click_feed(min(ROWS_PER_PART, rows - start), seed)
            writer.write_table(pa.table(list(part), schema=schema))


def start_up(path):
    write_feed(path, 1000)
    seconds, _ = race({"ours": partial(python, "-m", "streammetrics", "report", path)}, rounds=3)
    taken = seconds["ours"]
    return Row("`report`, 1,000 rows, whole process", f"{taken:.2f} s", "1.5 s", taken <= 1.5)


def against_the_peer(title, rows, path, *options, target=None):
    seconds, printed = race(
        {
            "ours": partial(python, *report(path, *options)),
            "peer": partial(python, "-c", PEER, path, *options),
        },
        rounds=2,
    )
    ours, theirs = json.loads(printed["ours"]), json.loads(printed["peer"])
    sides = (
        sorted(side, key=itemgetter("log_loss"))
        for side in ([ours, *ours["slices"], *ours["windows"]], theirs)
    )
    for found, expected in zip(*sides, strict=True):
        for figure, value in expected.items():
            assert abs(found[figure] - value) < (1e-5 if figure == "roc_auc" else 1e-9), figure
    return versus(title, rows, seconds["ours"], "Polars + rapidstats", seconds["peer"], target)


def other_layouts(folder):
    click, pctr = click_feed(LOG_ROWS)
    sites = np.random.default_rng(0).zipf(1.3, LOG_ROWS) % SITES
    times = np.datetime64("2025-01-01", "ms") + 50 * np.arange(LOG_ROWS)
    log = pl.DataFrame({"click": click, "pctr": pctr, "site": sites, "time": times}).with_columns(
        site=pl.format("{}.example.com", "site"),
        time=pl.col("time").dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ"),
    )
    log.write_csv(folder / "log.csv")
    log.write_ndjson(folder / "log.jsonl")
    for number, part in enumerate(log.iter_slices(LOG_ROWS // FILES)):
        part.write_csv(folder / f"part-{number}.csv")
    for layout, target, name, *options in (
        ("JSON Lines", 2, "log.jsonl"),
        (f"CSV in {FILES:,} files", 2, "part-*.csv"),
        (f"CSV by {SITES} sites", None, "log.csv", "--by", "site"),
        ("CSV by the hour", None, "log.csv", "--window", "1h"),
    ):
        title = f"`report`, 5 million rows of {layout}"
        yield against_the_peer(title, LOG_ROWS, folder / name, *options, target=target)


def large_file(path, name):
    write_feed(path, ROWS)
    title = f"`report`, 30 million rows of {name}"
    yield against_the_peer(title, ROWS, path, target=2)
    links = [path.with_stem(str(number)) for number in range(10)]
    for link in links:
        link.hardlink_to(path)
    once, tenfold = peak_megabytes(path), peak_megabytes(*links)
    yield Row(
        f"{title}, peak memory",
        f"{once:.0f} MB; {tenfold:.0f} MB at ten times the rows",
        "under 500 MB, and level within 10%",
        max(once, tenfold) < 500 and tenfold <= 1.1 * once,
    )
    for each in (path, *links):
        each.unlink()


def data_frame(rows, calls, target=None):
    frame = pl.DataFrame(dict(zip(("click", "pctr"), click_feed(rows, rate=0.1), strict=True)))

    def ours():
        state = sm.evaluate(frame, label="click", score="pctr")
        return state.roc_auc(), state.log_loss()

    def peer():
        auc, loss = pds.query_roc_auc("click", "pctr"), pds.query_log_loss("click", "pctr")
        return frame.lazy().select(auc=auc, loss=loss).collect().row(0)

    def repeat(side):
        return [side() for _ in range(calls)]

    seconds, results = race({side: partial(repeat, side) for side in (ours, peer)}, rounds=3)
    assert np.allclose(results[ours], results[peer], rtol=0, atol=1e-5)
    title = f"`sm.evaluate`, a Polars frame of {rows:,} rows"
    return versus(title, rows * calls, seconds[ours], "polars-ds", seconds[peer], target)


def run():
    yield data_frame(1000, 100)
    yield data_frame(LOG_ROWS, 1, target=2)
    with tempfile.TemporaryDirectory() as folder:
        yield start_up(Path(folder, "small.csv"))
        yield from large_file(Path(folder, "feed.csv"), "CSV")
        yield from large_file(Path(folder, "feed.parquet"), "Parquet")
        yield from other_layouts(Path(folder))
