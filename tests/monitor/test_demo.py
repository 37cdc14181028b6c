import signal
import time

import pytest

from streammetrics.cli import main
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from streammetrics.streams import array_kernels
from tests.servers import wait_until
from tests.serving import serving


def test_the_default_rules_find_the_cause_and_nothing_is_left(tmp_path):
    work, temporary = tmp_path / "work", tmp_path / "temporary"
    temporary.mkdir()
    with serving(work, "--live", command="demo", environment={"TMPDIR": str(temporary)}) as demo:
        early = demo.client.get("/api/dashboard")
        assert early.status_code == 202 and "generating its history" in early.json()["detail"]
        assert "generated" in demo.log and "FIRING" not in demo.log

        def read_page():
            time.sleep(0.2)  # each request takes time from the demo
            response = demo.client.get("/api/dashboard")
            return response.status_code != 202 and response.json()

        view = wait_until(read_page, 300)
        assert "generated" in view["description"]
        [incident] = demo.get("/api/incidents")["incidents"]
        assert incident["cause"] == [{"campaign": "spring-sale", "device": "mobile"}]
        assert "ROC AUC fell" in incident["message"] and incident["until"] is None
        assert "campaign=spring-sale, device=mobile" in view["verdict"]["title"]
        assert view["verdicts"][0].startswith("Version 'v42' is better than 'v41'")
        assert view["is_dotted"] and "% mature" in view["covers"]

        def health():
            time.sleep(0.1)
            return demo.get("/api/health")["models"][0]

        wait_until(lambda: health()["counted"] > view["counted"])
        join = health()["join"]
        assert join["pending"] and join["accepted_labels"] == join["labels"]
        assert any(temporary.iterdir())
        assert demo.stop(signal.SIGHUP) == 0
    assert list(temporary.iterdir()) == []
    assert [path.suffix for path in work.iterdir()] == [".log"]


def test_a_new_monitor_starts_without_the_kernel_that_packs_slices(tmp_path, monkeypatch):
    """Compiling it would keep the page from answering for seven seconds."""
    monkeypatch.delattr(array_kernels, "pack_all")
    join = {"id": "id", "timeout": "5m", "on_timeout": "negative"}
    model = Model.of(name="ctr", time="ts", by=["site", "device"], join=join)
    for _ in range(2):
        with Monitor(Config(state=tmp_path, models=(model,))) as monitor:
            assert monitor.health()["problems"] == []


def test_options_of_the_report_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--live", "--html", "page.html"])
    assert "takes no --events or output" in capsys.readouterr().err
