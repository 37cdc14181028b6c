"""Brokers on 127.0.0.1, for tests and benchmarks.

    with kafka_cluster() as kafka:
        topic = kafka.new_topic()
        kafka.send(topic, [b'{"label": 1, "score": 0.9}'])
        source = open_source(kafka.url(topic))

    with redis_server() as redis:
        redis.send("events", [b'{"label": 1, "score": 0.9}'])
        source = open_source(redis.url("events"))

Tests have them as the fixtures `kafka` and `redis`.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile
import time
import uuid

import pytest

from tests.programs import find_program

REAL_KAFKA = os.environ.get("STREAMMETRICS_TEST_KAFKA")
FETCH, TOPIC_AUTHORIZATION_FAILED = 1, 29  # in Kafka's protocol


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class MockCluster:
    """librdkafka's mock broker, through its C interface, which can also stop and start it.

    It speaks Kafka's protocol to any process, and silently keeps only 5 MiB of a partition.
    """

    def __init__(self, brokers=1):
        from confluent_kafka import cimpl

        # The extension module is linked to librdkafka, so its symbols are found through it.
        self._library = ctypes.CDLL(cimpl.__file__)
        settings, error = self._call("conf_new"), ctypes.create_string_buffer(512)
        self._call("conf_set", settings, b"log_level", b"0", error, ctypes.c_size_t(512))
        self._client = self._call("new", 0, settings, error, ctypes.c_size_t(512))
        self._cluster = self._call("mock_cluster_new", self._client, brokers)
        address = self._call("mock_cluster_bootstraps", self._cluster)
        self.address = ctypes.string_at(address).decode()

    def _call(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def control(self, name, *arguments):
        self._call(f"mock_{name}", self._cluster, *arguments)

    def close(self):
        self.control("cluster_destroy")
        self._call("destroy", self._client)


class Kafka:
    """The broker that STREAMMETRICS_TEST_KAFKA names as host:port, or else a mock."""

    def __init__(self, brokers=1):
        from confluent_kafka import Producer

        self.mock = None if REAL_KAFKA else MockCluster(brokers)
        self._brokers = brokers
        self.address = REAL_KAFKA or self.mock.address
        self._producer = Producer(
            {
                "bootstrap.servers": self.address,
                "enable.idempotence": True,
                "reconnect.backoff.max.ms": 100,
                "log_level": 0,
            }
        )

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def new_topic(self, partitions=4):
        """The name of a new, empty topic."""
        from confluent_kafka.admin import AdminClient, NewTopic

        topic = f"events-{uuid.uuid4().hex[:8]}"
        if self.mock:
            self.mock.control("topic_create", topic.encode(), partitions, self._brokers)
        else:
            admin = AdminClient({"bootstrap.servers": self.address})
            admin.create_topics([NewTopic(topic, partitions)])[topic].result()
        return topic

    def send(self, topic, events, partition=None, stamps=None):
        """Deliver to one partition, or to each in turn. `stamps` are in milliseconds."""
        count = len(self._producer.list_topics(topic, timeout=30).topics[topic].partitions)
        for i, event in enumerate(events):
            chosen = i % count if partition is None else partition
            self._producer.produce(
                topic, event, partition=chosen, timestamp=stamps[i] if stamps else 0
            )
            if i % 50_000 == 49_999:
                self._producer.flush(30)
        assert self._producer.flush(30) == 0

    @contextlib.contextmanager
    def outage(self, broker=-1):
        """Stop one broker, or all."""
        self.control("broker_set_down", broker)
        try:
            yield
        finally:
            self.control("broker_set_up", broker)

    @contextlib.contextmanager
    def failing(self, request, error):
        """Answer every request of a kind with an error."""
        errors = (ctypes.c_int * 10_000)(*[error] * 10_000)
        self.control("push_request_errors_array", request, ctypes.c_size_t(len(errors)), errors)
        try:
            yield
        finally:
            self.control("clear_request_errors", request)

    def denied(self, topic=None):
        """As for a user who may describe topics, but not read them."""
        return self.failing(FETCH, TOPIC_AUTHORIZATION_FAILED)

    def move_leader(self, topic, partition, broker):
        """Brokers count from 1, and -1 is none."""
        self.control("partition_set_leader", topic.encode(), partition, broker)

    def control(self, name, *arguments):
        if not self.mock:
            pytest.skip("only the mock cluster can be made to fail")
        self.mock.control(name, *arguments)

    def overflow(self, topic, event, partition=0):
        """Send so many padded copies of `event` that retention drops the oldest. Gives how many."""
        if not self.mock:
            pytest.skip("only the mock broker has so short a retention")
        self.send(topic, [event.ljust(100_000)] * 70, partition)
        return 70

    def close(self):
        self._producer.close()
        if self.mock:
            self.mock.close()


class Redis:
    """A redis-server of our own, which keeps its data through an `outage`."""

    def __init__(self, folder, password=None, options=()):
        from redis import Redis as Client

        self.port = free_port()
        self._command = [find_program("redis-server"), "--bind", "127.0.0.1", "--save", ""]
        self._command += ["--port", str(self.port), "--dir", folder, *options]
        self._command += ["--requirepass", password] if password else []
        self.client = Client("127.0.0.1", self.port, password=password)
        self._start()

    def url(self, stream):
        return f"redis://127.0.0.1:{self.port}/{stream}"

    def new_topic(self):
        return f"events-{uuid.uuid4().hex[:8]}"

    def send(self, stream, events, stamps=None):
        """Add entries: bytes as one JSON field, and a dict as flat fields."""
        time.sleep(0.002)  # within one millisecond, a stream made anew would get the old IDs again
        with self.client.pipeline(transaction=False) as pipeline:
            for i, event in enumerate(events):
                fields = event if isinstance(event, dict) else {"event": event}
                pipeline.xadd(stream, fields, stamps[i] if stamps else "*")
            pipeline.execute()

    @contextlib.contextmanager
    def outage(self):
        self.client.save()
        self.close()
        try:
            yield
        finally:
            self._start()

    def overflow(self, stream, event):
        """Send copies of `event`, and trim away all but the last two. Gives how many were sent."""
        self.send(stream, [event] * 7)
        self.client.xtrim(stream, maxlen=2, approximate=False)
        return 7

    def close(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def _start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._listens)
        self.client.ping()

    def _listens(self):
        assert self._process.poll() is None, "redis-server stopped"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def kafka_cluster(brokers=1):
    return contextlib.closing(Kafka(brokers))


@contextlib.contextmanager
def redis_server(password=None, options=()):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Redis(folder, password, options)) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def kafka():
    with kafka_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def redis():
    with redis_server() as server:
        yield server
