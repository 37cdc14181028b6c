"""Slices and windows: batches against DuckDB and polars-ds, single events against river, memory.

Events are generated clicks. Slice sizes follow Zipf's law. Every side reads the same in-memory
columns and may use every core. DuckDB groups by key and one of 1,024 uniform bins, and keeps the
counts and log loss of each group in a table: like ours, that is a state from which each slice's
figures follow, and reading the figures is timed for neither. polars-ds has no state, so it gives
each slice's AUC and log loss. Memory is the peak resident size of a fresh process that is fed in
batches of 100,000, with keys spread evenly so that all 600,000 cells are occupied.
"""

import subprocess
import sys
from collections import defaultdict

import numpy as np

import streammetrics as sm

from .harness import Row, race, rate, versus

EVENTS = 10_000_000
START = 1_735_689_600


def clicks(rng, size):
    scores = 1 / (1 + np.exp(-rng.normal(-4.0, 1.0, size)))
    return (rng.random(size) < scores).astype(np.int8), scores


def skewed(rng, slices, size):
    shares = 1 / np.arange(1, slices + 1)
    return rng.choice(rng.permutation(slices).astype(np.int32), size, p=shares / shares.sum())


def settled(state):
    """Have a state count the rows that its slices keep until they are read, on the clock."""
    for part in (state.split()[0], *state.split()[1].values()) if state.has_windows else [state]:
        if "key" in (each.name for each in part.inputs):
            part.slice_array().parts.unpacked()
    return state


def sliced(y, p, key):
    state = sm.Sliced(sm.BinaryMetrics(), max_slices=100_000)
    state.update_many(y, p, key=key)
    return state


def duckdb_histogram(connection, table):
    connection.register("events", table)
    connection.execute("""
        CREATE OR REPLACE TEMP TABLE bins AS
        SELECT key, floor(p * 1024)::SMALLINT AS bin, count(*) AS events, sum(y) AS positives,
               -sum(ln(CASE WHEN y = 1 THEN p ELSE 1 - p END)) AS loss
        FROM events GROUP BY ALL""")


def batches():
    import duckdb
    import polars as pl
    import polars_ds as pds
    import pyarrow as pa

    rng = np.random.default_rng(0)
    y, p = clicks(rng, EVENTS)
    codes, many = skewed(rng, 1000, EVENTS), skewed(rng, 100_000, EVENTS)
    dictionary = pa.DictionaryArray.from_arrays(codes, [f"campaign-{n}" for n in range(1000)])
    strings = dictionary.dictionary_decode()
    connection = duckdb.connect()
    kinds = (("integer", codes, 2), ("dictionary", dictionary, 2), ("string", strings, 1))
    for kind, key, target in kinds:
        # DuckDB gives each thread whole record batches.
        table = pa.Table.from_batches(pa.table({"y": y, "p": p, "key": key}).to_batches(1 << 17))
        contenders = {
            "ours": lambda key=key: sliced(y, p, key),
            "duckdb": lambda table=table: duckdb_histogram(connection, table),
        }
        if kind == "integer":
            contenders["many"] = lambda: sliced(y, p, many)
        seconds, results = race(contenders, rounds=3)
        sums = "SELECT key, sum(events), sum(loss) / sum(events) FROM bins GROUP BY key"
        for name, count, loss in connection.execute(sums).fetchall():
            ours = results["ours"][name]
            assert ours.count == count and abs(ours.log_loss() - loss) < 1e-9
        path = f"1,000 slices, {kind} keys"
        yield versus(path, EVENTS, seconds["ours"], "DuckDB", seconds["duckdb"], target)
        if kind == "integer":
            assert len(results["many"]) == np.count_nonzero(np.bincount(many))
            ratio = seconds["many"] / seconds["ours"]
            measured = f"**{ratio:.1f}x** the cost of 1,000 ({rate(EVENTS, seconds['many'])})"
            yield Row("100,000 slices", measured, "at most 4x", ratio <= 4)

    frame = pl.DataFrame({"y": y.astype(np.uint32), "p": p, "key": pl.Series(strings)})
    figures = pds.query_roc_auc("y", "p").alias("auc"), pds.query_log_loss("y", "p").alias("loss")
    seconds, results = race(
        {
            "ours": lambda: sliced(frame["y"], frame["p"], frame["key"]),
            "polars-ds": lambda: frame.group_by("key").agg(*figures),
        },
        rounds=2,
    )
    for name, auc, loss in results["polars-ds"].iter_rows():
        ours = results["ours"][name]
        low, high = ours.roc_auc_bounds()
        assert low - 1e-9 <= auc <= high + 1e-9 and abs(ours.log_loss() - loss) < 1e-9
    path = "1,000 slices, a Polars frame with string keys"
    yield versus(path, EVENTS, seconds["ours"], "polars-ds", seconds["polars-ds"], 5)


def river_cells(events):
    """river's three metrics for each key in each five minutes."""
    from river import metrics

    cells = defaultdict(lambda: (metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()))
    for label, score, key, time in events:
        confusion, loss, auc = cells[time // 300, key]
        confusion.update(label, score >= 0.5)
        loss.update(label, score)
        auc.update(label, score)
    return cells


def single_events(size=300_000):
    """An hour in windows of five minutes, by 100 keys."""

    rng = np.random.default_rng(1)
    y, p = clicks(rng, size)
    keys = [f"campaign-{code}" for code in skewed(rng, 100, size)]
    times = np.linspace(START, START + 3599, size).tolist()
    events = list(zip(y.astype(bool).tolist(), p.tolist(), keys, times, strict=True))

    def ours():
        state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), size="5m", lateness="1m")
        for label, score, key, time in events:
            state.update(label, score, key=key, time=time)
        assert state.count == size
        return settled(state)

    seconds, results = race({"ours": ours, "river": lambda: river_cells(events)}, rounds=3)
    for start, window in results["ours"].windows():
        for key, cell in window.items():
            confusion, loss, _ = results["river"][start.timestamp() // 300, key]
            assert cell.count == confusion.n_samples and abs(cell.log_loss() - loss.get()) < 1e-9
    path = "one event into Windowed(Sliced(...))"
    yield versus(path, size, seconds["ours"], "river", seconds["river"], 3)


def fill_cells(batch=100_000):
    """Runs in a process of its own, and prints its peak memory in bytes."""
    rng = np.random.default_rng(2)
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics()), size="1m")
    for done in range(0, EVENTS, batch):
        times = START + np.arange(done, done + batch) * (3600 / EVENTS)
        state.update_many(*clicks(rng, batch), key=rng.integers(0, 10_000, batch), time=times)
    newest = state.last("1m")
    assert (state.count, len(state.total()), len(newest)) == (EVENTS, 10_000, 10_000)
    assert newest.count == EVENTS // 60
    with open("/proc/self/status") as status:  # getrusage would count the parent's peak too
        print(next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM")))


def memory():
    code = "from benchmarks.bench_slices import fill_cells; fill_cells()"
    peak = int(subprocess.check_output([sys.executable, "-c", code])) / 1e9
    return Row("10,000 slices by 60 windows", f"**{peak:.2f} GB**", "under 1.5 GB", peak < 1.5)


def run():
    yield from batches()
    yield from single_events()
    yield memory()
