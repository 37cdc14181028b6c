"""One real `serve` process, as its clients, a browser and a real Prometheus see it."""

import csv
import gzip
import json
import pickle
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from sklearn import metrics

import streammetrics as sm
from streammetrics.cli import main
from streammetrics.io.generated import click_feed
from tests.programs import find_program
from tests.servers import wait_until
from tests.serving import json_lines, receiving, serving

DEPLOY = Path(__file__).parents[2] / "deploy"
TOKEN = "a-token-for-the-tests"
START = 1_735_689_600
ODD_NAME = '<b>"odd"\\ & {x}\n'
Y, P = click_feed(3600, rate=0.3)
SITES = np.array(["a", "b", ODD_NAME])[np.arange(3600) % 3]
EVENTS = [
    {"click": y, "pctr": p, "site": site, "time": START + second}
    for second, (y, p, site) in enumerate(zip(Y.tolist(), P.tolist(), SITES.tolist(), strict=True))
]
CONFIG = """
webhook = "${HOOK}"

[models.ctr]
by = "site"
time = "time"
alerts = ["roc_auc below 0.99 overall"]

[models.joined]
by = "site"
time = "time"
source = "predictions.jsonl"
join = { timeout = "1m", on_timeout = "unknown" }

[models.crowded]
time = "time"

[models.scratch]
[models.replicas]
[models.empty]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    (folder / "monitor.toml").write_text(CONFIG)
    numbered = [event | {"id": number} for number, event in enumerate(EVENTS)]
    (folder / "predictions.jsonl").write_bytes(json_lines(numbered))
    with receiving() as hook:
        options = {"token": TOKEN, "environment": {"HOOK": f"{hook.url}/s3cret"}}
        with serving(folder, "--config", "monitor.toml", **options) as server:
            server.post(EVENTS, model="ctr")
            server.post(numbered, model="joined", feed="labels")
            wait_until(lambda: server.get("/api/report", model="joined")["count"] > 3000)
            yield server
    assert TOKEN not in server.log
    assert "s3cret" not in server.log
    assert "Traceback" not in server.log


def test_the_report_is_that_of_the_command_line(server, tmp_path, capsys):
    (tmp_path / "events.jsonl").write_bytes(json_lines(EVENTS))
    with pytest.raises(SystemExit):
        flags = "--by", "site", "--format", "json"
        main(["report", str(tmp_path / "events.jsonl"), *flags])
    filed, served = json.loads(capsys.readouterr().out), server.get("/api/report", model="ctr")

    def rounded(value):
        return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 9))

    assert served.keys() - filed.keys() == {"model", "slice", "start", "end"}
    for name in filed.keys() - {"source", "slices"}:
        assert rounded(served[name]) == rounded(filed[name]), name
    for ours, theirs in zip(served["slices"], filed["slices"], strict=True):
        assert ours.keys() == theirs.keys()
        assert (ours["key"], ours["f1"]) == (theirs["key"], theirs["f1"])
        assert ours["roc_auc"] == pytest.approx(theirs["roc_auc"], abs=1e-4)


@pytest.mark.parametrize(
    "stretch",
    [
        {"last": "10m"},
        {"start": "2025-01-01T00:50Z"},
        {"start": "2025-01-01T01:50:00 01:00", "end": ""},  # as an unescaped + arrives
        {"start": START + 3000, "end": START + 3600},
        {"last": "600", "end": "2025-01-01T01:00Z"},
    ],
)
def test_a_range_and_a_slice(server, stretch):
    query = {"model": "ctr", "slice": ODD_NAME.strip(), **stretch}
    chosen = (np.arange(3600) >= 3000) & (SITES == ODD_NAME)
    report = server.get("/api/report", **query)
    assert report["count"] == 200
    assert report["log_loss"] == pytest.approx(metrics.log_loss(Y[chosen], P[chosen]))
    assert [point["count"] for point in server.get("/api/series", **query)["points"]] == [20] * 10
    assert sm.from_bytes(server.client.get("/api/state", params=query).content).count == 200
    sheet = server.client.get("/api/report", params=query | {"format": "csv"})
    assert next(csv.DictReader(sheet.iter_lines()))["count"] == "200"


@pytest.mark.parametrize("query", [{}, {"last": "1h"}])
def test_a_model_with_no_events_has_empty_answers(server, query):
    assert server.get("/api/report", model="empty", **query)["roc_auc"] is None
    assert server.get("/api/series", model="empty", **query)["points"] == []
    assert server.get("/api/alerts", model="empty", **query) == []


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/api/report", 404, "ctr, joined"),
        ("/api/report?model=crt", 404, "'crt'"),
        ("/api/report?model=ctr&from=2025", 400, "no parameter 'from'"),
        ("/api/report?model=ctr&start=1/2/2025", 400, "ISO 8601"),
        ("/api/report?model=ctr&start=2&end=1", 400, "after the end"),
        ("/api/report?model=ctr&start=1&last=1h", 400, "not both"),
        ("/api/report?model=ctr&last=soon", 400, "last is 'soon'"),
        ("/api/report?model=empty&slice=a", 404, "no slices"),
        ("/api/series?model=ctr&points=0", 400, "points"),
        ("/metrics?last=soon", 400, "last is 'soon'"),
        ("/assets/%2e%2e/page.py", 404, "Not Found"),
    ],
)
def test_a_bad_question_is_told_why(server, url, status, words):
    response = server.client.get(url)
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_lines_arrays_and_gzip_count_once_and_bad_events_are_kept(server):
    def post(body, **headers):
        return server.client.post("/api/events?model=scratch", content=body, headers=headers)

    lines, once = json_lines(EVENTS[:10]), {"Idempotency-Key": "batch-1"}
    assert post(json.dumps(EVENTS[:5], indent=2)).json()["accepted"] == 5
    assert post(gzip.compress(lines), **once, **{"Content-Encoding": "gzip"}).json() == {
        "accepted": 10,
        "skipped": 0,
        "rejected": 0,
        "duplicate": False,
        "errors": [],
    }
    assert post(lines, **once).json()["duplicate"]
    assert "no parameter 'modle'" in server.client.post("/api/events?modle=scratch").text
    assert post(lines * 2, **once).status_code == 409
    assert post(lines, **{"Idempotency-Key": "k" * 256}).status_code == 400
    assert post(json.dumps(EVENTS[:5])[:-9]).status_code == 400
    deep, long = b'{"a":' * 999 + b"1" + b"}" * 999, b'{"a": "%s"}' % (b"x" * (2 << 20))
    receipt = post(b"\n".join([deep, long, b'{"click": 1, "pctr": 7}', lines])).json()
    assert (receipt["accepted"], receipt["rejected"]) == (10, 3)
    reasons = " ".join(each["reason"] for each in server.get("/api/dead-letters", model="scratch"))
    assert all(words in reasons for words in ("nested deeper", "longer than", "pctr"))
    assert server.get("/api/report", model="scratch")["count"] == 25


def test_clients_that_post_retry_and_read_at_once_are_each_counted_once(server):
    def client(number):
        counts = []
        for turn in range(12):  # two clients send each batch, and a count never falls
            batch = 12 * (number // 2) + turn
            request = {"content": json_lines(EVENTS[100 * batch :][:100])}
            request["headers"] = {"Idempotency-Key": str(batch)}
            receipt = server.client.post("/api/events?model=crowded", **request).json()
            fresh.append(not receipt["duplicate"])
            counts.append(server.get("/api/report", model="crowded", start=0)["count"])
            assert counts == sorted(counts) and counts[-1] >= 100 * (turn + 1)

    fresh = []
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))
    report = server.get("/api/report", model="crowded")
    assert (sum(fresh), report["count"]) == (36, 3600)
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(Y, P), abs=1e-12)


def test_states_count_once_and_nothing_is_unpickled(server):
    def post(body, sequence):
        query = {"model": "replicas", "sender": "pod-1", "sequence": sequence}
        return server.client.post("/api/states", content=body, params=query)

    state = sm.BinaryMetrics(missing="skip")
    state.update_many(Y, P)
    answers = [post(state.to_bytes(), sequence).json() for sequence in (1, 0, 1)]
    assert [answer["duplicate"] for answer in answers] == [False, False, True]
    unlike = post(sm.BinaryMetrics(0.1, missing="skip").to_bytes(), 2)
    assert (unlike.status_code, "threshold" in unlike.text) == (409, True)
    assert post(pickle.dumps(state), 2).status_code == 400
    assert post(state.to_bytes(), -1).status_code == 400
    assert server.get("/api/report", model="replicas")["count"] == 7200


def test_only_the_probes_answer_with_no_token(server):
    paths = [*server.get("/openapi.json")["paths"], "/", "/docs", "/openapi.json"]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        answered = {path for path in paths if stranger.get(path).status_code != 401}
        assert stranger.post("/api/events?model=empty", json=EVENTS[:1]).status_code == 401
        assert stranger.get("/readyz").json() == {"ok": True}
    assert answered == {"/healthz", "/readyz"}


def test_headers_past_the_limit_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nLong: " + b"x" * 65_536)
        assert b" 400 " in connection.recv(100)


@pytest.mark.parametrize("ending", [b"keep-alive", b"close"])
def test_an_answer_without_a_body_is_sent_at_once(server, ending):
    head = b"HEAD /docs HTTP/1.1\r\nAuthorization: Bearer %b\r\nConnection: %b\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(head % (TOKEN.encode(), ending))
        answer = connection.recv(10_000)
    assert answer.startswith(b"HTTP/1.1 200 ")
    assert answer.endswith(b"\r\n\r\n")


def test_a_client_that_waits_for_leave_to_send_its_body_gets_it(server):
    head = (
        b"POST /api/events?model=empty HTTP/1.1\r\nAuthorization: Bearer %b\r\n"
        b"Expect: 100-continue\r\nContent-Length: 2\r\nConnection: close\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(head % TOKEN.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        connection.sendall(b"[]")
        answer = connection.makefile("rb").read()
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["accepted"] == 0


def test_a_browser_signs_in_and_uses_the_docs_but_another_site_cannot(server, browser):
    credentials, faults = {"username": "me", "password": TOKEN}, []
    target = f"{server.url}/api/events?model=empty"
    with browser.new_context(http_credentials=credentials) as context, receiving() as other_site:
        page = context.new_page()
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.goto(f"{server.url}/docs")
        page.get_by_text("/api/models", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        page.get_by_text('"joined"').wait_for()
        assert faults == []

        page.goto(other_site.url)
        options = {"method": "POST", "mode": "no-cors", "credentials": "include"}
        options["body"] = json.dumps(EVENTS[0])
        attempt = "([url, options]) => fetch(url, options).then(() => 'answered', () => 'refused')"
        assert page.evaluate(attempt, [target, options]) == "refused"
    assert server.get("/api/report", model="empty")["count"] == 0


def test_promtool_accepts_the_metrics_and_the_rules(server):
    promtool = find_program("promtool")
    for arguments, given in (
        (["check", "metrics"], server.client.get("/metrics").content),
        (["check", "config", DEPLOY / "prometheus.yml"], b""),
        (["test", "rules", Path(__file__).with_name("rules_test.yml")], b""),
    ):
        result = subprocess.run([promtool, *arguments], input=given, capture_output=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module", autouse=True)  # it takes seconds to scrape, so it starts early
def prometheus(server, tmp_path_factory):
    """Asks a real Prometheus, which scrapes the server as deploy/prometheus.yml says."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    config["scrape_configs"][0]["authorization"] = {"credentials": TOKEN}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    log = folder / "log"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    command = [find_program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    with log.open("wb") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as process:
        try:
            listening = re.compile(r"Listening on.*(127\.0\.0\.1:\d+)")
            address = wait_until(lambda: listening.search(log.read_text()))[1]
            with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:

                def result(query):
                    answer = client.get("/api/v1/query", params={"query": query})
                    assert answer.status_code == 200, answer.text
                    return answer.json()["data"]["result"]

                def ask(query):
                    wait_until(lambda: result("sum_over_time(up[1m]) >= 2"))
                    return result(query)

                wait_until(lambda: client.get("/-/ready").is_success)
                yield ask
        finally:
            process.kill()


def test_prometheus_has_the_recent_figures(prometheus):
    (found,) = prometheus('streammetrics_log_loss{model="ctr"}')
    assert float(found["value"][1]) == pytest.approx(metrics.log_loss(Y[-900:], P[-900:]))
    slices = prometheus('streammetrics_slice_roc_auc{model="ctr"}')
    assert {each["metric"]["slice"] for each in slices} == {"a", "b", ODD_NAME.strip()}
    assert wait_until(lambda: prometheus('ALERTS{alertname="StreammetricsModelAlert",model="ctr"}'))


def test_every_grafana_query_returns_data(prometheus):
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    filled = [q.replace("$model", "joined").replace("$__rate_interval", "1m") for q in queries]
    assert len(filled) > 20
    assert [query for query in filled if not prometheus(query)] == []


def test_the_rules_name_only_metrics_that_exist(prometheus):
    names = set(re.findall(r"streammetrics_\w+", (DEPLOY / "rules.yml").read_text()))
    assert {name for name in names if not prometheus(name)} == {"streammetrics_feed_lag_events"}
