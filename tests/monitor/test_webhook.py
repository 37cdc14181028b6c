import pytest

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor import webhook
from streammetrics.monitor.webhook import Webhook, check_webhook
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

    def mark_sent(self, notices):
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
