"""What `serve` prints at the start: where it is, and on a first run, what to do next."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Iterator
from typing import Any

from streammetrics.monitor.config import Model
from streammetrics.monitor.engine import Monitor


def startup_banner(monitor: Monitor, url: str) -> str:
    config, health = monitor.config, monitor.health()
    models = health["models"]
    lines = [
        f"streammetrics is listening on {config.host}. Ctrl-C stops it.",
        f"  Dashboard   {url}/",
        f"  API         {url}/docs",
        f"  Prometheus  {url}/metrics",
        f"  State       {config.state}",
    ]
    for model in models:
        sources = " and ".join(dict.fromkeys(feed["source"] or "HTTP" for feed in model["feeds"]))
        lines.append(f"  Model       {model['name']}, from {sources}: {model['counted']:,} counted")
    lines += health["stopped"].values()
    if config.token:
        lines.append("A browser will ask you to sign in: give any name, and the token as password.")
    is_used = any(m["received"] or any(feed["source"] for feed in m["feeds"]) for m in models)
    if not (is_used or health["stopped"]):
        lines += _first_steps(monitor, url)
    return "\n".join(lines)


def curl_command(monitor: Monitor, model: Model, url: str) -> str:
    """A command that checks a sample event, and leaves no trace of it."""
    has_others = len(monitor.config.models) > 1
    query = [f"model={model.name}"] * has_others + ["feed=predictions"] * bool(model.join)
    target = shlex.quote(f"{url}/api/events?{'&'.join([*query, 'dry_run=true'])}")
    token = " -u any" if monitor.config.token else ""  # curl then asks for it, as a password
    event = _sample_event(model)
    body = "@events.jsonl" if event is None else shlex.quote(json.dumps(event))
    return f"curl {target}{token} --data-binary {body}"


def _first_steps(monitor: Monitor, url: str) -> Iterator[str]:
    yield "\nNo events have come yet. This checks one; without dry_run, it counts:"
    yield f"  {curl_command(monitor, monitor.config.models[0], url)}"
    yield "Or follow a file or a broker:  streammetrics serve events.jsonl"
    yield "Or see it on generated data:   streammetrics demo --live"


def _sample_event(model: Model) -> dict[str, Any] | None:
    """A value for each of the state's inputs, or None where only the user knows a valid one."""
    job = model.job
    if model.join or job.time_format:
        return None
    roles = job.roles().values()
    width = sum(role.type == "row" for role in roles)
    values = {
        "number": 0.9,
        "binary": 1 if job.pos_label is None else job.pos_label,
        "class": next(iter(job.known_classes), "example"),
        "row": 1 / width if width > 1 else None,
        "key": "example",
    }
    event: dict[str, Any] = {}
    for role in roles:
        is_count = role.setting in ("weight", "trials") or (job.trials and role.setting == "label")
        if (value := 1 if is_count else values.get(role.type)) is None:
            return None
        event.setdefault(role.wanted or role.setting, value)
    return event | ({model.time: int(time.time())} if model.time else {})
