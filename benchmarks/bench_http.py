"""`streammetrics serve` against FastAPI and river, on generated clicks posted over loopback.

Each server is one process under Uvicorn with uvloop and httptools, and gets the same bytes, a JSON
array for each request, over the same number of connections. The monitor keeps 20 slices in
windows of a minute, judges its alerts, and answers only once a request is on disk. The peer keeps
one confusion matrix, log loss and AUC in memory, with no slices, windows or durability, and skips
FastAPI's validation. A second peer also commits each request to SQLite before it answers, with the
monitor's settings. The client writes ready-made requests to bare sockets, so as to cost little.

The API's latency is that of one more connection, which asks what a dashboard and Prometheus would,
20 ms after each answer, while batches are posted as fast as they are taken.
"""

import asyncio
import itertools
import json
import multiprocessing
import socket
import sqlite3
import tempfile
import time
from contextlib import contextmanager

import httpx
import msgspec
import numpy as np
import pytest
import uvicorn
import uvloop
from fastapi import FastAPI, Request

from benchmarks.harness import Row, versus
from streammetrics.io.generated import click_feed
from tests.serving import serving

THRESHOLD = 0.05
EVENTS_A_WINDOW = 200_000
QUESTIONS = (
    "/api/report?last=15m",
    "/api/series?last=1h",
    "/api/report?last=15m&slice=campaign-3",
    "/api/alerts",
    "/api/health",
    "/metrics",
)


def serve_river(listener, folder):
    from river import metrics

    app = FastAPI()
    matrix, loss, auc = metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()
    if folder:
        db = sqlite3.connect(f"{folder}/peer.sqlite", isolation_level=None)
        db.executescript(
            "pragma journal_mode = wal; pragma synchronous = full; create table requests (body)"
        )

    @app.post("/api/events")
    async def events(request: Request):
        count, lose, rank = matrix.update, loss.update, auc.update
        body = await request.body()
        if folder:
            db.execute("insert into requests values (?)", (body,))
        for event in json.loads(body):
            y, p = event["click"] == 1, event["pctr"]
            count(y, p >= THRESHOLD), lose(y, p), rank(y, p)

    @app.get("/api/report")
    async def report():
        f1 = metrics.F1(cm=matrix).get()
        return {"count": matrix.n_samples, "f1": f1, "log_loss": loss.get(), "roc_auc": auc.get()}

    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


@contextmanager
def river_port(folder=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spawning = multiprocessing.get_context("spawn")
        process = spawning.Process(target=serve_river, args=[listener, folder])
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


def request(line, body=b""):
    head = f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def posts(first, count, batch):
    """Requests for the events from the number `first` on, whose times follow their numbers."""
    clicks, scores = click_feed(count, seed=first)
    campaigns = np.random.default_rng(first).integers(20, size=count).tolist()
    times = (1_735_689_600 + np.arange(first, first + count) * 60 // EVENTS_A_WINDOW).tolist()
    rows = zip(clicks.tolist(), scores.tolist(), campaigns, times, strict=True)
    events = (
        {"click": y, "pctr": p, "campaign": f"campaign-{c}", "time": t} for y, p, c, t in rows
    )
    batches = iter(lambda: list(itertools.islice(events, batch)), [])
    return [request("POST /api/events", msgspec.json.encode(each)) for each in batches]


async def converse(port, requests, pause=0.0):
    """Send requests in turn on one connection, and return how long each answer took."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    waits = []
    for each in requests:
        start = time.perf_counter()
        writer.write(each)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        assert head.startswith(b"HTTP/1.1 200"), body
        waits.append(time.perf_counter() - start)
        if pause:
            await asyncio.sleep(pause)
    writer.close()
    return waits


async def load(port, requests, connections, questions=()):
    """The seconds that posting took, and how long each question waited meanwhile."""
    shared, start = iter(requests), time.perf_counter()
    posting = asyncio.gather(*(converse(port, shared) for _ in range(connections)))
    asked = itertools.takewhile(lambda _: not posting.done(), itertools.cycle(questions))
    asking = asyncio.ensure_future(converse(port, asked, pause=0.02))
    await posting
    return time.perf_counter() - start, await asking


def figures(port):
    report = httpx.get(f"http://127.0.0.1:{port}/api/report", timeout=60, trust_env=False).json()
    return [report[name] for name in ("count", "f1", "log_loss", "roc_auc")]


def run():
    flags = "--threshold", THRESHOLD, "--by", "campaign", "--time", "time"
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, *flags) as monitor,
        river_port() as peer,
        river_port(folder) as committing,
    ):
        sent = 0
        for path, count, batch, connections, target in (
            ("batches of 1,000, 16 connections", 400_000, 1000, 16, 3),
            ("batches of 10,000, 4 connections", 400_000, 10_000, 4, 3),
            ("batches of 1,000, 1 connection", 100_000, 1000, 1, None),
            ("single events, 64 connections", 4000, 1, 64, 1),
            ("single events, 1 connection", 200, 1, 1, None),
        ):
            laps, ports = [], [monitor.port, peer, committing][: 3 if batch == 1 else 2]
            for _ in range(4):  # they take turns, and the first lap only warms up
                requests, sent = posts(sent, count, batch), sent + count
                laps.append([uvloop.run(load(port, requests, connections))[0] for port in ports])
            ours, theirs, *slower = np.min(laps[1:], axis=0)
            yield versus(f"HTTP, {path}", count, ours, "FastAPI + river", theirs, target)
            for theirs in slower:
                name = "FastAPI + river + SQLite"
                yield versus(f"HTTP, {path}", count, ours, name, theirs, target and 2 * target)
        assert figures(monitor.port) == pytest.approx(figures(peer), abs=1e-4)
        yield latency(monitor.port, sent)


def latency(port, sent):
    questions, waits = [request(f"GET {question}") for question in QUESTIONS], []
    uvloop.run(converse(port, questions))
    while len(waits) < 200:
        waits += uvloop.run(load(port, posts(sent, 1_000_000, 1000), 16, questions))[1]
        sent += 1_000_000
    median, tail = np.quantile(waits, [0.5, 0.99]) * 1000
    measured = f"**{tail:.0f} ms** (median {median:.0f} ms, of {len(waits)} answers)"
    return Row("the API's 99th percentile, under batches", measured, "200 ms", bool(tail <= 200))
