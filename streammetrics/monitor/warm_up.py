"""Small runs of the usual jobs, which leave their kernels in the disk cache."""

from __future__ import annotations

from pathlib import Path

import msgspec

from ..io.evaluate import evaluate
from ..io.generated import click_feed
from ..io.job import Job
from .config import Config, Model
from .engine import Monitor

_MINUTES, _PER_MINUTE = 30, 200
_START = 1_735_689_600


def run_usual_jobs(folder: Path) -> None:
    """The library, a report with slices and windows, and monitors with and without a join."""
    labels, scores = click_feed(_MINUTES * _PER_MINUTE, 0, 0.3)
    state = Job().new_state()
    state.update(1, 0.5)
    state.update_many(labels, scores)
    state.merge(state.copy()).figures()

    events = [
        {"id": f"e{i}", "ts": _START + i * 60 // _PER_MINUTE, "site": "abc"[i % 3]}
        | {"label": int(label), "score": float(score)}
        for i, (label, score) in enumerate(zip(labels, scores, strict=True))
    ]
    encode, path = msgspec.json.Encoder().encode_lines, folder / "events.jsonl"
    path.write_bytes(encode(events))
    evaluate(path).report()
    evaluate(path, by="site", time="ts", window="5m").report()

    join = {"id": "id", "timeout": "5m", "on_timeout": "negative"}
    plain = Model.of(name="plain", time="ts", by="site")
    joined = Model.of(name="joined", time="ts", by="site", join=join)
    with Monitor(Config(state=folder / "state", models=(plain, joined))) as monitor:
        for start in range(0, len(events), _PER_MINUTE):
            batch = encode(events[start : start + _PER_MINUTE])
            for model in (plain, joined):
                for feed in model.feeds:
                    monitor.submit(batch, model=model.name, feed=feed).result()
        for model in (plain, joined):
            monitor.report(model=model.name)
            monitor.series(model=model.name)
