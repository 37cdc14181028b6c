"""Feeding a real monitor process while killing it with SIGKILL at random moments."""

import collections
import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from streammetrics.monitor.config import Config, Model
from tests.monitor.feeds import START, Clicks
from tests.servers import free_port, wait_until

EXACT = ("count", "skipped", "confusion_matrix", "roc_auc", "roc_auc_bounds", "average_precision")
JOINS, LATE_BY = ("join", "late labels"), 15
MODEL = {"model": "default"}
MALFORMED = b'{"label": 1, "sco'
# Imported once, and not in each life. A monitor would import most of them as it starts.
PRELOADED = [__name__, "tests.monitor.victim", "anyio._backends._asyncio", "uvloop"]
PRELOADED += ["uvicorn.lifespan.off", "uvicorn.loops.auto", "confluent_kafka", "redis"]
PRELOADED += ["streammetrics.io.sources.file"]


def _serve(configs, log):
    from tests.monitor.victim import serve

    serve(configs, log)


def _append(path, events):
    """In two writes, so that the monitor may find half a line."""
    text = b"".join(event + b"\n" for event in events)
    with path.open("ab", buffering=0) as file:
        file.write(text[:-9])
        time.sleep(0.002)
        file.write(text[-9:])


def _post(client, events):
    """Until it is answered, as a careful client does."""
    request = {"content": b"\n".join(events), "headers": {"Idempotency-Key": events[0][7:19]}}
    while True:
        with contextlib.suppress(httpx.TransportError):
            return client.post("/api/events", params=MODEL, **request).raise_for_status()
        time.sleep(0.005)


def _post_and_delete(client, events):
    """The same events with other ids, a day early. The deletion is retried as the post is."""
    early = [json.loads(event) for event in events[:-1]]
    early = [
        event | {"id": f"9{event['id'][1:]}", "ts": 1000 * (START - 86_400)} for event in early
    ]
    _post(client, [json.dumps(event, separators=(",", ":")).encode() for event in early])
    stretch = MODEL | {"start": START - 86_400, "end": START - 86_340}
    while True:
        with contextlib.suppress(httpx.TransportError):
            return client.delete("/api/events", params=stretch).raise_for_status()
        time.sleep(0.005)


def _feed(source, folder, client, broker):
    """The model's settings, and a function that sends some events."""
    events, labels = folder / "events.jsonl", folder / "labels.jsonl"
    events.touch()
    labels.touch()
    if source == "http":
        return {}, lambda some: _post(client, some)
    if source == "deletions":
        return {}, lambda some: (_post(client, some), _post_and_delete(client, some))
    if source == "file":
        return {"source": str(events)}, lambda some: _append(events, some)
    if source in JOINS:
        join = {"timeout": "2m", "on_timeout": "unknown", "source": str(labels)}
        settings = {"source": str(events), "join": join}
        withheld = collections.deque()

        def send(some):
            """With late labels, a tenth come `LATE_BY` batches after the rest."""
            _append(events, some)
            late = some[:-1:10] if source == "late labels" else []
            withheld.append(late)
            due = withheld.popleft() if len(withheld) > LATE_BY else []
            _append(labels, [*sorted(set(some) - set(late)), *due])

        return settings, send
    topic = broker.new_topic()
    return {"source": broker.url(topic)}, lambda some: broker.send(topic, some)


def _configs(folder, port, settings, changes=()):
    """The one to end with, and one with another slice field, other rules and another model.

    A deleted model always has another beside it, so that it reads its source again in parts.
    """
    settings = {"time": "ts", "by": "campaign", "idle": "0.2s"} | settings
    changed = settings | {"by": ["device", "campaign"], "alerts": ["roc_auc below 0.5"]}
    other = (Model.of(name="other"),)
    first = Model.of(**settings), *(other if "delete" in changes else ())
    return [
        Config(state=folder / "state", port=port, models=models)
        for models in (first, (Model.of(**changed), *other))
    ]


def _delete_model(client):
    with contextlib.suppress(httpx.TransportError):  # the monitor may die before it answers
        client.delete("/api/models/default").raise_for_status()


def figures(report):
    slices = {row["name"]: (row["count"], row["actual_rate"]) for row in report["slices"]}
    return {name: report[name] for name in EXACT} | {"slices": slices}


def agrees(found, expected, source):
    """An amended total is made anew from windows, whose fewer bins may move the ranking metrics."""
    if source not in ("deletions", "late labels"):
        return found == expected
    low, high = found["roc_auc_bounds"]
    exact = ("count", "skipped", "confusion_matrix", "slices")
    return (
        all(found[name] == expected[name] for name in exact) and low <= expected["roc_auc"] <= high
    )


def reported(path):
    command = [sys.executable, "-m", "streammetrics", "report", path, "--by", "campaign"]
    done = subprocess.run([*command, "--format", "json"], capture_output=True, check=True)
    return figures(json.loads(done.stdout))


def survive(source, folder, clicks, kills, broker=None, seed=0, changes=()):
    """The monitor's figures in the end, and the counts that it showed just before each kill.

    Each life is sent its share of the events, with a malformed one in every batch, and dies at a
    random moment: a few while they start, and the others while events flow. `changes` are
    made just before each death: "reload" sends SIGHUP, and "delete" has the model read its source
    again from the start.
    """
    folder, chance, port = Path(folder), random.Random(seed), free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    settings, send = _feed(source, folder, client, broker)
    configs = _configs(folder, port, settings, changes)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    lines, allowed = clicks.lines().splitlines(), threading.Semaphore(0)
    size = -(-len(lines) // (10 * kills))
    batches = [[*lines[start : start + size], MALFORMED] for start in range(0, len(lines), size)]

    def produce():
        for batch in batches:
            allowed.acquire()
            send(batch)
            time.sleep(0.008)
        if source == "late labels":
            _append(folder / "labels.jsonl", [e for b in batches[-LATE_BY:] for e in b[:-1:10]])
        if source in JOINS:  # later labels end the last waits
            _append(
                folder / "labels.jsonl",
                Clicks.generate(len(clicks) // 4, 1, 10**5, first_id=10**9).lines().split(),
            )

    def health():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/api/health").json()["models"][0]
        assert process.is_alive(), (folder / "log").read_text()

    producer, seen = threading.Thread(target=produce, daemon=True), []
    producer.start()
    for life in range(kills + 1):
        process = context.Process(target=_serve, args=(configs, folder / "log"))
        process.start()
        try:
            is_early = life % 5 == 1
            if not is_early:  # or a source that is slow to connect would always die idle
                wait_until(lambda: (found := health()) and found["feeds"][0]["caught_up"], 60)
                received = health()["received"]
            allowed.release(10)
            if life == kills:
                producer.join(120)
                wait_until(lambda: (found := health()) and found["counted"] >= len(clicks), 120)
                wait_until(lambda: health()["feeds"][0]["rejected"] >= len(batches))
                if source != "deletions":  # which were received too
                    assert health()["feeds"][0]["received"] == len(clicks) + len(batches)
                windows = client.get("/api/report", params=MODEL | {"start": "2000-01-01"}).json()
                assert windows["count"] == len(clicks)
                return figures(client.get("/api/report", params=MODEL).json()), seen
            while not is_early and producer.is_alive() and health()["received"] == received:
                time.sleep(0.01)  # however slow the machine is, each life stores something
            if "reload" in changes and not is_early:
                os.kill(process.pid, signal.SIGHUP)
            time.sleep(chance.uniform(0, 0.15))
            if not is_early:
                seen.append(health()["counted"])
            if changes and not is_early:  # it dies in the middle of one, or soon after
                if chance.choice(changes) == "reload":
                    os.kill(process.pid, signal.SIGHUP)
                else:
                    threading.Thread(target=_delete_model, args=(client,)).start()
                time.sleep(chance.uniform(0, 0.15))
        finally:
            process.kill()
            process.join()
