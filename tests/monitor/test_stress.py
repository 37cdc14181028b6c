"""Seeded odd events, settings and questions: an answer or a clear error, and the counts hold."""

import asyncio
import os
import random

import httpx
import pytest

from streammetrics.io.spec import JoinSpec
from streammetrics.monitor.api.app import create_app
from streammetrics.monitor.config import Config, ConfigError, Model, Retention
from tests.monitor.feeds import START, Clicks, model_health, monitor_of

ROUNDS = int(os.environ.get("STREAMMETRICS_FUZZ_ROUNDS", "1"))
TIMES = ["0001-01-01T00:00:00+23:59", "0001-01-01", "9999-12-31T23:59:59-23:59", "2025-02-30"]
WORDS = ["", " ", "a", "1,234", "7%", "(other)", "0s", "1us", "9999999w", "\\u0000", "x" * 5000]
NUMBERS = ["0", "1", "-1", "2", "0.5", "1e308", "5e-324", "9999999999", "-9999999999", "9" * 30]
VALUES = [*NUMBERS, *(f'"{each}"' for each in TIMES + WORDS), "true", "[]", "{}"]  # JSON and TOML
JOIN = {"timeout": "1m", "on_timeout": "negative", "observable": "guess"}


def statuses(monitor, requests):
    async def ask():
        transport = httpx.ASGITransport(create_app(monitor))  # which raises what would be a 500
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return [
                await client.request(verb, path, params=query) for verb, path, query in requests
            ]

    answers = asyncio.run(ask())
    assert all(answer.is_success or answer.json()["detail"] for answer in answers)
    return {answer.status_code for answer in answers}


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(
    "settings",
    [
        {"weight": "w", "pos_label": 1},
        {"score_type": "logit"},
        {"prediction": "guess"},
        {"join": JOIN},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_odd_events_are_counted_or_rejected_and_can_be_read(tmp_path, settings, seed, caplog):
    chance, sent = random.Random(seed), 0
    odd = [*VALUES, "null", "NaN", "1e999", '"\\ud800"', "99999999999999e99"]
    with monitor_of(tmp_path, **settings) as monitor:
        for turn in range(12):
            lines = []
            for _ in range(chance.choice([1, 4, 30])):
                event = {name: chance.randrange(2) for name in ("label", "guess", "campaign", "w")}
                event |= {"score": chance.random(), "ts": START + 100 * turn, "id": sent % 60}
                event |= {name: chance.choice(odd) for name in chance.sample([*event], turn % 3)}
                text = ",".join(f'"{name}": {value}' for name, value in event.items())
                lines += [f"{{{text}}}"] * chance.choice([1, 3])  # three make a time believable
                sent += 1
            for feed in monitor.model().feeds:
                receipt = monitor.submit("\n".join(lines).encode(), feed=feed).result()
                assert receipt.accepted + receipt.skipped + receipt.rejected == len(lines)
        health, total = model_health(monitor), monitor.total()
        assert (health["counted"], health["skipped"]) == (total.count, total.skipped)
        if "join" not in settings:
            assert health["received"] == total.count + total.skipped + health["rejected"]
        paths = "/api/report", "/api/series", "/metrics", "/api/dead-letters", "/api/dashboard"
        requests = [("GET", path, {}) for path in paths] + [("GET", paths[-1], {"last": "all"})]
        assert statuses(monitor, requests) == {200}
    assert "Traceback" not in caplog.text


def test_odd_settings_give_a_config_or_name_the_file(tmp_path):
    chance, outcomes = random.Random(0), set()
    tables = {
        "": Config.__struct_fields__,
        "[models.a]": [*Model.__dataclass_fields__],
        "[models.a.join]\ntimeout = 1\non_timeout = 'unknown'": [*JoinSpec.__dataclass_fields__],
        "[models.a.retention]": Retention.__struct_fields__,
    }
    values = [*VALUES, "inf", "nan", "2025-01-01", '"~nobody-here/x"', "[" * 2000, "9" * 5000]
    values += [f"[{each}]" for each in values] + [f"{{ kind = {each} }}" for each in values]
    for _ in range(600 * ROUNDS):
        head = chance.choices([*tables], [1, 6, 1, 1])[0]
        names = chance.sample(tables[head], chance.choice([1, 1, 2]))
        text = "\n".join([head, *(f"{name} = {chance.choice(values)}" for name in names)])
        (tmp_path / "odd.toml").write_text(text)
        try:
            outcomes.add(type(Config.from_toml(tmp_path / "odd.toml")))
        except ConfigError as error:
            assert "odd.toml: " in str(error)
            outcomes.add(ConfigError)
    assert outcomes == {Config, ConfigError}


def test_odd_questions_are_answered_or_refused(tmp_path):
    chance, stretch = random.Random(0), ["start", "end", "last"]
    routes = {
        ("GET", "/api/report"): [*stretch, "slice", "where", "by", "format", "model"],
        ("GET", "/api/series"): [*stretch, "slice", "where", "points"],
        ("GET", "/api/state"): [*stretch, "slice"],
        ("GET", "/api/alerts"): [*stretch, "firing", "limit"],
        ("GET", "/api/dashboard"): [
            *stretch,
            "slice",
            "figure",
            "threshold",
            "recall",
            "incident",
            "paused",
            "where",
            "by",
        ],
        ("GET", "/metrics"): ["last", "model"],
        ("POST", "/api/states"): ["sender", "sequence", "last"],
        ("POST", "/api/events"): ["model", "feed"],
    }
    values, requests = [*NUMBERS, *TIMES, *WORDS, "\0", "nan", "-inf", "٣", str(START)], []
    for route in chance.choices([*routes], k=200 * ROUNDS):
        names = chance.sample(routes[route], chance.choice([1, 2]))
        requests.append((*route, {name: chance.choice(values) for name in names}))
    with monitor_of(tmp_path) as monitor:
        monitor.submit(Clicks.generate(50, 120, campaigns=1).lines()).result()
        assert statuses(monitor, requests) == {200, 400, 404}
