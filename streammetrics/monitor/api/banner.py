"""What `serve` prints at the start: where it is, and on a first run, what to do next."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Iterator
from typing import Any

from streammetrics.monitor.api.guards import TOKEN_VARIABLE
from streammetrics.monitor.config import Model
from streammetrics.monitor.engine import Monitor


def startup_banner(monitor: Monitor, url: str) -> str:
    config, models = monitor.config, monitor.health()["models"]
    lines = [
        f"streammetrics is listening on {config.host}. Ctrl-C stops it.",
        f"  Dashboard   {url}/",
        f"  API         {url}/docs",
        f"  Prometheus  {url}/metrics",
        f"  State       {config.state}",
    ]
    for model in models:
        sources = " and ".join(feed["source"] or "HTTP" for feed in model["feeds"])
        lines.append(f"  Model       {model['name']}, from {sources}: {model['counted']:,} counted")
    if config.token:
        lines.append("A browser will ask you to sign in: give any name, and the token as password.")
    if not any(model["received"] or any(f["source"] for f in model["feeds"]) for model in models):
        lines += _first_steps(monitor, url)
    return "\n".join(lines)


def curl_command(monitor: Monitor, model: Model, url: str) -> str:
    """A command that posts a model its first events."""
    has_others = len(monitor.config.models) > 1
    query = [f"model={model.name}"] * has_others + ["feed=predictions"] * bool(model.join)
    target = shlex.quote(f"{url}/api/events?{'&'.join(query)}".rstrip("?"))
    token = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' if monitor.config.token else ""
    body = shlex.quote(json.dumps(_example(model))) if _is_simple(model) else "@events.jsonl"
    return f"curl {target}{token} --data-binary {body}"


def _first_steps(monitor: Monitor, url: str) -> Iterator[str]:
    yield "\nNo events have come yet. Post them as JSON Lines, or as a JSON array:"
    yield f"  {curl_command(monitor, monitor.config.models[0], url)}"
    yield "Or follow a file or a broker:  streammetrics serve events.jsonl"
    yield "Or see it on generated data:   streammetrics demo --live"


def _is_simple(model: Model) -> bool:
    job = model.job
    is_binary = not (job.prediction or job.versus or job.trials or len(job.scores) > 1)
    return is_binary and not (model.join or job.time_format)


def _example(model: Model) -> dict[str, Any]:
    job = model.job
    event = {job.label or "label": job.pos_label or 1, (*job.scores, "score")[0]: 0.9}
    event |= dict.fromkeys(model.by, "example") | {job.weight: 1, model.time: int(time.time())}
    return {name: value for name, value in event.items() if name is not None}
