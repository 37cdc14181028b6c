"""Wrote the golden monitor stores. The tests only read them, and a release's are never rewritten.

    git worktree add --detach ../released 6d82851
    python -m tests.golden.write_monitor_stores ../released

Each archive holds `monitor.toml`, the state folder, any source files, and `recorded.json`: what
that release answered, and the requests with which the tests carry on.
"""

import json
import math
import random
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from tests.servers import wait_until
from tests.serving import json_lines, serving

START, MINUTE, HOUR, DAY = 1_735_689_600, 60, 3600, 86_400  # from 2025-01-01
NOW = START + 9 * DAY
CLASSES = ["cat", "dog", "fox"]
# After a restart, posted events move no clock for `idle`.
TIMED = {"time": "ts", "window": "10m", "idle": "0.2s"}
BINARY = {"label": "y", "score": "p"}
MODELS = {
    "binary": BINARY
    | {"by": ["site", "device"], "threshold": 0.4, "window_bins": 64, "slice_bins": 64}
    | {"alerts": ["roc_auc below 0.6", "log_loss above 0.9 overall", "roc_auc falls 0.1 overall"]}
    | {"retention": {"windows": "1d", "hours": "3d", "days": "730d"}},
    "weighted": {"label": "word", "pos_label": "spam", "score": "logit", "score_type": "logit"}
    | {"weight": "w", "negative_sampling_rate": 0.5, "by": "site", "max_slices": 1},
    "trials": {"label": "clicks", "trials": "views", "score": "p"},
    "logged": BINARY | {"prediction": "d", "by": "site"},
    "decisions": {"label": "y", "prediction": "d", "pos_label": 1},
    "confusion": {"label": "animal", "prediction": "guess", "by": "site"},
    "multiclass": {"label": "animal", "score": CLASSES, "one_vs_one": True, "by": "site"},
    "comparison": BINARY | {"versus": "q", "by": "site"},
    "unlabelled": {"score": "p", "unlabelled": True},
}
OTHERS = {
    "file": BINARY | TIMED | {"source": "events.jsonl", "by": "site"},
    "arrival": BINARY | {"alerts": []},
    "joined": BINARY
    | TIMED
    | {"by": "site", "join": {"id": "id", "timeout": "1h", "on_timeout": "negative"}},
}
STRAY_KINDS = {
    "logged": BINARY | {"prediction": "d", "by": "site"},
    "decisions": {"label": "y", "prediction": "d", "pos_label": 1},
    "comparison": BINARY | {"versus": "q"},
    "typo": {"label": "word", "pos_label": "spam", "score": "p", "prediction": "verdict"},
}

rng = random.Random(1)


def event(ts, broken=False):
    """It has the fields of every model."""
    y = int(rng.random() < 0.45)
    logit = round(rng.gauss(1.0 if y != broken else -1.0, 1.0), 1)
    p, animal = round(1 / (1 + math.exp(-logit)), 2), rng.choice(CLASSES)
    first, second = sorted(rng.sample(range(1, 20), 2))
    shares = sorted([first / 20, (second - first) / 20, (20 - second) / 20])
    order = sorted(CLASSES, key=lambda name: rng.random() + 0.5 * (name == animal))
    return {
        "ts": ts,
        "site": rng.choice(["uk", "jp"]),
        "device": rng.choice(["phone", "desk"]),
        "y": y,
        "p": p,
        "q": round(0.6 * p + 0.4 * rng.random(), 2),
        "d": int(p > 0.6),
        "logit": logit,
        "w": rng.choice([0.5, 1, 2]),
        "word": ["ham", "spam"][y],
        "verdict": ["ham", "spam"][p > 0.6],
        "views": 5,
        "clicks": rng.randrange(3) + y,
        "animal": animal,
        "guess": order[-1],
        **dict(zip(order, shares, strict=True)),
    }


def events(start, count, broken=False):
    """They end mid-window, so that the time that a test takes closes no window."""
    return [event(start + 2 * MINUTE + 120 * i // count, broken) for i in range(count)]


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {toml(each)}" for name, each in value.items()) + " }"
    return json.dumps(value)


def configure(folder, models):
    lines = ['state = "state"']
    for name, settings in models.items():
        lines += [f"\n[models.{name}]", *(f"{k} = {toml(v)}" for k, v in settings.items())]
    folder.mkdir()
    (folder / "monitor.toml").write_text("\n".join(lines) + "\n")


def serve(folder, release):
    return serving(folder, "--config", "monitor.toml", environment={"PYTHONPATH": str(release)})


def health(server, model):
    return next(each for each in server.get("/api/health")["models"] if each["name"] == model)


def ask(server, path, **query):
    return {"path": path, "query": query, "answer": server.get(path, **query)}


def post_keyed(server, request):
    body, headers = json_lines(request["events"]), {"Idempotency-Key": request["key"]}
    return server.client.post("/api/events?model=binary", content=body, headers=headers).json()


def append(folder, lines):
    with (folder / "events.jsonl").open("ab") as file:
        file.write(lines)


def fill_kinds(server):
    """Nine days, so that windows have rolled up, and the binary model's oldest have expired."""
    for start in [START, START + HOUR, START + 4 * DAY, NOW - 2 * DAY, NOW - 5 * HOUR]:
        for model in MODELS:
            server.post(events(start, 40), model=model)
    for step in range(-12, 0):  # a baseline, and then trouble
        server.post(events(NOW + step * 10 * MINUTE, 500, broken=step >= -3), model="binary")
    for model in MODELS:
        for _ in range(11):  # enough rows to be compacted, and some that are not yet
            server.post(events(NOW, 4), model=model)
        late, skipped = event(NOW - 5 * HOUR), {"ts": NOW + 2 * MINUTE, "views": 1}
        server.post([late, skipped], model=model)
    server.post([event(7_000_000_000)], model="binary")  # set aside, for being in the future
    bad = [event(NOW) | {"p": 1.5}, event(NOW) | {"y": -1}, "no object"]
    assert server.post(bad, model="binary")["rejected"] == 3
    firing = server.get("/api/alerts", model="binary", firing=True)
    (change,) = [alert for alert in firing if "falls" in alert["rule"]]
    server.client.post(f"/api/alerts/{change['id']}/accept").raise_for_status()


def fill_join(server):
    """Returns what ends the waits: one more label, a parked label's prediction, and later rows."""

    def post(feed, rows):
        assert server.post(rows, model="joined", feed=feed)["accepted"] == len(rows)

    def predictions(prefix, start, count):
        rows = enumerate(events(start, count))
        return [
            {"id": f"{prefix}{i}", "ts": e["ts"], "p": e["p"], "site": e["site"]} for i, e in rows
        ]

    def labels(rows):
        return [{"id": row["id"], "ts": row["ts"] + MINUTE, "y": 1} for row in rows]

    for hour in (-6, -4, -2, 0):
        rows = predictions(f"h{hour}-", NOW + hour * HOUR, 30)
        post("predictions", rows)
        post("labels", labels(rows[::3]))
    # A slice each, so that a test can see what became of them.
    waiting, early = (
        {"id": name, "ts": NOW + 4 * MINUTE, "p": 0.75, "site": name}
        for name in ("pending", "parked")
    )
    post("predictions", [waiting])
    post("labels", labels([early]))
    later = predictions("later", NOW + 90 * MINUTE, 30)
    return [
        ["labels", labels([waiting])],
        ["predictions", [early]],
        ["predictions", later],
        ["labels", labels(later)],
    ]


def questions(server):
    for model in [*MODELS, "file", "joined"]:
        yield ask(server, "/api/report", model=model)
        yield ask(server, "/api/report", model=model, last="6h")
        yield ask(server, "/api/report", model=model, start=START, end=START + 5 * DAY)
        yield ask(server, "/api/series", model=model, points=12)
        yield ask(server, "/api/series", model=model, last="2h")
        for each in (server.get("/api/report", model=model).get("slices") or [])[:1]:
            yield ask(server, "/api/report", model=model, slice=each["name"], last="3d")
        yield ask(server, "/api/alerts", model=model)
        yield ask(server, "/api/dead-letters", model=model)
    yield ask(server, "/api/report", model="arrival")


def write_whole(folder, release):
    configure(folder, {name: each | TIMED for name, each in MODELS.items()} | OTHERS)
    lines = json_lines(events(NOW - HOUR, 30)) + b"{broken\n" + json_lines(events(NOW, 30))
    more = json_lines(events(NOW + HOUR, 10))
    append(folder, lines + more[:20])  # it stops in the middle of a line
    keyed = {"key": "golden", "events": events(NOW, 7)}
    with serve(folder, release) as server:
        fill_kinds(server)
        post_keyed(server, keyed)
        join = fill_join(server)
        server.post(events(NOW, 25), model="arrival")
        state = server.client.get("/api/state?model=arrival").content
        for sequence in (0, 2):
            query = {"model": "arrival", "sender": "replica", "sequence": sequence}
            server.client.post("/api/states", params=query, content=state).raise_for_status()
        wait_until(lambda: health(server, "file")["counted"] == 60)
        time.sleep(2)
        assert server.stop() == 0
    # The answers come from a copy, so that the store stays as it was left.
    copy = shutil.copytree(folder, folder.with_name("copy"))
    new = events(NOW + DAY, 50)
    with serve(copy, release) as server:
        before = [*questions(server)]
        counts = server.get("/api/health")["models"]
        for model in [*MODELS, "arrival"]:
            server.post(new, model=model)
        for feed, rows in join:
            server.post(rows, model="joined", feed=feed)
        append(copy, more[20:])
        wait_until(lambda: health(server, "file")["counted"] == 70)
        wait_until(lambda: health(server, "joined")["join"]["pending"] == 30)
        after = {name: server.get("/api/report", model=name) for name in MODELS | OTHERS}
    return {"answers": before, "health": counts, "reports_after": after} | {
        "keyed": keyed,
        "sent_state": state.hex(),
        "join_requests": join,
        "rest_of_file": more[20:].decode(),
        "new_events": new,
        "posted_models": [*MODELS, "arrival"],
    }


def write_stray(folder, release):
    """A third label stops a model's queries. Further posts then stop its compaction, too."""
    models = {
        f"{kind}-{stage}": settings | TIMED
        for stage in ("unreadable", "unwritable")
        for kind, settings in STRAY_KINDS.items()
    }
    configure(folder, models)
    usual = {"y": 0, "word": "ham", "d": 0, "verdict": "ham"}
    stray = {"y": -1, "word": "hma", "d": 1, "verdict": "spam"}
    counted = {}
    with serve(folder, release) as server:
        for model in models:
            taken = [event(NOW + 2 * MINUTE) | each for each in (usual, stray)]
            for each in taken:
                assert server.post([each], model=model)["accepted"] == 1
            while model.endswith("unwritable"):
                more = events(NOW, 3)
                status = server.client.post(f"/api/events?model={model}", content=json_lines(more))
                if status.status_code == 503:
                    break
                assert status.json()["accepted"] == 3 and len(taken) < 100
                taken += more
            assert server.client.get(f"/api/report?model={model}").status_code == 409
            assert health(server, model)["counted"] == len(taken)
            counted[model] = {"count": len(taken), "positives": sum(e["y"] == 1 for e in taken)}
            wait_until(lambda: server.client.get("/readyz").is_success)
    # Enough requests to compact the old rows, and then to close their window and roll it up.
    starts = [NOW] * 12 + [NOW + HOUR, NOW + 2 * DAY]
    return {"counted": counted, "requests": [events(start, 10) for start in starts]}


def main(release):
    for name, write in (("1-monitor", write_whole), ("1-monitor-stray-label", write_stray)):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "monitor")
            recorded = write(folder, release)
            target = Path(__file__).with_name(f"{name}.zip")
            with zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as archive:
                archive.writestr("recorded.json", json.dumps(recorded))
                for pattern in ("*.toml", "*.jsonl", "state/monitor.sqlite*"):
                    for file in folder.glob(pattern):
                        archive.write(file, file.relative_to(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(strict=True))
