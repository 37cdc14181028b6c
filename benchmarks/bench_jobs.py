"""`streammetrics report` by slice and by window, as a whole process, against a Polars script.

Both read one Parquet file of generated clicks over a day, from the page cache, with every core.
The script gives only each group's AUC, by ranks, and log loss, with the quicker of Polars' two
engines. `report` also checks the columns, and gives every metric of the total with its interval,
and a table for each field alone. It is timed as it prints to a terminal; off the clock, its JSON
must agree with the script.
"""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from .bench_slices import START, clicks, skewed
from .harness import race, versus

# Rows, campaigns, the options of `report`, and the ratio to reach.
JOBS = {
    "By two fields, 3,750 slices": (20_000_000, 150, "--by country --by campaign", 2),
    "By country and 10 minutes": (20_000_000, 150, "--by country --window 10m", 2),
    "By two fields, 6,000 slices": (3_000_000, 240, "--by country --by campaign", 1),
    "By country and minute": (3_000_000, 240, "--by country --window 1m", 1),
}
COUNTRIES, DAY = 25, 86_400

PEER = """
import json, sys
import polars as pl

engine, path, *options = sys.argv[1:]
keys = [
    pl.col(value) if option == "--by" else pl.col("time").dt.truncate(value)
    for option, value in zip(options[::2], options[1::2])
]
y, p = pl.col("click") == 1, pl.col("pctr")
positives = y.sum().cast(pl.Float64)
above = p.rank().filter(y).sum() - positives * (positives + 1) / 2
groups = pl.scan_parquet(path).group_by(keys).agg(
    count=pl.len(),
    roc_auc=above / (positives * (pl.len() - positives)),
    log_loss=-pl.when(y).then(p).otherwise(1 - p).log().mean(),
).collect(engine=engine)
print(json.dumps(groups.top_k(1, by="count").select("count", "roc_auc", "log_loss").row(0)))
"""


def write_clicks(path, rows, campaigns):
    rng = np.random.default_rng(0)
    y, p = clicks(rng, rows)
    seconds = START + np.arange(rows) * (DAY / rows)
    columns = {"click": y, "pctr": p, "time": (seconds * 1e6).astype("M8[us]")}
    for field, size in (("country", COUNTRIES), ("campaign", campaigns)):
        names = pl.Series([f"{field}-{number}" for number in range(size)])
        columns[field] = names.gather(skewed(rng, size, rows))
    pl.DataFrame(columns).write_parquet(path)


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def check_largest_group(report, count, auc, loss):
    rows = [row for window in report["windows"] for row in window["slices"]] or report["slices"]
    assert any(
        row["count"] == count
        and math.isclose(row["log_loss"], loss, rel_tol=1e-6)
        and row["roc_auc_bounds"][0] - 1e-9 <= auc <= row["roc_auc_bounds"][1] + 1e-9
        for row in rows
    )


def run():
    with tempfile.TemporaryDirectory() as folder:
        for job, (rows, campaigns, options, target) in JOBS.items():
            if not (path := Path(folder, f"{rows}.parquet")).exists():
                write_clicks(path, rows, campaigns)
            arguments = [str(path), *options.split()]
            ours = partial(output_of, "-m", "streammetrics", "report", *arguments)
            peers = {
                f"Polars, {engine}": partial(output_of, "-c", PEER, engine, *arguments)
                for engine in ("streaming", "in-memory")
            }
            seconds, results = race({"ours": ours, **peers}, rounds=2)
            peer = min(peers, key=seconds.get)
            check_largest_group(json.loads(ours("--format", "json")), *json.loads(results[peer]))
            title = f"{job}, {rows // 1_000_000}M rows"
            yield versus(title, rows, seconds["ours"], peer, seconds[peer], target)
