"""The monitor against a hand-written river consumer, on a backlog of generated clicks.

Both read the same JSON events, from a file and from Kafka, and keep a confusion matrix, a log loss
and an AUC for each of 20 campaigns in each minute. The monitor also keeps totals, judges its
default alerts and commits to disk, and its time runs from opening a new store to closing it. The
peer is `json.loads` and river, in memory. It is tuned: methods are looked up once for each window
and key, the garbage collector is off, and Kafka is read in batches, with the monitor's own fetch
settings and no group to join.

For the label join, impressions have ids of 32 characters, and 1% are clicked within a timeout of
five minutes, in which a million others come. The peer keeps them in a dict and a deque. The
monitor counts each twice, on arrival and once its wait has ended, and judges provisional metrics.

With three slice fields, the 20 campaigns are crossed with 50 countries and 3 devices. That leaves
67 events to a slice in a window. The monitor judges each of those, and each field's own slices.

The broker is librdkafka's mock in this process, unless STREAMMETRICS_TEST_KAFKA names a real one.
The mock keeps 5 MiB of a partition, which is why there are so many.
"""

import gc
import json
import sqlite3
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from river import metrics

from benchmarks.harness import Row, race, rate, versus
from benchmarks.impressions import START, Impressions
from streammetrics.io.generated import click_feed
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.servers import kafka_cluster

EVENTS = 2_000_000
EVENTS_A_WINDOW = 200_000
PARTITIONS = 48
THRESHOLD = 0.05
TIMEOUT = 300_000  # milliseconds


def generated_events(count):
    clicks, scores = click_feed(count, seed=0)
    campaigns = np.random.default_rng(0).integers(20, size=count).tolist()
    times = (START + np.arange(count) * 60_000 // EVENTS_A_WINDOW / 1000).tolist()
    rows = zip(clicks.tolist(), scores.tolist(), campaigns, times, strict=True)
    return [
        msgspec.json.encode({"id": i, "time": t, "campaign": f"c{c}", "pctr": p, "click": y})
        for i, (y, p, c, t) in enumerate(rows)
    ]


def config_of(folder, source=None, join=None, by="campaign"):
    model = Model.of(source=source, by=by, time="time", threshold=THRESHOLD, join=join)
    return Config(state=folder, models=(model,))


def monitor_reading(source, parent, by="campaign"):
    folder = Path(tempfile.mkdtemp(dir=parent))
    with Monitor(config_of(folder, source, by=by)) as monitor:
        while monitor.health()["models"][0]["feeds"][0]["lag"] != 0:
            time.sleep(0.02)
    return folder


def river_reading(batches):
    states, updates, loads = {}, {}, json.loads
    gc.disable()
    for batch in batches:
        for text in batch:
            event = loads(text)
            key = event["time"] // 60, event["campaign"]
            if (found := updates.get(key)) is None:
                states[key] = metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()
                found = updates[key] = [metric.update for metric in states[key]]
            count, lose, rank = found
            y, p = event["click"] == 1, event["pctr"]
            count(y, p >= THRESHOLD)
            lose(y, p)
            rank(y, p)
    gc.enable()
    return states


def file_lines(path):
    with path.open() as file:
        yield file


def kafka_values(address, topic, count):
    settings = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100, "enable.auto.commit": False}
    consumer = Consumer({"bootstrap.servers": address, "group.id": "peer"} | settings)
    consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
    while count:
        messages = consumer.consume(min(count, 500), 1)
        count -= len(messages)
        yield [message.value().decode() for message in messages]  # `loads` is quicker on text
    consumer.close()


def assert_same(folder, states, join=None):
    with Monitor(config_of(folder, join=join)) as monitor:
        assert monitor.total().count == sum(matrix.n_samples for matrix, *_ in states.values())
        for (minute, campaign), (matrix, loss, auc) in states.items():
            ours = monitor.total(start=minute * 60, end=minute * 60 + 60, slice=campaign)
            classes = False, True
            assert ours.confusion_matrix().tolist() == [
                [matrix[y][guess] for guess in classes] for y in classes
            ]
            assert ours.log_loss() == pytest.approx(loss.get())
            low, high = ours.roc_auc_bounds()
            assert low - 1e-9 <= auc.get() <= high + 1e-9


def compared(path, source, batches, folder, count):
    contenders = {
        "ours": lambda: monitor_reading(source, folder),
        "river": lambda: river_reading(batches()),
    }
    contenders["ours"]()  # the peer has nothing to compile
    seconds, results = race(contenders, rounds=2, is_warm=True)
    assert_same(results["ours"], results["river"])
    return versus(path, count, seconds["ours"], "json.loads + river", seconds["river"], 5)


def river_joining(impressions, clicks):
    """It knows the next click's time, and releases an impression once a timeout has passed."""
    pending, queue, states, updates, loads = {}, deque(), {}, {}, json.loads

    def release(until):
        while queue and queue[0][0] < until:
            at, name, campaign, p = queue.popleft()
            if (found := updates.get(key := (at // 60_000, campaign))) is None:
                states[key] = metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()
                found = updates[key] = [metric.update for metric in states[key]]
            count, lose, rank = found
            y = pending.pop(name)
            count(y, p >= THRESHOLD)
            lose(y, p)
            rank(y, p)

    gc.disable()
    with impressions.open() as shown, clicks.open() as clicked:
        click = loads(next(clicked))
        for text in shown:
            event = loads(text)
            at, name = event["time"], event["id"]
            if name not in pending:
                pending[name] = False
                queue.append((at, name, event["campaign"], event["pctr"]))
            while click["time"] < at:
                if click["id"] in pending:
                    pending[click["id"]] = True
                click = loads(next(clicked))
                release(at - TIMEOUT)
        for event in (click, *map(loads, clicked)):
            if event["id"] in pending:
                pending[event["id"]] = True
    release(float("inf"))
    gc.enable()
    return states


def monitor_joining(paths, parent, count, on_timeout):
    folder, join = Path(tempfile.mkdtemp(dir=parent)), join_of(on_timeout, source=str(paths[1]))
    with Monitor(config_of(folder, str(paths[0]), join)) as monitor:
        while monitor.health()["models"][0]["counted"] < count:
            time.sleep(0.02)
    return folder


def join_of(on_timeout, **settings):
    is_clicks = on_timeout == "negative"
    return {"timeout": "5m", "on_timeout": on_timeout, "positives_only": is_clicks} | settings


def joined(folder, count):
    feed = Impressions(count, 0, EVENTS_A_WINDOW)
    shuffled = feed.take(
        np.argsort(feed.time + np.random.default_rng(0).integers(60_000, size=count))
    )
    files = {
        "labelled": feed.lines(with_label=True),
        "impressions": feed.lines(),
        "shuffled": shuffled.lines(),
        "clicks": feed.take(feed.click == 1).labels(TIMEOUT, is_last=True),
        "labels": feed.labels(TIMEOUT, is_last=True),
    }
    path = {name: Path(folder, f"{name}.jsonl") for name in files}
    for name in path:
        path[name].write_bytes(files.pop(name))

    def ours(predictions, labels, on_timeout="negative"):
        return lambda: monitor_joining((path[predictions], path[labels]), folder, count, on_timeout)

    contenders = {
        "labelled": lambda: monitor_reading(str(path["labelled"]), folder),
        "joined": ours("impressions", "clicks"),
        "shuffled": ours("shuffled", "clicks"),
    }
    contenders["shuffled"]()  # it needs every kernel that the others do
    seconds, results = race(contenders, rounds=1, is_warm=True)
    began = time.perf_counter()  # the slow ones run once
    ours("impressions", "labels", "unknown")()
    seconds["all"] = time.perf_counter() - began
    states = river_joining(path["impressions"], path["clicks"])
    river = time.perf_counter() - began - seconds["all"]
    for name in ("joined", "shuffled"):
        assert_same(results[name], states, join_of("negative"))
    title, took = "monitor, with a label join on disk", seconds["joined"]
    yield versus(title, count, took, "dict + deque + river", river, 5)
    yield versus(title, count, took, "our speed on labelled events", seconds["labelled"], 0.5)
    yield Row(f"{title}, times out of order by a minute", rate(count, seconds["shuffled"]))
    yield Row(f"{title}, a label for every prediction", rate(count, seconds["all"]))


def sliced(folder, events):
    fields, rng, count = ["campaign", "country", "device"], np.random.default_rng(1), len(events)
    more = zip(events, *(rng.integers(size, size=count).tolist() for size in (50, 3)), strict=True)
    lines = (b'%b,"country":"k%d","device":"d%d"}\n' % (event[:-1], k, d) for event, k, d in more)
    (log := Path(folder, "sliced.jsonl")).write_bytes(b"".join(lines))
    contenders = {
        "one": lambda: monitor_reading(str(log), folder),
        "three": lambda: monitor_reading(str(log), folder, fields),
    }
    seconds, results = race(contenders, rounds=1)
    with (
        Monitor(config_of(results["one"])) as one,
        Monitor(config_of(results["three"], by=fields)) as three,
    ):
        alone, among = one.total(slice="c3"), three.total(slice="campaign=c3")
        assert (alone.count, alone.log_loss()) == pytest.approx((among.count, among.log_loss()))
    title = "monitor, from a file, with three slice fields"
    yield versus(title, count, seconds["three"], "our speed with one", seconds["one"], 0.6)
    with closing(sqlite3.connect(results["three"] / "monitor.sqlite")) as db:
        query = "select 1.0 * sum(length(total) + length(slices)) / ? from states where "
        [(windows,)] = db.execute(f"{query} span = 60000000", [count])
        [(whole,)] = db.execute(f"{query} true", [count])
    measured = f"**{whole:.1f} bytes** an event ({windows:.1f} without the lifetime total)"
    yield Row("stored states, for windows of 3,000 sparse slices", measured, "15.5", whole <= 15.5)
    size = (results["three"] / "monitor.sqlite").stat().st_size / count
    yield Row("their file, with the pages that compaction has freed", f"{size:.1f} bytes an event")


def run(count=EVENTS):
    events = generated_events(count)
    with tempfile.TemporaryDirectory() as folder, kafka_cluster() as kafka:
        log, topic = Path(folder, "events.jsonl"), kafka.new_topic(PARTITIONS)
        log.write_bytes(b"\n".join(events) + b"\n")
        kafka.send(topic, events)
        yield from sliced(folder, events)
        del events
        yield compared("monitor, from a file", str(log), lambda: file_lines(log), folder, count)
        yield compared(
            "monitor, from Kafka",
            kafka.url(topic),
            lambda: kafka_values(kafka.address, topic, count),
            folder,
            count,
        )
        yield from joined(folder, count)
