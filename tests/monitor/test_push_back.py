"""What a client hears when the monitor cannot take its events."""

import asyncio
import sqlite3
import threading

import httpx
import pytest

from streammetrics.monitor import inbox
from streammetrics.monitor.api.app import create_app
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.pipeline import Pipeline

EVENT = {"label": 1, "score": 0.9}


@pytest.fixture
def monitor(tmp_path):
    with Monitor(Config(state=tmp_path)) as monitor:
        yield monitor


def client_of(monitor):
    transport = httpx.ASGITransport(create_app(monitor))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


def test_overload_is_a_429_and_only_successes_count(monitor, monkeypatch):
    finish, may_finish = Pipeline.finish, threading.Event()
    monkeypatch.setattr(Pipeline, "finish", lambda self: may_finish.wait(60) and finish(self))
    monkeypatch.setattr(inbox, "MAX_POSTED", 3 * inbox.OVERHEAD)

    async def crowd(client):
        posts = [asyncio.create_task(client.post("/api/events", json=EVENT)) for _ in range(10)]
        early, _ = await asyncio.wait(posts, return_when=asyncio.FIRST_COMPLETED)
        may_finish.set()
        return early.pop().result(), await asyncio.gather(*posts)

    first, answers = asyncio.run(crowd(client_of(monitor)))
    assert (first.status_code, first.headers["Retry-After"]) == (429, "1")
    assert {answer.status_code for answer in answers} == {200, 429}
    assert monitor.state().count == sum(answer.is_success for answer in answers)


def test_a_full_disk_is_a_503_until_there_is_room(monitor, monkeypatch):
    def full(self):
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    async def statuses(client):
        posted = await client.post("/api/events", json=EVENT, headers={"Idempotency-Key": "1"})
        asked = [await client.get(path) for path in ("/readyz", "/healthz", "/api/report")]
        return [answer.status_code for answer in (posted, *asked)]

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "finish", full)
        assert asyncio.run(statuses(client_of(monitor))) == [503, 503, 200, 200]
    assert asyncio.run(statuses(client_of(monitor))) == [200] * 4
    assert monitor.state().count == 1
