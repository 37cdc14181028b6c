"""A cluster of three mock brokers that stop, refuse and hand over their partitions."""

import base64
import json
import os
import re
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from confluent_kafka import Consumer, KafkaError

from streammetrics.io.sources import SourceError, kafka_settings, open_source
from streammetrics.io.sources import kafka as source
from tests.io.sources.reading import JSON, Reader, numbered
from tests.io.sources.test_kafka import reading
from tests.servers import FETCH, free_port, kafka_cluster

FIND_COORDINATOR = 10


@pytest.fixture(scope="module")
def cluster():
    with kafka_cluster(brokers=3) as cluster:
        yield cluster


@pytest.fixture
def topic(cluster, monkeypatch):
    return new_topic(cluster, monkeypatch)


def new_topic(cluster, monkeypatch):
    """Two events in each of two partitions, which brokers 1 and 2 lead."""
    monkeypatch.setattr(source, "_ANSWER_TIMEOUT", 1.5)
    topic = cluster.new_topic(2)
    for partition in (0, 1):
        cluster.move_leader(topic, partition, partition + 1)
    cluster.send(topic, numbered(0, 4))
    return topic


@pytest.fixture
def reader(cluster, topic):
    with reading(cluster, topic) as reader:
        reader.catch_up(4)
        yield reader


def assert_stays_failing(reader, words, denied=False):
    reader.until(lambda status: words in (status.error or ""))
    for status in reader.during(2):
        assert (status.connected, status.denied, status.lag) == (False, denied, None)
        assert status.error
        assert not any(status.caught_up.values())


def assert_recovers(cluster, topic, reader):
    reader.catch_up()  # with no new event to show it
    cluster.send(topic, numbered(4, 8))
    reader.catch_up(8)
    assert (sorted(reader.events), reader.gaps) == (numbered(0, 8), [])


def test_a_denial_that_is_reported_once_lasts_until_a_fetch_works(cluster, topic, reader):
    with cluster.denied():
        assert_stays_failing(reader, "Grant the monitor's user Read", denied=True)
    assert_recovers(cluster, topic, reader)


def test_a_denied_group_does_not_stop_the_reading(cluster, topic):
    denied = cluster.failing(FIND_COORDINATOR, KafkaError.GROUP_AUTHORIZATION_FAILED)
    with denied, reading(cluster, topic) as reader:
        assert not any(status.error for status in reader.during(1))
        reader.catch_up(4)


def test_a_partition_with_no_leader_is_not_caught_up(monkeypatch):
    with kafka_cluster(brokers=3) as cluster:
        # From version 12 a refused fetch names the leader, and the mock crashes if there is none.
        cluster.control("set_apiversion", FETCH, 0, 11)
        topic = new_topic(cluster, monkeypatch)
        with reading(cluster, topic) as reader:
            reader.catch_up(4)
            cluster.move_leader(topic, 1, -1)
            assert_stays_failing(reader, f"Partition 1 of {topic!r} has no leader")
            cluster.move_leader(topic, 1, 3)
            assert_recovers(cluster, topic, reader)


def test_a_stopped_leader_is_shown_until_another_takes_over(cluster, topic, reader):
    with cluster.outage(broker=2):
        assert_stays_failing(reader, "no leader")
        cluster.move_leader(topic, 1, 3)
        assert_recovers(cluster, topic, reader)


def test_an_error_that_the_client_never_reports_is_shown(cluster, topic, reader):
    with cluster.failing(FETCH, KafkaError.KAFKA_STORAGE_ERROR):
        cluster.send(topic, numbered(4, 8))
        assert_stays_failing(reader, "does not answer")
    reader.catch_up(8)
    assert sorted(reader.events) == numbered(0, 8)


def test_moving_leaders_lose_and_repeat_nothing(cluster, topic, reader):
    for turn in range(1, 7):
        cluster.move_leader(topic, turn % 2, 1 + turn % 3)
        cluster.send(topic, numbered(4 * turn, 4 * turn + 4))
        reader.during(0.15)
        if turn % 3 == 0:
            reader.restart()
    reader.catch_up(28)
    assert (sorted(reader.events), reader.gaps) == (sorted(numbered(0, 28)), [])


@pytest.mark.parametrize("brokers", [1, 3])
def test_a_wrong_advertised_listener_is_one_steady_error(brokers, monkeypatch):
    monkeypatch.setattr(source, "_ANSWER_TIMEOUT", 1.5)
    with kafka_cluster(brokers) as cluster:
        topic, closed = cluster.new_topic(1), free_port()
        cluster.move_leader(topic, 0, 1)
        cluster.control("broker_set_host_port", 1, b"127.0.0.1", closed)
        with reading(cluster, topic) as reader:
            assert not any(status.connected for status in reader.during(1))
            assert_stays_failing(reader, f"127.0.0.1:{closed}")
            assert "advertised.listeners" in reader.poll().error


def test_an_open_transaction_is_not_idleness(cluster, topic, monkeypatch):
    # The mock has no last stable offset, so the end that it tells is put below the high watermark.
    class Transactional(Consumer):
        def get_watermark_offsets(self, partition, *arguments, **options):
            low, high = super().get_watermark_offsets(partition, *arguments, **options)
            return low, high + uncommitted.get(partition.partition, 0)

    uncommitted = {1: 5}
    monkeypatch.setattr("confluent_kafka.Consumer", Transactional)
    monkeypatch.setattr(source, "_LONG_TRANSACTION", 0.3)
    with reading(cluster, topic) as reader:
        status = reader.until(lambda status: status.blocked and status.caught_up["0"])
        assert (status.caught_up["1"], status.lag, status.error) == (False, 5, None)
        assert "open transaction holds back partition 1" in status.blocked
        uncommitted.clear()
        assert reader.catch_up().blocked is None


@pytest.mark.parametrize("markers", [0, 3])
def test_events_that_a_new_leader_wrote_over_read_ones_are_read(cluster, topic, reader, markers):
    reader.source.close()
    # It had three more offsets from the old leader, which the new one never got.
    reader.positions["0"] |= {"offset": 5, "markers": markers}
    cluster.move_leader(topic, 0, 3)
    cluster.send(topic, numbered(4, 10), partition=0)
    reader.restart()
    reader.until(lambda _: b'{"n": 9}' in reader.events)
    assert sorted(reader.events) == numbered(0, 10)
    assert len(reader.gaps) == (0 if markers else 1)


def documented_settings():
    for page in ("monitor.md", "sources.md"):
        text = (Path(__file__).parents[3] / "docs" / page).read_text("utf-8")
        for block in re.findall(r"```toml\n(.*?)```", text, re.S):
            for model in tomllib.loads(block).get("models", {}).values():
                if "security.protocol" in model.get("source_settings", {}):
                    yield model["source_settings"]


@pytest.fixture
def token_url(monkeypatch):
    """An OAuth server, and the credentials that it has been shown."""

    class Tokens(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            claims = json.dumps({"sub": "monitor", "exp": int(time.time()) + 600}).encode()
            token = f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": token}).encode())

    logins = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Tokens) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/token", logins
        server.shutdown()


@pytest.fixture
def aws_keys(monkeypatch, tmp_path):
    """Dummy keys, and no other place to look for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")


def test_the_documented_logins_start_and_oauth_fetches_a_token(cluster, topic, token_url, aws_keys):
    (url, logins), key = token_url, "sasl.oauthbearer.token.endpoint.url"
    examples = list(documented_settings())
    assert len(examples) >= 3
    for settings in examples:
        settings |= {key: url} if key in settings else {}
        with Reader(lambda: open_source(cluster.url(topic), settings)) as reader:  # noqa: B023
            if key in settings:
                reader.until(lambda _: logins)
    assert logins[0].startswith("monitor:")


@pytest.mark.parametrize(
    ("mechanism", "advice"),
    [({}, 'Set "sasl.mechanism"'), ({"sasl.mechanism": "OAUTHBEARER"}, "token.endpoint.url")],
)
def test_a_login_that_cannot_work_is_refused_with_the_remedy(cluster, mechanism, advice):
    settings = {"security.protocol": "SASL_SSL", "sasl.password": "hunter2"} | mechanism
    with pytest.raises(SourceError, match=advice):
        open_source(cluster.url("events"), settings).open({}, JSON)


def test_msk_iam_signs_a_token_for_the_brokers_region(aws_keys):
    servers = "b-1.ads.abc123.c2.kafka.eu-west-1.amazonaws.com:9098"  # only read, never dialled
    settings = kafka_settings.complete({"sasl.mechanism": "AWS_MSK_IAM"}, servers)
    assert (settings["security.protocol"], settings["sasl.mechanism"]) == (
        "SASL_SSL",
        "OAUTHBEARER",
    )
    token, expiry = settings["oauth_cb"]("")
    signed = base64.urlsafe_b64decode(token + "==").decode()
    assert "Credential=dummy%2F" in signed and "%2Feu-west-1%2Fkafka-cluster%2F" in signed
    assert expiry - time.time() == pytest.approx(900, abs=60)


def test_msk_iam_says_what_it_lacks(cluster, topic, aws_keys, monkeypatch):
    settings = {"sasl.mechanism": "AWS_MSK_IAM"}
    with pytest.raises(SourceError, match=r"aws\.region"):
        open_source(cluster.url(topic), settings)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(SourceError, match="AWS credentials"):
        open_source(cluster.url(topic), settings | {"aws.region": "eu-west-1"})
