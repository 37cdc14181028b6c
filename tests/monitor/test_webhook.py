import pytest

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor import webhook
from streammetrics.monitor.config import Config
from streammetrics.monitor.webhook import Webhook, check_webhook
from tests.monitor.feeds import monitor_of
from tests.servers import wait_until
from tests.serving import receiving


class Outbox:
    def __init__(self, count, failed_marks=0):
        self.waiting = [
            {"id": i, "model": "ctr", "status": "firing", "message": f"<!channel> & {i}"}
            for i in range(count)
        ]
        self.failed_marks = failed_marks

    def take(self, most):
        return self.waiting[:most]

    def mark_sent(self, notices, refusal):
        self.failed_marks -= 1
        if self.failed_marks >= 0:
            raise OSError(28, "No space left on device")
        del self.waiting[: len(notices)]

    def drain(self, url):
        with Webhook(url, self.take, self.mark_sent, pace=0.005) as sender:
            wait_until(lambda: not self.waiting)
        return sender


def test_alerts_are_retried_in_order_and_the_url_is_never_logged(caplog):
    with receiving(500, 429, 302, 404) as receiver:
        sender = Outbox(45).drain(f"{receiver.url}/services/s3cret")
    assert [alert["id"] for body in receiver.accepted for alert in body["alerts"]] == [*range(45)]
    assert [len(body["alerts"]) for body in receiver.accepted] == [20, 20, 5]
    assert (sender.sent, sender.failures, sender.error) == (45, 4, None)
    assert "302 Found" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_refused_alert_blocks_no_other_and_its_reason_is_kept(tmp_path, caplog):
    def post(receiver, monitor):
        with Webhook(f"{receiver.url}/s3cret", monitor.outbox, monitor.mark_sent, pace=0.005):
            wait_until(lambda: not monitor.outbox())

    said = b"invalid_payload at /s3cret"
    with receiving(400, 400, body=said) as receiver:
        with monitor_of(tmp_path, webhook=receiver.url, by=None) as monitor:
            monitor.submit(b"x\n" * 10 + b'{"label": 1, "score": null, "ts": 0}\n' * 10).result()
            post(receiver, monitor)
        assert [body["alerts"][0]["rule"] for body in receiver.accepted] == ["skipped events"]
    with monitor_of(tmp_path, by=None) as monitor:
        assert "400 Bad Request: invalid_payload" in monitor.health()["last_webhook_refusal"]
        assert "s3cret" not in caplog.text + str(monitor.health())


def test_each_webhook_has_its_own_progress_through_restarts(tmp_path):
    live, dead, new = (f"http://127.0.0.1:9/s3cret-{i}" for i in range(3))  # never posted to
    with monitor_of(tmp_path, webhook=[live, dead], by=None) as monitor:
        monitor.submit(b"x\n" * 10 + b'{"label": 1, "score": null, "ts": 0}\n' * 10).result()
        first, second = monitor.outbox(url=live)
        monitor.mark_sent([first, second], "Refused.", url=live)
        monitor.mark_sent([first], url=dead)
        assert any("Refused." in problem for problem in monitor.health()["problems"])
    with monitor_of(tmp_path, webhook=[dead, live], by=None) as monitor:
        assert (monitor.outbox(url=live), monitor.outbox(url=dead)) == ([], [second])
        assert monitor.health()["unsent_alerts"] == 1
    with monitor_of(tmp_path, webhook=live, by=None) as monitor:
        assert monitor.health()["unsent_alerts"] == 0
    with monitor_of(tmp_path, webhook=[live, new], by=None) as monitor:
        assert monitor.outbox(url=new) == [second]
        monitor.mark_sent([second], url=new)
        assert monitor.outbox(url=dead) == []  # the row is gone
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_list_of_webhooks_takes_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", "http://a/1")
    (tmp_path / "m.toml").write_text('webhook = ["${HOOK}", "http://b/2", "http://a/1"]')
    assert Config.from_toml(tmp_path / "m.toml").webhooks == ("http://a/1", "http://b/2")


def test_a_slice_name_cannot_mention_a_channel():
    with receiving() as receiver:
        Outbox(1).drain(receiver.url)
    assert receiver.accepted[0]["text"] == "[FIRING] ctr: &lt;!channel&gt; &amp; 0"


def test_a_full_disk_does_not_repeat_a_message():
    with receiving() as receiver:
        Outbox(1, failed_marks=3).drain(receiver.url)
    assert len(receiver.accepted) == 1


def test_retry_after_is_honoured_up_to_a_limit(caplog, monkeypatch):
    monkeypatch.setattr(webhook, "MAX_WAIT", 70)
    outbox = Outbox(1)
    with (
        receiving(429, retry_after=9999) as receiver,
        Webhook(receiver.url, outbox.take, outbox.mark_sent),
    ):
        wait_until(lambda: "Trying again in 70 s" in caplog.text)
    assert len(outbox.waiting) == 1


@pytest.mark.parametrize(
    "url", ["s3cret", "file:///s3cret", "http://a/s3cret x", "http://a:s3cret"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StreamMetricsError, match="http://") as refused:
        check_webhook(url)
    assert "s3cret" not in str(refused.value)
