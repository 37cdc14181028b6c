"""`streammetrics report` as a whole process, against a Polars + rapidstats script.

Both read the same file of 30 million generated clicks and scores, from the page cache, with every
core. The script reads it with Polars, takes the AUC from rapidstats, and the log loss and the
confusion counts from one Polars query. Peak memory is the process's largest resident size. For ten
times the rows, `report` is given the same file under ten names.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import Row, race, versus
from streammetrics.io.generated import click_feed

ROWS = 30_000_000
ROWS_PER_PART = 1_000_000

PEER = """
import json, sys
import polars as pl
from rapidstats.metrics import roc_auc

path = sys.argv[1]
frame = (pl.read_csv if path.endswith(".csv") else pl.read_parquet)(path)
y, p = pl.col("click") == 1, pl.col("pctr")
figures = frame.lazy().select(
    count=pl.len(),
    log_loss=-pl.when(y).then(p).otherwise(1 - p).log().mean(),
    accuracy=(y == (p >= 0.5)).mean(),
    recall=(y & (p >= 0.5)).sum() / y.sum(),
).collect().row(0, named=True)
print(json.dumps(figures | {"roc_auc": roc_auc(frame["click"], frame["pctr"])}))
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


def report(*paths):
    return ["-m", "streammetrics", "report", *paths, "--format", "json"]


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


def large_file(path, name):
    write_feed(path, ROWS)
    seconds, printed = race(
        {"ours": partial(python, *report(path)), "peer": partial(python, "-c", PEER, path)},
        rounds=2,
    )
    ours = json.loads(printed["ours"])
    for figure, value in json.loads(printed["peer"]).items():
        assert abs(ours[figure] - value) < (1e-5 if figure == "roc_auc" else 1e-9), figure
    title = f"`report`, 30 million rows of {name}"
    yield versus(title, ROWS, seconds["ours"], "Polars + rapidstats", seconds["peer"], 2)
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


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield start_up(Path(folder, "small.csv"))
        yield from large_file(Path(folder, "feed.csv"), "CSV")
        yield from large_file(Path(folder, "feed.parquet"), "Parquet")
