"""The monitor behind a real nginx, paging a real Alertmanager."""

import re
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urljoin

import httpx

from streammetrics.monitor import alertmanager
from streammetrics.monitor.webhook import Webhook
from tests.monitor.test_incidents import TABLET, Feed, lines, post, watching
from tests.programs import find_program
from tests.servers import free_port, wait_until
from tests.serving import ROOT, receiving, serving

TOKEN = "a-token-for-these-tests"


@contextmanager
def running(url, name, *arguments):
    """A client for `url`, once the program answers there."""

    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("")

    command = [find_program(name), *map(str, arguments)]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        try:
            wait_until(answers)
            yield client
        finally:
            process.terminate()


def run_alertmanager(folder, port):
    (folder / "am.yml").write_text("{route: {receiver: none}, receivers: [{name: none}]}")
    return running(
        f"http://127.0.0.1:{port}/api/v2/",
        "prometheus-alertmanager",
        f"--config.file={folder}/am.yml",
        f"--storage.path={folder}/am",
        f"--web.listen-address=127.0.0.1:{port}",
        "--cluster.listen-address=",
    )


def run_nginx(folder, port, upstream):
    location = (ROOT / "deploy/nginx.conf").read_text().replace(":8000", f":{upstream}")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} "
        f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port};\n{location} }} }}"
    )
    url = f"http://127.0.0.1:{port}/streammetrics/"
    return running(url, "nginx", "-e", "stderr", "-c", folder / "nginx.conf")


def test_an_incident_reaches_every_live_webhook_and_links_through_the_proxy(tmp_path):
    feed, port, paging = Feed(), free_port(), free_port()
    public = f"http://127.0.0.1:{port}/streammetrics/"
    flags = "--by", "device-é", "--time", "ts", "--lateness", "0s"
    with receiving() as dead, receiving() as live:
        dead.status = 503
        hooks = f"{dead.url}/s3cret {live.url} http://127.0.0.1:{paging}/api/v2/alerts"
        variables = {"STREAMMETRICS_WEBHOOK": hooks, "STREAMMETRICS_PUBLIC_URL": public}
        with (
            run_alertmanager(tmp_path, paging) as manager,
            serving(tmp_path, *flags, token=TOKEN, environment=variables) as server,
            run_nginx(tmp_path, port, server.port) as proxy,
        ):
            assert proxy.get("").headers["www-authenticate"].startswith("Basic")
            proxy.auth, proxy.timeout = ("anyone", TOKEN), 120
            for rows in (feed.draw(20), feed.draw(4, TABLET)):
                body = lines(rows.rename(columns={"device": "device-é"}))
                proxy.post("api/events", content=body).raise_for_status()
            [alert] = wait_until(lambda: manager.get("alerts").json())
            [told] = wait_until(lambda: live.accepted)[0]["alerts"]
            number = told["incident"]["id"]
            assert alert["labels"] == {
                "alertname": "StreammetricsIncident",
                "model": "default",
                "rule": told["rule"],
                "kind": "model",
                "incident": str(number),
                "slice": "device-é=d1",
                "slice_device__": "d1",
            }
            link = alert["generatorURL"]
            assert link == told["incident"]["link"]
            assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', proxy.get(link).text)
            assert {proxy.get(urljoin(link, each)).status_code for each in assets} == {200}
            assert urljoin(public, proxy.get("openapi.json").json()["servers"][0]["url"]) == public
            origin = {"Origin": f"http://127.0.0.1:{port}"}
            proxy.post(f"api/incidents/{number}/accept", headers=origin).raise_for_status()
            wait_until(lambda: not manager.get("alerts").json() and len(live.accepted) == 2)
            health = server.get("/api/health")
            assert health["unsent_alerts"] == 2
            assert "Webhook 1 fails: 503 Service Unavailable." in health["problems"]
            assert "s3cret" not in server.log


def test_a_restarted_alertmanager_hears_again_of_what_is_firing(tmp_path, monkeypatch):
    monkeypatch.setattr(alertmanager, "RESEND_SECONDS", 0.05)
    port, feed = free_port(), Feed()
    url = f"http://127.0.0.1:{port}/api/v2/alerts"
    with watching(tmp_path / "state") as monitor:
        post(monitor, feed.draw(20))
        post(monitor, feed.draw(4, TABLET))
        monitor.mark_sent(monitor.outbox())
        firing = partial(monitor.list_firing, url)
        with Webhook(url, monitor.outbox, monitor.mark_sent, 0.005, lambda: "http://a/", firing):
            for _ in range(2):  # it keeps alerts only in memory
                with run_alertmanager(tmp_path, port) as manager:
                    [alert] = wait_until(lambda: manager.get("alerts").json())
                    assert alert["labels"]["slice_device"] == "d1"


def test_alertmanager_names_a_missing_value_as_the_api_does():
    incident = {"cause": [{"country": "de", "device": None}], "since": 0, "message": "It fell."}
    notice = {"model": "ctr", "rule": "roc_auc worsens", "status": "firing", "incident": incident}
    labels = alertmanager.format_alert(notice, "")["labels"]
    assert labels["slice"] == "country=de, device=(missing)"
    assert labels["slice_device"] == "(missing)"
