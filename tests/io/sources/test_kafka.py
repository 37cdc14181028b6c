import logging
import time

import pytest
from confluent_kafka import Consumer, TopicPartition

from streammetrics.io.sources import SourceError, open_source
from tests.io.sources.reading import JSON, Reader, numbered
from tests.servers import wait_until

QUICK = {"topic.metadata.refresh.interval.ms": 100, "reconnect.backoff.max.ms": 100}


def reading(kafka, topic, settings=None):
    return Reader(lambda: open_source(kafka.url(topic), QUICK | (settings or {})))


def test_every_partition_resumes_from_its_position(kafka):
    topic = kafka.new_topic()
    kafka.send(topic, numbered(0, 3))
    with reading(kafka, topic) as reader:
        status = reader.catch_up()
        assert (sorted(status.caught_up), status.lag) == (["0", "1", "2", "3"], 0)
        kafka.send(topic, numbered(3, 9))
        reader.restart()
        reader.catch_up()
    assert sorted(reader.events) == numbered(0, 9)


def test_a_backlog_comes_in_bounded_polls_and_is_not_caught_up(kafka, monkeypatch):
    monkeypatch.setattr("streammetrics.io.sources.kafka._MAX_MESSAGES", 10)
    topic = kafka.new_topic(1)
    kafka.send(topic, numbered(0, 100))
    with reading(kafka, topic) as reader:
        status = reader.until(lambda _: reader.events)
    assert len(reader.events) <= 10
    assert (status.caught_up, status.lag) == ({"0": False}, 100 - len(reader.events))


def test_a_tombstone_is_no_event(kafka):
    topic = kafka.new_topic(1)
    kafka.send(topic, [b"{}", None, b"", b"{\n}", None], stamps=[1, 2, 3, 4, 5])
    with Reader(lambda: open_source(kafka.url(topic), QUICK, with_timestamps=True)) as reader:
        reader.catch_up(3)
    assert (reader.events, reader.timestamps) == ([b"{}", b"", b"{\n}"], [1, 3, 4])
    assert reader.positions["0"]["offset"] == 5


def test_partitions_that_appear_later_are_read_from_their_start(kafka, monkeypatch):
    # The mock cannot add partitions, so one is hidden from the client's answers at first.
    class Shortsighted(Consumer):
        def list_topics(self, *arguments, **options):
            cluster = super().list_topics(*arguments, **options)
            for number in hidden:
                del cluster.topics[topic].partitions[number]
            return cluster

    topic, hidden = kafka.new_topic(2), [1]
    monkeypatch.setattr("confluent_kafka.Consumer", Shortsighted)
    kafka.send(topic, numbered(0, 2), partition=0)
    with reading(kafka, topic, {"auto.offset.reset": "latest"}) as reader:
        assert reader.catch_up().caught_up == {"0": True}
        kafka.send(topic, numbered(2, 6))
        hidden.clear()
        assert len(reader.catch_up(4).caught_up) == 2
    assert sorted(reader.events) == numbered(2, 6)


def test_an_outage_is_shown_and_survived(kafka):
    topic = kafka.new_topic()
    kafka.send(topic, numbered(0, 4))
    with reading(kafka, topic) as reader:
        reader.catch_up(4)
        with kafka.outage():
            status = reader.until(lambda status: not status.connected)
        assert "Cannot reach Kafka" in status.error
        assert not any(status.caught_up.values())
        kafka.send(topic, numbered(4, 8))
        assert reader.catch_up(8).error is None
    assert sorted(reader.events) == numbered(0, 8)


def test_offsets_lost_to_retention_are_counted(kafka):
    topic = kafka.new_topic(1)
    kafka.send(topic, numbered(0, 2))
    with reading(kafka, topic) as reader:
        reader.catch_up(2)
        reader.source.close()
        sent = 2 + kafka.overflow(topic, b"{}")
        reader.restart()
        reader.catch_up()
    assert 0 < reader.lost == sent - len(reader.events)
    assert f"deleted {reader.lost} unread events" in reader.gaps[0].description


@pytest.mark.parametrize("change", [{"offset": 50}, {"offset": 1, "cluster": "another"}])
@pytest.mark.parametrize("is_new", [True, False])
def test_an_offset_of_another_log_rereads_only_a_new_topic(kafka, is_new, change):
    topic = kafka.new_topic(1)
    kafka.send(topic, numbered(0, 3))
    last_read = int(time.time() * 1000) + (-60_000 if is_new else 60_000)
    with reading(kafka, topic) as reader:
        reader.catch_up(3)
        reader.events.clear()
        reader.positions["0"] |= change | {"time": last_read}
        reader.restart()
        reader.catch_up()
        assert len(reader.gaps) == 1
        kafka.send(topic, numbered(3, 5))
        reader.until(lambda _: b'{"n": 4}' in reader.events)
    assert reader.events == numbered(0 if is_new else 3, 5)


@pytest.mark.parametrize("protocol", [{}, {"protocol": "consumer", "remote.assignor": "uniform"}])
def test_a_named_group_is_told_the_stored_offsets(kafka, protocol):
    topic = kafka.new_topic(1)
    kafka.send(topic, numbered(0, 3))
    observer = Consumer({"bootstrap.servers": kafka.address, "group.id": topic})
    with reading(kafka, topic, {"group": {"id": topic, **protocol}}) as reader:
        reader.catch_up(3)
        reader.source.committed(reader.positions)
        assert wait_until(lambda: observer.committed([TopicPartition(topic, 0)])[0].offset == 3)
    observer.close()


def test_security_settings_reach_the_client_and_secrets_reach_no_log(kafka, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    settings = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl": {"mechanism": "PLAIN", "username": "reader", "password": "hunter2"},
        "debug": "all",
    }
    with reading(kafka, kafka.new_topic(), settings) as reader:
        status = reader.until(lambda status: "SASL" in (status.error or ""))
        reader.until(lambda _: "sasl.password" in caplog.text)
    assert "hunter2" not in f"{status} {reader.source.name} {caplog.text} {capfd.readouterr()}"


def test_a_bad_address_or_setting_is_refused_without_its_secret(kafka):
    with pytest.raises(SourceError, match="go in its settings") as refusal:
        open_source(f"kafka://reader:hunter2@{kafka.address}/events")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(SourceError, match=r"sasl\.pasword") as refusal:
        open_source(kafka.url("events"), {"sasl.pasword": "hunter2"}).open({}, JSON)
    assert "hunter2" not in str(refusal.value)
