"""Every operation of the wrappers and `GroupedAUC`, worst ratio to a peer first.

Events are a million generated clicks over an hour, in 1,000 skewed slices, unless a row says
otherwise. A batch's peer is the faster of DuckDB and Polars, keeping counts and log loss by group
and 1,024 uniform bins. Merging and saving are of that table, in Polars, which has far fewer rows
than our cells do. A frame's peer is Polars on the events, with AUC by ranks: two figures to our
twenty. Short batches and single events go against river and plain Python. The last row is the worst
growth in the cost of an event, from one million to ten.
"""

import io
import math
from functools import partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa

import streammetrics as sm
from benchmarks.bench_slices import river_cells

from .bench_slices import START, clicks, settled, skewed
from .harness import Row, race, versus

EVENTS, FEW = 1_000_000, 32_000
LOSS = -pl.when(pl.col("y") == 1).then("p").otherwise(1 - pl.col("p")).log()
ISO = pl.col("time").dt.to_string("%Y-%m-%dT%H:%M:%S%.3f")
HITS = pl.sum("y").cast(pl.Float64)
AUC = ((pl.col("p").rank() * pl.col("y")).sum() / HITS - (HITS + 1) / 2) / (pl.len() - HITS)


class Case(NamedTuple):
    """Off the clock, each side's `read` turns its result into one number, and these must agree."""

    path: str
    events: int
    ours: Any
    peers: dict
    read_ours: Any = lambda state: state.figures(["log_loss"])["log_loss"]
    read_peers: Any = lambda bins: bins["loss"].sum() / bins["events"].sum()
    target: float | None = None


def feed(size):
    rng = np.random.default_rng(0)
    y, p = clicks(rng, size)
    seconds = START + np.arange(size) * (3600 / size)
    columns = {"y": y, "p": p, "w": rng.random(size), "code": skewed(rng, 1000, size)}
    columns |= {"device": rng.integers(0, 4, size), "user": rng.integers(0, size // 20, size)}
    return pl.DataFrame(columns | {"time": (seconds * 1e6).astype("M8[us]")}).with_columns(
        name=pl.format("campaign-{}", "code"), small=pl.col("code") % 100
    )


def engines(query):
    kinds = ("streaming", "in-memory")
    return {f"Polars, {kind}": partial(query.collect, engine=kind) for kind in kinds}


def sliced(template=None):
    return sm.Sliced(template or sm.BinaryMetrics())


def windowed(template=None):
    return sm.Windowed(sm.BinaryMetrics() if template is None else template, "5m")


def filled(new, *columns, **options):
    (state := new()).update_many(*columns, **options)
    return settled(state)


def polars_bins(frame, *by, weight=None):
    frame = frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(frame)
    if "time" in by:
        time = pl.col("time")
        time = time.str.to_datetime() if frame["time"].dtype == pl.String else time
        frame = frame.with_columns(time.dt.truncate("5m"))
    sums = {"events": pl.len(), "positives": pl.sum("y"), "loss": LOSS.sum()}
    if weight is not None:
        sums = {"events": weight, "positives": weight * pl.col("y"), "loss": weight * LOSS}
        sums = {name: column.sum() for name, column in sums.items()}
    bin = (pl.col("p") * 1024).cast(pl.Int16)
    return frame.lazy().group_by(*by, bin=bin).agg(**sums).collect()


def duckdb_bins(events, *by, weight="1"):
    groups = [name.replace("time", "epoch_us(time::TIMESTAMP) // 300000000") for name in by]
    return duckdb.sql(f"""
        SELECT {"".join(f"{group}, " for group in groups)} floor(p * 1024)::SMALLINT AS bin,
               sum({weight})::DOUBLE AS events, sum({weight} * y) AS positives,
               -sum({weight} * ln(CASE WHEN y = 1 THEN p ELSE 1 - p END)) AS loss
        FROM events GROUP BY ALL""").pl()


def batch(path, new, frame, form, keys=(), timed=False, weighted=False):
    """One `update_many` of the columns in this form, against both engines on the same."""
    by = [*keys, *["time"] * timed]
    frame = frame.select("y", "p", *by, *["w"] * weighted)
    table = pa.Table.from_batches(frame.to_arrow().to_batches(1 << 17))
    data = {
        "Polars": lambda: frame,
        "Arrow": lambda: table,
        "pandas": frame.to_pandas,
        "lists": lambda: frame.to_dict(as_series=False),
    }[form]()
    options = {"time": data["time"]} if timed else {}
    options |= {"key": tuple(data[name] for name in keys)} if keys else {}
    ours = partial(filled, new, data["y"], data["p"], data["w"] if weighted else None, **options)
    peers = {"Polars": partial(polars_bins, data, *by, weight=pl.col("w") if weighted else None)}
    if form != "lists":
        source = data if form == "pandas" else table
        peers["DuckDB"] = partial(duckdb_bins, source, *by, weight="w" if weighted else "1")
    return Case(f"{path} ({form})", len(frame), ours, peers)


def batches(frame):
    shuffled = frame.sample(fraction=1, shuffle=True, seed=0)
    nest = partial(windowed, sliced())
    weighted = batch("`Sliced`, weighted", sliced, frame, "Arrow", ["code"], weighted=True)
    yield weighted._replace(target=2)
    yield batch("`Sliced`, sorted by text key", sliced, frame.sort("name"), "pandas", ["name"])
    yield batch("`Sliced`, two key columns", sliced, frame, "Polars", ["name", "device"])
    yield batch("`Windowed`, in order", windowed, frame, "pandas", timed=True)
    yield batch("`Windowed`, shuffled", windowed, shuffled, "Polars", timed=True)
    yield batch("`Windowed`, ISO text", windowed, frame.with_columns(ISO), "Arrow", timed=True)
    yield batch("`Windowed(Sliced)`, shuffled", nest, shuffled, "Arrow", ["code"], timed=True)

    fade = 0.5 ** ((pl.max("time") - pl.col("time")).dt.total_microseconds() / 6e8)
    fading = partial(sm.Decayed, sm.BinaryMetrics(), "10m")
    yield Case(
        "`Decayed`, a batch and a read (Polars)",
        len(frame),
        lambda: filled(fading, frame["y"], frame["p"], time=frame["time"]).current(),
        {"Polars": lambda: polars_bins(frame.with_columns(w=fade), weight=pl.col("w"))},
    )
    users = frame.lazy().group_by("user").agg(pl.len(), auc=AUC).drop_nans()
    yield Case(
        "`GroupedAUC`, a batch and a read (Polars)",
        len(frame),
        lambda: filled(sm.GroupedAUC, frame["y"], frame["p"], group=frame["user"]).grouped_auc(),
        engines(users),
        float,
        lambda found: np.average(found["auc"], weights=found["len"]),
    )


def lists(frame):
    yield batch("`Sliced`, text keys", sliced, frame, "lists", ["name"])
    yield batch("`Windowed`, ISO text", windowed, frame[::5].with_columns(ISO), "lists", timed=True)


def classes(frame, count=5):
    rng = np.random.default_rng(1)
    scores, actual = rng.dirichlet(np.ones(count), len(frame)), rng.integers(0, count, len(frame))
    key, new = frame["small"], partial(sliced, sm.MulticlassMetrics(range(count)))

    def polars():
        each = ({"y": actual == k, "p": scores[:, k], "key": key} for k in range(count))
        return pl.concat(polars_bins(columns, "key") for columns in each)

    yield Case(
        "`Sliced(MulticlassMetrics)`, 5 classes, 100 slices (NumPy)",
        len(frame),
        partial(filled, new, actual, scores, key=key),
        {"Polars": polars},
        lambda state: state.count,
        lambda bins: bins["positives"].sum(),
        target=2,
    )


def states(frame):
    """Reading, merging and saving."""
    figures = {"auc": AUC, "loss": LOSS.sum(), "events": pl.len()}
    for name, new, by in (
        ("`Sliced`", sliced, ["code"]),
        ("`Windowed(Sliced)`", partial(windowed, sliced()), ["small", "time"]),
    ):
        options = dict(zip(("key", "time"), frame[by], strict=False))
        state, bins = filled(new, frame["y"], frame["p"], **options), polars_bins(frame, *by)
        groups = frame.lazy().with_columns(pl.col("time").dt.truncate("5m")).group_by(by)
        yield Case(
            f"{name}, a frame of {bins.n_unique(by):,} rows",
            len(frame),
            partial(state.to_frame, "polars"),
            engines(groups.agg(**figures)),
            lambda rows: np.average(rows["log_loss"], weights=rows["count"]),
            target=1,
        )
    yield Case(
        f"{name}, its whole report",
        len(frame),
        lambda: state.report().to_dict(),
        engines(groups.agg(**figures)),
        lambda report: report["log_loss"],
        target=1,
    )
    added = pl.concat([bins, bins]).lazy().group_by(*by, "bin").sum()
    yield Case(f"{name}, a merge", len(frame), lambda: state + state, engines(added), target=1)
    yield Case(
        f"{name}, to bytes and back",
        len(frame),
        lambda: sm.from_bytes(state.to_bytes()),
        {
            "Polars": lambda: pl.read_ipc(
                io.BytesIO(bins.write_ipc(None, compression="lz4").getvalue())
            )
        },
        target=1,
    )


def short(frame):
    frame = frame[:: len(frame) // FEW][:FEW].with_columns(pl.col("time").dt.epoch("ms") / 1000)
    rows = frame.select(pl.col("y") == 1, "p", "small", "time").rows()
    parts = [
        [column.to_numpy() for column in part]
        for part in frame["y", "p", "small", "time"].iter_slices(32)
    ]

    river = partial(river_cells, rows)

    def in_batches(new, *names):
        state = new()
        for y, p, key, time in parts:
            given = {"key": key, "time": time}
            state.update_many(y, p, **{name: given[name] for name in names})
        assert state.count
        return settled(state)

    def fading():
        state = sm.Decayed(sm.BinaryMetrics(), "10m")
        for y, p, _, time in rows:
            state.update(y, p, time=time)
        return state.total()

    def mean_loss(cells):
        return sum(matrix.n_samples * loss.get() for matrix, loss, _ in cells.values()) / FEW

    against_river = partial(Case, events=FEW, peers={"river": river}, read_peers=mean_loss)
    for name, *arguments in (
        ("`Sliced`", sliced, "key"),
        ("`Windowed(Sliced)`", partial(windowed, sliced()), "key", "time"),
        ("`Rolling`", partial(sm.Rolling, sm.BinaryMetrics(), FEW)),
    ):
        yield against_river(f"{name}, batches of 32 (NumPy)", ours=partial(in_batches, *arguments))
    yield against_river("`Decayed`, one event", ours=fading)


def growth(small, large):
    ratios = {}
    for case, larger in zip(batches(small), batches(large), strict=True):
        seconds, _ = race({"small": case.ours, "large": larger.ours}, rounds=2)
        ratios[case.path] = seconds["large"] / seconds["small"] * case.events / larger.events
    worst = max(ratios, key=ratios.get)
    return Row(
        "Ten times the events", f"at worst **{ratios[worst]:.1f}x** the cost of each: {worst}"
    )


def measured(case):
    seconds, results = race({"ours": case.ours, **case.peers}, rounds=3)
    for peer in case.peers:
        same = case.read_ours(results["ours"]), case.read_peers(results[peer])
        assert math.isclose(*same, rel_tol=1e-6), (case.path, peer, same)
    peer = min(case.peers, key=seconds.get)
    ours, theirs = seconds["ours"], seconds[peer]
    return theirs / ours, versus(case.path, case.events, ours, peer, theirs, case.target)


def run():
    frame = feed(EVENTS)
    cases = (case for kind in (batches, lists, classes, states, short) for case in kind(frame))
    yield from (row for _, row in sorted(map(measured, cases), key=lambda pair: pair[0]))
    yield growth(frame, feed(10 * EVENTS))
