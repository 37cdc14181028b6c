"""SIGHUP, as an operator sends it to a real process that reads a pipe."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.monitor.feeds import Clicks
from tests.servers import wait_until
from tests.serving import receiving, serving

TOKEN, NEW_TOKEN, READ_TOKEN = "a" * 16, "b" * 16, "c" * 16
MODELS = '[models.piped]\nsource = "-"\n[models.posted]\ntime = "ts"\nidle = 0.1\n'
EVENT = {"label": 1, "score": 0.9, "ts": 1_735_689_600}


def test_sighup_changes_everything_and_drops_nothing(tmp_path):
    def reload(text, token=TOKEN):
        tried = server.get("/api/health")["reloads"]
        path.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        server.client.headers["Authorization"] = f"Bearer {token}"
        wait_until(lambda: server.client.get("/api/health").json().get("reloads", 0) > tried)
        return server.get("/api/health")["reload_error"]

    def status(method, route, token):
        headers = {"Authorization": f"Bearer {token}"}
        return server.client.request(method, route, headers=headers).status_code

    def count(model):
        return server.get("/api/report", model=model)["count"]

    (path := tmp_path / "monitor.toml").write_text(MODELS)
    options = {"token": TOKEN, "environment": {"STREAMMETRICS_READ_TOKEN": READ_TOKEN}}
    with (
        receiving() as hook,
        serving(tmp_path, "--config", path, stdin=subprocess.PIPE, **options) as server,
        server.process.stdin as pipe,
    ):
        pipe.raw.write(b'{"label": 1, "score": 0.9}\n{"label": 0, ')
        wait_until(lambda: count("piped"))
        with ThreadPoolExecutor(2) as pool:
            posts = pool.map(lambda _: server.post([EVENT], model="posted"), range(100))
            assert "Did you mean 'threshold'" in reload(MODELS + "treshold = 0.1")
            assert "at least 16" in reload('token = "short"\n' + MODELS)
            assert reload(MODELS.replace("]\n", "]\nthreshold = 0.1\n") + "[models.new]") is None
            assert sum(receipt["accepted"] for receipt in posts) == count("posted") == 100
        pipe.raw.write(b'"score": 0.2}\n')
        wait_until(lambda: count("piped") == 2)
        assert count("new") == 0 and "not reloaded" in server.log

        top = f'token = "{NEW_TOKEN}"\nwebhook = "{hook.url}"\n'
        assert reload(top + MODELS + 'alerts = ["roc_auc below 0.99"]', NEW_TOKEN) is None
        server.client.post("/api/events?model=posted", content=Clicks.generate(9000, 400).lines())
        wait_until(lambda: "roc_auc" in str(hook.accepted))
        assert [status("GET", "/metrics", token) for token in (TOKEN, READ_TOKEN)] == [401, 200]
        deletions = [status("DELETE", "/api/models/new", t) for t in (READ_TOKEN, *[NEW_TOKEN] * 2)]
        assert deletions == [403, 200, 404]

        reload(top + MODELS + 'window = "5m"', NEW_TOKEN)
        refused = server.client.post("/api/events?model=posted", json=EVENT)
        assert refused.status_code == 503 and "DELETE /api/models/posted" in refused.text
        assert [status("GET", route, READ_TOKEN) for route in ("/metrics", "/readyz")] == [200] * 2
        assert server.client.delete("/api/models/posted").json()["events"] == 9100
        assert server.post([EVENT], model="posted")["accepted"] == count("posted") == 1
    assert "Traceback" not in server.log
