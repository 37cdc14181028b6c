import json
import re
import shlex
import signal
import socket
import sys

import pytest

from streammetrics.cli.serve import model_of
from streammetrics.io.generated import click_feed
from tests.servers import wait_until
from tests.serving import receiving, serving


def test_a_first_run_says_what_to_do_and_alerts_outlive_a_restart(tmp_path):
    clicks, scores = click_feed(3000, rate=0.3)
    pairs = enumerate(zip(clicks.tolist(), scores.tolist(), strict=True))
    events = [{"y": y, "p": p, "site": "a", "at": 1_735_689_600 + i // 10} for i, (y, p) in pairs]
    with receiving() as hook:
        flags = ["--label", "y", "--score", "p", "--by", "site", "--time", "at", "--name", "ctr"]
        flags += ["--alert", "roc_auc below 0.99 overall", "--webhook", f"{hook.url}/s3cret"]
        hook.status = 500
        with serving(tmp_path, *flags) as first:
            _, url, _, example = shlex.split(wait_until(lambda: re.search("curl.*", first.log))[0])
            first.post(events)
            wait_until(lambda: hook.attempts and not first.get("/api/health")["ok"])
            assert first.client.post(url, content=example).json()["accepted"] == 1
            assert json.loads(example).keys() == events[0].keys()
            assert first.client.get("/api/models", headers={"Host": "a.example"}).status_code == 403
            assert first.stop(signal.SIGTERM) == 0
        assert "[FIRING] ctr: ROC AUC overall" in first.log
        assert "s3cret" not in first.log

        hook.status = 200
        with serving(tmp_path, *flags) as second:
            wait_until(lambda: not second.get("/api/health")["unsent_alerts"])
            (alert,) = second.get("/api/alerts", firing=True)
            sentence, link = hook.accepted[0]["text"].rsplit(" ", 1)
            onset = "It began at about 2025-01-01 00:01:00 UTC."
            assert sentence == f"[FIRING] ctr: {alert['message']} {onset}"
            assert link.startswith("http://127.0.0.1:") and "/?model=ctr&amp;" in link
            accept = f"/api/alerts/{alert['id']}/accept"
            assert [second.client.post(accept).status_code for _ in range(2)] == [200, 404]
            assert second.stop(signal.SIGINT) == 0
        assert "3,000 counted" in second.log  # the example is a dry run
        assert "curl" not in second.log
        assert "Traceback" not in first.log + second.log


@pytest.fixture
def refusal(run, monkeypatch, tmp_path):
    """The error of a `serve` that must stop before it listens or stores anything."""
    monkeypatch.delenv("STREAMMETRICS_TOKEN", raising=False)

    def refusal(*flags):
        result = run("serve", *flags)
        assert result.code == 1
        assert not (tmp_path / "streammetrics-state").exists()
        return result.err

    return refusal


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--format-setting", "url"], "--format-setting takes KEY=VALUE"),
        (["--config", "open.toml"], "needs a token"),
        (["--config", "open.toml", "--by", "site"], "--by goes in the file"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--webhook", "hooks.example"], "https://"),
        (["--score", "p*"], "List each --score"),
        (["--window", "7m"], "must divide a day"),
        (["--alert", "auk below 1"], "auk"),
    ],
)
def test_bad_settings_are_refused_before_a_socket_is_opened(
    refusal, monkeypatch, tmp_path, flags, words
):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    (tmp_path / "open.toml").write_text('host = "::"')
    assert words in refusal(*flags)


def test_a_format_and_its_settings_reach_the_decoder(run):
    assert "needs url in --format-setting" in run("serve", "--port", 0, "--format", "avro").err
    flags = "--format", "protobuf", "--format-setting", "descriptor=no.desc"
    assert "In --format-setting: no.desc: No such" in run("serve", "--port", 0, *flags).err


def test_a_list_of_scores_is_one_for_each_class():
    model = model_of({"score": ["cat, dog", "fox"]})
    assert list(model.template().settings["labels"]) == ["cat", "dog", "fox"]


def test_a_port_in_use_is_named(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in refusal("--port", taken.getsockname()[1])


def test_the_source_is_one_argument(refusal):
    assert "--window" in refusal("feed.jsonl", "--window", "soon")


def test_a_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.delitem(sys.modules, "streammetrics.monitor.api", raising=False)
    assert 'pip install ".[serve]"' in refusal()
