import asyncio
import base64
import gzip
import tracemalloc

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor.api import bodies
from streammetrics.monitor.api.guards import Guard, check_exposure
from streammetrics.monitor.config import Config

TOKEN = "0123456789abcdef"
GZIP = {"Content-Encoding": "gzip"}


def echo_client(token=None):
    """A client that calls a guarded app directly, so no header here names a real connection."""
    reader = bodies.Bodies()

    async def echo(request):
        async with reader.read(request) as body:
            await asyncio.sleep(0.01)
            return Response(body)

    routes = [Route("/{path:path}", echo, methods=["GET", "POST"])]
    app = Guard(Starlette(routes=routes), lambda: Config(token=token))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8000")


def ask(headers, method="POST", token=None, path="/", content=b""):
    return asyncio.run(echo_client(token).request(method, path, headers=headers, content=content))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "0"])
def test_any_other_address_needs_a_token(host):
    with pytest.raises(StreamMetricsError, match="STREAMMETRICS_TOKEN"):
        check_exposure(host, None)
    check_exposure(host, TOKEN)


@pytest.mark.parametrize("token", ["", "short", "with a space in the middle", "é" * 20])
def test_a_weak_or_unsendable_token_is_refused(token):
    with pytest.raises(StreamMetricsError, match="at least 16"):
        check_exposure("127.0.0.1", token)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "LOCALHOST:9000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "site.example:8000"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "site.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_host_and_origin(headers, status, method):
    assert ask(headers, method).status_code == status


def test_another_site_may_link_but_not_submit_a_form():
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert [ask(headers, method).status_code for method in ("GET", "POST")] == [200, 403]


@pytest.mark.parametrize(
    ("offered", "status"),
    [
        ("", 401),
        (TOKEN, 401),
        (f"Bearer {TOKEN[:-1]}", 401),
        ("Basic a", 401),
        (f"Basic {base64.b64encode(f'{TOKEN}:'.encode()).decode()}", 401),
        (f"bearer {TOKEN}", 200),
        (f"Basic {base64.b64encode(f'me:{TOKEN}'.encode()).decode()}", 200),
    ],
)
def test_a_token_is_needed_for_reading_too(offered, status):
    headers = {"Authorization": offered, "Host": "monitor.example"}
    assert ask(headers, "GET", TOKEN).status_code == status


def test_a_token_does_not_let_another_site_in():
    headers = {"Authorization": f"Bearer {TOKEN}", "Origin": "https://site.example"}
    assert ask(headers, token=TOKEN).status_code == 403


def test_gzip_may_have_several_members_but_must_be_whole():
    packed = gzip.compress(b"one\n") + gzip.compress(b"two\n")
    assert ask(GZIP, content=packed).content == b"one\ntwo\n"
    assert ask(GZIP, content=packed[:-3]).status_code == 400
    assert ask(GZIP, content=packed * 5001).status_code == 413
    assert ask(GZIP, content=b"plain").status_code == 400
    assert "Content-Encoding: gzip" in ask({}, content=packed).text
    assert ask({"Content-Encoding": "br"}).status_code == 415


def test_a_body_past_the_limit_is_refused_before_it_is_held(monkeypatch):
    async def endless():
        while True:
            yield bytes(1 << 16)

    monkeypatch.setattr(bodies, "MAX_BODY", 1 << 20)
    swelling = gzip.compress(bytes(1 << 20)) * 200
    assert len(ask({}, content=bytes(1 << 20)).content) == 1 << 20
    tracemalloc.start()
    statuses = [ask(GZIP, content=swelling).status_code, ask({}, content=endless()).status_code]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert statuses == [413, 413]
    assert peak < 8 << 20


def test_a_stalled_body_times_out(monkeypatch):
    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(bodies, "MAX_SECONDS", 0.01)
    assert ask({}, content=stalled()).status_code == 408


def test_bodies_in_progress_share_one_budget(monkeypatch):
    async def two_rounds():
        client, statuses = echo_client(), []
        for _ in range(2):
            answers = await asyncio.gather(*(client.post("/", content=bytes(40)) for _ in range(3)))
            statuses.append(sorted(answer.status_code for answer in answers))
        return statuses

    monkeypatch.setattr(bodies, "MAX_HELD", 100)
    assert asyncio.run(two_rounds()) == [[200, 200, 429]] * 2
